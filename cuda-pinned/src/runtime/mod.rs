//! The calls that the library makes, behind one trait with two implementations: libcudart and
//! the simulator.
//!
//! A method is one C call, with no policy. Addresses and handles cross as integers whose
//! provenance is exposed.

pub(crate) mod cudart;
pub(crate) mod gather;
pub(crate) mod graph;
pub(crate) mod image;
pub(crate) mod kernels;
#[cfg(feature = "packed")]
pub(crate) mod packed;

use std::io;
use std::path::PathBuf;

use crate::error::CudaError;

pub(crate) type Status<T = ()> = Result<T, CudaError>;

/// A `CUcontext`. Zero means that none is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawContext(pub usize);

/// A `cudaStream_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawStream(pub usize);

impl RawStream {
    /// `cudaStreamLegacy`: the default stream of whichever context is current.
    pub const LEGACY: Self = Self(1);
    /// `cudaStreamPerThread`, the highest of the handles that name no stream of their own.
    pub const PER_THREAD: Self = Self(2);
}

/// A `cudaEvent_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawEvent(pub usize);

/// A `cudaStreamCaptureMode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CaptureMode(pub u32);

impl CaptureMode {
    pub const RELAXED: Self = Self(2);
}

/// The way that a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// Host to device.
    Up,
    /// Device to host.
    Down,
}

/// What an event is created with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EventOptions {
    /// Without `cudaEventDisableTiming`.
    pub timed: bool,
    /// With `cudaEventBlockingSync`.
    pub sleeps: bool,
}

/// What does not change about a device. Reading it creates no context.
#[derive(Clone, Debug)]
pub(crate) struct Properties {
    pub name: String,
    /// In the form of sysfs: `0000:3b:00.0`. Empty if the device has none.
    pub pci_address: String,
    pub total_memory: usize,
    pub multiprocessors: u32,
    pub image_limits: image::Limits,
    pub can_register: bool,
    pub can_register_read_only: bool,
    pub has_memory_pools: bool,
}

/// What the driver knows of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Pageable,
    Pinned { device_address: usize },
    Device { ordinal: usize },
    Managed,
}

/// Which libcudart and driver are in use.
#[derive(Clone, Debug)]
pub(crate) struct Versions {
    /// `1000 * major + 10 * minor`.
    pub runtime: u32,
    /// In the same form: the newest CUDA that the driver supports.
    pub driver: u32,
    /// The file that was loaded, if one was.
    pub library: Option<PathBuf>,
}

/// The part of a [`Runtime`] that work on pages and threads needs.
pub(crate) trait OsCalls: Sync {
    /// Asked before each call into the OS (`mmap`, `madvise`, `mbind`, `pthread_create`, `pread`,
    /// `pwrite`), so that the simulator can count it or fail it.
    fn before_os_call(&self, _call: &'static str) -> io::Result<()> {
        Ok(())
    }
}

/// For work that has no device, and so no runtime.
pub(crate) struct NoRuntime;

impl OsCalls for NoRuntime {}

/// The CUDA runtime, and the few driver calls that it has no form of.
///
/// Calls from `host_alloc` on act on the context that is current on the calling thread. An
/// `unsafe` method has the contract of the C call that it names, and its handles must be live.
pub(crate) trait Runtime:
    OsCalls + gather::BatchCalls + kernels::KernelCalls + graph::GraphCalls + Send + Sync + 'static
{
    fn is_simulated(&self) -> bool;
    fn versions(&self) -> Versions;

    /// `cudaGetDeviceCount`.
    fn device_count(&self) -> Status<usize>;
    /// `cudaDeviceGetAttribute` and its like.
    fn properties(&self, ordinal: usize) -> Status<Properties>;
    /// `cuDevicePrimaryCtxRetain`. The context does not become current, and is never released.
    fn retain_primary_context(&self, ordinal: usize) -> Status<RawContext>;

    /// `cuCtxGetCurrent`.
    fn current_context(&self) -> Status<RawContext>;
    /// `cuCtxPushCurrent`.
    unsafe fn push_context(&self, context: RawContext) -> Status;
    /// `cuCtxPopCurrent`.
    fn pop_context(&self) -> Status;
    /// `cudaThreadExchangeStreamCaptureMode`. Returns the mode that the thread had.
    fn exchange_capture_mode(&self, mode: CaptureMode) -> Status<CaptureMode>;
    /// `cudaGetLastError`.
    fn clear_last_error(&self);

    /// `cudaHostAlloc`.
    fn host_alloc(&self, bytes: usize, flags: u32) -> Status<usize>;
    /// `cudaFreeHost`.
    unsafe fn host_free(&self, address: usize) -> Status;
    /// `cudaHostRegister`.
    unsafe fn host_register(&self, address: usize, bytes: usize, flags: u32) -> Status;
    /// `cudaHostUnregister`.
    unsafe fn host_unregister(&self, address: usize) -> Status;
    /// `cudaHostGetFlags`.
    fn host_flags(&self, address: usize) -> Status<u32>;
    /// `cudaPointerGetAttributes`.
    fn locate(&self, address: usize) -> Status<Location>;
    /// `cuPointerGetAttribute`, for the start and size of the allocation or registration that
    /// holds `address`.
    fn extent(&self, address: usize) -> Status<(usize, usize)>;

    /// `cudaMalloc`.
    fn device_alloc(&self, bytes: usize) -> Status<usize>;
    /// `cudaFree`.
    unsafe fn device_free(&self, address: usize) -> Status;
    /// `cudaMallocAsync`.
    unsafe fn device_alloc_async(&self, bytes: usize, stream: RawStream) -> Status<usize>;
    /// `cudaFreeAsync`.
    unsafe fn device_free_async(&self, address: usize, stream: RawStream) -> Status;
    /// `cudaMemsetAsync`, with zero.
    unsafe fn zero_async(&self, address: usize, bytes: usize, stream: RawStream) -> Status;
    /// `cudaMemcpyAsync`.
    unsafe fn copy_async(
        &self,
        direction: Direction,
        host: usize,
        device: usize,
        bytes: usize,
        stream: RawStream,
    ) -> Status;

    /// `cuCtxSynchronize`.
    fn context_synchronize(&self) -> Status;

    /// `cudaStreamCreateWithFlags`, non-blocking.
    fn stream_create(&self) -> Status<RawStream>;
    /// `cudaStreamCreateWithPriority`, of the highest. No user ever has such a stream.
    fn stream_create_urgent(&self) -> Status<RawStream>;
    /// `cudaStreamDestroy`. Work that is queued still runs.
    unsafe fn stream_destroy(&self, stream: RawStream) -> Status;
    /// `cudaStreamSynchronize`.
    unsafe fn stream_synchronize(&self, stream: RawStream) -> Status;
    /// `cudaStreamIsCapturing`. A capture that was invalidated still counts, and so does
    /// `StreamCaptureImplicit` on the legacy stream.
    unsafe fn stream_is_capturing(&self, stream: RawStream) -> Status<bool>;
    /// `cuStreamGetCtx`.
    unsafe fn stream_context(&self, stream: RawStream) -> Status<RawContext>;
    /// `cudaStreamWaitEvent`.
    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Status;
    /// `cuLaunchHostFunc`, of a function that does nothing.
    unsafe fn launch_empty_host_function(&self, stream: RawStream) -> Status;

    /// `cudaMemcpy2DAsync`.
    unsafe fn copy_2d_async(
        &self,
        direction: Direction,
        copy: image::Copy2d,
        stream: RawStream,
    ) -> Status;
    /// `cuTexObjectCreate`.
    unsafe fn texture_create(&self, request: &image::TextureRequest) -> Status<image::RawTexture>;
    /// `cuTexObjectDestroy`.
    unsafe fn texture_destroy(&self, texture: image::RawTexture) -> Status;

    /// `cudaEventCreateWithFlags`.
    fn event_create(&self, options: EventOptions) -> Status<RawEvent>;
    /// `cudaEventDestroy`.
    unsafe fn event_destroy(&self, event: RawEvent) -> Status;
    /// `cudaEventRecord`.
    unsafe fn event_record(&self, event: RawEvent, stream: RawStream) -> Status;
    /// `cudaEventQuery`, with `NotReady` as `false`.
    unsafe fn event_query(&self, event: RawEvent) -> Status<bool>;
    /// `cudaEventSynchronize`.
    unsafe fn event_synchronize(&self, event: RawEvent) -> Status;
    /// `cudaEventElapsedTime`, in milliseconds.
    unsafe fn event_elapsed(&self, start: RawEvent, end: RawEvent) -> Status<f32>;
}
