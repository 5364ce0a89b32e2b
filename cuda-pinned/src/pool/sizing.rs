//! How large blocks and slabs are.
#![forbid(unsafe_code)]

use super::arena::{GRANULE, LARGE, Need, Purpose};
use crate::os::SMALL_PAGE;

pub(super) const PAGE: u64 = SMALL_PAGE as u64;
pub(super) const FIRST_SLAB: u64 = LARGE;

/// Registering stalls other threads' CUDA calls for about 70 ms a GiB (H200, driver 580). Smaller
/// slabs waste more at their ends: see `a_mixed_trace_pins_little_more_than_is_live`.
pub(super) const DEFAULT_SLAB: u64 = 512 << 20;

/// A new slab adds this share of what is pinned already.
const GROWTH_DIVISOR: u64 = 2;
/// The same for lasting blocks, where half as much again would undo what packing saves.
const LASTING_DIVISOR: u64 = 64;

/// The block for `bytes` at an alignment, which is a power of two.
#[inline]
pub(super) fn need(bytes: u64, align: u64) -> Need {
    let align = align.max(GRANULE);
    // Slivers between aligned blocks would only lengthen the search for the next one.
    let mask = align.min(PAGE) - 1;
    Need {
        bytes: (bytes + mask) & !mask,
        align,
        is_lasting: false,
    }
}

/// What a slab that is pinned for this block is for.
pub(super) fn purpose(need: Need) -> Purpose {
    if need.is_small() {
        Purpose::SmallBlocks
    } else {
        Purpose::LargeBlocks
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sizing {
    /// A multiple of [`PAGE`], as is `largest_slab`.
    pub limit: u64,
    pub largest_slab: u64,
    /// The limit before it was rounded down.
    pub stated_limit: u64,
    /// The user chose `largest_slab`, so it binds `reserve` too.
    pub slabs_are_bounded: bool,
    /// Whether a slab can be had at any alignment without pinning more than its length.
    pub aligns_slabs: bool,
}

impl Sizing {
    /// The smallest slab that is sure to hold the block.
    pub fn least_slab(&self, need: Need) -> u64 {
        let slack = if self.aligns_slabs {
            0
        } else {
            need.align - GRANULE
        };
        need.bytes.saturating_add(slack).saturating_add(PAGE - 1) / PAGE * PAGE
    }

    /// The slab to pin for a block, where the limit leaves room for the least one. Slabs for
    /// small blocks grow with the bytes in such blocks alone, so a few never hold a large one.
    pub fn next_slab(&self, need: Need, pinned: u64, small_bytes: u64) -> u64 {
        let basis = if need.is_small() { small_bytes } else { pinned };
        let divisor = match need.is_lasting {
            true => LASTING_DIVISOR,
            false => GROWTH_DIVISOR,
        };
        let wish = (basis / divisor).max(FIRST_SLAB);
        let wish = wish.next_multiple_of(FIRST_SLAB).min(self.largest_slab);
        let wish = wish.min(self.limit - pinned);
        // A whole number of such blocks, so that a pool of one size can fill its limit.
        let whole = (wish - wish % need.bytes).next_multiple_of(PAGE);
        whole.max(self.least_slab(need))
    }
}
