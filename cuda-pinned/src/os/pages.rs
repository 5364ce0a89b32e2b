//! Pages of our own on Linux: mapping, placing and advising them.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, mem, ptr};

use super::linux::{check, page_size, pointer};
use super::populate::populate_for_writing;
use super::{HUGE_PAGE, default_threads, process, team};
use crate::error::{Error, Result};
use crate::runtime::OsCalls;

/// From Linux 6.1. `libc` has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;

/// A zeroed mapping. Only the pages from [`address`](Self::address) on are touched, so the slack
/// that aligns it costs address space and no memory.
pub(crate) struct Pages {
    base: usize,
    mapped: usize,
    address: usize,
    bytes: usize,
    in_child: InChild,
}

/// What a forked child finds in a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
enum InChild {
    Copied,
    /// Zeroes in the ranges given to `skip_in_forks`, and a copy of the rest.
    PartlyCopied,
    Wiped,
    Shared,
}

impl Pages {
    /// Private pages, or ones that are `shared` with forked children.
    pub fn map(runtime: &dyn OsCalls, bytes: usize, align: usize, shared: bool) -> Result<Self> {
        let shared = shared.then_some((libc::MAP_ANONYMOUS, -1));
        Self::map_aligned(runtime, bytes, align, shared)
    }

    /// The first `bytes` of a file, shared with everyone else who maps it.
    pub(super) fn map_file(
        runtime: &dyn OsCalls,
        file: BorrowedFd<'_>,
        bytes: usize,
        align: usize,
    ) -> Result<Self> {
        Self::map_aligned(runtime, bytes, align, Some((0, file.as_raw_fd())))
    }

    /// `shared` gives the further flags and the descriptor of a shared mapping.
    fn map_aligned(
        runtime: &dyn OsCalls,
        bytes: usize,
        align: usize,
        shared: Option<(libc::c_int, libc::c_int)>,
    ) -> Result<Self> {
        const WRITABLE: libc::c_int = libc::PROT_READ | libc::PROT_WRITE;
        let fail = |error| Error::from_io("mmap", error).with_bytes(bytes);
        // A page or more is left over at the end. It keeps the kernel from merging advised ranges
        // of two mappings, which `copy_all_in_forks` would then need memory to split.
        let mapped = bytes.saturating_add(align.max(page_size()));
        runtime.before_os_call("mmap").map_err(fail)?;
        let protection = shared.map_or(WRITABLE, |_| libc::PROT_NONE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: without `MAP_FIXED` the kernel picks a range that nothing uses.
        let base = unsafe { libc::mmap(ptr::null_mut(), mapped, protection, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(fail(io::Error::last_os_error()));
        }
        let base = base.expose_provenance();
        let mut pages = Self {
            base,
            mapped,
            address: base.next_multiple_of(align),
            bytes,
            in_child: InChild::Copied,
        };
        if let Some((flags, file)) = shared {
            // Shared huge pages are aligned to the mapping's start, so the slack stays outside it.
            let flags = libc::MAP_SHARED | libc::MAP_FIXED | flags;
            // SAFETY: the range lies in the mapping that was just made, which nothing uses yet.
            let at = unsafe { libc::mmap(pointer(pages.address), bytes, WRITABLE, flags, file, 0) };
            if at == libc::MAP_FAILED {
                let error = io::Error::last_os_error();
                // The failure may have left a hole, and another thread may have mapped into it.
                mem::forget(pages);
                return Err(fail(error));
            }
            pages.in_child = InChild::Shared;
        }
        Ok(pages)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    /// Makes the huge pages that touching the mapping in parallel would not: shared ones, which
    /// most systems give only on request, and very large ones, which several threads would each
    /// allocate and clear. A refusal leaves small pages.
    ///
    /// # Safety
    /// Nothing uses the mapping yet, and it is aligned to a huge page.
    pub unsafe fn make_huge(
        &self,
        runtime: &dyn OsCalls,
        threads: Option<usize>,
    ) -> io::Result<()> {
        let (huge, shared) = (huge_page_size(), self.in_child == InChild::Shared);
        if shared {
            runtime.before_os_call("madvise")?;
        } else if huge <= HUGE_PAGE {
            return Ok(());
        }
        let refusal = std::sync::OnceLock::new();
        let threads = threads.unwrap_or_else(default_threads);
        team::for_each(runtime, self.bytes / huge, threads, |index| {
            let address = self.address + index * huge;
            // The kernel collapses no range that is empty.
            if let Err(error) = populate_for_writing(address..address + 1) {
                _ = refusal.set(error);
                return;
            }
            let start = pointer(address);
            // SAFETY: the range lies in the mapping, and keeps its contents.
            let collapse = || check(unsafe { libc::madvise(start, huge, MADV_COLLAPSE) });
            let again = |error: io::Error| match error.kind() {
                io::ErrorKind::WouldBlock => collapse(),
                _ => Err(error),
            };
            if shared && let Err(error) = collapse().or_else(again) {
                _ = refusal.set(error);
            }
        });
        refusal.into_inner().map_or(Ok(()), Err)
    }

    /// Gives every forked child zeroes in place of a copy. Shared pages are not copied anyway.
    ///
    /// # Safety
    /// No child relies on the contents.
    pub unsafe fn wipe_on_fork(&mut self, runtime: &dyn OsCalls) -> io::Result<()> {
        if self.in_child == InChild::Copied {
            runtime.before_os_call("madvise")?;
            let start = pointer(self.address);
            // SAFETY: the range lies in the mapping, and the caller answers for the children.
            check(unsafe { libc::madvise(start, self.bytes, libc::MADV_WIPEONFORK) })?;
            self.in_child = InChild::Wiped;
        }
        Ok(())
    }

    /// Gives forked children zeroes for the whole pages in `range`, if the system allows.
    ///
    /// # Safety
    /// The range lies in the mapping, and no part of it is used before that part has been given to
    /// [`copy_in_forks`](Self::copy_in_forks).
    pub unsafe fn skip_in_forks(&mut self, range: Range<usize>) {
        let page = page_size();
        let (start, end) = (range.start.next_multiple_of(page), range.end / page * page);
        if start >= end || matches!(self.in_child, InChild::Wiped | InChild::Shared) {
            return;
        }
        // SAFETY: the caller says that these pages are ours and unused.
        let done =
            check(unsafe { libc::madvise(pointer(start), end - start, libc::MADV_WIPEONFORK) });
        // A call that ran out of memory may have done a part.
        if matches!(
            done.map_err(|error| error.raw_os_error()),
            Ok(()) | Err(Some(libc::ENOMEM | libc::EAGAIN))
        ) {
            self.in_child = InChild::PartlyCopied;
        }
    }

    /// Undoes [`skip_in_forks`](Self::skip_in_forks) for every page that `range` touches.
    pub fn copy_in_forks(&mut self, range: Range<usize>) {
        if self.in_child == InChild::PartlyCopied && self.keep_on_fork(range).is_err() {
            self.copy_all_in_forks();
        }
    }

    /// Undoes every [`skip_in_forks`](Self::skip_in_forks).
    pub fn copy_all_in_forks(&mut self) {
        if self.in_child == InChild::PartlyCopied {
            // This only joins ranges, so the limit on their number cannot refuse it.
            if let Err(error) = self.keep_on_fork(self.address..self.address + self.bytes) {
                let what = "a forked child would find zeroes in a live buffer";
                process::abort(what, &Error::from_io("madvise", error));
            }
            self.in_child = InChild::Copied;
        }
    }

    fn keep_on_fork(&self, range: Range<usize>) -> io::Result<()> {
        assert!(self.address <= range.start && range.end <= self.address + self.bytes);
        let start = range.start - range.start % page_size();
        // SAFETY: the pages lie in the mapping, and this advice restores the default.
        check(unsafe { libc::madvise(pointer(start), range.end - start, libc::MADV_KEEPONFORK) })
    }

    /// Asks for frames on `node`. A full node spills over to the others.
    pub fn prefer_node(&self, runtime: &dyn OsCalls, node: u32) -> io::Result<()> {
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

/// The size of a transparent huge page: 2 MiB with 4 KiB pages, and 512 MiB with 64 KiB pages.
pub(crate) fn huge_page_size() -> usize {
    static SIZE: AtomicUsize = AtomicUsize::new(0);
    if SIZE.load(Ordering::Relaxed) == 0 {
        let told = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
        let size = huge_page_size_from(&told.unwrap_or_default(), page_size());
        SIZE.store(size, Ordering::Relaxed);
    }
    SIZE.load(Ordering::Relaxed)
}

/// Where the system does not tell, it is what one page of 8-byte table entries maps.
fn huge_page_size_from(told: &str, page: usize) -> usize {
    let size = told.trim().parse().ok();
    size.filter(|size: &usize| size.is_power_of_two())
        .unwrap_or(page / 8 * page)
}

/// Asks for huge pages wherever a whole one fits in the range, so that its ends waste none.
pub(crate) fn advise_huge(runtime: &dyn OsCalls, address: usize, bytes: usize) -> io::Result<()> {
    let huge = huge_page_size();
    let (start, end) = (
        address.next_multiple_of(huge),
        (address + bytes) / huge * huge,
    );
    if start >= end {
        return Ok(());
    }
    runtime.before_os_call("madvise")?;
    // SAFETY: this advice changes neither the contents nor the protection of any page.
    check(unsafe { libc::madvise(pointer(start), end - start, libc::MADV_HUGEPAGE) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Sim;

    #[test]
    fn the_huge_page_size_is_the_systems() {
        assert_eq!(huge_page_size_from("33554432\n", 4 << 10), 32 << 20);
        assert_eq!(huge_page_size_from("", 4 << 10), 2 << 20);
        assert_eq!(huge_page_size_from("0\n", 64 << 10), 512 << 20);
    }

    #[test]
    fn memory_that_is_wiped_for_good_stays_so() {
        let options = crate::AllocOptions {
            wipe_on_fork: true,
            ..Default::default()
        };
        let builder = crate::Pool::builder(&Sim::new().device(0).unwrap());
        let pool = builder.options(options).build().unwrap();
        let block = pool.alloc_from_slice(&[7u8]).unwrap();
        for _ in 0..2 {
            // SAFETY: the child reads one mapped byte and ends.
            unsafe {
                let (child, mut status) = (libc::fork(), -1);
                if child == 0 {
                    libc::_exit(block.as_ptr().read_volatile().into());
                }
                assert_eq!(
                    (libc::waitpid(child, &raw mut status, 0), status),
                    (child, 0)
                );
            }
        }
        assert_eq!(block[0], 7);
    }
}
