//! Dropping what has finished: on the releaser, or on a thread that reclaims.

use std::collections::VecDeque;
use std::sync::Arc;

use super::watch::Finder;
use super::{Completion, Deferred, Fence, Group, LINGER, State, Worker};
use crate::os::background;
use crate::os::process::unless_exiting;
use crate::sync::{MutexGuard, contain, lock, pause, thread, unpoisoned};

/// Values that no work uses, those of groups in front.
#[derive(Default)]
pub(super) struct Finished(pub VecDeque<Deferred>);

impl Finished {
    pub fn add(&mut self, deferred: Deferred) {
        match deferred.group {
            Some(_) => self.0.push_front(deferred),
            None => self.0.push_back(deferred),
        }
    }
}

/// A value that a thread is dropping now.
pub(super) struct Releasing {
    pub thread: thread::ThreadId,
    group: Option<Group>,
    /// Its destructor has become a dependant, so nobody may wait for it.
    pub depends: bool,
}

impl<F: Fence> Completion<F> {
    /// Whether there is a releaser.
    pub(super) fn employ_releaser(
        self: &Arc<Self>,
        state: &mut State<F>,
        may_spawn: &dyn Fn() -> bool,
    ) -> bool {
        let start = || may_spawn() && self.spawn("cuda-pinned-free", Self::release);
        match state.releaser {
            Worker::Absent if !start() => return false,
            Worker::Idle => self.to_release.notify_one(),
            Worker::Absent | Worker::Busy => {}
        }
        state.releaser = Worker::Busy;
        true
    }

    /// Has the releaser drop `deferred`, which no work uses.
    pub fn release_unfenced(self: &Arc<Self>, deferred: Deferred, may_spawn: &dyn Fn() -> bool) {
        let mut state = lock(&self.state);
        state.finished.add(deferred);
        self.staff_releaser(state, may_spawn);
    }

    pub(super) fn staff_releaser(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State<F>>,
        may_spawn: &dyn Fn() -> bool,
    ) {
        if !self.employ_releaser(&mut state, may_spawn) {
            self.wake_dependants(state, may_spawn);
        }
    }

    fn release(self: &Arc<Self>) {
        let me = Some(thread::current().id());
        let mut state = lock(&self.state);
        state.releaser_id = me;
        while state.releaser_id == me {
            if state.finished.0.is_empty() {
                state.releaser = Worker::Idle;
                state = pause(&self.state, state, &self.to_release, LINGER);
                if state.releaser == Worker::Idle && state.finished.0.is_empty() {
                    state.releaser = Worker::Absent;
                    return;
                }
            } else {
                match unless_exiting(|| self.drop_deferred(state, 0)) {
                    Some(relocked) => state = relocked,
                    None => return,
                }
            }
        }
    }

    fn drop_deferred<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<F>>,
        index: usize,
    ) -> MutexGuard<'a, State<F>> {
        let Some(Deferred { group, value }) = state.finished.0.remove(index) else {
            return state;
        };
        let me = thread::current().id();
        state.releasing.push(Releasing {
            thread: me,
            group,
            depends: false,
        });
        drop(state);
        background::run(|| contain(|| drop(value)));
        let mut state = lock(&self.state);
        if let Some(at) = state
            .releasing
            .iter()
            .rposition(|deferred| deferred.thread == me)
        {
            state.releasing.remove(at);
        }
        // A notification is a system call, even with nobody to hear it.
        if state.reclaimers > 0 {
            self.released.notify_all();
        }
        state
    }

    /// Drops on this thread what has finished: everything, or one group's values. Returns once such
    /// values that another thread has in hand are gone too, but for those that depend on others.
    pub fn reclaim(self: &Arc<Self>, group: Option<Group>) {
        self.sweep(Finder::Reclaimer);
        let wanted = |other: Option<Group>| group.is_none() || other == group;
        let me = thread::current().id();
        let mut state = lock(&self.state);
        // Bounded by what is there now, so that other threads' new work cannot keep us here.
        let mut turns = 2 * (state.finished.0.len() + state.releasing.len());
        while turns > 0 {
            turns -= 1;
            let mut candidates = state
                .finished
                .0
                .iter()
                .take_while(|deferred| group.is_none() || deferred.group.is_some());
            // A destructor that reclaims must not wait for itself, or for another that does.
            let may_wait = state.releasing.iter().all(|deferred| deferred.thread != me);
            let will_end = |deferred: &Releasing| wanted(deferred.group) && !deferred.depends;
            if let Some(index) = candidates.position(|deferred| wanted(deferred.group)) {
                state = self.drop_deferred(state, index);
            } else if may_wait && state.releasing.iter().any(will_end) {
                state.reclaimers += 1;
                state = unpoisoned(self.released.wait(state));
                state.reclaimers -= 1;
            } else {
                break;
            }
        }
    }
}
