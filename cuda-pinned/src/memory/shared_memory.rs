//! Memory that several processes map. Nothing here needs CUDA.

#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
#[cfg(unix)]
use std::os::unix::net::UnixStream;

use bytemuck::Pod;

use super::{AllocOptions, layout_of};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{self, Claim, MemoryFile, Pages, racy};
use crate::runtime::NoRuntime;
use crate::trace::impl_debug;

/// Memory that one process fills and another copies to the GPU.
///
/// Making, opening, reading and writing it need no GPU, and work in a forked child. Any process
/// that has it can [`pin`](Self::pin) it. It has no name: it is passed as a file descriptor, and
/// the system frees it when the last process lets go, after a crash too. It needs Linux.
///
/// Others may write it at any time, so it is read and written by copying. A race gives a mix of
/// old and new bytes. Tell a peer that bytes are ready through a pipe, a socket or a queue.
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use cuda_pinned::SharedMemory;
/// let (here, there) = std::os::unix::net::UnixStream::pair()?;
/// let memory = SharedMemory::create(1 << 20)?;
/// memory.send(&here)?;
///
/// // In the other process:
/// SharedMemory::receive(&there)?.write(4096, b"batch")?;
///
/// let mut word = [0u8; 5];
/// memory.read(4096, &mut word)?;
/// assert_eq!(&word, b"batch");
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct SharedMemory {
    pub(super) file: MemoryFile,
    pages: Pages,
}

impl SharedMemory {
    /// Makes `bytes` of zeroes. The pages exist when this returns, and are huge where the system
    /// allows.
    ///
    /// # Errors
    /// Before any page is touched: [`ErrorKind::OutOfMemory`] beyond free memory or the cgroup's
    /// limit, [`ErrorKind::TooLarge`] beyond `RLIMIT_FSIZE`, [`ErrorKind::InvalidArgument`] for no
    /// bytes, and [`ErrorKind::Unsupported`] where the system has no `memfd_create`.
    pub fn create(bytes: usize) -> Result<Self> {
        Self::create_with(bytes, &AllocOptions::new())
    }

    /// As [`create`](Self::create), with the options' [`numa_node`](AllocOptions::numa_node),
    /// [`huge_pages`](AllocOptions::huge_pages) and [`threads`](AllocOptions::threads). The other
    /// options do not apply. With no node given, the thread's own policy places the pages.
    /// If the system refuses huge pages or the node, you get small pages or another node.
    ///
    /// # Errors
    /// As `create`, and [`ErrorKind::InvalidArgument`] for a node that does not exist.
    pub fn create_with(bytes: usize, options: &AllocOptions) -> Result<Self> {
        options.check()?;
        if layout_of::<u8>(bytes)?.size() == 0 {
            let message = "shared memory cannot be empty; ask for at least one byte";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let _claim = Claim::new(bytes)?;
        let file = MemoryFile::create(bytes)?;
        let pages = file.map(&NoRuntime)?;
        // These two are wishes. Where the system refuses, the memory is slower and just as right.
        if let Some(node) = options.numa_node {
            _ = pages.prefer_node(&NoRuntime, node);
        }
        if options.huge_pages {
            // SAFETY: nobody else has the file yet, and its mapping is aligned to a huge page.
            _ = unsafe { pages.make_huge(&NoRuntime, options.threads) };
        }
        os::populate_shared(&NoRuntime, (pages.address(), bytes), options.threads)?;
        Ok(Self { file, pages })
    }

    /// The size in bytes. It is never zero, and never changes.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.file.bytes()
    }

    /// The first byte of this value's own mapping, which is aligned to a page and lasts as long as
    /// the value. That mapping is never pinned.
    ///
    /// A Rust reference into it is sound only while no thread, process or GPU writes those bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.pages.address())
    }

    /// Copies `values` into the memory, starting `offset` bytes in. Any alignment will do.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`] if they do not fit there. Nothing is written then.
    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) -> Result<()> {
        let bytes = size_of_val(values);
        let to = self.address_of(offset, bytes)?;
        // SAFETY: the range lies in a mapping of a file that cannot shrink, to which we hand out
        // no reference, and `values` is borrowed.
        unsafe { racy::copy(values.as_ptr().expose_provenance(), to, bytes) };
        Ok(())
    }

    /// Fills `values` from the memory, starting `offset` bytes in. Any alignment will do.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`] if the memory ends before that many.
    pub fn read<T: Pod>(&self, offset: usize, values: &mut [T]) -> Result<()> {
        let bytes = size_of_val(values);
        let from = self.address_of(offset, bytes)?;
        // SAFETY: as in `write`. `values` is borrowed exclusively, and any bytes are a valid `T`.
        unsafe { racy::copy(from, values.as_mut_ptr().expose_provenance(), bytes) };
        Ok(())
    }

    fn address_of(&self, offset: usize, bytes: usize) -> Result<usize> {
        let len = self.len();
        if offset > len || bytes > len - offset {
            let message =
                format!("{bytes} bytes at offset {offset} do not lie in {len} of shared memory");
            return Err(Error::new(ErrorKind::OutOfBounds, message).with_bytes(bytes));
        }
        Ok(self.pages.address() + offset)
    }
}

#[cfg(unix)]
impl SharedMemory {
    /// Maps memory that [`create`](Self::create) made, in this process or another.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] unless the descriptor is a writable memfd that is sealed for
    /// good against shrinking, since anything else could raise `SIGBUS`. It comes back, still open.
    pub fn open(descriptor: OwnedFd) -> Result<Self, crate::Failed<OwnedFd>> {
        let file = MemoryFile::open(descriptor)?;
        match file.map(&NoRuntime) {
            Ok(pages) => Ok(Self { file, pages }),
            Err(error) => Err(crate::Failed::returning(error, file.into())),
        }
    }

    /// Passes the memory to the process at the other end of `socket`. It writes one byte, with the
    /// descriptor beside it as `SCM_RIGHTS`.
    ///
    /// # Errors
    /// [`ErrorKind::Io`], for instance if the peer has gone.
    pub fn send(&self, socket: &UnixStream) -> Result<()> {
        os::send_descriptor(socket.as_fd(), self.as_fd())
    }

    /// Opens the memory that a peer has [sent](Self::send). It reads one byte, and blocks as a
    /// read of the socket would. A buffered reader that takes that byte first loses the memory.
    ///
    /// # Errors
    /// [`ErrorKind::Io`] if the socket fails, times out or ends. [`ErrorKind::InvalidArgument`]
    /// unless the byte brings exactly one descriptor, which [`open`](Self::open) accepts.
    pub fn receive(socket: &UnixStream) -> Result<Self> {
        Ok(Self::open(os::receive_descriptor(socket.as_fd())?)?)
    }
}

/// A descriptor that `create` or `receive` made is closed by `exec`. To start a program with it,
/// give it a clone, for instance as its standard input.
#[cfg(unix)]
impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl_debug!([] SharedMemory, |this| SharedMemory { len: this.len() });
