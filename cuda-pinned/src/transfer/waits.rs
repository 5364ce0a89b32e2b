//! Waits that the background threads end: a task's for an event, and a request's for a pool.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use super::Event;
use super::completion::Waiter;
use super::release::{completion, may_spawn};
use crate::device::Device;
use crate::memory::PoolId;
use crate::os::backoff::LONGEST_SLEEP;

/// A task's wait for one event.
#[derive(Default)]
pub(crate) struct TaskWait(Option<Waiter>);

impl TaskWait {
    /// Sees to it that `waker` is woken once `event`, which was just pending, no longer is.
    pub fn arm(&mut self, event: &Event, waker: &Waker) {
        if self
            .0
            .as_ref()
            .is_some_and(|waiter| waiter.set_waker(Some(waker.clone())))
        {
            return;
        }
        let device = event.device();
        self.0 =
            device.and_then(|device| completion(device.backend()).wake_at(event, waker.clone()));
        if self.0.is_none() {
            waker.wake_by_ref();
        }
    }

    /// Lets go of the task, which may be long gone by the time that the stream passes.
    pub fn disarm(&mut self, event: &Event) {
        if let (Some(waiter), Some(device)) = (self.0.take(), event.device())
            && let Some(waiter) = device.leak_if_forked(waiter, 0)
        {
            completion(device.backend()).cancel(waiter);
        }
    }
}

/// A request's wait for a pool's room, which parked memory may hold.
pub(crate) struct PoolWait {
    device: Device,
    pool: PoolId,
    id: u64,
}

impl PoolWait {
    pub fn new(device: &Device, pool: PoolId) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (device, id) = (device.clone(), NEXT.fetch_add(1, Ordering::Relaxed));
        Self { device, pool, id }
    }

    /// Sees to it that parked memory is dropped while the caller sleeps. Where no thread can do
    /// that, it takes back the pool's finished blocks and wakes `waker`, so that the caller polls:
    /// after a pause, if it `may_block`. The pool must not hold its lock.
    pub fn arm(&self, waker: &Waker, may_block: bool) {
        let completion = completion(self.device.backend());
        if !completion.depend(self.id, waker.clone(), &|| may_spawn(&self.device)) {
            if may_block {
                std::thread::sleep(LONGEST_SLEEP);
            }
            completion.reclaim(Some(self.pool.0));
            waker.wake_by_ref();
        }
    }
}

impl Drop for PoolWait {
    fn drop(&mut self) {
        let Self { device, id, .. } = self;
        device.unless_forked(|| completion(device.backend()).stop_depending(*id));
    }
}
