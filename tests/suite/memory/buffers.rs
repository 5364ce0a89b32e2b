//! Pinned and device buffers: sizes, element types and options.

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    AllocFlags, AllocOptions, CudaError, DeviceBuf, ErrorKind, PinnedBuf, RegisterFlags, Stream,
    alloc, query, register,
};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{LEN, is_pinned, kind, read, setup, sim, unwind, unwinds, values};
use crate::harness::Outcome;

cases![
    both(thirty_four_bytes_make_a_round_trip),
    both(twenty_device_bytes_are_allocated_and_freed),
    both(every_kind_of_buffer_is_zeroed_pinned_and_copies),
    both(a_recycled_driver_block_is_zeroed),
    both(write_combined_memory_says_so),
    both(empty_and_zero_sized_buffers_work),
    sim(empty_buffers_make_no_call),
    both(over_aligned_elements_are_aligned_on_both_sides),
    both(padded_elements_make_a_round_trip),
    both(a_size_that_overflows_is_too_large),
    both(a_size_beyond_the_machine_is_out_of_memory),
    both(bad_options_are_refused),
    both(a_panic_while_filling_releases_the_buffer),
    both(device_views_slice_and_cast),
    both(a_view_outlives_its_buffer),
    both(other_streams_wait_for_a_stream_ordered_allocation),
    sim(stream_ordered_memory_is_freed_without_a_wait),
    sim(the_driver_allocates_where_nothing_can_be_registered)
        .machine(|| Sim::builder().host_register(false)),
    sim(the_driver_allocates_where_registering_is_forbidden),
    sim(portable_memory_serves_two_devices).machine(|| Sim::builder().devices(2)),
    sim(a_full_device_takes_back_parked_memory).machine(|| Sim::builder().device_memory(6000)),
];

fn both_origins() -> [AllocOptions; 2] {
    [false, true].map(|driver| AllocOptions::new().driver_allocated(driver))
}

fn thirty_four_bytes_make_a_round_trip(rig: &Rig) -> Outcome {
    let (gpu, text) = (rig.device(), b"thirty-four bytes, there and back.");
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 34)?);
    stream
        .upload(PinnedBuf::from_slice(gpu, text)?, &dev)?
        .wait()?
        .free()?;
    assert_eq!(
        stream.download(&dev, alloc(gpu, 34)?)?.wait()?[..],
        text[..]
    );
    Ok(())
}

fn twenty_device_bytes_are_allocated_and_freed(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    for dev in [
        DeviceBuf::<u8>::zeroed(rig.device(), 20)?,
        DeviceBuf::zeroed_on(&stream, 20)?,
    ] {
        assert_eq!(read(&stream, &dev)?, [0; 20]);
        dev.free()?;
    }
    Ok(stream.synchronize()?)
}

fn every_kind_of_buffer_is_zeroed_pinned_and_copies(rig: &Rig) -> Outcome {
    let (gpu, new) = (rig.device(), AllocOptions::new);
    let stream = Stream::new(gpu)?;
    for len in [1, 4097, (2 << 20) + 1] {
        let (dev, expected) = (DeviceBuf::zeroed(gpu, len)?, data::random::<u8>(len, 3));
        let zeroes = vec![0; len];
        for options in [
            new(),
            new()
                .flags(AllocFlags::empty())
                .huge_pages(false)
                .threads(0),
            new().flags(AllocFlags::MAPPED).numa_node(0).threads(3),
            new().driver_allocated(true),
        ] {
            let host = options.alloc::<u8>(gpu, len)?;
            assert!(is_pinned(rig, &host[0])? && is_pinned(rig, &host[len - 1])?);
            data::compare(&host, &zeroes)?;
            stream
                .upload(options.alloc_from_slice(gpu, &expected)?, &dev)?
                .wait()?;
            data::compare(&stream.download(&dev, host)?.wait()?, &expected)?;
        }
    }
    Ok(())
}

fn a_recycled_driver_block_is_zeroed(rig: &Rig) -> Outcome {
    let options = AllocOptions::new().driver_allocated(true);
    let _keeps_the_slab = options.alloc::<u8>(rig.device(), 72)?;
    options
        .alloc_from_slice(rig.device(), &[0xffu8; 72])?
        .free()?;
    assert_eq!(options.alloc::<u8>(rig.device(), 72)?[..], [0; 72]);
    Ok(())
}

fn write_combined_memory_says_so(rig: &Rig) -> Outcome {
    let (stream, plain, dev) = setup(rig)?;
    let options = AllocOptions::new().flags(AllocFlags::WRITE_COMBINED);
    let host = options.alloc_from_slice(rig.device(), &values())?;
    let flags = |buffer: &[u32]| query(rig.device(), buffer).map(|info| info.flags);
    assert!(flags(&host)?.contains(AllocFlags::WRITE_COMBINED));
    assert!(!flags(&plain)?.contains(AllocFlags::WRITE_COMBINED));
    stream.upload(host, &dev)?.wait()?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn use_empty<T: bytemuck::Pod + Send>(stream: &Stream, len: usize) -> Outcome {
    let gpu = stream.device();
    let (dev, ordered) = (
        DeviceBuf::<T>::zeroed(gpu, len)?,
        DeviceBuf::zeroed_on(stream, len)?,
    );
    let upload = stream.upload(alloc::<T>(gpu, len)?, &dev)?;
    assert!(upload.is_done());
    let host = stream.download(&ordered, upload.wait()?)?.wait()?;
    assert_eq!((host.len(), read(stream, &dev)?.len()), (len, len));
    assert_eq!(
        register(gpu, host.to_vec())
            .map_err(|e| e.to_string())?
            .unregister()?
            .len(),
        len
    );
    cuda_pinned::with_registered(gpu, &host, RegisterFlags::default(), |_| ())?;
    host.free()?;
    Ok(dev.free()?)
}

fn empty_and_zero_sized_buffers_work(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    use_empty::<u64>(&stream, 0)?;
    use_empty::<()>(&stream, 5)
}

fn empty_buffers_make_no_call(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let before = sim(rig).total_calls();
    use_empty::<u64>(&stream, 0)?;
    use_empty::<()>(&stream, 5)?;
    assert_eq!(sim(rig).total_calls(), before);
    Ok(())
}

fn over_aligned_elements_are_aligned_on_both_sides(rig: &Rig) -> Outcome {
    const ALIGN: usize = 16384;
    #[derive(Clone, Copy)]
    #[repr(align(16384))]
    struct Wide(usize);

    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let devs = [
        DeviceBuf::zeroed(gpu, 3)?,
        DeviceBuf::zeroed_on(&stream, 3)?,
    ];
    for (options, dev) in both_origins().into_iter().zip(devs) {
        let host = options.alloc_from_fn(gpu, 3, Wide)?;
        assert_eq!(
            (
                host.as_ptr().addr() % ALIGN,
                dev.device_address() as usize % ALIGN
            ),
            (0, 0)
        );
        let mut host = stream.upload(host, &dev)?.wait()?;
        host[2].0 = 0;
        // SAFETY: the device holds what was uploaded.
        let valid = unsafe { dev.assume_valid() };
        assert_eq!(stream.download(valid, host)?.wait()?[2].0, 2);
        assert_eq!(
            options.align(1 << 20).alloc::<u8>(gpu, 1)?.as_ptr().addr() % (1 << 20),
            0
        );
    }
    Ok(())
}

fn padded_elements_make_a_round_trip(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, LEN)?);
    let host = PinnedBuf::from_fn(gpu, LEN, |i| (i % 3 == 0, i as u64))?;
    let upload = stream.upload(host, &dev)?;
    let back = PinnedBuf::from_slice(gpu, &[(false, 0); LEN])?;
    // SAFETY: the download follows the upload.
    let back = stream
        .download(unsafe { dev.assume_valid() }, back)?
        .wait()?;
    assert_eq!(back[..], upload.wait()?[..]);
    Ok(())
}

fn a_size_that_overflows_is_too_large(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    for len in [usize::MAX, usize::MAX / 8 + 2, usize::MAX / 16 + 1] {
        assert_eq!(kind(alloc::<u64>(gpu, len)), ErrorKind::TooLarge);
        assert_eq!(
            kind(PinnedBuf::from_fn(gpu, len, |_| 0u64)),
            ErrorKind::TooLarge
        );
        assert_eq!(
            kind(DeviceBuf::<u64>::zeroed(gpu, len)),
            ErrorKind::TooLarge
        );
        assert_eq!(
            kind(DeviceBuf::<u64>::zeroed_on(&stream, len)),
            ErrorKind::TooLarge
        );
    }
    Ok(())
}

fn a_size_beyond_the_machine_is_out_of_memory(rig: &Rig) -> Outcome {
    for options in both_origins() {
        let error = options.alloc::<u8>(rig.device(), 1 << 50).unwrap_err();
        assert_eq!(
            (error.kind(), error.bytes()),
            (ErrorKind::OutOfMemory, Some(1 << 50))
        );
    }
    assert_eq!(
        kind(DeviceBuf::<u8>::zeroed(rig.device(), 1 << 50)),
        ErrorKind::OutOfMemory
    );
    Ok(setup(rig).map(drop)?)
}

fn bad_options_are_refused(rig: &Rig) -> Outcome {
    let new = AllocOptions::new;
    for options in [
        new().align(0),
        new().align(3),
        new().flags(AllocFlags::from_bits_retain(64)),
    ] {
        assert_eq!(
            kind(options.alloc::<u8>(rig.device(), 1)),
            ErrorKind::InvalidArgument
        );
    }
    Ok(())
}

fn a_panic_while_filling_releases_the_buffer(rig: &Rig) -> Outcome {
    assert!(unwinds(|| PinnedBuf::from_fn(rig.device(), 9, |i| {
        if i < 5 { i } else { unwind() }
    })));
    Ok(())
}

fn device_views_slice_and_cast(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let host = stream.upload(host, &dev)?.wait()?;
    let part = dev.slice(10..)?.slice(..=3)?;
    assert_eq!(read(&stream, &part)?, host[10..14]);
    assert_eq!(
        read(&stream, &part.as_bytes())?,
        bytemuck::cast_slice::<_, u8>(&host[10..14])
    );
    assert_eq!(part.cast::<u64>()?.len(), 2);
    assert!(dev.slice(LEN..)?.is_empty());
    assert_eq!(kind(dev.slice(..=LEN)), ErrorKind::OutOfBounds);
    assert_eq!(kind(dev.slice(..=usize::MAX)), ErrorKind::OutOfBounds);
    assert_eq!(kind(dev.slice(1..3)?.cast::<u64>()), ErrorKind::Misaligned);
    assert_eq!(kind(dev.slice(..3)?.cast::<u64>()), ErrorKind::Misaligned);
    assert_eq!(kind(dev.cast::<()>()), ErrorKind::Misaligned);
    Ok(())
}

fn a_view_outlives_its_buffer(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let view = dev.view();
    dev.free()?;
    stream.upload(host, &view)?.wait()?;
    assert_eq!(read(&stream, &view)?, values());
    Ok(())
}

fn other_streams_wait_for_a_stream_ordered_allocation(rig: &Rig) -> Outcome {
    let (stream, host, _) = setup(rig)?;
    let other = Stream::new(rig.device())?;
    // The first allocation sets up the driver's pool, which may wait for kernels.
    let _first = DeviceBuf::<u32>::zeroed_on(&stream, LEN)?;
    let hold = rig.hold(&stream)?;
    let dev = DeviceBuf::zeroed_on(&stream, LEN)?;
    let upload = other.upload(host, &dev)?;
    assert!(!upload.wait_timeout(crate::fixture::MOMENT));
    hold.release();
    upload.wait()?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn stream_ordered_memory_is_freed_without_a_wait(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let hold = rig.hold(&stream)?;
    DeviceBuf::<u8>::zeroed_on(&stream, 20)?.free()?;
    assert!(!hold.timed_out());
    assert_eq!(
        (sim(rig).calls("cudaFreeAsync"), sim(rig).calls("cudaFree")),
        (1, 0)
    );
    Ok(())
}

fn the_driver_allocates_where_nothing_can_be_registered(rig: &Rig) -> Outcome {
    let host = alloc::<u8>(rig.device(), 100)?;
    assert_eq!(
        (&host[..], sim(rig).report().host_allocations),
        (&[0; 100][..], 1)
    );
    assert_eq!(
        kind(register(rig.device(), vec![1u8])),
        ErrorKind::Unsupported
    );
    Ok(())
}

fn the_driver_allocates_where_registering_is_forbidden(rig: &Rig) -> Outcome {
    for code in [
        CudaError::NotSupported,
        CudaError::NotPermitted,
        CudaError::OperatingSystem,
    ] {
        sim(rig).inject(Failure::of("cudaHostRegister").error(code));
        let host = alloc::<u8>(rig.device(), 100)?;
        assert_eq!(
            (&host[..], sim(rig).report().host_allocations),
            (&[0; 100][..], 1)
        );
    }
    Ok(())
}

fn portable_memory_serves_two_devices(rig: &Rig) -> Outcome {
    let mut host = PinnedBuf::from_slice(rig.device(), &values())?;
    for gpu in [sim(rig).device(0)?, sim(rig).device(1)?] {
        let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, LEN)?);
        assert_eq!(query(&gpu, &host[0])?.kind, cuda_pinned::MemoryKind::Pinned);
        host = stream.upload(host, &dev)?.wait()?;
        assert_eq!(read(&stream, &dev)?, values());
    }
    assert_eq!(
        sim(rig).calls("cudaHostRegister") + sim(rig).calls("cudaHostAlloc"),
        1
    );
    Ok(())
}

fn a_full_device_takes_back_parked_memory(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    sim(rig).inject(Failure::of("pthread_create").for_good());
    drop(stream.upload(host, dev.view())?);
    drop(dev);
    stream.synchronize()?;
    assert_eq!(DeviceBuf::<u32>::zeroed(rig.device(), LEN)?.len(), LEN);
    Ok(())
}
