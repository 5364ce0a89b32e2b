//! What model loaders ask of the stager, against a pinned copy of as many bytes: a column shard,
//! very many small tensors, and a conversion on the way.

use std::fs::File;
use std::io::Write;

use anyhow::{Result, ensure};
use cuda_pinned::image::Layout;
use cuda_pinned::{DeviceBuf, DeviceView, PinnedBuf, Stager, UploadJob};
use cuda_pinned_rig::data;

use super::{Ground, SHIFT, SHIFTS, tuning};
use crate::bench::frame::{Benchmark, Context, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "loaders",
    about: "column shards, small tensors and conversion, against a pinned copy",
    settings: &[
        Setting::new("size", "2G", "8M").costs(6),
        Setting::new("pieces", "20000", "200"),
        Setting::new("variants", "default", "default"),
        Setting::new("rounds", "5", "1"),
    ],
    run,
};

/// A shard has one row of this length from every [`SHARDS`] of them.
const ROW: usize = 4096;
const SHARDS: usize = 4;

struct Loads<'a> {
    cx: &'a Context<'a>,
    ground: &'a Ground,
    stager: &'a Stager,
    pinned: &'a PinnedBuf<u8>,
    file: &'a File,
    bytes: usize,
}

fn run(cx: &Context) -> Result<()> {
    let bytes = cx.number("size")? / SHIFT * SHIFT;
    ensure!(bytes >= 1 << 20, "the size must be 1M or more");
    let ground = Ground::new(cx, bytes)?;
    let mut file = tempfile::tempfile()?;
    file.write_all(&ground.source[..bytes + SHIFT * SHIFTS])?;
    let pinned = PinnedBuf::from_slice(cx.device(), &ground.source)?;
    for (variant, stager) in tuning::stagers(cx)? {
        let loads = Loads {
            cx,
            ground: &ground,
            stager: &stager,
            pinned: &pinned,
            file: &file,
            bytes,
        };
        let report = |row: Row, least| cx.report(row.with("variant", variant).at_least(least));
        report(loads.shard(false)?, 0.6)?;
        report(loads.shard(true)?, 0.4)?;
        report(loads.small_tensors()?, 0.6)?;
        report(loads.conversion()?, 0.4)?;
    }
    Ok(())
}

/// Rounds an `f32` to the nearest `bf16`, and a tie to the even one.
fn to_bf16(bits: u32) -> u16 {
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// A plain loop, compiled for AVX2 where the CPU has it, as `-C target-cpu=native` would.
fn convert(floats: &[u8], out: &mut [u16]) {
    #[inline(always)]
    fn plain(floats: &[u8], out: &mut [u16]) {
        for (out, &bytes) in out.iter_mut().zip(floats.as_chunks().0) {
            *out = to_bf16(u32::from_ne_bytes(bytes));
        }
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide(floats: &[u8], out: &mut [u16]) {
            plain(floats, out);
        }
        // SAFETY: the CPU has AVX2.
        return unsafe { wide(floats, out) };
    }
    plain(floats, out);
}

impl Loads<'_> {
    /// Times the job that `add` describes, which sends `sent` bytes, and has `check` look at them.
    /// Both are told where in the source this turn starts.
    fn compare<'j>(
        &'j self,
        (name, sent): (&str, usize),
        add: impl Fn(&mut UploadJob<'j>, usize),
        check: impl Fn(usize) -> Result<()>,
    ) -> Result<Row> {
        let (ground, stream) = (self.ground, &self.ground.stream);
        let (ours, pinned) = self.cx.compare(self.cx.number("rounds")?, |side, watch| {
            let Side::Ours = side else {
                return ground.uploads_from(self.pinned, (sent, 1), watch, |from, to| {
                    Ok(stream.scope(|s| s.upload(from, to))?)
                });
            };
            let shift = ground.turns.replace(ground.turns.get() + 1) % SHIFTS * SHIFT;
            watch.time(|| {
                let mut job = self.stager.uploads(stream);
                add(&mut job, shift);
                job.run().and_then(|()| stream.synchronize())
            })?;
            check(shift)
        })?;
        Ok(Row::speed(name, sent, &ours, &pinned).against("pinned memory"))
    }

    fn shard(&self, from_file: bool) -> Result<Row> {
        let (ground, height) = (self.ground, self.bytes / (SHARDS * ROW));
        let columns = Layout::<u8>::packed(SHARDS * ROW, height)?.crop(ROW..2 * ROW, ..)?;
        let dev = ground.target.slice(..ROW * height)?;
        let name = if from_file {
            "shard, file"
        } else {
            "shard, memory"
        };
        self.compare(
            (name, dev.len()),
            |job, shift| match from_file {
                true => _ = job.file_2d(self.file, shift as u64, columns, dev.clone()),
                false => _ = job.slice_2d(&ground.source[shift..], columns, dev.clone()),
            },
            |shift| {
                let rows = ground.source[shift + ROW..].chunks(ROW).step_by(SHARDS);
                ground.check_device(&dev, &Vec::from_iter(rows.take(height)).concat())
            },
        )
    }

    /// Sizes are spread evenly from 4 to 64 KiB, and no two tensors touch on the device.
    fn small_tensors(&self) -> Result<Row> {
        const GAP: usize = 256;
        let draws = data::random::<u16>(self.cx.number("pieces")?, 4);
        let sizes = draws
            .iter()
            .map(|&draw| 4096 + usize::from(draw) * 15 / 32 * 2);
        let arena = DeviceBuf::<u8>::zeroed(self.cx.device(), 2 * self.bytes)?;
        let (mut tensors, mut in_file, mut on_device) =
            (Vec::<(usize, usize, DeviceView<u8>)>::new(), 0, 0);
        for size in sizes {
            ensure!(
                in_file + size <= self.bytes,
                "so many pieces need a larger size"
            );
            tensors.push((
                in_file,
                on_device,
                arena.slice(on_device..on_device + size)?,
            ));
            (in_file, on_device) = (in_file + size, (on_device + size + GAP) / GAP * GAP);
        }
        self.compare(
            ("small tensors, file", in_file),
            |job, shift| {
                for (offset, _, dev) in &tensors {
                    job.file(self.file, (shift + offset) as u64, dev.clone());
                }
            },
            |shift| {
                let mut expected = vec![0; on_device];
                for (offset, at, dev) in &tensors {
                    let bytes = &self.ground.source[shift + offset..][..dev.len()];
                    expected[*at..][..dev.len()].copy_from_slice(bytes);
                }
                self.ground.check_device(&arena, &expected)
            },
        )
    }

    fn conversion(&self) -> Result<Row> {
        let (ground, len) = (self.ground, self.bytes / 4);
        let dev = ground.target.slice(..2 * len)?;
        let halves = dev.cast::<u16>()?;
        let converted = |shift: usize, first: usize| {
            let (floats, _) = ground.source[shift + 4 * first..].as_chunks();
            floats
                .iter()
                .map(|&bytes| to_bf16(u32::from_ne_bytes(bytes)))
        };
        let source = &ground.source[..];
        self.compare(
            ("f32 to bf16", dev.len()),
            |job, shift| {
                job.fill(halves.clone(), move |first, out: &mut [u16]| {
                    convert(&source[shift + 4 * first..], out);
                });
            },
            |shift| {
                let expected = Vec::from_iter(converted(shift, 0).take(len).map(u16::to_ne_bytes));
                ground.check_device(&dev, expected.as_flattened())
            },
        )
    }
}
