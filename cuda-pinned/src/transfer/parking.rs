//! Hands events, wakers and memory in flight to the driver's [`Completion`].
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use super::completion::{Completion, Fence, Load, Waiter};
use super::event::destroy_spare_events;
use super::submission::InFlight;
use super::{Event, Outcome};
use crate::device::{Device, Driver};
use crate::memory::PoolId;
use crate::os::backoff::LONGEST_SLEEP;

fn completion(driver: &Driver) -> Arc<Completion<Event>> {
    driver.extensions.get()
}

/// For a caller that is about to hand over memory, which an allocation may then want back.
fn completion_to_park(driver: &Driver) -> Arc<Completion<Event>> {
    driver.extensions.set_reclaim(reclaim);
    completion(driver)
}

impl Fence for Event {
    fn place(&self) -> (u64, u64) {
        Event::place(self)
    }

    fn has_passed(&self) -> Option<bool> {
        self.poll()
            .map(|outcome| matches!(outcome, Outcome::Passed))
    }

    fn imply_passed(&self) {
        self.note_passed();
    }

    fn may_spawn(&self) -> bool {
        self.device().is_some_and(may_spawn)
    }
}

fn may_spawn(device: &Device) -> bool {
    device.runtime().before_os_call("pthread_create").is_ok()
}

/// Drops its value if the GPU is known to have let go of it, and otherwise leaks and reports it.
struct Parked<T> {
    event: Event,
    value: Option<T>,
    bytes: usize,
}

impl<T> Drop for Parked<T> {
    fn drop(&mut self) {
        if let (Outcome::Unknown(error), Some(device)) = (self.event.settle(), self.event.device())
        {
            mem::forget(self.value.take());
            device.report(self.bytes, &error.with_bytes(self.bytes));
        }
    }
}

impl Event {
    /// Drops `value`, which holds `bytes`, once this event has passed. It never blocks.
    pub(crate) fn park<T: Send + 'static>(&self, value: T, bytes: usize, pool: Option<PoolId>) {
        let Some(device) = self.device() else { return };
        if device.has_forked() {
            device.count_leak(bytes);
            return mem::forget(value);
        }
        let value = Box::new(Parked {
            event: self.clone(),
            value: Some(value),
            bytes,
        });
        completion_to_park(device.driver()).release_at(self, Load { pool, value });
    }

    /// Has another thread drop `value`, which no work uses.
    pub(super) fn drop_elsewhere(&self, value: impl Send + 'static) {
        if let Some(device) = self.device().filter(|device| !device.has_forked()) {
            completion_to_park(device.driver()).release_soon(self, Box::new(value));
        }
    }
}

impl InFlight {
    /// Lets the work run on unwatched. The caller has seen to its host memory.
    pub fn detach(self) {
        if !self.kept.is_empty() {
            let bytes = self.kept.bytes;
            self.event.park(self.kept, bytes, None);
        }
    }
}

/// A task's wait for one event.
#[derive(Default)]
pub(super) struct Watch(Option<Waiter>);

impl Watch {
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
            device.and_then(|device| completion(device.driver()).wake_at(event, waker.clone()));
        if self.0.is_none() {
            waker.wake_by_ref();
        }
    }

    /// Lets go of the task, which may be long gone by the time that the stream passes.
    pub fn disarm(&mut self, event: &Event) {
        match (self.0.take(), event.device()) {
            (Some(waiter), Some(device)) if device.has_forked() => mem::forget(waiter),
            (Some(waiter), Some(device)) => completion(device.driver()).cancel(waiter),
            _ => {}
        }
    }
}

/// A request's wait for a pool's room, which parked memory may hold.
pub(crate) struct PoolWatch {
    device: Device,
    pool: PoolId,
    id: u64,
}

impl PoolWatch {
    pub fn new(device: &Device, pool: PoolId) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (device, id) = (device.clone(), NEXT.fetch_add(1, Ordering::Relaxed));
        Self { device, pool, id }
    }

    /// Sees to it that parked memory is dropped while the caller sleeps. Where no thread can do
    /// that, it takes back the pool's finished blocks and wakes `waker`, so that the caller polls:
    /// after a pause, if it `may_block`. The pool must not hold its lock.
    pub fn arm(&self, waker: &Waker, may_block: bool) {
        let completion = completion(self.device.driver());
        if !completion.depend(self.id, waker.clone(), &|| may_spawn(&self.device)) {
            if may_block {
                std::thread::sleep(LONGEST_SLEEP);
            }
            completion.reclaim(Some(self.pool));
            waker.wake_by_ref();
        }
    }
}

impl Drop for PoolWatch {
    fn drop(&mut self) {
        if !self.device.has_forked() {
            completion(self.device.driver()).stop_depending(self.id);
        }
    }
}

/// Drops all the parked memory whose stream has passed, and the events kept for reuse.
pub(crate) fn reclaim(driver: &Arc<Driver>) {
    if !driver.has_forked() {
        completion(driver).reclaim(None);
        driver.opened().iter().for_each(destroy_spare_events);
    }
}

/// Returns to a pool its parked blocks whose stream has passed. It releases nothing else, so it
/// does not stall. The pool must not hold its lock.
pub(crate) fn reclaim_for_pool(device: &Device, pool: PoolId) {
    if !device.has_forked() {
        completion(device.driver()).reclaim(Some(pool));
    }
}

impl Device {
    /// Lets go of `cargo`, which no work uses, for a caller that must not stall. Its pool, if it
    /// has one, can take it back at once. After a fork and at exit it is leaked.
    #[cfg(feature = "dlpack")]
    pub(crate) fn release_elsewhere(&self, mut cargo: impl super::sealed::Cargo + Send + 'static) {
        let token = super::sealed::Token(());
        if self.has_forked() || crate::os::process::is_exiting() {
            self.count_leak(cargo.cargo_bytes(token));
            return mem::forget(cargo);
        }
        let (pool, value) = (cargo.park(token), Box::new(cargo));
        completion_to_park(self.driver())
            .release_unfenced(Load { pool, value }, &|| may_spawn(self));
    }

    /// Releases now, on this thread, the memory of dropped transfers whose stream has passed.
    ///
    /// A background thread does the same within about a millisecond, so this is for code that
    /// must know it is done. It does not wait for transfers that are still in flight.
    pub fn reclaim(&self) {
        reclaim(self.driver());
    }
}
