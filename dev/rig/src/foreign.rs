//! What another library in the process would do, on either backend.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use cuda_pinned::{CudaError, Stream};

use crate::driver::{self, Handle, output, within};
use crate::{Backend, Result, Rig};

const NON_BLOCKING: u32 = 1;
const GLOBAL_MODE: i32 = 0;

impl Rig {
    /// Reads and clears this thread's last error, in the libcudart that the library uses.
    ///
    /// # Errors
    ///
    /// libcudart was linked statically.
    pub fn take_last_error(&self) -> Result<Option<CudaError>> {
        match &self.backend {
            Backend::Gpu(_) => driver::take_last_error(),
            Backend::Sim(sim) => Ok(sim.foreign().take_last_error()),
        }
    }

    /// This thread's current context.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn current_context(&self) -> Result<Option<usize>> {
        match &self.backend {
            Backend::Gpu(_) => {
                // SAFETY: the call writes only its output.
                let context = output(|out| unsafe { driver::context_current(out) })?;
                Ok((context != 0).then_some(context))
            }
            Backend::Sim(sim) => Ok(sim.foreign().current_context()),
        }
    }

    /// Makes a second context on the device, current on this thread until it is dropped.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn foreign_context(&self) -> Result<ForeignContext> {
        let handle = match &self.backend {
            Backend::Gpu(gpu) => {
                // SAFETY: the call writes only its output, and pushes the new context.
                output(|out| unsafe { driver::context_create(out, 0, gpu.device) })?
            }
            Backend::Sim(sim) => {
                let context = sim.foreign().create_context(0)?;
                sim.foreign().push_context(context)?;
                context
            }
        };
        Ok(ForeignContext {
            backend: self.backend.clone(),
            handle,
            _this_thread: PhantomData,
        })
    }

    /// Creates a non-blocking stream in the primary context, without the library.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn foreign_stream(&self) -> Result<ForeignStream> {
        ForeignStream::new(&self.backend, self.primary_context()?)
    }

    /// Allocates device memory in the primary context, without the library.
    ///
    /// # Errors
    ///
    /// The device is full.
    pub fn foreign_memory(&self, bytes: usize) -> Result<ForeignMemory> {
        let context = self.primary_context()?;
        let address = match &self.backend {
            Backend::Gpu(_) => {
                within(context, || {
                    // SAFETY: the call writes only its output.
                    output(|out| unsafe { driver::device_alloc(out, bytes) })
                })?
            }
            Backend::Sim(sim) => sim.foreign().device_alloc(context, bytes)? as u64,
        };
        let backend = self.backend.clone();
        Ok(ForeignMemory { backend, address })
    }

    /// Starts to capture a graph on one of the library's streams, in global mode.
    ///
    /// # Errors
    ///
    /// The stream cannot capture, or is doing so.
    pub fn begin_capture<'a>(&'a self, stream: &'a Stream) -> Result<Capture<'a>> {
        Capture::begin(&self.backend, self.primary_context()?, stream.as_raw())
    }

    /// The device's primary context, as [`current_context`](Self::current_context) gives it.
    ///
    /// # Errors
    ///
    /// The simulator has no device.
    pub fn primary_context(&self) -> Result<usize> {
        match &self.backend {
            Backend::Gpu(gpu) => Ok(gpu.context),
            Backend::Sim(sim) => Ok(sim.foreign().primary_context(0)?),
        }
    }
}

/// A context that is not the primary one.
#[derive(Debug)]
pub struct ForeignContext {
    backend: Backend,
    handle: Handle,
    _this_thread: PhantomData<*const ()>,
}

impl ForeignContext {
    /// The `CUcontext`, as [`Rig::current_context`] gives it.
    pub fn handle(&self) -> usize {
        self.handle
    }

    /// Runs `action` with a stream of this context.
    ///
    /// # Errors
    ///
    /// The driver refuses to create one.
    pub fn with_stream<T>(&self, action: impl FnOnce(&ForeignStream) -> T) -> Result<T> {
        Ok(action(&ForeignStream::new(&self.backend, self.handle)?))
    }
}

impl Drop for ForeignContext {
    fn drop(&mut self) {
        match &self.backend {
            // SAFETY: the context is live and its streams are gone. Destroying it also pops it.
            Backend::Gpu(_) => drop(unsafe { driver::context_destroy(self.handle) }),
            Backend::Sim(sim) => drop(sim.foreign().pop_context()),
        }
    }
}

/// Another library's stream, destroyed when dropped.
#[derive(Debug)]
pub struct ForeignStream {
    backend: Backend,
    context: Handle,
    handle: Handle,
}

impl ForeignStream {
    fn new(backend: &Backend, context: Handle) -> Result<Self> {
        let handle = match backend {
            Backend::Gpu(_) => {
                within(context, || {
                    // SAFETY: the call writes only its output.
                    output(|out| unsafe { driver::stream_create(out, NON_BLOCKING) })
                })?
            }
            Backend::Sim(sim) => sim.foreign().create_stream(context)?.addr(),
        };
        let backend = backend.clone();
        Ok(Self {
            backend,
            context,
            handle,
        })
    }

    /// The `cudaStream_t`.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Starts to capture a graph, in global mode.
    ///
    /// # Errors
    ///
    /// The stream is capturing already.
    pub fn begin_capture(&self) -> Result<Capture<'_>> {
        Capture::begin(&self.backend, self.context, self.as_raw())
    }
}

impl Drop for ForeignStream {
    fn drop(&mut self) {
        match &self.backend {
            Backend::Gpu(_) => {
                // SAFETY: the stream is live, and this is its one owner.
                drop(within(self.context, || unsafe {
                    driver::stream_destroy(self.handle)
                }));
            }
            Backend::Sim(sim) => drop(sim.foreign().destroy_stream(self.as_raw())),
        }
    }
}

/// Another library's device memory, freed when dropped.
#[derive(Debug)]
pub struct ForeignMemory {
    backend: Backend,
    address: u64,
}

impl ForeignMemory {
    /// The device address.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for ForeignMemory {
    fn drop(&mut self) {
        match &self.backend {
            Backend::Gpu(gpu) => {
                // SAFETY: the memory is live, and this is its one owner.
                drop(within(gpu.context, || unsafe {
                    driver::device_free(self.address)
                }));
            }
            // SAFETY: it came from `device_alloc`, and using the address takes `unsafe`.
            Backend::Sim(sim) => drop(unsafe { sim.foreign().device_free(self.address as usize) }),
        }
    }
}

/// A graph capture in progress. Dropping it ends it.
#[derive(Debug)]
#[must_use = "dropping a capture ends it"]
pub struct Capture<'a> {
    backend: &'a Backend,
    context: Handle,
    /// A pointer also keeps the capture on its thread, where CUDA wants it ended.
    stream: *mut c_void,
}

impl<'a> Capture<'a> {
    fn begin(backend: &'a Backend, context: Handle, stream: *mut c_void) -> Result<Self> {
        match backend {
            // SAFETY: callers borrow the stream for `'a`.
            Backend::Gpu(_) => within(context, || unsafe {
                driver::capture_begin(stream.expose_provenance(), GLOBAL_MODE)
            })?,
            Backend::Sim(sim) => sim.foreign().begin_capture(stream)?,
        }
        Ok(Self {
            backend,
            context,
            stream,
        })
    }

    /// Ends the capture and throws the graph away.
    ///
    /// # Errors
    ///
    /// [`CudaError::StreamCaptureInvalidated`] if some call spoiled it.
    pub fn end(self) -> Result {
        std::mem::ManuallyDrop::new(self).finish()
    }

    fn finish(&self) -> Result {
        match self.backend {
            // SAFETY: the stream is borrowed, and a capture that ends well gives a graph.
            Backend::Gpu(_) => within(self.context, || unsafe {
                let stream = self.stream.expose_provenance();
                driver::graph_destroy(output(|out| driver::capture_end(stream, out))?)
            }),
            Backend::Sim(sim) => Ok(sim.foreign().end_capture(self.stream)?),
        }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        drop(self.finish());
    }
}
