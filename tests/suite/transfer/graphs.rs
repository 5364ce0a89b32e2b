//! Copies with no handle, on ordinary streams and in graphs.

use std::time::{Duration, Instant};
use std::{iter, thread};

use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::sim::{Failure, Sim, ViolationKind};
use cuda_pinned::{
    CudaError, DeviceBuf, ErrorKind, HostView, PinnedBuf, Pool, Stream, alloc, register,
};
use cuda_pinned_rig::{Rig, Template, data};

use super::sides::{Sides, expect_replay, start};
use crate::fixture::{
    BYTES, Flag, LEN, MOMENT, Owner, eventually, kind, read, refused, setup, sim, unwind, unwinds,
    values,
};
use crate::harness::Outcome;

// CUDA lets go of a graph's memory some time after the graph, and that release would stall behind
// a later case's held stream. So a case waits for it, or has a process of its own.
cases![
    both(both_sides_live_until_the_stream_has_passed),
    both(a_repeated_copy_keeps_its_sides_until_its_last_turn),
    both(each_replay_copies_what_the_view_holds_then).own_process(),
    both(pieces_replay_by_every_method).own_process(),
    sim(pieces_replay_by_every_method_at_other_addresses)
        .machine(|| Sim::builder().host_addresses(false)),
    both(more_pieces_than_one_launch_takes_replay).own_process(),
    sim(a_small_step_is_one_kernel_each_way),
    both(a_graph_replays_after_every_handle_is_dropped),
    both(a_launch_keeps_the_memory_after_its_graph_is_gone),
    both(a_pool_gets_its_block_back_from_a_graph).own_process(),
    both(another_library_s_stream_records_too),
    both(an_abandoned_capture_leaks_nothing),
    both(a_spoiled_capture_is_refused_and_leaks_nothing),
    both(refusals_leave_the_capture_intact),
    both(the_kernel_can_first_load_inside_a_capture).own_process(),
    both(a_graph_waits_for_stream_ordered_memory_to_exist).own_process(),
    both(stream_ordered_memory_is_freed_during_a_later_capture),
    both(a_part_comes_back_from_a_graph).own_process(),
    sim(a_second_device_records_only_its_own_memory).machine(|| Sim::builder().devices(2)),
    sim(no_node_is_added_unless_its_memory_is_retained),
    #[cfg(target_os = "linux")]
    sim(a_forked_child_is_refused_and_leaves_the_graph_whole).own_process(),
    sim(a_replay_over_freed_memory_is_reported).leaks(),
    gpu(a_clone_keeps_the_memory),
    gpu(a_child_graph_keeps_the_memory),
    gpu(an_update_swaps_the_memory_that_is_kept),
];

fn both_sides_live_until_the_stream_has_passed(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let work = sides.round_trip(rig, &stream, &output)?;
    let hold = rig.hold(&stream)?;
    work()?;
    sides.expect_alive(rig);
    assert_eq!(output.to_vec(), [0; LEN]);
    hold.release();
    sides.expect_released(rig);
    assert!(!hold.timed_out());
    Ok(data::compare(&output.to_vec(), &values())?)
}

fn a_repeated_copy_keeps_its_sides_until_its_last_turn(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let work = sides.round_trip(rig, &stream, &output)?;
    let first = rig.hold(&stream)?;
    work.clone()()?;
    let (between, second) = (stream.record()?, rig.hold(&stream)?);
    work()?;
    first.release();
    between.wait()?;
    sides.expect_alive(rig);
    second.release();
    sides.expect_released(rig);
    assert!(!first.timed_out() && !second.timed_out());
    Ok(data::compare(&output.to_vec(), &values())?)
}

fn each_replay_copies_what_the_view_holds_then(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    let dev = DeviceBuf::<f64>::zeroed(gpu, 3)?;
    let (input, output) = (
        HostView::from(alloc(gpu, 3)?),
        HostView::from(alloc(gpu, 3)?),
    );
    let graph = rig.capture(&stream, || {
        stream.enqueue_upload(&input, &dev)?;
        let at = dev.device_address();
        // SAFETY: the graph keeps these three values, and its copies are ordered with the kernel.
        unsafe { rig.axpb(&stream, 2.0, at, 1.0, at, 3) }?;
        Ok(stream.enqueue_download(&dev, &output)?)
    })?;
    stream.synchronize()?;
    assert_eq!(output.to_vec(), [0.0; 3], "recording ran the work");
    let other = Stream::new(gpu)?;
    for (step, stream) in iter::zip(0..6, [&stream, &other].into_iter().cycle()) {
        let x = [f64::from(step), 0.5, -f64::from(step)];
        input.write(&x)?;
        graph.launch(stream)?;
        stream.synchronize()?;
        assert_eq!(output.to_vec(), x.map(|x| 2.0 * x + 1.0));
    }
    Ok(())
}

/// Sends `count` pieces up in reverse order and brings them down as they lie, eagerly and replayed.
fn reverse_pieces(rig: &Rig, count: usize, len: usize, method: Option<Method>) -> Outcome {
    let (gpu, stream, total) = (rig.device(), Stream::new(rig.device())?, count * len);
    let dev = DeviceBuf::<u8>::zeroed(gpu, total)?;
    let (input, output) = (
        HostView::from(alloc(gpu, total)?),
        HostView::from(alloc(gpu, total)?),
    );
    let plan = |place: &dyn Fn(usize) -> usize| {
        let piece = |i| Piece::new(len).host(0, i * len).device(0, place(i) * len);
        method
            .into_iter()
            .fold((0..count).map(piece).collect(), Plan::prefer)
    };
    let (up, down) = (plan(&|i| count - 1 - i), plan(&|i| i));
    let step = || {
        stream.enqueue_upload_pieces([&input], [&dev], &up)?;
        Ok(stream.enqueue_download_pieces([&dev], [&output], &down)?)
    };
    let graph = rig.capture(&stream, step)?;
    for seed in 0..3 {
        let bytes = data::random::<u8>(total, seed);
        input.write(&bytes)?;
        if seed == 0 {
            step()
        } else {
            graph.launch(&stream)
        }?;
        stream.synchronize()?;
        let expected = Vec::from_iter(bytes.rchunks(len).flatten().copied());
        data::compare(&output.to_vec(), &expected)?;
    }
    Ok(())
}

fn pieces_replay_by_every_method(rig: &Rig) -> Outcome {
    for method in [
        None,
        Some(Method::Kernel),
        Some(Method::Batch),
        Some(Method::Loop),
    ] {
        for (count, len) in [(1, 512), (6, 2048), (7, 4099), (2, 1 << 20)] {
            reverse_pieces(rig, count, len, method)
                .map_err(|error| format!("{count} of {len} by {method:?}: {error}"))?;
        }
    }
    Ok(())
}

fn pieces_replay_by_every_method_at_other_addresses(rig: &Rig) -> Outcome {
    pieces_replay_by_every_method(rig)
}

fn more_pieces_than_one_launch_takes_replay(rig: &Rig) -> Outcome {
    reverse_pieces(rig, 3000, 24, None)
}

fn a_small_step_is_one_kernel_each_way(rig: &Rig) -> Outcome {
    for count in [1, 6] {
        let before = sim(rig).calls("cuLaunchKernel");
        reverse_pieces(rig, count, 2048, None)?;
        // Two calls recorded, and two run at once.
        assert_eq!(sim(rig).calls("cuLaunchKernel") - before, 4);
    }
    assert_eq!(sim(rig).calls("cudaMemcpyAsync"), 0);
    Ok(())
}

fn a_graph_replays_after_every_handle_is_dropped(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let recorder = Stream::new(rig.device())?;
    let graph = rig.capture(&recorder, sides.round_trip(rig, &recorder, &output)?)?;
    drop(recorder);
    for _ in 0..2 {
        sides.expect_alive(rig);
        expect_replay(&graph, &stream, &output)?;
    }
    drop(graph);
    sides.expect_released(rig);
    Ok(())
}

fn a_launch_keeps_the_memory_after_its_graph_is_gone(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let graph = rig.capture(&stream, sides.round_trip(rig, &stream, &output)?)?;
    expect_replay(&graph, &stream, &output)?;
    output.write(&[0; LEN])?;
    let hold = rig.hold(&stream)?;
    graph.launch(&stream)?;
    drop(graph);
    sides.expect_alive(rig);
    hold.release();
    stream.synchronize()?;
    sides.expect_released(rig);
    assert!(!hold.timed_out());
    Ok(data::compare(&output.to_vec(), &values())?)
}

fn a_pool_gets_its_block_back_from_a_graph(rig: &Rig) -> Outcome {
    const ALL: usize = 2 << 20;
    let (stream, _host, dev) = setup(rig)?;
    let pool = Pool::builder(rig.device()).limit(ALL).build()?;
    let request = || pool.request::<u32>(ALL / 4);
    let view = HostView::from(request().now()?.zeroed()).slice(..LEN)?;
    let graph = rig.capture(&stream, || Ok(stream.enqueue_upload(&view, &dev)?))?;
    drop(view);
    assert!(request().wait(MOMENT).is_err());
    drop(graph);
    drop(request().wait(Duration::from_secs(30))?);
    Ok(())
}

fn another_library_s_stream_records_too(rig: &Rig) -> Outcome {
    let ((_, output), sides) = (start(rig)?, Sides::default());
    let theirs = rig.foreign_stream()?;
    // SAFETY: the owner keeps the stream alive, and only this thread uses it.
    let stream = unsafe { Stream::from_raw(rig.device(), theirs.as_raw(), theirs) }?;
    let graph = rig.capture(&stream, sides.round_trip(rig, &stream, &output)?)?;
    sides.expect_alive(rig);
    expect_replay(&graph, &stream, &output)?;
    drop(graph);
    sides.expect_released(rig);
    Ok(())
}

fn an_abandoned_capture_leaks_nothing(rig: &Rig) -> Outcome {
    let (stream, output) = start(rig)?;
    let (ended, panicked) = (Sides::default(), Sides::default());
    let work = ended.round_trip(rig, &stream, &output)?;
    let capture = rig.begin_capture(&stream)?;
    work()?;
    ended.expect_alive(rig);
    capture.end()?;
    ended.expect_released(rig);

    let work = panicked.round_trip(rig, &stream, &output)?;
    assert!(unwinds(
        || rig.capture(&stream, || work().and_then(|()| unwind()))
    ));
    panicked.expect_released(rig);
    stream.synchronize()?;
    assert_eq!(output.to_vec(), [0; LEN]);
    Ok(())
}

fn a_spoiled_capture_is_refused_and_leaks_nothing(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let dev = DeviceBuf::zeroed(rig.device(), LEN)?;
    let work = sides.round_trip(rig, &stream, &output)?;
    let capture = rig.begin_capture(&stream)?;
    work()?;
    rig.spoil_capture(&stream);
    assert_eq!(
        kind(stream.enqueue_upload(&output, &dev)),
        ErrorKind::Capturing
    );
    let ended = capture.end().unwrap_err();
    assert_eq!(ended.cuda(), Some(CudaError::StreamCaptureInvalidated));
    sides.expect_released(rig);
    Ok(())
}

fn refusals_leave_the_capture_intact(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let dev = DeviceBuf::zeroed(rig.device(), LEN)?;
    let work = sides.round_trip(rig, &stream, &output)?;
    let graph = rig.capture(&stream, || {
        work()?;
        let short = stream.enqueue_download(dev.slice(1..)?, &output);
        assert_eq!(kind(short), ErrorKind::LengthMismatch);
        let long = stream.enqueue_download_pieces([&dev], [&output], [Piece::new(LEN + 1)]);
        assert_eq!(kind(long), ErrorKind::OutOfBounds);

        let capturing = ErrorKind::Capturing;
        refused(stream.download(&dev, output.clone()), capturing);
        refused(
            stream.download_pieces([&dev], vec![output.clone()], [Piece::new(1)]),
            capturing,
        );
        refused(stream.lend(output.clone(), drop), capturing);
        assert_eq!(kind(read(&stream, &dev)), capturing);
        assert_eq!(kind(DeviceBuf::<u8>::zeroed_on(&stream, 1)), capturing);
        assert_eq!(kind(stream.record()), capturing);
        assert_eq!(kind(stream.synchronize()), capturing);
        Ok(())
    })?;
    expect_replay(&graph, &stream, &output)?;
    drop(graph);
    sides.expect_released(rig);
    Ok(())
}

fn the_kernel_can_first_load_inside_a_capture(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (input, plan) = (HostView::from(host), Plan::new([Piece::new(LEN)]));
    let graph = rig.capture(&stream, || {
        Ok(stream.enqueue_upload_pieces([&input], [&dev], &plan)?)
    })?;
    graph.launch(&stream)?;
    data::compare(&read(&stream, &dev)?, &values())?;
    // A load that had failed would be remembered, and have sent the piece through a copy call.
    let (plan, probe) = (
        plan.prefer(Method::Kernel),
        alloc::<u32>(rig.device(), LEN)?,
    );
    assert_eq!(plan.method(&stream, [&probe])?, Method::Kernel);
    Ok(())
}

fn a_graph_waits_for_stream_ordered_memory_to_exist(rig: &Rig) -> Outcome {
    let (recorder, output) = start(rig)?;
    let (gpu, other) = (rig.device(), Stream::new(rig.device())?);
    let (input, launcher) = (
        HostView::from(PinnedBuf::from_slice(gpu, &values())?),
        Stream::new(gpu)?,
    );
    for home in [&recorder, &other] {
        let _hold = rig.hold_at_most(home, MOMENT)?;
        let dev = DeviceBuf::zeroed_on(home, LEN)?;
        let graph = rig.capture(&recorder, || {
            recorder.enqueue_upload(&input, &dev)?;
            Ok(recorder.enqueue_download(&dev, &output)?)
        })?;
        expect_replay(&graph, &launcher, &output)?;
        // A zeroing that came after the replay would show here.
        data::compare(&read(home, &dev)?, &values())?;
    }
    Ok(())
}

fn stream_ordered_memory_is_freed_during_a_later_capture(rig: &Rig) -> Outcome {
    let ((stream, output), gpu) = (start(rig)?, rig.device());
    let (old, new, leaked) = (Flag::default(), Sides::default(), gpu.leaked_bytes());
    let owner = register(gpu, Owner::new(old.on_drop()));
    let input = HostView::from(owner.map_err(cuda_pinned::Error::from)?);
    let dev = DeviceBuf::zeroed_on(&stream, LEN)?;
    let first = rig.capture(&stream, || Ok(stream.enqueue_upload(&input, &dev)?))?;
    drop((input, dev));

    let work = new.round_trip(rig, &stream, &output)?;
    let second = rig.capture(&stream, || {
        drop(first);
        eventually(|| old.is_raised());
        gpu.reclaim();
        work()
    })?;
    assert_eq!(gpu.leaked_bytes(), leaked);
    expect_replay(&second, &stream, &output)?;
    drop(second);
    new.expect_released(rig);
    Ok(())
}

fn a_part_comes_back_from_a_graph(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let pool = Pool::builder(rig.device()).limit(2 << 20).build()?;
    let mut parts = pool.alloc_from_slice(&[9; 3 * LEN])?.into_chunks(LEN);
    let view = HostView::from(parts.remove(1));
    let graph = rig.capture(&stream, || Ok(stream.enqueue_download(&dev, &view)?))?;
    stream.upload(host, &dev)?.wait()?;
    expect_replay(&graph, &stream, &view)?;
    let view = refused(
        view.into_owner::<PinnedBuf<u32>>(),
        ErrorKind::InvalidArgument,
    );
    assert!(parts.iter().all(|part| part[..] == [9; LEN]));
    drop((graph, parts));
    let (mut back, began) = (view.into_owner::<PinnedBuf<u32>>(), Instant::now());
    while back.is_err() && began.elapsed() < Duration::from_secs(30) {
        thread::sleep(Duration::from_millis(1));
        back = refused(back, ErrorKind::InvalidArgument).into_owner();
    }
    assert_ne!(pool.stats().used_bytes, 0);
    data::compare(&back?, &values())?;
    assert_eq!(pool.stats().used_bytes, 0);
    Ok(())
}

fn a_second_device_records_only_its_own_memory(rig: &Rig) -> Outcome {
    let ((_, host, first), second) = (setup(rig)?, sim(rig).device(1)?);
    let (stream, dev) = (Stream::new(&second)?, DeviceBuf::zeroed(&second, LEN)?);
    let input = HostView::from(host);
    let graph = sim(rig).capture(&stream, || {
        assert_eq!(
            kind(stream.enqueue_upload(&input, &first)),
            ErrorKind::WrongDevice
        );
        stream.enqueue_upload_pieces([&input], [&dev], [Piece::new(LEN)])
    })?;
    drop(input);
    graph.launch(&stream)?;
    Ok(data::compare(&read(&stream, &dev)?, &values())?)
}

fn no_node_is_added_unless_its_memory_is_retained(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let view = HostView::from(host);
    for call in ["cuUserObjectCreate", "cuGraphRetainUserObject"] {
        sim(rig).inject(Failure::of(call));
        let graph = rig.capture(&stream, || {
            assert!(stream.enqueue_upload(&view, &dev).is_err());
            Ok(())
        })?;
        graph.launch(&stream)?;
        assert_eq!(read(&stream, &dev)?, [0; LEN]);
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn a_forked_child_is_refused_and_leaves_the_graph_whole(rig: &Rig) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let dev = DeviceBuf::zeroed(rig.device(), LEN)?;
    let mut graph = Some(rig.capture(&stream, sides.round_trip(rig, &stream, &output)?)?);
    crate::device::process::fork(|| {
        for stream in [&stream, &Stream::per_thread(rig.device())] {
            let pieces = stream.enqueue_download_pieces([&dev], [&output], [Piece::new(LEN)]);
            assert_eq!(kind(pieces), ErrorKind::Forked);
            assert_eq!(
                kind(stream.enqueue_upload(&output, &dev)),
                ErrorKind::Forked
            );
        }
        output.write(&[5; LEN]).unwrap();
        graph = None;
        assert!(sides.are_alive());
    });
    assert_eq!(output.to_vec(), read(&stream, &dev)?);
    expect_replay(&graph.take().ok_or("the graph is gone")?, &stream, &output)?;
    sides.expect_released(rig);
    Ok(())
}

fn a_replay_over_freed_memory_is_reported(rig: &Rig) -> Outcome {
    let ((stream, _, dev), ran) = (setup(rig)?, Flag::default());
    let (at, flag) = (dev.device_address() as usize, ran.clone());
    let graph = sim(rig).capture(&stream, || {
        let range = at..at + BYTES;
        sim(rig).launch_repeatable(&stream, &[range], move || flag.raise())
    })?;
    dev.free()?;
    graph.launch(&stream)?;
    stream.synchronize()?;
    let kinds = sim(rig).report().violations.into_iter().map(|v| v.kind);
    assert_eq!(Vec::from_iter(kinds), [ViolationKind::ReleasedInFlight]);
    assert!(!ran.is_raised());
    Ok(())
}

/// Each of the captured graph, the one derived from it and its executable is the last in turn.
fn outlives_its_original(
    rig: &Rig,
    derive: fn(&Template) -> cuda_pinned_rig::Result<Template>,
) -> Outcome {
    let ((stream, output), sides) = (start(rig)?, Sides::default());
    let original = rig.capture_template(&stream, sides.round_trip(rig, &stream, &output)?)?;
    let derived = derive(&original)?;
    drop(original);
    sides.expect_alive(rig);
    let graph = derived.instantiate()?;
    drop(derived);
    sides.expect_alive(rig);
    expect_replay(&graph, &stream, &output)?;
    drop(graph);
    sides.expect_released(rig);
    Ok(())
}

fn a_clone_keeps_the_memory(rig: &Rig) -> Outcome {
    outlives_its_original(rig, Template::try_clone)
}

fn a_child_graph_keeps_the_memory(rig: &Rig) -> Outcome {
    outlives_its_original(rig, Template::nested)
}

fn an_update_swaps_the_memory_that_is_kept(rig: &Rig) -> Outcome {
    let ((stream, output), old, new) = (start(rig)?, Sides::default(), Sides::default());
    let mut graph = rig.capture(&stream, old.round_trip(rig, &stream, &output)?)?;
    expect_replay(&graph, &stream, &output)?;
    graph.update(&rig.capture_template(&stream, new.round_trip(rig, &stream, &output)?)?)?;
    new.expect_alive(rig);
    expect_replay(&graph, &stream, &output)?;
    old.expect_released(rig);
    new.expect_alive(rig);
    expect_replay(&graph, &stream, &output)?;
    drop(graph);
    new.expect_released(rig);
    Ok(())
}
