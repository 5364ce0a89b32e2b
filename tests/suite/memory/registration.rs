//! Pinning a user's memory where it is.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier};

use cuda_pinned::gather::Piece;
use cuda_pinned::sim::Sim;
use cuda_pinned::{
    CudaError, DeviceBuf, ErrorKind, RegisterFlags, Stager, Stream, query, register, register_with,
    with_registered, with_registered_mut,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    Flag, MOMENT, OnDrop, Owner, Pages, foreign_view, is_pinned, kind, read, refused, setup,
    unwind, unwinds, values,
};
use crate::harness::Outcome;

cases![
    both(owners_are_pinned_in_place_and_come_back),
    both(registering_twice_gives_the_owner_back),
    both(an_unknown_flag_gives_the_owner_back),
    both(the_owner_is_dropped_after_it_is_unpinned),
    both(read_only_memory_uploads_and_is_no_destination),
    sim(read_only_is_enforced_where_the_device_lacks_it)
        .machine(|| Sim::builder().read_only_register(false)),
    both(a_read_only_pin_sees_later_writes_to_fresh_pages),
    both(a_slice_is_pinned_for_a_closure_on_every_way_out),
    both(a_writable_pin_works_in_a_page_pinned_read_only_before),
    both(a_writable_pin_works_in_a_page_pinned_read_only_after),
    both(a_shared_pin_waits_for_copies_from_a_clone),
    sim(a_shared_pin_waits_for_a_copy_that_starts_while_it_waits),
    sim(a_shared_pin_waits_for_a_copy_that_began_before_it),
    sim(a_shared_pin_need_not_wait_for_a_small_staged_upload),
    sim(a_borrower_may_wait_for_a_copy_while_the_pin_waits_for_the_borrower),
    both(copies_from_a_clone_survive_pins_that_come_and_go),
    both(a_shared_pin_goes_while_its_slices_are_lent_again_and_again),
    sim(a_failed_copy_may_drop_the_registration_that_it_read),
];

fn owners_are_pinned_in_place_and_come_back(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let vec = values();
    let address = vec.as_ptr();
    let pinned = stream.upload(register(rig.device(), vec)?, &dev)?.wait()?;
    assert!(pinned.as_ptr() == address && is_pinned(rig, address)?);
    let vec = pinned.unregister()?;
    assert!(vec.as_ptr() == address && !is_pinned(rig, address)?);

    let mut boxed = register(rig.device(), vec.into_boxed_slice())?;
    boxed.fill(0);
    assert_eq!(
        stream.download(&dev, boxed)?.wait()?.unregister()?[..],
        values()
    );
    Ok(())
}

fn registering_twice_gives_the_owner_back(rig: &Rig) -> Outcome {
    let shared = Arc::<[u32]>::from(values());
    let first = register(rig.device(), shared.clone())?;
    let (error, owner) = register(rig.device(), shared.clone())
        .unwrap_err()
        .into_parts();
    assert_eq!(error.cuda(), Some(CudaError::HostMemoryAlreadyRegistered));
    assert!(Arc::ptr_eq(&owner.ok_or("lost")?, &shared));
    assert!(query(rig.device(), &first[0])?.read_only);
    Ok(())
}

fn an_unknown_flag_gives_the_owner_back(rig: &Rig) -> Outcome {
    let result = register_with(rig.device(), values(), RegisterFlags::from_bits_retain(4));
    assert_eq!(refused(result, ErrorKind::InvalidArgument), values());
    Ok(())
}

fn the_owner_is_dropped_after_it_is_unpinned(rig: &Rig) -> Outcome {
    let (address, unpinned) = (std::sync::OnceLock::new(), Flag::default());
    let owner = Owner::new(OnDrop::new(|| {
        if !is_pinned(rig, std::ptr::without_provenance::<u8>(*address.wait())).unwrap() {
            unpinned.raise();
        }
    }));
    let pinned = register(rig.device(), owner).map_err(cuda_pinned::Error::from)?;
    address.get_or_init(|| pinned.as_ptr().addr());
    drop(pinned);
    assert!(unpinned.is_raised());
    Ok(())
}

fn read_only_memory_uploads_and_is_no_destination(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let pinned = register_with(rig.device(), values(), RegisterFlags::READ_ONLY)?;
    let mut pinned = refused(stream.download(&dev, pinned), ErrorKind::ReadOnly);
    let part = stream.scope(|s| s.download(dev.slice(5..)?, &mut pinned[5..]));
    assert_eq!(kind(part), ErrorKind::ReadOnly);
    stream.upload(pinned, &dev)?.wait()?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn read_only_is_enforced_where_the_device_lacks_it(rig: &Rig) -> Outcome {
    read_only_memory_uploads_and_is_no_destination(rig)
}

fn a_read_only_pin_sees_later_writes_to_fresh_pages(rig: &Rig) -> Outcome {
    // Above the allocator's largest threshold for a mapping, so the pages are untouched.
    const LEN: usize = 33 << 20;
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::zeroed(rig.device(), 64)?,
    );
    let mut pinned = register_with(rig.device(), vec![0u8; LEN], RegisterFlags::READ_ONLY)?;
    pinned[LEN / 2..][..64].fill(7);
    stream
        .upload_range(pinned, LEN / 2..LEN / 2 + 64, &dev)?
        .wait()?;
    assert_eq!(read(&stream, &dev)?, [7; 64]);
    Ok(())
}

fn a_slice_is_pinned_for_a_closure_on_every_way_out(rig: &Rig) -> Outcome {
    let (gpu, flags, mut values) = (rig.device(), RegisterFlags::default(), values());
    assert!(with_registered(gpu, &values, flags, |slice| is_pinned(
        rig, &slice[0]
    ))??);
    assert!(with_registered_mut(gpu, &mut values, flags, |slice| {
        is_pinned(rig, &slice[0])
    })??);
    assert!(unwinds(|| with_registered(
        gpu,
        &values,
        flags,
        |_| unwind::<()>()
    )));
    assert!(unwinds(|| with_registered_mut(
        gpu,
        &mut values,
        flags,
        |_| unwind::<()>()
    )));
    assert!(!is_pinned(rig, &values[0])?);
    Ok(())
}

/// Two small heap blocks, one shared and one not, often lie in one page like this.
fn share_a_page(rig: &Rig, read_only_first: bool) -> Outcome {
    let (gpu, flags) = (rig.device(), RegisterFlags::default());
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 1000)?);
    let (mut pages, mut expected) = (Pages::random(), Pages::random());
    expected.0.copy_within(..1000, 1000);
    let (source, destination) = pages.0[..2000].split_at_mut(1000);
    let copy = |source: &[u8], destination: &mut [u8]| {
        stream.scope(|s| {
            s.upload(source, &dev)
                .and_then(|()| s.download(&dev, destination))
        })
    };
    if read_only_first {
        with_registered(gpu, source, flags, |source| {
            with_registered_mut(gpu, destination, flags, |destination| {
                copy(source, destination)
            })
        })???;
    } else {
        with_registered_mut(gpu, destination, flags, |destination| {
            with_registered(gpu, source, flags, |source| copy(source, destination))
        })???;
    }
    Ok(cuda_pinned_rig::data::compare(&pages.0, &expected.0)?)
}

fn a_writable_pin_works_in_a_page_pinned_read_only_before(rig: &Rig) -> Outcome {
    share_a_page(rig, true)
}

fn a_writable_pin_works_in_a_page_pinned_read_only_after(rig: &Rig) -> Outcome {
    share_a_page(rig, false)
}

fn a_shared_pin_waits_for_copies_from_a_clone(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let shared = Arc::<[u32]>::from(values());
    let pinned = register(rig.device(), shared.clone())?;
    let hold = rig.hold_at_most(&stream, MOMENT)?;
    stream.scope(|s| {
        s.upload(&shared, &dev)?;
        pinned.unregister()?;
        assert!(hold.timed_out());
        Ok(())
    })?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn a_shared_pin_waits_for_a_copy_that_starts_while_it_waits(rig: &Rig) -> Outcome {
    let (sim, (stream, _host, dev)) = (crate::fixture::sim(rig), setup(rig)?);
    let shared = Arc::<[u32]>::from(values());
    let (pinned, first) = (register(rig.device(), shared.clone())?, sim.hold(&stream)?);
    std::thread::scope(|threads| {
        stream.scope(|s| {
            s.upload(&shared, &dev)?;
            threads.spawn(|| pinned.unregister().unwrap());
            crate::fixture::eventually(|| sim.calls("cudaEventSynchronize") > 0);
            let _second = sim.hold(&stream)?;
            s.upload(&shared, &dev)?;
            first.release();
            std::thread::sleep(MOMENT);
            assert_eq!(sim.calls("cudaHostUnregister"), 0);
            Ok(())
        })
    })?;
    Ok(())
}

/// Such a copy may have reached the driver just after the pin did, so the pin must wait for it.
fn a_shared_pin_waits_for_a_copy_that_began_before_it(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let shared = Arc::<[u32]>::from(values());
    let hold = rig.hold_at_most(&stream, MOMENT)?;
    stream.scope(|s| {
        s.upload(&shared, &dev)?;
        register(rig.device(), shared.clone())?.unregister()?;
        assert!(hold.timed_out());
        Ok(())
    })?;
    Ok(())
}

fn a_shared_pin_need_not_wait_for_a_small_staged_upload(rig: &Rig) -> Outcome {
    let (gpu, shared) = (rig.device(), vec![1u8; 32 << 10]);
    let stager = Stager::builder(gpu).pinned_bytes(1 << 20).build()?;
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, shared.len())?);
    let hold = rig.hold(&stream)?;
    for len in [100, 4096, shared.len()] {
        stager.upload(&stream, &shared[..len], dev.slice(..len)?)?;
    }
    with_registered(gpu, &shared, RegisterFlags::default(), |_| ())?;
    assert!(!hold.timed_out());
    Ok(())
}

fn a_borrower_may_wait_for_a_copy_while_the_pin_waits_for_the_borrower(rig: &Rig) -> Outcome {
    let (sim, (stream, _host, dev)) = (crate::fixture::sim(rig), setup(rig)?);
    let shared = Arc::<[u32]>::from(values());
    let pinned = register(rig.device(), shared.clone())?;
    std::thread::scope(|threads| {
        stream.scope(|s| {
            s.lend(&shared[..], |_| {
                threads.spawn(|| pinned.unregister().unwrap());
                std::thread::sleep(MOMENT);
                let copy = threads.spawn(|| stream.scope(|s| s.upload(&shared, &dev)));
                copy.join().unwrap().unwrap();
                assert_eq!(sim.calls("cudaHostUnregister"), 0);
            })
        })
    })?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn copies_from_a_clone_survive_pins_that_come_and_go(rig: &Rig) -> Outcome {
    let (gpu, shared) = (
        rig.device(),
        cuda_pinned_rig::data::random::<u8>(32 << 10, 3),
    );
    let stager = Stager::builder(gpu).pinned_bytes(1 << 20).build()?;
    let (half, done) = (shared.len() / 2, Flag::default());
    let halves = [
        Piece::new(half),
        Piece::new(half).host(0, half).device(0, half),
    ];
    let pins = AtomicUsize::new(0);
    let copy = |way| -> cuda_pinned::Result<()> {
        let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, shared.len())?);
        let mut rounds = 0;
        while !done.is_raised() {
            // The driver lets a registration wait for as long as copies overlap one another.
            if rounds > 8 * pins.load(Ordering::Relaxed) + 8 {
                std::thread::yield_now();
                continue;
            }
            rounds += 1;
            match way {
                0 => stream.scope(|s| s.upload(&shared, &dev)),
                1 => stream.scope(|s| s.upload_pieces([&shared], [&dev], halves)),
                2 => stager.upload(&stream, &shared, &dev),
                _ => [0..half, half..2 * half].into_iter().try_for_each(|part| {
                    stager.upload(&stream, &shared[part.clone()], dev.slice(part)?)
                }),
            }?;
            assert!(read(&stream, &dev)? == shared);
        }
        Ok(())
    };
    std::thread::scope(|threads| {
        let copiers = [0, 1, 2, 3].map(|way| threads.spawn(move || copy(way)));
        let pin = |_| {
            pins.fetch_add(1, Ordering::Relaxed);
            with_registered(gpu, &shared, Default::default(), |_| {
                std::thread::yield_now()
            })
        };
        let pinned = (0..200).try_for_each(pin);
        done.raise();
        copiers
            .into_iter()
            .try_for_each(|copier| copier.join().unwrap())?;
        Ok(pinned?)
    })
}

fn a_shared_pin_goes_while_its_slices_are_lent_again_and_again(rig: &Rig) -> Outcome {
    let (gpu, shared) = (rig.device(), Arc::<[u8]>::from(vec![7; 64 << 10]));
    let lend =
        |stream: &Stream| stream.scope(|s| s.lend(Vec::from_iter(shared.chunks(64)), |_| ()));
    for _ in 0..3 {
        let pinned = register(gpu, shared.clone())?;
        let (lending, gone) = (Barrier::new(5), Flag::default());
        let keep_lending = || -> cuda_pinned::Result<()> {
            let first = Stream::new(gpu).and_then(|stream| lend(&stream).map(|()| stream));
            lending.wait();
            let stream = first?;
            while !gone.is_raised() && lend(&stream).is_ok() {}
            assert_eq!(kind(lend(&stream)), ErrorKind::NotPinned);
            Ok(())
        };
        std::thread::scope(|threads| -> Outcome {
            let lenders = [(); 4].map(|()| threads.spawn(keep_lending));
            lending.wait();
            let unpinned = pinned.unregister();
            gone.raise();
            unpinned?;
            Ok(lenders.into_iter().try_for_each(|it| it.join().unwrap())?)
        })?;
    }
    Ok(())
}

fn a_failed_copy_may_drop_the_registration_that_it_read(rig: &Rig) -> Outcome {
    let (stream, shared) = (Stream::new(rig.device())?, Arc::<[u32]>::from(values()));
    let dev = foreign_view(rig, register(rig.device(), shared.clone())?)?;
    crate::fixture::sim(rig).inject(cuda_pinned::sim::Failure::of("cudaMemcpyAsync"));
    assert_eq!(
        kind(stream.scope(|s| s.upload(&shared, dev))),
        ErrorKind::OutOfMemory
    );
    assert!(!is_pinned(rig, &shared[0])?);
    Ok(())
}
