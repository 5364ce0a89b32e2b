//! The stager's memory: a pool of its own, and how much of it one job may hold.
//!
//! No job ever waits for another's blocks. One that can get none uses ordinary memory instead,
//! which the driver copies at its own speed.
#![forbid(unsafe_code)]

use std::mem::MaybeUninit;

use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::memory::{AllocOptions, PinnedBuf, forward_owner, layout_of};
use crate::os::SMALL_PAGE;
use crate::pool::Pool;

#[repr(align(4096))]
pub(super) struct Page(#[expect(dead_code, reason = "used by address")] [u8; SMALL_PAGE]);

/// Memory for one chunk. It may hold any type's padding, so it is used by address alone.
pub(super) struct StagingBlock {
    pub address: usize,
    pub bytes: usize,
    /// One of these two is empty.
    pinned: PinnedBuf<MaybeUninit<u8>>,
    _ordinary: Vec<Page>,
}

forward_owner!([] StagingBlock => pinned;);

impl StagingBlock {
    /// `bytes` of ordinary memory, from the start of a page.
    pub fn ordinary(bytes: usize) -> Self {
        let mut pages = Vec::<Page>::with_capacity(bytes.div_ceil(SMALL_PAGE));
        Self {
            address: pages.as_mut_ptr().expose_provenance(),
            bytes,
            pinned: PinnedBuf::default(),
            _ordinary: pages,
        }
    }

    pub fn is_pinned(&self) -> bool {
        !self.pinned.is_empty()
    }
}

/// What could keep a job from giving its blocks back, and so what it must leave to others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Risk {
    None,
    /// Its stream has not been seen to move. Such jobs together leave a quarter of the ring.
    BusyStream,
    /// It runs a user's code. Such jobs together leave half.
    UserCode,
}

pub(super) struct Blocks {
    pool: Pool,
    capacity: usize,
}

impl Blocks {
    pub fn new(device: &Device, bytes: usize, options: AllocOptions) -> Result<Self> {
        let capacity = bytes / SMALL_PAGE * SMALL_PAGE;
        let layout = layout_of::<Page>(capacity / SMALL_PAGE)?;
        let pool = Pool::fixed(device, layout, &options)?;
        Ok(Self { pool, capacity })
    }

    pub fn device(&self) -> &Device {
        self.pool.device()
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// A block of `least` to `most` bytes, for a job that has `held` already. Both sizes are whole
    /// pages, or the same. A block of whole pages starts on a page.
    pub fn take(
        &self,
        (least, most): (usize, usize),
        held: usize,
        risk: Risk,
    ) -> Result<Option<StagingBlock>> {
        let allowance = || {
            let stats = self.pool.stats();
            let free = self.capacity - stats.used_bytes - stats.parked_bytes;
            // A job that runs holds no more than it leaves free, so that several share alike.
            let allowed = match risk {
                Risk::UserCode => free.saturating_sub(self.capacity / 2 + held) / 2,
                Risk::BusyStream => (free.saturating_sub(self.capacity / 4))
                    .min((self.capacity / 2).saturating_sub(held)),
                Risk::None => free.saturating_sub(held) / 2,
            };
            (allowed / SMALL_PAGE * SMALL_PAGE, stats.parked_bytes)
        };
        let (mut allowed, parked) = allowance();
        if allowed < most && parked > 0 {
            self.pool.reclaim();
            allowed = allowance().0;
        }
        let bytes = most.min(allowed);
        if bytes < least {
            return Ok(None);
        }
        let align = if bytes % SMALL_PAGE == 0 {
            SMALL_PAGE
        } else {
            1
        };
        let mut buffer = match self.pool.request::<u8>(bytes).align(align).now() {
            Ok(room) => room.unscrubbed(),
            Err(error) if error.kind() == ErrorKind::PoolFull => return Ok(None),
            Err(error) => return Err(error),
        };
        Ok(Some(StagingBlock {
            address: buffer.as_mut_ptr().expose_provenance(),
            bytes,
            pinned: buffer,
            _ordinary: Vec::new(),
        }))
    }
}
