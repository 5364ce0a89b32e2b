//! Jobs that need a thread, for callers that must not wait.
//!
//! A job starts with an event on its caller's stream, its *gate*. Until that has passed it is a
//! waker in the watcher's list, and no more. It then joins the queue of a [`Runner`], which does
//! one step of each job in turn, on a private stream.
#![forbid(unsafe_code)]

mod job;
mod runner;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use job::Job;
use runner::Runner;

use super::owned::OwnedCopy;
use crate::device::Device;
use crate::error::{Error, Failed, Result, with_retries};
use crate::runtime::Direction;
use crate::trace::impl_debug;
use crate::transfer::{Event, Stream, TaskWait};

/// About what one step should move. The link then has 2.5 ms of work for each pause between steps,
/// and that is also how long a step makes other jobs wait.
pub const STEP: usize = 128 << 20;

/// The work of a [`Background`]. Other jobs wait while it runs, so it is never a user's code.
pub trait Steps: Send + 'static {
    /// Does the next few milliseconds, on the same stream each time. `true` while there is more.
    ///
    /// # Errors
    /// The job ends with the error.
    fn step(&mut self, stream: &Stream) -> Result<bool>;

    /// All of the job, if that is one short copy. The runner may make it along with those of other
    /// jobs, and then does not call [`step`](Self::step).
    fn short_copy(&self) -> Option<&OwnedCopy> {
        None
    }
}

/// The steps, and an event behind what they have enqueued.
type Ending<S> = Result<(S, Event), Failed<S>>;

enum Handle<S> {
    Started(Arc<Job<S>>, TaskWait),
    Refused(Device, Failed<S>),
    Spent,
}

/// Steps that run after a stream's earlier work, and beside its later work.
///
/// Dropping it stops them before the next, and a background thread then drops them.
#[must_use = "dropping it stops the job"]
pub struct Background<S: Steps>(Handle<S>);

impl<S: Steps> Background<S> {
    /// For steps that copy to the device.
    pub fn uploading(after: &Stream, steps: S) -> Self {
        Self::start(after, Direction::Up, steps)
    }

    /// For steps that copy from the device.
    pub fn downloading(after: &Stream, steps: S) -> Self {
        Self::start(after, Direction::Down, steps)
    }

    fn start(after: &Stream, direction: Direction, steps: S) -> Self {
        match with_retries(|| after.mark(&after.enter()?, false)) {
            Ok(gate) => Self::behind(after.device(), gate, direction, steps),
            Err(error) => Self::refused(after, error, steps),
        }
    }

    /// For a caller that has recorded the gate itself.
    pub(crate) fn behind(device: &Device, gate: Event, direction: Direction, steps: S) -> Self {
        let job = Arc::new(Job::new(device, direction, gate, steps));
        let (waker, mut watch) = (Waker::from(Arc::clone(&job)), TaskWait::default());
        match job.gate.is_done() {
            true => waker.wake(),
            false => watch.arm(&job.gate, &waker),
        }
        Self(Handle::Started(job, watch))
    }

    pub(crate) fn refused(after: &Stream, error: Error, steps: S) -> Self {
        let failed = Failed::returning(error, steps);
        Self(Handle::Refused(after.device().clone(), failed))
    }

    /// Waits for at most `time`, and says whether [`wait`](Self::wait) would return at once.
    pub fn wait_timeout(&self, time: Duration) -> bool {
        match &self.0 {
            Handle::Started(job, _) => job.wait_timeout(time),
            _ => true,
        }
    }

    /// Waits for the last step.
    ///
    /// # Errors
    /// That of the gate or of a step. The private stream has then been waited for.
    pub fn wait(mut self) -> Ending<S> {
        while !self.wait_timeout(Duration::from_secs(3600)) {}
        self.ending(Waker::noop()).expect("the job has ended")
    }

    fn ending(&mut self, waker: &Waker) -> Option<Ending<S>> {
        let ending = match &self.0 {
            Handle::Started(job, _) => Some(job.take_ending(waker)?),
            _ => None,
        };
        match std::mem::replace(&mut self.0, Handle::Spent) {
            Handle::Started(job, watch) => let_go(job, watch),
            Handle::Refused(_, failed) => return Some(Err(failed)),
            Handle::Spent => panic!("the job has given its result already"),
        }
        ending
    }
}

fn let_go<S: Steps>(job: Arc<Job<S>>, watch: TaskWait) {
    let device = job.device.clone();
    if let Some((job, mut watch)) = device.leak_if_forked((job, watch), 0) {
        watch.disarm(&job.gate);
        job.cancel();
    }
}

impl<S: Steps> Unpin for Background<S> {}

impl<S: Steps> Future for Background<S> {
    type Output = Ending<S>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Ending<S>> {
        (self.get_mut().ending(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<S: Steps> Drop for Background<S> {
    fn drop(&mut self) {
        match std::mem::replace(&mut self.0, Handle::Spent) {
            Handle::Started(job, watch) => let_go(job, watch),
            Handle::Refused(device, failed) => device.drop_elsewhere(failed),
            Handle::Spent => {}
        }
    }
}

impl_debug!([S: Steps] Background<S>, |_this| "Background");
