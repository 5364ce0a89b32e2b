//! Sharing a chunk out among workers, and hearing how that went.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use super::chunk::{Outline, Segment, Shares};
use super::pipeline::Pipeline;
use crate::error::Error;
use crate::os::process::abort;
use crate::os::team::TaskGroupId;
use crate::sync::unpoisoned;

/// A read or a write that fell short.
pub(super) struct IoFailure {
    /// The segment of its chunk, and how many bytes of that are good.
    pub at: (usize, usize),
    pub call: &'static str,
    pub error: io::Error,
}

/// What the tasks of a chunk share with its leader.
pub(super) struct Chunk {
    pub segments: Vec<Segment>,
    pub shares: Shares,
    /// For each share, whether its task has ended.
    ended: Box<[AtomicBool]>,
    failure: Mutex<Option<IoFailure>>,
}

impl Chunk {
    /// For at most `tasks` tasks.
    pub fn new(segments: Vec<Segment>, tasks: usize) -> Self {
        let shares = Shares::of(&segments, tasks);
        Self {
            segments,
            shares,
            ended: (0..shares.count).map(|_| AtomicBool::new(false)).collect(),
            failure: Mutex::new(None),
        }
    }

    /// How many leading shares are done, of which `known` are known to be.
    pub fn leading_shares(&self, known: usize) -> usize {
        let more = self.ended[known..].iter();
        known
            + more
                .take_while(|share| share.load(Ordering::Acquire))
                .count()
    }

    pub fn has_failed(&self) -> bool {
        unpoisoned(self.failure.lock()).is_some()
    }

    /// Keeps the earliest failure.
    pub fn fail(&self, failure: IoFailure) {
        let mut kept = unpoisoned(self.failure.lock());
        let later = kept.take_if(|kept| failure.at < kept.at);
        let unused = kept.is_none().then(|| kept.replace(failure));
        drop(kept);
        drop((later, unused));
    }
}

impl<'env> Pipeline<'_, 'env> {
    /// Has the team call `work` for every part of every segment of a chunk, with that segment's
    /// index. No two tasks meet in a page of the block.
    pub fn share_out(
        &mut self,
        chunk: &Arc<Chunk>,
        work: impl Fn(&Chunk, usize, Segment) + Send + Sync + 'env,
    ) -> TaskGroupId {
        let (chunk, device) = (Arc::clone(chunk), self.stager.device());
        let leader = thread::current().id();
        self.team.post(chunk.shares.count, move |share| {
            for (index, segment) in chunk.shares.get(&chunk.segments, share..share + 1) {
                device.unless_forked(|| work(&chunk, index, segment));
                if let Err(error) = device.refuse_if_forked() {
                    if thread::current().id() == leader {
                        return;
                    }
                    // The child has this thread alone, and so no caller to give the error to.
                    abort(
                        "a child that was forked on a worker thread returned from `fill`",
                        &error,
                    );
                }
            }
            chunk.ended[share].store(true, Ordering::Release);
        })
    }

    /// Takes a chunk's failure, if it has one: the segments that are good, and the error.
    pub fn failure(&self, chunk: &Chunk) -> Option<(Vec<Segment>, Error)> {
        let IoFailure {
            at: (index, good_bytes),
            call,
            error,
        } = unpoisoned(chunk.failure.lock()).take()?;
        let (mut good, mut last) = (chunk.segments[..index].to_vec(), chunk.segments[index]);
        last.bytes = good_bytes;
        good.extend(Some(last).filter(|last| last.bytes > 0));
        let Outline { bytes, .. } = self.cutter.outlines()[last.piece];
        let (label, after) = (self.labels[last.piece], last.offset + last.bytes);
        let place = format!("{label}, after {after} of its {bytes} bytes");
        Some((good, Error::from_io(call, error).at(place)))
    }
}
