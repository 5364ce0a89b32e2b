//! The real runtime: libcudart of any version from 12.0, and the driver under it.

mod batch;
mod calls;
mod driver;
mod graph;
mod kernels;
mod texture;

use std::ffi::{c_int, c_void};
use std::ptr::{self, with_exposed_provenance_mut as pointer};

use cuda_pinned_sys::v13::{self as cuda, cudaError, cudaMemcpyKind, cudaMemoryType};

use self::calls::Calls;
use self::driver::Driver;
use super::image::{Copy2d, RawTexture, TextureRequest};
use super::{
    CaptureMode, Direction, EventOptions, Location, Properties, RawContext, RawEvent, RawStream,
    Runtime, Status, Versions,
};
use crate::error::CudaError;

pub(crate) struct Cudart {
    calls: Calls,
    driver: Option<Driver>,
}

impl Cudart {
    /// Uses the linked libcudart, or else the one that `cuda_pinned_sys::Library::load` gives.
    /// A missing driver is not an error until a call needs it.
    pub(crate) fn load() -> Result<Self, String> {
        Ok(Self {
            calls: Calls::find().map_err(|error| error.to_string())?,
            driver: Driver::load(),
        })
    }

    #[inline]
    fn driver(&self) -> Status<&Driver> {
        self.driver.as_ref().ok_or(CudaError::InsufficientDriver)
    }
}

#[inline]
fn check(status: cudaError) -> Status {
    CudaError::from_code(status.0).map_or(Ok(()), Err)
}

/// Makes a call that writes its result through a pointer.
#[inline]
fn output<T: Default>(call: impl FnOnce(*mut T) -> cudaError) -> Status<T> {
    let mut value = T::default();
    check(call(&raw mut value))?;
    Ok(value)
}

/// Makes a call whose result is an address or a handle.
#[inline]
fn output_address<T>(call: impl FnOnce(*mut *mut T) -> cudaError) -> Status<usize> {
    let mut address = ptr::null_mut();
    check(call(&raw mut address))?;
    Ok(address.expose_provenance())
}

impl super::OsCalls for Cudart {}

impl Runtime for Cudart {
    fn is_simulated(&self) -> bool {
        false
    }

    fn versions(&self) -> Versions {
        let ask = |call: unsafe extern "C" fn(*mut c_int) -> cudaError| {
            // SAFETY: `version` is a place for the result.
            output(|version| unsafe { call(version) }).map_or(0, c_int::unsigned_abs)
        };
        Versions {
            runtime: ask(self.calls.cudaRuntimeGetVersion),
            driver: ask(self.calls.cudaDriverGetVersion),
            library: self.calls.library.map(|library| library.path().to_owned()),
        }
    }

    fn device_count(&self) -> Status<usize> {
        // SAFETY: `count` is a place for the result.
        let count = output(|count| unsafe { (self.calls.cudaGetDeviceCount)(count) })?;
        self.driver()?;
        Ok(usize::try_from(count).unwrap_or(0))
    }

    fn properties(&self, ordinal: usize) -> Status<Properties> {
        self.driver()?.properties(ordinal)
    }

    fn retain_primary_context(&self, ordinal: usize) -> Status<RawContext> {
        let driver = self.driver()?;
        let device = driver.device(ordinal)?;
        // SAFETY: `context` is a place for the result.
        output_address(|context| unsafe { (driver.cuDevicePrimaryCtxRetain)(context, device) })
            .map(RawContext)
    }

    fn current_context(&self) -> Status<RawContext> {
        let driver = self.driver()?;
        // SAFETY: `context` is a place for the result.
        output_address(|context| unsafe { (driver.cuCtxGetCurrent)(context) }).map(RawContext)
    }

    unsafe fn push_context(&self, context: RawContext) -> Status {
        // SAFETY: the caller's context is live.
        check(unsafe { (self.driver()?.cuCtxPushCurrent_v2)(pointer(context.0)) })
    }

    fn pop_context(&self) -> Status {
        let driver = self.driver()?;
        // SAFETY: `context` is a place for the result.
        output_address(|context| unsafe { (driver.cuCtxPopCurrent_v2)(context) }).map(drop)
    }

    fn context_synchronize(&self) -> Status {
        // SAFETY: the call has no arguments and no preconditions.
        check(unsafe { (self.driver()?.cuCtxSynchronize)() })
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> Status<CaptureMode> {
        let mut mode = mode.0;
        // SAFETY: `mode` can be read and written.
        check(unsafe { (self.driver()?.cuThreadExchangeStreamCaptureMode)(&raw mut mode) })?;
        Ok(CaptureMode(mode))
    }

    fn clear_last_error(&self) {
        // SAFETY: the call has no arguments and no preconditions.
        let _ = unsafe { (self.calls.cudaGetLastError)() };
    }

    fn host_alloc(&self, bytes: usize, flags: u32) -> Status<usize> {
        // SAFETY: `address` is a place for the result.
        output_address(|address| unsafe { (self.calls.cudaHostAlloc)(address, bytes, flags) })
    }

    unsafe fn host_free(&self, address: usize) -> Status {
        // SAFETY: the caller has finished with the memory.
        check(unsafe { (self.calls.cudaFreeHost)(pointer(address)) })
    }

    unsafe fn host_register(&self, address: usize, bytes: usize, flags: u32) -> Status {
        // SAFETY: the caller keeps the range mapped until it is unregistered.
        check(unsafe { (self.calls.cudaHostRegister)(pointer(address), bytes, flags) })
    }

    unsafe fn host_unregister(&self, address: usize) -> Status {
        // SAFETY: the caller has no copy of the range in flight.
        check(unsafe { (self.calls.cudaHostUnregister)(pointer(address)) })
    }

    fn host_flags(&self, address: usize) -> Status<u32> {
        // SAFETY: `flags` is a place for the result, and the address is only looked up.
        output(|flags| unsafe { (self.calls.cudaHostGetFlags)(flags, pointer(address)) })
    }

    fn locate(&self, address: usize) -> Status<Location> {
        // SAFETY: `found` has room for either version's struct, and the address is only looked up.
        let found = output(|found| unsafe {
            (self.calls.cudaPointerGetAttributes)(found, pointer(address))
        })?;
        Ok(match found.type_ {
            cudaMemoryType::cudaMemoryTypeHost => Location::Pinned {
                device_address: found.devicePointer.expose_provenance(),
            },
            cudaMemoryType::cudaMemoryTypeDevice => Location::Device {
                ordinal: usize::try_from(found.device).map_err(|_| CudaError::InvalidDevice)?,
            },
            cudaMemoryType::cudaMemoryTypeManaged => Location::Managed,
            _ => Location::Pageable,
        })
    }

    fn extent(&self, address: usize) -> Status<(usize, usize)> {
        let driver = self.driver()?;
        let ask = |attribute| {
            // SAFETY: both attributes are 64-bit integers, and the address is only looked up.
            output(|value: *mut u64| unsafe {
                (driver.cuPointerGetAttribute)(value.cast(), attribute, address as u64)
            })
        };
        Ok((
            ask(driver::RANGE_START)? as usize,
            ask(driver::RANGE_SIZE)? as usize,
        ))
    }

    fn device_alloc(&self, bytes: usize) -> Status<usize> {
        // SAFETY: `address` is a place for the result.
        output_address(|address| unsafe { (self.calls.cudaMalloc)(address, bytes) })
    }

    unsafe fn device_free(&self, address: usize) -> Status {
        // SAFETY: the caller has finished with the memory.
        check(unsafe { (self.calls.cudaFree)(pointer(address)) })
    }

    unsafe fn device_alloc_async(&self, bytes: usize, stream: RawStream) -> Status<usize> {
        // SAFETY: `address` is a place for the result, and the caller's stream is live.
        output_address(|address| unsafe {
            (self.calls.cudaMallocAsync)(address, bytes, pointer(stream.0))
        })
    }

    unsafe fn device_free_async(&self, address: usize, stream: RawStream) -> Status {
        // SAFETY: the caller's stream is live, and every use of the memory is ordered before this.
        check(unsafe { (self.calls.cudaFreeAsync)(pointer(address), pointer(stream.0)) })
    }

    unsafe fn zero_async(&self, address: usize, bytes: usize, stream: RawStream) -> Status {
        // SAFETY: the caller keeps the range alive until its live stream has passed this.
        check(unsafe {
            (self.calls.cudaMemsetAsync)(pointer(address), 0, bytes, pointer(stream.0))
        })
    }

    unsafe fn copy_async(
        &self,
        direction: Direction,
        host: usize,
        device: usize,
        bytes: usize,
        stream: RawStream,
    ) -> Status {
        let (driver, stream) = (self.driver()?, pointer(stream.0));
        let (host, device) = (pointer(host), device as u64);
        // SAFETY: the caller keeps both ranges alive until its live stream has passed this.
        check(unsafe {
            match direction {
                Direction::Up => (driver.cuMemcpyHtoDAsync_v2)(device, host, bytes, stream),
                Direction::Down => (driver.cuMemcpyDtoHAsync_v2)(host, device, bytes, stream),
            }
        })
    }

    fn stream_create(&self) -> Status<RawStream> {
        // SAFETY: `stream` is a place for the result.
        output_address(|stream| unsafe {
            (self.calls.cudaStreamCreateWithFlags)(stream, cuda::cudaStreamNonBlocking)
        })
        .map(RawStream)
    }

    fn stream_create_urgent(&self) -> Status<RawStream> {
        // The driver clamps it to the device's highest priority.
        let (flags, priority) = (cuda::cudaStreamNonBlocking, -100);
        // SAFETY: `stream` is a place for the result.
        output_address(|stream| unsafe {
            (self.calls.cudaStreamCreateWithPriority)(stream, flags, priority)
        })
        .map(RawStream)
    }

    unsafe fn stream_destroy(&self, stream: RawStream) -> Status {
        // SAFETY: the caller's stream is live, and is not used again.
        check(unsafe { (self.calls.cudaStreamDestroy)(pointer(stream.0)) })
    }

    unsafe fn stream_synchronize(&self, stream: RawStream) -> Status {
        // SAFETY: the caller's stream is live.
        check(unsafe { (self.driver()?.cuStreamSynchronize)(pointer(stream.0)) })
    }

    unsafe fn stream_is_capturing(&self, stream: RawStream) -> Status<bool> {
        let driver = self.driver()?;
        // SAFETY: `state` is a place for the result, and the caller's stream is live.
        match output(|state| unsafe { (driver.cuStreamIsCapturing)(pointer(stream.0), state) }) {
            Err(CudaError::StreamCaptureImplicit) => Ok(true),
            state => Ok(state? != cuda::cudaStreamCaptureStatus::cudaStreamCaptureStatusNone.0),
        }
    }

    unsafe fn stream_context(&self, stream: RawStream) -> Status<RawContext> {
        let driver = self.driver()?;
        // SAFETY: `context` is a place for the result, and the caller's stream is live.
        output_address(|context| unsafe { (driver.cuStreamGetCtx)(pointer(stream.0), context) })
            .map(RawContext)
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Status {
        // SAFETY: the caller's stream and event are live.
        check(unsafe { (self.calls.cudaStreamWaitEvent)(pointer(stream.0), pointer(event.0), 0) })
    }

    unsafe fn launch_empty_host_function(&self, stream: RawStream) -> Status {
        extern "system" fn nothing(_: *mut c_void) {}
        let launch = self.driver()?.cuLaunchHostFunc;
        // SAFETY: the caller's stream is live, and the function does not look at its argument.
        check(unsafe { launch(pointer(stream.0), nothing, pointer(0)) })
    }

    unsafe fn copy_2d_async(
        &self,
        direction: Direction,
        copy: Copy2d,
        stream: RawStream,
    ) -> Status {
        let (to, from, kind) = match direction {
            Direction::Up => (
                copy.device,
                copy.host,
                cudaMemcpyKind::cudaMemcpyHostToDevice,
            ),
            Direction::Down => (
                copy.host,
                copy.device,
                cudaMemcpyKind::cudaMemcpyDeviceToHost,
            ),
        };
        // SAFETY: the caller keeps the rows of both sides alive until its live stream has passed.
        check(unsafe {
            (self.calls.cudaMemcpy2DAsync)(
                pointer(to.address),
                to.pitch,
                pointer(from.address),
                from.pitch,
                copy.row_bytes,
                copy.height,
                kind,
                pointer(stream.0),
            )
        })
    }

    unsafe fn texture_create(&self, request: &TextureRequest) -> Status<RawTexture> {
        let (driver, (resource, sampler)) = (self.driver()?, texture::describe(request));
        // SAFETY: `handle` is a place for the result, both descriptors are whole, and the view's
        // may be null.
        output(|handle| unsafe {
            (driver.cuTexObjectCreate)(handle, &resource, &sampler, ptr::null())
        })
        .map(RawTexture)
    }

    unsafe fn texture_destroy(&self, texture: RawTexture) -> Status {
        // SAFETY: the caller's object is live, and no work uses it.
        check(unsafe { (self.driver()?.cuTexObjectDestroy)(texture.0) })
    }

    fn event_create(&self, options: EventOptions) -> Status<RawEvent> {
        let mut flags = cuda::cudaEventDefault;
        if !options.timed {
            flags |= cuda::cudaEventDisableTiming;
        }
        if options.sleeps {
            flags |= cuda::cudaEventBlockingSync;
        }
        // SAFETY: `event` is a place for the result.
        output_address(|event| unsafe { (self.calls.cudaEventCreateWithFlags)(event, flags) })
            .map(RawEvent)
    }

    unsafe fn event_destroy(&self, event: RawEvent) -> Status {
        // SAFETY: the caller's event is live, and is not used again.
        check(unsafe { (self.calls.cudaEventDestroy)(pointer(event.0)) })
    }

    unsafe fn event_record(&self, event: RawEvent, stream: RawStream) -> Status {
        // SAFETY: the caller's event and stream are live.
        check(unsafe { (self.calls.cudaEventRecord)(pointer(event.0), pointer(stream.0)) })
    }

    unsafe fn event_query(&self, event: RawEvent) -> Status<bool> {
        // SAFETY: the caller's event is live.
        match check(unsafe { (self.driver()?.cuEventQuery)(pointer(event.0)) }) {
            Err(CudaError::NotReady) => Ok(false),
            status => status.map(|()| true),
        }
    }

    unsafe fn event_synchronize(&self, event: RawEvent) -> Status {
        // SAFETY: the caller's event is live.
        check(unsafe { (self.calls.cudaEventSynchronize)(pointer(event.0)) })
    }

    unsafe fn event_elapsed(&self, start: RawEvent, end: RawEvent) -> Status<f32> {
        // SAFETY: `time` is a place for the result, and the caller's events are live.
        output(|time| unsafe {
            (self.calls.cudaEventElapsedTime)(time, pointer(start.0), pointer(end.0))
        })
    }
}
