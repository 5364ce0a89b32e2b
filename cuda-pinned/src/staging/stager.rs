use std::ptr;
use std::sync::Arc;

use super::copy::prefetch;
use super::download::{self, Sink};
use super::list::BoundPiece;
use super::pipeline::BoundJob;
use super::resources::Resources;
use super::rows::Rows;
use super::source::Source;
use super::{DownloadJob, StagerBuilder, UploadJob, single, upload};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout_of;
use crate::os::{self, Claim, HUGE_PAGE};
use crate::runtime::Direction;
use crate::trace::impl_debug;
use crate::transfer::sealed::Token;
use crate::transfer::{DeviceDestination, DeviceSource, Stream, Submission, require_equal_lengths};

/// So much of an upload is fetched while the call makes its checks.
const UPLOAD_HEAD: usize = 1 << 10;

/// Moves ordinary memory and files to and from the GPU at the speed of pinned memory.
///
/// Several threads copy the data in chunks through a small pinned buffer, while earlier chunks
/// cross PCIe. Small copies stay on the calling thread, and pinned memory is copied directly.
///
/// Make one and keep it. Clones share its buffer, any number of threads can use it at once, and a
/// job that waits for a busy stream does not hold up the others. It serves streams of every
/// device, and is fastest on those of the NUMA node that it was made for.
///
/// Jobs that wait for busy streams hold at most three quarters of the buffer, and jobs that run
/// your code at most half. Workers follow the caller's NUMA policy. A child that your code forks
/// inside a job gets [`ErrorKind::Forked`] from it, or aborts if a worker thread forked it.
///
/// ```
/// use cuda_pinned::{DeviceBuf, Stager, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
/// let values: Vec<f32> = (0..100_000).map(|i| i as f32).collect();
/// let dev = DeviceBuf::zeroed(&gpu, values.len())?;
/// stager.upload(&stream, &values, &dev)?;
/// assert_eq!(stager.download_vec(&stream, &dev)?, values);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Stager(pub(super) Arc<Resources>);

impl Stager {
    /// A stager with 64 MiB of pinned memory, and threads for the CPUs that are available.
    ///
    /// # Errors
    /// As [`alloc`](crate::alloc).
    pub fn new(device: &Device) -> Result<Self> {
        Self::builder(device).build()
    }

    /// Sets up a stager with other settings.
    pub fn builder(device: &Device) -> StagerBuilder {
        StagerBuilder::new(device)
    }

    /// Copies `source` to the device, in the order of `stream`. When it returns the source is free
    /// again, and the end of the copy may still be in flight.
    ///
    /// It waits for the stream's earlier work if `source` is pinned, is larger than half of the
    /// stager's buffer, or does not fit in what other busy streams have left of that.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`], [`ErrorKind::WrongDevice`] and [`ErrorKind::Capturing`]
    /// enqueue nothing. After a later failure, [`Error::transferred`] says how far it got.
    ///
    /// # Aborts
    /// As [`Stream::scope`], if the source is pinned.
    pub fn upload<T: Copy>(
        &self,
        stream: &Stream,
        source: &[T],
        destination: impl DeviceDestination<T>,
    ) -> Result<()> {
        require_equal_lengths(source.len(), destination.elements(Token(())))?;
        let bytes = size_of_val(source);
        if bytes == 0 {
            return Ok(());
        }
        prefetch(source.as_ptr().addr(), bytes.min(UPLOAD_HEAD));
        let mut submission = self.0.submission(stream)?;
        let device = destination.bind(&mut submission)?;
        let piece = BoundPiece {
            host: source.as_ptr().expose_provenance(),
            device,
            bytes,
        };
        // SAFETY: the device memory is bound, and the source is borrowed for the call.
        unsafe {
            let Some(bound) = single::copy(&self.0, submission, Direction::Up, &piece)? else {
                return Ok(());
            };
            let piece = piece.map(|_| Source::Memory(Rows::of_slice(source)));
            upload::run(self.job(bound), &[piece], &mut [], false)
        }
    }

    /// Copies from the device into `destination`, after the earlier work of `stream`. When it
    /// returns the data is there.
    ///
    /// # Errors
    /// As [`upload`](Self::upload), and [`ErrorKind::ReadOnly`].
    ///
    /// # Aborts
    /// As [`Stream::scope`], if the destination is pinned.
    pub fn download<T: Copy>(
        &self,
        stream: &Stream,
        source: impl DeviceSource<T>,
        destination: &mut [T],
    ) -> Result<()> {
        // SAFETY: the destination is borrowed exclusively for the call.
        unsafe { self.download_into(stream, source, destination, Sink::Memory) }
    }

    /// As [`download`](Self::download), into a new `Vec`. Its pages are huge ones where the system
    /// has them, and are faulted in by several threads at once.
    ///
    /// # Errors
    /// As [`download`](Self::download), and [`ErrorKind::OutOfMemory`].
    pub fn download_vec<T: Copy>(
        &self,
        stream: &Stream,
        source: impl DeviceSource<T>,
    ) -> Result<Vec<T>> {
        self.0.device().refuse_if_forked()?;
        let len = source.elements(Token(()));
        let bytes = layout_of::<T>(len)?.size();
        let claim = (bytes >= 2 * HUGE_PAGE)
            .then(|| Claim::new(bytes))
            .transpose()?;
        let mut values = Vec::<T>::new();
        values.try_reserve_exact(len).map_err(|error| {
            Error::new(
                ErrorKind::OutOfMemory,
                format!("cannot allocate {bytes} bytes: {error}"),
            )
            .with_bytes(bytes)
        })?;
        let mut sink: fn(_) -> _ = Sink::Memory;
        if claim.is_some() {
            let (runtime, address) = (
                self.0.device().runtime(),
                values.as_mut_ptr().expose_provenance(),
            );
            _ = os::advise_huge(runtime, address, bytes);
            sink = Sink::Fresh;
        }
        // SAFETY: the capacity is ours, and a download that succeeds writes all `len` elements.
        unsafe {
            self.download_into(
                stream,
                source,
                ptr::slice_from_raw_parts_mut(values.as_mut_ptr(), len),
                sink,
            )?;
            values.set_len(len);
        }
        Ok(values)
    }

    /// # Safety
    /// `destination` is valid and otherwise unused for this call. It need not be initialised.
    unsafe fn download_into<T: Copy>(
        &self,
        stream: &Stream,
        source: impl DeviceSource<T>,
        destination: *mut [T],
        sink: fn(Rows) -> Sink<'static>,
    ) -> Result<()> {
        require_equal_lengths(destination.len(), source.elements(Token(())))?;
        let (address, bytes) = (
            destination.expose_provenance(),
            destination.len() * size_of::<T>(),
        );
        if bytes == 0 {
            return Ok(());
        }
        let mut submission = self.0.submission(stream)?;
        submission.host(address, Direction::Down)?;
        let device = source.bind(&mut submission)?;
        let piece = BoundPiece {
            host: address,
            device,
            bytes,
        };
        // SAFETY: the device memory is bound and holds valid elements, and the caller vouches for
        // the destination.
        unsafe {
            let Some(bound) = single::copy(&self.0, submission, Direction::Down, &piece)? else {
                return Ok(());
            };
            let piece = piece.map(|_| sink(Rows::of_slice(destination)));
            download::run(self.job(bound), &[piece], &mut [])
        }
    }

    fn job<'a>(&'a self, bound: Submission<'a>) -> BoundJob<'a, 'a> {
        BoundJob {
            stager: &self.0,
            bound,
            watcher: None,
            labels: &[super::list::Label::Number(0)],
        }
    }

    /// Starts a list of pieces to upload in one go, from memory, files and readers.
    pub fn uploads<'a>(&'a self, stream: &'a Stream) -> UploadJob<'a> {
        UploadJob::new(&self.0, stream)
    }

    /// Starts a list of pieces to download in one go, to memory, files and writers.
    pub fn downloads<'a>(&'a self, stream: &'a Stream) -> DownloadJob<'a> {
        DownloadJob::new(&self.0, stream)
    }

    /// The most threads that work on one job, the caller's included.
    pub fn threads(&self) -> usize {
        self.0.threads
    }
}

impl_debug!([] Stager, |this| Stager {
    device: this.0.device(),
    threads: this.threads(),
    pinned_bytes: this.0.blocks.capacity(),
});
