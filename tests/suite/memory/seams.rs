//! Shared memory that is pinned in parts, and work that crosses from one part to the next.

use std::ops::ControlFlow;

use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::image::Layout;
use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{DeviceBuf, ErrorKind, HostView, Result, SharedMemory, Stager, Stream};
use cuda_pinned_rig::{Rig, data};

use super::shared::contents;
use crate::fixture::{is_pinned, kind, read, refused, sim, unwind, unwinds};
use crate::harness::Outcome;

cases![
    both(progress_is_told_for_each_part),
    sim(cancelling_or_a_panic_leaves_nothing_pinned),
    sim(a_refused_part_leaves_nothing_pinned),
    sim(a_part_that_stays_pinned_keeps_its_mapping).leaks(),
    sim(a_bad_part_size_is_refused),
    sim(a_device_that_cannot_register_says_so).machine(|| Sim::builder().host_register(false)),
    both(one_process_can_pin_it_twice),
    both(copies_cross_seams),
    sim(only_a_seam_costs_another_call),
    both(rectangles_cross_seams),
    both(pieces_cross_seams),
    sim(pieces_cross_seams_where_addresses_differ).machine(|| Sim::builder().host_addresses(false)),
    sim(another_device_crosses_seams).machine(|| Sim::builder().devices(2)),
    both(graphs_cross_seams_and_keep_the_pin),
    both(borrowed_slices_cross_seams),
    both(a_loan_says_where_its_seams_are),
    sim(a_loan_needs_adjacent_addresses).machine(|| Sim::builder().host_addresses(false)),
];

const PART: usize = 64 << 10;
const BYTES: usize = 5 * PART + 1000;

/// Random bytes in six parts.
fn in_parts(rig: &Rig) -> Result<(SharedMemory, HostView<u8>, Stream)> {
    let memory = SharedMemory::create(BYTES)?;
    memory.write(0, &data::random::<u8>(BYTES, 1))?;
    let view = memory.pinning(rig.device()).part_size(PART).run()?;
    Ok((memory, view, Stream::new(rig.device())?))
}

fn progress_is_told_for_each_part(rig: &Rig) -> Outcome {
    let (memory, mut told) = (SharedMemory::create(BYTES)?, Vec::new());
    let job = memory.pinning(rig.device()).part_size(2 * PART);
    let view = job
        .on_progress(|progress| {
            told.push((progress.done as usize, progress.total as usize));
            ControlFlow::Continue(())
        })
        .run()?;
    assert_eq!(told, [2 * PART, 4 * PART, BYTES].map(|done| (done, BYTES)));
    let ends = [0, 2 * PART - 1, 2 * PART, BYTES - 1].map(|at| view.as_ptr().wrapping_add(at));
    assert!(ends.iter().all(|&at| is_pinned(rig, at).unwrap()));
    drop(view);
    assert!(!ends.iter().any(|&at| is_pinned(rig, at).unwrap()));
    Ok(())
}

fn cancelling_or_a_panic_leaves_nothing_pinned(rig: &Rig) -> Outcome {
    let memory = SharedMemory::create(BYTES)?;
    let job = || memory.pinning(rig.device()).part_size(PART);
    let cancelled = job().on_progress(|progress| match progress.done as usize {
        ..=PART => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    });
    assert_eq!(kind(cancelled.run()), ErrorKind::Cancelled);
    assert_eq!(sim(rig).calls("cudaHostRegister"), 2);
    assert!(unwinds(|| job().on_progress(|_| unwind()).run()));
    assert_eq!(sim(rig).report().pinned_bytes, 0);
    Ok(())
}

fn a_refused_part_leaves_nothing_pinned(rig: &Rig) -> Outcome {
    sim(rig).inject(Failure::of("cudaHostRegister").nth(4));
    assert_eq!(in_parts(rig).unwrap_err().call(), Some("cudaHostRegister"));
    assert_eq!(sim(rig).report().pinned_bytes, 0);
    Ok(())
}

fn a_part_that_stays_pinned_keeps_its_mapping(rig: &Rig) -> Outcome {
    let (memory, view, _) = in_parts(rig)?;
    sim(rig).inject(Failure::of("cudaHostUnregister").nth(2));
    drop((memory, view));
    let report = sim(rig).report();
    assert!(report.violations.is_empty(), "{report}");
    assert_eq!(
        (report.pinned_bytes, rig.device().leaked_bytes()),
        (PART, BYTES)
    );
    Ok(())
}

fn a_bad_part_size_is_refused(rig: &Rig) -> Outcome {
    let memory = SharedMemory::create(BYTES)?;
    for bytes in [0, 4096, PART + 1] {
        let job = memory.pinning(rig.device()).part_size(bytes);
        assert_eq!(kind(job.run()), ErrorKind::InvalidArgument);
    }
    memory.pinning(rig.device()).part_size(usize::MAX).run()?;
    assert_eq!(sim(rig).calls("cudaHostRegister"), 1);
    Ok(())
}

fn a_device_that_cannot_register_says_so(rig: &Rig) -> Outcome {
    assert_eq!(kind(in_parts(rig)), ErrorKind::Unsupported);
    Ok(())
}

fn one_process_can_pin_it_twice(rig: &Rig) -> Outcome {
    let (memory, first, stream) = in_parts(rig)?;
    let (second, dev) = (
        memory.pin(rig.device())?,
        DeviceBuf::zeroed(rig.device(), BYTES)?,
    );
    first.write(&data::random::<u8>(BYTES, 2))?;
    drop(first);
    stream.upload(second, &dev)?.wait()?;
    Ok(data::check(&read(&stream, &dev)?, 2)?)
}

fn copy_both_ways(memory: &SharedMemory, view: &HostView<u8>, stream: &Stream) -> Outcome {
    for range in [0..BYTES, PART - 1..PART + 1, 5..PART, PART..3 * PART + 7] {
        let (mut expected, part) = (contents(memory), view.slice(range.clone())?);
        let dev = DeviceBuf::zeroed(stream.device(), range.len())?;
        stream.upload(part.clone(), &dev)?.wait()?;
        data::compare(&read(stream, &dev)?, &expected[range.clone()])?;

        data::fill(&mut expected[range.clone()], range.len() as u64);
        stream.scope(|s| s.upload(&expected[range], &dev))?;
        stream.download(&dev, part)?.wait()?;
        data::compare(&contents(memory), &expected)?;
    }
    Ok(())
}

fn copies_cross_seams(rig: &Rig) -> Outcome {
    let (memory, view, stream) = in_parts(rig)?;
    copy_both_ways(&memory, &view, &stream)
}

fn another_device_crosses_seams(rig: &Rig) -> Outcome {
    let (memory, view, _) = in_parts(rig)?;
    copy_both_ways(&memory, &view, &Stream::new(&sim(rig).device(1)?)?)
}

fn only_a_seam_costs_another_call(rig: &Rig) -> Outcome {
    let memory = SharedMemory::create(BYTES)?;
    let view = memory.pinning(rig.device()).part_size(2 * PART).run()?;
    let stream = Stream::new(rig.device())?;
    for (range, calls) in [(0..2 * PART, 1), (4 * PART..BYTES, 1), (1..BYTES, 3)] {
        let dev = DeviceBuf::zeroed(rig.device(), range.len())?;
        let before = sim(rig).calls("cudaMemcpyAsync");
        stream.upload(view.slice(range)?, &dev)?.wait()?;
        assert_eq!(sim(rig).calls("cudaMemcpyAsync") - before, calls);
    }
    Ok(())
}

fn rectangles_cross_seams(rig: &Rig) -> Outcome {
    let (memory, view, stream) = in_parts(rig)?;
    // Seams within rows, between rows, at the start of a row, and several in one row.
    for (width, height, pitch, offset) in [
        (990, 320, 1000, 3),
        (10, 320, 1000, 0),
        (512, 300, 1024, 0),
        (512, 300, 1024, 512),
        (2 * PART + 5, 2, 2 * PART + 900, PART - 2),
    ] {
        let on_host = Layout::<u8>::new(width, height, pitch)?.at(offset)?;
        let on_device = Layout::<u8>::packed(width, height)?;
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), width * height)?;
        let rows = || (0..height).map(|y| offset + y * pitch..offset + y * pitch + width);
        let mut expected = contents(&memory);
        stream
            .upload_2d(view.clone(), on_host, &dev, on_device)?
            .wait()?;
        let packed = Vec::from_iter(rows().flat_map(|row| expected[row].to_vec()));
        data::compare(&read(&stream, &dev)?, &packed)?;

        let fresh = data::random::<u8>(width * height, pitch as u64 + offset as u64);
        stream.scope(|s| s.upload(&fresh, &dev))?;
        stream
            .download_2d(&dev, on_device, view.clone(), on_host)?
            .wait()?;
        for (row, bytes) in rows().zip(fresh.chunks(width)) {
            expected[row].copy_from_slice(bytes);
        }
        data::compare(&contents(&memory), &expected)?;
    }
    Ok(())
}

fn pieces_cross_seams(rig: &Rig) -> Outcome {
    let (memory, view, stream) = in_parts(rig)?;
    let ranges = [
        BYTES - 900..BYTES,
        PART - 7..PART + 9,
        0..100,
        2 * PART - 3..4 * PART + 1,
        5 * PART..5 * PART + 64,
    ];
    let mut total = 0;
    let plan = Plan::from_iter(ranges.iter().map(|range| {
        total += range.len();
        Piece::new(range.len())
            .host(0, range.start)
            .device(0, total - range.len())
    }));
    let methods = [
        (Method::Kernel, "cuLaunchKernel"),
        (Method::Batch, "cuMemcpyBatchAsync"),
        (Method::Loop, "cudaMemcpyAsync"),
    ];
    for (seed, (method, call)) in (2..).zip(methods) {
        let (plan, mut expected) = (plan.clone().prefer(method), contents(&memory));
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), total)?;
        stream
            .upload_pieces(vec![view.clone()], [&dev], &plan)?
            .wait()?;
        assert!(
            rig.as_sim().is_none_or(|sim| sim.calls(call) > 0),
            "{method:?}"
        );
        let packed = Vec::from_iter(
            ranges
                .iter()
                .flat_map(|range| expected[range.clone()].to_vec()),
        );
        data::compare(&read(&stream, &dev)?, &packed)?;

        let fresh = data::random::<u8>(total, seed);
        stream.scope(|s| s.upload(&fresh, &dev))?;
        stream
            .download_pieces([&dev], vec![view.clone()], &plan)?
            .wait()?;
        for (at, byte) in ranges.iter().cloned().flatten().zip(fresh) {
            expected[at] = byte;
        }
        data::compare(&contents(&memory), &expected)?;
    }
    Ok(())
}

fn pieces_cross_seams_where_addresses_differ(rig: &Rig) -> Outcome {
    pieces_cross_seams(rig)
}

fn graphs_cross_seams_and_keep_the_pin(rig: &Rig) -> Outcome {
    const HALF: usize = BYTES / 2;
    for in_pieces in [false, true] {
        let (memory, view, stream) = in_parts(rig)?;
        let (input, output) = (view.slice(..HALF)?, view.slice(HALF..)?);
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), HALF)?;
        let pieces = [Piece::new(9), Piece::new(HALF - 9).host(0, 9).device(0, 9)];
        let graph = rig.capture(&stream, || {
            if in_pieces {
                stream.enqueue_upload_pieces([&input], [&dev], &pieces[..])?;
                return Ok(stream.enqueue_download_pieces([&dev], [&output], &pieces[..])?);
            }
            stream.enqueue_upload(&input, &dev)?;
            Ok(stream.enqueue_download(&dev, &output)?)
        })?;
        drop((view, input, output));
        for seed in 2..4 {
            memory.write(0, &data::random::<u8>(HALF, seed))?;
            graph.launch(&stream)?;
            stream.synchronize()?;
            data::check(&contents(&memory)[HALF..], seed)?;
        }
    }
    Ok(())
}

fn borrowed_slices_cross_seams(rig: &Rig) -> Outcome {
    let (_, view, stream) = in_parts(rig)?;
    let (stager, dev) = (
        Stager::new(rig.device())?,
        DeviceBuf::zeroed(rig.device(), BYTES)?,
    );
    // SAFETY: nothing else uses the memory.
    let bytes = unsafe { std::slice::from_raw_parts_mut(view.as_ptr(), BYTES) };
    let pins = || rig.as_sim().map(|sim| sim.calls("cudaHostRegister"));
    let copies = || rig.as_sim().map(|sim| sim.calls("cudaMemcpyAsync"));
    let before = (pins(), copies());
    stager.upload(&stream, &*bytes, &dev)?;
    // It went straight from the six parts, and through no memory of the stager's.
    assert_eq!(
        (pins(), copies()),
        (before.0, before.1.map(|calls| calls + 6))
    );
    bytes.fill(0);
    stream.scope(|s| s.download(&dev, &mut *bytes))?;
    Ok(data::check(bytes, 1)?)
}

fn a_loan_says_where_its_seams_are(rig: &Rig) -> Outcome {
    let (_, view, stream) = in_parts(rig)?;
    for (range, expected) in [
        (PART..2 * PART, vec![]),
        (PART - 8..3 * PART, vec![8, PART + 8]),
    ] {
        let (lent, loan) = stream.lend(view.slice(range)?, |loan| loan)?;
        assert_eq!(Vec::from_iter(loan.seams()), expected);
        assert_eq!(Vec::from_iter(lent.wait()?.seams()), expected);
    }
    // A kernel does not notice them.
    let numbers = view.slice(PART - 16..PART + 16)?.cast::<f64>()?;
    numbers.write(&[1.0, 2.0, 3.0, 4.0])?;
    assert_eq!(Vec::from_iter(numbers.seams()), [16]);
    let (lent, launched) = stream.lend(numbers, |loan| {
        let at = loan.device_address;
        // SAFETY: the loan is writable, and holds that many values.
        unsafe { rig.axpb(&stream, 2.0, at, 1.0, at, loan.len) }
    })?;
    launched?;
    let mut result = [0.0; 4];
    lent.wait()?.read(&mut result)?;
    assert_eq!(result, [3.0, 5.0, 7.0, 9.0]);
    Ok(())
}

fn a_loan_needs_adjacent_addresses(rig: &Rig) -> Outcome {
    let (_, view, stream) = in_parts(rig)?;
    let view = refused(stream.lend(view, drop), ErrorKind::NotPinned);
    stream.lend(view.slice(PART..2 * PART)?, drop)?.0.wait()?;
    Ok(())
}
