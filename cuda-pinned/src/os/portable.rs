//! Platforms without the page controls of Linux. Buffers there come from `cudaHostAlloc`.

use std::ops::Range;
#[cfg(unix)]
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::Room;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::OsCalls;

pub(crate) enum Pages {}

impl Pages {
    pub fn map(_: &dyn OsCalls, _bytes: usize, _align: usize, _shared: bool) -> Result<Self> {
        let message = "this platform has no page mapping of our own";
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    pub fn address(&self) -> usize {
        match *self {}
    }

    pub unsafe fn make_huge(&self, _: &dyn OsCalls, _: Option<usize>) -> std::io::Result<()> {
        match *self {}
    }

    pub unsafe fn wipe_on_fork(&mut self, _: &dyn OsCalls) -> std::io::Result<()> {
        match *self {}
    }

    pub unsafe fn skip_in_forks(&mut self, _: Range<usize>) {
        match *self {}
    }

    pub fn copy_in_forks(&mut self, _: Range<usize>) {
        match *self {}
    }

    pub fn copy_all_in_forks(&mut self) {
        match *self {}
    }

    pub fn prefer_node(&self, _: &dyn OsCalls, _node: u32) -> std::io::Result<()> {
        match *self {}
    }
}

pub(crate) fn page_size() -> usize {
    super::SMALL_PAGE
}

pub(crate) fn huge_page_size() -> usize {
    super::HUGE_PAGE
}

pub(crate) fn has_memory_policy() -> bool {
    false
}

pub(crate) fn advise_huge(_: &dyn OsCalls, _address: usize, _bytes: usize) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

pub(crate) fn is_resident(_address: usize) -> bool {
    false
}

pub(crate) fn absent_bytes(_address: usize, bytes: usize) -> usize {
    bytes
}

pub(crate) fn available_memory() -> Option<Room> {
    None
}

pub(crate) fn node_of_pci_device(_pci_address: &str) -> Option<u32> {
    None
}

pub(crate) fn node_is_absent(_node: u32) -> bool {
    false
}

pub(crate) fn huge_pages_enabled() -> bool {
    false
}

/// # Safety
/// The caller has the range to itself, and may write it.
pub(crate) unsafe fn unshare(_: &dyn OsCalls, address: usize, bytes: usize) -> Result<()> {
    for byte in super::one_byte_per_page(address, bytes) {
        // SAFETY: the byte lies in the caller's range, and may be padding, as its type says.
        unsafe { byte.write_volatile(byte.read_volatile()) };
    }
    Ok(())
}

/// # Safety
/// None is needed here; the signature is that of Linux.
pub(crate) unsafe fn prepare_to_read(
    _: &dyn OsCalls,
    _address: usize,
    _bytes: usize,
) -> Result<()> {
    Ok(())
}

pub(crate) fn populate_shared(_: &dyn OsCalls, _: (usize, usize), _: Option<usize>) -> Result<()> {
    Err(no_shared_memory())
}

fn no_shared_memory() -> Error {
    let message = "memory that is shared between processes needs Linux";
    Error::new(ErrorKind::Unsupported, message)
}

pub(crate) enum MemoryFile {}

impl MemoryFile {
    pub fn create(_bytes: usize) -> Result<Self> {
        Err(no_shared_memory())
    }

    #[cfg(unix)]
    pub fn open(descriptor: OwnedFd) -> Result<Self, crate::Failed<OwnedFd>> {
        Err(crate::Failed::returning(no_shared_memory(), descriptor))
    }

    pub fn bytes(&self) -> usize {
        match *self {}
    }

    pub fn absent_bytes(&self) -> usize {
        match *self {}
    }

    pub fn map(&self, _: &dyn OsCalls) -> Result<Pages> {
        match *self {}
    }
}

#[cfg(unix)]
impl AsFd for MemoryFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match *self {}
    }
}

#[cfg(unix)]
impl From<MemoryFile> for OwnedFd {
    fn from(memory: MemoryFile) -> Self {
        match memory {}
    }
}

#[cfg(unix)]
pub(crate) fn send_descriptor(_socket: BorrowedFd<'_>, _: BorrowedFd<'_>) -> Result<()> {
    Err(no_shared_memory())
}

#[cfg(unix)]
pub(crate) fn receive_descriptor(_socket: BorrowedFd<'_>) -> Result<OwnedFd> {
    Err(no_shared_memory())
}
