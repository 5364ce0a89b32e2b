//! Watches for streams to pass, then wakes tasks and lets go of parked memory.
//!
//! Two threads do it, each started on demand and gone when idle. The watcher polls and wakes, and
//! drops nothing that it was given. The releaser drops, which can stall or run a user's code.
//! Neither polling, waking nor dropping happens under the lock, so adding never blocks.
//!
//! Polling stands in for CUDA's host functions, which never run after a fault and triple the
//! latency of a small copy. Nothing here knows CUDA, so loom checks this code as it is.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use crate::memory::PoolId;
use crate::os::backoff::{Backoff, LONGEST_SLEEP};
use crate::os::process::unless_exiting;
use crate::sync::{Condvar, Mutex, MutexGuard, contain, lock, pause, thread, unpoisoned};

/// How long an idle thread waits for more before it ends.
const LINGER: Duration = Duration::from_millis(200);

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

/// Dropped by the releaser once its fence is no longer pending.
pub(super) struct Load {
    /// Lets that pool drop it sooner, on a thread of its own.
    pub pool: Option<PoolId>,
    pub value: Box<dyn Send>,
}

/// A task's place in the watch.
pub(super) struct Waiter(Mutex<WaiterState>);

struct WaiterState {
    waker: Option<Waker>,
    fired: bool,
}

impl Waiter {
    /// Replaces the waker. Returns `false` if it is too late, and the waker will not be woken.
    pub fn set_waker(&self, mut waker: Option<Waker>) -> bool {
        let mut state = lock(&self.0);
        let fired = state.fired;
        // A late waker is not kept: the watcher may be the last to hold this, and would drop it.
        if !fired {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        drop(state);
        drop(waker);
        !fired
    }

    fn fire(&self) -> Option<Waker> {
        let mut state = lock(&self.0);
        state.fired = true;
        state.waker.take()
    }
}

enum Duty {
    Wake(Arc<Waiter>),
    Release(Load),
}

/// One stream's fences in order. The second number tells duties at one fence apart.
type Lane<F> = BTreeMap<(u64, u64), (F, Duty)>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    Absent,
    Idle,
    Busy,
}

struct State<F> {
    lanes: BTreeMap<u64, Lane<F>>,
    added: u64,
    /// How many duties are to wake a task, and how many such there have ever been.
    waiters: (usize, u64),
    /// Finished loads, those of pools in front.
    finished: VecDeque<Load>,
    /// The threads that are dropping a load now, and its pool.
    releasing: Vec<(thread::ThreadId, Option<PoolId>)>,
    watcher: Worker,
    releaser: Worker,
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
            lanes: BTreeMap::new(),
            added: 0,
            waiters: (0, 0),
            finished: VecDeque::new(),
            releasing: Vec::new(),
            watcher: Worker::Absent,
            releaser: Worker::Absent,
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
    pub fn wake_at(self: &Arc<Self>, fence: &F, waker: Waker) -> Option<Arc<Waiter>> {
        let waiter = Arc::new(Waiter(Mutex::new(WaiterState {
            waker: Some(waker),
            fired: false,
        })));
        let watched = self.add(fence, Duty::Wake(Arc::clone(&waiter)));
        watched.then_some(waiter)
    }

    /// Drops `load` once `fence` is no longer pending. Without a thread it stays until one starts
    /// or [`reclaim`](Self::reclaim) finds it.
    pub fn release_at(self: &Arc<Self>, fence: &F, load: Load) {
        self.add(fence, Duty::Release(load));
    }

    fn add(self: &Arc<Self>, fence: &F, duty: Duty) -> bool {
        let (stream, number) = fence.place();
        let wakes = matches!(duty, Duty::Wake(_));
        let mut state = lock(&self.state);
        let was = state.watcher;
        // Started under the lock, so that nobody relies on a thread that then fails to start.
        let watched = was != Worker::Absent
            || (fence.may_spawn() && self.spawn("cuda-pinned-watch", Self::watch));
        if !watched && wakes {
            drop(state);
            return false;
        }
        state.watcher = if watched {
            Worker::Busy
        } else {
            Worker::Absent
        };
        state.added += 1;
        if wakes {
            state.waiters = (state.waiters.0 + 1, state.waiters.1 + 1);
        }
        let key = (number, state.added);
        state
            .lanes
            .entry(stream)
            .or_default()
            .insert(key, (fence.clone(), duty));
        drop(state);
        // Parked memory can wait for the next round, and a notification is a system call.
        if wakes || was == Worker::Idle {
            self.to_watch.notify_one();
        }
        watched
    }

    fn spawn(self: &Arc<Self>, name: &str, run: fn(&Arc<Self>)) -> bool {
        let this = Arc::clone(self);
        thread::Builder::new()
            .name(name.into())
            .spawn(move || run(&this))
            .is_ok()
    }

    fn watch(self: &Arc<Self>) {
        let (mut backoff, mut seen) = (Backoff::new(), 0);
        let mut state = lock(&self.state);
        loop {
            if state.lanes.is_empty() {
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
        let streams: Vec<u64> = lock(&self.state).lanes.keys().copied().collect();
        for stream in streams {
            let end = |last: bool| {
                let state = lock(&self.state);
                let lane = state.lanes.get(&stream)?;
                let entry = if last {
                    lane.last_key_value()
                } else {
                    lane.first_key_value()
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

    /// Does the duties at a stream's fences `first` to `last`. If those differ, `last` has passed.
    fn finish(self: &Arc<Self>, stream: u64, first: u64, last: u64, fence: &F) {
        let (mut waiters, mut fences) = (Vec::new(), Vec::new());
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        let Some(lane) = state.lanes.get_mut(&stream) else {
            return;
        };
        while let Some((&key, _)) = lane.range((first, 0)..=(last, u64::MAX)).next() {
            let Some((fence, duty)) = lane.remove(&key) else {
                break;
            };
            if first < last {
                fence.imply_passed();
            }
            fences.push(fence);
            match duty {
                Duty::Wake(waiter) => waiters.push(waiter),
                Duty::Release(load) if load.pool.is_some() => state.finished.push_front(load),
                Duty::Release(load) => state.finished.push_back(load),
            }
        }
        if lane.is_empty() {
            state.lanes.remove(&stream);
        }
        state.waiters.0 -= waiters.len();
        drop(guard);
        let wakers: Vec<Waker> = waiters.iter().filter_map(|waiter| waiter.fire()).collect();
        for waker in &wakers {
            contain(|| waker.wake_by_ref());
        }
        // A waker may be the last hold on its task, and so on that task's buffers. A fence may be
        // the last hold on its device, and so on a user's hook.
        self.release_soon(fence, Box::new((wakers, fences)));
    }

    /// Has the releaser drop `value`. `fence` only speaks for the system, and need not be pending.
    pub fn release_soon(self: &Arc<Self>, fence: &F, value: Box<dyn Send>) {
        self.release_unfenced(Load { pool: None, value }, || fence.may_spawn());
    }

    /// Has the releaser drop `load`, which no work uses.
    pub fn release_unfenced(self: &Arc<Self>, load: Load, may_spawn: impl Fn() -> bool) {
        let mut state = lock(&self.state);
        match load.pool {
            Some(_) => state.finished.push_front(load),
            None => state.finished.push_back(load),
        }
        let start = || may_spawn() && self.spawn("cuda-pinned-free", Self::release);
        match state.releaser {
            Worker::Absent if !start() => return,
            Worker::Idle => self.to_release.notify_one(),
            Worker::Absent | Worker::Busy => {}
        }
        state.releaser = Worker::Busy;
    }

    fn release(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        loop {
            if state.finished.is_empty() {
                state.releaser = Worker::Idle;
                state = pause(&self.state, state, &self.to_release, LINGER);
                if state.releaser == Worker::Idle {
                    state.releaser = Worker::Absent;
                    return;
                }
            } else {
                match unless_exiting(|| self.drop_load(state, 0)) {
                    Some(relocked) => state = relocked,
                    None => return,
                }
            }
        }
    }

    fn drop_load<'a>(
        &'a self,
        mut state: MutexGuard<'a, State<F>>,
        index: usize,
    ) -> MutexGuard<'a, State<F>> {
        let Some(Load { pool, value }) = state.finished.remove(index) else {
            return state;
        };
        let me = (thread::current().id(), pool);
        state.releasing.push(me);
        drop(state);
        contain(|| drop(value));
        let mut state = lock(&self.state);
        if let Some(at) = state.releasing.iter().position(|other| *other == me) {
            state.releasing.swap_remove(at);
        }
        self.released.notify_all();
        state
    }

    /// Drops on this thread what has finished: everything, or one pool's loads. Returns once such
    /// loads that another thread has in hand are gone too.
    pub fn reclaim(self: &Arc<Self>, pool: Option<PoolId>) {
        self.sweep();
        let wanted = |other: Option<PoolId>| pool.is_none() || other == pool;
        let me = thread::current().id();
        let mut state = lock(&self.state);
        // Bounded by what is there now, so that other threads' new work cannot keep us here.
        let mut turns = 2 * (state.finished.len() + state.releasing.len());
        while turns > 0 {
            turns -= 1;
            let mut candidates = state
                .finished
                .iter()
                .take_while(|load| pool.is_none() || load.pool.is_some());
            // A destructor that reclaims must not wait for itself, or for another that does.
            let may_wait = state.releasing.iter().all(|&(thread, _)| thread != me);
            if let Some(index) = candidates.position(|load| wanted(load.pool)) {
                state = self.drop_load(state, index);
            } else if may_wait && state.releasing.iter().any(|&(_, pool)| wanted(pool)) {
                state = unpoisoned(self.released.wait(state));
            } else {
                break;
            }
        }
    }
}
