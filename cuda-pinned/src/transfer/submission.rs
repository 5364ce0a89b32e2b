//! The one way that work gets onto a stream.

use std::mem;
use std::sync::Arc;

use super::graph::Recording;
use super::lifecycle::{InFlight, Kept, Outcome, SubmitError};
use super::sealed::{Bind, Token};
use super::{Event, Stream, WaitMode};
use crate::device::{Cuda, Device, Lease, Region};
use crate::error::{Error, ErrorKind, Result, with_retries};
use crate::memory::{DeviceView, Hold, Pinned};
use crate::trace::impl_debug;

use crate::runtime::{Direction, RawStream, Runtime, Status};

/// Device memory that another library lends for the call, and itself keeps alive afterwards.
pub(crate) trait Guard {
    /// Tells that library of the work, which ends at `done`. If this fails the work is waited for.
    fn finish(self: Box<Self>, done: &Event) -> Result<()>;
}

/// Work that is being enqueued on one stream. It makes no CUDA call until there is work.
///
/// It ends in [`finish`](Self::finish) or [`complete`](Self::complete). Dropped instead, as by a
/// panic, it waits for the stream, so host memory that outlives it is safe on every way out.
pub struct Submission<'a> {
    stream: &'a Stream,
    cuda: Option<Cuda<'a>>,
    pub(super) kept: Kept,
    lease: Option<Lease>,
    guards: Vec<Box<dyn Guard + 'a>>,
    /// Whether anything may be in flight.
    started: bool,
    /// Set if some of the work is on another stream, and cannot be shown to have ended there.
    doubt: Option<Error>,
    /// Set if the work goes into a graph, and so is never in flight itself.
    recording: Option<Recording>,
}

impl<'a> Submission<'a> {
    pub(crate) fn new(stream: &'a Stream) -> Self {
        Self {
            stream,
            cuda: None,
            kept: Kept::default(),
            lease: None,
            guards: Vec::new(),
            started: false,
            doubt: None,
            recording: None,
        }
    }

    /// For work that is recorded if the stream is capturing. It must [`keep`](Self::keep) all the
    /// memory that it uses, run no user's code, and end in [`finish`](Self::finish).
    pub(super) fn joining_any_capture(stream: &'a Stream) -> Result<Self> {
        let mut submission = Self::new(stream);
        match submission.cuda().map(drop) {
            Err(error) if error.kind() == ErrorKind::Capturing => {
                let cuda = stream.device().enter()?;
                submission.recording = Some(Recording::of(stream, &cuda)?.ok_or(error)?);
                submission.cuda = Some(cuda);
            }
            entered => entered?,
        }
        Ok(submission)
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recording.is_some()
    }

    pub(crate) fn stream(&self) -> &'a Stream {
        self.stream
    }

    pub(crate) fn device(&self) -> &'a Device {
        self.stream.device()
    }

    /// The entered context. The stream is not capturing, unless this is recording.
    pub(crate) fn cuda(&mut self) -> Result<&Cuda<'a>> {
        match &mut self.cuda {
            Some(cuda) => Ok(cuda),
            empty => Ok(empty.insert(self.stream.enter()?)),
        }
    }

    /// Leaves the context before a user's code runs. The next call enters and checks afresh.
    pub(crate) fn step_out(&mut self) {
        self.cuda = None;
    }

    /// Says that a user's code is about to enqueue work of its own.
    pub(crate) fn hand_over(&mut self) -> Result<()> {
        self.cuda()?;
        self.started = true;
        self.step_out();
        Ok(())
    }

    /// Says that some of the work is about to go onto another stream.
    pub(super) fn start(&mut self) {
        self.started = true;
    }

    /// Says that such work may never end. The submission must fail with the error that it gives.
    pub(super) fn may_never_end(&mut self, error: Error) -> Error {
        self.doubt.insert(error).clone()
    }

    /// Keeps `owner` alive until the work has ended.
    pub(crate) fn keep(&mut self, owner: Arc<dyn Hold>) {
        self.kept.add(owner);
    }

    /// Makes room to [`keep`](Self::keep) this many more owners.
    pub(super) fn reserve(&mut self, owners: usize) {
        self.kept.reserve(owners);
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn guard(&mut self, guard: impl Guard + 'a) {
        self.guards.push(Box::new(guard));
    }

    /// Makes device memory safe to use in this work, and gives its address.
    pub(crate) fn view<T>(&mut self, view: &DeviceView<T>) -> Result<usize> {
        self.device()
            .require_own("the device memory", view.device())?;
        let memory = &view.hold.memory;
        if let Some(backing) = memory.backing.as_ref().filter(|_| !view.is_empty()) {
            if self.is_recording() {
                backing.prepare_for_graph()?;
            } else {
                let raw = self.stream.raw();
                backing.order_before(self.cuda()?, raw)?;
            }
        }
        // Even for an empty view, which may be the last.
        if memory.backing.is_some() {
            self.keep(memory.clone());
        }
        Ok(view.device_address() as usize)
    }

    /// Declares host memory that the work uses, and gives the region of ours that it starts in.
    /// Whatever pin holds `address` then lasts as long as the work. It refuses to write read-only
    /// memory, and makes no CUDA call.
    pub(crate) fn host(
        &mut self,
        address: usize,
        direction: Direction,
    ) -> Result<Option<Arc<Region>>> {
        let device = self.device();
        device.refuse_if_forked()?;
        let find = || device.backend().registry.find(address);
        let region = find();
        // A destination is borrowed exclusively, and an unshared pin with its memory.
        if direction == Direction::Up && region.as_ref().is_none_or(|region| region.shared) {
            let lease = self.lease.get_or_insert_with(|| Lease::new(device));
            lease.add(address);
            // A pin that was found before the lease may have gone since.
            return Ok(region.and_then(|_| find()));
        }
        if direction == Direction::Down && region.as_ref().is_some_and(|region| region.read_only) {
            let message = "the destination is registered read-only; register it without that flag";
            return Err(Error::new(ErrorKind::ReadOnly, message));
        }
        Ok(region)
    }

    /// As [`host`](Self::host), and gives the pin that `address` lies in, whoever made it.
    pub(crate) fn pin_at(
        &mut self,
        address: usize,
        direction: Direction,
    ) -> Result<Option<Pinned>> {
        let region = self.host(address, direction)?;
        let pin = self.cuda()?.pin_at(address, region.as_deref())?;
        if region.is_none() && pin.is_some() {
            // The driver shows a pin before the call that makes it has returned. If that is another
            // thread's call of ours, this waits for it.
            self.host(address, direction)?;
        }
        Ok(pin)
    }

    /// As [`pin_at`](Self::pin_at), for a range that a kernel must reach. It is not empty.
    pub(crate) fn require_pinned(
        &mut self,
        (address, bytes): (usize, usize),
        direction: Direction,
    ) -> Result<Pinned> {
        self.pin_at(address, direction)?
            .filter(|pin| pin.holds(address, bytes))
            .ok_or_else(|| {
                let device = self.device();
                let message = format!(
                    "{bytes} bytes at {address:#x} do not lie in one range that is pinned for \
                 {device:?}; allocate or register them as portable"
                );
                Error::new(ErrorKind::NotPinned, message).with_bytes(bytes)
            })
    }

    /// Makes a call that enqueues. Even a failed one may have left work in flight.
    pub(crate) fn enqueue(
        &mut self,
        name: &'static str,
        bytes: usize,
        call: impl FnOnce(&dyn Runtime, RawStream) -> Status,
    ) -> Result<()> {
        let raw = self.stream.raw();
        self.cuda()?;
        match (&mut self.recording, &self.cuda) {
            (Some(recording), Some(cuda)) => recording.retain(cuda, &self.kept)?,
            _ => self.started = true,
        }
        self.cuda()?.call_for(name, bytes, |rt| call(rt, raw))
    }

    /// Enqueues one copy.
    ///
    /// # Safety
    /// `device` lies in memory bound to this submission. The host range is valid, and stays as
    /// the direction needs until the work ends: unwritten going up, and unused coming down. Memory
    /// of a [`HostView`](crate::HostView) need only stay alive.
    pub(crate) unsafe fn copy(
        &mut self,
        direction: Direction,
        host: usize,
        device: usize,
        bytes: usize,
    ) -> Result<()> {
        if let Some(parts) = self.parts_across(host, bytes)? {
            // SAFETY: the caller's promise.
            return unsafe { self.copy_in_parts(parts, direction, (host, device), bytes) };
        }
        // SAFETY: the caller vouches for both ranges, and `self` keeps the stream live.
        self.enqueue("cudaMemcpyAsync", bytes, |rt, stream| unsafe {
            rt.copy_async(direction, host, device, bytes, stream)
        })
    }

    /// Checks, binds and enqueues a copy between a host slice and device memory.
    ///
    /// # Safety
    /// As [`copy`](Self::copy) for `host`. Coming down, `device` holds valid elements.
    pub(crate) unsafe fn copy_slice<T>(
        &mut self,
        direction: Direction,
        host: *const [T],
        device: impl Bind<T> + 'a,
    ) -> Result<()> {
        require_equal_lengths(host.len(), device.elements(Token(())))?;
        let (address, bytes) = (host.expose_provenance(), host.len() * size_of::<T>());
        if bytes == 0 {
            return Ok(());
        }
        self.host(address, direction)?;
        let device = device.bind(self)?;
        // SAFETY: the device memory is bound and as long as `host`, for which the caller vouches.
        unsafe { self.copy(direction, address, device, bytes) }
    }

    /// An event behind the work so far.
    pub(crate) fn record(&mut self) -> Result<Event> {
        let stream = self.stream;
        with_retries(|| stream.mark(self.cuda()?, false))
    }

    /// Ends the submission. `enqueued` says whether all of it went onto the stream; if not, what
    /// did is waited for.
    pub(crate) fn finish(mut self, enqueued: Result<()>) -> Result<InFlight, SubmitError> {
        if !self.started {
            enqueued.map_err(SubmitError::Settled)?;
            return Ok(InFlight::default());
        }
        let event = match self.record() {
            Ok(event) => event,
            Err(error) => return Err(self.stop(enqueued.err().unwrap_or(error), None)),
        };
        self.step_out();
        let borrows = !self.guards.is_empty();
        let told = mem::take(&mut self.guards)
            .into_iter()
            .map(|guard| guard.finish(&event));
        if let Err(error) = told.fold(enqueued, Result::and) {
            let failure = self.stop(error, Some(&event));
            return Err(if borrows {
                SubmitError::Settled(failure.or_abort())
            } else {
                failure
            });
        }
        if let Some(lease) = self.lease.take() {
            lease.enqueued(event.as_reader().expect("the event was recorded"));
            self.kept.leases.push(lease);
        }
        self.started = false;
        Ok(InFlight {
            event,
            kept: mem::take(&mut self.kept),
        })
    }

    /// Ends a submission whose work is known to have ended, or that another one's work follows.
    pub(crate) fn ended(mut self) {
        self.started = false;
    }

    /// Ends the submission, and waits for it.
    pub(crate) fn complete(mut self, enqueued: Result<()>) -> Result<(), SubmitError> {
        if !self.started {
            return enqueued.map_err(SubmitError::Settled);
        }
        let stream = self.stream;
        // One call where an event takes two, which shows in copies of a few bytes.
        let waited = enqueued.and_then(|()| match stream.wait_mode() {
            WaitMode::Spin => stream.synchronize_in(self.cuda()?),
            WaitMode::Sleep => self.record()?.wait(),
        });
        match waited {
            Ok(()) => {
                self.started = false;
                Ok(())
            }
            Err(error) => Err(self.stop(error, None)),
        }
    }

    /// Waits for whatever is in flight. If its end cannot be shown, leaks what is kept.
    fn stop(&mut self, error: Error, event: Option<&Event>) -> SubmitError {
        self.started = false;
        let mut outcome = match event {
            Some(event) => event.settle(),
            None => self
                .record()
                .map_or_else(|error| Outcome::of(Err(error)), |e| e.settle()),
        };
        if !outcome.is_settled() {
            outcome = self.stream.drain();
        }
        let outcome = self.doubt.take().map_or(outcome, Outcome::Unknown);
        let failure = SubmitError::after(&outcome, error);
        if !self.guards.is_empty() {
            return SubmitError::Settled(failure.or_abort());
        }
        if let SubmitError::Unsettled(error) = &failure {
            self.device().count_leak(mem::take(&mut self.kept).leak());
            if let Some(lease) = &self.lease {
                lease.enqueued(Arc::new(error.clone()));
            }
            mem::forget(self.lease.take());
        }
        failure
    }
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        if self.started {
            let error = Error::new(ErrorKind::Cancelled, "a panic ended the work");
            self.stop(error, None).or_abort();
        }
        // Before the fields go: what is kept may run a user's destructor.
        self.step_out();
        self.lease = None;
    }
}

impl_debug!([] Submission<'_>, |this| Submission { stream: this.stream, .. });

pub(crate) fn require_equal_lengths(host: usize, device: usize) -> Result<()> {
    if host == device {
        return Ok(());
    }
    let message = format!(
        "the host side has {host} elements and the device side {device}; slice the longer one"
    );
    Err(Error::new(ErrorKind::LengthMismatch, message))
}
