//! The ring that producers fill in place.

use std::thread;
use std::time::Duration;

use cuda_pinned::sim::Failure;
use cuda_pinned::{DeviceBuf, ErrorKind, Ring, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;
use crate::staging::read_back;

cases![
    both(producers_on_several_threads_send_partly_filled_slots),
    both(a_full_ring_holds_the_producer_back),
    both(a_refused_slot_comes_back_with_its_contents),
    both(slots_in_flight_outlive_the_ring),
    both(a_ring_of_nothing_or_of_too_much_is_refused),
    sim(a_long_ring_asks_about_few_events),
    sim(a_slot_of_unknown_fate_is_never_handed_out_again).leaks(),
];

fn producers_on_several_threads_send_partly_filled_slots(rig: &Rig) -> Outcome {
    const STEP: usize = 3001;
    let (stream, ring) = (
        Stream::new(rig.device())?,
        Ring::<u8>::new(rig.device(), 3, 5000)?,
    );
    let (source, dev) = (
        data::random::<u8>(200_000, 1),
        DeviceBuf::zeroed(rig.device(), 200_000)?,
    );
    thread::scope(|threads| {
        for producer in 0..4 {
            let (ring, stream, source, dev) = (ring.clone(), &stream, &source, &dev);
            threads.spawn(move || {
                for (index, part) in source.chunks(STEP).enumerate().skip(producer).step_by(4) {
                    let mut slot = ring.acquire().unwrap();
                    slot[..part.len()].copy_from_slice(part);
                    let place = dev.slice(index * STEP..index * STEP + part.len()).unwrap();
                    slot.upload(stream, place).unwrap();
                }
            });
        }
    });
    Ok(data::compare(&read_back(&stream, &dev)?, &source)?)
}

fn a_full_ring_holds_the_producer_back(rig: &Rig) -> Outcome {
    let (stream, ring) = (
        Stream::new(rig.device())?,
        Ring::<u8>::new(rig.device(), 2, 100)?,
    );
    let dev = DeviceBuf::zeroed(rig.device(), 100)?;
    let hold = rig.hold(&stream)?;
    let sent = ring.acquire()?.upload(&stream, &dev)?;
    let unsent = ring.acquire()?;
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        assert_eq!(
            ring.acquire_timeout(timeout).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    }
    drop(unsent);
    let unsent = ring.acquire_timeout(Duration::ZERO)?;
    assert!(!sent.is_done());
    hold.release();
    assert_ne!(ring.acquire()?.as_ptr(), unsent.as_ptr());
    assert!(sent.is_done());
    Ok(())
}

fn a_refused_slot_comes_back_with_its_contents(rig: &Rig) -> Outcome {
    let (stream, ring) = (
        Stream::new(rig.device())?,
        Ring::<u32>::new(rig.device(), 1, 4)?,
    );
    let mut slot = ring.acquire()?;
    slot.copy_from_slice(&[1, 2, 3, 4]);
    let (error, slot) = slot
        .upload(&stream, &DeviceBuf::zeroed(rig.device(), 5)?)
        .unwrap_err()
        .into_parts();
    assert_eq!(error.kind(), ErrorKind::OutOfBounds);
    assert_eq!(slot.unwrap()[..], [1, 2, 3, 4]);
    Ok(())
}

fn slots_in_flight_outlive_the_ring(rig: &Rig) -> Outcome {
    let (stream, ring) = (
        Stream::new(rig.device())?,
        Ring::<u8>::new(rig.device(), 2, 9000)?,
    );
    let dev = DeviceBuf::zeroed(rig.device(), 9000)?;
    let mut slot = ring.acquire()?;
    data::fill(&mut slot, 2);
    drop(ring);
    let hold = rig.hold(&stream)?;
    slot.upload(&stream, &dev)?;
    assert!(!hold.timed_out());
    hold.release();
    Ok(data::check(&read_back(&stream, &dev)?, 2)?)
}

fn a_ring_of_nothing_or_of_too_much_is_refused(rig: &Rig) -> Outcome {
    let kind = |slots, len| {
        Ring::<u64>::new(rig.device(), slots, len)
            .unwrap_err()
            .kind()
    };
    assert_eq!([kind(0, 1), kind(1, 0)], [ErrorKind::InvalidArgument; 2]);
    assert_eq!(
        [kind(1, usize::MAX), kind(usize::MAX, 1)],
        [ErrorKind::TooLarge; 2]
    );
    assert_eq!(kind(1 << 38, 1), ErrorKind::OutOfMemory);
    Ok(())
}

fn a_slot_of_unknown_fate_is_never_handed_out_again(rig: &Rig) -> Outcome {
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 4096)?);
    let ring = Ring::<u8>::new(gpu, 1, 4096)?;
    let _hold = rig.hold(&stream)?;
    ring.acquire()?.upload(&stream, &dev)?;
    sim.inject(Failure::of("cudaEventQuery").for_good());
    assert_eq!(ring.acquire().unwrap_err().call(), Some("cudaEventQuery"));
    drop(ring);
    assert!(gpu.leaked_bytes() >= 4096 && sim.report().pinned_bytes == 4096);
    Ok(())
}

fn a_long_ring_asks_about_few_events(rig: &Rig) -> Outcome {
    const SLOTS: usize = 2000;
    let (gpu, sim) = (rig.device(), rig.as_sim().ok_or("not a simulator")?);
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 8)?);
    let (ring, hold) = (Ring::<u8>::new(gpu, SLOTS, 8)?, sim.hold(&stream)?);
    for _ in 0..SLOTS {
        ring.acquire()?.upload(&stream, &dev)?;
    }
    // The library's own thread polls too, so the least of a few tries counts.
    let fewest_calls = |expected: bool| {
        let calls = |_| {
            let before = sim.calls("cudaEventQuery");
            let slot = ring.acquire_timeout(Duration::ZERO);
            assert_eq!(slot.is_ok(), expected);
            (sim.calls("cudaEventQuery") - before, slot)
        };
        Vec::from_iter((0..5).map(calls))
            .iter()
            .map(|(calls, _)| *calls)
            .min()
    };
    assert!(fewest_calls(false) <= Some(2));
    hold.release();
    sim.settle();
    assert!(fewest_calls(true) <= Some(2));
    Ok(())
}
