//! Many pieces in one call.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::ops::ControlFlow;
use std::{fmt, ptr};

use bytemuck::Pod;

use super::Stager;
use super::download::{self, Sink};
use super::file::{appends, reopen_direct};
use super::list::List;
use super::pipeline::{Piece, Watcher};
use super::upload::{self, Source};
use crate::error::{Error, ErrorKind, Result};
use crate::trace::event;
use crate::transfer::{DeviceDestination, DeviceSource, Stream, require_equal_lengths};

/// How far a job has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The leading bytes that are on the stream, going up, or in their destination, coming down.
    pub done: u64,
    /// The size of all the pieces.
    pub total: u64,
}

fn require_in_a_file<T>(offset: u64, len: usize) -> Result<()> {
    let bytes = (len * size_of::<T>()) as u64;
    if offset
        .checked_add(bytes)
        .is_some_and(|end| end <= i64::MAX as u64)
    {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::OutOfBounds,
        format!("no file has {bytes} bytes at offset {offset}"),
    ))
}

/// Pieces to upload in one pipelined call, from [`Stager::uploads`].
///
/// ```
/// use cuda_pinned::{DeviceBuf, Stager, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// # let mut file = tempfile::tempfile()?;
/// # std::io::Write::write_all(&mut file, &[1; 5000])?;
/// let (stager, stream) = (Stager::new(&gpu)?, Stream::new(&gpu)?);
/// let (weights, bias) = (DeviceBuf::<f32>::zeroed(&gpu, 1000)?, DeviceBuf::zeroed(&gpu, 2)?);
/// stager.uploads(&stream).file(&file, 17, &weights).slice(&[0.5f32, 1.5], &bias).run()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is uploaded until `run`"]
pub struct UploadJob<'a> {
    list: List<'a, Source<'a>>,
    direct_io: bool,
}

impl<'a> UploadJob<'a> {
    pub(super) fn new(stager: &'a Stager, stream: &'a Stream) -> Self {
        Self {
            list: List::new(stager, stream),
            direct_io: false,
        }
    }

    /// Adds a slice, of the same length as `destination`.
    pub fn slice<T: Copy>(
        &mut self,
        source: &'a [T],
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        let host = Source::Memory(source.as_ptr().expose_provenance());
        self.list.add(host, destination, |len| {
            require_equal_lengths(source.len(), len)
        });
        self
    }

    /// Adds the bytes of `file` from `offset` on, as many as fill `destination`. Several threads
    /// read them straight into the ring. On Unix the file's cursor stays where it is.
    pub fn file<T: Pod>(
        &mut self,
        file: &'a File,
        offset: u64,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        self.list
            .add(Source::File(file, offset), destination, |len| {
                require_in_a_file::<T>(offset, len)
            });
        self
    }

    /// Adds as many bytes of `reader` as fill `destination`. The calling thread reads them straight
    /// into the ring, and no byte beyond them.
    pub fn reader<T: Pod>(
        &mut self,
        reader: impl Read + 'a,
        destination: impl DeviceDestination<T> + 'a,
    ) -> &mut Self {
        self.list
            .add(Source::Reader(Box::new(reader)), destination, |_| Ok(()));
        self
    }

    /// Whether to read files around the page cache, which suits large files that are read once.
    /// Where the system or the file system cannot, they are read as usual.
    pub fn direct_io(&mut self, direct_io: bool) -> &mut Self {
        self.direct_io = direct_io;
        self
    }

    /// Calls `watcher` on the calling thread as the job advances, and about every 20 ms while it
    /// waits for the stream. [`ControlFlow::Break`] cancels what is left.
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
    /// many leading bytes are on the stream. The rest of the device memory is as it was.
    /// The list is empty after a failure too, and running it again without new pieces is an error.
    pub fn run(&mut self) -> Result<()> {
        let direct_io = self.direct_io;
        self.list.run(|list, submission, pieces| {
            let direct = if direct_io {
                reopen_all(list.stream, &pieces)
            } else {
                HashMap::new()
            };
            let redirect = |source| match source {
                Source::File(file, offset) => {
                    let reopened = direct.get(&ptr::from_ref(file)).and_then(Option::as_ref);
                    Source::File(reopened.unwrap_or(file), offset)
                }
                other => other,
            };
            let mut pieces = Vec::from_iter(pieces.into_iter().map(|piece| piece.map(redirect)));
            let watcher = list.watcher.as_mut();
            let watcher = watcher.map(|watcher| &mut **watcher as &mut Watcher<'_>);
            // SAFETY: the device memory is bound, and the slices are borrowed for `'a`.
            unsafe { upload::run(list.stager, submission, list.stream, &mut pieces, watcher) }
        })
    }
}

/// For each file of the pieces, a handle for direct I/O, if there can be one.
fn reopen_all(stream: &Stream, pieces: &[Piece<Source<'_>>]) -> HashMap<*const File, Option<File>> {
    let mut direct = HashMap::new();
    for piece in pieces {
        if let Source::File(file, _) = piece.host {
            direct
                .entry(ptr::from_ref(file))
                .or_insert_with(|| reopen_direct(file));
        }
    }
    let buffered = direct.values().filter(|file| file.is_none()).count();
    if buffered > 0 {
        event!(
            INFO,
            stream.device(),
            "falling back on the page cache",
            files = buffered
        );
    }
    direct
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
}

impl<'a> DownloadJob<'a> {
    pub(super) fn new(stager: &'a Stager, stream: &'a Stream) -> Self {
        Self {
            list: List::new(stager, stream),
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
            Sink::Memory(destination.as_mut_ptr().expose_provenance()),
        );
        self.list
            .add(host, source, |len| require_equal_lengths(host_len, len));
        self
    }

    /// Adds the bytes of `source`, to be written to `file` at `offset`. On Unix the file's cursor
    /// stays where it is, and a file that was opened to append is refused.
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
            require_in_a_file::<T>(offset, len)
        });
        self
    }

    /// Adds the bytes of `source`, to be written to `writer`, which is then flushed.
    pub fn writer<T: Pod>(
        &mut self,
        source: impl DeviceSource<T> + 'a,
        writer: impl Write + 'a,
    ) -> &mut Self {
        self.list
            .add(Sink::Writer(Box::new(writer)), source, |_| Ok(()));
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
    /// have arrived. Slices may hold some of the later ones too.
    pub fn run(&mut self) -> Result<()> {
        self.list.run(|list, submission, mut pieces| {
            let watcher = list.watcher.as_deref_mut();
            // SAFETY: the device memory is bound and holds valid elements, and the slices are
            // borrowed exclusively for `'a`.
            unsafe { download::run(list.stager, submission, list.stream, &mut pieces, watcher) }
        })
    }
}

impl fmt::Debug for UploadJob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "UploadJob({} pieces)", self.list.len())
    }
}

impl fmt::Debug for DownloadJob<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DownloadJob({} pieces)", self.list.len())
    }
}
