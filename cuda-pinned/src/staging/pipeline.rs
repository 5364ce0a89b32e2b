//! What leading a job takes in either direction: blocks, workers, the stream and progress.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::blocks::{Risk, StagingBlock};
use super::chunk::{Cutter, Outline, Packing, Parts, Segment};
use super::copy::Copier;
use super::list::Label;
use super::resources::Resources;
use super::send::send;
use crate::error::{Error, ErrorKind, Result};
use crate::os::backoff::Backoff;
use crate::os::process::abort;
use crate::os::team::{self, Help, TaskGroupId, Team};
use crate::os::{HUGE_PAGE, SMALL_PAGE};
pub use crate::progress::Progress;
use crate::runtime::Direction;
use crate::sync::unpoisoned;
use crate::transfer::{Event, InFlight, Stream, Submission, SubmitError, Transfer};

/// Pinned pieces go in steps of this size when somebody watches, so that they can be cancelled.
const PINNED_STEP: usize = 64 << 20;

/// The chunk of a reader or a writer, and of a job that the ring has no room for.
const SLOW_CHUNK: usize = 1 << 20;

/// A job with this many pieces is worth loading the gather kernel for.
const MANY_PIECES: usize = 128;

/// The longest that a watcher goes unheard while the job waits.
const HEARTBEAT: Duration = Duration::from_millis(20);

pub(super) type ProgressFn<'a> = dyn FnMut(Progress) -> ControlFlow<()> + 'a;

/// A job whose device memory is bound, without the host's side of its pieces.
pub(super) struct Job<'a, 'w> {
    pub stager: &'a Resources,
    pub bound: Submission<'a>,
    pub watcher: Option<&'a mut ProgressFn<'w>>,
    pub labels: &'a [Label<'a>],
}

/// How a job is to be led.
pub(super) struct Schedule {
    pub direction: Direction,
    pub cutter: Cutter,
    /// The most threads that its pieces have work for.
    pub threads: usize,
    /// As [`Help::crowded_workers`].
    pub crowded_workers: usize,
}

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
    pub parts: Parts,
    /// For each part, whether its task has ended.
    ended: Box<[AtomicBool]>,
    failure: Mutex<Option<IoFailure>>,
}

impl Chunk {
    /// How many leading parts are done, of which `known` are known to be.
    pub fn leading_parts(&self, known: usize) -> usize {
        let more = self.ended[known..].iter();
        known + more.take_while(|part| part.load(Ordering::Acquire)).count()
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

pub(super) struct Pipeline<'p, 'env> {
    pub stager: &'env Resources,
    pub stream: &'env Stream,
    pub team: &'p mut Team<'env>,
    pub cutter: Cutter,
    /// The bytes of the blocks that the job has. Whoever drops one says so here.
    pub held: usize,
    direction: Direction,
    risk: Risk,
    /// The job's earliest event, and whether that has been seen to pass.
    gate: (Option<Event>, bool),
    /// The latest event, and the bytes enqueued since the stream last ran dry.
    burst: (Event, usize),
    /// The copies that use the caller's own memory.
    borrowed: InFlight,
    tally: Tally<'p>,
    labels: &'p [Label<'p>],
    watcher: Option<&'p mut ProgressFn<'p>>,
    heard: (u64, Option<Instant>),
    backoff: Backoff,
}

/// What has been moved of each piece, and so of the job's leading bytes.
struct Tally<'a> {
    moved: Vec<usize>,
    /// How many leading pieces are whole, and their bytes.
    whole: (usize, u64),
    done: &'a Cell<u64>,
    total: u64,
}

/// Has `lead` run a job, and keeps the count of its leading bytes that are moved in `done`.
///
/// What tasks use must outlive this call: workers are gone only once it returns. A panic of the
/// user's code is returned, so that what is in flight can be parked and need not be waited for.
pub(super) fn run<'env>(
    job: Job<'env, '_>,
    schedule: Schedule,
    done: &Cell<u64>,
    lead: impl FnOnce(&mut Pipeline<'_, 'env>) -> Result<()>,
) -> thread::Result<Result<()>> {
    let Job {
        stager, mut bound, ..
    } = job;
    let (stream, tuning, outlines) = (bound.stream(), &stager.tuning, schedule.cutter.outlines());
    let shared = (outlines.iter())
        .filter(|piece| !matches!(piece.packing, Packing::Alone | Packing::Pinned))
        .fold(0usize, |sum, piece| sum.saturating_add(piece.bytes));
    let runs_user_code = job.watcher.is_some()
        || (outlines.iter())
            .any(|one| matches!(one.packing, Packing::Alone | Packing::Elements { .. }));
    let most_workers = stager.threads.min(schedule.threads).saturating_sub(1);
    let help = Help {
        workers: tuning.workers(shared).min(most_workers),
        cpus: stager.cpus,
        long: shared >= tuning.long_job,
        crowded_workers: schedule.crowded_workers,
    };
    if !outlines.is_empty()
        && let Err(error) = bound.hand_over()
    {
        return Ok(Err(error.after(0)));
    }
    let tally = Tally {
        moved: vec![0; outlines.len()],
        whole: (0, 0),
        done,
        total: schedule.cutter.left as u64,
    };
    let lead = |team: &mut Team<'env>| {
        let mut pipeline = Pipeline {
            stager,
            stream,
            team,
            cutter: schedule.cutter,
            held: 0,
            direction: schedule.direction,
            risk: if runs_user_code {
                Risk::UserCode
            } else {
                Risk::None
            },
            gate: (None, false),
            burst: (Event::NONE, 0),
            borrowed: InFlight::default(),
            tally,
            labels: job.labels,
            watcher: job.watcher.map(|watcher| watcher as &mut ProgressFn<'_>),
            heard: (0, None),
            backoff: Backoff::new(),
        };
        let led = lead(&mut pipeline).and(pipeline.return_borrows());
        led.and_then(|()| pipeline.report_progress())
    };
    let runtime = stager.device().runtime();
    let led = catch_unwind(AssertUnwindSafe(|| team::with_team(runtime, help, lead)));
    if matches!(led, Ok(Ok(()))) && schedule.direction == Direction::Down {
        bound.ended();
        return led;
    }
    // Whatever went wrong, each chunk has seen to its own host memory.
    let finished = bound.finish(Ok(())).map(InFlight::detach);
    let ran = led?.and(finished.map_err(SubmitError::into_error));
    Ok(ran.map_err(|error| error.after(done.get())))
}

impl<'env> Pipeline<'_, 'env> {
    /// The next chunk and its block, which a pinned piece goes without. `None` if there is no
    /// chunk left, or it has to wait for the job's own earlier ones or its stream.
    pub fn next_chunk(&mut self) -> Result<Option<(Arc<Chunk>, Option<StagingBlock>)>> {
        let (room, block) = match self.cutter.peek() {
            None => return Ok(None),
            Some(Packing::Pinned) if self.watcher.is_none() => (isize::MAX as usize, None),
            // A copy of borrowed memory is waited for, so behind a busy stream it would keep the
            // job from being cancelled.
            Some(Packing::Pinned) if self.place_gate()? => (PINNED_STEP, None),
            Some(Packing::Pinned) => return Ok(None),
            Some(packing) => match self.take_block(packing)? {
                Some(block) => (block.bytes, Some(block)),
                None => return Ok(None),
            },
        };
        self.held += block.as_ref().map_or(0, |block| block.bytes);
        let (tuning, segments) = (&self.stager.tuning, self.cutter.cut(room));
        let used = segments.last().map_or(0, Segment::end);
        let by_size = used / tuning.task(self.direction, used, self.tally.total as usize);
        let most = match self.team.workers() {
            0 => 1,
            _ => team::MOST_TASKS,
        };
        let parts = Parts::of(&segments, by_size.max(segments.len() / 8).clamp(1, most));
        let chunk = Chunk {
            segments,
            parts,
            ended: (0..parts.count).map(|_| AtomicBool::new(false)).collect(),
            failure: Mutex::new(None),
        };
        Ok(Some((Arc::new(chunk), block)))
    }

    fn take_block(&mut self, packing: Packing) -> Result<Option<StagingBlock>> {
        let (tuning, blocks) = (&self.stager.tuning, &self.stager.blocks);
        let (place, workers) = ((self.cutter.cut, self.cutter.left), self.team.workers());
        let (wish, window) = match packing {
            Packing::Alone => (SLOW_CHUNK, 4 * SLOW_CHUNK),
            // No two threads then meet in one huge page of the page cache.
            Packing::Written(_) => (HUGE_PAGE, (workers + 3) * HUGE_PAGE),
            _ => {
                // With room for the lead-in of a direct read, and for some gaps between pieces.
                let rest = self.cutter.left.saturating_add(2 * SMALL_PAGE);
                let wish = tuning.chunk(self.direction, self.team.free_workers(), place);
                (wish.min(rest), tuning.window)
            }
        };
        let least = self.cutter.least_room();
        let pages = |bytes: usize| (bytes / SMALL_PAGE * SMALL_PAGE).max(least);
        let most = pages(wish.min(blocks.capacity() / 8));
        // An upload goes on filling blocks behind a busy stream, so that its caller is free sooner.
        let is_queued = self.direction == Direction::Up && self.gate.0.is_some();
        if self.held > 0 && self.held + most > window && (!is_queued || self.stream_moves()) {
            return Ok(None);
        }
        let sizes = (if self.held > 0 { most } else { pages(most / 8) }, most);
        if !self.gate.1 {
            let block = blocks.take(sizes, self.held, self.risk.max(Risk::BusyStream))?;
            let awaits_its_own_event = self.gate.0.is_none() && self.held > 0;
            if block.is_some() || awaits_its_own_event || !self.place_gate()? {
                return Ok(block);
            }
        }
        let ordinary = || StagingBlock::ordinary(pages(most.min(SLOW_CHUNK)));
        let block = blocks.take(sizes, self.held, self.risk)?;
        Ok(block.or_else(|| (self.held == 0).then(ordinary)))
    }

    /// Makes sure that the job has an event on its stream, and says whether that has passed.
    fn place_gate(&mut self) -> Result<bool> {
        if self.gate.0.is_none() {
            self.gate.0 = Some(self.stream.mark(&self.stream.enter()?, false)?);
        }
        Ok(self.stream_moves())
    }

    fn stream_moves(&mut self) -> bool {
        self.gate.1 = self.gate.1 || self.gate.0.as_ref().is_some_and(Event::is_done);
        self.gate.1
    }

    /// Whether to enqueue more now, or else to let the stream run dry first.
    pub fn may_send(&mut self) -> bool {
        if self.burst.1 >= self.stager.tuning.burst && self.stream_moves() {
            if !self.burst.0.is_done() {
                return false;
            }
            self.burst.1 = 0;
        }
        true
    }

    fn note_event(&mut self, event: &Event) {
        self.gate.0.get_or_insert_with(|| event.clone());
        self.burst.0 = event.clone();
    }

    /// Enqueues copies of a chunk.
    ///
    /// # Safety
    /// The segments are the cutter's for this block, or parts of them, and no task is using those.
    /// The block outlives `work`, or goes with it to [`close`](Self::close).
    pub unsafe fn send(
        &mut self,
        work: &mut Submission<'_>,
        block: &StagingBlock,
        segments: &[Segment],
    ) -> Result<()> {
        let many = self.cutter.outlines().len() >= MANY_PIECES;
        self.burst.1 += segments.iter().map(|segment| segment.bytes).sum::<usize>();
        // SAFETY: the job's device memory stays bound until after this work, and the caller keeps
        // the block.
        unsafe { send(work, self.direction, (block, segments), many) }
    }

    /// Makes a transfer of the copies that were enqueued for a block.
    pub fn close(
        &mut self,
        work: Submission<'_>,
        enqueued: Result<()>,
        block: StagingBlock,
    ) -> Result<Transfer<StagingBlock>> {
        let transfer = Transfer::of(work, enqueued, block)?;
        self.note_event(transfer.as_ref());
        Ok(transfer)
    }

    /// The bytes that have been counted as moved, and those that have not.
    pub fn place(&self) -> (usize, usize) {
        let done = self.tally.done.get();
        (done as usize, (self.tally.total - done) as usize)
    }

    /// Enqueues a copy of the caller's pinned memory, which the job then waits for before it ends.
    ///
    /// # Safety
    /// The segment is the cutter's, and its piece's host memory starts at `start` and is borrowed
    /// for the job as its direction needs.
    pub unsafe fn send_pinned(&mut self, segment: Segment, start: u64) -> Result<Event> {
        let (host, direction) = (start as usize + segment.offset, self.direction);
        let mut submission = Submission::new(self.stream);
        let enqueued = submission.host(host, direction).and_then(|_| {
            // SAFETY: the caller vouches for both ranges, and `return_borrows` waits for the copy.
            unsafe { submission.copy(direction, host, segment.device, segment.bytes) }
        });
        let work = submission.finish(enqueued).map_err(SubmitError::or_abort)?;
        let event = work.event.clone();
        self.borrowed.follow(work);
        self.note_event(&event);
        self.burst.1 = self.burst.1.saturating_add(segment.bytes);
        Ok(event)
    }

    fn return_borrows(&mut self) -> Result<()> {
        let borrowed = std::mem::take(&mut self.borrowed);
        // The GPU uses the parent's memory, and none of a child's.
        self.stager.device().refuse_if_forked()?;
        self.stream.wait_or_abort(&borrowed.event)
    }

    pub fn copier(&self) -> Copier {
        self.stager
            .tuning
            .copier(self.direction, self.team.free_workers())
    }

    /// Has the team call `work` for every part of every segment of a chunk, with that segment's
    /// index. No two parts share a page of the block.
    pub fn share_out(
        &mut self,
        chunk: &Arc<Chunk>,
        work: impl Fn(&Chunk, usize, Segment) + Send + Sync + 'env,
    ) -> TaskGroupId {
        let (chunk, device) = (Arc::clone(chunk), self.stager.device());
        let leader = thread::current().id();
        self.team.post(chunk.parts.count, move |part| {
            for (index, segment) in chunk.parts.get(&chunk.segments, part..part + 1) {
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
            chunk.ended[part].store(true, Ordering::Release);
        })
    }

    /// Takes a chunk's failure, if it has one: the segments that are good, and the error.
    pub fn failure(&self, chunk: &Chunk) -> Option<(Vec<Segment>, Error)> {
        let IoFailure { at, call, error } = unpoisoned(chunk.failure.lock()).take()?;
        let (mut good, mut last) = (chunk.segments[..at.0].to_vec(), chunk.segments[at.0]);
        last.bytes = at.1;
        good.extend(Some(last).filter(|last| last.bytes > 0));
        let Outline { bytes, .. } = self.cutter.outlines()[last.piece];
        let (label, after) = (self.labels[last.piece], last.offset + last.bytes);
        let place = format!("{label}, after {after} of its {bytes} bytes");
        Some((good, Error::from_io(call, error).at(place)))
    }

    /// Counts segments as moved, but for those that follow missing bytes of their piece.
    pub fn count(&mut self, segments: &[Segment]) {
        let Tally { moved, whole, .. } = &mut self.tally;
        for segment in segments {
            if moved[segment.piece] == segment.offset {
                moved[segment.piece] += segment.bytes;
            }
        }
        let outlines = self.cutter.outlines();
        while let Some(piece) = outlines.get(whole.0).filter(|p| p.bytes == moved[whole.0]) {
            *whole = (whole.0 + 1, whole.1 + piece.bytes as u64);
        }
        let done = whole.1 + moved.get(whole.0).map_or(0, |&bytes| bytes as u64);
        self.tally.done.set(done);
    }

    /// Ends a round of the leader's loop: it reports, and works or waits if the round `moved`
    /// nothing.
    pub fn turn(&mut self, moved: bool) -> Result<()> {
        self.report_progress()?;
        if moved || self.team.lend_a_hand() {
            self.backoff = Backoff::new();
        } else {
            self.backoff.wait_in_place();
        }
        // A `fill` function may have forked, and a child has no workers to wait for.
        self.stager.device().refuse_if_forked()
    }

    fn report_progress(&mut self) -> Result<()> {
        let Some(watcher) = &mut self.watcher else {
            return Ok(());
        };
        let (done, total) = (self.tally.done.get(), self.tally.total);
        if done == self.heard.0 && self.heard.1.is_some_and(|at| at.elapsed() < HEARTBEAT) {
            return Ok(());
        }
        let verdict = watcher(Progress { done, total });
        self.stager.device().refuse_if_forked()?;
        self.heard = (done, Some(Instant::now()));
        if verdict.is_break() && done < total {
            return Err(Error::new(ErrorKind::Cancelled, "the job was cancelled"));
        }
        Ok(())
    }
}

impl Drop for Pipeline<'_, '_> {
    fn drop(&mut self) {
        _ = self.return_borrows();
    }
}
