//! Counting a job's leading bytes that are moved, and telling whoever watches.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use super::chunk::{Cutter, Outline, Segment};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::progress::Progress;

/// The longest that a watcher goes unheard while the job waits.
const HEARTBEAT: Duration = Duration::from_millis(20);

pub(super) type ProgressFn<'a> = dyn FnMut(Progress) -> ControlFlow<()> + 'a;

pub(super) struct Tally<'a> {
    /// Of each piece.
    moved: Vec<usize>,
    /// The leading pieces that are whole.
    whole_pieces: usize,
    whole_bytes: u64,
    done: &'a Cell<u64>,
    pub total: usize,
    watcher: Option<&'a mut ProgressFn<'a>>,
    /// What the watcher last heard, and when.
    heard: Option<(u64, Instant)>,
}

impl<'a> Tally<'a> {
    pub fn new(
        uncut: &Cutter,
        done: &'a Cell<u64>,
        watcher: Option<&'a mut ProgressFn<'a>>,
    ) -> Self {
        Self {
            moved: vec![0; uncut.outlines().len()],
            whole_pieces: 0,
            whole_bytes: 0,
            done,
            total: uncut.left,
            watcher,
            heard: None,
        }
    }

    pub fn done(&self) -> usize {
        self.done.get() as usize
    }

    pub fn is_watched(&self) -> bool {
        self.watcher.is_some()
    }

    pub fn count(&mut self, outlines: &[Outline], segments: &[Segment]) {
        for segment in segments {
            if self.moved[segment.piece] == segment.offset {
                self.moved[segment.piece] += segment.bytes;
            }
        }
        while let Some(piece) = outlines.get(self.whole_pieces)
            && piece.bytes == self.moved[self.whole_pieces]
        {
            self.whole_pieces += 1;
            self.whole_bytes += piece.bytes as u64;
        }
        let partial = self.moved.get(self.whole_pieces).copied().unwrap_or(0);
        self.done.set(self.whole_bytes + partial as u64);
    }

    /// Calls the watcher if it is due. It may cancel the job, or fork.
    pub fn report(&mut self, device: &Device) -> Result<()> {
        let Some(watcher) = &mut self.watcher else {
            return Ok(());
        };
        let (done, total) = (self.done.get(), self.total as u64);
        if (self.heard).is_some_and(|(bytes, at)| bytes == done && at.elapsed() < HEARTBEAT) {
            return Ok(());
        }
        let verdict = watcher(Progress { done, total });
        device.refuse_if_forked()?;
        self.heard = Some((done, Instant::now()));
        if verdict.is_break() && done < total {
            return Err(Error::new(ErrorKind::Cancelled, "the job was cancelled"));
        }
        Ok(())
    }
}
