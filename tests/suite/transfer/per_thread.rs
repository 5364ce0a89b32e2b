//! The per-thread stream: one `Stream`, and a queue for each thread.

use std::sync::{Barrier, mpsc};
use std::thread;

use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    DeviceBuf, ErrorKind, HostView, PinnedBuf, Ring, Stager, Stream, alloc, register,
};
use cuda_pinned_rig::{Hold, Rig, data};

use super::sides::{Sides, expect_replay, start};
use crate::fixture::{
    Flag, LEN, MOMENT, Owner, block_on, elsewhere, eventually, is_pending, read, refused, setup,
    sim, values,
};
use crate::harness::Outcome;

cases![
    both(every_kind_of_copy_works_on_it),
    both(a_thread_does_not_wait_for_another),
    both(a_transfer_is_awaited_after_its_thread_has_ended),
    both(a_transfer_is_dropped_after_its_thread_has_ended),
    both(one_threads_later_event_does_not_end_anothers_transfer),
    both(a_scope_waits_for_every_thread),
    both(a_ring_reuses_the_slot_of_whichever_thread_is_done),
    both(another_thread_waits_for_a_stream_ordered_allocation),
    both(stream_ordered_memory_is_freed_on_any_thread_after_its_zeroing).ends_a_held_stream(),
    both(it_takes_turns_with_the_legacy_stream),
    both(a_capture_refuses_its_own_thread_alone),
    both(both_sides_outlive_the_thread_whose_stream_has_them).ends_a_held_stream(),
    both(the_per_thread_stream_records_its_own_thread_alone).own_process(),
    both(a_graph_waits_for_another_thread_s_allocation).own_process(),
    both(threads_end_behind_their_stream_ordered_allocations).own_process(),
    sim(the_callback_thread_is_started_once_for_each_device).machine(|| Sim::builder().devices(2)),
    sim(a_capture_starts_the_callback_thread_too),
    sim(starting_the_callback_thread_runs_no_hook).leaks(),
    sim(a_thread_has_a_queue_on_each_device).machine(|| Sim::builder().devices(2)),
    sim(a_scope_does_not_take_its_own_thread_for_another).exits(|exit| {
        let aborted = !exit.status.success() && exit.stderr.contains("borrowed memory");
        Ok(aborted.then_some(()).ok_or("the scope was to abort")?)
    }),
];

/// Has another thread hold its stream and do `work`, and stay alive while this one does `then`.
fn beside_a_held_thread<T: Send>(
    rig: &Rig,
    work: impl FnOnce() -> T + Send,
    then: impl FnOnce(&Hold, T) -> Outcome,
) -> Outcome {
    let ((send, receive), (alive, ended)) = (mpsc::channel(), mpsc::channel::<()>());
    thread::scope(|threads| {
        let alive = alive;
        let thread = threads.spawn(move || {
            let hold = rig.hold(&Stream::per_thread(rig.device())).unwrap();
            send.send((hold, work())).unwrap();
            _ = ended.recv();
        });
        let (hold, made) = receive.recv()?;
        let outcome = then(&hold, made);
        drop((hold, alive));
        // The scope alone would not wait for the driver's part of the thread's end.
        thread.join().unwrap();
        outcome
    })
}

fn every_kind_of_copy_works_on_it(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::per_thread(rig.device()));
    assert_eq!(stream.as_raw().addr(), 2);
    let (stager, large) = (Stager::new(gpu)?, data::random::<u32>(1 << 20, 2));
    let dev = DeviceBuf::zeroed_on(&stream, large.len())?;
    stager.upload(&stream, &large, &dev)?;
    data::compare(&stager.download_vec(&stream, &dev)?, &large)?;
    for (method, seed) in [(Method::Kernel, 3), (Method::Batch, 4), (Method::Loop, 5)] {
        let host = PinnedBuf::from_slice(gpu, &data::random::<u32>(LEN, seed))?;
        let halves = [0, LEN / 2].map(|at| Piece::new(LEN / 2).host(0, at).device(0, at));
        let upload = stream.upload_pieces(vec![host], [&dev], Plan::new(halves).prefer(method))?;
        data::check(&read(&stream, &dev.slice(..LEN)?)?, seed)?;
        upload.wait()?;
    }
    Ok(())
}

fn a_thread_does_not_wait_for_another(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let record = || stream.record().unwrap();
    beside_a_held_thread(rig, record, |hold, theirs| {
        let _host = stream.upload(host, &dev)?.wait()?;
        stream.synchronize()?;
        assert!(!theirs.is_done());
        stream.wait_for(&theirs)?;
        let behind = stream.record()?;
        assert!(!behind.wait_timeout(MOMENT));
        hold.release();
        Ok(behind.wait()?)
    })
}

fn a_transfer_is_awaited_after_its_thread_has_ended(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let back = alloc(rig.device(), LEN)?;
    let (upload, download) = elsewhere(|| {
        rig.busy(&stream, 3 * MOMENT).unwrap();
        (stream.upload(host, &dev), stream.download(&dev, back))
    });
    data::check(&block_on(download?)?, 1)?;
    Ok(upload?.wait().map(drop)?)
}

fn a_transfer_is_dropped_after_its_thread_has_ended(rig: &Rig) -> Outcome {
    let ((other, _host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let gone = Flag::default();
    let source = register(rig.device(), Owner::new(gone.on_drop()))?;
    let upload = elsewhere(|| {
        rig.busy(&stream, 3 * MOMENT).unwrap();
        stream.upload(source, &dev)
    })?;
    let end = upload.as_ref().clone();
    drop(upload);
    eventually(|| gone.is_raised());
    assert!(end.is_done());
    Ok(data::check(&read(&other, &dev)?, 1)?)
}

fn one_threads_later_event_does_not_end_anothers_transfer(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let upload = || stream.upload(host, &dev).unwrap();
    beside_a_held_thread(rig, upload, |hold, mut theirs| {
        let woken = Flag::default();
        assert!(is_pending(&mut theirs, &woken.waker()));
        for _ in 0..3 {
            rig.busy(&stream, MOMENT / 3)?;
            block_on(stream.record()?)?;
        }
        assert!(!woken.is_raised() && !theirs.is_done());
        hold.release();
        Ok(block_on(theirs).map(drop)?)
    })
}

fn a_scope_waits_for_every_thread(rig: &Rig) -> Outcome {
    let ((other, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let mut back = other.upload(host, &dev)?.wait()?;
    back.fill(0);
    let (slow, quick) = back.split_at_mut(LEN / 2);
    stream.scope(|s| {
        elsewhere(|| {
            rig.busy(&stream, 5 * MOMENT).unwrap();
            s.download(dev.slice(..LEN / 2)?, slow)
        })?;
        // More events than the other thread has, and later ones.
        for (index, part) in quick.chunks_mut(100).enumerate() {
            s.download(dev.slice(LEN / 2 + index * 100..)?.slice(..100)?, part)?;
        }
        Ok(())
    })?;
    Ok(data::check(&back, 1)?)
}

fn a_ring_reuses_the_slot_of_whichever_thread_is_done(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::per_thread(rig.device()));
    let (ring, dev) = (Ring::new(gpu, 2, LEN)?, DeviceBuf::zeroed(gpu, 2 * LEN)?);
    let send = |values: &[u32], at: usize| {
        let mut slot = ring.acquire_timeout(100 * MOMENT).unwrap();
        slot.copy_from_slice(values);
        let target = dev.slice(at..at + LEN).unwrap();
        slot.upload(&stream, target).unwrap()
    };
    beside_a_held_thread(
        rig,
        || send(&values(), 0),
        |hold, theirs| {
            for value in 0..3 {
                send(&[value; LEN], LEN);
            }
            hold.release();
            Ok(theirs.wait()?)
        },
    )?;
    assert_eq!(read(&stream, &dev)?, [values(), vec![2; LEN]].concat());
    Ok(())
}

fn another_thread_waits_for_a_stream_ordered_allocation(rig: &Rig) -> Outcome {
    let ((_, host, _dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    // Before the hold, since growing the driver's pool or loading its memset may wait.
    let _warm = DeviceBuf::<u32>::zeroed_on(&stream, LEN)?;
    let allocate = || DeviceBuf::zeroed_on(&stream, LEN).unwrap();
    beside_a_held_thread(rig, allocate, |hold, dev| {
        let upload = stream.upload(host, &dev)?;
        assert!(!upload.wait_timeout(MOMENT) || hold.timed_out());
        hold.release();
        upload.wait()?;
        Ok(data::check(&read(&stream, &dev)?, 1)?)
    })
}

/// The simulator's report shows a free that overtakes the zeroing.
fn stream_ordered_memory_is_freed_on_any_thread_after_its_zeroing(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::per_thread(rig.device()));
    let (_warm, leaked) = (
        DeviceBuf::<u32>::zeroed_on(&stream, LEN)?,
        gpu.leaked_bytes(),
    );
    let allocate = || (DeviceBuf::<u32>::zeroed_on(&stream, LEN), stream.record());
    beside_a_held_thread(rig, allocate, |hold, (dev, zeroed)| {
        dev?.free()?;
        // This thread's stream has not been made to wait.
        stream.synchronize()?;
        thread::sleep(MOMENT);
        assert!(!hold.timed_out());
        hold.release();
        Ok(zeroed?.wait()?)
    })?;
    assert_eq!(gpu.leaked_bytes(), leaked);
    Ok(())
}

fn it_takes_turns_with_the_legacy_stream(rig: &Rig) -> Outcome {
    let (mine, legacy) = (
        Stream::per_thread(rig.device()),
        Stream::legacy(rig.device()),
    );
    for (first, second) in [(&mine, &legacy), (&legacy, &mine)] {
        let (_, host, dev) = setup(rig)?;
        let hold = rig.hold(first)?;
        let upload = second.upload(host, &dev)?;
        assert!(!upload.wait_timeout(MOMENT));
        hold.release();
        upload.wait()?;
    }
    Ok(())
}

fn a_capture_refuses_its_own_thread_alone(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    let capture = rig.begin_capture(&stream)?;
    let host = refused(stream.upload(host, &dev), ErrorKind::Capturing);
    let _host = elsewhere(|| stream.upload(host, &dev)?.wait())?;
    capture.end()?;
    Ok(data::check(&read(&stream, &dev)?, 1)?)
}

fn both_sides_outlive_the_thread_whose_stream_has_them(rig: &Rig) -> Outcome {
    let ((gate, output), sides) = (start(rig)?, Sides::default());
    let stream = Stream::per_thread(rig.device());
    let work = sides.round_trip(rig, &stream, &output)?;
    let (hold, opened) = (rig.hold(&gate)?, gate.record()?);
    elsewhere(|| {
        stream.wait_for(&opened).unwrap();
        work().unwrap();
    });
    // This thread's later work says nothing of the other's.
    stream.record()?.wait()?;
    sides.expect_alive(rig);
    hold.release();
    sides.expect_released(rig);
    assert!(!hold.timed_out());
    Ok(data::compare(&output.to_vec(), &values())?)
}

/// The kernel first loads inside this capture, which unlike the others is of a blocking stream.
fn the_per_thread_stream_records_its_own_thread_alone(rig: &Rig) -> Outcome {
    let ((_, host, dev), sides) = (setup(rig)?, Sides::default());
    let (stream, theirs) = (Stream::per_thread(rig.device()), HostView::from(host));
    let output = HostView::from(alloc(rig.device(), LEN)?);
    let work = sides.round_trip(rig, &stream, &output)?;
    let graph = rig.capture(&stream, || {
        work()?;
        Ok(elsewhere(|| {
            stream.enqueue_download(&dev, &theirs)?;
            stream.synchronize()
        })?)
    })?;
    assert_eq!(theirs.to_vec(), [0; LEN], "the other thread was recorded");
    assert_eq!(output.to_vec(), [0; LEN], "recording ran the work");
    theirs.write(&values())?;
    sides.expect_alive(rig);
    expect_replay(&graph, &stream, &output)?;
    data::compare(&theirs.to_vec(), &values())?;
    drop(graph);
    sides.expect_released(rig);
    Ok(())
}

fn a_graph_waits_for_another_thread_s_allocation(rig: &Rig) -> Outcome {
    let ((gate, output), gpu) = (start(rig)?, rig.device());
    let (stream, gone) = (Stream::per_thread(gpu), Flag::default());
    let owner = register(gpu, Owner::new(gone.on_drop()));
    let input = HostView::from(owner.map_err(cuda_pinned::Error::from)?);
    let (_hold, opened) = (rig.hold_at_most(&gate, MOMENT)?, gate.record()?);
    let dev = elsewhere(|| {
        stream.wait_for(&opened)?;
        DeviceBuf::zeroed_on(&stream, LEN)
    })?;
    let graph = rig.capture(&stream, || {
        stream.enqueue_upload(&input, &dev)?;
        Ok(stream.enqueue_download(&dev, &output)?)
    })?;
    assert!(opened.is_done());
    drop((input, dev));
    expect_replay(&graph, &stream, &output)?;
    drop(graph);
    eventually(|| gone.is_raised());
    gpu.reclaim();
    assert_eq!(gpu.leaked_bytes(), 0);
    Ok(())
}

/// In a new process, where the driver has not yet started its thread for host functions.
fn threads_end_behind_their_stream_ordered_allocations(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::per_thread(rig.device()));
    let source = HostView::from(PinnedBuf::from_slice(gpu, &values())?);
    let all_enqueued = Barrier::new(4);
    let work = || {
        rig.busy(&stream, 5 * MOMENT).unwrap();
        let dev = DeviceBuf::zeroed_on(&stream, LEN).unwrap();
        let upload = stream.upload(source.clone(), &dev).unwrap();
        all_enqueued.wait();
        (upload, dev)
    };
    let ended = thread::scope(|threads| {
        let running = [(); 4].map(|()| threads.spawn(work));
        running.map(|thread| thread.join().unwrap())
    });
    for (upload, dev) in ended {
        upload.wait()?;
        data::check(&read(&stream, &dev)?, 1)?;
    }
    Ok(())
}

fn the_callback_thread_is_started_once_for_each_device(rig: &Rig) -> Outcome {
    let starts = || sim(rig).calls("cuLaunchHostFunc");
    Stream::new(rig.device())?.record()?;
    assert_eq!(starts(), 0);
    sim(rig).inject(Failure::of("cuLaunchHostFunc"));
    assert!(Stream::per_thread(rig.device()).record().is_err());
    for (ordinal, so_far) in [(0, 2), (0, 2), (1, 3), (1, 3)] {
        let stream = Stream::per_thread(&sim(rig).device(ordinal)?);
        elsewhere(|| stream.record())?;
        assert_eq!(starts(), so_far);
    }
    Ok(())
}

fn a_capture_starts_the_callback_thread_too(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    rig.capture(&stream, || Ok(stream.enqueue_upload(&host.into(), &dev)?))?;
    assert_eq!(sim(rig).calls("cuLaunchHostFunc"), 1);
    Ok(())
}

fn starting_the_callback_thread_runs_no_hook(rig: &Rig) -> Outcome {
    let (send, heard_on) = mpsc::channel();
    (rig.device()).on_drop_error(move |_| _ = send.send(thread::current().id()));
    sim(rig).inject(Failure::of("cudaStreamDestroy"));
    Stream::per_thread(rig.device()).synchronize()?;
    assert_ne!(heard_on.recv()?, thread::current().id());
    Ok(())
}

fn a_thread_has_a_queue_on_each_device(rig: &Rig) -> Outcome {
    let first = Stream::per_thread(rig.device());
    let second = Stream::per_thread(&sim(rig).device(1)?);
    let hold = rig.hold(&first)?;
    let (held, woken) = (first.record()?, Flag::default());
    let mut waiting = held.clone().into_future();
    assert!(is_pending(&mut waiting, &woken.waker()));
    rig.busy(&second, MOMENT)?;
    block_on(second.record()?)?;
    assert!(!woken.is_raised() && !held.is_done());
    hold.release();
    Ok(block_on(waiting)?)
}

/// With no answer about an event, waiting for the stream helps only on the thread that recorded it.
fn a_scope_does_not_take_its_own_thread_for_another(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::per_thread(rig.device()));
    Ok(stream.scope(|s| {
        elsewhere(|| {
            std::mem::forget(sim(rig).hold(&stream)?);
            s.upload(&host, &dev)
        })?;
        for call in ["cudaEventSynchronize", "cudaEventQuery"] {
            sim(rig).inject(Failure::of(call).for_good());
        }
        Ok(())
    })?)
}
