//! Our device and stream from cudarc's.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::RawStream;
use crate::transfer::Stream;

impl Device {
    /// The GPU of a cudarc context.
    ///
    /// # Errors
    /// [`ErrorKind::WrongDevice`] unless it is the primary context, which `CudaContext::new` gives.
    /// Otherwise as [`open`](Self::open).
    pub fn from_cudarc(context: &CudaContext) -> Result<Self> {
        let device = Self::open(context.ordinal())?;
        require_context(&device, context)?;
        Ok(device)
    }
}

impl Stream {
    /// A cudarc stream, which this keeps alive. Its default stream gives [`legacy`](Self::legacy),
    /// and its per-thread stream, which candle runs on, gives [`per_thread`](Self::per_thread).
    ///
    /// A call that is given a slice fails with `WrongDevice` if it is of another GPU, and with
    /// `Capturing` if its stream, or one that last used it, is capturing. It also returns an error
    /// that cudarc has stored, as cudarc's next call would. cudarc's copies of our buffers wait
    /// even then, which costs about 200 bytes for each stream until the process ends.
    ///
    /// ```no_run
    /// use cuda_pinned::{Stager, Stream};
    ///
    /// let theirs = cudarc::driver::CudaContext::new(0)?.default_stream();
    /// let mut dev = theirs.alloc_zeros::<f32>(1 << 20)?;
    ///
    /// let stream = Stream::from_cudarc(&theirs)?;
    /// let stager = Stager::new(stream.device())?;
    /// stager.upload(&stream, &vec![1.0; 1 << 20], &mut dev)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// Calls are refused while the stream captures a graph. A capture that another thread begins
    /// in the middle of a call may take in its copy, as it would one of cudarc's own, and such a
    /// graph must not be launched.
    ///
    /// # Errors
    /// [`ErrorKind::Capturing`], and as [`Device::from_cudarc`].
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        wrap(&Device::from_cudarc(stream.context())?, stream)
    }
}

fn require_context(device: &Device, context: &CudaContext) -> Result<()> {
    if !device.runtime().is_simulated() && context.cu_ctx().addr() == device.context().0 {
        return Ok(());
    }
    let message = format!(
        "cudarc's context on GPU {} is not the primary context of {device:?}; \
         use `CudaContext::new({})`",
        context.ordinal(),
        device.ordinal()
    );
    Err(Error::new(ErrorKind::WrongDevice, message))
}

/// The stream that a slice lives on, as one of ours: `ours` itself if they are the same.
pub(super) fn home_beside(ours: &Stream, home: &Arc<CudaStream>) -> Result<Stream> {
    require_context(ours.device(), home.context())?;
    if raw(home) == ours.raw() {
        return Ok(ours.clone());
    }
    wrap(ours.device(), home)
}

pub(super) fn raw(stream: &CudaStream) -> RawStream {
    match stream.cu_stream().addr() {
        0 => RawStream::LEGACY,
        handle => RawStream(handle),
    }
}

fn wrap(device: &Device, stream: &Arc<CudaStream>) -> Result<Stream> {
    match raw(stream) {
        RawStream::LEGACY => return Ok(Stream::legacy(device)),
        RawStream::PER_THREAD => return Ok(Stream::per_thread(device)),
        _ => {}
    }
    let owner = Arc::clone(stream);
    // SAFETY: the handle lives as long as the `Arc`. Every call checks for a capture, and one that
    // races with a call does harm only through cudarc's `CudaGraph::launch`, which replays copies
    // without owning their memory, whoever made them.
    Ok(unsafe { Stream::from_raw(device, stream.cu_stream().cast(), owner) }?)
}
