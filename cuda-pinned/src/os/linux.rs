//! Anonymous pages, transparent huge pages and NUMA placement on Linux.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io, ptr};

use super::HUGE_PAGE;
use crate::error::{Error, Result};
use crate::runtime::Runtime;

pub(crate) fn page_size() -> usize {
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

/// How much of a mapped range would take new frames when pinned. What cannot be told counts as
/// resident, and is left for the driver to refuse.
pub(crate) fn absent_bytes(address: usize, bytes: usize) -> usize {
    const WINDOW: usize = 4096;
    let (page, end) = (page_size(), address + bytes);
    let (pagemap, private) = (fs::File::open("/proc/self/pagemap").ok(), private_ranges());
    let (mut resident, mut entries) = ([0u8; WINDOW], vec![0u64; WINDOW]);
    let mut absent = 0;
    for start in (address - address % page..end).step_by(WINDOW * page) {
        let length = (WINDOW * page).min(end - start);
        // SAFETY: the kernel writes a byte for each page of `length`, and `resident` has as many.
        if unsafe { libc::mincore(pointer(start), length, resident.as_mut_ptr()) } != 0 {
            break;
        }
        let entries = &mut entries[..length.div_ceil(page)];
        let offset = (start / page * size_of::<u64>()) as u64;
        let mut read =
            |file: &fs::File| file.read_exact_at(bytemuck::cast_slice_mut(entries), offset);
        let known = pagemap.as_ref().is_some_and(|file| read(file).is_ok());
        for (index, &entry) in entries.iter().enumerate() {
            let at = start + index * page;
            let range = private.get(private.partition_point(|range| range.end <= at));
            // `mincore` also counts the zero page, and others that a pin would have to copy.
            let borrowed =
                known && range.is_some_and(|range| range.contains(&at)) && !is_own(entry);
            absent += usize::from(resident[index] & 1 == 0 || borrowed);
        }
    }
    absent * page
}

/// The process's private, writable mappings, in order.
fn private_ranges() -> Vec<Range<usize>> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let number = |hex| usize::from_str_radix(hex, 16).ok();
        matches!(rest.as_bytes(), [_, b'w', _, b'p', ..]).then_some(number(start)?..number(end)?)
    };
    String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(range)
        .collect()
}

/// Whether an entry of `pagemap` is of an anonymous frame that no other process maps.
fn is_own(entry: u64) -> bool {
    const PRESENT: u64 = 1 << 63;
    const FILE_OR_SHARED: u64 = 1 << 61;
    const EXCLUSIVE: u64 = 1 << 56;
    entry & (PRESENT | FILE_OR_SHARED | EXCLUSIVE) == PRESENT | EXCLUSIVE
}

/// Whether this thread has a NUMA policy of its own, as under `numactl`.
pub(crate) fn has_memory_policy() -> bool {
    let mut mode = libc::MPOL_DEFAULT;
    // SAFETY: with no mask and no flags, the kernel writes `mode` alone.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut mode,
            0usize,
            0usize,
            0usize,
            0usize,
        )
    };
    mode != libc::MPOL_DEFAULT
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_was_only_read_has_no_frame_of_its_own() {
        let page = page_size();
        let mut mapping = memmap2::MmapMut::map_anon(8 * page).unwrap();
        // SAFETY: the byte lies in the mapping.
        (0..5).for_each(|n| _ = unsafe { mapping.as_ptr().add(n * page).read_volatile() });
        (0..2).for_each(|n| mapping[n * page] = 1);
        let can_tell = fs::File::open("/proc/self/pagemap").is_ok();
        let absent = absent_bytes(mapping.as_mut_ptr().expose_provenance(), 8 * page);
        assert_eq!(absent / page, if can_tell { 6 } else { 3 });
    }

    #[test]
    fn nor_has_a_huge_page_that_was_only_read() {
        let mapping = memmap2::MmapMut::map_anon(2 * HUGE_PAGE).unwrap();
        _ = mapping.advise(memmap2::Advice::HugePage);
        let start = mapping
            .as_ptr()
            .expose_provenance()
            .next_multiple_of(HUGE_PAGE);
        // SAFETY: the byte lies in the mapping.
        unsafe { pointer(start).cast::<u8>().read_volatile() };
        let can_tell = fs::File::open("/proc/self/pagemap").is_ok();
        assert_eq!(absent_bytes(start, page_size()) > 0, can_tell);
    }

    #[test]
    fn a_threads_own_numa_policy_is_noticed() {
        let on_a_new_thread = std::thread::spawn(|| {
            let set = |mode: libc::c_int| {
                // SAFETY: neither mode that is used here reads a mask.
                unsafe {
                    libc::syscall(libc::SYS_set_mempolicy, mode as usize, 0usize, 0usize) == 0
                }
            };
            assert_eq!(set(libc::MPOL_LOCAL), has_memory_policy());
            set(libc::MPOL_DEFAULT);
            assert!(!has_memory_policy());
        });
        on_a_new_thread.join().unwrap();
    }
}
