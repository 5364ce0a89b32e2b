use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::{fmt, ptr};

use super::copy::prefetch;
use super::download::{self, Sink};
use super::pipeline::Piece;
use super::slots::Slots;
use super::tuning::Tuning;
use super::upload::{self, Source};
use super::{DownloadJob, StagerBuilder, UploadJob, small};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout_of;
use crate::os::{self, Claim, HUGE_PAGE};
use crate::runtime::Direction;
use crate::transfer::sealed::Token;
use crate::transfer::{
    Budget, DeviceDestination, DeviceSource, Stream, Submission, require_equal_lengths,
};

/// Moves ordinary memory and files to and from the GPU at the speed of pinned memory.
///
/// Several threads copy through a small ring of pinned memory while the link carries the chunks
/// before. Small copies take a shorter way, and memory that is pinned already is copied directly.
///
/// Make one and keep it. Clones share the ring, any number of threads can use it at once, and a
/// job that waits for a busy stream does not hold up the others. It serves streams of every
/// device, and is fastest on those of the NUMA node that it was made for.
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
pub struct Stager(Arc<Shared>);

struct Shared {
    slots: Arc<Slots>,
    threads: usize,
    tuning: Tuning,
    /// How many jobs are running, each of which gets its share of the slots.
    jobs: AtomicUsize,
    scratch: Budget,
}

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

    pub(super) fn assemble(slots: Arc<Slots>, threads: usize, tuning: Tuning) -> Self {
        Self(Arc::new(Shared {
            slots,
            threads,
            tuning,
            jobs: AtomicUsize::new(0),
            scratch: Budget::default(),
        }))
    }

    /// Copies `source` to the device, in the order of `stream`. When it returns the source is free
    /// again, and the end of the copy may still be in flight.
    ///
    /// It waits for the stream's earlier work if `source` is pinned, or does not fit what busy
    /// streams have left of half the ring. The driver may also wait for one of up to 256 KiB.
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
        prefetch(source.as_ptr().addr(), bytes.min(self.tuning().upload_head));
        let mut submission = self.submission(stream)?;
        let device = destination.bind(&mut submission)?;
        let piece = Piece {
            host: source.as_ptr().expose_provenance(),
            device,
            bytes,
        };
        let left = match small::Upload::choose(self, &mut submission, &piece)? {
            // SAFETY: the device memory is bound, and the source is borrowed for the call.
            Some(way) => unsafe { way.run(self, submission, &piece) }?,
            None => Some(submission),
        };
        let Some(submission) = left else {
            return Ok(());
        };
        // SAFETY: as above.
        unsafe {
            upload::run(
                self,
                submission,
                stream,
                &mut [piece.map(Source::Memory)],
                None,
            )
        }
    }

    /// Copies from the device into `destination`, after the earlier work of `stream`. When it
    /// returns the data is there.
    ///
    /// # Errors
    /// As [`upload`](Self::upload), and [`ErrorKind::ReadOnly`].
    ///
    /// # Aborts
    /// As [`Stream::scope`], if the destination is pinned or between 64 and 256 KiB.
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
        self.device().refuse_if_forked()?;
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
                self.device().runtime(),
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
        sink: fn(usize) -> Sink<'static>,
    ) -> Result<()> {
        require_equal_lengths(destination.len(), source.elements(Token(())))?;
        let (address, bytes) = (
            destination.expose_provenance(),
            destination.len() * size_of::<T>(),
        );
        if bytes == 0 {
            return Ok(());
        }
        let mut submission = self.submission(stream)?;
        submission.host(address, Direction::Down)?;
        let device = source.bind(&mut submission)?;
        let piece = Piece {
            host: address,
            device,
            bytes,
        };
        // SAFETY: the device memory is bound and holds valid elements, and the caller vouches for
        // the destination.
        unsafe {
            match small::Download::choose(self, &mut submission, &piece)? {
                Some(way) => way.run(submission, piece),
                None => download::run(self, submission, stream, &mut [piece.map(sink)], None),
            }
        }
    }

    /// Starts a list of pieces to upload in one go, from memory, files and readers.
    pub fn uploads<'a>(&'a self, stream: &'a Stream) -> UploadJob<'a> {
        UploadJob::new(self, stream)
    }

    /// Starts a list of pieces to download in one go, to memory, files and writers.
    pub fn downloads<'a>(&'a self, stream: &'a Stream) -> DownloadJob<'a> {
        DownloadJob::new(self, stream)
    }

    /// The most threads that work on one job, the caller's included.
    pub fn threads(&self) -> usize {
        self.0.threads
    }

    pub(super) fn submission<'a>(&self, stream: &'a Stream) -> Result<Submission<'a>> {
        // The ring is portable, but a simulator's is not pinned for another or for a real GPU.
        if !Arc::ptr_eq(self.device().driver(), stream.device().driver()) {
            self.device().require_own("the stream", stream.device())?;
        }
        Ok(Submission::new(stream))
    }

    pub(super) fn device(&self) -> &Device {
        self.0.slots.device()
    }

    pub(super) fn slots(&self) -> &Arc<Slots> {
        &self.0.slots
    }

    pub(super) fn tuning(&self) -> &Tuning {
        &self.0.tuning
    }

    pub(super) fn scratch(&self) -> &Budget {
        &self.0.scratch
    }

    pub(super) fn jobs(&self) -> &AtomicUsize {
        &self.0.jobs
    }
}

impl fmt::Debug for Stager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stager")
            .field("device", self.device())
            .field("threads", &self.threads())
            .field(
                "pinned_bytes",
                &(self.slots().count() * self.slots().slot_bytes()),
            )
            .finish()
    }
}
