//! Pinning and releasing slabs. Both happen outside the lock, by the thread that set `resizing`.
#![forbid(unsafe_code)]

use std::alloc::Layout;

use super::arena::{GRANULE, Need, Purpose, SlabId};
use super::core::PoolCore;
use super::sizing::{self, PAGE};
use super::state::Locked;
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::memory::Allocation;
use crate::sync::unpoisoned;
use crate::trace::event;

/// The lock, taken again, and how the work went.
type Relocked<'a, T = ()> = (Locked<'a>, Result<T>);

/// A slab to pin.
#[derive(Clone, Copy)]
pub(super) struct NewSlab {
    pub bytes: u64,
    /// What will do if the system refuses more.
    pub least: u64,
    pub align: u64,
    pub purpose: Purpose,
}

/// Whether asking for less might work.
fn is_refusal<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| {
        error.kind() == ErrorKind::OutOfMemory || error.cuda() == Some(CudaError::OperatingSystem)
    })
}

impl PoolCore {
    /// Adds a slab that holds `need`, unless the slabs that were to make way for it are no longer
    /// idle. The caller has set `resizing`; this clears it, and the caller then settles.
    pub fn grow<'a>(&'a self, state: Locked<'a>, need: Need) -> Relocked<'a> {
        let shortfall = self.shortfall(&state, need);
        if shortfall > state.arena.idle_bytes() {
            return self.end_resize((state, Ok(())));
        }
        let (mut state, mut result) = self.release_idle(state, shortfall);
        if result.is_ok() {
            state.tally.misses += 1;
            let slab = NewSlab {
                bytes: (self.sizing).next_slab(need, state.pinned, state.arena.small_bytes()),
                least: self.sizing.least_slab(need),
                align: need.align,
                purpose: sizing::purpose(need),
            };
            let mut pinned;
            (state, pinned) = self.pin(state, slab);
            if is_refusal(&pinned) {
                // A slab that cannot be released stays counted. The refusal is what to report.
                (state, _) = self.release_idle(state, u64::MAX);
                (state, pinned) = self.pin_at_most(state, slab);
            }
            result = pinned.map(drop);
        }
        self.end_resize((state, result))
    }

    pub fn trim(&self) -> Result<u64> {
        self.reclaim();
        let mut state = self.lock_between_resizes();
        state.resizing = true;
        self.drain_caches(&mut state);
        let idle = state.arena.idle_bytes();
        let (state, result) = self.end_resize(self.release_idle(state, idle));
        self.settle(state);
        result.map(|()| idle)
    }

    pub fn lock_between_resizes(&self) -> Locked<'_> {
        let mut state = self.lock();
        while state.resizing {
            state = unpoisoned(self.resized.wait(state));
        }
        state
    }

    pub fn end_resize<'a, T>(&self, (mut state, result): Relocked<'a, T>) -> Relocked<'a, T> {
        state.resizing = false;
        self.resized.notify_all();
        (state, result)
    }

    /// Halves the slab, down to its least size, for as long as the system refuses.
    pub fn pin_at_most<'a>(
        &'a self,
        mut state: Locked<'a>,
        mut slab: NewSlab,
    ) -> Relocked<'a, SlabId> {
        loop {
            let (relocked, result) = self.pin(state, slab);
            if slab.bytes <= slab.least || !is_refusal(&result) {
                return (relocked, result);
            }
            (state, slab.bytes) = (relocked, (slab.bytes / 2 / PAGE * PAGE).max(slab.least));
        }
    }

    fn pin<'a>(&'a self, state: Locked<'a>, new: NewSlab) -> Relocked<'a, SlabId> {
        let (pinned, bytes) = (state.pinned, new.bytes);
        drop(state);
        let align = if self.sizing.aligns_slabs {
            new.align
        } else {
            GRANULE
        };
        let slab = Layout::from_size_align(bytes as usize, align as usize)
            .map_err(|_| self.too_large(bytes, align))
            .and_then(|layout| Allocation::new(&self.device, layout, &self.options));
        match &slab {
            Ok(_) => event!(
                INFO,
                &self.device,
                "pool grew",
                bytes = bytes,
                pinned_bytes = pinned + bytes
            ),
            Err(error) => event!(
                WARN,
                &self.device,
                "pool was refused a slab",
                bytes = bytes,
                error = error.to_string()
            ),
        }
        let mut state = self.lock();
        state.tally.pin_calls += 1;
        let result = slab.map(|slab| {
            state.pinned += bytes;
            state.tally.peak_pinned_bytes =
                state.tally.peak_pinned_bytes.max(state.pinned as usize);
            let start = slab.address() as u64;
            state.arena.add_slab(start, bytes, true, new.purpose, slab)
        });
        (state, result)
    }

    /// Releases idle slabs that add up to `bytes`.
    fn release_idle<'a>(&'a self, mut state: Locked<'a>, bytes: u64) -> Relocked<'a> {
        let slabs = state.arena.remove_idle(bytes);
        self.release(state, slabs)
    }

    /// Releases slabs that have left the arena. One that CUDA refuses goes back into use.
    pub fn release<'a>(
        &'a self,
        mut state: Locked<'a>,
        slabs: Vec<(Allocation, Purpose)>,
    ) -> Relocked<'a> {
        let mut failure: Option<Error> = None;
        for (mut slab, purpose) in slabs {
            let (start, bytes) = (slab.address() as u64, slab.bytes() as u64);
            drop(state);
            let kept = slab.try_release().map_err(|error| (error, slab));
            state = self.lock();
            state.tally.release_calls += 1;
            match kept {
                Ok(()) => state.pinned -= bytes,
                Err((error, slab)) => {
                    state.arena.add_slab(start, bytes, false, purpose, slab);
                    failure.get_or_insert(error);
                }
            }
        }
        (state, failure.map_or(Ok(()), Err))
    }
}
