//! Reading and writing until done, with an exact count when that fails.

use std::fs::File;
use std::io;

use crate::runtime::Runtime;

/// File reads start and end on this boundary, in the file and in the slot, as direct I/O needs.
pub(super) const BLOCK: usize = 4096;

/// A call that is interrupted this often in a row, with nothing done, is not going to finish.
const MOST_INTERRUPTIONS: usize = 1000;

/// How many bytes were done, and why no more.
pub(super) type Shortfall = (usize, io::Error);

/// Repeats `step(done)` until at least `needed` bytes are done. A step of no bytes is `at_end`.
pub(super) fn repeat(
    needed: usize,
    at_end: io::ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), Shortfall> {
    let (mut done, mut interruptions) = (0, 0);
    while done < needed {
        match step(done) {
            Ok(0) => return Err((done, at_end.into())),
            Ok(bytes) => (done, interruptions) = (done.saturating_add(bytes), 0),
            Err(error) => {
                interruptions += 1;
                if error.kind() != io::ErrorKind::Interrupted || interruptions == MOST_INTERRUPTIONS
                {
                    return Err((done, error));
                }
            }
        }
    }
    Ok(())
}

/// Reads at least `needed` bytes at `offset`, and at most `room`.
///
/// # Safety
/// `to` has `room` bytes that nothing else uses. They need not be initialised.
pub(super) unsafe fn read_at(
    runtime: &dyn Runtime,
    (file, offset): (&File, u64),
    to: *mut u8,
    (needed, room): (usize, usize),
) -> Result<(), Shortfall> {
    repeat(needed, io::ErrorKind::UnexpectedEof, |done| {
        runtime.before_os_call("pread")?;
        // SAFETY: `done` is less than `needed`, so the rest lies in the caller's range.
        unsafe { read_once(file, offset + done as u64, to.add(done), room - done) }
    })
}

#[cfg(unix)]
unsafe fn read_once(file: &File, offset: u64, to: *mut u8, room: usize) -> io::Result<usize> {
    use std::os::fd::AsRawFd;
    let offset = libc::off_t::try_from(offset).map_err(|_| io::ErrorKind::InvalidInput)?;
    // SAFETY: the kernel writes no more than the caller's `room`.
    let read = unsafe { libc::pread(file.as_raw_fd(), to.cast(), room, offset) };
    usize::try_from(read).map_err(|_| io::Error::last_os_error())
}

#[cfg(windows)]
unsafe fn read_once(file: &File, offset: u64, to: *mut u8, room: usize) -> io::Result<usize> {
    // SAFETY: the range is the caller's, and is initialised before it becomes a slice.
    let buffer = unsafe {
        to.write_bytes(0, room);
        std::slice::from_raw_parts_mut(to, room)
    };
    std::os::windows::fs::FileExt::seek_read(file, buffer, offset)
}

/// Whether `file` was opened to append, so that `pwrite` may ignore its offset.
#[cfg(unix)]
pub(super) fn appends(file: &File) -> bool {
    // SAFETY: `F_GETFL` takes no argument, and changes nothing.
    let flags = unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), libc::F_GETFL) };
    flags != -1 && flags & libc::O_APPEND != 0
}

#[cfg(not(unix))]
pub(super) fn appends(_file: &File) -> bool {
    false
}

pub(super) fn write_at(
    runtime: &dyn Runtime,
    (file, offset): (&File, u64),
    bytes: &[u8],
) -> Result<(), Shortfall> {
    repeat(bytes.len(), io::ErrorKind::WriteZero, |done| {
        runtime.before_os_call("pwrite")?;
        #[cfg(unix)]
        return std::os::unix::fs::FileExt::write_at(file, &bytes[done..], offset + done as u64);
        #[cfg(windows)]
        return std::os::windows::fs::FileExt::seek_write(
            file,
            &bytes[done..],
            offset + done as u64,
        );
    })
}

/// A handle of our own to the same file, which goes around the page cache. `None` where the
/// system or the file system has no such thing, or `file` itself cannot be read.
#[cfg(target_os = "linux")]
pub(super) fn reopen_direct(file: &File) -> Option<File> {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{FileExt, OpenOptionsExt};

    #[repr(align(4096))]
    struct Block([u8; BLOCK]);

    // Also keeps out pipes, whose opening could block.
    file.read_at(&mut [], 0).ok()?;
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let direct = File::options()
        .read(true)
        .custom_flags(libc::O_DIRECT)
        .open(path)
        .ok()?;
    // Some file systems accept the flag and then refuse the reads.
    direct.read_at(&mut Block([0; BLOCK]).0, 0).ok()?;
    Some(direct)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn reopen_direct(_file: &File) -> Option<File> {
    None
}
