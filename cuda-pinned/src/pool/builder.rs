//! A pool's settings.
#![forbid(unsafe_code)]

use std::alloc::Layout;
use std::sync::Arc;

use super::arena::Purpose;
use super::core::PoolCore;
use super::request::bad_alignment;
use super::sizing::{DEFAULT_SLAB, PAGE, Sizing};
use super::{Handle, Pool};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AllocOptions, Allocation};
use crate::os;

/// The default limit where the system does not tell how much memory is free.
const BLIND_LIMIT: usize = 1 << 30;

/// Settings for a [`Pool`], from [`Pool::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    limit: Option<usize>,
    slab_size: Option<usize>,
    thread_cache: usize,
    options: AllocOptions,
}

impl PoolBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            limit: None,
            slab_size: None,
            thread_cache: 8 << 20,
            options: AllocOptions::new(),
        }
    }

    /// The most bytes that the pool ever has pinned, rounded down to a multiple of 4 KiB. By
    /// default half of the memory that is free when it is built, or 1 GiB where that is unknown.
    pub fn limit(self, bytes: usize) -> Self {
        Self {
            limit: Some(bytes),
            ..self
        }
    }

    /// The size that slabs grow to, rounded down to a multiple of 4 KiB; 512 MiB by default. A
    /// larger buffer gets a slab of its own. [`Pool::reserve`] keeps to it only if it is set.
    ///
    /// Other threads' CUDA calls wait while a slab is registered, so smaller slabs mean shorter
    /// stalls. Keep them at twice the largest usual buffer or more, or their ends go to waste.
    pub fn slab_size(self, bytes: usize) -> Self {
        Self {
            slab_size: Some(bytes),
            ..self
        }
    }

    /// How many bytes of freed blocks each thread may keep for itself; 8 MiB by default, and zero
    /// for none. The pool takes them back before it grows or refuses.
    pub fn thread_cache(self, bytes: usize) -> Self {
        Self {
            thread_cache: bytes,
            ..self
        }
    }

    /// How slabs are made: their NUMA node, flags and pages. The alignment is every buffer's
    /// default.
    pub fn options(self, options: AllocOptions) -> Self {
        Self { options, ..self }
    }

    /// Makes the pool. It pins nothing yet.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a limit or slab size below 4 KiB, or a bad option.
    pub fn build(self) -> Result<Pool> {
        self.device.refuse_if_forked()?;
        self.options.check()?;
        if !self.options.align.is_power_of_two() {
            return Err(bad_alignment(self.options.align));
        }
        let default = || os::available_memory().map_or(BLIND_LIMIT, |room| room.bytes / 2);
        let limit = self.limit.unwrap_or_else(default);
        let sizing = Sizing {
            limit: whole_pages("limit", limit)?,
            largest_slab: whole_pages(
                "slab size",
                self.slab_size.unwrap_or(DEFAULT_SLAB as usize),
            )?,
            stated_limit: limit as u64,
            slabs_are_bounded: self.slab_size.is_some(),
            aligns_slabs: self.options.uses_own_pages(&self.device),
        };
        let shared = PoolCore::new(self.device, self.options, sizing, self.thread_cache as u64);
        Ok(Pool(Arc::new(Handle(shared))))
    }
}

impl Pool {
    /// A pool that has this one slab of whole pages until it ends, and never another.
    pub(crate) fn over(device: &Device, slab: Allocation) -> Self {
        let (start, bytes) = (slab.address() as u64, slab.bytes() as u64);
        let sizing = Sizing {
            limit: bytes,
            largest_slab: bytes,
            stated_limit: bytes,
            slabs_are_bounded: true,
            aligns_slabs: true,
        };
        // No thread caches: they would only scatter the free room of a pool that cannot grow.
        let core = PoolCore::new(device.clone(), AllocOptions::new(), sizing, 0);
        let mut state = core.lock();
        let slab = (state.arena).add_slab(start, bytes, false, Purpose::Reserved, slab);
        // Never idle, so it is never released to make way for another.
        state.arena.hold(slab);
        (state.pinned, state.tally.peak_pinned_bytes) = (bytes, bytes as usize);
        drop(state);
        Self(Arc::new(Handle(core)))
    }

    /// As [`over`](Self::over), with a new slab.
    pub(crate) fn fixed(device: &Device, layout: Layout, options: &AllocOptions) -> Result<Self> {
        let slab = device.with_reclaiming(|| Allocation::new(device, layout, options))?;
        Ok(Self::over(device, slab))
    }

    pub(crate) fn lost_blocks(&self) -> usize {
        self.0
            .0
            .lock_unless_forked()
            .map_or(0, |state| state.lost_blocks)
    }
}

fn whole_pages(what: &str, bytes: usize) -> Result<u64> {
    if (bytes as u64) < PAGE {
        let message = format!("a pool's {what} must be at least {PAGE} bytes, not {bytes}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(bytes.min(isize::MAX as usize) as u64 / PAGE * PAGE)
}
