//! Transfers that own their buffer, with their work held in flight.

mod parked;

use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Barrier};
use std::time::Duration;
use std::{mem, thread};

use cuda_pinned::sim::Sim;
use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Stream, alloc, register};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    BYTES, Flag, LEN, MOMENT, OnDrop, Owner, eventually, foreign_view, is_pinned, read, refused,
    setup, sim, unwind, unwinds, values,
};
use crate::harness::Outcome;
use parked::*;

cases![
    both(a_deadline_passes_and_the_transfer_goes_on),
    both(a_dropped_upload_keeps_both_sides_until_it_has_run),
    both(a_dropped_download_keeps_both_sides_until_it_has_run),
    both(a_panic_parks_the_transfer_that_it_drops),
    both(a_forgotten_transfer_leaks_and_still_runs).leaks(),
    both(a_transfer_outlives_its_stream_and_its_thread),
    both(a_destructor_that_panics_stops_no_later_release),
    both(a_destructor_may_use_the_library),
    sim(dropping_does_not_wait_where_releases_stall)
        .machine(|| Sim::builder().stalling_releases(true)),
    both(ranges_move_and_the_whole_buffer_comes_back),
    both(bad_input_enqueues_nothing_and_gives_the_buffer_back),
    both(a_range_that_panics_enqueues_nothing),
    both(threads_upload_one_arc_to_their_own_streams),
    sim(one_arc_uploads_to_two_devices_at_once).machine(|| Sim::builder().devices(2)),
    sim(memory_of_another_device_is_refused).machine(|| Sim::builder().devices(2)),
    sim(events_are_reused),
    sim(finished_transfers_make_room_for_every_way_of_pinning).machine(with_room_for_one),
    sim(a_pool_that_makes_room_survives_a_destructor_that_uses_it).machine(with_room_for_one),
    sim(a_waiter_is_served_though_threads_fail_to_start),
    sim(a_waiter_that_has_to_poll_still_times_out),
    both(a_destructor_may_wait_for_a_block_that_is_parked)
        .own_process()
        .seconds(40),
    sim(cancelled_waits_leave_nothing_behind),
];

fn a_deadline_passes_and_the_transfer_goes_on(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let hold = rig.hold(&stream)?;
    let upload = stream.upload(host, &dev)?;
    assert!(!upload.wait_timeout(Duration::ZERO) && !upload.wait_timeout(MOMENT));
    assert_eq!(upload.source()[..], values());
    hold.release();
    assert!(upload.wait_timeout(Duration::MAX) && upload.is_done());
    assert_eq!(upload.wait()?[..], read(&stream, &dev)?);
    Ok(())
}

/// `start` lets go of a transfer between a tracked owner and tracked device memory.
fn expect_parked(
    rig: &Rig,
    start: impl FnOnce(
        &Stream,
        cuda_pinned::Registered<Owner<'static>>,
        cuda_pinned::DeviceView<u32>,
    ) -> Outcome,
) -> Outcome {
    let (stream, host_gone, device_gone) =
        (Stream::new(rig.device())?, Flag::default(), Flag::default());
    let host = register(rig.device(), Owner::new(host_gone.on_drop()))?;
    let dev = foreign_view(rig, device_gone.on_drop())?;
    let hold = rig.hold(&stream)?;
    start(&stream, host, dev)?;
    rig.device().reclaim();
    assert!(!host_gone.is_raised() && !device_gone.is_raised() && !hold.timed_out());
    hold.release();
    eventually(|| host_gone.is_raised() && device_gone.is_raised());
    Ok(())
}

fn a_dropped_upload_keeps_both_sides_until_it_has_run(rig: &Rig) -> Outcome {
    expect_parked(rig, |stream, host, dev| {
        Ok(stream.upload(host, dev).map(drop)?)
    })
}

fn a_dropped_download_keeps_both_sides_until_it_has_run(rig: &Rig) -> Outcome {
    expect_parked(rig, |stream, host, dev| {
        Ok(stream.download(dev, host).map(drop)?)
    })
}

fn a_panic_parks_the_transfer_that_it_drops(rig: &Rig) -> Outcome {
    expect_parked(rig, |stream, host, dev| {
        let download = stream.download(dev, host)?;
        assert!(unwinds(move || (download, unwind::<()>())));
        Ok(())
    })
}

fn a_forgotten_transfer_leaks_and_still_runs(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let address = host.as_ptr();
    let hold = rig.hold(&stream)?;
    mem::forget(stream.upload(host, &dev)?);
    hold.release();
    assert_eq!(read(&stream, &dev)?, values());
    rig.device().reclaim();
    assert!(is_pinned(rig, address)?);
    Ok(())
}

fn a_transfer_outlives_its_stream_and_its_thread(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let back = alloc(rig.device(), LEN)?;
    rig.busy(&stream, MOMENT)?;
    let start = move || (stream.upload(host, &dev), stream.download(&dev, back));
    let (upload, download) = thread::spawn(start).join().unwrap();
    assert_eq!(download?.wait()?[..], upload?.wait()?[..]);
    Ok(())
}

fn a_destructor_that_panics_stops_no_later_release(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let gone = Flag::default();
    let twice = || std::panic::resume_unwind(Box::new(OnDrop::new(unwind)));
    let owners = [OnDrop::new(unwind), OnDrop::new(twice), gone.on_drop()];
    for on_drop in owners {
        drop(stream.upload(register(rig.device(), Owner::new(on_drop))?, &dev)?);
    }
    eventually(|| gone.is_raised());
    Ok(())
}

fn a_destructor_may_use_the_library(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (done, other, view) = (Flag::default(), stream.clone(), dev.view());
    let flag = done.clone();
    let owner = Owner::new(OnDrop::new(move || {
        drop(other.upload(host, view).unwrap());
        other.synchronize().unwrap();
        other.device().reclaim();
        flag.raise();
    }));
    drop(stream.download(&dev, register(rig.device(), owner)?)?);
    eventually(|| done.is_raised());
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn dropping_does_not_wait_where_releases_stall(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let finished = stream.upload(host, &dev)?;
    stream.synchronize()?;
    let hold = rig.hold(&stream)?;
    drop(dev);
    drop(finished);
    assert!(!hold.timed_out());
    Ok(())
}

fn ranges_move_and_the_whole_buffer_comes_back(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let host = stream
        .upload_range(host, 10..20, dev.slice(..10)?)?
        .wait()?;
    let host = stream
        .download_range(dev.slice(..11)?, host, LEN - 11..)?
        .wait()?;
    let host = stream.upload_range(host, LEN.., dev.slice(..0)?)?.wait()?;
    let mut expected = values();
    expected.copy_within(10..20, LEN - 11);
    expected[LEN - 1] = 0;
    assert_eq!(host[..], expected);
    Ok(())
}

fn bad_input_enqueues_nothing_and_gives_the_buffer_back(rig: &Rig) -> Outcome {
    use Bound::{Excluded, Included, Unbounded};
    let (stream, host, dev) = setup(rig)?;
    let host = refused(
        stream.upload(host, dev.slice(1..)?),
        ErrorKind::LengthMismatch,
    );
    let mut host = refused(
        stream.download_range(&dev, host, 1..),
        ErrorKind::LengthMismatch,
    );
    for range in [
        (Included(1), Included(LEN)),
        (Included(2), Excluded(1)),
        (Excluded(usize::MAX), Unbounded),
        (Unbounded, Included(usize::MAX)),
    ] {
        host = refused(
            stream.upload_range(host, range, &dev),
            ErrorKind::OutOfBounds,
        );
        host = refused(
            stream.download_range(&dev, host, range),
            ErrorKind::OutOfBounds,
        );
    }
    assert_eq!(read(&stream, &dev)?, [0; LEN]);
    assert_eq!(host[..], values());
    Ok(())
}

fn a_range_that_panics_enqueues_nothing(rig: &Rig) -> Outcome {
    struct Panics;

    impl RangeBounds<usize> for Panics {
        fn start_bound(&self) -> Bound<&usize> {
            Bound::Unbounded
        }

        fn end_bound(&self) -> Bound<&usize> {
            unwind()
        }
    }

    let (stream, host, dev) = setup(rig)?;
    assert!(unwinds(|| stream.upload_range(host, Panics, &dev)));
    assert_eq!(read(&stream, &dev)?, [0; LEN]);
    Ok(())
}

fn upload_from_threads(rig: &Rig, devices: &[cuda_pinned::Device]) -> Outcome {
    let buffer = Arc::new(PinnedBuf::from_slice(rig.device(), &values())?);
    let registered = Arc::new(register(rig.device(), Arc::<[u32]>::from(values()))?);
    let start = Barrier::new(devices.len());
    let upload = |gpu| {
        start.wait();
        let stream = Stream::new(gpu)?;
        let dev = DeviceBuf::zeroed(gpu, 2 * LEN)?;
        for _ in 0..20 {
            drop(stream.upload(buffer.clone(), dev.slice(..LEN)?)?);
            stream
                .upload(registered.clone(), dev.slice(LEN..)?)?
                .wait()?;
        }
        read(&stream, &dev)
    };
    thread::scope(|threads| {
        for thread in Vec::from_iter(devices.iter().map(|gpu| threads.spawn(|| upload(gpu)))) {
            assert_eq!(thread.join().unwrap().unwrap(), values().repeat(2));
        }
    });
    eventually(|| Arc::strong_count(&buffer) == 1);
    Ok(())
}

fn threads_upload_one_arc_to_their_own_streams(rig: &Rig) -> Outcome {
    upload_from_threads(rig, &vec![rig.device().clone(); 4])
}

fn one_arc_uploads_to_two_devices_at_once(rig: &Rig) -> Outcome {
    upload_from_threads(rig, &[sim(rig).device(0)?, sim(rig).device(1)?])
}

fn memory_of_another_device_is_refused(rig: &Rig) -> Outcome {
    let (stream, host, _) = setup(rig)?;
    for other in [sim(rig).device(1)?, Sim::new().device(0)?] {
        let dev = DeviceBuf::zeroed(&other, LEN)?;
        let result = stream.scope(|s| s.upload(&host, &dev));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::WrongDevice);
    }
    let dev = DeviceBuf::zeroed(&sim(rig).device(1)?, LEN)?;
    assert_eq!(
        size_of_val(&refused(stream.upload(host, &dev), ErrorKind::WrongDevice)[..]),
        BYTES
    );
    assert_eq!(sim(rig).calls("cudaMemcpyAsync"), 0);
    Ok(())
}

fn events_are_reused(rig: &Rig) -> Outcome {
    let (stream, mut host, dev) = setup(rig)?;
    for _ in 0..50 {
        host = stream.upload(host, &dev)?.wait()?;
    }
    assert_eq!(sim(rig).calls("cudaEventCreateWithFlags"), 1);
    Ok(())
}
