//! Making device buffers, which takes a stream to zero them.

use std::sync::{Arc, Mutex};

use super::lifecycle::Kept;
use super::{Event, Stream, Submission, SubmitError, per_thread};
use crate::device::{Cuda, Device};
use crate::error::{ErrorKind, Result, with_retries};
use crate::memory::{Backing, DeviceBuf, DeviceMemory, padded_for_device};
use crate::os::background;
use crate::runtime::RawStream;
use crate::sync::unpoisoned;

/// From `cudaMallocAsync`. Its free follows the work that its stream has when the last view goes.
///
/// If that drop is the end of it, the free goes on the stream itself. Otherwise any thread may
/// come to free it, at any time. So the memory is kept past the stream's work, and then freed on
/// a private stream.
struct StreamOrdered {
    address: usize,
    raw: RawStream,
    /// The stream, for as long as the free may go there.
    home: Mutex<Option<Stream>>,
    /// Behind the allocation and its zeroing.
    ready: Event,
}

impl Backing for StreamOrdered {
    fn order_before(&self, cuda: &Cuda<'_>, stream: RawStream) -> Result<()> {
        let is_this_thread_s = || self.ready.place().0 == per_thread::queue_id(cuda.device());
        if stream == self.raw && (stream != RawStream::PER_THREAD || is_this_thread_s()) {
            return Ok(());
        }
        // SAFETY: a submission asks, for its own stream, which it has entered.
        unsafe { self.ready.order_before(cuda, stream) }
    }

    fn prepare_for_graph(&self) -> Result<()> {
        // On the CPU, since a capture cannot wait for an event from outside it.
        self.ready.wait()
    }

    fn counts_views(&self) -> bool {
        true
    }

    fn last_view_gone(&self, memory: &Arc<DeviceMemory>) {
        let Some(home) = unpoisoned(self.home.lock()).take() else {
            return;
        };
        if Arc::strong_count(memory) == 1 && !background::is_on() && home.enter().is_ok() {
            *unpoisoned(self.home.lock()) = Some(home);
        } else {
            let mut kept = Kept::default();
            kept.add(memory.clone());
            _ = home.keep_past_its_work(kept);
        }
    }

    fn release(&mut self, device: &Device) -> Result<()> {
        let home = unpoisoned(self.home.get_mut()).clone();
        let private = || {
            let private = Stream::new(device)?;
            private.wait_for(&self.ready).map(|()| private)
        };
        let stream = home.clone().map_or_else(|| with_retries(private), Ok)?;
        let cuda = with_retries(|| stream.enter())?;
        if !device.properties().has_memory_pools {
            stream.synchronize_in(&cuda)?;
            // SAFETY: there, another library's memory is from `cudaMalloc`, and nothing uses it.
            return cuda.call("cudaFree", |rt| unsafe { rt.device_free(self.address) });
        }
        // SAFETY: the allocation is ours, no view or transfer is left, and the stream comes after
        // `ready`.
        cuda.call("cudaFreeAsync", |rt| unsafe {
            rt.device_free_async(self.address, stream.raw())
        })?;
        if home.is_none() && self.ready.is_done() {
            // An allocation that has reclaimed this tries again at once.
            _ = stream.synchronize_in(&cuda);
        }
        Ok(())
    }
}

/// # Safety
/// The range is device memory that lives until the work has ended.
unsafe fn zero(submission: &mut Submission<'_>, address: usize, bytes: usize) -> Result<()> {
    // SAFETY: the caller vouches for the range, and the submission for the stream.
    submission.enqueue("cudaMemsetAsync", bytes, |rt, stream| unsafe {
        rt.zero_async(address, bytes, stream)
    })
}

impl<T: Copy> DeviceBuf<T> {
    /// Allocates room for `len` elements, and zeroes its bytes before it returns.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] if the size overflows, and [`ErrorKind::OutOfMemory`].
    pub fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let bytes = padded_for_device::<T>(len)?;
        if bytes == 0 {
            return Ok(Self::from_backing(device, (1, 0), len, None));
        }
        let buffer = device.with_reclaiming(|| Self::allocate(device, bytes, len))?;
        // A stream of its own: the default stream would wait for other people's work.
        let stream = Stream::new(device)?;
        let mut submission = Submission::new(&stream);
        let enqueued = submission.view(&buffer).and_then(|address| {
            // SAFETY: the range is the buffer, which the submission keeps.
            unsafe { zero(&mut submission, address, len * size_of::<T>()) }
        });
        submission
            .complete(enqueued)
            .map_err(SubmitError::into_error)?;
        Ok(buffer)
    }

    /// Allocates and zeroes in the order of `stream`, and later frees in that order too, so that
    /// neither makes the CPU wait. This library's calls on other streams wait for the allocation
    /// by themselves.
    ///
    /// Memory of the [per-thread stream](Stream::per_thread) is freed on a private stream, which
    /// follows this library's transfers and loans but no other work: give it to your own kernels
    /// with [`Stream::lend`].
    ///
    /// The free follows whatever is on `stream` when the last view is dropped, and this library's
    /// own uses on any stream or in any graph. If `stream` is capturing at that moment, or the
    /// view is inside an owner that the library drops for you, the memory stays until this
    /// library's next copy, allocation or `synchronize` on that stream.
    /// In a capture, an `enqueue_` call on this memory blocks until the allocation has been made.
    ///
    /// # Errors
    /// As [`zeroed`](Self::zeroed), [`ErrorKind::Capturing`], and [`ErrorKind::Unsupported`] on a
    /// device without memory pools.
    pub fn zeroed_on(stream: &Stream, len: usize) -> Result<Self> {
        let (device, bytes) = (stream.device(), padded_for_device::<T>(len)?);
        if bytes == 0 {
            return Ok(Self::from_backing(device, (1, 0), len, None));
        }
        if !device.properties().has_memory_pools {
            let message = "the device cannot allocate in stream order; use `DeviceBuf::zeroed`";
            return Err(crate::Error::new(ErrorKind::Unsupported, message));
        }
        stream.settle_overdue();
        let address = device.with_reclaiming(|| {
            // SAFETY: `stream` keeps its handle live.
            stream
                .enter()?
                .call_for("cudaMallocAsync", bytes, |rt| unsafe {
                    rt.device_alloc_async(bytes, stream.raw())
                })
        })?;
        let mut submission = Submission::new(stream);
        // SAFETY: the range is the allocation, and is freed on this stream, after the zeroing.
        let enqueued = unsafe { zero(&mut submission, address, bytes) };
        let ready = submission.finish(enqueued).map(|work| work.event);
        let event = ready.as_ref().map_or(Event::NONE, Event::clone);
        // SAFETY: the allocation is new. Without an event it is freed below, on its own stream.
        let buffer = unsafe { Self::in_order_of(stream, (address, bytes), len, event) };
        ready.map(|_| buffer).map_err(SubmitError::into_error)
    }

    /// # Safety
    /// `memory` is an allocation, with room for `len` elements, that nothing else will free. It
    /// exists, and its earlier uses have ended, once `stream` has passed `ready`.
    pub(crate) unsafe fn in_order_of(
        stream: &Stream,
        memory: (usize, usize),
        len: usize,
        ready: Event,
    ) -> Self {
        // The thread of a per-thread stream may be gone by the time of the free.
        let stays_home = !stream.is_per_thread() || ready.device().is_none();
        let backing = StreamOrdered {
            address: memory.0,
            raw: stream.raw(),
            home: Mutex::new(stays_home.then(|| stream.clone())),
            ready,
        };
        Self::from_backing(stream.device(), memory, len, Some(Box::new(backing)))
    }
}
