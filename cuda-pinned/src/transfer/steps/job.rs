//! One job, as its handle, the watcher and its runner share it.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::{Ending, Runner, Steps};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result, with_retries};
use crate::memory::Foreign;
use crate::runtime::Direction;
use crate::sync::{contain, unpoisoned};
use crate::transfer::lifecycle::Kept;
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
    /// Does a step on `stream`, or ends with that error. `true` if it wants another turn.
    fn take_turn(&self, stream: Result<&Stream>) -> bool;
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

    /// An event behind the last step, or `None` if there are more.
    fn step(&self, steps: &mut S, stream: &Stream) -> Result<Option<Event>> {
        // A gate that nobody could be found to watch is still pending.
        self.gate.poll().ok_or_else(no_thread)?.into_result()?;
        let panicked = |_| Err(Error::new(ErrorKind::Cancelled, "a panic ended the work"));
        let end = |more: bool| match more {
            true => Ok(None),
            false => with_retries(|| stream.mark(&stream.enter()?, false)).map(Some),
        };
        let more = catch_unwind(AssertUnwindSafe(|| steps.step(stream))).unwrap_or_else(panicked);
        // The caller has no way to order its own work after copies that are left in flight.
        more.and_then(end).inspect_err(|_| _ = stream.drain())
    }
}

fn no_thread() -> Error {
    Error::from_io("pthread_create", std::io::ErrorKind::WouldBlock.into())
}

impl<S: Steps> Queued for Job<S> {
    fn take_turn(&self, stream: Result<&Stream>) -> bool {
        let mut state = unpoisoned(self.state.lock());
        let mut steps = match mem::replace(&mut state.phase, Phase::Running) {
            Phase::Waiting(steps) => steps,
            phase => {
                state.phase = phase;
                return false;
            }
        };
        drop(state);
        let next = match stream.and_then(|stream| self.step(&mut steps, stream)) {
            Ok(None) => Phase::Waiting(steps),
            Ok(Some(end)) => Phase::Ended(Ok((steps, end))),
            Err(error) => Phase::Ended(Err(Failed::returning(error, steps))),
        };
        let mut state = unpoisoned(self.state.lock());
        if matches!(state.phase, Phase::Over) {
            drop(state);
            self.device.drop_elsewhere(next);
            return false;
        }
        state.phase = next;
        if matches!(state.phase, Phase::Waiting(_)) {
            return true;
        }
        let waker = state.waker.take();
        drop(state);
        self.ended.notify_all();
        if let Some(waker) = waker {
            contain(|| waker.wake_by_ref());
            // It may be the last hold on its task, and so on that task's buffers.
            self.device.drop_elsewhere(waker);
        }
        false
    }
}

/// The gate is no longer pending.
impl<S: Steps> Wake for Job<S> {
    fn wake(self: Arc<Self>) {
        Runner::add(&self.device, self.direction, self.clone());
    }
}

impl Device {
    /// Has the releaser drop `value`, whose destructor may stall or run a user's code.
    pub(crate) fn drop_elsewhere(&self, value: impl Send + 'static) {
        self.release_elsewhere(Kept::of(Foreign {
            device: self.clone(),
            bytes: 0,
            value: Some(value),
        }));
    }
}
