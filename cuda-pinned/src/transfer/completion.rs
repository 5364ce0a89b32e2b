//! Watches for streams to pass, then wakes tasks and lets go of parked memory.
//!
//! Two threads do it, each started on demand and gone when idle. The watcher polls and wakes, and
//! drops nothing that it was given. The releaser drops, which can stall or run a user's code.
//! Neither polling, waking nor dropping happens under the lock, so adding never blocks.
//!
//! Whoever sleeps until parked memory is dropped, as a pool's waiter does, is a *dependant*. It is
//! woken if a thread fails to start, and then tries again itself. If it is a destructor on the
//! releaser, another thread takes over the releaser's job.
//!
//! Polling stands in for CUDA's host functions, which never run after a fault and triple the
//! latency of a small copy. Nothing here knows CUDA, so loom checks this code as it is.
#![forbid(unsafe_code)]

use std::any::Any;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::os::background;
use crate::os::backoff::{Backoff, LONGEST_SLEEP};
use crate::os::process::unless_exiting;
use crate::sync::{Condvar, Mutex, MutexGuard, contain, lock, pause, thread, unpoisoned};

/// How long an idle thread waits for more before it ends.
const LINGER: Duration = Duration::from_millis(200);

/// How many of a stream's latest values [`Completion::take_earlier`] looks at.
const RECENT: usize = 8;

/// A point in a stream.
pub(super) trait Fence: Clone + Send + 'static {
    /// The stream, and a number that follows the order of that stream's fences.
    fn place(&self) -> (u64, u64);
    /// `None` while pending. Then whether the stream has passed, which a failure has not.
    fn has_passed(&self) -> Option<bool>;
    /// Hears that a later fence of its stream has passed, which spares asking about this one.
    fn imply_passed(&self) {}
    /// Whether the system may be asked for a thread.
    fn may_spawn(&self) -> bool;
}

/// Names deferred values that can be reclaimed apart from all others.
pub(super) type Group = usize;

/// Dropped by the releaser once its fence is no longer pending.
pub(super) struct Deferred {
    /// Lets that group drop it sooner, on a thread of its own.
    pub group: Option<Group>,
    pub value: Box<dyn Any + Send>,
}

/// A task's place in the watch.
pub(super) struct Waiter {
    state: Arc<Mutex<WaiterState>>,
    stream: u64,
    key: Key,
}

struct WaiterState {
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

enum Action {
    Wake(Arc<Mutex<WaiterState>>),
    Release(Deferred),
}

/// A fence's number, and a second one that tells actions at one fence apart.
type Key = (u64, u64);

/// One stream's fences in order.
type Timeline<F> = BTreeMap<Key, (F, Action)>;

/// A value that a thread is dropping now.
struct Releasing {
    thread: thread::ThreadId,
    group: Option<Group>,
    /// Its destructor has become a dependant, so nobody may wait for it.
    depends: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    Absent,
    Idle,
    Busy,
}

struct State<F> {
    timelines: BTreeMap<u64, Timeline<F>>,
    added: u64,
    /// How many actions are to wake a task, and how many such there have ever been.
    waiters: (usize, u64),
    /// Values whose fence has passed, those of groups in front.
    finished: VecDeque<Deferred>,
    /// A thread has several if a destructor reclaims, the innermost last.
    releasing: Vec<Releasing>,
    /// How many threads wait for one of those to be dropped.
    reclaimers: usize,
    dependants: BTreeMap<u64, Waker>,
    watcher: Worker,
    releaser: Worker,
    /// The thread that has the releaser's job.
    releaser_id: Option<thread::ThreadId>,
}

pub(super) struct Completion<F> {
    state: Mutex<State<F>>,
    to_watch: Condvar,
    to_release: Condvar,
    released: Condvar,
}

impl<F> Default for Completion<F> {
    fn default() -> Self {
        let state = State {
            timelines: BTreeMap::new(),
            added: 0,
            waiters: (0, 0),
            finished: VecDeque::new(),
            releasing: Vec::new(),
            reclaimers: 0,
            dependants: BTreeMap::new(),
            watcher: Worker::Absent,
            releaser: Worker::Absent,
            releaser_id: None,
        };
        let (to_watch, to_release, released) = (Condvar::new(), Condvar::new(), Condvar::new());
        Self {
            state: Mutex::new(state),
            to_watch,
            to_release,
            released,
        }
    }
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
            state.waiters.0 -= 1;
            if state.timelines[&waiter.stream].is_empty() {
                state.timelines.remove(&waiter.stream);
            }
        }
        drop(state);
        drop((action, waker));
    }

    /// Drops `deferred` once `fence` is no longer pending. Without a thread it stays until one
    /// starts or [`reclaim`](Self::reclaim) finds it.
    pub fn release_at(self: &Arc<Self>, fence: &F, deferred: Deferred) {
        self.add(fence, Action::Release(deferred));
    }

    /// Takes back a recent `T` that waits before `fence` in its stream, and that `is_wanted`. That
    /// runs under the lock. The caller goes on to add a value at `fence`.
    pub fn take_earlier<T: Any>(
        &self,
        fence: &F,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Option<Box<T>> {
        let (stream, number) = fence.place();
        let mut state = lock(&self.state);
        let timeline = state.timelines.get_mut(&stream)?;
        let mut recent = timeline.range(..(number, 0)).rev().take(RECENT);
        let (&key, _) = recent.find(|(_, (_, action))| match action {
            Action::Release(deferred) => deferred.value.downcast_ref().is_some_and(&is_wanted),
            Action::Wake(_) => false,
        })?;
        let taken = timeline.remove(&key);
        drop(state);
        match taken? {
            (_, Action::Release(deferred)) => deferred.value.downcast().ok(),
            (_, Action::Wake(_)) => None,
        }
    }

    /// `None` if there is no watcher. A value is kept all the same.
    fn add(self: &Arc<Self>, fence: &F, action: Action) -> Option<Key> {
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
            state.waiters = (state.waiters.0 + 1, state.waiters.1 + 1);
        }
        let key = (number, state.added);
        state
            .timelines
            .entry(stream)
            .or_default()
            .insert(key, (fence.clone(), action));
        if !watched {
            self.wake_dependants(state, &|| fence.may_spawn());
            return None;
        }
        drop(state);
        // Parked memory can wait for the next round, and a notification is a system call.
        if wakes || was == Worker::Idle {
            self.to_watch.notify_one();
        }
        Some(key)
    }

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
            && (state.finished.is_empty() || self.employ_releaser(&mut state, may_spawn));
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

    fn wake_dependants(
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

    /// Whether there is a watcher. Threads are started under the lock, so that nobody relies on
    /// one that then fails to start.
    fn employ_watcher(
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

    /// Whether there is a releaser.
    fn employ_releaser(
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

    fn spawn(self: &Arc<Self>, name: &str, run: fn(&Arc<Self>)) -> bool {
        let this = Arc::clone(self);
        thread::Builder::new()
            .name(name.into())
            .spawn(move || background::run(|| run(&this)))
            .is_ok()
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
            if state.waiters.1 != seen {
                (backoff, seen) = (Backoff::new(), state.waiters.1);
            }
            let sleep = if state.waiters.0 > 0 {
                backoff.next_sleep()
            } else {
                LONGEST_SLEEP
            };
            drop(pause(&self.state, state, &self.to_watch, sleep));
            if unless_exiting(|| self.sweep()).is_none() {
                return;
            }
            state = lock(&self.state);
        }
    }

    /// Finds what has finished. A slow stream costs two polls, however much waits on it.
    fn sweep(self: &Arc<Self>) {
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
                self.finish(stream, 0, last, &fence);
                continue;
            }
            while let Some((number, fence)) = end(false).filter(|&(number, _)| number <= last) {
                if (number == last && newest.is_none()) || fence.has_passed().is_none() {
                    break;
                }
                self.finish(stream, number, number, &fence);
            }
        }
    }

    /// Does the actions at a stream's fences `first` to `last`. If those differ, `last` has passed.
    fn finish(self: &Arc<Self>, stream: u64, first: u64, last: u64, fence: &F) {
        let (mut waiters, mut fences) = (Vec::new(), Vec::new());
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
            fences.push(fence);
            match action {
                Action::Wake(waiter) => waiters.push(waiter),
                Action::Release(deferred) if deferred.group.is_some() => {
                    state.finished.push_front(deferred)
                }
                Action::Release(deferred) => state.finished.push_back(deferred),
            }
        }
        if timeline.is_empty() {
            state.timelines.remove(&stream);
        }
        state.waiters.0 -= waiters.len();
        drop(guard);
        let wakers: Vec<Waker> = waiters
            .iter()
            .filter_map(|waiter| lock(waiter).fire())
            .collect();
        for waker in &wakers {
            contain(|| waker.wake_by_ref());
        }
        // A waker may be the last hold on its task, and so on that task's buffers. A fence may be
        // the last hold on its device, and so on a user's hook.
        self.release_soon(fence, Box::new((wakers, fences)));
    }

    /// Has the releaser drop `value`. `fence` only speaks for the system, and need not be pending.
    pub fn release_soon(self: &Arc<Self>, fence: &F, value: Box<dyn Any + Send>) {
        self.release_unfenced(Deferred { group: None, value }, &|| fence.may_spawn());
    }

    /// Has the releaser drop `deferred`, which no work uses.
    pub fn release_unfenced(self: &Arc<Self>, deferred: Deferred, may_spawn: &dyn Fn() -> bool) {
        let mut state = lock(&self.state);
        match deferred.group {
            Some(_) => state.finished.push_front(deferred),
            None => state.finished.push_back(deferred),
        }
        if !self.employ_releaser(&mut state, may_spawn) {
            self.wake_dependants(state, may_spawn);
        }
    }

    fn release(self: &Arc<Self>) {
        let me = Some(thread::current().id());
        let mut state = lock(&self.state);
        state.releaser_id = me;
        while state.releaser_id == me {
            if state.finished.is_empty() {
                state.releaser = Worker::Idle;
                state = pause(&self.state, state, &self.to_release, LINGER);
                if state.releaser == Worker::Idle {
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
        let Some(Deferred { group, value }) = state.finished.remove(index) else {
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
        self.sweep();
        let wanted = |other: Option<Group>| group.is_none() || other == group;
        let me = thread::current().id();
        let mut state = lock(&self.state);
        // Bounded by what is there now, so that other threads' new work cannot keep us here.
        let mut turns = 2 * (state.finished.len() + state.releasing.len());
        while turns > 0 {
            turns -= 1;
            let mut candidates = state
                .finished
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
