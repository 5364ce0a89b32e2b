//! The small steps of a job, which its leader posts and any thread takes.

use std::fs::File;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::copy::Copier;
use super::file;
use crate::error::Error;
use crate::os;
use crate::runtime::Runtime;
use crate::sync::unpoisoned;

/// The tasks of one chunk.
#[derive(Default)]
pub(super) struct Batch {
    open: AtomicUsize,
    /// The earliest failure: how many of the job's bytes are good before it, and why no more.
    failure: Mutex<Option<(u64, Error)>>,
}

impl Batch {
    pub fn is_done(&self) -> bool {
        self.open.load(Ordering::Acquire) == 0
    }

    pub fn fail(&self, position: u64, error: Error) {
        let mut failure = unpoisoned(self.failure.lock());
        if failure
            .as_ref()
            .is_none_or(|(earliest, _)| position < *earliest)
        {
            *failure = Some((position, error));
        }
    }

    pub fn take_failure(&self) -> Option<(u64, Error)> {
        unpoisoned(self.failure.lock()).take()
    }
}

pub(super) enum Task<'a> {
    Copy {
        copier: Copier,
        from: usize,
        to: usize,
        bytes: usize,
    },
    /// Overwrites a byte in each page.
    FaultIn { address: usize, bytes: usize },
    Read {
        from: (&'a File, u64),
        to: usize,
        /// The least to read and the most.
        bytes: (usize, usize),
        /// How many leading bytes are only there to align the read.
        skipped: usize,
        /// The place in the job of the byte after those.
        position: u64,
    },
}

type Posted<'a> = (Task<'a>, Arc<Batch>);

/// A queue for one poster and many takers. Takers meet only at `taken`: a lock that they shared
/// would put them to sleep, for longer than a task takes.
pub(super) struct Tasks<'a> {
    runtime: &'a dyn Runtime,
    cells: Box<[Mutex<Option<Posted<'a>>>]>,
    posted: AtomicUsize,
    taken: AtomicUsize,
}

impl<'a> Tasks<'a> {
    pub fn new(runtime: &'a dyn Runtime, capacity: usize) -> Self {
        let cells = (0..capacity.max(1)).map(|_| Mutex::new(None)).collect();
        Self {
            runtime,
            cells,
            posted: AtomicUsize::new(0),
            taken: AtomicUsize::new(0),
        }
    }

    /// Queues a task. While the queue is full, the poster works it off.
    ///
    /// # Safety
    /// One thread posts. The task's source stays valid and unwritten, and its destination valid
    /// and otherwise unused, until `batch` is done or no thread takes steps any more.
    pub unsafe fn post(&self, task: Task<'a>, batch: &Arc<Batch>) {
        let posted = self.posted.load(Ordering::Relaxed);
        let cell = &self.cells[posted % self.cells.len()];
        while unpoisoned(cell.lock()).is_some() {
            if !self.step() {
                std::thread::yield_now();
            }
        }
        batch.open.fetch_add(1, Ordering::Relaxed);
        *unpoisoned(cell.lock()) = Some((task, Arc::clone(batch)));
        self.posted.store(posted + 1, Ordering::Release);
    }

    /// Does the oldest task, if there is one.
    pub fn step(&self) -> bool {
        let claim = |taken| (taken < self.posted.load(Ordering::Acquire)).then_some(taken + 1);
        let Ok(index) = self
            .taken
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim)
        else {
            return false;
        };
        let posted = unpoisoned(self.cells[index % self.cells.len()].lock()).take();
        let (task, batch) = posted.expect("a cell is emptied only by the thread that claimed it");
        match task {
            Task::Copy {
                copier,
                from,
                to,
                bytes,
            } => {
                let (from, to) = (
                    ptr::with_exposed_provenance(from),
                    ptr::with_exposed_provenance_mut(to),
                );
                // SAFETY: the poster vouched for both ranges.
                unsafe { copier.copy(from, to, bytes) };
            }
            // SAFETY: the poster vouched for the range.
            Task::FaultIn { address, bytes } => unsafe {
                os::fault_in(self.runtime, address, bytes, Some(1));
            },
            Task::Read {
                from,
                to,
                bytes,
                skipped,
                position,
            } => {
                let to = ptr::with_exposed_provenance_mut(to);
                // SAFETY: the poster vouched for the range.
                if let Err((done, error)) = unsafe { file::read_at(self.runtime, from, to, bytes) }
                {
                    let good = done.saturating_sub(skipped) as u64;
                    batch.fail(position + good, Error::from_io("pread", error));
                }
            }
        }
        batch.open.fetch_sub(1, Ordering::Release);
        true
    }
}
