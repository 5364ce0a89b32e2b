//! The C calls through `raw`, whose results hold the simulator to the GPU's.

use std::ptr;

use cuda_pinned::sim::Failure;
use cuda_pinned::{
    AllocFlags, CudaError, DeviceBuf, ErrorKind, MemoryKind, RegisterFlags, Result, Stream, query,
    raw,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{PAGE, Pages, is_pinned, read, sim};
use crate::harness::Outcome;

cases![
    both(zero_bytes_give_null_and_null_can_be_freed),
    both(an_absurd_size_is_out_of_memory),
    both(freeing_a_block_twice_is_invalid),
    both(only_the_start_of_a_block_can_be_freed),
    both(any_overlap_is_already_registered),
    both(disjoint_bytes_of_one_page_register_apart),
    both(bad_registrations_are_invalid),
    both(unregistering_twice_is_not_registered),
    both(only_the_start_of_a_registration_can_be_unregistered),
    both(a_copy_into_a_read_only_registration_is_invalid),
    both(a_copy_may_run_into_a_registration_but_not_out_of_one),
    both(a_query_tells_the_kinds_of_memory_apart),
    sim(a_query_works_where_a_registration_has_no_flags),
    both(allocated_memory_keeps_its_flags),
    sim(a_registration_that_is_too_large_says_what_to_do),
];

#[track_caller]
pub fn code<T: std::fmt::Debug>(result: Result<T>) -> CudaError {
    result.unwrap_err().cuda().expect("CUDA was to refuse")
}

/// Keeps `bytes` at `start` registered through `raw` until it is dropped.
pub struct Registration<'a>(&'a Rig, *mut u8);

impl<'a> Registration<'a> {
    /// # Safety
    /// The range outlives the result, and no work uses it when that is dropped.
    pub unsafe fn new(
        rig: &'a Rig,
        start: *mut u8,
        bytes: usize,
        flags: RegisterFlags,
    ) -> Result<Self> {
        // SAFETY: the caller keeps the range mapped.
        unsafe { raw::register(rig.device(), start, bytes, flags) }.map(|()| Self(rig, start))
    }

    /// # Safety
    /// As [`new`](Self::new).
    pub unsafe fn of(rig: &'a Rig, range: &mut [u8]) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Self::new(
                rig,
                range.as_mut_ptr(),
                range.len(),
                RegisterFlags::PORTABLE,
            )
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        // SAFETY: this made the registration, and its work has ended.
        let result = unsafe { raw::unregister(self.0.device(), self.1) };
        assert!(result.is_ok() || std::thread::panicking(), "{result:?}");
    }
}

impl std::fmt::Debug for Registration<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.1.fmt(f)
    }
}

fn zero_bytes_give_null_and_null_can_be_freed(rig: &Rig) -> Outcome {
    // SAFETY: no memory is involved.
    unsafe {
        assert!(raw::alloc(rig.device(), 0, AllocFlags::PORTABLE)?.is_null());
        Ok(raw::free(rig.device(), ptr::null_mut())?)
    }
}

fn an_absurd_size_is_out_of_memory(rig: &Rig) -> Outcome {
    for bytes in [1 << 50, usize::MAX] {
        // SAFETY: the call gives no memory.
        let error = unsafe { raw::alloc(rig.device(), bytes, AllocFlags::PORTABLE) }.unwrap_err();
        assert_eq!(error.cuda(), Some(CudaError::MemoryAllocation));
        assert_eq!(error.kind(), ErrorKind::OutOfMemory);
        assert_eq!(
            (error.call(), error.bytes()),
            (Some("cudaHostAlloc"), Some(bytes))
        );
        assert!(error.to_string().contains("ask for less"), "{error}");
    }
    Ok(())
}

fn freeing_a_block_twice_is_invalid(rig: &Rig) -> Outcome {
    // SAFETY: the block is ours, and nothing is allocated between the two frees.
    unsafe {
        let block = raw::alloc(rig.device(), 72, AllocFlags::PORTABLE)?;
        block.write_bytes(1, 72);
        raw::free(rig.device(), block)?;
        assert_eq!(
            code(raw::free(rig.device(), block)),
            CudaError::InvalidValue
        );
    }
    Ok(())
}

fn only_the_start_of_a_block_can_be_freed(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (mut heap, dev) = (vec![0u8; 64], DeviceBuf::<u8>::zeroed(gpu, 64)?);
    let mut registered = cuda_pinned::register(gpu, vec![0u8; 64])?;
    let device = ptr::without_provenance_mut(dev.device_address() as usize);
    // SAFETY: the one pointer that starts an allocation is ours, and is freed last.
    unsafe {
        let block = raw::alloc(gpu, PAGE, AllocFlags::PORTABLE)?;
        for other in [
            block.add(64),
            heap.as_mut_ptr(),
            device,
            registered.as_mut_ptr(),
        ] {
            assert_eq!(code(raw::free(gpu, other)), CudaError::InvalidValue);
        }
        Ok(raw::free(gpu, block)?)
    }
}

fn any_overlap_is_already_registered(rig: &Rig) -> Outcome {
    let mut pages = Pages::random();
    // SAFETY: the pages outlive every registration.
    unsafe {
        let _middle = Registration::of(rig, &mut pages.0[PAGE..3 * PAGE])?;
        for range in [
            PAGE..3 * PAGE,
            PAGE + 8..PAGE + 16,
            2 * PAGE..4 * PAGE,
            0..4 * PAGE,
        ] {
            let again = Registration::of(rig, &mut pages.0[range]);
            assert_eq!(code(again), CudaError::HostMemoryAlreadyRegistered);
        }
    }
    Ok(())
}

fn disjoint_bytes_of_one_page_register_apart(rig: &Rig) -> Outcome {
    let mut pages = Pages::random();
    // SAFETY: the pages outlive both registrations.
    let (first, _second) = unsafe {
        (
            Registration::of(rig, &mut pages.0[..100])?,
            Registration::of(rig, &mut pages.0[200..300])?,
        )
    };
    drop(first);
    assert!(!is_pinned(rig, &pages.0[0])?);
    assert!(is_pinned(rig, &pages.0[200])?);
    Ok(())
}

fn bad_registrations_are_invalid(rig: &Rig) -> Outcome {
    let (gpu, plain) = (rig.device(), RegisterFlags::empty());
    let (mut pages, dev) = (Pages::random(), DeviceBuf::<u8>::zeroed(gpu, PAGE)?);
    let device = ptr::without_provenance_mut(dev.device_address() as usize);
    // SAFETY: all the memory outlives the calls, and the block is ours to free.
    unsafe {
        let block = raw::alloc(gpu, PAGE, AllocFlags::PORTABLE)?;
        for (what, start, bytes, flags) in [
            ("null", ptr::null_mut(), PAGE, plain),
            ("no bytes", pages.0.as_mut_ptr(), 0, plain),
            (
                "a flag",
                pages.0.as_mut_ptr(),
                PAGE,
                RegisterFlags::from_bits_retain(0x80),
            ),
            ("allocated", block, PAGE, plain),
            ("device", device, PAGE, plain),
        ] {
            let result = Registration::new(rig, start, bytes, flags);
            assert_eq!(code(result), CudaError::InvalidValue, "{what}");
        }
        Ok(raw::free(gpu, block)?)
    }
}

fn unregistering_twice_is_not_registered(rig: &Rig) -> Outcome {
    let mut pages = Pages::random();
    // SAFETY: the pages outlive the registration.
    unsafe {
        drop(Registration::of(rig, &mut pages.0)?);
        let again = raw::unregister(rig.device(), pages.0.as_mut_ptr());
        assert_eq!(code(again), CudaError::HostMemoryNotRegistered);
    }
    Ok(())
}

fn only_the_start_of_a_registration_can_be_unregistered(rig: &Rig) -> Outcome {
    let (gpu, mut pages) = (rig.device(), Pages::random());
    // SAFETY: the pages outlive the registration, and the block is ours to free.
    unsafe {
        let _registration = Registration::of(rig, &mut pages.0)?;
        let block = raw::alloc(gpu, PAGE, AllocFlags::PORTABLE)?;
        for other in [ptr::null_mut(), pages.0.as_mut_ptr().add(PAGE), block] {
            assert_eq!(code(raw::unregister(gpu, other)), CudaError::InvalidValue);
        }
        Ok(raw::free(gpu, block)?)
    }
}

fn a_copy_into_a_read_only_registration_is_invalid(rig: &Rig) -> Outcome {
    let (stream, mut pages) = (Stream::new(rig.device())?, Pages::random());
    let dev = DeviceBuf::zeroed(rig.device(), pages.0.len())?;
    // SAFETY: the pages outlive the registration, and the scope waits.
    let _registration = unsafe {
        Registration::new(
            rig,
            pages.0.as_mut_ptr(),
            dev.len(),
            RegisterFlags::READ_ONLY,
        )
    }?;
    let result = stream.scope(|s| s.download(&dev, &mut pages.0));
    assert_eq!(code(result), CudaError::InvalidValue);
    assert_eq!(pages.0, Pages::random().0);
    Ok(())
}

fn a_copy_may_run_into_a_registration_but_not_out_of_one(rig: &Rig) -> Outcome {
    let (stream, mut pages) = (Stream::new(rig.device())?, Pages::random());
    let dev = DeviceBuf::zeroed(rig.device(), 2 * PAGE)?;
    // SAFETY: the pages outlive both registrations, and the scopes wait.
    let _adjacent = unsafe {
        [
            Registration::of(rig, &mut pages.0[PAGE..2 * PAGE])?,
            Registration::of(rig, &mut pages.0[2 * PAGE..3 * PAGE])?,
        ]
    };
    let upload = |start: usize| stream.scope(|s| s.upload(&pages.0[start..][..2 * PAGE], &dev));
    upload(0)?;
    assert_eq!(code(upload(PAGE)), CudaError::InvalidValue);
    assert_eq!(code(upload(2 * PAGE)), CudaError::InvalidValue);
    assert_eq!(read(&stream, &dev)?, pages.0[..2 * PAGE]);
    Ok(())
}

fn a_query_tells_the_kinds_of_memory_apart(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let pageable = query(gpu, &0u8)?;
    assert_eq!(
        (pageable.kind, pageable.device_address),
        (MemoryKind::Pageable, None)
    );
    assert!(pageable.flags.is_empty());
    assert_eq!(query(gpu, ptr::null::<u8>())?.kind, MemoryKind::Pageable);

    let host = cuda_pinned::alloc::<u8>(gpu, 100)?;
    let (first, last) = (query(gpu, &host[0])?, query(gpu, &host[99])?);
    assert_eq!(
        (last.kind, last.read_only, last.ordinal),
        (MemoryKind::Pinned, false, None)
    );
    assert!(last.flags.contains(AllocFlags::MAPPED));
    assert_eq!(
        last.device_address,
        Some(first.device_address.ok_or("not mapped")? + 99)
    );

    let dev = DeviceBuf::<u8>::zeroed(gpu, 100)?;
    let info = query(
        gpu,
        ptr::without_provenance::<u8>(dev.device_address() as usize),
    )?;
    assert_eq!((info.kind, info.ordinal), (MemoryKind::Device, Some(0)));
    assert_eq!(info.device_address, Some(dev.device_address()));
    Ok(())
}

fn a_query_works_where_a_registration_has_no_flags(rig: &Rig) -> Outcome {
    let host = cuda_pinned::register(rig.device(), vec![0u8; 100])?;
    sim(rig).inject(Failure::of("cudaHostGetFlags").error(CudaError::InvalidValue));
    let info = query(rig.device(), &host[0])?;
    assert_eq!(
        (info.kind, info.flags),
        (MemoryKind::Pinned, AllocFlags::empty())
    );
    Ok(())
}

fn allocated_memory_keeps_its_flags(rig: &Rig) -> Outcome {
    for flags in [
        AllocFlags::PORTABLE,
        AllocFlags::PORTABLE | AllocFlags::WRITE_COMBINED,
    ] {
        let options = cuda_pinned::AllocOptions::new().driver_allocated(true);
        let host = options.flags(flags).alloc::<u8>(rig.device(), PAGE)?;
        let found = query(rig.device(), host.as_ptr())?.flags;
        assert_eq!(found, flags | AllocFlags::MAPPED);
    }
    Ok(())
}

fn a_registration_that_is_too_large_says_what_to_do(rig: &Rig) -> Outcome {
    sim(rig).inject(
        Failure::of("cudaHostRegister")
            .error(CudaError::InvalidValue)
            .for_good(),
    );
    let refusal = |bytes| {
        // SAFETY: the call fails, and registers nothing.
        let result = unsafe {
            raw::register(
                rig.device(),
                ptr::dangling_mut(),
                bytes,
                RegisterFlags::PORTABLE,
            )
        };
        result.unwrap_err().to_string()
    };
    assert!(!refusal(2 << 30).contains("smaller buffers"));
    for (bytes, limit) in [((2 << 30) + 1, "Linux 6.11"), (512 << 30, "512 GiB")] {
        let message = refusal(bytes);
        assert!(
            message.contains(limit) && message.contains("smaller buffers"),
            "{message}"
        );
    }
    Ok(())
}
