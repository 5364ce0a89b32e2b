//! What Linux adds: kinds of mapping, huge pages, and limits on memory.

use std::path::Path;
use std::ptr::{self, NonNull};
use std::{fs, io};

use cuda_pinned::sim::Failure;
use cuda_pinned::{
    AllocOptions, CudaError, ErrorKind, Exclusive, HostInfo, RegisterFlags, StableMemory, alloc,
    register,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{PAGE, is_pinned, kind, read, refused, setup, sim};
use crate::harness::{Outcome, skip};
use crate::memory::raw_calls::{Registration, code};

cases![
    both(a_range_with_a_hole_is_invalid).own_process(),
    both(a_read_only_mapping_needs_the_flag),
    both(shared_memory_can_be_registered).seconds(20),
    both(the_memlock_limit_does_not_stop_pinning).own_process(),
    both(a_constant_can_be_pinned_and_uploaded),
    sim(only_whole_huge_pages_are_asked_for),
    both(shared_pages_are_huge_where_the_system_allows),
    sim(refused_advice_placement_and_threads_cost_nothing).own_process(),
    sim(a_refused_mapping_is_an_error_or_falls_back),
    both(a_missing_numa_node_is_refused),
    sim(a_request_beyond_free_memory_is_refused_before_any_call),
    sim(untouched_pages_beyond_free_memory_are_not_registered),
];

const HUGE: usize = 2 << 20;
const WRITABLE: i32 = libc::PROT_READ | libc::PROT_WRITE;

struct Mapping(*mut u8, usize);

impl Mapping {
    fn new(bytes: usize, protection: i32, flags: i32) -> io::Result<Self> {
        let flags = flags | libc::MAP_ANONYMOUS;
        // SAFETY: the kernel picks a range that nothing uses.
        match unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start.cast(), bytes)),
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping.
        unsafe { libc::munmap(self.0.cast(), self.1) };
    }
}

// SAFETY: the mapping is this value's alone, and those that are passed as owners are writable.
unsafe impl StableMemory for Mapping {
    type Item = u8;
    type Access = Exclusive;

    fn memory(&mut self) -> NonNull<[u8]> {
        NonNull::new(ptr::slice_from_raw_parts_mut(self.0, self.1)).expect("a mapping is not null")
    }
}

fn a_range_with_a_hole_is_invalid(rig: &Rig) -> Outcome {
    const PART: usize = 64 << 10;
    // Never unmapped whole, since something else may move into the hole.
    let mapping = std::mem::ManuallyDrop::new(Mapping::new(3 * PART, WRITABLE, libc::MAP_PRIVATE)?);
    // SAFETY: the middle of our own mapping goes, and the registration is refused.
    let result = unsafe {
        libc::munmap(mapping.0.add(PART).cast(), PART);
        Registration::new(rig, mapping.0, mapping.1, RegisterFlags::empty())
    };
    assert_eq!(code(result), CudaError::InvalidValue);
    Ok(())
}

fn a_read_only_mapping_needs_the_flag(rig: &Rig) -> Outcome {
    let mapping = Mapping::new(16 * PAGE, libc::PROT_READ, libc::MAP_PRIVATE)?;
    // SAFETY: the mapping outlives the registrations.
    let pin = |flags| unsafe { Registration::new(rig, mapping.0, mapping.1, flags) };
    assert_eq!(code(pin(RegisterFlags::empty())), CudaError::InvalidValue);
    let _pinned = pin(RegisterFlags::READ_ONLY)?;
    assert!(is_pinned(rig, mapping.0)?);
    Ok(())
}

fn shared_memory_can_be_registered(rig: &Rig) -> Outcome {
    let mapping = Mapping::new(16 * PAGE, WRITABLE, libc::MAP_SHARED)?;
    let pinned = register(rig.device(), mapping)?;
    assert!(is_pinned(rig, &pinned[0])?);
    Ok(())
}

fn the_memlock_limit_does_not_stop_pinning(rig: &Rig) -> Outcome {
    let limit = libc::rlimit {
        rlim_cur: 64 << 10,
        rlim_max: 64 << 10,
    };
    // SAFETY: the call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_MEMLOCK, &limit) }, 0);
    assert!(is_pinned(rig, &alloc::<u8>(rig.device(), 2 * HUGE)?[HUGE])?);
    Ok(())
}

fn a_constant_can_be_pinned_and_uploaded(rig: &Rig) -> Outcome {
    static TABLE: [u32; crate::fixture::LEN] = [9; crate::fixture::LEN];
    let (stream, _host, dev) = setup(rig)?;
    cuda_pinned::with_registered(rig.device(), &TABLE, RegisterFlags::default(), |table| {
        stream.scope(|s| s.upload(table, &dev))
    })??;
    assert_eq!(read(&stream, &dev)?, TABLE);
    Ok(())
}

fn huge_page() -> usize {
    let told = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size");
    told.map_or(HUGE, |size| size.trim().parse().unwrap())
}

/// Whether the kernel was asked for huge pages at this byte.
fn is_advised(byte: &u8) -> io::Result<bool> {
    Ok(mapping_field(byte, "VmFlags:")?.contains(" hg"))
}

/// What the kernel says of the mapping that holds this byte.
fn mapping_field(byte: &u8, name: &str) -> io::Result<String> {
    let (maps, address) = (
        fs::read_to_string("/proc/self/smaps")?,
        ptr::from_ref(byte).addr(),
    );
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let hex = |text| usize::from_str_radix(text, 16).ok();
        Some((hex(start)?..hex(end)?).contains(&address))
    };
    let mut lines = maps.lines().skip_while(|line| holds(line) != Some(true));
    let field = lines.find_map(|line| line.strip_prefix(name));
    Ok(field.unwrap_or_default().into())
}

fn only_whole_huge_pages_are_asked_for(rig: &Rig) -> Outcome {
    let huge = huge_page();
    let small = alloc::<u8>(rig.device(), huge - 1)?;
    let declined = AllocOptions::new()
        .huge_pages(false)
        .alloc::<u8>(rig.device(), huge)?;
    assert_eq!(sim(rig).calls("madvise"), 0);
    let large = alloc::<u8>(rig.device(), huge + 1)?;
    assert_eq!(
        (large.as_ptr().addr() % huge, sim(rig).calls("madvise")),
        (0, 1)
    );
    assert!(is_advised(&large[0])? || !HostInfo::read().huge_pages);
    assert!(!is_advised(&large[huge])? && !is_advised(&small[0])? && !is_advised(&declined[0])?);
    let report = sim(rig).report();
    assert_eq!((report.registrations, report.pinned_bytes), (3, 3 * huge));
    Ok(())
}

fn shared_pages_are_huge_where_the_system_allows(rig: &Rig) -> Outcome {
    const MADV_COLLAPSE: i32 = 25;
    let (huge, options) = (huge_page(), AllocOptions::new().shared_across_fork(true));
    let buffer = options.alloc::<u8>(rig.device(), 2 * huge + 1)?;
    assert!(mapping_field(&buffer[0], "VmFlags:")?.contains(" sh"));
    let mapped = mapping_field(&buffer[0], "ShmemPmdMapped:")?;
    let room = Mapping::new(2 * huge, libc::PROT_NONE, libc::MAP_PRIVATE)?;
    // SAFETY: an aligned part of our own mapping is replaced, and written only if that worked.
    let allowed = unsafe {
        let start = room.0.add(room.0.align_offset(huge)).cast();
        let flags = libc::MAP_SHARED | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        assert_eq!(libc::mmap(start, huge, WRITABLE, flags, -1, 0), start);
        start.cast::<u8>().write_volatile(0);
        libc::madvise(start, huge, MADV_COLLAPSE) == 0
    };
    if !allowed {
        return skip("this system gives shared memory no huge pages");
    }
    assert_ne!(mapped.trim(), "0 kB");
    Ok(())
}

// In its own process, so that the worker threads have not been started.
fn refused_advice_placement_and_threads_cost_nothing(rig: &Rig) -> Outcome {
    for call in ["pthread_create", "madvise", "mbind"] {
        let injected = sim(rig).inject(Failure::of(call).for_good().os_error(libc::EPERM));
        let options = AllocOptions::new().numa_node(0).threads(4);
        for options in [options.clone(), options.shared_across_fork(true)] {
            let host = options.alloc::<u64>(rig.device(), huge_page() / 2)?;
            assert!(injected.fired(), "{call}");
            assert!(host.iter().all(|&word| word == 0));
            assert_eq!(sim(rig).report().registrations, 1);
        }
    }
    Ok(())
}

fn a_refused_mapping_is_an_error_or_falls_back(rig: &Rig) -> Outcome {
    sim(rig).inject(Failure::of("mmap").os_error(libc::ENOMEM));
    let error = alloc::<u8>(rig.device(), 100).unwrap_err();
    assert_eq!(
        (error.kind(), error.call()),
        (ErrorKind::OutOfMemory, Some("mmap"))
    );
    sim(rig).inject(Failure::of("mmap").os_error(libc::EPERM));
    let host = alloc::<u8>(rig.device(), 100)?;
    assert_eq!(
        (&host[..], sim(rig).report().host_allocations),
        (&[0; 100][..], 1)
    );
    Ok(())
}

fn a_missing_numa_node_is_refused(rig: &Rig) -> Outcome {
    let result = AllocOptions::new()
        .numa_node(u32::MAX)
        .alloc::<u8>(rig.device(), 1);
    if Path::new("/sys/devices/system/node").is_dir() {
        assert_eq!(kind(result), ErrorKind::InvalidArgument);
    } else {
        assert_eq!(result?[..], [0]);
    }
    Ok(())
}

fn beyond_free_memory() -> Result<usize, &'static str> {
    let free = HostInfo::read()
        .available_bytes
        .ok_or("the system names no limit")?;
    Ok(2 * free + (64 << 30))
}

fn a_request_beyond_free_memory_is_refused_before_any_call(rig: &Rig) -> Outcome {
    let before = sim(rig).total_calls();
    let error = alloc::<u8>(rig.device(), beyond_free_memory()?).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("leaves"), "{error}");
    assert_eq!(sim(rig).total_calls(), before);
    Ok(())
}

fn untouched_pages_beyond_free_memory_are_not_registered(rig: &Rig) -> Outcome {
    let flags = libc::MAP_PRIVATE | libc::MAP_NORESERVE;
    let mapping = Mapping::new(beyond_free_memory()?, WRITABLE, flags)?;
    refused(register(rig.device(), mapping), ErrorKind::OutOfMemory);
    assert_eq!(sim(rig).calls("cudaHostRegister"), 0);
    Ok(())
}
