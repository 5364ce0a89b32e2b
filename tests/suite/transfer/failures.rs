//! Calls that fail, and a GPU that faults.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    AllocOptions, CudaError, Device, Error, ErrorKind, Failed, MemoryKind, PinnedBuf, Pool,
    RegisterFlags, Result, Stager, Stream, WaitMode, alloc, query, raw, register,
    with_registered_mut,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    BYTES, Flag, LEN, MOMENT, Owner, block_on, eventually, is_pending, is_pinned, kind, refused,
    setup, sim, unwind, values,
};
use crate::harness::Outcome;

cases![
    sim(a_failed_release_gives_the_memory_back),
    sim(a_failed_drop_is_heard_and_counted).leaks(),
    sim(a_hook_may_panic_or_use_the_library).leaks(),
    sim(a_copy_that_failed_in_flight_is_waited_for),
    sim(a_transfer_of_unknown_fate_is_leaked).leaks(),
    sim(a_parked_transfer_of_unknown_fate_is_leaked).leaks(),
    sim(a_copy_with_no_event_and_no_wait_is_leaked).leaks(),
    both(a_fault_reaches_every_waiter).own_process(),
    both(after_a_fault_calls_fail_and_drops_are_counted).own_process(),
    sim(a_fault_leaves_no_borrowed_pin_for_an_open_device).machine(|| Sim::builder().devices(3)),
    sim(a_fault_leaves_no_borrowed_pin_for_a_later_device).machine(|| Sim::builder().devices(2)),
    sim(a_fault_leaves_no_owned_pin_for_an_open_device).machine(|| Sim::builder().devices(4)),
    sim(a_pin_that_no_open_device_releases_after_a_fault_is_kept)
        .machine(|| Sim::builder().devices(2))
        .leaks(),
    sim(an_external_devices_error_ends_the_context),
];

fn fail_next(rig: &Rig, calls: &[&'static str], failure: fn(Failure) -> Failure) {
    for call in calls {
        sim(rig).inject(failure(Failure::of(call).error(CudaError::InvalidValue)));
    }
}

const HOST_RELEASES: [&str; 2] = ["cudaHostUnregister", "cudaFreeHost"];

fn a_failed_release_gives_the_memory_back(rig: &Rig) -> Outcome {
    let ((_, host, dev), registered) = (setup(rig)?, register(rig.device(), values())?);
    fail_next(
        rig,
        &[HOST_RELEASES[0], HOST_RELEASES[1], "cudaFree"],
        Failure::for_good,
    );
    let host = refused(host.free(), ErrorKind::Cuda);
    let registered = refused(registered.unregister(), ErrorKind::Cuda);
    let dev = refused(dev.free(), ErrorKind::Cuda);
    assert!(host[..] == registered[..] && is_pinned(rig, &host[0])?);
    sim(rig).clear_failures();
    assert_eq!(registered.unregister()?, values());
    host.free()?;
    dev.free()?;
    assert_eq!(rig.device().leaked_bytes(), 0);
    Ok(())
}

fn listen(gpu: &Device) -> mpsc::Receiver<Error> {
    let (sender, heard) = mpsc::channel();
    gpu.on_drop_error(move |error| _ = sender.send(error.clone()));
    heard
}

fn a_failed_drop_is_heard_and_counted(rig: &Rig) -> Outcome {
    let (heard, gone) = (listen(rig.device()), Flag::default());
    let all = (
        setup(rig)?,
        register(rig.device(), Owner::new(gone.on_drop()))?,
    );
    fail_next(rig, &HOST_RELEASES, Failure::for_good);
    fail_next(rig, &["cudaFree", "cudaStreamDestroy"], Failure::for_good);
    drop(all);
    let sizes = Vec::from_iter(heard.try_iter().map(|error| error.bytes()));
    assert_eq!(sizes, [None, Some(BYTES), Some(BYTES), Some(BYTES)]);
    assert_eq!(sim(rig).device(0)?.leaked_bytes(), 3 * BYTES);
    assert!(!gone.is_raised() && sim(rig).report().violations.is_empty());
    Ok(())
}

fn a_hook_may_panic_or_use_the_library(rig: &Rig) -> Outcome {
    let (host, gpu) = (
        alloc::<u8>(rig.device(), 10)?,
        Mutex::new(Some(rig.device().clone())),
    );
    let heard = Flag::default();
    let flag = heard.clone();
    rig.device().on_drop_error(move |_| {
        let gpu = gpu.lock().unwrap().take().unwrap();
        gpu.on_drop_error(|_| {});
        alloc::<u8>(&gpu, 1).unwrap().free().unwrap();
        flag.raise();
        unwind()
    });
    fail_next(rig, &HOST_RELEASES, |once| once);
    drop(host);
    assert!(heard.is_raised());
    assert_eq!(rig.device().leaked_bytes(), 10);
    Ok(())
}

fn a_copy_that_failed_in_flight_is_waited_for(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    rig.busy(&stream, MOMENT)?;
    fail_next(rig, &["cudaMemcpyAsync"], Failure::after_effect);
    assert_eq!(
        refused(stream.download(&dev, host), ErrorKind::Cuda)[..],
        [0; LEN]
    );
    Ok(())
}

/// `lose` starts a download on a held stream while `calls` fail, and lets go of it.
fn expect_leak(
    rig: &Rig,
    calls: &[&'static str],
    lose: impl FnOnce(Result<cuda_pinned::Transfer<PinnedBuf<u32>>, Failed<PinnedBuf<u32>>>),
) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let _hold = rig.hold(&stream)?;
    fail_next(rig, calls, Failure::for_good);
    lose(stream.download(cuda_pinned::DeviceView::from(dev), host));
    eventually(|| rig.device().leaked_bytes() == 2 * BYTES);
    let report = sim(rig).report();
    assert_eq!((report.pinned_bytes, report.device_bytes), (BYTES, BYTES));
    assert!(report.violations.is_empty());
    Ok(())
}

fn a_transfer_of_unknown_fate_is_leaked(rig: &Rig) -> Outcome {
    expect_leak(
        rig,
        &["cudaEventQuery", "cudaEventSynchronize"],
        |download| {
            assert!(download.unwrap().wait().unwrap_err().into_inner().is_none());
        },
    )
}

fn a_parked_transfer_of_unknown_fate_is_leaked(rig: &Rig) -> Outcome {
    let heard = listen(rig.device());
    expect_leak(rig, &["cudaEventQuery"], drop)?;
    assert_eq!(heard.recv()?.call(), Some("cudaEventQuery"));
    Ok(())
}

fn a_copy_with_no_event_and_no_wait_is_leaked(rig: &Rig) -> Outcome {
    expect_leak(
        rig,
        &["cudaEventRecord", "cudaStreamSynchronize"],
        |download| {
            assert!(download.unwrap_err().into_inner().is_none());
        },
    )
}

fn a_fault_reaches_every_waiter(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (host, other, woken) = (Arc::new(host), Stream::new(rig.device())?, Flag::default());
    let sleepy = stream.clone().with_wait_mode(WaitMode::Sleep);
    let hold = rig.hold(&stream)?;
    rig.fault(&stream)?;
    let upload = |stream: &Stream| stream.upload(host.clone(), &dev);
    let (waited, slept, timed, mut awaited) = (
        upload(&stream)?,
        upload(&sleepy)?,
        upload(&stream)?,
        upload(&stream)?,
    );
    let event = stream.record()?;
    other.wait_for(&event)?;
    let behind = upload(&other)?;
    drop(upload(&stream)?);
    assert!(is_pending(&mut awaited, &woken.waker()));
    let back = |result: Result<_, Failed<_>>| {
        let (error, buffer) = result
            .map(drop::<Arc<PinnedBuf<u32>>>)
            .unwrap_err()
            .into_parts();
        assert!(buffer.is_some());
        Err(error)
    };
    let results: Vec<Result<()>> = thread::scope(|threads| {
        let waiters = [
            threads.spawn(|| back(waited.wait())),
            threads.spawn(|| back(slept.wait())),
            threads.spawn(|| back(block_on(behind))),
            threads.spawn(|| {
                assert!(timed.wait_timeout(Duration::MAX));
                back(timed.wait())
            }),
            threads.spawn(|| event.wait()),
            threads.spawn(|| stream.synchronize()),
        ];
        let scoped = stream.scope(|s| s.upload(&host, &dev).map(|()| hold.release()));
        waiters
            .map(|waiter| waiter.join().unwrap())
            .into_iter()
            .chain([scoped])
            .collect()
    });
    eventually(|| woken.is_raised());
    for result in results.into_iter().chain([back(block_on(awaited))]) {
        assert_eq!(result.unwrap_err().cuda(), Some(CudaError::IllegalAddress));
    }
    eventually(|| Arc::strong_count(&host) == 1);
    Ok(())
}

fn after_a_fault_calls_fail_and_drops_are_counted(rig: &Rig) -> Outcome {
    let (gpu, heard) = (rig.device(), listen(rig.device()));
    let ((stream, host, dev), registered) = (setup(rig)?, register(gpu, values())?);
    let borrowed = with_registered_mut(gpu, values().leak(), RegisterFlags::default(), |_| {
        rig.fault(&stream).unwrap();
        assert!(stream.synchronize().is_err());
    });
    assert_eq!(kind(borrowed), ErrorKind::Cuda);
    let host = refused(stream.upload(host, &dev), ErrorKind::Cuda);
    let host = refused(host.free(), ErrorKind::Cuda);
    let registered = refused(registered.unregister(), ErrorKind::Cuda);
    assert_eq!(host[..], registered[..]);
    // SAFETY: the call fails, and gives no memory.
    let raw = unsafe { raw::alloc(gpu, 1, Default::default()) };
    assert_eq!(raw.unwrap_err().cuda(), Some(CudaError::IllegalAddress));
    drop((host, registered, dev));
    assert_eq!(gpu.leaked_bytes(), 3 * BYTES);
    let codes = Vec::from_iter(heard.try_iter().map(|error| error.cuda()));
    assert_eq!(codes, [Some(CudaError::IllegalAddress); 3]);
    Ok(())
}

/// Faults the first device while `values` are registered through it.
fn fault_while_borrowed(rig: &Rig, values: &mut [u32]) {
    let (gpu, flags) = (rig.device(), RegisterFlags::default());
    let result = with_registered_mut(gpu, values, flags, |_| sim(rig).fault(gpu));
    assert_eq!(result.unwrap_err().cuda(), Some(CudaError::IllegalAddress));
}

fn a_fault_leaves_no_borrowed_pin_for_an_open_device(rig: &Rig) -> Outcome {
    let (lost, live, mut values) = (sim(rig).device(1)?, sim(rig).device(2)?, values());
    sim(rig).fault(&lost);
    fault_while_borrowed(rig, &mut values);
    assert_eq!(query(&live, values.as_ptr())?.kind, MemoryKind::Pageable);
    Ok(register(&live, values)?.unregister().map(drop)?)
}

fn a_fault_leaves_no_borrowed_pin_for_a_later_device(rig: &Rig) -> Outcome {
    let mut values = values();
    fault_while_borrowed(rig, &mut values);
    fail_next(rig, &["cudaHostUnregister"], |once| once);
    let refusal = sim(rig).device(1).unwrap_err();
    assert_eq!(refusal.call(), Some("cudaHostUnregister"));
    let later = sim(rig).device(1)?;
    assert_eq!(query(&later, values.as_ptr())?.kind, MemoryKind::Pageable);
    Ok(())
}

fn a_fault_leaves_no_owned_pin_for_an_open_device(rig: &Rig) -> Outcome {
    let (gpu, lost, live) = (rig.device(), sim(rig).device(1)?, sim(rig).device(3)?);
    let (gone, pool) = (
        Flag::default(),
        Pool::builder(gpu).slab_size(1 << 20).build()?,
    );
    let (buffer, registered) = (alloc::<u8>(gpu, 100)?, register(gpu, values())?);
    let dropped = (
        register(gpu, Owner::new(gone.on_drop()))?,
        register(gpu, Arc::<[u32]>::from(values()))?,
        AllocOptions::new()
            .driver_allocated(true)
            .alloc::<u8>(gpu, 100)?,
        pool.alloc::<u8>(100)?,
        pool,
        Stager::new(gpu)?,
        #[cfg(target_os = "linux")]
        (cuda_pinned::SharedMemory::create(1 << 20)?.pinning(gpu))
            .part_size(256 << 10)
            .run()?,
    );
    sim(rig).fault(&lost);
    sim(rig).fault(gpu);
    buffer.free()?;
    assert_eq!(registered.unregister()?, values());
    drop(dropped);
    live.reclaim();
    assert_eq!((sim(rig).report().pinned_bytes, gpu.leaked_bytes()), (0, 0));
    assert!(gone.is_raised() && !sim(rig).foreign().has_context(2));
    Ok(())
}

fn a_pin_that_no_open_device_releases_after_a_fault_is_kept(rig: &Rig) -> Outcome {
    let gone = Flag::default();
    let registered = register(rig.device(), Owner::new(gone.on_drop()))?;
    sim(rig).fault(rig.device());
    let registered = refused(registered.unregister(), ErrorKind::Cuda);
    assert!(!sim(rig).foreign().has_context(1));
    let _live = sim(rig).device(1)?;
    fail_next(rig, &["cudaHostUnregister"], Failure::for_good);
    drop(registered);
    assert!(!gone.is_raised());
    let pinned = sim(rig).report().pinned_bytes;
    assert_eq!((pinned, rig.device().leaked_bytes()), (BYTES, BYTES));
    Ok(())
}

fn an_external_devices_error_ends_the_context(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let upload = stream.upload(host, &dev)?;
    sim(rig).inject(Failure::any().error(CudaError::ExternalDevice).for_good());
    assert_eq!(refused(upload.wait(), ErrorKind::Cuda)[..], values());
    Ok(())
}
