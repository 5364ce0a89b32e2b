//! Keeping a value until a stream has passed its work so far, when no event can be recorded there.
//!
//! That is so while the stream captures a graph, and in the background. The value is then
//! *overdue*: it waits for the next event that a user's call records on the stream, through
//! whichever handle.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Event;
use super::lifecycle::Kept;
use crate::runtime::RawStream;
use crate::sync::unpoisoned;

/// A stream's handle and, for the per-thread stream, whose it is.
pub(super) type Queue = (RawStream, u64);

/// What is overdue on one device.
#[derive(Default)]
pub(super) struct Overdue {
    by_stream: Mutex<HashMap<Queue, Kept>>,
    /// Spares each event the lock.
    any: AtomicBool,
}

impl Overdue {
    pub fn add(&self, stream: Queue, more: Kept) {
        let mut all = unpoisoned(self.by_stream.lock());
        all.entry(stream).or_default().append(more);
        self.any.store(true, Relaxed);
    }

    pub fn has(&self, stream: Queue) -> bool {
        self.any.load(Relaxed) && unpoisoned(self.by_stream.lock()).contains_key(&stream)
    }

    pub fn take(&self, stream: Queue) -> Option<Kept> {
        if !self.any.load(Relaxed) {
            return None;
        }
        let mut all = unpoisoned(self.by_stream.lock());
        let kept = all.remove(&stream);
        self.any.store(!all.is_empty(), Relaxed);
        kept
    }

    /// Parks what is overdue on `stream` behind the event that `record` gives.
    pub fn settle_at<E>(
        &self,
        stream: Queue,
        record: impl FnOnce() -> Result<Event, E>,
    ) -> Result<Event, E> {
        // Taken first, since the event says nothing of a value that comes after it.
        let Some(kept) = self.take(stream) else {
            return record();
        };
        let recorded = record();
        match &recorded {
            Ok(event) => event.release_after(kept),
            Err(_) => self.add(stream, kept),
        }
        recorded
    }
}
