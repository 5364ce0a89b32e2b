//! Graphs that cudarc captures.

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use cuda_pinned::gather::Piece;
use cuda_pinned::{DeviceBuf, DeviceView, Error, ErrorKind, HostView, Stream, alloc};
use cuda_pinned_rig::{Rig, data};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DevicePtr};

use crate::fixture::{Flag, LEN, MOMENT, eventually, kind, values};
use crate::harness::Outcome;
use crate::transfer::stream_ordered::race_time;

cases![
    gpu(an_ordinary_stream_takes_borrowed_slices),
    gpu(a_capture_refuses_a_borrowed_slice_and_keeps_an_owned_one),
    gpu(an_adopted_slice_is_freed_during_a_capture_on_its_stream).own_process(),
    gpu(dropped_loans_and_captures_race)
        .own_process()
        .seconds(150),
];

fn an_ordinary_stream_takes_borrowed_slices(rig: &Rig) -> Outcome {
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (stream, mut dev) = (Stream::from_cudarc(&theirs)?, theirs.alloc_zeros(LEN)?);
    let view = || alloc::<u32>(rig.device(), LEN).map(HostView::from);
    let (input, output) = (view()?, view()?);
    input.write(&values())?;
    stream.enqueue_upload(&input, &mut dev)?;
    stream.enqueue_download_pieces([&dev], [&output], [Piece::new(LEN)])?;
    drop((input, dev));
    stream.synchronize()?;
    Ok(data::compare(&output.to_vec(), &values())?)
}

fn a_capture_refuses_a_borrowed_slice_and_keeps_an_owned_one(rig: &Rig) -> Outcome {
    let (context, dropped) = (CudaContext::new(0)?, Flag::default());
    let (home, theirs) = (context.new_stream()?, context.new_stream()?);
    let stream = Stream::from_cudarc(&theirs)?;
    let (mut borrowed, owned) = (theirs.alloc_zeros(LEN)?, home.alloc_zeros::<u32>(LEN)?);
    let address = owned.device_ptr(&home).0;
    context.synchronize()?;
    // SAFETY: the slice owns `LEN` values, which exist by now.
    let dev =
        unsafe { DeviceView::from_raw(rig.device(), address, LEN, (owned, dropped.on_drop())) };
    let dev = dev.map_err(cuda_pinned::Error::from)?;
    let view = || alloc::<u32>(rig.device(), LEN).map(HostView::from);
    let (input, output) = (view()?, view()?);

    theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    let refusals = [
        stream.enqueue_upload(&input, &mut borrowed),
        stream.enqueue_download_pieces([&borrowed], [&output], [Piece::new(1)]),
    ];
    let recorded = (stream.enqueue_upload(&input, &dev)).and(stream.enqueue_download(dev, &output));
    let graph = theirs
        .end_capture(CUgraphInstantiate_flags(0))?
        .ok_or("no graph")?;
    recorded?;
    assert_eq!(refusals.map(kind), [ErrorKind::Capturing; 2]);

    input.write(&values())?;
    drop(input);
    graph.launch()?;
    theirs.synchronize()?;
    data::compare(&output.to_vec(), &values())?;
    assert!(!dropped.is_raised());
    drop(graph);
    eventually(|| dropped.is_raised());
    Ok(())
}

fn an_adopted_slice_is_freed_during_a_capture_on_its_stream(rig: &Rig) -> Outcome {
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (stream, holders) = (Stream::from_cudarc(&theirs)?, Arc::strong_count(&theirs));
    let output = HostView::from(alloc::<u32>(rig.device(), LEN)?);
    let adopt = |slice| DeviceBuf::from_cudarc(&stream, slice).map_err(Error::from);
    assert!(adopt(theirs.null()?)?.is_empty());
    let mut previous = None;
    for _ in 0..3 {
        let dev = adopt(theirs.clone_htod(&values())?)?;
        output.write(&[0; LEN])?;
        let graph = rig.capture(&stream, || {
            drop(previous.take());
            thread::sleep(MOMENT);
            Ok(stream.enqueue_download(DeviceView::from(dev), &output)?)
        })?;
        graph.launch(&stream)?;
        stream.synchronize()?;
        data::compare(&output.to_vec(), &values())?;
        previous = Some(graph);
    }
    assert_eq!(Arc::strong_count(&theirs), holders);
    assert_eq!(rig.device().leaked_bytes(), 0);
    Ok(theirs.synchronize()?)
}

fn dropped_loans_and_captures_race(rig: &Rig) -> Outcome {
    let theirs = CudaContext::new(0)?.new_stream()?;
    let (stream, holders) = (Stream::from_cudarc(&theirs)?, Arc::strong_count(&theirs));
    let host = HostView::from(alloc::<u32>(rig.device(), LEN)?);
    let (dev, began) = (DeviceBuf::zeroed(rig.device(), LEN)?, Instant::now());
    let (before, mut lent) = (rig.device_bytes_in_use()?, 0);
    while began.elapsed() < race_time(rig) / 4 {
        let slice = theirs.alloc_zeros::<u8>(4 << 20)?;
        lent += slice.len();
        drop(stream.lend(slice, drop).map_err(Error::from)?);
        stream.synchronize()?;
        rig.capture(&stream, || Ok(stream.enqueue_upload(&host, &dev)?))?
            .launch(&stream)?;
    }
    rig.device().reclaim();
    rig.device().synchronize()?;
    assert!(rig.device_bytes_in_use()? < before + lent / 2, "of {lent}");
    assert_eq!(Arc::strong_count(&theirs), holders);
    // cudarc would report a wait or a free that failed here.
    Ok(theirs.synchronize()?)
}
