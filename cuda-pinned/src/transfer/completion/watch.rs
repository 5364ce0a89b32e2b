//! What waits at each stream's fences, and finding those that are no longer pending.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use super::{Completion, Deferred, Fence, LINGER, State, Worker};
use crate::os::backoff::{Backoff, LONGEST_SLEEP};
use crate::os::process::unless_exiting;
use crate::sync::{Mutex, contain, lock, pause};

/// Each time that a stream has this many more actions, whoever adds one asks about the middle one.
/// So no number of threads outruns the watcher, and a loop frees on its own thread what it has
/// allocated there: leaving all of that to other threads cost a tenth of a decode step.
const CATCH_UP: usize = 16;

/// The watcher adds nothing of its own to a releaser that is this far behind.
const LONG_BACKLOG: usize = 1024;

/// A task's place in the watch.
pub struct Waiter {
    state: Arc<Mutex<WaiterState>>,
    stream: u64,
    key: Key,
}

pub(super) struct WaiterState {
    waker: Option<Waker>,
    fired: bool,
}

impl Waiter {
    /// Replaces the waker. Returns `false` if it is too late, and the waker will not be woken.
    pub fn set_waker(&self, mut waker: Option<Waker>) -> bool {
        let mut state = lock(&self.state);
        let fired = state.fired;
        // A late waker is not kept: the watcher may be the last to hold this, and would drop it.
        if !fired {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        drop(state);
        drop(waker);
        !fired
    }
}

impl WaiterState {
    fn fire(&mut self) -> Option<Waker> {
        self.fired = true;
        self.waker.take()
    }
}

pub(super) enum Action<F: Fence> {
    Wake(Arc<Mutex<WaiterState>>),
    Release(F::Load),
}

/// A fence's number, and a second one that tells actions at one fence apart.
type Key = (u64, u64);

/// One stream's fences in order.
pub(super) type Timeline<F> = BTreeMap<Key, (F, Action<F>)>;

/// Who has found that a fence is no longer pending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Finder {
    Watcher,
    Adder,
    Reclaimer,
}

fn middle_of<F: Fence>(timeline: &Timeline<F>) -> Option<F> {
    let (first, last) = (timeline.first_key_value()?.0, timeline.last_key_value()?.0);
    let (_, (fence, _)) = timeline.range((first.0.midpoint(last.0), 0)..).next()?;
    Some(fence.clone())
}

impl<F: Fence> Completion<F> {
    /// Wakes `waker` once `fence` is no longer pending. `None` if there is no thread to do it, and
    /// the caller has to poll.
    pub fn wake_at(self: &Arc<Self>, fence: &F, waker: Waker) -> Option<Waiter> {
        let state = Arc::new(Mutex::new(WaiterState {
            waker: Some(waker),
            fired: false,
        }));
        let key = self.add(fence, Action::Wake(Arc::clone(&state)))?;
        let stream = fence.place().0;
        Some(Waiter { state, stream, key })
    }

    /// Forgets a task that no longer waits, and drops its waker.
    pub fn cancel(&self, waiter: Waiter) {
        let (fired, waker) = {
            let mut state = lock(&waiter.state);
            (state.fired, state.waker.take())
        };
        if fired {
            return;
        }
        let mut state = lock(&self.state);
        let timeline = state.timelines.get_mut(&waiter.stream);
        let action = timeline.and_then(|timeline| timeline.remove(&waiter.key));
        if action.is_some() {
            state.waiters -= 1;
            if state.timelines[&waiter.stream].is_empty() {
                state.timelines.remove(&waiter.stream);
            }
        }
        drop(state);
        drop((action, waker));
    }

    /// Releases `load` once `fence` is no longer pending. Without a thread it stays until one
    /// starts or [`reclaim`](Self::reclaim) finds it.
    pub fn release_at(self: &Arc<Self>, fence: &F, load: F::Load) {
        self.add(fence, Action::Release(load));
    }

    /// `None` if there is no watcher. A value is kept all the same.
    fn add(self: &Arc<Self>, fence: &F, action: Action<F>) -> Option<Key> {
        let (stream, number) = fence.place();
        let wakes = matches!(action, Action::Wake(_));
        let mut state = lock(&self.state);
        let was = state.watcher;
        let watched = self.employ_watcher(&mut state, &|| fence.may_spawn());
        if !watched && wakes {
            drop(state);
            return None;
        }
        state.added += 1;
        if wakes {
            (state.waiters, state.waiters_ever) = (state.waiters + 1, state.waiters_ever + 1);
        }
        let key = (number, state.added);
        let timeline = state.timelines.entry(stream).or_default();
        timeline.insert(key, (fence.clone(), action));
        let is_long = !wakes && timeline.len().is_multiple_of(CATCH_UP);
        let middle = is_long.then(|| middle_of(timeline)).flatten();
        if watched {
            drop(state);
            // Parked memory can wait for the next round, and a notification is a system call.
            if wakes || was == Worker::Idle {
                self.to_watch.notify_one();
            }
        } else {
            self.wake_dependants(state, &|| fence.may_spawn());
        }
        if let Some(middle) = middle.filter(|middle| middle.has_passed() == Some(true)) {
            self.finish(stream, 0, &middle, Finder::Adder);
        }
        watched.then_some(key)
    }

    /// Whether there is a watcher. Threads are started under the lock, so that nobody relies on
    /// one that then fails to start.
    pub(super) fn employ_watcher(
        self: &Arc<Self>,
        state: &mut State<F>,
        may_spawn: &dyn Fn() -> bool,
    ) -> bool {
        let present = state.watcher != Worker::Absent
            || (may_spawn() && self.spawn("cuda-pinned-watch", Self::watch));
        if present {
            state.watcher = Worker::Busy;
        }
        present
    }

    fn watch(self: &Arc<Self>) {
        let (mut backoff, mut seen) = (Backoff::new(), 0);
        let mut state = lock(&self.state);
        loop {
            if state.timelines.is_empty() {
                state.watcher = Worker::Idle;
                state = pause(&self.state, state, &self.to_watch, LINGER);
                if state.watcher == Worker::Idle {
                    state.watcher = Worker::Absent;
                    return;
                }
            }
            if state.waiters_ever != seen {
                (backoff, seen) = (Backoff::new(), state.waiters_ever);
            }
            let sleep = if state.waiters > 0 {
                backoff.next_sleep()
            } else {
                LONGEST_SLEEP
            };
            drop(pause(&self.state, state, &self.to_watch, sleep));
            if unless_exiting(|| self.sweep(Finder::Watcher)).is_none() {
                return;
            }
            state = lock(&self.state);
            if !state.finished.0.is_empty() {
                self.employ_releaser(&mut state, &|| false);
            }
        }
    }

    /// Finds what has finished. A slow stream costs two polls, however much waits on it.
    pub(super) fn sweep(self: &Arc<Self>, finder: Finder) {
        let streams: Vec<u64> = lock(&self.state).timelines.keys().copied().collect();
        for stream in streams {
            let end = |last: bool| {
                let state = lock(&self.state);
                let timeline = state.timelines.get(&stream)?;
                let entry = if last {
                    timeline.last_key_value()
                } else {
                    timeline.first_key_value()
                };
                entry.map(|(&(number, _), (fence, _))| (number, fence.clone()))
            };
            let Some((last, fence)) = end(true) else {
                continue;
            };
            let newest = fence.has_passed();
            if newest == Some(true) {
                self.finish(stream, 0, &fence, finder);
                continue;
            }
            while let Some((number, fence)) = end(false).filter(|&(number, _)| number <= last) {
                if (number == last && newest.is_none()) || fence.has_passed().is_none() {
                    break;
                }
                self.finish(stream, number, &fence, finder);
            }
        }
    }

    /// Does the actions at a stream's fences from the number `first` to `fence`. If those differ,
    /// `fence` has passed.
    fn finish(self: &Arc<Self>, stream: u64, first: u64, fence: &F, finder: Finder) {
        let (mut waiters, mut spent, last) = (Vec::new(), Vec::new(), fence.place().1);
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let Some(timeline) = state.timelines.get_mut(&stream) else {
            return;
        };
        while let Some((&key, _)) = timeline.range((first, 0)..=(last, u64::MAX)).next() {
            let Some((fence, action)) = timeline.remove(&key) else {
                break;
            };
            if first < last {
                fence.imply_passed();
            }
            match action {
                Action::Wake(waiter) => {
                    waiters.push(waiter);
                    spent.push((fence, None));
                }
                Action::Release(mut load) => {
                    fence.unload(&mut load, |deferred| state.finished.add(deferred));
                    spent.push((fence, Some(load)));
                }
            }
        }
        if timeline.is_empty() {
            state.timelines.remove(&stream);
        }
        state.waiters -= waiters.len();
        let backlog = state.finished.0.len();
        // Waking the releaser is a system call, which the watcher's next round spares a small copy.
        let can_wait = finder == Finder::Adder
            && (state.watcher, state.releaser) == (Worker::Busy, Worker::Idle);
        drop(guard);
        // `fence` keeps their device alive meanwhile.
        drop(spent);
        let fired = waiters.iter().filter_map(|waiter| lock(waiter).fire());
        let wakers = Vec::from_iter(fired);
        for waker in &wakers {
            contain(|| waker.wake_by_ref());
        }
        // A waker may be the last hold on its task, and so on that task's buffers. The watcher's
        // fence may be the last on its device, and so on a user's hook, unless a backlog has one.
        if !wakers.is_empty() || (finder == Finder::Watcher && backlog < LONG_BACKLOG) {
            let (group, value) = (None, Box::new((wakers, fence.clone())));
            self.release_unfenced(Deferred { group, value }, &|| fence.may_spawn());
        } else if backlog > 0 && !can_wait {
            self.staff_releaser(lock(&self.state), &|| fence.may_spawn());
        }
    }
}
