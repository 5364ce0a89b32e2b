use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex};

use super::callback_thread::start_callback_thread;
use super::lifecycle::Kept;
use super::overdue::{Overdue, Queue};
use super::release::Report;
use super::{Event, Outcome, SubmitError, per_thread};
use crate::device::{Cuda, Device};
use crate::error::{CudaError, Error, ErrorKind, Failed, Result, with_retries};
use crate::memory::Owner;
use crate::os::background;
use crate::runtime::{EventOptions, RawStream, Runtime};
use crate::sync::unpoisoned;
use crate::trace::impl_debug;

/// How a thread waits for the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WaitMode {
    /// As the context is set up, which by default spins: the lowest latency, and a busy CPU.
    #[default]
    Spin,
    /// Sleeps until the driver wakes it.
    Sleep,
}

/// A queue of GPU work, ours or another library's. Clones share the queue.
///
/// ```
/// use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, 3)?);
/// let upload = stream.upload(PinnedBuf::from_slice(&gpu, &[1, 2, 3])?, &dev)?;
/// let download = stream.download(&dev, cuda_pinned::alloc(&gpu, 3)?)?;
/// assert_eq!(download.wait()?[..], upload.wait()?[..]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    queue: Arc<StreamHandle>,
    mode: WaitMode,
}

struct StreamHandle {
    device: Device,
    raw: RawStream,
    id: u64,
    /// The number of events recorded. Held while recording, so that numbers follow stream order.
    recorded: Mutex<u64>,
    overdue: Arc<Overdue>,
    /// What keeps a wrapped stream alive, in a mutex that is never locked. `None` for our own.
    owner: Option<Mutex<Box<dyn Send>>>,
}

impl Stream {
    /// A new stream that does not wait for the default stream.
    ///
    /// # Errors
    /// If CUDA cannot create it.
    pub fn new(device: &Device) -> Result<Self> {
        let raw = device.call("cudaStreamCreateWithFlags", |rt| rt.stream_create())?;
        Ok(Self::assemble(device, raw, None))
    }

    /// The device's legacy default stream, which is what most libraries mean by a null stream.
    pub fn legacy(device: &Device) -> Self {
        Self::assemble(device, RawStream::LEGACY, Some(Box::new(())))
    }

    /// The per-thread default stream: in each call, that of the calling thread, as in CUDA.
    ///
    /// Work is in order only within a thread, so [`synchronize`](Self::synchronize),
    /// [`record`](Self::record) and [`wait_for`](Self::wait_for) concern the calling thread's work
    /// alone. A transfer can be awaited or dropped on any thread, also after its own has ended, and
    /// a [`scope`](Self::scope) waits for every thread that used it.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stream, dev) = (Stream::per_thread(&gpu), DeviceBuf::zeroed(&gpu, 3)?);
    /// let host = PinnedBuf::from_slice(&gpu, &[1, 2, 3])?;
    /// let upload = std::thread::scope(|s| s.spawn(|| stream.upload(host, &dev)).join().unwrap())?;
    /// stream.wait_for(&upload)?; // it ran on another thread's stream
    /// let download = stream.download(&dev, cuda_pinned::alloc(&gpu, 3)?)?;
    /// assert_eq!(download.wait()?[..], [1, 2, 3]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    pub fn per_thread(device: &Device) -> Self {
        Self::assemble(device, RawStream::PER_THREAD, Some(Box::new(())))
    }

    /// Wraps another library's `cudaStream_t` or `CUstream`. `owner` is dropped after the last
    /// clone, with the device's context current.
    ///
    /// # Errors
    /// [`ErrorKind::AmbiguousStream`] for the handles 0, 1 and 2; see [`legacy`](Self::legacy)
    /// and [`per_thread`](Self::per_thread).
    /// [`ErrorKind::Capturing`] while it captures a graph, and [`ErrorKind::WrongDevice`] if it is
    /// not in this device's primary context. The owner comes back.
    ///
    /// # Safety
    /// `handle` stays a live stream for as long as `owner` lives, and for as long as any clone of
    /// the result or any buffer allocated on it does. No thread begins a capture on it while a
    /// call of this library is using it.
    pub unsafe fn from_raw<O: Send + 'static>(
        device: &Device,
        handle: *mut c_void,
        owner: O,
    ) -> Result<Self, Failed<O>> {
        let raw = RawStream(handle.expose_provenance());
        // SAFETY: the caller says that the handle is live.
        match unsafe { check_foreign(device, raw) } {
            Ok(()) => Ok(Self::assemble(device, raw, Some(Box::new(owner)))),
            Err(error) => Err(Failed::returning(error, owner)),
        }
    }

    fn assemble(device: &Device, raw: RawStream, owner: Option<Box<dyn Send>>) -> Self {
        let queue = StreamHandle {
            device: device.clone(),
            raw,
            id: per_thread::new_queue_id(),
            recorded: Mutex::new(0),
            overdue: device
                .unless_forked(|| device.extension())
                .unwrap_or_default(),
            owner: owner.map(Mutex::new),
        };
        Self {
            queue: Arc::new(queue),
            mode: WaitMode::default(),
        }
    }

    /// The same queue, with waits that go through this handle done in `mode`.
    #[must_use]
    pub fn with_wait_mode(self, mode: WaitMode) -> Self {
        Self { mode, ..self }
    }

    /// The `cudaStream_t`, for other libraries to enqueue on. It lives as long as this stream.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.queue.raw.0)
    }

    /// The GPU that runs this stream.
    pub fn device(&self) -> &Device {
        &self.queue.device
    }

    /// Waits for all the work enqueued so far.
    ///
    /// # Errors
    /// If the GPU faulted, or [`ErrorKind::Capturing`].
    pub fn synchronize(&self) -> Result<()> {
        let cuda = self.enter()?;
        match self.mode {
            WaitMode::Spin if !self.queue.overdue.has(self.queue.key()) => {
                self.synchronize_in(&cuda)
            }
            _ => self.mark(&cuda, false)?.wait(),
        }
    }

    /// Records a timing event after the work enqueued so far.
    ///
    /// # Errors
    /// If the GPU faulted, or [`ErrorKind::Capturing`].
    pub fn record(&self) -> Result<Event> {
        self.mark(&self.enter()?, true)
    }

    /// Makes later work on this stream wait for an [`Event`] or a [`Transfer`](crate::Transfer),
    /// of any stream or device. The CPU does not wait.
    ///
    /// # Errors
    /// If the GPU faulted, or [`ErrorKind::Capturing`].
    pub fn wait_for(&self, event: impl AsRef<Event>) -> Result<()> {
        // SAFETY: `self` keeps its handle live.
        unsafe { event.as_ref().order_before(&self.enter()?, self.raw()) }
    }

    /// A new stream whose kernels go ahead of those that wait on other streams.
    pub(super) fn urgent(device: &Device) -> Result<Self> {
        let raw = device.call("cudaStreamCreateWithPriority", |rt| {
            rt.stream_create_urgent()
        })?;
        Ok(Self::assemble(device, raw, None))
    }

    /// The first half of the place of each event that this thread records here.
    pub(super) fn queue_id(&self) -> u64 {
        match self.is_per_thread() {
            true => per_thread::queue_id(self.device()),
            false => self.queue.id,
        }
    }

    pub(crate) fn raw(&self) -> RawStream {
        self.queue.raw
    }

    pub(crate) fn is_per_thread(&self) -> bool {
        self.raw() == RawStream::PER_THREAD
    }

    pub(crate) fn takes_batches(&self) -> bool {
        self.raw() != RawStream::LEGACY && self.device().runtime().has_batch_copy()
    }

    pub(crate) fn wait_mode(&self) -> WaitMode {
        self.mode
    }

    /// Enters the context, and makes sure that work on this stream would really run.
    pub(crate) fn enter(&self) -> Result<Cuda<'_>> {
        let cuda = self.device().enter()?;
        // Also for a capture, since its thread may go on to launch the graph here, and end.
        if self.is_per_thread() {
            start_callback_thread(&cuda)?;
        }
        // SAFETY: `self` keeps its handle live.
        unsafe { refuse_if_capturing(&cuda, self.raw()) }?;
        Ok(cuda)
    }

    pub(super) fn synchronize_in(&self, cuda: &Cuda<'_>) -> Result<()> {
        // SAFETY: `self` keeps its handle live.
        cuda.call("cudaStreamSynchronize", |rt| unsafe {
            rt.stream_synchronize(self.raw())
        })
    }

    /// Records an event. `cuda` is from [`enter`](Self::enter).
    pub(crate) fn mark(&self, cuda: &Cuda<'_>, timed: bool) -> Result<Event> {
        let options = EventOptions {
            timed,
            sleeps: self.mode == WaitMode::Sleep,
        };
        self.queue.mark(cuda, options)
    }

    /// Keeps `kept` until the stream has passed all the work that is on it now, whatever goes
    /// wrong. In a capture, in the background and after a failure it is left overdue. On a
    /// per-thread stream a failure reports and leaks it, since no other thread could settle it.
    pub(super) fn keep_past_its_work(&self, kept: Kept) -> Result<()> {
        self.queue.overdue.add(self.queue.key(), kept);
        if background::is_on() {
            return Ok(());
        }
        self.queue.settle_overdue().inspect_err(|error| {
            // No other thread could settle it, and this one may be about to end.
            if self.is_per_thread()
                && !(error.kind() == ErrorKind::Capturing && per_thread::settle_at_end(self))
            {
                let kept = self.queue.overdue.take(self.queue.key());
                drop(kept.map(|kept| Report(self.device().clone(), kept, error.clone())));
            }
        })
    }

    /// For a user's call that wants the memory which is overdue here, and records no event before.
    pub(super) fn settle_overdue(&self) {
        let is_overdue = || self.queue.overdue.has(self.queue.key());
        if self.device().unless_forked(is_overdue) == Some(true) {
            _ = self.queue.settle_overdue();
        }
    }

    /// Waits for an event of this stream that stands behind work on borrowed memory.
    pub(crate) fn wait_or_abort(&self, event: &Event) -> Result<()> {
        let outcome = match event.settle() {
            unknown @ Outcome::Unknown(_) => match self.drain() {
                // This thread's queue says nothing of another's.
                Outcome::Passed if self.is_per_thread() && event.place().0 != self.queue_id() => {
                    unknown
                }
                drained => drained,
            },
            settled => settled,
        };
        let result = outcome.clone().into_result();
        result.map_err(|error| SubmitError::after(&outcome, error).or_abort())
    }

    /// Waits out all the work, for when there is no event to go by.
    pub(crate) fn drain(&self) -> Outcome {
        Outcome::of(with_retries(|| self.synchronize_in(&self.enter()?)))
    }
}

/// # Safety
/// The handle is live.
unsafe fn refuse_if_capturing(cuda: &Cuda<'_>, raw: RawStream) -> Result<()> {
    // SAFETY: the caller says that the handle is live.
    if cuda.call("cudaStreamIsCapturing", |rt| unsafe {
        rt.stream_is_capturing(raw)
    })? {
        let message = "the stream is capturing a graph, which could run after the memory is gone; \
                       record copies with the `enqueue_` calls, and give kernels \
                       `device_address()`, or use another stream";
        return Err(Error::new(ErrorKind::Capturing, message));
    }
    Ok(())
}

/// # Safety
/// The handle is live, or one of the special values.
unsafe fn check_foreign(device: &Device, raw: RawStream) -> Result<()> {
    if raw.0 <= RawStream::PER_THREAD.0 {
        let message = format!(
            "the stream handle {} means different streams on different threads; \
             use `Stream::legacy`, `Stream::per_thread` or a stream that was created",
            raw.0
        );
        return Err(Error::new(ErrorKind::AmbiguousStream, message));
    }
    let cuda = device.enter()?;
    // SAFETY: it is no special value, so the caller says that it is live.
    let context = unsafe {
        refuse_if_capturing(&cuda, raw)?;
        cuda.call("cuStreamGetCtx", |rt| rt.stream_context(raw))
    };
    let is_ours = match context {
        // The answer for a stream of a green context.
        Err(error) if error.cuda() == Some(CudaError::NotSupported) => false,
        context => context? == device.context(),
    };
    if !is_ours {
        let message = format!("the stream is not in the primary context of {device:?}");
        return Err(Error::new(ErrorKind::WrongDevice, message));
    }
    Ok(())
}

impl Owner for StreamHandle {}

impl StreamHandle {
    fn key(&self) -> Queue {
        match self.raw {
            RawStream::PER_THREAD => (self.raw, per_thread::thread_id()),
            raw => (raw, 0),
        }
    }

    fn mark(&self, cuda: &Cuda<'_>, options: EventOptions) -> Result<Event> {
        let place = |event| {
            // SAFETY: `self` keeps its handle live, and `Event::record` the event's.
            let record = |rt: &dyn Runtime| unsafe { rt.event_record(event, self.raw) };
            if self.raw == RawStream::PER_THREAD {
                cuda.call("cudaEventRecord", record)?;
                return Ok(per_thread::next_place(&self.device));
            }
            let mut recorded = unpoisoned(self.recorded.lock());
            cuda.call("cudaEventRecord", record)?;
            *recorded += 1;
            Ok((self.id, *recorded))
        };
        self.overdue
            .settle_at(self.key(), || Event::record(cuda, options, place))
    }

    /// Records an event for what is overdue. On a lost context that needs none.
    fn settle_overdue(&self) -> Result<()> {
        let (timed, sleeps) = (false, false);
        let marked = with_retries(|| {
            let cuda = self.device.enter()?;
            // SAFETY: `self` keeps its handle live.
            unsafe { refuse_if_capturing(&cuda, self.raw) }?;
            self.mark(&cuda, EventOptions { timed, sleeps })
        });
        match Outcome::of(marked.map(drop)) {
            Outcome::Passed => {}
            Outcome::Dead(_) => drop(self.overdue.take(self.key())),
            Outcome::Unknown(error) => return Err(error),
        }
        Ok(())
    }

    /// For a handle that is going. Nobody can be capturing on a stream of our own by now. Another
    /// library's may get a new handle, and is kept alive for that if it cannot be touched now.
    fn leave_overdue(&mut self) {
        let is_out_of_bounds = self.owner.is_some() && background::is_on();
        match (!is_out_of_bounds).then(|| self.settle_overdue()) {
            Some(Ok(())) => {}
            Some(Err(error)) if self.owner.is_none() || error.kind() != ErrorKind::Capturing => {
                let kept = self.overdue.take(self.key()).unwrap_or_default();
                drop(Report(self.device.clone(), kept, error));
            }
            _ => {
                let successor = Self {
                    device: self.device.clone(),
                    raw: self.raw,
                    id: self.id,
                    recorded: Mutex::new(0),
                    overdue: Arc::default(),
                    owner: self.owner.replace(Mutex::new(Box::new(()))),
                };
                self.overdue.add(self.key(), Kept::of(successor));
            }
        }
    }
}

impl Drop for StreamHandle {
    fn drop(&mut self) {
        let Some(owner) = self.device.leak_if_forked(self.owner.take(), 0) else {
            return;
        };
        self.owner = owner;
        if self.overdue.has(self.key()) {
            self.leave_overdue();
        }
        if self.owner.is_none() {
            // SAFETY: `Stream::new` created it, and this was its last handle.
            let destroyed = self.device.call("cudaStreamDestroy", |rt| unsafe {
                rt.stream_destroy(self.raw)
            });
            if let Err(error) = destroyed {
                self.device.report(0, &error);
            }
        } else if self.raw.0 > RawStream::PER_THREAD.0 {
            self.device.drop_owner(self.owner.take());
        }
    }
}

impl_debug!([] Stream, |this| "Stream({:#x} on {:?})", this.raw().0, this.device());
