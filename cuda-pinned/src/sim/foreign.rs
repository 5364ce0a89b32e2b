//! What another library in the process would do and see.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::machine::{Locked, Machine};
use crate::error::{CudaError, Error, Result};
use crate::runtime::{RawContext, RawEvent, RawStream, Status};
use crate::trace::impl_debug;

/// Plays another library on a simulated machine, from [`Sim::foreign`](super::Sim::foreign).
///
/// These calls are not counted, are never failed by injection, and leave no last error.
/// Contexts and device addresses are integers; streams are `cudaStream_t` handles.
///
/// ```
/// let sim = cuda_pinned::sim::Sim::builder().devices(2).build();
/// let _buffer = cuda_pinned::alloc::<u8>(&sim.device(1)?, 64)?;
///
/// let other = sim.foreign();
/// assert!(!other.has_context(0));
/// assert_eq!(other.current_context(), None);
/// assert_eq!(other.take_last_error(), None);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Foreign<'a> {
    pub(super) machine: &'a Arc<Machine>,
}

impl Foreign<'_> {
    fn call<T>(self, name: &'static str, body: impl FnOnce(&mut Locked) -> Status<T>) -> Result<T> {
        body(&mut self.machine.lock_or_refuse()?).map_err(|code| Error::from_cuda(name, code))
    }

    /// `cudaGetLastError`: reads and clears this thread's last error.
    pub fn take_last_error(self) -> Option<CudaError> {
        let mut state = self.machine.lock();
        state.with_thread(|thread| thread.last_error.take())
    }

    /// This thread's `cudaStreamCaptureMode`. It starts as 0, the global mode.
    pub fn capture_mode(self) -> u32 {
        let mut state = self.machine.lock();
        state.with_thread(|thread| thread.capture_mode.0)
    }

    /// Whether any context has been made on the device.
    pub fn has_context(self, ordinal: usize) -> bool {
        let state = self.machine.lock();
        state.contexts.values().any(|c| c.ordinal == ordinal)
    }

    /// `cuCtxGetCurrent`.
    pub fn current_context(self) -> Option<usize> {
        self.machine.lock().current_context().map(|c| c.0)
    }

    /// `cuDevicePrimaryCtxRetain`: the context that the library and the runtime use.
    ///
    /// # Errors
    ///
    /// There is no such device.
    pub fn primary_context(self, ordinal: usize) -> Result<usize> {
        self.call("cuDevicePrimaryCtxRetain", |state| {
            Ok(state.primary_context(ordinal)?.0)
        })
    }

    /// `cuCtxCreate`, except that the new context does not become current.
    ///
    /// # Errors
    ///
    /// There is no such device.
    pub fn create_context(self, ordinal: usize) -> Result<usize> {
        self.call("cuCtxCreate", |state| Ok(state.create_context(ordinal)?.0))
    }

    /// `cuCtxPushCurrent`.
    ///
    /// # Errors
    ///
    /// The context is not one of this machine's.
    pub fn push_context(self, context: usize) -> Result<()> {
        self.call("cuCtxPushCurrent", |state| {
            state.push_context(RawContext(context))
        })
    }

    /// `cuCtxPopCurrent`.
    ///
    /// # Errors
    ///
    /// No context is current.
    pub fn pop_context(self) -> Result<()> {
        self.call("cuCtxPopCurrent", |state| state.pop_context())
    }

    /// Creates a non-blocking stream in a context.
    ///
    /// # Errors
    ///
    /// The context is unknown or has faulted.
    pub fn create_stream(self, context: usize) -> Result<*mut c_void> {
        self.call("cudaStreamCreateWithFlags", |state| {
            state.alive(RawContext(context))?;
            let stream = state.create_stream(RawContext(context), true);
            Ok(ptr::without_provenance_mut(stream.0))
        })
    }

    /// `cudaStreamDestroy`. Work that is queued still runs.
    ///
    /// # Errors
    ///
    /// The stream is not live.
    pub fn destroy_stream(self, stream: *mut c_void) -> Result<()> {
        self.call("cudaStreamDestroy", |state| {
            state.close_stream(RawStream(stream.addr()))
        })
    }

    /// Creates an event in a context, and gives its `cudaEvent_t`.
    ///
    /// # Errors
    ///
    /// The context is unknown or has faulted.
    pub fn create_event(self, context: usize) -> Result<*mut c_void> {
        self.call("cudaEventCreateWithFlags", |state| {
            state.alive(RawContext(context))?;
            let event = state.create_event(RawContext(context), true);
            state.foreign_events.insert(event);
            Ok(ptr::without_provenance_mut(event.0))
        })
    }

    /// `cudaEventRecord`, for an event from [`create_event`](Self::create_event).
    ///
    /// # Errors
    ///
    /// A handle is not live or is another event's, or the two are of different contexts.
    pub fn record_event(self, event: *mut c_void, stream: *mut c_void) -> Result<()> {
        let event = RawEvent(event.addr());
        self.call("cudaEventRecord", |state| {
            let context = state.foreign_event(event)?;
            let stream = state.resolve(context, RawStream(stream.addr()))?;
            state.record_event(event, stream)
        })
    }

    /// `cudaEventDestroy`, for an event from [`create_event`](Self::create_event).
    ///
    /// # Errors
    ///
    /// The handle is not live, or is another event's.
    pub fn destroy_event(self, event: *mut c_void) -> Result<()> {
        let event = RawEvent(event.addr());
        self.call("cudaEventDestroy", |state| {
            state.foreign_event(event)?;
            state.events.remove(&event);
            state.foreign_events.remove(&event);
            Ok(())
        })
    }

    /// `cudaStreamSynchronize`, on a stream that was created.
    ///
    /// # Errors
    ///
    /// The stream is not live, or its context has faulted. If it is capturing, that is spoiled.
    pub fn synchronize(self, stream: *mut c_void) -> Result<()> {
        let stream = RawStream(stream.addr());
        self.call("cudaStreamSynchronize", |state| {
            state.open_stream(stream)?;
            state
                .synchronize(stream)
                .inspect_err(|_| state.drain_dead_contexts())
        })
    }

    /// Allocates device memory in a context.
    ///
    /// # Errors
    ///
    /// The context is unknown or has faulted, or the device is full.
    pub fn device_alloc(self, context: usize, bytes: usize) -> Result<usize> {
        self.call("cudaMalloc", |state| {
            state.alive(RawContext(context))?;
            state.device_alloc(RawContext(context), bytes, None)
        })
    }

    /// Frees device memory at once, without waiting for streams.
    ///
    /// # Errors
    ///
    /// No live device allocation starts at `address`.
    ///
    /// # Safety
    ///
    /// The memory must have come from [`device_alloc`](Self::device_alloc), and no closure may
    /// use it later without naming it to [`Sim::launch_over`](super::Sim::launch_over).
    pub unsafe fn device_free(self, address: usize) -> Result<()> {
        self.call("cudaFree", |state| {
            let claim = state.accept_free(address, true)?;
            state.release(claim);
            Ok(())
        })
    }

    /// `cudaStreamBeginCapture`, in global mode. The per-thread stream is that of the current
    /// context, or else of device 0.
    ///
    /// # Errors
    ///
    /// The stream is not live, is the legacy stream, or is capturing already.
    pub fn begin_capture(self, stream: *mut c_void) -> Result<()> {
        self.call("cudaStreamBeginCapture", |state| {
            let stream = state.capturable(stream)?;
            state.begin_capture(stream)
        })
    }

    /// `cudaStreamEndCapture`. The graph is thrown away.
    ///
    /// # Errors
    ///
    /// [`CudaError::StreamCaptureInvalidated`] if a call spoiled the capture. Also if the stream
    /// is not capturing.
    pub fn end_capture(self, stream: *mut c_void) -> Result<()> {
        self.call("cudaStreamEndCapture", |state| {
            let stream = state.capturable(stream)?;
            let capture = state.open_stream(stream)?.capture;
            match capture {
                None => Err(CudaError::IllegalState),
                Some(capture) if capture.origin != stream => Err(CudaError::StreamCaptureUnmatched),
                Some(_) if state.leave_capture(stream) => Err(CudaError::StreamCaptureInvalidated),
                Some(_) => Ok(()),
            }
        })
    }
}

impl Locked<'_> {
    /// The context of an event that `Foreign` made. Safe code may not record one of the library's,
    /// which would release memory in flight.
    fn foreign_event(&mut self, event: RawEvent) -> Status<RawContext> {
        if !self.foreign_events.contains(&event) {
            return Err(CudaError::InvalidResourceHandle);
        }
        Ok(self.event(event)?.context)
    }

    /// The stream that can capture behind a handle, which the legacy stream cannot.
    fn capturable(&mut self, stream: *mut c_void) -> Status<RawStream> {
        match RawStream(stream.addr()) {
            RawStream::PER_THREAD => {
                let context = self.current_context();
                let context = context.map_or_else(|| self.primary_context(0), Ok)?;
                self.resolve(context, RawStream::PER_THREAD)
            }
            RawStream(0) | RawStream::LEGACY => Err(CudaError::StreamCaptureUnsupported),
            created => Ok(created),
        }
    }
}

impl_debug!([] Foreign<'_>, |_| Foreign { .. });
