//! Ordinary memory that work in flight keeps, within a budget.
#![forbid(unsafe_code)]

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The most that one budget has out at a time. Busy streams and a stalled releaser both keep it.
const BUDGET: usize = 8 << 20;

/// About what it takes to keep track of one piece of work, however few its bytes.
const OVERHEAD: usize = 512;

#[derive(Default)]
pub(crate) struct Budget(Arc<AtomicUsize>);

impl Budget {
    /// `None` while too much is out.
    pub fn take(&self, bytes: usize) -> Option<Scratch> {
        let cost = bytes.saturating_add(OVERHEAD);
        let spend = |out: usize| out.checked_add(cost).filter(|&out| out <= BUDGET);
        (self
            .0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend))
        .ok()?;
        Some(Scratch {
            memory: Vec::with_capacity(bytes),
            cost,
            out: Arc::clone(&self.0),
        })
    }
}

pub(crate) struct Scratch {
    memory: Vec<MaybeUninit<u8>>,
    cost: usize,
    out: Arc<AtomicUsize>,
}

impl Scratch {
    pub(super) fn range(&mut self) -> (usize, usize) {
        (
            self.memory.as_mut_ptr().expose_provenance(),
            self.memory.capacity(),
        )
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        self.out.fetch_sub(self.cost, Ordering::Relaxed);
    }
}
