//! Many pieces in one call.

use std::fs::File;
use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::ops::ControlFlow;
use std::{mem, ptr, slice};

use bytemuck::Pod;

#[cfg(doc)]
use super::Stager;
use super::download::{self, Sink};
use super::file::appends;
use super::list::List;
use super::resources::Resources;
use super::rows::Rows;
use super::source::Source;
use super::upload;
use crate::error::{Error, ErrorKind, Result};
use crate::image::Layout;
use crate::os::{self, HUGE_PAGE, SMALL_PAGE};
use crate::progress::Progress;
use crate::trace::impl_debug;
use crate::transfer::sealed::Token;
use crate::transfer::{DeviceDestination, DeviceSource, Stream, require_equal_lengths};

fn require_in_a_file(offset: u64, bytes: usize) -> Result<()> {
    if offset
        .checked_add(bytes as u64)
        .is_some_and(|end| end <= i64::MAX as u64)
    {
        return Ok(());
    }
    let message = format!("no file has {bytes} bytes at offset {offset}");
    Err(Error::new(ErrorKind::OutOfBounds, message))
}

/// Refuses a layout that does not lie within `host`, or has other than `len` elements.
fn require_fit<H, T: Pod>(layout: Layout<T>, host: &[H], len: usize) -> Result<()> {
    require_equal_lengths(layout.width() * layout.height(), len)?;
    layout.require_within("slice", size_of_val(host))
}

/// Pieces to upload in one pipelined call, from [`Stager::uploads`].
///
/// ```
/// use cuda_pinned::{DeviceBuf, Stager, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let mut file = tempfile::tempfile()?;
/// std::io::Write::write_all(&mut file, &[1; 5000])?;
/// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
/// let (weights, bias) = (DeviceBuf::<f32>::zeroed(&gpu, 1000)?, DeviceBuf::zeroed(&gpu, 2)?);
/// stager.uploads(&stream).file(&file, 17, &weights).slice(&[0.5f32, 1.5], &bias).run()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is uploaded until `run`"]
pub struct UploadJob<'a> {
    list: List<'a, Source<'a>>,
    readers: Vec<Box<dyn Read + 'a>>,
    direct_io: bool,
}

impl<'a> UploadJob<'a> {
    pub(super) fn new(stager: &'a Resources, stream: &'a Stream) -> Self {
        Self {
            list: List::new(stager, stream),
            readers: Vec::new(),
            direct_io: false,
        }
    }

    /// Adds a slice, of the same length as `destination`.
    pub fn slice<T: Copy>(
        &mut self,
        source: &'a [T],
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let host = Source::Memory(Rows::of_slice(source));
        self.list.add(host, destination, |len| {
            require_equal_lengths(source.len(), len)
        });
        self
    }

    /// Adds the rows that `layout` picks out of `source`, such as some columns of a matrix. They
    /// are packed in `destination`, which has `width * height` elements.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, Stager, Stream, image::Layout};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
    /// let matrix = [1, 2, 3, 4, 5, 6, 7, 8u32]; // two rows of four
    /// let right_half = Layout::<u32>::packed(4, 2)?.crop(2.., ..)?;
    /// let dev = DeviceBuf::<u32>::zeroed(&gpu, 4)?;
    /// stager.uploads(&stream).slice_2d(&matrix, right_half, &dev).run()?;
    /// assert_eq!(stager.download_vec(&stream, &dev)?, [3, 4, 7, 8]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    pub fn slice_2d<H: Pod, T: Pod>(
        &mut self,
        source: &'a [H],
        layout: Layout<T>,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let host = Source::Memory(Rows::of(Rows::of_slice(source).start, layout));
        (self.list).add(host, destination, |len| require_fit(layout, source, len));
        self
    }

    /// Adds the bytes of `file` from `offset` on, as many as fill `destination`. Several threads
    /// read them straight into pinned memory. On Unix the file's cursor stays where it is.
    pub fn file<T: Pod>(
        &mut self,
        file: &'a File,
        offset: u64,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        self.list.add(
            Source::File(file, Rows::contiguous(offset)),
            destination,
            |len| require_in_a_file(offset, len * size_of::<T>()),
        );
        self
    }

    /// As [`slice_2d`](Self::slice_2d), for a layout that starts at `offset` in `file`. Rows with
    /// gaps between them are read through the page cache, whatever `direct_io` says.
    pub fn file_2d<T: Pod>(
        &mut self,
        file: &'a File,
        offset: u64,
        layout: Layout<T>,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let host = Source::File(file, Rows::of(offset, layout));
        self.list.add(host, destination, |len| {
            require_equal_lengths(layout.width() * layout.height(), len)?;
            require_in_a_file(offset, layout.end())
        });
        self
    }

    /// As [`file_2d`](Self::file_2d), for the bytes of the tensor `name`.
    #[cfg(feature = "safetensors")]
    pub(crate) fn tensor_rows<T: Pod>(
        &mut self,
        name: &'a str,
        (file, offset, layout): (&'a File, u64, Layout<u8>),
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let label = super::list::Label::Tensor(name);
        let bytes = layout.width() * layout.height();
        let host = Source::File(file, Rows::of(offset, layout));
        self.list.add_as(label, host, destination, |len| {
            let room = len * size_of::<T>();
            if room == bytes {
                return Ok(());
            }
            let message = format!("it has {bytes} bytes, and its destination {room}");
            Err(Error::new(ErrorKind::LengthMismatch, message))
        });
        self
    }

    /// Adds elements that `fill` computes, for example by converting or decoding others.
    ///
    /// `fill(first, out)` writes the elements from index `first` on into `out`, which is zeroed
    /// pinned memory. It is called for many short runs, in any order and on several threads at
    /// once. If it blocks, only this job waits. If it panics, [`run`](Self::run) does.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, Stager, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
    /// let (bytes, dev) = (vec![51u8; 10_000], DeviceBuf::<f32>::zeroed(&gpu, 10_000)?);
    /// let scale = |first: usize, out: &mut [f32]| {
    ///     for (out, &byte) in out.iter_mut().zip(&bytes[first..]) {
    ///         *out = f32::from(byte) / 255.0;
    ///     }
    /// };
    /// stager.uploads(&stream).fill(&dev, scale).run()?;
    /// assert_eq!(stager.download_vec(&stream, &dev)?, [0.2; 10_000]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    pub fn fill<T: Pod>(
        &mut self,
        destination: impl DeviceDestination<T> + 'a,
        fill: impl Fn(usize, &mut [T]) + Sync + 'a,
    ) -> &mut Self {
        let by_address = move |first, address, len| {
            let elements = ptr::with_exposed_provenance_mut(address);
            // SAFETY: a `Fill` gets elements that are aligned and its alone, and zeroes are a `T`.
            fill(first, unsafe { slice::from_raw_parts_mut(elements, len) });
        };
        let host = Source::Fill(size_of::<T>(), align_of::<T>(), Box::new(by_address));
        self.list.add(host, destination, |_| {
            if align_of::<T>() <= SMALL_PAGE {
                return Ok(());
            }
            let message = format!("`fill` cannot align elements to more than {SMALL_PAGE} bytes");
            Err(Error::new(ErrorKind::Misaligned, message))
        });
        self
    }

    /// Adds as many bytes of `reader` as fill `destination`. The calling thread reads them straight
    /// into pinned memory, and no byte beyond them.
    pub fn reader<T: Pod>(
        &mut self,
        reader: impl Read + 'a,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let host = Source::Reader(self.readers.len());
        self.readers.push(Box::new(reader));
        self.list.add(host, destination, |_| Ok(()));
        self
    }

    /// Whether to bypass the page cache (`O_DIRECT`), which suits large files that are read once.
    /// Where the system or the file system cannot, they are read as usual, and so is a file on
    /// which anybody holds an `fcntl` lock.
    ///
    /// A file that you opened with `O_DIRECT` works at any offset and length: the flag is lifted
    /// during each call that is not aligned.
    pub fn direct_io(&mut self, direct_io: bool) -> &mut Self {
        self.direct_io = direct_io;
        self
    }

    /// Calls `watcher` on the calling thread as the job advances, and about every 20 ms while it
    /// waits for the stream. [`ControlFlow::Break`] cancels what is left.
    /// It cannot run while a reader or writer blocks.
    pub fn on_progress(
        &mut self,
        watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a,
    ) -> &mut Self {
        self.list.watcher = Some(Box::new(watcher));
        self
    }

    /// Uploads the pieces in order, as [`Stager::upload`] does one, and empties the list.
    ///
    /// # Errors
    /// As [`Stager::upload`]; a bad piece refuses the whole job. [`ErrorKind::Io`] if a read fails
    /// or a source ends early, and [`ErrorKind::Cancelled`]. [`Error::transferred`] then says how
    /// many leading bytes were enqueued. The rest of the device memory is as it was.
    /// The list is empty after a failure too, and running it again without new pieces is an error.
    pub fn run(&mut self) -> Result<()> {
        let (direct_io, mut readers) = (self.direct_io, mem::take(&mut self.readers));
        // SAFETY: the device memory is bound, and the slices are borrowed for `'a`.
        let ran = (self.list)
            .run(|job, pieces| unsafe { upload::run(job, pieces, &mut readers, direct_io) });
        drop(self.list.stager.device().leak_if_forked(readers, 0));
        ran
    }
}

/// Pieces to download in one pipelined call, from [`Stager::downloads`].
///
/// ```
/// use cuda_pinned::{DeviceBuf, Stager, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
/// let dev = DeviceBuf::<u32>::zeroed(&gpu, 1000)?;
/// let mut saved = Vec::new();
/// stager.downloads(&stream).writer(&dev, &mut saved).run()?;
/// assert_eq!(saved, [0; 4000]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[must_use = "nothing is downloaded until `run`"]
pub struct DownloadJob<'a> {
    list: List<'a, Sink<'a>>,
    writers: Vec<Box<dyn Write + 'a>>,
}

impl<'a> DownloadJob<'a> {
    pub(super) fn new(stager: &'a Resources, stream: &'a Stream) -> Self {
        Self {
            list: List::new(stager, stream),
            writers: Vec::new(),
        }
    }

    /// Adds a slice, of the same length as `source`.
    pub fn slice<T: Copy>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        destination: &'a mut [T],
    ) -> &mut Self {
        let (host_len, host) = (
            destination.len(),
            Sink::Memory(Rows::of_slice(&raw mut *destination)),
        );
        self.list
            .add(host, source, |len| require_equal_lengths(host_len, len));
        self
    }

    /// As [`slice`](Self::slice), into memory that was just allocated. It asks for huge pages and
    /// has several threads fault them in, as [`Stager::download_vec`] does. Once
    /// [`run`](Self::run) has succeeded, all of `destination` is initialised.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, Stager, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
    /// let dev = DeviceBuf::<u32>::zeroed(&gpu, 1 << 20)?;
    /// let mut values = Box::<[u32]>::new_uninit_slice(dev.len());
    /// stager.downloads(&stream).uninit(&dev, &mut values).run()?;
    /// // SAFETY: the job succeeded.
    /// assert!(unsafe { values.assume_init() }.iter().all(|&value| value == 0));
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    pub fn uninit<T: Copy>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        destination: &'a mut [MaybeUninit<T>],
    ) -> &mut Self {
        let (host_len, bytes) = (destination.len(), size_of_val(destination));
        let rows = Rows::of_slice(&raw mut *destination);
        let host = if bytes >= 2 * HUGE_PAGE {
            let runtime = self.list.stager.device().runtime();
            _ = os::advise_huge(runtime, rows.start as usize, bytes);
            Sink::Fresh(rows)
        } else {
            Sink::Memory(rows)
        };
        self.list
            .add(host, source, |len| require_equal_lengths(host_len, len));
        self
    }

    /// Adds `source`, whose packed rows go where `layout` puts them in `destination`. What lies
    /// between the rows stays as it is.
    pub fn slice_2d<H: Pod, T: Pod>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        destination: &'a mut [H],
        layout: Layout<T>,
    ) -> &mut Self {
        let fits = require_fit(layout, destination, source.elements(Token(())));
        let host = Sink::Memory(Rows::of(
            Rows::of_slice(&raw mut *destination).start,
            layout,
        ));
        self.list.add(host, source, |_| fits);
        self
    }

    /// Adds the bytes of `source`, to be written to `file` at `offset`. On Unix the file's cursor
    /// stays where it is, and a file that was opened to append is refused.
    ///
    /// On Linux, a job that only adds to the ends of files writes them on several threads. For
    /// that to work within one file, on ext4 or tmpfs, open it both to read and to write. A job
    /// never shortens a file, and one that is truncated meanwhile is an error.
    ///
    /// One file is split among threads from 8 MiB on, on overlayfs too. After an error each file
    /// holds the start of its data; only a failed write or a killed process can leave zeroes in it.
    /// Such a file is shorter than the finished one, unless the job also has a `writer`. The length
    /// is checked around every write. On ext4, XFS, overlayfs and readable tmpfs files, so is
    /// earlier data, which catches a truncation just before a write.
    pub fn file<T: Pod>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        file: &'a File,
        offset: u64,
    ) -> &mut Self {
        self.list.add(Sink::File(file, offset), source, |len| {
            if appends(file) {
                let message = "a file that was opened to append cannot be written at an offset; \
                               use `writer`, or open it to write";
                return Err(Error::new(ErrorKind::InvalidArgument, message));
            }
            require_in_a_file(offset, len * size_of::<T>())
        });
        self
    }

    /// Adds the bytes of `source`, to be written to `writer`, which is then flushed.
    pub fn writer<T: Pod>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        writer: impl Write + 'a,
    ) -> &mut Self {
        let host = Sink::Writer(self.writers.len());
        self.writers.push(Box::new(writer));
        self.list.add(host, source, |_| Ok(()));
        self
    }

    /// As [`UploadJob::on_progress`].
    pub fn on_progress(
        &mut self,
        watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a,
    ) -> &mut Self {
        self.list.watcher = Some(Box::new(watcher));
        self
    }

    /// Downloads the pieces in order, as [`Stager::download`] does one, and empties the list.
    ///
    /// # Errors
    /// As [`Stager::download`]; a bad piece refuses the whole job. [`ErrorKind::Io`] if a write
    /// fails, and [`ErrorKind::Cancelled`]. [`Error::transferred`] then says how many leading bytes
    /// have arrived. Slices, and files that the job only adds to, may hold some later ones too.
    pub fn run(&mut self) -> Result<()> {
        let mut writers = mem::take(&mut self.writers);
        // SAFETY: the device memory is bound and holds valid elements, and the slices are borrowed
        // exclusively for `'a`.
        let ran =
            (self.list).run(|job, pieces| unsafe { download::run(job, pieces, &mut writers) });
        // A buffered writer that a child dropped would write the parent's bytes a second time.
        drop(self.list.stager.device().leak_if_forked(writers, 0));
        ran
    }
}

impl_debug!([] UploadJob<'_>, |this| "UploadJob({} pieces)", this.list.len());

impl_debug!([] DownloadJob<'_>, |this| "DownloadJob({} pieces)", this.list.len());
