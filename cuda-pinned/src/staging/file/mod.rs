//! Reading and writing until done, with an exact count when that fails.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(not(target_os = "linux"))]
mod portable;
mod targets;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
pub(super) use linux::*;
#[cfg(not(target_os = "linux"))]
pub(super) use portable::*;
pub(super) use targets::Targets;

use crate::os::process::Generation;
use crate::runtime::Runtime;

/// A call that is interrupted this often within this time, with nothing done, is not waiting for
/// anything. Signals from a timer come far more slowly.
const MOST_INTERRUPTIONS: usize = 1000;
const WITHIN: Duration = Duration::from_millis(10);

/// How many bytes were done, and why no more.
pub(super) type Shortfall = (usize, io::Error);

/// Repeats `step(done)` until at least `needed` bytes are done. A step of no bytes is `at_end`.
/// A child that a step forks goes no further.
pub(super) fn repeat(
    needed: usize,
    at_end: io::ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> Result<(), Shortfall> {
    let (mut done, mut interruptions) = (0, None::<(usize, Instant)>);
    let process = Generation::current();
    while done < needed {
        match step(done) {
            _ if process.has_forked() => return Err((done, io::ErrorKind::Other.into())),
            Ok(0) => return Err((done, at_end.into())),
            Ok(bytes) => (done, interruptions) = (done.saturating_add(bytes), None),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {
                interruptions.take_if(|(_, since)| since.elapsed() > WITHIN);
                let (count, _) = interruptions.get_or_insert_with(|| (0, Instant::now()));
                *count += 1;
                if *count == MOST_INTERRUPTIONS {
                    return Err((done, error));
                }
            }
            Err(error) => return Err((done, error)),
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
    to: usize,
    (needed, room): (usize, usize),
) -> Result<(), Shortfall> {
    repeat(needed, io::ErrorKind::UnexpectedEof, |done| {
        runtime.before_os_call("pread")?;
        let to = std::ptr::with_exposed_provenance_mut(to + done);
        // SAFETY: `done` is less than `needed`, so the rest lies in the caller's range.
        at_any_alignment(file, || unsafe {
            read_once(file, offset + done as u64, to, room - done)
        })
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
    flags(file) & libc::O_APPEND != 0
}

#[cfg(not(unix))]
pub(super) fn appends(_file: &File) -> bool {
    false
}

/// How the file was opened.
#[cfg(unix)]
fn flags(file: &File) -> libc::c_int {
    // SAFETY: `F_GETFL` takes no argument, and changes nothing.
    unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(file), libc::F_GETFL) }.max(0)
}

fn write_at(
    runtime: &dyn Runtime,
    (file, offset): (&File, u64),
    bytes: &[u8],
) -> Result<(), Shortfall> {
    #[cfg(unix)]
    let write = <File as std::os::unix::fs::FileExt>::write_at;
    #[cfg(windows)]
    let write = <File as std::os::windows::fs::FileExt>::seek_write;
    repeat(bytes.len(), io::ErrorKind::WriteZero, |done| {
        runtime.before_os_call("pwrite")?;
        at_any_alignment(file, || write(file, &bytes[done..], offset + done as u64))
    })
}

/// Something that a job has opened for each of its latest few files, however many it has.
pub(super) struct Opened<'a, T>(Vec<(&'a File, Arc<Option<T>>)>);

impl<'a, T> Opened<'a, T> {
    const MOST: usize = 8;

    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// It holds `None` if `open` gave that, or if too many others are still in use.
    pub fn get(&mut self, file: &'a File, open: impl FnOnce() -> Option<T>) -> Arc<Option<T>> {
        if let Some((_, known)) = self.0.iter().find(|(one, _)| std::ptr::eq(*one, file)) {
            return Arc::clone(known);
        }
        if self.0.len() == Self::MOST {
            match self.0.iter().position(|(_, t)| Arc::strong_count(t) == 1) {
                Some(unused) => drop(self.0.remove(unused)),
                None => return Arc::new(None),
            }
        }
        let opened = Arc::new(open());
        self.0.push((file, Arc::clone(&opened)));
        opened
    }
}
