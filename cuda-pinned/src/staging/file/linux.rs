//! Direct I/O, and mappings that only the kernel touches.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{io, mem, ptr};

use super::flags;
use crate::os::{self, SMALL_PAGE, backoff::Backoff};
use crate::runtime::Runtime;

/// Whether reads of `file` must cover whole pages.
pub fn is_direct(file: &File) -> bool {
    flags(file) & libc::O_DIRECT != 0
}

fn is_cached_and_readable(file: &File) -> bool {
    flags(file) & (libc::O_ACCMODE | libc::O_DIRECT) == libc::O_RDWR
}

/// The kind of file system that a file is on, by its magic number.
pub struct FileSystem(u32);

impl FileSystem {
    const EXT4: u32 = libc::EXT4_SUPER_MAGIC as u32;
    const OVERLAY: u32 = libc::OVERLAYFS_SUPER_MAGIC as u32;
    const TMPFS: u32 = libc::TMPFS_MAGIC as u32;
    const XFS: u32 = u32::from_be_bytes(*b"XFSB");

    pub fn of(file: &File) -> Self {
        // SAFETY: zeroes are a valid `statfs`, which the call overwrites unless it fails.
        unsafe {
            let mut facts: libc::statfs = mem::zeroed();
            libc::fstatfs(file.as_raw_fd(), &mut facts);
            Self(facts.f_type as u32)
        }
    }

    /// Whether to write `file` through a mapping. On 16 threads that measured five times the speed
    /// of `pwrite` on ext4 and on overlayfs over it, and more on tmpfs.
    /// On FUSE it makes a round trip for each page.
    pub fn gains_by_mapping(&self, file: &File) -> bool {
        matches!(self.0, Self::EXT4 | Self::OVERLAY | Self::TMPFS) && is_cached_and_readable(file)
    }

    /// Whether lengths are known to be exact, and looking at what was just written to be cheap.
    pub fn is_local(&self) -> bool {
        matches!(self.0, Self::EXT4 | Self::OVERLAY | Self::TMPFS | Self::XFS)
    }
}

/// What tells a regular file from every other.
pub fn identify(file: &File) -> Option<(u64, u64)> {
    let facts = file.metadata().ok().filter(|facts| facts.is_file())?;
    Some((facts.dev(), facts.ino()))
}

/// It asks for the length alone, because NFS flushes a file to answer for its times.
pub fn length(file: &File) -> Option<u64> {
    const STATX_SIZE: libc::c_uint = 0x200;
    /// The kernel's `statx`, which not every C library declares.
    #[repr(C)]
    #[derive(Default)]
    struct Statx {
        before: [u64; 5],
        size: u64,
        after: [u64; 26],
    }
    let (mut facts, descriptor, path) = (Statx::default(), file.as_raw_fd(), c"".as_ptr());
    let (how, to) = (libc::AT_EMPTY_PATH, &raw mut facts);
    // SAFETY: the path is a C string, and `facts` has the 256 bytes that the kernel writes.
    match unsafe { libc::syscall(libc::SYS_statx, descriptor, path, how, STATX_SIZE, to) } {
        0 => Some(facts.size),
        _ => Some(file.metadata().ok()?.len()),
    }
}

/// Allocates a range, and makes the file long enough for it. Unlike `set_len` that cannot remove
/// anybody's bytes, and without it a mapping measured no faster than `pwrite`.
pub fn lengthen(runtime: &dyn Runtime, file: &File, offset: u64, bytes: usize) -> bool {
    let (Ok(offset), Ok(bytes)) = (offset.try_into(), bytes.try_into()) else {
        return false;
    };
    runtime.before_os_call("fallocate").is_ok()
        // SAFETY: it takes no pointer.
        && unsafe { libc::fallocate(file.as_raw_fd(), 0, offset, bytes) } == 0
}

/// Whether a byte that was not zero is known to be gone. Where the page cache cannot be read
/// through `file`, a hole shows it.
pub fn is_erased(file: &File, offset: u64) -> bool {
    const FS_IOC_FIEMAP: u32 = 0xc020_660b;
    #[repr(C)]
    #[derive(Default)]
    struct Fiemap {
        start: u64,
        length: u64,
        flags: u32,
        extents_found: u32,
        room_for_extents: u32,
        reserved: u32,
    }
    if is_cached_and_readable(file) {
        let mut byte = [0];
        return file.read_at(&mut byte, offset).is_ok() && byte == [0];
    }
    let is_hole = || {
        let mut map = Fiemap {
            start: offset,
            length: 1,
            ..Fiemap::default()
        };
        // SAFETY: with no room for extents, the kernel reads and writes only `map`.
        let status = unsafe { libc::ioctl(file.as_raw_fd(), FS_IOC_FIEMAP as _, &raw mut map) };
        status == 0 && map.extents_found == 0
    };
    // One look may miss a block that is being allocated just then.
    is_hole() && is_hole()
}

/// Makes a read or a write. Direct I/O refuses one that is not aligned, and it is then made again
/// through the page cache. A second descriptor would cost the process its locks on the file, so
/// the flag is lifted for that one call.
pub fn at_any_alignment(file: &File, call: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    /// A lock that holds its owner's process id, so that a forked child finds it free.
    static LIFTING: AtomicU32 = AtomicU32::new(0);
    let refusal = match call() {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => error,
        result => return result,
    };
    let (process, mut backoff) = (std::process::id(), Backoff::new());
    while LIFTING.swap(process, Ordering::Acquire) == process {
        backoff.wait_in_place();
    }
    let found = flags(file);
    // SAFETY: `F_SETFL` takes a number.
    let set = |flags: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, flags) };
    let mut result = Err(refusal);
    if found & libc::O_DIRECT != 0 && set(found & !libc::O_DIRECT) == 0 {
        result = call();
        set(found);
    }
    LIFTING.store(0, Ordering::Release);
    result
}

/// Whether anybody has an `fcntl` lock on any of the file, this process included.
fn is_locked(file: &File) -> bool {
    // SAFETY: zeroes are a valid `flock`, which the call reads and overwrites.
    unsafe {
        let mut lock: libc::flock = mem::zeroed();
        lock.l_type = libc::F_WRLCK as _;
        libc::fcntl(file.as_raw_fd(), libc::F_OFD_GETLK, &mut lock) == 0
            && lock.l_type != libc::F_UNLCK as libc::c_short
    }
}

/// A descriptor of our own for a caller's file, which goes around the page cache.
pub struct Reopened(Option<File>);

impl Reopened {
    /// `None` where the file system has no such thing, or `file` itself cannot be read. Also for
    /// a file that is locked: closing any descriptor of it would release the process's locks.
    pub fn new(file: &File) -> Option<Self> {
        #[repr(align(4096))]
        struct Page([u8; SMALL_PAGE]);

        // The read also keeps out pipes, whose opening could block.
        file.read_at(&mut [], 0).ok().filter(|_| !is_locked(file))?;
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let mut options = File::options();
        let direct = options.read(true).custom_flags(libc::O_DIRECT).open(path);
        let reopened = Self(Some(direct.ok()?));
        // Some file systems accept the flag and then refuse the reads.
        let mut page = Page([0; SMALL_PAGE]);
        reopened.file().read_at(&mut page.0, 0).ok()?;
        Some(reopened)
    }

    pub fn file(&self) -> &File {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for Reopened {
    /// If the file has been locked meanwhile, a later drop closes the descriptor.
    fn drop(&mut self) {
        static KEPT: Mutex<Vec<File>> = Mutex::new(Vec::new());
        let locked = self.0.take().filter(is_locked);
        // Never waited for: in a forked child it may be held for good.
        match KEPT.try_lock() {
            Ok(mut kept) => {
                kept.retain(is_locked);
                kept.extend(locked);
            }
            Err(_) => mem::forget(locked),
        }
    }
}

/// The start of a file, mapped shared. Where `memcpy` would die of SIGBUS, on a full disk or in a
/// file that was truncated, the kernel's own copy returns an error.
pub struct Mapping {
    address: usize,
    len: usize,
}

fn iovec(address: usize, bytes: usize) -> libc::iovec {
    libc::iovec {
        iov_base: ptr::with_exposed_provenance_mut(address),
        iov_len: bytes,
    }
}

impl Mapping {
    /// All of the file, to be read.
    pub fn to_read(runtime: &dyn Runtime, file: &File) -> Option<Self> {
        let len = identify(file)
            .filter(|_| !is_direct(file))
            .and(length(file))?;
        Self::new(runtime, file, len, libc::PROT_READ)
    }

    /// The file up to `end`, to be written where [`lengthen`] has made room.
    pub fn to_write(runtime: &dyn Runtime, file: &File, end: u64) -> Option<Self> {
        let mapping = Self::new(runtime, file, end, libc::PROT_READ | libc::PROT_WRITE)?;
        mapping.advise(0, mapping.len, libc::MADV_HUGEPAGE);
        // Reading ahead would have one thread clear the page that the next is waiting for.
        mapping.advise(0, mapping.len, libc::MADV_RANDOM);
        Some(mapping)
    }

    fn new(runtime: &dyn Runtime, file: &File, len: u64, access: libc::c_int) -> Option<Self> {
        let (len, descriptor) = (usize::try_from(len).ok()?, file.as_raw_fd());
        runtime.before_os_call("mmap").ok()?;
        // SAFETY: without `MAP_FIXED` the kernel picks a range that nothing uses.
        let start = unsafe {
            libc::mmap(
                ptr::null_mut(),
                len,
                access,
                libc::MAP_SHARED,
                descriptor,
                0,
            )
        };
        (start != libc::MAP_FAILED).then(|| Self {
            address: start.expose_provenance(),
            len,
        })
    }

    fn holds(&self, offset: u64, bytes: usize) -> bool {
        offset.saturating_add(bytes as u64) <= self.len as u64
    }

    /// For advice that changes no byte of the file. The range lies in the mapping.
    fn advise(&self, offset: usize, bytes: usize, advice: libc::c_int) {
        let lead_in = offset % os::page_size();
        let start = ptr::with_exposed_provenance_mut(self.address + offset - lead_in);
        // SAFETY: the pages are this mapping's, into which no reference points.
        unsafe { libc::madvise(start, lead_in + bytes, advice) };
    }

    /// Copies ranges of the file, each an offset and a length, one after another to `to`. Returns
    /// whether all of them came.
    ///
    /// # Safety
    /// `to` has room for all the ranges, and nothing else uses it.
    pub unsafe fn read(&self, file: &File, ranges: &[(u64, usize)], mut to: usize) -> bool {
        let copied = ranges.chunks(libc::UIO_MAXIOV as usize).all(|ranges| {
            if !ranges.iter().all(|&(at, bytes)| self.holds(at, bytes)) {
                return false;
            }
            let place = |&(at, bytes): &(u64, usize)| iovec(self.address + at as usize, bytes);
            let from = Vec::from_iter(ranges.iter().map(place));
            let bytes = ranges.iter().map(|(_, bytes)| bytes).sum();
            let into = iovec(to, bytes);
            to += bytes;
            // SAFETY: the kernel reads this mapping, and writes the caller's range.
            let copied = unsafe {
                libc::process_vm_writev(libc::getpid(), from.as_ptr(), from.len() as _, &into, 1, 0)
            };
            copied == bytes as isize
        });
        // Past the end of a file that has shrunk, its last page reads as zeroes.
        copied && length(file).is_some_and(|len| len >= self.len as u64)
    }

    /// Returns whether all of `bytes` went into the file at `offset`.
    pub fn write(&self, runtime: &dyn Runtime, offset: u64, bytes: &[u8]) -> bool {
        if !self.holds(offset, bytes.len()) || runtime.before_os_call("process_vm_readv").is_err() {
            return false;
        }
        let (offset, len) = (offset as usize, bytes.len());
        self.advise(offset, len, libc::MADV_POPULATE_WRITE);
        let from = iovec(bytes.as_ptr().expose_provenance(), len);
        let to = iovec(self.address + offset, len);
        // SAFETY: the kernel reads the slice, and writes this mapping, which nothing refers to.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
        // Here all the threads share the unmapping, which is a quarter of the time on one.
        self.advise(offset, len, libc::MADV_DONTNEED);
        copied == len as isize
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing uses it any more.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
