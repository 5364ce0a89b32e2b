//! What Linux says of pages, mappings and NUMA nodes.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io, ptr};

use super::mappings::{self, Mapping};

pub(crate) fn page_size() -> usize {
    // SAFETY: `sysconf` takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

pub(super) fn pointer(address: usize) -> *mut libc::c_void {
    ptr::with_exposed_provenance_mut(address)
}

pub(super) fn check(status: impl Into<libc::c_long>) -> io::Result<()> {
    if status.into() == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Whether the page of an address is in memory. It is not if nothing is mapped there.
pub(crate) fn is_resident(address: usize) -> bool {
    let (start, mut resident) = (address - address % page_size(), 0u8);
    // SAFETY: the length is within one page, for which the kernel writes one byte.
    unsafe { libc::mincore(pointer(start), 1, &raw mut resident) == 0 && resident & 1 == 1 }
}

/// How much of a mapped range would take new frames of ordinary memory when pinned. What cannot be
/// told counts as resident, and is left for the driver to refuse.
pub(crate) fn absent_bytes(address: usize, bytes: usize) -> usize {
    const WINDOW: usize = 4096;
    let (page, end) = (page_size(), address + bytes);
    let pagemap = fs::File::open("/proc/self/pagemap").ok();
    let mappings = mappings::in_detail(address..end);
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
            let mapping = mappings.get(mappings.partition_point(|mapping| mapping.range.end <= at));
            let is = |quality: fn(&Mapping) -> bool| {
                mapping.is_some_and(|mapping| mapping.range.contains(&at) && quality(mapping))
            };
            // hugetlb pages come from a reserve of their own, which free memory leaves out.
            if is(|mapping| mapping.hugetlb) {
                continue;
            }
            // `mincore` also counts the zero page, and others that a pin would have to copy.
            let borrowed = known && is(|mapping| mapping.private) && !is_own(entry);
            absent += usize::from(resident[index] & 1 == 0 || borrowed);
        }
    }
    absent * page
}

/// Whether an entry of `pagemap` is of an anonymous frame that no other process maps.
pub(super) fn is_own(entry: u64) -> bool {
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
    use crate::os::HUGE_PAGE;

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
    fn nor_has_a_page_of_a_private_read_only_mapping_of_a_file() {
        let (file, page) = (tempfile::tempfile().unwrap(), page_size());
        file.write_all_at(&vec![1; 4 * page], 0).unwrap();
        // SAFETY: the file has no name, so nothing else changes it.
        let mapping = unsafe { memmap2::MmapOptions::new().map_copy_read_only(&file) }.unwrap();
        let can_tell = fs::File::open("/proc/self/pagemap").is_ok();
        let absent = absent_bytes(mapping.as_ptr().expose_provenance(), 4 * page);
        assert_eq!(absent / page, if can_tell { 4 } else { 0 });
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
