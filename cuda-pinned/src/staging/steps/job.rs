//! One job, as its handle, the watcher and its runner share it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;
use std::{io, mem};

use super::{Ending, Runner, Steps};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result, with_retries};
use crate::runtime::Direction;
use crate::staging::owned::OwnedCopy;
use crate::sync::{contain, unpoisoned};
use crate::transfer::{Event, Stream};

enum Phase<S> {
    /// For its gate, or for its turn.
    Waiting(S),
    /// The runner has the steps.
    Running,
    Ended(Ending<S>),
    /// Its handle has the result, or is gone.
    Over,
}

struct State<S> {
    phase: Phase<S>,
    waker: Option<Waker>,
}

pub(super) struct Job<S> {
    pub device: Device,
    pub gate: Event,
    direction: Direction,
    state: Mutex<State<S>>,
    ended: Condvar,
}

/// A job, whatever its steps are.
pub(super) trait Queued: Send + Sync {
    /// `None` if it has been cancelled.
    fn begin_turn(self: Arc<Self>) -> Option<Box<dyn Turn>>;
}

/// A job whose steps the runner has.
pub(super) trait Turn {
    fn short_copy(&self) -> Option<&OwnedCopy>;

    /// Does a step on `stream`, unless its short copy `is_made`, or ends with that error. It gives
    /// the job if that wants another turn.
    fn finish(self: Box<Self>, stream: Result<&Stream>, is_made: bool) -> Option<Arc<dyn Queued>>;
}

struct Running<S> {
    job: Arc<Job<S>>,
    steps: S,
}

impl<S: Steps> Job<S> {
    pub fn new(device: &Device, direction: Direction, gate: Event, steps: S) -> Self {
        let (phase, waker) = (Phase::Waiting(steps), None);
        Self {
            device: device.clone(),
            gate,
            direction,
            state: Mutex::new(State { phase, waker }),
            ended: Condvar::new(),
        }
    }

    pub fn wait_timeout(&self, time: Duration) -> bool {
        let goes_on = |state: &mut State<S>| !matches!(state.phase, Phase::Ended(_));
        (self.device.lock_unless_forked(&self.state)).is_none_or(|state| {
            let (mut state, _) = unpoisoned(self.ended.wait_timeout_while(state, time, goes_on));
            !goes_on(&mut state)
        })
    }

    /// The result, or else `waker` is woken once there is one.
    pub fn take_ending(&self, waker: &Waker) -> Option<Ending<S>> {
        if let Err(error) = self.device.refuse_if_forked() {
            return Some(Err(Failed::leaked(error)));
        }
        // Declared before the guard, since cloning and dropping a waker run a user's code.
        let mut waker = Some(waker.clone());
        let mut state = unpoisoned(self.state.lock());
        match mem::replace(&mut state.phase, Phase::Over) {
            Phase::Ended(ending) => return Some(ending),
            phase => state.phase = phase,
        }
        mem::swap(&mut state.waker, &mut waker);
        None
    }

    pub fn cancel(&self) {
        let (phase, waker) = (Phase::Over, None);
        let was = mem::replace(&mut *unpoisoned(self.state.lock()), State { phase, waker });
        if !matches!(was.phase, Phase::Running | Phase::Over) {
            self.device.drop_elsewhere(was.phase);
        }
    }
}

impl<S: Steps> Queued for Job<S> {
    fn begin_turn(self: Arc<Self>) -> Option<Box<dyn Turn>> {
        let mut state = unpoisoned(self.state.lock());
        match mem::replace(&mut state.phase, Phase::Running) {
            Phase::Waiting(steps) => {
                drop(state);
                Some(Box::new(Running { job: self, steps }))
            }
            phase => {
                state.phase = phase;
                None
            }
        }
    }
}

impl<S: Steps> Running<S> {
    fn require_passed(&self) -> Result<()> {
        // A gate that no thread could be started to watch is still pending.
        let no_thread = || Error::from_io("pthread_create", io::ErrorKind::WouldBlock.into());
        self.job.gate.poll().ok_or_else(no_thread)?.into_result()
    }

    /// An event behind the last step, or `None` if there are more.
    fn step(&mut self, stream: &Stream, is_made: bool) -> Result<Option<Event>> {
        self.require_passed()?;
        let step = || match !is_made && self.steps.step(stream)? {
            true => Ok(None),
            false => with_retries(|| stream.mark(&stream.enter()?, false)).map(Some),
        };
        let panicked = |_| Err(Error::new(ErrorKind::Cancelled, "a panic ended the work"));
        let stepped = catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(panicked);
        // The caller has no way to order its own work after copies that are left in flight.
        stepped.inspect_err(|_| _ = stream.drain())
    }
}

impl<S: Steps> Turn for Running<S> {
    fn short_copy(&self) -> Option<&OwnedCopy> {
        self.require_passed().ok().and(self.steps.short_copy())
    }

    fn finish(
        mut self: Box<Self>,
        stream: Result<&Stream>,
        is_made: bool,
    ) -> Option<Arc<dyn Queued>> {
        let stepped = stream.and_then(|stream| self.step(stream, is_made));
        let Self { job, steps } = *self;
        let next = match stepped {
            Ok(None) => Phase::Waiting(steps),
            Ok(Some(end)) => Phase::Ended(Ok((steps, end))),
            Err(error) => Phase::Ended(Err(Failed::returning(error, steps))),
        };
        let mut state = unpoisoned(job.state.lock());
        if matches!(state.phase, Phase::Over) {
            drop(state);
            job.device.drop_elsewhere(next);
            return None;
        }
        state.phase = next;
        if matches!(state.phase, Phase::Waiting(_)) {
            drop(state);
            return Some(job);
        }
        let waker = state.waker.take();
        drop(state);
        job.ended.notify_all();
        if let Some(waker) = waker {
            contain(|| waker.wake_by_ref());
            // It may be the last hold on its task, and so on that task's buffers.
            job.device.drop_elsewhere(waker);
        }
        None
    }
}

/// The gate is no longer pending.
impl<S: Steps> Wake for Job<S> {
    fn wake(self: Arc<Self>) {
        Runner::add(&self.device, self.direction, self.clone());
    }
}
