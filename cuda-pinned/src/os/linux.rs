//! Anonymous pages, transparent huge pages and NUMA placement on Linux.

use std::path::Path;
use std::{fs, io, ptr};

use super::HUGE_PAGE;
use crate::error::{Error, Result};
use crate::runtime::Runtime;

fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn pointer(address: usize) -> *mut libc::c_void {
    ptr::with_exposed_provenance_mut(address)
}

fn check(status: impl Into<libc::c_long>) -> io::Result<()> {
    if status.into() == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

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

/// How much of a mapped range is not resident. What cannot be told counts as resident, and is
/// left for the driver to refuse.
pub(crate) fn absent_bytes(address: usize, bytes: usize) -> usize {
    let page = page_size();
    let mut resident = [0u8; 4096];
    let window = resident.len() * page;
    let end = address + bytes;
    let mut absent = 0;
    for start in (address - address % page..end).step_by(window) {
        let length = window.min(end - start);
        // SAFETY: the kernel writes a byte for each page of `length`, and `resident` has as many.
        if unsafe { libc::mincore(pointer(start), length, resident.as_mut_ptr()) } != 0 {
            break;
        }
        absent += resident[..length.div_ceil(page)]
            .iter()
            .filter(|&&page| page & 1 == 0)
            .count();
    }
    absent * page
}

/// The file holds -1, which does not parse, where the firmware names no node.
pub(crate) fn node_of_pci_device(pci_address: &str) -> Option<u32> {
    let path = format!("/sys/bus/pci/devices/{pci_address}/numa_node");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Whether the system lists its NUMA nodes, and `node` is not among them.
pub(crate) fn node_is_absent(node: u32) -> bool {
    let nodes = Path::new("/sys/devices/system/node");
    nodes.is_dir() && !nodes.join(format!("node{node}")).exists()
}

pub(crate) fn huge_pages_enabled() -> bool {
    fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|modes| !modes.contains("[never]"))
}
