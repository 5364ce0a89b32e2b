//! A cached file, whole and as a model's tensors, against `mmap` and `cudaMemcpy`, and as a share
//! of one copy from pinned memory.

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use anyhow::{Result, ensure};
use cuda_pinned::{DeviceBuf, DeviceView, PinnedBuf, Stager};
use cuda_pinned_rig::data;

use super::{Ground, SHIFT, SHIFTS, tuning};
use crate::bench::frame::{Benchmark, Context, Row, Samples, Setting, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "files",
    about: "a cached file and a model's tensors, against mmap and cudaMemcpy, and a pinned copy",
    settings: &[
        Setting::new("size", "4G", "8M"),
        Setting::new("tensors", "300", "30"),
        Setting::new("variants", "default", "default"),
        Setting::new("rounds", "3", "1"),
    ],
    run,
};

type Piece = (Range<usize>, DeviceView<u8>);

fn run(cx: &Context) -> Result<()> {
    let bytes = cx.number("size")?;
    ensure!(bytes >= 1 << 20, "the size must be 1M or more");
    let ground = Ground::new(cx, bytes)?;
    let mut file = tempfile::tempfile()?;
    file.write_all(&ground.source[..bytes + SHIFT * SHIFTS])?;

    let mut pinned = PinnedBuf::from_slice(cx.device(), &ground.source)?;
    let whole = [(0..bytes, ground.target.slice(..bytes)?)];
    let tensor = |range: Range<usize>| {
        Ok((
            range.clone(),
            DeviceBuf::zeroed(cx.device(), range.len())?.into(),
        ))
    };
    let model: Vec<_> = tensors(bytes, cx.number("tensors")?)
        .map(tensor)
        .collect::<Result<_>>()?;
    for (variant, stager) in tuning::stagers(cx)? {
        for (name, pieces) in [("file", &whole[..]), ("model", &model)] {
            let bytes = pieces.iter().map(|(range, _)| range.len()).sum();
            let [ours, mapped, copied] =
                load(cx, (&ground, &stager), (&file, &mut pinned), pieces, bytes)?;
            let row = |baseline| Row::speed(name, bytes, &ours, baseline).with("variant", variant);
            cx.report(row(&mapped).against("mmap + cudaMemcpyAsync"))?;
            cx.report(row(&copied).of_pinned().at_least(0.9))?;
        }
    }
    Ok(())
}

/// One tensor of a quarter of the file, then ones spread evenly in magnitude from 2 KiB to a
/// sixty-fourth of it, each at an odd offset.
fn tensors(file_bytes: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let octaves = (file_bytes as f64 / 64.0 / 2048.0).log2();
    let small = move |draw: u16| (2048.0 * (octaves * f64::from(draw) / 65536.0).exp2()) as usize;
    let sizes = [file_bytes / 4, 2048]
        .into_iter()
        .chain(data::random(count, 3).into_iter().map(small));
    let place = |end: &mut usize, size| {
        let start = *end | 1;
        *end = start + size;
        Some(start..*end)
    };
    sizes
        .take(count)
        .scan(0, place)
        .take_while(move |range| range.end <= file_bytes)
}

/// Times the stager, a mapping, and one copy of as many `bytes` from `pinned`.
fn load(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    (file, pinned): (&File, &mut [u8]),
    pieces: &[Piece],
    bytes: usize,
) -> Result<[Samples; 3]> {
    let stream = &ground.stream;
    interleave(cx.number("rounds")?, |way, watch| {
        let bare = match (way, cx.bare()) {
            (0, _) => None,
            (1, Some(bare)) => Some(bare),
            (_, Some(bare)) => {
                return ground.bare_turn((bare, Some(pinned)), true, (bytes, 1), watch);
            }
            (_, None) => return Ok(()),
        };
        let shift = ground.turns.replace(ground.turns.get() + 1) % SHIFTS * SHIFT;
        match bare {
            None => watch.time(|| {
                let mut job = stager.uploads(stream);
                for (range, dev) in pieces {
                    job.file(file, (shift + range.start) as u64, dev);
                }
                job.run().and_then(|()| stream.synchronize())
            })?,
            // The mapping is made inside the timing, and removed outside it.
            Some(bare) => drop(watch.time(|| {
                // SAFETY: the file has no name, and this process does not write it any more.
                let map = unsafe { memmap2::Mmap::map(file) }?;
                for (range, dev) in pieces {
                    // SAFETY: both are equally long, and kept until the stream has passed.
                    unsafe {
                        bare.upload(stream, &map[shift..][range.clone()], dev.device_address())
                    }?;
                }
                bare.synchronize(stream).map(|()| map)
            })?),
        }
        let source = &ground.source[shift..];
        pieces
            .iter()
            .try_for_each(|(range, dev)| ground.check_device(dev, &source[range.clone()]))
    })
}
