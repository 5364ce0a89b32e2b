//! The runtime's calls, each under its C name.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{io, mem, ptr};

use super::machine::Class::{Enqueues, Plain, SpoilsCapture};
use super::machine::{Locked, Machine};
use super::memory::Kind;
use super::queue::{Marker, Work};
use crate::error::CudaError;
use crate::runtime::image::{Copy2d, RawTexture, TextureRequest};
use crate::runtime::{
    CaptureMode, Direction, EventOptions, Location, Properties, RawContext, RawEvent, RawStream,
    Runtime, Status, Versions,
};

/// Up to this size the driver copies a pageable source aside and returns without waiting.
const STAGED_BYTES: usize = 64 << 10;
const CUDA_VERSION: u32 = 13_000;

/// The library's hold on a machine. The streams' threads have their own, and end when this goes.
pub(super) struct Simulator(pub Arc<Machine>);

impl Drop for Simulator {
    fn drop(&mut self) {
        if self.0.is_forked() {
            return;
        }
        let mut state = self.0.lock();
        let open = state.streams.iter().filter(|(_, queue)| !queue.closed);
        for stream in Vec::from_iter(open.map(|(&stream, _)| stream)) {
            let _ = state.close_stream(stream);
        }
    }
}

/// # Safety
///
/// `from` must be readable and `to` writable for `bytes`.
pub(super) unsafe fn move_bytes(from: usize, to: usize, bytes: usize) {
    // SAFETY: the caller's promise. The copy is untyped, so padding may pass through it.
    unsafe { crate::os::racy::copy(from, to, bytes) };
    // Sanitizers do not see into assembly, so show them a write at each end.
    for offset in [0, bytes.wrapping_sub(1)].into_iter().filter(|_| bytes > 0) {
        // SAFETY: the byte was just written, and whatever may race with that may with this.
        unsafe { AtomicU8::from_ptr(ptr::with_exposed_provenance_mut(to + offset)) }
            .fetch_or(0, Ordering::Relaxed);
    }
}

/// # Safety
///
/// The host range must be valid until the copy has run or its registration is released.
pub(super) unsafe fn copy(
    state: &mut Locked<'_>,
    stream: RawStream,
    direction: Direction,
    host: usize,
    device: usize,
    bytes: usize,
) -> Status {
    let (mut claims, waits) =
        state.claim_copy(stream, direction, (host, bytes), (device, bytes))?;
    if host == 0 {
        return Err(CudaError::InvalidValue);
    }
    let waits = waits && state.capture_origin(stream)?.is_none();
    if direction == Direction::Up && waits && bytes <= STAGED_BYTES {
        // The source has been read by the time that the work runs.
        claims.truncate(1);
        let mut staged = Box::<[u8]>::new_uninit_slice(bytes);
        // SAFETY: the caller lends the source, and `staged` has room for it.
        unsafe { move_bytes(host, staged.as_mut_ptr().expose_provenance(), bytes) };
        // SAFETY: the closure owns the source, and runs only while its claim on the target holds.
        let body =
            move || unsafe { move_bytes(staged.as_ptr().expose_provenance(), device, bytes) };
        let work = Work::Touch(claims, Box::new(body));
        return state.enqueue(stream, work).map(drop);
    }
    let (from, to) = match direction {
        Direction::Up => (host, device),
        Direction::Down => (device, host),
    };
    // SAFETY: the closure runs only while its claims hold, and the caller vouches for the host.
    let body = move || unsafe { move_bytes(from, to, bytes) };
    if state.enqueue_or_record(stream, Work::Touch(claims, Box::new(body)), body)? && waits {
        state.synchronize(stream)?;
    }
    Ok(())
}

impl crate::runtime::OsCalls for Simulator {
    fn before_os_call(&self, call: &'static str) -> io::Result<()> {
        if self.0.is_forked() {
            return Ok(());
        }
        let failure = self.0.lock().script.step(call);
        failure.map_or(Ok(()), |failure| Err(failure.to_io()))
    }
}

impl Runtime for Simulator {
    fn is_simulated(&self) -> bool {
        true
    }

    fn versions(&self) -> Versions {
        Versions {
            runtime: CUDA_VERSION,
            driver: CUDA_VERSION,
            library: None,
        }
    }

    fn device_count(&self) -> Status<usize> {
        self.free_call("cudaGetDeviceCount", |state| {
            state.check_ordinal(0).map(|()| state.options.devices)
        })
    }

    fn properties(&self, ordinal: usize) -> Status<Properties> {
        self.free_call("cudaDeviceGetAttribute", |state| {
            state.check_ordinal(ordinal)?;
            let options = &state.options;
            Ok(Properties {
                name: "Simulated GPU".into(),
                pci_address: String::new(),
                total_memory: options.device_memory,
                image_limits: super::image::LIMITS,
                can_register: options.host_register,
                can_register_read_only: options.host_register && options.read_only_register,
                has_memory_pools: true,
                multiprocessors: 4,
            })
        })
    }

    fn retain_primary_context(&self, ordinal: usize) -> Status<RawContext> {
        self.free_call("cuDevicePrimaryCtxRetain", |state| {
            state.primary_context(ordinal)
        })
    }

    fn current_context(&self) -> Status<RawContext> {
        self.free_call("cuCtxGetCurrent", |state| {
            Ok(state.current_context().unwrap_or(RawContext(0)))
        })
    }

    unsafe fn push_context(&self, context: RawContext) -> Status {
        self.free_call("cuCtxPushCurrent", |state| state.push_context(context))
    }

    fn pop_context(&self) -> Status {
        self.restoring_call("cuCtxPopCurrent", |state| state.pop_context())
    }

    fn exchange_capture_mode(&self, mode: CaptureMode) -> Status<CaptureMode> {
        const NAME: &str = "cudaThreadExchangeStreamCaptureMode";
        let exchange = |state: &mut super::machine::State| {
            Ok(state.with_thread(|thread| mem::replace(&mut thread.capture_mode, mode)))
        };
        let relaxes = mode == CaptureMode::RELAXED
            && !self.0.is_forked()
            && self.0.lock().with_thread(|thread| thread.capture_mode) != mode;
        if relaxes {
            self.free_call(NAME, exchange)
        } else {
            self.restoring_call(NAME, exchange)
        }
    }

    fn clear_last_error(&self) {
        let _ = self.restoring_call("cudaGetLastError", |state| {
            state.with_thread(|thread| thread.last_error = None);
            Ok(())
        });
    }

    fn host_alloc(&self, bytes: usize, flags: u32) -> Status<usize> {
        self.call("cudaHostAlloc", SpoilsCapture, |state, context| {
            state.host_alloc(context, bytes, flags)
        })
    }

    unsafe fn host_free(&self, address: usize) -> Status {
        self.call("cudaFreeHost", SpoilsCapture, |state, context| {
            state.free_now(context, address, false)
        })
    }

    unsafe fn host_register(&self, address: usize, bytes: usize, flags: u32) -> Status {
        self.call("cudaHostRegister", SpoilsCapture, |state, context| {
            state.host_register(context, address, bytes, flags)
        })
    }

    unsafe fn host_unregister(&self, address: usize) -> Status {
        self.call("cudaHostUnregister", SpoilsCapture, |state, context| {
            let claim = state.accept_unregister(context, address)?;
            state.release_now(context, claim)
        })
    }

    fn host_flags(&self, address: usize) -> Status<u32> {
        self.call("cudaHostGetFlags", Plain, |state, context| {
            let found = state.memory.find(context, address);
            let region = found.filter(|r| !r.is_device());
            Ok(region.ok_or(CudaError::InvalidValue)?.host_flags())
        })
    }

    fn locate(&self, address: usize) -> Status<Location> {
        self.call("cudaPointerGetAttributes", Plain, |state, context| {
            let Some(region) = state.memory.find(context, address) else {
                return Ok(Location::Pageable);
            };
            Ok(match region.kind {
                Kind::Device { ordinal } => Location::Device { ordinal },
                _ => Location::Pinned {
                    device_address: state.on_device(region, address),
                },
            })
        })
    }

    fn extent(&self, address: usize) -> Status<(usize, usize)> {
        self.call("cuPointerGetAttribute", Plain, |state, context| {
            let region = state.memory.find(context, address);
            region
                .map(|r| (state.on_device(r, r.start), r.bytes))
                .ok_or(CudaError::InvalidValue)
        })
    }

    fn device_alloc(&self, bytes: usize) -> Status<usize> {
        self.call("cudaMalloc", SpoilsCapture, |state, context| {
            state.device_alloc(context, bytes, None)
        })
    }

    unsafe fn device_free(&self, address: usize) -> Status {
        self.call("cudaFree", SpoilsCapture, |state, context| {
            state.free_now(context, address, true)
        })
    }

    unsafe fn device_alloc_async(&self, bytes: usize, stream: RawStream) -> Status<usize> {
        self.call("cudaMallocAsync", SpoilsCapture, |state, context| {
            let stream = state.resolve(context, stream)?;
            let born = Arc::new(Marker::default());
            state.enqueue(stream, Work::Mark(born.clone()))?;
            let context = state.streams[&stream].context;
            state.device_alloc(context, bytes, Some(born))
        })
    }

    unsafe fn device_free_async(&self, address: usize, stream: RawStream) -> Status {
        self.call("cudaFreeAsync", Enqueues, |state, context| {
            state.spoil_captures()?;
            let stream = state.resolve(context, stream)?;
            if crate::os::background::is_on() && !state.streams[&stream].private {
                state.violate(super::ViolationKind::FreedInBackground, stream.0);
            }
            if address != 0 && state.admit(stream)? {
                let claim = state.accept_free(address, true)?;
                state.push(stream, Work::Free(claim));
            }
            Ok(())
        })
    }

    unsafe fn zero_async(&self, address: usize, bytes: usize, stream: RawStream) -> Status {
        self.call("cudaMemsetAsync", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            if bytes == 0 {
                return Ok(());
            }
            let claims = vec![state.memory.claim_device(context, address, bytes)?];
            let body = move || {
                // SAFETY: the closure runs only while its claim on these bytes holds.
                unsafe { ptr::with_exposed_provenance_mut::<u8>(address).write_bytes(0, bytes) }
            };
            let work = Work::Touch(claims, Box::new(body));
            state.enqueue(stream, work).map(drop)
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
        self.call("cudaMemcpyAsync", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            if bytes == 0 {
                return Ok(());
            }
            // SAFETY: `cudaMemcpyAsync` asks the same of its caller.
            unsafe { copy(state, stream, direction, host, device, bytes) }
        })
    }

    fn stream_create(&self) -> Status<RawStream> {
        self.call("cudaStreamCreateWithFlags", Plain, |state, context| {
            Ok(state.create_stream(context, true))
        })
    }

    fn stream_create_urgent(&self) -> Status<RawStream> {
        self.call("cudaStreamCreateWithPriority", Plain, |state, context| {
            // Which marks it as private.
            Ok(crate::os::background::run(|| {
                state.create_stream(context, true)
            }))
        })
    }

    unsafe fn stream_destroy(&self, stream: RawStream) -> Status {
        self.call("cudaStreamDestroy", Plain, |state, _| {
            state.close_stream(stream)
        })
    }

    unsafe fn stream_synchronize(&self, stream: RawStream) -> Status {
        self.call("cudaStreamSynchronize", SpoilsCapture, |state, context| {
            let stream = state.resolve(context, stream)?;
            state.synchronize(stream)
        })
    }

    fn context_synchronize(&self) -> Status {
        self.call("cuCtxSynchronize", Plain, |state, context| {
            state.synchronize_context(context)
        })
    }

    unsafe fn stream_is_capturing(&self, stream: RawStream) -> Status<bool> {
        self.call("cudaStreamIsCapturing", Plain, |state, context| {
            let stream = state.resolve(context, stream)?;
            Ok(state.capturing.contains(&stream))
        })
    }

    unsafe fn stream_context(&self, stream: RawStream) -> Status<RawContext> {
        self.free_call("cuStreamGetCtx", |state| {
            if stream.0 <= RawStream::PER_THREAD.0 {
                return state
                    .current_context()
                    .ok_or(CudaError::DeviceUninitialized);
            }
            Ok(state.open_stream(stream)?.context)
        })
    }

    unsafe fn stream_wait_event(&self, stream: RawStream, event: RawEvent) -> Status {
        self.call("cudaStreamWaitEvent", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            if !state.join_capture(stream, event)?
                && let Some(marker) = state.marker(event)?
            {
                state.enqueue(stream, Work::Wait(marker))?;
            }
            Ok(())
        })
    }

    unsafe fn launch_empty_host_function(&self, stream: RawStream) -> Status {
        self.call("cuLaunchHostFunc", Enqueues, |state, context| {
            state.resolve(context, stream).map(drop)
        })
    }

    unsafe fn copy_2d_async(
        &self,
        direction: Direction,
        copy: Copy2d,
        stream: RawStream,
    ) -> Status {
        self.call("cudaMemcpy2DAsync", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            // SAFETY: `cudaMemcpy2DAsync` asks the same of its caller.
            unsafe { super::image::copy_2d(state, stream, direction, copy) }
        })
    }

    unsafe fn texture_create(&self, request: &TextureRequest) -> Status<RawTexture> {
        self.call("cuTexObjectCreate", Plain, |state, context| {
            state.create_texture(context, request)
        })
    }

    unsafe fn texture_destroy(&self, texture: RawTexture) -> Status {
        self.call("cuTexObjectDestroy", Plain, |state, _| {
            state.destroy_texture(texture)
        })
    }

    fn event_create(&self, options: EventOptions) -> Status<RawEvent> {
        self.call("cudaEventCreateWithFlags", Plain, |state, context| {
            Ok(state.create_event(context, options.timed))
        })
    }

    unsafe fn event_destroy(&self, event: RawEvent) -> Status {
        self.call("cudaEventDestroy", Plain, |state, _| {
            state.event(event)?;
            state.events.remove(&event);
            Ok(())
        })
    }

    unsafe fn event_record(&self, event: RawEvent, stream: RawStream) -> Status {
        self.call("cudaEventRecord", Enqueues, |state, context| {
            let stream = state.resolve(context, stream)?;
            state.record_event(event, stream)
        })
    }

    unsafe fn event_query(&self, event: RawEvent) -> Status<bool> {
        self.call("cudaEventQuery", SpoilsCapture, |state, _| {
            let marker = state.marker(event)?;
            Ok(marker.is_none_or(|marker| marker.has_passed()))
        })
    }

    unsafe fn event_synchronize(&self, event: RawEvent) -> Status {
        self.call("cudaEventSynchronize", SpoilsCapture, |state, _| {
            let context = state.event(event)?.context;
            if let Some(marker) = state.marker(event)? {
                state.wait_until(|_| marker.has_passed());
            }
            state.alive(context)
        })
    }

    unsafe fn event_elapsed(&self, start: RawEvent, end: RawEvent) -> Status<f32> {
        self.call("cudaEventElapsedTime", Plain, |state, _| {
            let mut time = |event| {
                let timed = state.event(event)?.timed;
                let marker = state.marker(event)?.filter(|_| timed);
                let marker = marker.ok_or(CudaError::InvalidResourceHandle)?;
                marker.passed_at().ok_or(CudaError::NotReady)
            };
            let (start, end) = (time(start)?, time(end)?);
            // One of the two saturates to zero.
            Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
        })
    }
}
