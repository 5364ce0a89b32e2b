//! Telling apart the queues behind the per-thread stream's one handle.
//!
//! Whatever compares two events goes by their places: a queue's id, and a number that follows its
//! order. So each thread has an id of its own in each context, and no later thread gets it again.
#![forbid(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Event, Stream};
use crate::device::Device;
use crate::os::process::unless_exiting;
use crate::runtime::RawContext;

thread_local! {
    static IDS: RefCell<Vec<(RawContext, u64)>> = const { RefCell::new(Vec::new()) };
    static THREAD: Cell<Option<u64>> = const { Cell::new(None) };
    static RECORDED: Cell<u64> = const { Cell::new(0) };
    static OWING: RefCell<Vec<Owing>> = const { RefCell::new(Vec::new()) };
}

/// A stream on which this thread may have left something overdue.
struct Owing(Stream);

impl Drop for Owing {
    fn drop(&mut self) {
        unless_exiting(|| self.0.settle_overdue());
    }
}

/// Has the calling thread settle what is overdue on its queue as it ends, if it is not too late.
pub(super) fn settle_at_end(stream: &Stream) -> bool {
    let note = |owing: &RefCell<Vec<Owing>>| {
        let mut owing = owing.borrow_mut();
        if owing.iter().all(|one| one.0.device() != stream.device()) {
            owing.push(Owing(stream.clone()));
        }
    };
    OWING.try_with(note).is_ok()
}

/// An id that no queue, of a thread or of a stream, has had.
pub(super) fn new_queue_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The id of the calling thread's queue. A thread that is ending gets a new one each time, so that
/// none of its events speaks for another.
pub(super) fn queue_id(device: &Device) -> u64 {
    let found = IDS.try_with(|ids| {
        let mut ids = ids.borrow_mut();
        if let Some(&(_, id)) = ids.iter().rfind(|known| known.0 == device.context()) {
            return id;
        }
        let id = new_queue_id();
        ids.push((device.context(), id));
        id
    });
    found.unwrap_or_else(|_| new_queue_id())
}

/// Names the calling thread to its very end, since it has no destructor.
pub(super) fn thread_id() -> u64 {
    let id = THREAD.get().unwrap_or_else(new_queue_id);
    THREAD.set(Some(id));
    id
}

/// The place of the event that the calling thread has just recorded.
pub(super) fn next_place(device: &Device) -> (u64, u64) {
    RECORDED.set(RECORDED.get() + 1);
    (queue_id(device), RECORDED.get())
}

/// The last event of each queue.
#[derive(Default)]
pub(super) struct LastEvents(BTreeMap<u64, Event>);

impl LastEvents {
    pub fn add(&mut self, event: &Event) {
        let (queue, number) = event.place();
        let last = self.0.entry(queue).or_insert(Event::NONE);
        if number > last.place().1 {
            *last = event.clone();
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.0.values()
    }
}
