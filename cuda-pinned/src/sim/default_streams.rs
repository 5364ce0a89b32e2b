//! The streams behind the handles 0, 1 and 2: a context's legacy stream, and one for each thread.

#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use super::context::ThreadKey;
use super::machine::{Machine, State};
use super::queue::{Marker, Work};
use crate::runtime::{RawContext, RawStream};

/// Destroys a thread's stream when the thread ends. Work that is queued still runs.
struct ThreadStream {
    machine: Weak<Machine>,
    context: RawContext,
}

thread_local!(static STREAMS: RefCell<Vec<ThreadStream>> = const { RefCell::new(Vec::new()) });

impl Drop for ThreadStream {
    fn drop(&mut self) {
        let Some(machine) = self.machine.upgrade().filter(|one| !one.is_forked()) else {
            return;
        };
        let mut state = machine.lock();
        let key = (self.context, Some(ThreadKey::current()));
        if let Some(stream) = state.default_streams.remove(&key)
            && state.streams.get(&stream).is_some_and(|one| !one.closed)
        {
            _ = state.close_stream(stream);
        }
    }
}

impl State {
    /// The stream that one of those handles means in `context` on this thread.
    pub fn default_stream(&mut self, context: RawContext, handle: RawStream) -> RawStream {
        let thread = (handle == RawStream::PER_THREAD).then(ThreadKey::current);
        if let Some(&stream) = self.default_streams.get(&(context, thread)) {
            return stream;
        }
        let stream = self.create_stream(context, false);
        self.default_streams.insert((context, thread), stream);
        if thread.is_some() {
            let machine = self.machine.clone();
            let own =
                |all: &RefCell<Vec<_>>| all.borrow_mut().push(ThreadStream { machine, context });
            // A thread that is ending already has no destructor left to close its stream with.
            self.queue(stream).ownerless = STREAMS.try_with(own).is_err();
        }
        stream
    }

    /// Has the next work on the legacy stream wait for every thread's stream, and the next work on
    /// a thread's stream wait for the legacy one. Created streams take no part.
    pub fn follow_default_streams(&mut self, stream: RawStream) {
        let (context, created) = (self.streams[&stream].context, self.streams[&stream].created);
        let legacy = self.default_streams.get(&(context, None));
        let Some(&legacy) = legacy.filter(|_| !created) else {
            return;
        };
        let busy = self.streams.iter().filter(|&(&other, queue)| {
            let is_default = queue.context == context && !queue.created;
            is_default && !queue.is_idle() && (stream == legacy) != (other == legacy)
        });
        for other in Vec::from_iter(busy.map(|(&other, _)| other)) {
            let marker = Arc::new(Marker::default());
            self.append(other, Work::Mark(marker.clone()));
            self.append(stream, Work::Wait(marker));
        }
    }
}
