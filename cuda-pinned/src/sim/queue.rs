//! Streams, the threads that run them, and events.

#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, OnceLock};
use std::thread;
use std::time::Instant;

use super::address::on_host;
use super::context::Capture;
use super::machine::{Locked, Machine, State, new_handle};
use super::memory::Claim;
use super::report::ViolationKind;
use crate::error::CudaError;
use crate::runtime::{RawContext, RawEvent, RawStream, Status};

thread_local! {
    static IN_KERNEL: Cell<bool> = const { Cell::new(false) };
    static RUNNING_IN: Cell<Option<RawContext>> = const { Cell::new(None) };
}

/// The context that counts this thread among its running work.
pub(super) fn running_in() -> Option<RawContext> {
    RUNNING_IN.get()
}

/// A closure may drop what it captured and so make calls, which must not wait for that closure.
pub(super) fn in_kernel() -> bool {
    IN_KERNEL.get()
}

/// A point that is passed once, under the machine's lock.
#[derive(Default)]
pub(super) struct Marker(OnceLock<Instant>);

impl Marker {
    pub fn pass(&self) {
        self.0.get_or_init(Instant::now);
    }

    pub fn passed_at(&self) -> Option<Instant> {
        self.0.get().copied()
    }

    pub fn has_passed(&self) -> bool {
        self.passed_at().is_some()
    }
}

pub(super) type Body = Box<dyn FnOnce() + Send>;

pub(super) enum Work {
    /// Any copy, fill or kernel. The body runs outside the lock, and only if every region that it
    /// claims is still there; none of them is released until it returns.
    Touch(Vec<Claim>, Body),
    /// A kernel that would reach memory that the device cannot.
    Stray(Body),
    Mark(Arc<Marker>),
    Wait(Arc<Marker>),
    Free(Claim),
}

pub(super) struct SimStream {
    pub context: RawContext,
    /// By a call, unlike a context's default streams.
    pub created: bool,
    /// Created in the background, so that no user can be capturing on it.
    pub private: bool,
    pub closed: bool,
    /// Nobody will close it, so it has a thread only while it has work.
    pub ownerless: bool,
    pub capture: Option<Capture>,
    work: VecDeque<Work>,
    pushed: u64,
    finished: u64,
    /// Wakes the stream's thread, once it has one.
    arrival: Option<Arc<Condvar>>,
}

impl SimStream {
    pub fn is_idle(&self) -> bool {
        self.finished == self.pushed
    }
}

pub(super) struct Event {
    pub context: RawContext,
    pub timed: bool,
    pub recorded: Option<Arc<Marker>>,
    /// Its last record went into the graph that this stream began.
    pub captured: Option<RawStream>,
}

impl State {
    pub fn create_stream(&mut self, context: RawContext, created: bool) -> RawStream {
        let stream = RawStream(new_handle());
        let queue = SimStream {
            context,
            created,
            private: created && crate::os::background::is_on(),
            closed: false,
            ownerless: false,
            capture: None,
            work: VecDeque::new(),
            pushed: 0,
            finished: 0,
            arrival: None,
        };
        self.streams.insert(stream, queue);
        stream
    }

    /// The stream that a handle means in `context` on this thread. Its own context is alive.
    pub fn resolve(&mut self, context: RawContext, handle: RawStream) -> Status<RawStream> {
        let mut stream = handle;
        if handle.0 <= RawStream::PER_THREAD.0 {
            stream = self.default_stream(context, handle);
        }
        self.open_stream(stream)?;
        self.alive(self.streams[&stream].context)?;
        Ok(stream)
    }

    pub fn open_stream(&mut self, stream: RawStream) -> Status<&mut SimStream> {
        if self.streams.get(&stream).is_none_or(|queue| queue.closed) {
            self.violate(ViolationKind::UnknownHandle, stream.0);
        }
        let queue = self.streams.get_mut(&stream).filter(|queue| !queue.closed);
        queue.ok_or(CudaError::InvalidResourceHandle)
    }

    /// The stream's thread ends when it has run what is queued.
    pub fn close_stream(&mut self, stream: RawStream) -> Status {
        let queue = self.open_stream(stream)?;
        queue.closed = true;
        match &queue.arrival {
            Some(arrival) => arrival.notify_one(),
            None => drop(self.streams.remove(&stream)),
        }
        self.capturing.remove(&stream);
        Ok(())
    }

    pub fn create_event(&mut self, context: RawContext, timed: bool) -> RawEvent {
        let handle = RawEvent(new_handle());
        let event = Event {
            context,
            timed,
            recorded: None,
            captured: None,
        };
        self.events.insert(handle, event);
        handle
    }

    /// An event whose context is alive.
    pub fn event(&mut self, event: RawEvent) -> Status<&mut Event> {
        match self.events.get(&event) {
            Some(found) => self.alive(found.context)?,
            None => self.violate(ViolationKind::UnknownHandle, event.0),
        }
        let found = self.events.get_mut(&event);
        found.ok_or(CudaError::InvalidResourceHandle)
    }

    /// What an event waits for: nothing, if it was never recorded.
    pub fn marker(&mut self, event: RawEvent) -> Status<Option<Arc<Marker>>> {
        let event = self.event(event)?;
        if event.captured.is_some() {
            return Err(CudaError::CapturedEvent);
        }
        Ok(event.recorded.clone())
    }

    /// A kernel that touches `ranges`, each of which must lie in one region.
    pub fn kernel(&self, stream: RawStream, ranges: &[Range<usize>], body: Body) -> Work {
        let context = self.streams[&stream].context;
        let mut claims = Vec::new();
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            if self.is_misaddressed(context, range.start) {
                return Work::Stray(body);
            }
            let mut range = on_host(range.start)..on_host(range.start) + range.len();
            // At the host's own addresses, a kernel runs on from one registration into the next.
            while let Some(region) = self.memory.find(context, range.start)
                && matches!(region.kind, super::memory::Kind::Registered)
                && self.options.host_addresses
                && let end = region.start + region.bytes
                && end < range.end
            {
                claims.extend(region.claim(range.start, end - range.start));
                range.start = end;
            }
            let start = range.start;
            let region = self.memory.find(context, start);
            match region.map(|region| region.claim(start, range.len())) {
                Some(Ok(claim)) => claims.push(claim),
                None if self.options.pageable_access => {}
                _ => return Work::Stray(body),
            }
        }
        Work::Touch(claims, body)
    }

    /// Queues work on a stream whose thread has been started.
    pub fn push(&mut self, stream: RawStream, work: Work) {
        self.follow_default_streams(stream);
        self.append(stream, work);
    }

    /// As [`push`](Self::push), with no regard to other streams.
    pub fn append(&mut self, stream: RawStream, work: Work) {
        if let Work::Touch(claims, _) = &work {
            self.memory.queued(claims);
        }
        let queue = self.queue(stream);
        queue.work.push_back(work);
        queue.pushed += 1;
        if let Some(arrival) = &queue.arrival {
            arrival.notify_one();
        }
    }

    pub fn is_settled(&self) -> bool {
        self.streams.values().all(|queue| {
            let in_hand = queue.pushed - queue.finished > queue.work.len() as u64;
            queue.is_idle() || (!in_hand && self.is_blocked(queue))
        })
    }

    fn is_blocked(&self, queue: &SimStream) -> bool {
        matches!(queue.work.front(), Some(Work::Wait(marker)) if !marker.has_passed())
            && self.alive(queue.context).is_ok()
    }

    pub fn queue(&mut self, stream: RawStream) -> &mut SimStream {
        let queue = self.streams.get_mut(&stream);
        queue.expect("a stream outlives its work")
    }
}

impl Locked<'_> {
    pub fn start_worker(&mut self, stream: RawStream) -> Status {
        if self.queue(stream).arrival.is_none() {
            let arrival = Arc::new(Condvar::new());
            let (machine, signal) = (self.machine.clone(), arrival.clone());
            thread::Builder::new()
                .name("sim-stream".into())
                .spawn(move || serve(&machine, stream, &signal))
                .map_err(|_| CudaError::MemoryAllocation)?;
            self.queue(stream).arrival = Some(arrival);
        }
        Ok(())
    }

    /// Readies a resolved stream for [`State::push`], or gives `false` if work on it would go
    /// into a graph and not run.
    pub fn admit(&mut self, stream: RawStream) -> Status<bool> {
        match self.queue(stream).capture {
            Some(Capture { spoiled: true, .. }) => Err(CudaError::StreamCaptureInvalidated),
            Some(_) => {
                self.violate(ViolationKind::Captured, stream.0);
                Ok(false)
            }
            None => self.start_worker(stream).map(|()| true),
        }
    }

    /// Queues work on a resolved stream, unless that is capturing.
    pub fn enqueue(&mut self, stream: RawStream, work: Work) -> Status<bool> {
        let admitted = self.admit(stream)?;
        if admitted {
            self.push(stream, work);
        }
        Ok(admitted)
    }

    /// Records an event on a resolved stream.
    pub fn record_event(&mut self, event: RawEvent, stream: RawStream) -> Status {
        let owner = self.event(event)?.context;
        if self.streams[&stream].context != owner {
            return Err(CudaError::InvalidResourceHandle);
        }
        let marker = Arc::new(Marker::default());
        let capture = self.streams[&stream].capture;
        // Another library may mark a point of its graph. One of ours would vouch for nothing.
        if capture.is_none_or(|capture| capture.spoiled) || !self.foreign_events.contains(&event) {
            self.enqueue(stream, Work::Mark(marker.clone()))?;
        }
        let event = self.event(event)?;
        event.recorded = Some(marker);
        event.captured = capture.map(|capture| capture.origin);
        Ok(())
    }

    /// Waits for what is queued on a resolved stream now.
    pub fn synchronize(&mut self, stream: RawStream) -> Status {
        let context = self.queue(stream).context;
        self.synchronize_streams(context, &[stream])
    }

    /// Waits for what is queued on all the streams of a context now.
    pub fn synchronize_context(&mut self, context: RawContext) -> Status {
        let its_own = self.streams.iter().filter(|(_, q)| q.context == context);
        let streams = Vec::from_iter(its_own.map(|(&stream, _)| stream));
        self.synchronize_streams(context, &streams)
    }

    fn synchronize_streams(&mut self, context: RawContext, streams: &[RawStream]) -> Status {
        let (mut targets, mut captures) = (Vec::new(), false);
        for &stream in streams {
            let queue = self.queue(stream);
            targets.push((stream, queue.pushed));
            if let Some(capture) = &mut queue.capture {
                (capture.spoiled, captures) = (true, true);
            }
        }
        if captures {
            return Err(CudaError::StreamCaptureUnsupported);
        }
        self.wait_until(|state| {
            targets.iter().all(|(stream, target)| {
                (state.streams.get(stream)).is_none_or(|queue| queue.finished >= *target)
            })
        });
        self.alive(context)
    }

    fn run(&mut self, context: RawContext, work: Work) {
        let alive = self.alive(context).is_ok();
        match work {
            Work::Touch(claims, body) => {
                let runs = alive && claims.iter().all(|&claim| self.may_touch(claim));
                if runs {
                    self.memory.started(&claims);
                    self.count_running(context, 1);
                    if !self.run_foreign_code(body) {
                        self.kill(context, CudaError::IllegalAddress);
                    }
                    self.count_running(context, -1);
                } else {
                    self.run_foreign_code(|| drop(body));
                }
                self.memory.ended(&claims, runs);
            }
            Work::Stray(body) => {
                self.kill(context, CudaError::IllegalAddress);
                self.run_foreign_code(|| drop(body));
            }
            // Also after a fault, or a stream of another device could wait for ever.
            Work::Mark(marker) => marker.pass(),
            Work::Free(claim) if alive => self.release(claim),
            Work::Wait(_) | Work::Free(_) => {}
        }
    }

    fn count_running(&mut self, context: RawContext, change: isize) {
        RUNNING_IN.set((change > 0).then_some(context));
        if let Some(context) = self.contexts.get_mut(&context) {
            context.running = context.running.wrapping_add_signed(change);
        }
    }

    /// Gives `false` if the code panicked.
    fn run_foreign_code(&mut self, code: impl FnOnce()) -> bool {
        self.unlocked(|| {
            IN_KERNEL.set(true);
            let returned = panic::catch_unwind(AssertUnwindSafe(code)).is_ok();
            IN_KERNEL.set(false);
            returned
        })
    }
}

fn serve(machine: &Arc<Machine>, stream: RawStream, arrival: &Condvar) {
    let mut state = machine.lock();
    loop {
        state.wait_until(|state| !state.is_blocked(&state.streams[&stream]));
        let queue = state.queue(stream);
        let context = queue.context;
        match queue.work.pop_front() {
            Some(work) => {
                state.run(context, work);
                state.queue(stream).finished += 1;
                machine.wake();
            }
            None if queue.closed => break,
            None if queue.ownerless => {
                queue.arrival = None;
                return;
            }
            None => state.wait_on(arrival),
        }
    }
    state.streams.remove(&stream);
}
