//! Operations on views and graphs. The library owns their memory, so none may abort.

use cuda_pinned::gather::{Method, Piece, Plan};
use cuda_pinned::{DeviceBuf, DeviceView, HostView, Result, Stream};

use super::Run;
use super::owning::{LEN, fresh, pinned, setup};

/// Copies one half of a view into the other through the device, by copy calls and by a kernel.
fn round_trip(stream: &Stream, view: &HostView<u8>, dev: &DeviceView<u8>) -> Result<()> {
    const PART: usize = LEN / 4;
    let second = |to| Plan::new([Piece::new(PART).host(0, to).device(0, PART)]);
    stream.enqueue_upload(&view.slice(..PART)?, dev.slice(..PART)?)?;
    stream.enqueue_upload_pieces([view], [dev], second(PART))?;
    stream.enqueue_download(dev.slice(..PART)?, &view.slice(2 * PART..3 * PART)?)?;
    stream.enqueue_download_pieces([dev], [view], second(3 * PART).prefer(Method::Batch))
}

fn expect_halves_alike(
    stream: &Stream,
    view: &HostView<u8>,
    start: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let bytes = fresh(LEN / 2);
    view.slice(..LEN / 2)?.write(&bytes)?;
    start()?;
    stream.synchronize()?;
    assert!(view.to_vec() == bytes.repeat(2), "wrong bytes");
    Ok(())
}

pub fn enqueue_views(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN)?;
    run.attempt(|| {
        let mut host = pinned(run)?;
        // SAFETY: the owner keeps `LEN` bytes pinned, and nothing else uses them.
        let view = unsafe { HostView::from_raw(&run.gpu, host.as_mut_ptr(), LEN, host) };
        let view = run.back(view)?;
        run.delay(&stream)?;
        expect_halves_alike(&stream, &view, || round_trip(&stream, &view, &dev))
    })
}

pub fn record_a_graph(run: &Run) -> Result<()> {
    let stream = Stream::new(&run.gpu)?;
    run.attempt(|| {
        let view = HostView::from(pinned(run)?);
        let dev = DeviceBuf::zeroed_on(&stream, LEN)?;
        let graph = run
            .sim
            .capture(&stream, || round_trip(&stream, &view, &dev))?;
        drop(dev);
        expect_halves_alike(&stream, &view, || graph.launch(&stream))
    })
}
