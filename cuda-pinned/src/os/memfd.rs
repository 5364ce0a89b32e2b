//! A memory file that processes can share, and that none of them can shrink.
//!
//! Touching a mapping past its file's end raises `SIGBUS`, so the seals are what makes it safe to
//! map a file that another process holds.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use super::linux::check;
use super::{Pages, huge_page_size};
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::runtime::OsCalls;

/// From Linux 6.3, where a system can be set to refuse memory files that could be executed.
const MFD_NOEXEC_SEAL: libc::c_uint = 8;

/// The last keeps a peer from adding a seal against writing later.
const NEEDED_SEALS: libc::c_int = libc::F_SEAL_SHRINK | libc::F_SEAL_SEAL;

pub(crate) struct MemoryFile {
    file: File,
    bytes: usize,
}

impl MemoryFile {
    /// A sealed file of `bytes`, which has no pages yet.
    pub fn create(bytes: usize) -> Result<Self> {
        require_within_file_size_limit(bytes)?;
        let fail = |call| move |error| Error::from_io(call, error).with_bytes(bytes);
        let file = match new_file(MFD_NOEXEC_SEAL) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => new_file(0),
            made => made,
        };
        let file = file.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSYS | libc::EPERM) => {
                let message = format!("this system does not allow memfd_create: {error}");
                Error::new(ErrorKind::Unsupported, message)
            }
            _ => fail("memfd_create")(error),
        })?;
        file.set_len(bytes as u64).map_err(fail("ftruncate"))?;
        let seals = NEEDED_SEALS | libc::F_SEAL_GROW;
        // SAFETY: the descriptor is open, and the command takes an integer.
        check(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_ADD_SEALS, seals) })
            .map_err(fail("fcntl"))?;
        Ok(Self { file, bytes })
    }

    /// Accepts only a file whose mapping can never raise a signal.
    pub fn open(descriptor: OwnedFd) -> Result<Self, Failed<OwnedFd>> {
        let file = File::from(descriptor);
        match sealed_length(&file) {
            Ok(bytes) => Ok(Self { file, bytes }),
            Err(error) => Err(Failed::returning(error, file.into())),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How much of the file has no pages: what nobody has touched, and holes that were punched.
    pub fn absent_bytes(&self) -> usize {
        let present = self.file.metadata().map_or(0, |file| file.blocks() * 512);
        (self.bytes as u64).saturating_sub(present) as usize
    }

    /// A new mapping of the whole file. It is aligned so that the file's huge pages stay huge.
    pub fn map(&self, os: &dyn OsCalls) -> Result<Pages> {
        Pages::map_file(os, self.as_fd(), self.bytes, huge_page_size())
    }
}

impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl From<MemoryFile> for OwnedFd {
    fn from(memory: MemoryFile) -> Self {
        memory.file.into()
    }
}

fn new_file(more_flags: libc::c_uint) -> io::Result<File> {
    let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | more_flags;
    // SAFETY: the name ends in a zero. The C library has a wrapper only from glibc 2.27 on.
    match unsafe { libc::syscall(libc::SYS_memfd_create, c"cuda-pinned".as_ptr(), flags) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { File::from_raw_fd(descriptor as _) }),
    }
}

/// Growing a file past the limit would raise `SIGXFSZ`, which ends the process.
fn require_within_file_size_limit(bytes: usize) -> Result<()> {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: the call writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &raw mut limit) };
    if bytes as libc::rlim_t <= limit.rlim_cur {
        return Ok(());
    }
    let message = format!(
        "cannot make {bytes} bytes of shared memory: it counts as a file, and RLIMIT_FSIZE is {}; \
         raise that with `ulimit -f` or ask for less",
        limit.rlim_cur
    );
    Err(Error::new(ErrorKind::TooLarge, message).with_bytes(bytes))
}

fn sealed_length(file: &File) -> Result<usize> {
    let refuse = |why: &str| {
        let message = format!(
            "cannot open the descriptor as shared memory: {why}; pass one that \
             `SharedMemory::create` made, or see `HostView::from_raw` for other memory"
        );
        Err(Error::new(ErrorKind::InvalidArgument, message))
    };
    // SAFETY: the descriptor is open, and neither command takes an argument.
    let ask = |command| unsafe { libc::fcntl(file.as_raw_fd(), command) };
    let seals = ask(libc::F_GET_SEALS);
    if seals < 0 {
        return refuse("it is not a memfd");
    }
    if seals & NEEDED_SEALS != NEEDED_SEALS {
        return refuse("it is not sealed with both F_SEAL_SHRINK and F_SEAL_SEAL");
    }
    if seals & (libc::F_SEAL_WRITE | libc::F_SEAL_FUTURE_WRITE) != 0 {
        return refuse("it is sealed against writing");
    }
    if ask(libc::F_GETFL) & libc::O_ACCMODE != libc::O_RDWR {
        return refuse("it is not open for both reading and writing");
    }
    if !is_on_tmpfs(file).map_err(|error| Error::from_io("fstatfs", error))? {
        return refuse("it is made of hugetlb pages, and a hole in those can raise SIGBUS");
    }
    // Only now: before the seals were seen, the file could still have shrunk.
    let metadata = file.metadata();
    match metadata
        .map_err(|error| Error::from_io("fstat", error))?
        .len()
    {
        0 => refuse("it is empty"),
        bytes if bytes > isize::MAX as u64 => refuse("it is larger than the address space"),
        bytes => Ok(bytes as usize),
    }
}

fn is_on_tmpfs(file: &File) -> io::Result<bool> {
    let mut system = MaybeUninit::<libc::statfs>::zeroed();
    // SAFETY: the descriptor is open, and the call writes only `system`.
    check(unsafe { libc::fstatfs(file.as_raw_fd(), system.as_mut_ptr()) })?;
    // SAFETY: the struct holds only integers, and began as zeroes.
    let kind = unsafe { system.assume_init() }.f_type;
    Ok(i128::from(kind) == i128::from(libc::TMPFS_MAGIC))
}
