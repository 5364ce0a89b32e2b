//! Awaiting transfers and events.

use std::task::Waker;
use std::{io, thread};

use cuda_pinned::sim::Failure;
use cuda_pinned::{DeviceBuf, Error, Stream, alloc, register};
use cuda_pinned_rig::Rig;
use tokio::runtime::{Builder, Runtime};

use crate::fixture::{
    Flag, LEN, MOMENT, OnDrop, Owner, block_on, eventually, foreign_view, is_pending, read, setup,
    sim, unwind, values, waker,
};
use crate::harness::Outcome;

cases![
    both(a_hand_made_executor_is_woken),
    both(tokio_tasks_make_round_trips),
    both(a_cancelled_task_parks_its_buffer),
    both(only_the_latest_waker_is_woken),
    both(a_dropped_future_lets_go_of_its_waker),
    both(a_waker_that_panics_stops_no_other),
    both(a_slow_stream_delays_no_other),
    both(an_early_transfer_wakes_before_a_later_one_ends),
    sim(a_slow_destructor_delays_no_wake_up),
    sim(an_executor_frees_no_device_memory),
    sim(awaiting_works_where_no_thread_can_start),
];

fn tokio() -> io::Result<Runtime> {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_time()
        .build()
}

fn a_hand_made_executor_is_woken(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    rig.busy(&stream, MOMENT)?;
    let mut host = block_on(stream.upload(host, &dev)?)?;
    host.fill(0);
    assert_eq!(block_on(stream.download(&dev, host)?)?[..], values());
    rig.busy(&stream, MOMENT)?;
    let event = stream.record()?;
    block_on(event.clone())?;
    assert!(event.is_done());
    Ok(())
}

fn tokio_tasks_make_round_trips(rig: &Rig) -> Outcome {
    let runtime = tokio()?;
    let tasks = Vec::from_iter((0..4).map(|task| {
        let gpu = rig.device().clone();
        runtime.spawn(async move {
            let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, LEN)?);
            let mut host = alloc::<u32>(&gpu, LEN)?;
            for value in (task..100).step_by(4) {
                host.fill(value);
                host = stream.upload(host, &dev)?.await?;
                host.fill(u32::MAX);
                host = stream.download(&dev, host)?.await?;
                assert_eq!(host[..], [value; LEN]);
            }
            Ok::<_, Error>(())
        })
    }));
    tasks
        .into_iter()
        .try_for_each(|task| Ok(runtime.block_on(task)??))
}

fn a_cancelled_task_parks_its_buffer(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let (runtime, gone) = (tokio()?, Flag::default());
    let host = register(rig.device(), Owner::new(gone.on_drop()))?;
    let hold = rig.hold(&stream)?;
    let mut task = runtime.spawn(stream.upload(host, &dev)?);
    assert!(
        runtime
            .block_on(async { tokio::time::timeout(MOMENT, &mut task).await })
            .is_err()
    );
    task.abort();
    assert!(
        runtime
            .block_on(task)
            .is_err_and(|error| error.is_cancelled())
    );
    rig.device().reclaim();
    assert!(!gone.is_raised() && !hold.timed_out());
    hold.release();
    eventually(|| gone.is_raised());
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn only_the_latest_waker_is_woken(rig: &Rig) -> Outcome {
    let (stream, old, new) = (Stream::new(rig.device())?, Flag::default(), Flag::default());
    let hold = rig.hold(&stream)?;
    let mut passed = stream.record()?.into_future();
    assert!(is_pending(&mut passed, &old.waker()) && is_pending(&mut passed, &new.waker()));
    hold.release();
    eventually(|| new.is_raised());
    assert!(!old.is_raised() && !is_pending(&mut passed, Waker::noop()));
    Ok(())
}

fn a_dropped_future_lets_go_of_its_waker(rig: &Rig) -> Outcome {
    let (stream, gone) = (Stream::new(rig.device())?, Flag::default());
    let _hold = rig.hold(&stream)?;
    let (mut passed, task) = (stream.record()?.into_future(), gone.on_drop());
    assert!(is_pending(
        &mut passed,
        &waker(move || _ = std::hint::black_box(&task))
    ));
    assert!(!gone.is_raised());
    drop(passed);
    assert!(gone.is_raised());
    Ok(())
}

fn a_waker_that_panics_stops_no_other(rig: &Rig) -> Outcome {
    let (stream, woken) = (Stream::new(rig.device())?, Flag::default());
    let twice = || std::panic::resume_unwind(Box::new(OnDrop::new(unwind)));
    let hold = rig.hold(&stream)?;
    let event = stream.record()?;
    let _futures = [waker(unwind), waker(twice), woken.waker()].map(|waker| {
        let mut passed = event.clone().into_future();
        assert!(is_pending(&mut passed, &waker));
        passed
    });
    hold.release();
    eventually(|| woken.is_raised());
    Ok(())
}

fn a_slow_stream_delays_no_other(rig: &Rig) -> Outcome {
    let (quick, host, dev) = setup(rig)?;
    let slow = Stream::new(rig.device())?;
    let hold = rig.hold(&slow)?;
    let mut stuck = slow.record()?.into_future();
    assert!(is_pending(&mut stuck, Waker::noop()));
    rig.busy(&quick, MOMENT)?;
    let _host = block_on(quick.upload(host, &dev)?)?;
    let waited = !is_pending(&mut stuck, Waker::noop());
    hold.release();
    assert!(!waited);
    Ok(block_on(stuck)?)
}

fn an_early_transfer_wakes_before_a_later_one_ends(rig: &Rig) -> Outcome {
    let (stream, woken) = (Stream::new(rig.device())?, Flag::default());
    let (first, mut early) = (rig.hold(&stream)?, stream.record()?.into_future());
    let (_second, mut late) = (rig.hold(&stream)?, stream.record()?.into_future());
    assert!(is_pending(&mut late, Waker::noop()) && is_pending(&mut early, &woken.waker()));
    first.release();
    eventually(|| woken.is_raised());
    assert!(!is_pending(&mut early, Waker::noop()) && is_pending(&mut late, Waker::noop()));
    Ok(())
}

fn a_slow_destructor_delays_no_wake_up(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (entered, may_leave) = (Flag::default(), Flag::default());
    let flags = (entered.clone(), may_leave.clone());
    let owner = Owner::new(OnDrop::new(move || {
        flags.0.raise();
        while !flags.1.is_raised() {
            thread::sleep(MOMENT);
        }
    }));
    drop(stream.upload(register(rig.device(), owner)?, &dev)?);
    eventually(|| entered.is_raised());
    let _release = may_leave.on_drop();
    rig.busy(&stream, MOMENT)?;
    assert_eq!(block_on(stream.upload(host, &dev)?)?.len(), LEN);
    Ok(())
}

fn an_executor_frees_no_device_memory(rig: &Rig) -> Outcome {
    let (stream, host, _) = setup(rig)?;
    let (sender, freed_on) = std::sync::mpsc::channel();
    let dev = foreign_view(
        rig,
        OnDrop::new(move || _ = sender.send(thread::current().id())),
    )?;
    block_on(stream.upload(host, dev)?)?;
    assert_ne!(freed_on.recv()?, thread::current().id());
    Ok(())
}

fn awaiting_works_where_no_thread_can_start(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let injected = sim(rig).inject(Failure::of("pthread_create").for_good());
    let hold = rig.hold(&stream)?;
    let (mut upload, woken) = (stream.upload(host, &dev)?, Flag::default());
    assert!(is_pending(&mut upload, &woken.waker()) && woken.is_raised() && injected.fired());
    hold.release();
    assert_eq!(block_on(upload)?[..], read(&stream, &dev)?);
    Ok(())
}
