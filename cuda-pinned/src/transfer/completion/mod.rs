//! Watches for streams to pass, then wakes tasks and lets go of parked memory.
//!
//! Two threads do it, each started on demand and gone when idle. The watcher polls and wakes, and
//! drops nothing that it was given. The releaser drops, which can stall or run a user's code.
//! Neither polling, waking nor dropping happens under the lock, so adding never blocks.
//!
//! Polling stands in for CUDA's host functions, which never run after a fault and triple the
//! latency of a small copy. Nothing here knows CUDA, so loom checks this code as it is.
#![forbid(unsafe_code)]

mod depend;
#[cfg(all(test, loom))]
mod models;
mod release;
mod watch;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use release::{Finished, Releasing};
use watch::Timeline;
pub(super) use watch::Waiter;

use crate::os::{background, process::without_signals};
use crate::sync::{Condvar, Mutex, thread};

/// How long an idle thread waits for more before it ends.
const LINGER: Duration = Duration::from_millis(200);

/// A point in a stream.
pub(super) trait Fence: Clone + Send + 'static {
    /// What waits at a fence to be released.
    type Load: Send;

    /// The stream, and a number that follows the order of that stream's fences.
    fn place(&self) -> (u64, u64);
    /// `None` while pending. Then whether the stream has passed, which a failure has not.
    fn has_passed(&self) -> Option<bool>;
    /// Hears that a later fence of its stream has passed, which spares asking about this one.
    fn imply_passed(&self) {}
    /// Takes out of `load` whatever needs the releaser, now that this is no longer pending. It runs
    /// under the lock, and any thread may drop what is left.
    fn unload(&self, load: &mut Self::Load, release: impl FnMut(Deferred));
    /// Whether the system may be asked for a thread.
    fn may_spawn(&self) -> bool;
}

/// Names deferred values that can be reclaimed apart from all others.
pub(super) type Group = usize;

/// A value for the releaser to drop.
pub(super) struct Deferred {
    /// Lets that group drop it sooner, on a thread of its own.
    pub group: Option<Group>,
    pub value: Box<dyn Any + Send>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Worker {
    Absent,
    Idle,
    Busy,
}

struct State<F: Fence> {
    timelines: BTreeMap<u64, Timeline<F>>,
    added: u64,
    /// How many actions are to wake a task, and how many such there have ever been.
    waiters: usize,
    waiters_ever: u64,
    finished: Finished,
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

pub(super) struct Completion<F: Fence> {
    state: Mutex<State<F>>,
    to_watch: Condvar,
    to_release: Condvar,
    released: Condvar,
}

impl<F: Fence> Default for Completion<F> {
    fn default() -> Self {
        let state = State {
            timelines: BTreeMap::new(),
            added: 0,
            waiters: 0,
            waiters_ever: 0,
            finished: Finished::default(),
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
    fn spawn(self: &Arc<Self>, name: &str, run: fn(&Arc<Self>)) -> bool {
        let this = Arc::clone(self);
        let builder = thread::Builder::new().name(name.into());
        without_signals(|| builder.spawn(move || background::run(|| run(&this)))).is_ok()
    }
}
