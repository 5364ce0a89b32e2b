//! Freeing stream-ordered memory, beside captures and the user's own kernels.

use std::thread;
use std::time::{Duration, Instant};

use cuda_pinned::{DeviceBuf, HostView, Stream, alloc, register};
use cuda_pinned_rig::{Rig, data};

use super::sides::{Sides, expect_replay, start};
use crate::fixture::{Flag, LEN, MOMENT, OnDrop, Owner, eventually, sim};
use crate::harness::Outcome;

cases![
    both(a_warm_up_s_memory_is_freed_during_the_capture).own_process(),
    both(frees_and_captures_race).own_process().seconds(150),
    both(the_free_follows_the_kernels_before_the_drop).own_process(),
    sim(memory_dropped_in_a_capture_goes_with_the_next_call),
    sim(overdue_memory_outlives_the_handle_of_another_library_s_stream),
    sim(a_reclaim_frees_on_no_user_s_stream),
];

fn a_warm_up_s_memory_is_freed_during_the_capture(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let work = sides.round_trip(rig, &stream, &output)?;
    for _ in 0..5 {
        stream.enqueue_upload(&output, &DeviceBuf::zeroed_on(&stream, LEN)?)?;
        stream.synchronize()?;
        let graph = rig.capture(&stream, || {
            thread::sleep(MOMENT);
            work.clone()()
        })?;
        expect_replay(&graph, &stream, &output)?;
    }
    drop(work);
    sides.expect_released(rig);
    assert_eq!(rig.device().leaked_bytes(), 0);
    Ok(())
}

/// How long a race is run for. A free on a capturing stream kills the real driver within seconds.
pub fn race_time(rig: &Rig) -> Duration {
    let seconds = std::env::var("CUDA_PINNED_RACE_SECONDS").map(|text| text.parse().unwrap());
    Duration::from_secs_f32(rig.as_sim().map_or(seconds.unwrap_or(3.0), |_| 0.3))
}

fn frees_and_captures_race(rig: &Rig) -> Outcome {
    let (gpu, mut rng) = (rig.device(), fastrand::Rng::with_seed(1));
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, 16)?);
    let (host, began) = (HostView::from(alloc::<u32>(gpu, 16)?), Instant::now());
    let mut captures = 0;
    while began.elapsed() < race_time(rig) {
        for _ in 0..rng.usize(1..=8) {
            let scratch = DeviceBuf::zeroed_on(&stream, 16)?;
            match rng.bool() {
                true => stream.enqueue_upload(&host, &scratch)?,
                false => drop(stream.lend(scratch, drop)?),
            }
        }
        stream.synchronize()?;
        rig.capture(&stream, || Ok(stream.enqueue_upload(&host, &dev)?))?
            .launch(&stream)?;
        captures += 1;
    }
    stream.synchronize()?;
    gpu.reclaim();
    println!("{captures} captures in {:?}", began.elapsed());
    assert_eq!(gpu.leaked_bytes(), 0);
    Ok(())
}

/// The simulator reports an early free. On a GPU, the next allocation would overwrite the data.
fn the_free_follows_the_kernels_before_the_drop(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (home, other) = (Stream::new(gpu)?, Stream::new(gpu)?);
    let (result, host) = (DeviceBuf::<f64>::zeroed(gpu, LEN)?, alloc(gpu, LEN)?);
    let input = HostView::from(host);
    let hidden = Flag::default();
    let carrier = |on_drop| register(gpu, Owner::new(on_drop)).map_err(cuda_pinned::Error::from);
    // The first of each may wait for running kernels.
    let _warm = DeviceBuf::<u8>::zeroed_on(&other, 1)?;
    // SAFETY: the buffer has `LEN` values, and outlives the wait below.
    unsafe {
        rig.axpb(
            &home,
            1.0,
            result.device_address(),
            0.0,
            result.device_address(),
            LEN,
        )
    }?;
    for way in 0..4 {
        let value = f64::from(way + 1);
        input.write(&[value; LEN])?;
        let scratch = DeviceBuf::<f64>::zeroed_on(&home, LEN)?;
        other.enqueue_upload(&input, &scratch)?;
        let upload = other.upload(input.clone(), &scratch)?;
        other.synchronize()?;
        rig.busy(&home, 3 * MOMENT)?;
        // SAFETY: both have `LEN` values, and the free is promised to follow this kernel.
        unsafe {
            rig.axpb(
                &home,
                1.0,
                scratch.device_address(),
                0.0,
                result.device_address(),
                LEN,
            )
        }?;
        match way {
            0 => drop((scratch, upload)),
            1 => drop((other.lend(scratch, drop)?, upload)),
            2 => drop(rig.capture(&home, || {
                drop((scratch, upload));
                Ok(home.enqueue_upload(&input, &result)?)
            })?),
            _ => {
                let raised = hidden.on_drop();
                let owner = carrier(OnDrop::new(move || drop((scratch, upload, raised))))?;
                drop(other.lend(owner, drop).map_err(cuda_pinned::Error::from)?);
                eventually(|| hidden.is_raised());
            }
        }
        thread::sleep(MOMENT / 3);
        gpu.reclaim();
        let _reused = DeviceBuf::<f64>::zeroed_on(&other, LEN)?;
        data::compare(&crate::fixture::read(&home, &result)?, &[value; LEN])?;
    }
    assert_eq!(gpu.leaked_bytes(), 0);
    Ok(())
}

fn memory_dropped_in_a_capture_goes_with_the_next_call(rig: &Rig) -> Outcome {
    let in_use = || {
        rig.device().reclaim();
        sim(rig).report().device_bytes
    };
    for way in 0..3 {
        let stream = Stream::new(rig.device())?;
        let scratch = DeviceBuf::<u8>::zeroed_on(&stream, LEN)?;
        let capture = rig.begin_capture(&stream)?;
        drop(scratch);
        capture.end()?;
        assert_eq!(in_use(), LEN);
        match way {
            0 => drop(stream),
            1 => drop(DeviceBuf::<u8>::zeroed_on(&stream, 1)?),
            _ => stream.synchronize()?,
        }
        eventually(|| in_use() == 0);
    }
    assert_eq!(rig.device().leaked_bytes(), 0);
    Ok(())
}

fn overdue_memory_outlives_the_handle_of_another_library_s_stream(rig: &Rig) -> Outcome {
    let (gpu, theirs) = (rig.device(), Stream::new(rig.device())?);
    // SAFETY: the clone keeps the handle live.
    let wrap = || unsafe { Stream::from_raw(gpu, theirs.as_raw(), theirs.clone()) }.unwrap();
    let captured = DeviceBuf::<u8>::zeroed_on(&wrap(), LEN)?;
    let capture = rig.begin_capture(&theirs)?;
    drop(captured);
    capture.end()?;

    let (hidden, dropped) = (
        DeviceBuf::<u8>::zeroed_on(&Stream::legacy(gpu), LEN)?,
        Flag::default(),
    );
    let raised = dropped.on_drop();
    let owner = register(gpu, Owner::new(OnDrop::new(move || drop((hidden, raised)))));
    let owner = owner.map_err(cuda_pinned::Error::from)?;
    drop(
        Stream::new(gpu)?
            .lend(owner, drop)
            .map_err(cuda_pinned::Error::from)?,
    );
    eventually(|| dropped.is_raised());

    assert_eq!(sim(rig).report().device_bytes, 2 * LEN);
    wrap().synchronize()?;
    Stream::legacy(gpu).synchronize()?;
    gpu.reclaim();
    assert_eq!((sim(rig).report().device_bytes, gpu.leaked_bytes()), (0, 0));
    Ok(())
}

/// Its caller may be any thread, so it is no better placed than the background threads.
fn a_reclaim_frees_on_no_user_s_stream(rig: &Rig) -> Outcome {
    let _no_threads = sim(rig).inject(cuda_pinned::sim::Failure::of("pthread_create").for_good());
    let (stream, output) = start(rig)?;
    stream.enqueue_upload(&output, &DeviceBuf::zeroed_on(&stream, LEN)?)?;
    stream.synchronize()?;
    let capture = rig.begin_capture(&stream)?;
    rig.device().reclaim();
    capture.end()?;
    assert_eq!(sim(rig).report().device_bytes, 0);
    Ok(())
}
