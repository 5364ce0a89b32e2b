//! Whoever sleeps until parked memory is dropped, as a pool's waiter does, is a *dependant*.
//!
//! It is woken if a thread fails to start, and then tries again itself. If it is a destructor on
//! the releaser, another thread takes over the releaser's job.

use std::sync::Arc;
use std::task::Waker;

use super::{Completion, Deferred, Fence, State, Worker};
use crate::sync::{MutexGuard, contain, lock, thread};

impl<F: Fence> Completion<F> {
    /// Says that the caller, known as `id`, is about to sleep until some value is dropped. Returns
    /// `false` if a thread for that is missing and will not start, and the caller has to poll.
    /// Otherwise `waker` is woken if that comes to be so.
    pub fn depend(self: &Arc<Self>, id: u64, waker: Waker, may_spawn: &dyn Fn() -> bool) -> bool {
        let me = thread::current().id();
        let mut state = lock(&self.state);
        for deferred in state
            .releasing
            .iter_mut()
            .filter(|deferred| deferred.thread == me)
        {
            deferred.depends = true;
            self.released.notify_all();
        }
        if state.releaser_id == Some(me) {
            (state.releaser, state.releaser_id) = (Worker::Absent, None);
        }
        let staffed = (state.timelines.is_empty() || self.employ_watcher(&mut state, may_spawn))
            && (state.finished.0.is_empty() || self.employ_releaser(&mut state, may_spawn));
        if !staffed {
            // Others may have relied on this very thread.
            let own = state.dependants.remove(&id);
            self.wake_dependants(state, may_spawn);
            drop(own);
            return false;
        }
        let replaced = state.dependants.insert(id, waker);
        drop(state);
        drop(replaced);
        true
    }

    /// Undoes [`depend`](Self::depend).
    pub fn stop_depending(&self, id: u64) {
        let waker = lock(&self.state).dependants.remove(&id);
        drop(waker);
    }

    pub(super) fn wake_dependants(
        self: &Arc<Self>,
        mut state: MutexGuard<'_, State<F>>,
        may_spawn: &dyn Fn() -> bool,
    ) {
        let wakers = std::mem::take(&mut state.dependants);
        drop(state);
        if !wakers.is_empty() {
            for waker in wakers.values() {
                contain(|| waker.wake_by_ref());
            }
            // This may be the watcher, which drops no waker.
            let value = Box::new(wakers);
            self.release_unfenced(Deferred { group: None, value }, may_spawn);
        }
    }
}
