//! Direct I/O, and mappings that only the kernel touches.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::sync::Mutex;
use std::{io, mem, ptr};

use super::flags;
use crate::os::{self, SMALL_PAGE};
use crate::runtime::Runtime;
use crate::sync::unpoisoned;

/// Whether reads of `file` must cover whole pages.
pub fn is_direct(file: &File) -> bool {
    flags(file) & libc::O_DIRECT != 0
}

/// Whether `file` may be written through a mapping.
pub fn is_mappable(file: &File) -> bool {
    flags(file) & (libc::O_ACCMODE | libc::O_DIRECT) == libc::O_RDWR
}

/// What tells a regular file from every other, and its length.
pub fn identify(file: &File) -> Option<((u64, u64), u64)> {
    let facts = file.metadata().ok().filter(|facts| facts.is_file())?;
    Some(((facts.dev(), facts.ino()), facts.len()))
}

/// Makes a read or a write. Direct I/O refuses one that is not aligned, and it is then made again
/// through the page cache. A second descriptor would cost the process its locks on the file, so
/// the flag is lifted for that one call.
pub fn at_any_alignment(file: &File, call: impl Fn() -> io::Result<usize>) -> io::Result<usize> {
    static LIFTING: Mutex<()> = Mutex::new(());
    let refusal = match call() {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => error,
        result => return result,
    };
    let _alone = unpoisoned(LIFTING.lock());
    let found = flags(file);
    // SAFETY: `F_SETFL` takes a number.
    let set = |flags: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFL, flags) };
    if found & libc::O_DIRECT == 0 || set(found & !libc::O_DIRECT) != 0 {
        return Err(refusal);
    }
    let result = call();
    set(found);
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
        let (_, len) = identify(file).filter(|_| !is_direct(file))?;
        Self::new(runtime, file, len, libc::PROT_READ)
    }

    /// The file up to `end`, to be written from `start` on. That part is allocated, without which
    /// writing it measured no faster than `pwrite`.
    pub fn to_write(runtime: &dyn Runtime, file: &File, start: u64, end: u64) -> Option<Self> {
        let mapping = Self::new(runtime, file, end, libc::PROT_READ | libc::PROT_WRITE)?;
        mapping.advise(0, mapping.len, libc::MADV_HUGEPAGE);
        // Reading ahead would have one thread clear the page that the next is waiting for.
        mapping.advise(0, mapping.len, libc::MADV_RANDOM);
        runtime.before_os_call("fallocate").ok()?;
        let (start, len) = (start.try_into().ok()?, (end - start).try_into().ok()?);
        // SAFETY: it takes no pointer.
        (unsafe { libc::fallocate(file.as_raw_fd(), 0, start, len) } == 0).then_some(mapping)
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
        copied && identify(file).is_some_and(|(_, len)| len >= self.len as u64)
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
