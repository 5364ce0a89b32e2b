//! Pinning ahead of time.
//!
//! A block never spans two slabs, so each slab's end can waste nearly a block, and the blocks' size
//! is not known yet. A reservation is therefore one slab wherever it can be.
#![forbid(unsafe_code)]

use super::arena::{GRANULE, Purpose, SlabId};
use super::core::PoolCore;
use super::resize::NewSlab;
use super::sizing::{FIRST_SLAB, PAGE};
use crate::error::Result;
use crate::os::Claim;

impl PoolCore {
    /// Pins until `bytes` are pinned in all, or else leaves about as much pinned as it found.
    pub fn reserve(&self, bytes: u64) -> Result<()> {
        if bytes > self.sizing.stated_limit {
            return Err(self.too_large(bytes, 1));
        }
        let target = bytes.min(self.sizing.limit).next_multiple_of(PAGE);
        let before = self.lock_between_resizes().pinned;
        if before >= target {
            return Ok(());
        }
        // Otherwise it would take all of the machine's memory before it failed.
        drop(Claim::new((target - before) as usize)?);
        if before > 0 && target == self.sizing.limit && !self.sizing.slabs_are_bounded {
            // Idle slabs become part of the new one. One that CUDA refuses to release still counts.
            _ = self.trim();
        }
        let mut added = Vec::new();
        self.pin_up_to(target, &mut added).inspect_err(|_| {
            self.release_unused(&added);
            _ = self.pin_up_to(before, &mut added);
        })
    }

    /// Others can use each slab as it comes.
    fn pin_up_to(&self, target: u64, added: &mut Vec<SlabId>) -> Result<()> {
        let mut in_one_piece = !self.sizing.slabs_are_bounded;
        loop {
            let mut state = self.lock_between_resizes();
            let missing = target.saturating_sub(state.pinned);
            if missing == 0 {
                return Ok(());
            }
            in_one_piece &= missing > self.sizing.largest_slab;
            let (bytes, least) = if in_one_piece {
                (missing, missing)
            } else {
                let bytes = missing.min(self.sizing.largest_slab);
                (bytes, bytes.min(FIRST_SLAB))
            };
            let slab = NewSlab {
                bytes,
                least,
                align: GRANULE.max(self.options.align as u64),
                purpose: Purpose::Reserved,
            };
            state.resizing = true;
            let (state, result) = self.end_resize(self.pin_at_most(state, slab));
            self.settle(state);
            match result {
                Ok(id) => added.push(id),
                // Drivers and kernels limit the size of one registration, and differ in the error.
                Err(_) if in_one_piece => in_one_piece = false,
                Err(error) => return Err(error),
            }
        }
    }

    fn release_unused(&self, slabs: &[SlabId]) {
        let mut state = self.lock_between_resizes();
        state.resizing = true;
        self.drain_caches(&mut state);
        let idle = slabs
            .iter()
            .filter_map(|&id| state.arena.remove_if_idle(id));
        let idle = idle.collect();
        let (state, _) = self.end_resize(self.release(state, idle));
        self.settle(state);
    }
}
