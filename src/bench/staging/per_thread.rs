//! Staged uploads on the per-thread stream, against the same on a created stream.

use anyhow::Result;
use cuda_pinned::{Stager, Stream};

use super::Ground;
use crate::bench::frame::{Benchmark, Context, Row, Samples, Setting, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "per-thread",
    about: "staged uploads on the per-thread stream, against a created stream",
    settings: &[
        Setting::new("size", "64M", "256K"),
        Setting::new("rounds", "41", "1"),
    ],
    run,
};

fn run(cx: &Context) -> Result<()> {
    let (bytes, rounds) = (cx.number("size")?, cx.number("rounds")?);
    let (ground, stager) = (Ground::new(cx, bytes)?, Stager::new(cx.device())?);
    let report = |name, [ours, other]: [Samples; 2]| {
        let row = Row::speed(name, bytes, &ours, &other);
        cx.report(row.against("a created stream").at_least(0.95))
    };
    let streams = [Stream::per_thread(cx.device()), Stream::new(cx.device())?];
    let samples = interleave(rounds, |way, watch| {
        ground.uploads((bytes, 1), watch, |from, to| {
            stager.upload(&streams[way], from, to)?;
            Ok(streams[way].synchronize()?)
        })
    })?;
    report("up, DeviceBuf", samples)?;
    #[cfg(feature = "interop")]
    if !cx.simulated() {
        report(
            "up, CudaSlice",
            into_slices(&ground, &stager, bytes, rounds)?,
        )?;
    }
    Ok(())
}

/// Each side has a context of cudarc's to itself, so that one is set up just as candle's is.
#[cfg(feature = "interop")]
fn into_slices(
    ground: &Ground,
    stager: &Stager,
    bytes: usize,
    rounds: usize,
) -> Result<[Samples; 2]> {
    use cudarc::driver::CudaContext;

    let context = || CudaContext::new(ground.stream.device().ordinal());
    let mut sides = Vec::new();
    for home in [context()?.per_thread_stream(), context()?.new_stream()?] {
        sides.push((Stream::from_cudarc(&home)?, home.alloc_zeros::<u8>(bytes)?));
        home.synchronize()?;
    }
    let mut back = cuda_pinned::alloc(ground.stream.device(), bytes)?;
    interleave(rounds, |way, watch| {
        let (stream, slice) = &mut sides[way];
        let source = &ground.source[ground.next_places(bytes).0..][..bytes];
        watch.time(|| {
            stager.upload(stream, source, &mut *slice)?;
            anyhow::Ok(stream.synchronize()?)
        })?;
        stream.scope(|s| s.download(&*slice, &mut back))?;
        super::compare(&back, source)
    })
}
