//! Graphs that cudarc captures.

use cuda_pinned::gather::Piece;
use cuda_pinned::{DeviceView, ErrorKind, HostView, Stream, alloc};
use cuda_pinned_rig::{Rig, data};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, DevicePtr};

use crate::fixture::{Flag, LEN, eventually, kind, values};
use crate::harness::Outcome;

cases![
    gpu(an_ordinary_stream_takes_borrowed_slices),
    gpu(a_capture_refuses_a_borrowed_slice_and_keeps_an_owned_one),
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
