//! Leading a job in either direction: a block for each chunk, and its copies on the stream.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use super::blocks::{Risk, StagingBlock};
use super::chunk::{Arrangement, Cutter, Segment};
use super::copy::Copier;
use super::list::Label;
use super::pace::Pace;
use super::resources::Resources;
use super::send::send;
use super::tally::{ProgressFn, Tally};
use super::tasks::Chunk;
use crate::error::Result;
use crate::os::backoff::Backoff;
use crate::os::team::{self, Help, Team};
use crate::os::{HUGE_PAGE, SMALL_PAGE};
use crate::runtime::Direction;
use crate::transfer::{Event, InFlight, Stream, Submission, SubmitError, Transfer};

/// Pinned pieces go in steps of this size when somebody watches, so that they can be cancelled.
const PINNED_STEP: usize = 64 << 20;

/// The chunk of a reader or a writer, and of a job that the ring has no room for.
const SLOW_CHUNK: usize = 1 << 20;

/// A job with this many pieces is worth loading the gather kernel for.
pub(super) const MANY_PIECES: usize = 128;

/// A job whose device memory is bound, without the host's side of its pieces.
pub(super) struct BoundJob<'a, 'w> {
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

pub(super) struct Pipeline<'p, 'env> {
    pub stager: &'env Resources,
    pub stream: &'env Stream,
    pub team: &'p mut Team<'env>,
    pub cutter: Cutter,
    /// The bytes of the blocks that the job has. Whoever drops one says so here.
    pub held: usize,
    direction: Direction,
    risk: Risk,
    pub pace: Pace,
    /// The copies that use the caller's own memory.
    borrowed: InFlight,
    pub tally: Tally<'p>,
    pub labels: &'p [Label<'p>],
    backoff: Backoff,
}

/// Has `lead` run a job, and keeps the count of its leading bytes that are moved in `done`.
///
/// What tasks use must outlive this call: workers are gone only once it returns. A panic of the
/// user's code is returned, so that what is in flight can be parked and need not be waited for.
pub(super) fn run<'env>(
    job: BoundJob<'env, '_>,
    schedule: Schedule,
    done: &Cell<u64>,
    lead: impl FnOnce(&mut Pipeline<'_, 'env>) -> Result<()>,
) -> thread::Result<Result<()>> {
    let BoundJob {
        stager, mut bound, ..
    } = job;
    let (stream, tuning, outlines) = (bound.stream(), &stager.tuning, schedule.cutter.outlines());
    let shared = (outlines.iter())
        .filter(|piece| !matches!(piece.arrangement, Arrangement::Alone | Arrangement::Pinned))
        .fold(0usize, |sum, piece| sum.saturating_add(piece.bytes));
    let runs_user_code = job.watcher.is_some()
        || (outlines.iter()).any(|one| {
            matches!(
                one.arrangement,
                Arrangement::Alone | Arrangement::Elements { .. }
            )
        });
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
    let lead = |team: &mut Team<'env>| {
        let watcher = job.watcher.map(|watcher| watcher as &mut ProgressFn<'_>);
        let tally = Tally::new(&schedule.cutter, done, watcher);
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
            pace: Pace::new(tuning.burst),
            borrowed: InFlight::default(),
            tally,
            labels: job.labels,
            backoff: Backoff::new(),
        };
        let led = lead(&mut pipeline).and(pipeline.return_borrows());
        led.and_then(|()| pipeline.tally.report(stager.device()))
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
            Some(Arrangement::Pinned) if !self.tally.is_watched() => (isize::MAX as usize, None),
            // A copy of borrowed memory is waited for, so behind a busy stream it would keep the
            // job from being cancelled.
            Some(Arrangement::Pinned) if self.pace.place_gate(self.stream)? => (PINNED_STEP, None),
            Some(Arrangement::Pinned) => return Ok(None),
            Some(arrangement) => match self.take_block(arrangement)? {
                Some(block) => (block.bytes, Some(block)),
                None => return Ok(None),
            },
        };
        self.held += block.as_ref().map_or(0, |block| block.bytes);
        let (tuning, segments) = (&self.stager.tuning, self.cutter.cut(room));
        let used = segments.last().map_or(0, Segment::end);
        let by_size = used / tuning.task(self.direction, used, self.tally.total);
        let most = match self.team.workers() {
            0 => 1,
            _ => team::MOST_TASKS,
        };
        let tasks = by_size.max(segments.len() / 8).clamp(1, most);
        let chunk = Chunk::new(segments, tasks);
        Ok(Some((Arc::new(chunk), block)))
    }

    fn take_block(&mut self, arrangement: Arrangement) -> Result<Option<StagingBlock>> {
        let (tuning, blocks) = (&self.stager.tuning, &self.stager.blocks);
        let (Cutter { cut, left, .. }, workers) = (&self.cutter, self.team.workers());
        let (wish, window) = match arrangement {
            Arrangement::Alone => (SLOW_CHUNK, 4 * SLOW_CHUNK),
            // No two threads then meet in one huge page of the page cache.
            Arrangement::Written(_) => (HUGE_PAGE, (workers + 3) * HUGE_PAGE),
            _ => {
                // With room for the lead-in of a direct read, and for some gaps between pieces.
                let rest = left.saturating_add(2 * SMALL_PAGE);
                let wish = tuning.chunk(self.direction, self.team.free_workers(), *cut, *left);
                (wish.min(rest), tuning.window)
            }
        };
        let least = self.cutter.least_room();
        let pages = |bytes: usize| (bytes / SMALL_PAGE * SMALL_PAGE).max(least);
        let most = pages(wish.min(blocks.capacity() / 8));
        // An upload goes on filling blocks behind a busy stream, so that its caller is free sooner.
        let is_queued = self.direction == Direction::Up && self.pace.has_gate();
        if self.held > 0 && self.held + most > window && (!is_queued || self.pace.stream_moves()) {
            return Ok(None);
        }
        let sizes = (if self.held > 0 { most } else { pages(most / 8) }, most);
        if !self.pace.gate_passed {
            let block = blocks.take(sizes, self.held, self.risk.max(Risk::BusyStream))?;
            let awaits_its_own_event = !self.pace.has_gate() && self.held > 0;
            if block.is_some() || awaits_its_own_event || !self.pace.place_gate(self.stream)? {
                return Ok(block);
            }
        }
        let ordinary = || StagingBlock::ordinary(pages(most.min(SLOW_CHUNK)));
        let block = blocks.take(sizes, self.held, self.risk)?;
        Ok(block.or_else(|| (self.held == 0).then(ordinary)))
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
        self.pace
            .note_bytes(segments.iter().map(|segment| segment.bytes).sum());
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
        self.pace.note_event(transfer.as_ref());
        Ok(transfer)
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
        self.pace.note_event(&event);
        self.pace.note_bytes(segment.bytes);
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

    /// Counts segments as moved, but for those that follow missing bytes of their piece.
    pub fn count(&mut self, segments: &[Segment]) {
        self.tally.count(self.cutter.outlines(), segments);
    }

    /// Ends a round of the leader's loop: it reports, and works or waits if the round `moved`
    /// nothing.
    pub fn turn(&mut self, moved: bool) -> Result<()> {
        self.tally.report(self.stager.device())?;
        if moved || self.team.lend_a_hand() {
            self.backoff = Backoff::new();
        } else {
            self.backoff.wait_in_place();
        }
        // A `fill` function may have forked, and a child has no workers to wait for.
        self.stager.device().refuse_if_forked()
    }
}

impl Drop for Pipeline<'_, '_> {
    fn drop(&mut self) {
        _ = self.return_borrows();
    }
}
