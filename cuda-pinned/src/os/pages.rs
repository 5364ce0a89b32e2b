//! Anonymous pages of our own on Linux: mapping, placing and advising them.

use std::{io, ptr};

use super::HUGE_PAGE;
use super::linux::{check, page_size, pointer};
use crate::error::{Error, Result};
use crate::runtime::Runtime;

/// A private, zeroed mapping. Only the pages from [`address`](Self::address) on are touched, so
/// the slack that aligns it costs address space and no memory.
pub(crate) struct Pages {
    base: usize,
    mapped: usize,
    address: usize,
}

impl Pages {
    pub fn map(runtime: &dyn Runtime, bytes: usize, align: usize) -> Result<Self> {
        let fail = |error| Error::from_io("mmap", error).with_bytes(bytes);
        let mapped = bytes.saturating_add(align.saturating_sub(page_size()));
        runtime.before_os_call("mmap").map_err(fail)?;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED` the kernel picks a range that nothing uses.
        let base = unsafe { libc::mmap(ptr::null_mut(), mapped, protection, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(fail(io::Error::last_os_error()));
        }
        let base = base.expose_provenance();
        Ok(Self {
            base,
            mapped,
            address: base.next_multiple_of(align),
        })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// Asks for frames on `node`. A full node spills over to the others.
    pub fn prefer_node(&self, runtime: &dyn Runtime, node: u32) -> io::Result<()> {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask = [0 as libc::c_ulong; 1024 / BITS];
        *mask
            .get_mut(node as usize / BITS)
            .ok_or(io::ErrorKind::InvalidInput)? = 1 << (node as usize % BITS);
        // The kernel reads one bit fewer than it is told.
        let told = mask.len() * BITS + 1;
        let mode = libc::MPOL_PREFERRED as usize;
        runtime.before_os_call("mbind")?;
        // SAFETY: the range is this mapping, and the kernel reads no more than `mask` holds.
        check(unsafe {
            libc::syscall(
                libc::SYS_mbind,
                self.base,
                self.mapped,
                mode,
                mask.as_ptr(),
                told,
                0usize,
            )
        })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and its owner has let go of it.
        unsafe { libc::munmap(pointer(self.base), self.mapped) };
    }
}

/// Asks for huge pages wherever a whole one fits in the range, so that its ends waste none.
pub(crate) fn advise_huge(runtime: &dyn Runtime, address: usize, bytes: usize) -> io::Result<()> {
    let start = address.next_multiple_of(HUGE_PAGE);
    let end = (address + bytes) / HUGE_PAGE * HUGE_PAGE;
    if start >= end {
        return Ok(());
    }
    runtime.before_os_call("madvise")?;
    // SAFETY: this advice changes neither the contents nor the protection of any page.
    check(unsafe { libc::madvise(pointer(start), end - start, libc::MADV_HUGEPAGE) })
}
