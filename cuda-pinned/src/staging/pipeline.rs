//! What leading a job takes in either direction: slots, workers, waiting and progress.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::chunk::{Cutter, Segment, Shape};
use super::file::BLOCK;
use super::slots::Lease;
use super::tasks::{Batch, Task, Tasks};
use super::tuning::Work;
use super::{Progress, Stager};
use crate::error::{Error, ErrorKind, Result};
use crate::os::backoff::Backoff;
use crate::os::team::{self, Crew};
use crate::runtime::Direction;
use crate::transfer::{Event, InFlight, Stopped, Stream, Submission};

/// Pinned pieces go in steps of this size when somebody watches, so that they can be cancelled.
const DIRECT_STEP: usize = 64 << 20;

/// Threads that keep up with the link have fewer chunks than this in hand.
const BEHIND: usize = 3;

/// The longest that a watcher goes unheard while the job waits.
const HEARTBEAT: Duration = Duration::from_millis(20);

pub(super) type Watcher<'a> = dyn FnMut(Progress) -> ControlFlow<()> + 'a;

/// A piece whose device memory is bound. It is not empty.
pub(super) struct Piece<H> {
    pub host: H,
    pub device: usize,
    pub bytes: usize,
}

impl<H> Piece<H> {
    pub fn map<G>(self, host: impl FnOnce(H) -> G) -> Piece<G> {
        Piece {
            host: host(self.host),
            device: self.device,
            bytes: self.bytes,
        }
    }
}

pub(super) struct Pipeline<'p, 'a> {
    pub stager: &'a Stager,
    pub stream: &'a Stream,
    pub cutter: Cutter,
    /// The leading bytes of the job that are done.
    pub done: u64,
    total: u64,
    work: Work,
    /// For how many chunks in a row the threads have been behind the link.
    lag: usize,
    tasks: &'p Tasks<'a>,
    crew: &'p Crew<'p>,
    /// The threads on the job, the leader included.
    threads: usize,
    chunk_bytes: usize,
    pub grain: usize,
    /// An event on the stream, once there was reason to ask whether it is busy.
    gate: Option<Event>,
    /// The copies that use the caller's own memory.
    borrowed: InFlight,
    /// Whether it has a watcher, a reader or a writer, any of which may use the stager in turn.
    calls_back: bool,
    watcher: Option<&'p mut Watcher<'a>>,
    heard: (u64, Option<Instant>),
    backoff: Backoff,
}

struct Counted<'a>(&'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Has `lead` run a job whose device memory is bound to `bound`.
///
/// What tasks use must outlive this call: workers are gone only once it returns.
pub(super) fn run<'a>(
    (stager, work): (&'a Stager, Work),
    mut bound: Submission<'_>,
    stream: &'a Stream,
    shapes: Vec<(usize, Shape)>,
    watcher: Option<&mut Watcher<'a>>,
    lead: impl for<'p> FnOnce(&mut Pipeline<'p, 'a>) -> Result<()>,
) -> Result<()> {
    let size = |wanted: fn(Shape) -> bool| {
        let sizes = shapes.iter().filter(|(_, shape)| wanted(*shape));
        sizes.fold(0usize, |sum, (bytes, _)| sum.saturating_add(*bytes))
    };
    let (total, staged) = (size(|_| true), size(|shape| shape != Shape::Direct));
    let shared = size(|shape| matches!(shape, Shape::Packed | Shape::Blocks(_)));
    let calls_back = watcher.is_some() || size(|shape| shape == Shape::Alone) > 0;
    let (tuning, runtime) = (stager.tuning(), stager.device().runtime());
    let threads = tuning.threads(work, shared, stager.threads());
    let workers = (shared / tuning.bytes_per_worker).min(threads - 1);
    let blocks = |bytes: usize| (bytes / BLOCK).max(1) * BLOCK;
    let chunk_bytes = (staged / tuning.chunks).max(tuning.least_chunk);
    let chunk_bytes = blocks(chunk_bytes.min(stager.slots().slot_bytes()));
    // Small enough that all the threads finish an early chunk together, and the link starts soon.
    let grain = blocks(
        (shared / (8 * (workers + 1)))
            .max(32 << 10)
            .min(tuning.grain),
    );
    let tasks = Tasks::new(
        runtime,
        (shared / grain + shapes.len() + tuning.chunks).min(512),
    );

    if total > 0 {
        bound.hand_over().map_err(|error| error.after(0))?;
    }
    stager.jobs().fetch_add(1, Ordering::Relaxed);
    let _counted = Counted(stager.jobs());
    let (led, done) = team::with_crew(runtime, workers, &|| tasks.step(), |crew| {
        let mut pipeline = Pipeline {
            stager,
            stream,
            cutter: Cutter::new(shapes),
            done: 0,
            total: total as u64,
            work,
            lag: 0,
            tasks: &tasks,
            crew,
            threads: workers + 1,
            chunk_bytes,
            grain,
            gate: None,
            borrowed: InFlight::default(),
            calls_back,
            watcher,
            heard: (0, None),
            backoff: Backoff::new(),
        };
        // They wake while the leader does its earliest CUDA calls. Waking them after those, or
        // having one wake the rest, measured a tenth to a quarter slower.
        crew.call();
        let led = lead(&mut pipeline).and(pipeline.return_borrows());
        (led.and_then(|()| pipeline.tell_watcher()), pipeline.done)
    });
    // Whatever went wrong, each chunk has seen to its own host memory.
    let finished = bound
        .finish(Ok(()))
        .map(InFlight::detach)
        .map_err(|stopped| stopped.error);
    led.and(finished).map_err(|error| error.after(done))
}

impl<'a> Pipeline<'_, 'a> {
    /// The most slots that this job may hold now.
    pub fn depth(&self) -> usize {
        let count = self.stager.slots().count();
        let share = count / self.stager.jobs().load(Ordering::Relaxed);
        // Never the whole ring: the job's slots may stay with its stream, or be lost with it.
        share.min(count - 2).min(self.stager.tuning().depth).max(2)
    }

    /// The next chunk and its slot, which a pinned piece goes without. `None` if there is no
    /// chunk left, or it has to wait.
    pub fn next_chunk(&mut self) -> Result<Option<(Vec<Segment>, Option<Lease>)>> {
        Ok(match self.cutter.peek() {
            None => None,
            Some(Shape::Direct) if self.watcher.is_none() => {
                Some((self.cutter.cut(usize::MAX / BLOCK * BLOCK), None))
            }
            // A copy of borrowed memory is waited for, so behind a busy stream it would keep the
            // job from being cancelled.
            Some(Shape::Direct) => {
                self.place_gate()?;
                self.stream_moves()
                    .then(|| (self.cutter.cut(DIRECT_STEP), None))
            }
            Some(_) => self
                .take_slot()?
                .map(|slot| (self.cutter.cut(self.chunk_bytes), Some(slot))),
        })
    }

    fn place_gate(&mut self) -> Result<()> {
        if self.gate.is_none() {
            self.gate = Some(self.stream.mark(&self.stream.enter()?, false)?);
        }
        Ok(())
    }

    fn stream_moves(&self) -> bool {
        self.gate.as_ref().is_some_and(Event::is_done)
    }

    fn take_slot(&mut self) -> Result<Option<Lease>> {
        let slots = self.stager.slots();
        if !self.stream_moves() {
            let slot = slots.take_spare()?;
            if slot.is_none() {
                self.place_gate()?;
            }
            return Ok(slot);
        }
        // The last slot is for jobs that are sure to give it back.
        slots.take(usize::from(self.calls_back))
    }

    /// Enqueues the copies of a chunk that lies in `slot`.
    ///
    /// # Safety
    /// The segments are the cutter's, of `pieces`, and no task is using the slot. The lease that
    /// comes back is not dropped, nor its slot touched, before the event that comes with it.
    pub unsafe fn send<H>(
        &self,
        pieces: &[Piece<H>],
        segments: &[Segment],
        slot: Lease,
    ) -> Result<(Lease, Event)> {
        let mut submission = Submission::new(self.stream);
        let enqueued = segments.iter().try_for_each(|segment| {
            let (host, device) = (
                slot.address() + segment.in_slot,
                pieces[segment.piece].device + segment.offset,
            );
            // SAFETY: the segment lies in the slot and in its piece, whose device memory stays
            // bound until after this copy. The caller keeps the slot.
            unsafe { submission.copy(self.work.direction(), host, device, segment.bytes) }
        });
        let (slot, work) = slot
            .submitted(submission.finish(enqueued))
            .map_err(|(_, error)| error)?;
        Ok((slot, work.event))
    }

    /// Enqueues a copy of the caller's pinned memory, which the job then waits for before it ends.
    ///
    /// # Safety
    /// The segment is the cutter's, of `piece`, whose host memory starts at `host` and is borrowed
    /// for the job as its direction needs.
    pub unsafe fn send_direct<H>(
        &mut self,
        piece: &Piece<H>,
        host: usize,
        segment: Segment,
    ) -> Result<Event> {
        let (host, device) = (host + segment.offset, piece.device + segment.offset);
        let mut submission = Submission::new(self.stream);
        let enqueued = submission.host(host, self.work.direction()).and_then(|_| {
            // SAFETY: the caller vouches for both ranges, and `return_borrows` waits for the copy.
            unsafe { submission.copy(self.work.direction(), host, device, segment.bytes) }
        });
        let work = submission.finish(enqueued).map_err(Stopped::or_abort)?;
        self.borrowed.follow(work);
        Ok(self.borrowed.event.clone())
    }

    fn return_borrows(&mut self) -> Result<()> {
        let borrowed = std::mem::take(&mut self.borrowed);
        self.stream.wait_or_abort(&borrowed.event)
    }

    /// Hears that a chunk has come down, behind `waiting` others that are not emptied yet.
    pub fn note_arrival(&mut self, waiting: usize) {
        self.lag = if waiting >= BEHIND { self.lag + 1 } else { 0 };
        if self.work == Work::Down && self.lag >= self.stager.tuning().lagging_chunks {
            self.work = Work::DownLagging;
        }
    }

    /// Has the workers copy a range.
    ///
    /// # Safety
    /// As [`Tasks::post`].
    pub unsafe fn post_copy(&self, from: usize, to: usize, bytes: usize, batch: &Arc<Batch>) {
        let job = (
            self.total as usize,
            (self.total - self.cutter.position()) as usize,
        );
        let copier = self.stager.tuning().copier(self.work, job, self.threads);
        for start in (0..bytes).step_by(self.grain) {
            let bytes = self.grain.min(bytes - start);
            let task = Task::Copy {
                copier,
                from: from + start,
                to: to + start,
                bytes,
            };
            // SAFETY: the task lies in the caller's ranges, and apart from the others.
            unsafe { self.post(task, batch) };
        }
    }

    /// # Safety
    /// As [`Tasks::post`].
    pub unsafe fn post(&self, task: Task<'a>, batch: &Arc<Batch>) {
        // SAFETY: the caller's promise, and only the leader has the pipeline.
        unsafe { self.tasks.post(task, batch) };
        self.crew.call();
    }

    /// Ends a round of the leader's loop: it reports, and works or waits if the round `moved`
    /// nothing.
    pub fn turn(&mut self, moved: bool) -> Result<()> {
        self.tell_watcher()?;
        if moved || self.tasks.step() {
            self.backoff = Backoff::new();
        } else {
            self.backoff.wait();
        }
        Ok(())
    }

    fn tell_watcher(&mut self) -> Result<()> {
        let Some(watcher) = &mut self.watcher else {
            return Ok(());
        };
        if self.done == self.heard.0 && self.heard.1.is_some_and(|at| at.elapsed() < HEARTBEAT) {
            return Ok(());
        }
        let verdict = watcher(Progress {
            done: self.done,
            total: self.total,
        });
        self.heard = (self.done, Some(Instant::now()));
        if verdict.is_break() && self.done < self.total {
            return Err(Error::new(ErrorKind::Cancelled, "the job was cancelled"));
        }
        self.stager.device().refuse_if_forked()
    }
}

impl Drop for Pipeline<'_, '_> {
    fn drop(&mut self) {
        _ = self.return_borrows();
    }
}

/// How a slice of the caller's gets to or from the device.
pub(super) fn shape_of_memory(
    stream: &Stream,
    (address, bytes): (usize, usize),
    direction: Direction,
) -> Result<Shape> {
    // The driver refuses a range that runs out of its registration, so that one is staged.
    let pin = Submission::new(stream).pin_at(address, direction)?;
    Ok(if pin.is_some_and(|pin| pin.holds(address, bytes)) {
        Shape::Direct
    } else {
        Shape::Packed
    })
}
