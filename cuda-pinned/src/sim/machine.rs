//! A machine's state, its one lock, and what every call has in common.

#![forbid(unsafe_code)]

use std::collections::{HashMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};

use super::builder::SimBuilder;
use super::calls::Simulator;
use super::context::{Context, Thread, ThreadKey};
use super::failure::Script;
use super::graph::Graphs;
use super::image::Texture;
use super::memory::Memory;
use super::queue::{self, Event, SimStream};
use super::report::Violation;
use crate::error::{CudaError, Result};
use crate::os::process::Generation;
use crate::runtime::image::RawTexture;
use crate::runtime::{RawContext, RawEvent, RawStream, Status};
use crate::sync::unpoisoned;

/// A number that no machine has used, so that a stale or stray handle is always recognised.
pub(super) fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(0x10, Ordering::Relaxed)
}

pub(super) struct Machine {
    state: Mutex<State>,
    /// Signalled when work ends, a hold is released, a context dies or a stall is over.
    progress: Condvar,
    generation: Generation,
}

#[derive(Default)]
pub(super) struct State {
    pub machine: Weak<Machine>,
    pub options: SimBuilder,
    pub script: Script,
    pub contexts: HashMap<RawContext, Context>,
    pub primaries: HashMap<usize, RawContext>,
    pub threads: HashMap<ThreadKey, Thread>,
    pub memory: Memory,
    pub streams: HashMap<RawStream, SimStream>,
    /// The streams behind the handles 0, 1 (no thread) and 2.
    pub default_streams: HashMap<(RawContext, Option<ThreadKey>), RawStream>,
    pub capturing: HashSet<RawStream>,
    pub graphs: Graphs,
    pub events: HashMap<RawEvent, Event>,
    /// Those of them that `Foreign` made.
    pub foreign_events: HashSet<RawEvent>,
    pub textures: HashMap<RawTexture, Texture>,
    pub violations: Vec<Violation>,
    /// Releases that are holding up every other call.
    pub stalls: usize,
}

/// What a call needs and risks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Acts on the current context.
    Plain,
    /// Acts on the current context, and is forbidden during a capture in global mode.
    SpoilsCapture,
    /// Queues work, so it may fail after it took effect.
    Enqueues,
}

impl Machine {
    pub fn new(options: SimBuilder) -> Arc<Self> {
        Arc::new_cyclic(|machine| Self {
            state: Mutex::new(State {
                machine: machine.clone(),
                options,
                ..State::default()
            }),
            progress: Condvar::new(),
            generation: Generation::current(),
        })
    }

    /// In a child the lock may be held by a thread that was not copied.
    pub fn is_forked(&self) -> bool {
        self.generation.has_forked()
    }

    /// For a call that can report an error.
    pub fn lock_or_refuse(self: &Arc<Self>) -> Result<Locked<'_>> {
        self.generation.refuse_if_forked().map(|()| self.lock())
    }

    /// # Panics
    /// In a forked child.
    pub fn lock(self: &Arc<Self>) -> Locked<'_> {
        Locked {
            machine: self,
            guard: Some(self.guard()),
        }
    }

    fn guard(&self) -> MutexGuard<'_, State> {
        assert!(
            !self.is_forked(),
            "a forked child cannot use its parent's simulator; make a new one"
        );
        unpoisoned(self.state.lock())
    }

    pub fn wake(&self) {
        self.progress.notify_all();
    }
}

impl Simulator {
    /// Makes a call that can neither fail nor wait.
    pub fn restoring_call<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut State) -> Status<T>,
    ) -> Status<T> {
        if self.0.is_forked() {
            return Err(CudaError::InitializationError);
        }
        let mut state = self.0.lock();
        state.script.count(name);
        body(&mut state)
    }

    /// Makes a call that needs no context.
    pub fn free_call<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut State) -> Status<T>,
    ) -> Status<T> {
        self.attempt(name, |state| {
            let Some(failure) = state.script.step(name) else {
                return body(state);
            };
            if failure.error.is_fatal() {
                // Nothing says which context the caller will take for dead.
                for context in Vec::from_iter(state.contexts.keys().copied()) {
                    state.kill(context, failure.error);
                }
            }
            Err(failure.error)
        })
    }

    /// Makes a call in the thread's current context.
    pub fn call<T>(
        &self,
        name: &'static str,
        class: Class,
        body: impl FnOnce(&mut Locked<'_>, RawContext) -> Status<T>,
    ) -> Status<T> {
        self.attempt(name, |state| {
            if !queue::in_kernel() {
                state.wait_until(|state| state.stalls == 0);
            }
            let failure = state.script.step(name);
            let context = state.bind_context()?;
            state.alive(context)?;
            let Some(failure) = failure else {
                if class == Class::SpoilsCapture {
                    state.spoil_captures()?;
                }
                return body(state, context);
            };
            if failure.after_effect && class == Class::Enqueues {
                body(state, context)?;
            }
            if failure.error.is_fatal() {
                state.kill(context, failure.error);
            }
            Err(failure.error)
        })
    }

    fn attempt<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Locked<'_>) -> Status<T>,
    ) -> Status<T> {
        if self.0.is_forked() {
            return Err(CudaError::InitializationError);
        }
        let mut state = self.0.lock();
        body(&mut state).inspect_err(|&error| {
            // Driver calls (`cuX`) have no last error.
            if name.starts_with("cuda") {
                state.with_thread(|thread| thread.last_error = Some(error));
            }
            if error.is_fatal() {
                self.0.wake();
                state.drain_dead_contexts();
            }
        })
    }
}

/// The state, with the lock held except while waiting.
pub(super) struct Locked<'a> {
    pub machine: &'a Arc<Machine>,
    guard: Option<MutexGuard<'a, State>>,
}

impl Locked<'_> {
    pub fn wait_on(&mut self, signal: &Condvar) {
        let guard = self.guard.take();
        self.guard = guard.map(|guard| unpoisoned(signal.wait(guard)));
    }

    pub fn wait_until(&mut self, done: impl Fn(&State) -> bool) {
        let machine = self.machine;
        while !done(self) {
            self.wait_on(&machine.progress);
        }
    }

    pub fn unlocked<T>(&mut self, action: impl FnOnce() -> T) -> T {
        self.guard = None;
        let result = action();
        self.guard = Some(self.machine.guard());
        result
    }

    /// Whoever hears of a fault may free the memory in flight, so work under way must end first.
    ///
    /// A kernel can hear of one too. In a dead context it cannot wait for itself, or for another
    /// that is waiting here.
    pub fn drain_dead_contexts(&mut self) {
        let own = queue::running_in().filter(|own| self.contexts.contains_key(own));
        self.count_draining(own, 1);
        self.wait_until(|state| {
            let is_dead = own.is_some_and(|own| state.alive(own).is_err());
            state.contexts.values().all(|context| {
                let excused = if is_dead { context.draining } else { 0 };
                context.fault.is_none() || context.running == excused
            })
        });
        self.count_draining(own, -1);
    }

    fn count_draining(&mut self, context: Option<RawContext>, change: isize) {
        if let Some(context) = context.and_then(|context| self.contexts.get_mut(&context)) {
            context.draining = context.draining.wrapping_add_signed(change);
            self.machine.wake();
        }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let guard = self.guard.take();
        let abandoned = guard.map(|mut state| state.abandoned_recordings());
        // With the lock released, since user objects' destructors make calls.
        drop(abandoned);
    }
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.guard.as_mut().expect("the lock is held")
    }
}
