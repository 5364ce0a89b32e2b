//! Keeping a value until a stream has passed its work so far, when no event can be recorded there.
//!
//! That is so while the stream captures a graph, and in the background. The value is then
//! *overdue*: it waits for the next event that a user's call records on the stream.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Event;
use super::lifecycle::Kept;
use crate::sync::unpoisoned;

#[derive(Default)]
pub(super) struct Overdue {
    kept: Mutex<Kept>,
    /// Spares each event the lock.
    is_waiting: AtomicBool,
}

impl Overdue {
    pub fn add(&self, more: Kept) {
        let mut kept = unpoisoned(self.kept.lock());
        kept.append(more);
        self.is_waiting.store(true, Relaxed);
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    pub fn take(&self) -> Kept {
        let mut kept = unpoisoned(self.kept.lock());
        self.is_waiting.store(false, Relaxed);
        mem::take(&mut *kept)
    }

    /// Parks what is overdue behind the event that `record` gives.
    pub fn settle_at<E>(&self, record: impl FnOnce() -> Result<Event, E>) -> Result<Event, E> {
        if !self.is_waiting() {
            return record();
        }
        // Taken first, since the event says nothing of a value that comes after it.
        let kept = self.take();
        let recorded = record();
        match &recorded {
            Ok(event) => event.park_kept(kept),
            Err(_) => self.add(kept),
        }
        recorded
    }
}
