//! Making pages ready for a pin without changing their bytes, on Linux.
//!
//! The kernel does all the touching. A page that a file cannot supply is then an error, where a
//! load or a store of ours would die of `SIGBUS`.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use super::linux::{check, is_own, page_size, pointer};
use super::{for_each_huge_page, huge_page_size, mappings};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::OsCalls;

/// Gives each page of a writable range the frame that a write would, and keeps its contents.
///
/// # Safety
/// The caller has the range to itself, and may write it.
pub(crate) unsafe fn unshare(runtime: &dyn OsCalls, address: usize, bytes: usize) -> Result<()> {
    populate_in_parallel(runtime, (address, bytes), None).map_err(|error| no_page(error, bytes))
}

/// Gives every page of a shared mapping a frame. Others may read and write it meanwhile.
pub(crate) fn populate_shared(
    runtime: &dyn OsCalls,
    (address, bytes): (usize, usize),
    threads: Option<usize>,
) -> Result<()> {
    populate_in_parallel(runtime, (address, bytes), threads).map_err(|error| {
        // A load or a store would have raised `SIGBUS`, as under strict overcommit.
        let error = match error.raw_os_error() {
            Some(libc::EFAULT) => io::Error::new(
                io::ErrorKind::OutOfMemory,
                "the system refuses more shared pages; free some memory or ask for less",
            ),
            _ => error,
        };
        Error::from_io("madvise", error).with_bytes(bytes)
    })
}

fn populate_in_parallel(
    runtime: &dyn OsCalls,
    range: (usize, usize),
    threads: Option<usize>,
) -> io::Result<()> {
    let failure = OnceLock::new();
    for_each_huge_page(runtime, range, threads, |start, bytes| {
        if failure.get().is_none()
            && let Err(error) = populate_for_writing(start..start + bytes)
        {
            _ = failure.set(error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Faults the pages in as writes would, and changes no byte.
pub(super) fn populate_for_writing(range: Range<usize>) -> io::Result<()> {
    populate(&range, libc::MADV_POPULATE_WRITE).unwrap_or_else(|| write_each_page(range))
}

/// Reads in the pages of files, and sees to it that a read-only pin of the range will return.
///
/// Such a pin must copy each page of a private mapping of a file. If it finds a huge page there,
/// the kernel unmaps that, maps it again, and so on for ever. It cannot once one page of that
/// stretch has been copied, which this brings about.
///
/// # Safety
/// The range is mapped, and nothing writes it.
pub(crate) unsafe fn prepare_to_read(
    runtime: &dyn OsCalls,
    address: usize,
    bytes: usize,
) -> Result<()> {
    let range = address..address + bytes;
    if looks_anonymous(&range) {
        return Ok(());
    }
    let mappings = mappings::overlapping(range.clone());
    for mapping in mappings.iter().filter(|mapping| mapping.of_file) {
        let part = range.start.max(mapping.range.start)..range.end.min(mapping.range.end);
        let populated = populate(&part, libc::MADV_POPULATE_READ).unwrap_or(Ok(()));
        populated.map_err(|error| no_page(error, bytes))?;
        if !mapping.private {
            continue;
        }
        let span = huge_page_size();
        let whole = mapping.range.start.next_multiple_of(span)..mapping.range.end / span * span;
        let at_risk = Vec::from_iter(one_per_table(&part).filter(|at| whole.contains(at)));
        // SAFETY: the addresses lie in the caller's range, in a private mapping.
        if let Err(error) = unsafe { copy_pages(runtime, &at_risk) }
            && (mappings::in_detail(part).iter()).any(|mapping| mapping.huge_file_pages)
        {
            let message = format!(
                "cannot pin {bytes} bytes of a private mapping of a file read-only: the kernel \
                 would hang on its huge pages, and /proc/self/mem cannot split them ({error}); \
                 map the file shared, as `Mmap::map` does, or upload it with a `Stager`"
            );
            return Err(Error::new(ErrorKind::Unsupported, message).with_bytes(bytes));
        }
    }
    Ok(())
}

/// The range's first address under each page table, or under the huge page that takes its place.
fn one_per_table(range: &Range<usize>) -> impl Iterator<Item = usize> {
    let (start, span) = (range.start, huge_page_size());
    (start - start % span..range.end)
        .step_by(span)
        .map(move |at| at.max(start))
}

/// Whether each page table has a page of the process's own, which rules out a file's huge page.
/// It spares the heap a reading of the list of mappings, which can take longer than the pin.
fn looks_anonymous(range: &Range<usize>) -> bool {
    File::open("/proc/self/pagemap").is_ok_and(|pagemap| {
        one_per_table(range).all(|at| {
            let mut entry = [0; size_of::<u64>()];
            let offset = (at / page_size() * entry.len()) as u64;
            pagemap.read_exact_at(&mut entry, offset).is_ok() && is_own(u64::from_ne_bytes(entry))
        })
    })
}

/// Has the kernel copy the page at each address, by writing a byte back as a debugger would.
/// That works on a read-only mapping too, and changes neither its protection nor the file.
///
/// # Safety
/// Each address lies in a private mapping, and nothing writes its byte.
unsafe fn copy_pages(runtime: &dyn OsCalls, addresses: &[usize]) -> io::Result<()> {
    if addresses.is_empty() {
        return Ok(());
    }
    runtime.before_os_call("pwrite")?;
    let memory = File::options()
        .read(true)
        .write(true)
        .open("/proc/self/mem")?;
    addresses.iter().try_for_each(|&at| {
        let mut byte = [0];
        memory.read_exact_at(&mut byte, at as u64)?;
        memory.write_all_at(&byte, at as u64)
    })
}

/// `None` if the kernel does not take the advice, as before Linux 5.14.
fn populate(range: &Range<usize>, advice: libc::c_int) -> Option<io::Result<()>> {
    let start = range.start - range.start % page_size();
    // SAFETY: populating changes neither the contents nor the protection of any page.
    let result = check(unsafe { libc::madvise(pointer(start), range.end - start, advice) });
    match result.as_ref().map_err(io::Error::raw_os_error) {
        Ok(()) | Err(Some(libc::EFAULT | libc::ENOMEM | libc::EHWPOISON)) => Some(result),
        Err(_) => None,
    }
}

/// Has the kernel add zero to a word of each page, which any Linux can do.
fn write_each_page(range: Range<usize>) -> io::Result<()> {
    // Sleepers on the word are woken if the comparison holds. They must expect that anyway.
    let add_zero = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, 0x7ab);
    let (call, unused) = (libc::FUTEX_WAKE_OP | libc::FUTEX_PRIVATE_FLAG, 0u32);
    for page in (range.start - range.start % page_size()..range.end).step_by(page_size()) {
        let word = pointer(page.max(range.start) & !3);
        // SAFETY: the addition is atomic and changes no bit, and the kernel checks the address.
        let status = unsafe {
            libc::syscall(
                libc::SYS_futex,
                &raw const unused,
                call,
                0,
                0usize,
                word,
                add_zero,
            )
        };
        check(status.min(0))?;
    }
    Ok(())
}

fn no_page(error: io::Error, bytes: usize) -> Error {
    let error = match error.raw_os_error() {
        Some(libc::EFAULT) => io::Error::other(
            "a page of the mapping cannot be had: its file is too short or unreadable, or its \
             file system or the hugetlb reserve is full; make room there or map less",
        ),
        _ => error,
    };
    Error::from_io("madvise", error).with_bytes(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_the_advice_pages_are_still_copied_and_a_missing_one_is_an_error() {
        let (file, page) = (tempfile::tempfile().unwrap(), page_size());
        file.write_all_at(&vec![7; 3 * page], 0).unwrap();
        // SAFETY: the file has no name, and the page past its end is never read.
        let mapping = unsafe { memmap2::MmapOptions::new().len(4 * page).map_copy(&file) }.unwrap();
        let start = mapping.as_ptr().expose_provenance();
        write_each_page(start + 5..start + 2 * page + 1).unwrap();
        file.write_all_at(&vec![8; 3 * page], 0).unwrap();
        assert!(mapping[..3 * page].iter().all(|&byte| byte == 7));
        let error = write_each_page(start..start + 4 * page).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EFAULT));
    }
}
