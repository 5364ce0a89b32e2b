//! Refusing what would not fit in memory, before any of it is touched.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Lazy, absent_bytes, available_memory};
use crate::error::{Error, ErrorKind, Result};

/// Replaces the estimate of free memory, which misses caches such as that of ZFS.
const OVERRIDE: &str = "CUDA_PINNED_AVAILABLE_MEMORY";

/// Bytes that this process's threads have been granted and are still faulting in.
static CLAIMED: Lazy<AtomicUsize> = Lazy::new();

/// Leave to make memory resident. Without it, too large a request ends in an OOM kill.
pub(crate) struct Claim(Option<(&'static AtomicUsize, usize)>);

impl Claim {
    pub fn new(bytes: usize) -> Result<Self> {
        let Some(room) = stated_room()?.or_else(available_memory) else {
            return Ok(Self(None));
        };
        // Page tables and the driver's own records grow with the range, and the process must
        // have something left to run in.
        let needed = bytes.saturating_add(bytes / 128).saturating_add(8 << 20);
        let fits = |others: usize| {
            others
                .checked_add(needed)
                .is_some_and(|sum| sum <= room.bytes)
        };
        let claimed = CLAIMED.own(AtomicUsize::default);
        claimed
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| {
                fits(n).then(|| n + bytes)
            })
            .map(|_| Self(Some((claimed, bytes))))
            .map_err(|others| {
                let free = room.bytes.saturating_sub(others);
                let message = format!(
                    "cannot make {bytes} bytes resident: {} leaves {free}; \
                     free some memory or ask for less, or if more can be had, \
                     set {OVERRIDE} to that size",
                    room.limit
                );
                Error::new(ErrorKind::OutOfMemory, message).with_bytes(bytes)
            })
    }

    /// For a range that is mapped already, and may be resident in part.
    pub fn for_mapped(address: usize, bytes: usize) -> Result<Self> {
        match Self::new(bytes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
            result => return result,
        }
        match absent_bytes(address, bytes) {
            0 => Ok(Self(None)),
            absent => Self::new(absent),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some((claimed, bytes)) = self.0 {
            claimed.fetch_sub(bytes, Ordering::Relaxed);
        }
    }
}

/// How much more memory can be made resident, and which limit says so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Room {
    pub bytes: usize,
    pub limit: &'static str,
}

/// The room that the user has stated, if any.
pub(super) fn stated_room() -> Result<Option<Room>> {
    let Some(value) = std::env::var_os(OVERRIDE).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let bytes = value.to_str().and_then(parse_size).ok_or_else(|| {
        let message = format!(
            "{OVERRIDE} is {value:?}, which is no size; \
             give a whole number of bytes, or of K, M, G or T, as in 64G"
        );
        Error::new(ErrorKind::InvalidArgument, message)
    })?;
    let limit = OVERRIDE;
    Ok(Some(Room { bytes, limit }))
}

fn parse_size(text: &str) -> Option<usize> {
    let (digits, unit) = [("K", 10), ("M", 20), ("G", 30), ("T", 40)]
        .into_iter()
        .find_map(|(suffix, bits)| Some((text.strip_suffix(suffix)?, 1u64 << bits)))
        .unwrap_or((text, 1));
    let bytes = digits.parse::<u64>().ok()?.checked_mul(unit)?;
    bytes.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn a_size_is_a_whole_number_with_one_binary_suffix() {
        let sizes = ["0", "77", "3K", "5M", "64G", "2T"].map(parse_size);
        assert_eq!(
            sizes,
            [0, 77, 3 << 10, 5 << 20, 64 << 30, 2 << 40].map(Some)
        );
        for bad in ["G", "-1", "1.5G", "1GG", "1 G", "lots", "99999999999T"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }
}
