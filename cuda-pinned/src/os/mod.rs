//! Pages, NUMA, memory limits, the life of the process, and worker threads.

pub(crate) mod background;
pub(crate) mod backoff;
pub(crate) mod process;
pub(crate) mod racy;
pub(crate) mod team;

mod claim;
mod lazy;
#[cfg(target_os = "linux")]
mod limits;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
mod mappings;
#[cfg(target_os = "linux")]
mod memfd;
#[cfg(target_os = "linux")]
mod pages;
#[cfg(target_os = "linux")]
mod populate;
#[cfg(not(target_os = "linux"))]
mod portable;
#[cfg(target_os = "linux")]
mod socket;

use std::mem::MaybeUninit;
use std::num::NonZero;
use std::ptr;

pub(crate) use claim::{Claim, Room};
pub(crate) use lazy::Lazy;
#[cfg(target_os = "linux")]
pub(crate) use {limits::*, linux::*, memfd::*, pages::*, populate::*, socket::*};

#[cfg(not(target_os = "linux"))]
pub(crate) use portable::*;

use crate::runtime::OsCalls;

/// No supported platform has smaller pages.
pub(crate) const SMALL_PAGE: usize = 4 << 10;
/// The usual huge page, as a unit of work. Alignment and advice follow [`huge_page_size`].
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Faulting in this many bytes of small pages takes about as long as one huge page.
pub(crate) const SMALL_PAGES_STEP: usize = 512 << 10;

/// Linux maps this much of a cached file at each fault.
const FAULT_AROUND: usize = 64 << 10;

/// Page faults and copies stop scaling near this many threads.
const MOST_THREADS: usize = 16;
/// The most threads that can be asked for.
pub(crate) const THREAD_LIMIT: usize = 256;

/// The threads to use by default, from the caller's affinity mask and the cgroup's CPU quota.
pub(crate) fn default_threads() -> usize {
    std::thread::available_parallelism()
        .map_or(1, NonZero::get)
        .min(MOST_THREADS)
}

/// Runs `work(start, bytes)` over a range in parallel. No two calls share a whole huge page.
fn for_each_huge_page(
    runtime: &dyn OsCalls,
    (address, bytes): (usize, usize),
    threads: Option<usize>,
    work: impl Fn(usize, usize) + Sync,
) {
    if bytes <= HUGE_PAGE {
        return work(address, bytes);
    }
    let base = address - address % HUGE_PAGE;
    let end = address + bytes;
    // What is left after the last whole huge page is small pages, at three times the cost.
    let (whole, rest) = ((end - base) / HUGE_PAGE, (end - base) % HUGE_PAGE);
    let parts = rest.div_ceil(SMALL_PAGES_STEP);
    team::for_each(
        runtime,
        whole + parts,
        threads.unwrap_or_else(default_threads),
        |index| {
            let (from, step) = match index.checked_sub(whole) {
                None => (base + index * HUGE_PAGE, HUGE_PAGE),
                Some(part) => (end - rest + part * SMALL_PAGES_STEP, SMALL_PAGES_STEP),
            };
            let start = address.max(from);
            work(start, end.min(from + step) - start);
        },
    );
}

/// The address of one byte in each page of a range.
fn one_byte_per_page(start: usize, bytes: usize) -> impl Iterator<Item = *mut MaybeUninit<u8>> {
    (start - start % SMALL_PAGE..start + bytes)
        .step_by(SMALL_PAGE)
        .map(move |page| page.max(start))
        .filter(move |&at| at < start + bytes)
        .map(ptr::with_exposed_provenance_mut)
}

/// Faults a range in from several threads, by writing a zero into each page.
///
/// # Safety
/// The caller has the range to itself, and may write it.
pub(crate) unsafe fn fault_in(
    runtime: &dyn OsCalls,
    address: usize,
    bytes: usize,
    threads: Option<usize>,
) {
    for_each_huge_page(runtime, (address, bytes), threads, |start, bytes| {
        for byte in one_byte_per_page(start, bytes) {
            // SAFETY: the byte lies in the caller's range.
            unsafe { byte.write_volatile(MaybeUninit::new(0)) };
        }
    });
}

/// Has the pages of a range mapped, if they are a file's. Otherwise it costs a few cache misses.
///
/// # Safety
/// The range may be read, and nothing writes it.
pub(crate) unsafe fn fault_in_to_read(address: usize, bytes: usize) {
    for at in (address..address + bytes).step_by(FAULT_AROUND) {
        // SAFETY: the byte lies in the caller's range.
        unsafe { ptr::with_exposed_provenance::<MaybeUninit<u8>>(at).read_volatile() };
    }
}

/// Zeroes a range from several threads.
///
/// # Safety
/// As [`fault_in`].
pub(crate) unsafe fn zero(runtime: &dyn OsCalls, address: usize, bytes: usize) {
    for_each_huge_page(runtime, (address, bytes), None, |start, bytes| {
        // SAFETY: the piece lies in the caller's range.
        unsafe { ptr::with_exposed_provenance_mut::<u8>(start).write_bytes(0, bytes) };
    });
}

/// `memcpy` from several threads.
///
/// # Safety
/// As [`ptr::copy_nonoverlapping`].
pub(crate) unsafe fn copy(runtime: &dyn OsCalls, from: usize, to: usize, bytes: usize) {
    for_each_huge_page(runtime, (to, bytes), None, |start, bytes| {
        let source = ptr::with_exposed_provenance::<u8>(from + (start - to));
        // SAFETY: the piece lies at the same offset in both of the caller's ranges.
        unsafe { source.copy_to_nonoverlapping(ptr::with_exposed_provenance_mut(start), bytes) };
    });
}
