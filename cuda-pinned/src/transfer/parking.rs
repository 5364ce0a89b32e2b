//! Hands events, wakers and memory in flight to the backend's [`Completion`].
//!
//! A pool can take its parked blocks back early. This file is where they are matched to their pool.
#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use super::completion::{Completion, Deferred, Fence, Waiter};
use super::event::destroy_spare_events;
use super::foreign_event::destroy_streams_of_ended_captures;
use super::lifecycle::{InFlight, Kept, Parked};
use super::{Event, Outcome};
use crate::device::{Backend, Device};
use crate::memory::{PinnedBuf, PoolId};
use crate::os::backoff::LONGEST_SLEEP;

fn completion(backend: &Backend) -> Arc<Completion<Event>> {
    backend.extensions.get()
}

/// For a caller that is about to hand over memory, which an allocation may then want back.
fn completion_to_park(backend: &Backend) -> Arc<Completion<Event>> {
    backend.extensions.set_reclaim(reclaim);
    completion(backend)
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

/// Collects the pool that a dropped value goes back to, if all of its memory is from one.
#[derive(Debug)]
pub struct Parking {
    pool: Option<Option<PoolId>>,
    /// Whether its destructor frees in whichever context is current, as cudarc's slices do.
    pub(crate) needs_context: bool,
}

impl Parking {
    /// Not `Default`, with which other crates could call the sealed `park`.
    const EMPTY: Self = Self {
        pool: None,
        needs_context: false,
    };

    pub(super) fn of<T>(value: &mut T, park: fn(&mut T, &mut Self)) -> Self {
        let mut parking = Self::EMPTY;
        park(value, &mut parking);
        parking
    }

    pub(crate) fn add<T>(&mut self, buffer: &PinnedBuf<T>) {
        self.add_block_of(buffer.pool());
    }

    pub(super) fn add_block_of(&mut self, pool: Option<PoolId>) {
        self.pool = Some(pool.filter(|_| self.pool.is_none_or(|so_far| so_far == pool)));
    }

    pub(crate) fn add_unpooled(&mut self) {
        self.pool = Some(None);
    }

    fn defer(self, value: Box<dyn Any + Send>) -> Deferred {
        let group = self.pool.flatten().map(|pool| pool.0);
        Deferred { group, value }
    }
}

/// Drops its value inside the device's context.
struct InContext<T>(Device, Option<T>);

impl<T> Drop for InContext<T> {
    fn drop(&mut self) {
        self.0.drop_owner(self.1.take());
    }
}

impl Event {
    /// Drops `value`, which holds `bytes`, once this event has passed. It never blocks.
    pub(crate) fn park<T: Send + 'static>(&self, value: T, bytes: usize) {
        self.park_as(Parking::EMPTY, value, bytes);
    }

    pub(super) fn park_kept(&self, kept: Kept) {
        if !kept.is_empty() {
            let bytes = kept.bytes;
            self.park(kept, bytes);
        }
    }

    pub(super) fn park_as<T: Send + 'static>(&self, parking: Parking, value: T, bytes: usize) {
        let Some(device) = self.device() else { return };
        if let value @ Some(_) = device.leak_if_forked(value, bytes) {
            let event = self.clone();
            let parked = Box::new(Parked {
                event,
                value,
                bytes,
            });
            let parked: Box<dyn Any + Send> = match parking.needs_context {
                true => Box::new(InContext(device.clone(), Some(parked))),
                false => parked,
            };
            completion_to_park(device.backend()).release_at(self, parking.defer(parked));
        }
    }

    /// Has another thread drop `value`, which no work uses.
    pub(super) fn drop_elsewhere(&self, value: impl Send + 'static) {
        let Some(device) = self.device() else { return };
        device.unless_forked(|| {
            completion_to_park(device.backend()).release_soon(self, Box::new(value))
        });
    }
}

impl InFlight {
    /// Lets the work run on unwatched. The caller has seen to its host memory.
    pub fn detach(self) {
        self.event.park_kept(self.kept);
    }

    /// As [`detach`](Self::detach), for work that a loop repeats. It takes over from earlier work
    /// of its stream that keeps the same memory, so the background threads do not see every turn.
    pub(super) fn detach_repeated(self) {
        let is_same = |earlier: &Parked<Kept>| {
            (earlier.value.as_ref()).is_some_and(|kept| kept.is_covered_by(&self.kept))
        };
        if let Some(device) = self.event.device().filter(|_| !self.kept.is_empty())
            && let Some(mut earlier) =
                completion(device.backend()).take_earlier(&self.event, is_same)
        {
            // So its drop does not wait. Nor does that release anything, as `self` has it all.
            earlier.event = Event::NONE;
        }
        self.detach();
    }
}

/// A task's wait for one event.
#[derive(Default)]
pub(super) struct TaskWait(Option<Waiter>);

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

/// Drops all the parked memory whose stream has passed, and the events kept for reuse.
pub(crate) fn reclaim(backend: &Arc<Backend>) {
    if !backend.generation.has_forked() {
        completion(backend).reclaim(None);
        backend.opened().iter().for_each(destroy_spare_events);
        destroy_streams_of_ended_captures(backend);
    }
}

/// Returns to a pool its parked blocks whose stream has passed. It releases nothing else, so it
/// does not stall. The pool must not hold its lock.
pub(crate) fn reclaim_for_pool(device: &Device, pool: PoolId) {
    device.unless_forked(|| completion(device.backend()).reclaim(Some(pool.0)));
}

impl Device {
    /// Lets go of `cargo`, which no work uses, for a caller that must not stall. Its pool, if it
    /// has one, can take it back at once. After a fork and at exit it is leaked.
    pub(crate) fn release_elsewhere(&self, mut cargo: impl super::sealed::Cargo + Send + 'static) {
        if self.is_forked_or_exiting() {
            self.count_leak(cargo.cargo_bytes(super::sealed::Token(())));
            return std::mem::forget(cargo);
        }
        let deferred = Parking::of(&mut cargo, |cargo, to| cargo.park(to)).defer(Box::new(cargo));
        completion_to_park(self.backend()).release_unfenced(deferred, &|| may_spawn(self));
    }

    /// Releases now, on this thread, the memory of dropped transfers whose work has ended.
    ///
    /// A background thread does the same within about a millisecond, so this is for code that
    /// must know it is done. It does not wait for transfers that are still in flight.
    pub fn reclaim(&self) {
        reclaim(self.backend());
    }
}

/// Two threads can record in one order and come here in the other.
#[test]
fn repeated_work_never_takes_over_from_later_work() -> crate::Result<()> {
    let sim = crate::sim::Sim::new();
    let stream = super::Stream::new(&sim.device(0)?)?;
    let (earlier, _hold) = (stream.record()?, sim.hold(&stream)?);
    let owner = Arc::new(());
    for event in [stream.record()?, earlier.clone()] {
        let mut kept = Kept::default();
        kept.add(owner.clone(), 0);
        InFlight { event, kept }.detach_repeated();
    }
    earlier.wait()?;
    stream.device().reclaim();
    assert_eq!(Arc::strong_count(&owner), 2);
    Ok(())
}
