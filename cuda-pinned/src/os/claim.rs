//! Refusing what would not fit in memory, before any of it is touched.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{absent_bytes, available_memory};
use crate::error::{Error, ErrorKind, Result};

/// Bytes that threads have been granted and are still faulting in.
static CLAIMED: AtomicUsize = AtomicUsize::new(0);

/// Leave to make memory resident. Without it, too large a request ends in an OOM kill.
pub(crate) struct Claim(usize);

impl Claim {
    pub fn new(bytes: usize) -> Result<Self> {
        let Some(room) = available_memory() else {
            return Ok(Self(0));
        };
        // Page tables and the driver's own records grow with the range, and the process must
        // have something left to run in.
        let needed = bytes.saturating_add(bytes / 128).saturating_add(8 << 20);
        let fits = |others: usize| {
            others
                .checked_add(needed)
                .is_some_and(|sum| sum <= room.bytes)
        };
        CLAIMED
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| {
                fits(n).then(|| n + bytes)
            })
            .map(|_| Self(bytes))
            .map_err(|others| {
                let free = room.bytes.saturating_sub(others);
                let message = format!(
                    "cannot make {bytes} bytes resident: {} leaves {free}; \
                     free some memory or ask for less",
                    room.limit
                );
                Error::new(ErrorKind::OutOfMemory, message).with_bytes(bytes)
            })
    }

    /// For a range that is mapped already, and may be resident in part.
    pub fn for_mapped(address: usize, bytes: usize) -> Result<Self> {
        Self::new(bytes).or_else(|_| match absent_bytes(address, bytes) {
            0 => Ok(Self(0)),
            absent => Self::new(absent),
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.fetch_sub(self.0, Ordering::Relaxed);
    }
}

/// How much more memory can be made resident, and which limit says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Room {
    pub bytes: usize,
    pub limit: &'static str,
}
