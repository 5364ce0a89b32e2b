//! Making device buffers, which takes a stream to zero them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::SubmitError;
use super::{Event, Stream, Submission};
use crate::device::{Cuda, Device};
use crate::error::{ErrorKind, Result};
use crate::memory::{Backing, DeviceBuf, padded_for_device};
use crate::runtime::RawStream;

/// From `cudaMallocAsync`.
struct StreamOrdered {
    address: usize,
    stream: Stream,
    /// Behind the allocation and its zeroing.
    ready: Event,
    in_graph: AtomicBool,
}

impl Backing for StreamOrdered {
    fn order_before(&self, cuda: &Cuda<'_>, stream: RawStream) -> Result<()> {
        if stream == self.stream.raw() && self.stream.comes_after(&self.ready) {
            return Ok(());
        }
        // SAFETY: a submission asks, for its own stream, which it has entered.
        unsafe { self.ready.order_before(cuda, stream) }
    }

    fn prepare_for_graph(&self) -> Result<()> {
        // On the CPU, since a capture cannot wait for an event from outside it.
        self.ready.wait()?;
        self.in_graph.store(true, Relaxed);
        Ok(())
    }

    fn release(&mut self, device: &Device) -> Result<()> {
        // A graph lets go at any moment, and the stream may well be capturing its successor.
        if *self.in_graph.get_mut() {
            // SAFETY: `cudaFree` takes stream-ordered memory that no work uses, as none does here.
            return device
                .enter()?
                .call("cudaFree", |rt| unsafe { rt.device_free(self.address) });
        }
        // The thread that allocated may be gone, and this one's stream is none of our business. An
        // allocation that has no event failed, and is freed by the call that made it.
        let private;
        let stream = if self.stream.is_per_thread() && self.ready.device().is_some() {
            private = Stream::new(device)?;
            private.wait_for(&self.ready)?;
            &private
        } else {
            &self.stream
        };
        // SAFETY: `cudaMallocAsync` gave this address, no view or transfer is left, and the stream
        // comes after the zeroing.
        stream.enter()?.call("cudaFreeAsync", |rt| unsafe {
            rt.device_free_async(self.address, stream.raw())
        })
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
    /// If the stream is capturing a graph when the memory is to be freed, it is leaked and counted.
    /// Memory that a graph has used is the exception: it is freed at once, outside any stream.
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
        let backing = StreamOrdered {
            address,
            stream: stream.clone(),
            ready: ready.as_ref().map_or(Event::NONE, Event::clone),
            in_graph: AtomicBool::new(false),
        };
        let buffer = Self::from_backing(device, (address, bytes), len, Some(Box::new(backing)));
        ready.map(|_| buffer).map_err(SubmitError::into_error)
    }
}
