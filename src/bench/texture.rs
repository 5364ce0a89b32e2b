//! Sampling a texture in host memory, against copying the image to the device first.
//!
//! The baseline is one `cudaMemcpyAsync` from plain pinned memory, and then the same kernel on a
//! texture over the copy. The result is wiped before each turn, and compared whole after it.

use anyhow::{Result, ensure};
use cuda_pinned::image::{Image, Layout, ReadMode, Sampling, Texture};
use cuda_pinned::{AllocFlags, AllocOptions, DeviceBuf, Loan, Stream};
use cuda_pinned_rig::data;
use cuda_pinned_rig::textures::{Source, Warp};

use super::frame::{Benchmark, Context, Direction, Row, Setting, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "texture",
    about: "sampling an image in host memory, against copying it to the device first",
    settings: &[
        // The width and height of an RGBA image.
        Setting::new("sides", "512,4096", "32"),
        // `sparse` reads every nth pixel of every nth row, and `window` a square 1/n as wide.
        Setting::new("steps", "2,4,16,64", "4"),
        Setting::new("passes", "2,8", "2"),
        Setting::new("rounds", "7", "1"),
    ],
    run,
};

type Rgba = [u8; 4];

/// `passes` kernels, each of which reads `side` x `side` pixels that lie `step` apart.
struct Pattern {
    name: &'static str,
    side: usize,
    step: usize,
    passes: usize,
}

fn patterns(cx: &Context, side: usize) -> Result<Vec<Pattern>> {
    let pattern = |name, side, step, passes| Pattern {
        name,
        side,
        step,
        passes,
    };
    let mut all = vec![pattern("dense", side, 1, 1)];
    let steps = cx.numbers("steps")?;
    all.extend(
        steps
            .iter()
            .map(|&n| pattern("sparse", side.div_ceil(n), n, 1)),
    );
    all.extend(
        steps
            .iter()
            .map(|&n| pattern("window", side.div_ceil(n), 1, 1)),
    );
    all.extend(
        cx.numbers("passes")?
            .into_iter()
            .map(|n| pattern("repeated", side, 1, n)),
    );
    Ok(all)
}

fn run(cx: &Context) -> Result<()> {
    cx.numbers("sides")?
        .into_iter()
        .try_for_each(|side| measure(cx, side))
}

fn measure(cx: &Context, side: usize) -> Result<()> {
    ensure!(side <= 16384, "an image is 16384 pixels wide at most");
    let (gpu, samplers) = (cx.device(), cx.rig().samplers()?);
    let (stream, layout) = (Stream::new(gpu)?, Layout::<Rgba>::aligned(gpu, side, side)?);
    let sampling = Sampling::new().read(ReadMode::NormalizedFloat);
    let texture = |flags| {
        let mut image = Image::alloc_with(gpu, layout, AllocOptions::new().flags(flags))?;
        data::fill(image.as_bytes_mut(), 1);
        cuda_pinned::Result::<_>::Ok(Texture::new(gpu, image, sampling)?)
    };
    let textures = [
        texture(AllocFlags::PORTABLE)?,
        texture(AllocFlags::PORTABLE | AllocFlags::WRITE_COMBINED)?,
    ];
    let pixels = textures[0].as_bytes();

    // `cudaMalloc` promises less alignment than a texture needs.
    let align = cuda_pinned::image::Limits::of(gpu).base_alignment;
    let room = DeviceBuf::<u8>::zeroed(gpu, pixels.len() + align)?;
    let start = (room.device_address() as usize).wrapping_neg() % align;
    let copy = room.slice(start..start + pixels.len())?;
    let zeros = cuda_pinned::alloc::<u8>(gpu, pixels.len())?;
    // SAFETY: the handle is lent, and `copy` is as long as the image and is dropped after the twin.
    let twin = |handle| unsafe { cx.rig().device_twin(handle, copy.device_address()) };
    let baseline = match cx.bare() {
        Some(bare) => Some((
            bare,
            stream.scope(|s| s.lend(&textures[0], |loan| twin(loan.handle)))??,
        )),
        None => None,
    };

    for pattern in patterns(cx, side)? {
        let (len, step) = (pattern.side * pattern.side, pattern.step);
        let rows = textures[0].rows().step_by(step).take(pattern.side);
        let expected = Vec::from_iter(
            rows.flat_map(|row| row.iter().step_by(step).take(pattern.side).copied()),
        );
        let (out, mut got) = (
            DeviceBuf::<Rgba>::zeroed(gpu, len)?,
            cuda_pinned::alloc::<Rgba>(gpu, len)?,
        );
        let warp = Warp {
            origin: [0.5; 2],
            right: [step as f32, 0.0],
            down: [0.0, step as f32],
        };
        let launch = |handle, out: Loan| {
            let source = Source {
                handle,
                layout,
                sampling,
                linear: false,
            };
            // SAFETY: the texture was made so. It and `out` outlive the scope that each caller is in.
            (0..pattern.passes).try_for_each(|_| unsafe {
                samplers.resample(&stream, source, warp, out, pattern.side)
            })
        };
        let [plain, combined, copied] = interleave(cx.number("rounds")?, |way, watch| {
            stream.scope(|s| {
                s.upload(&zeros, &copy)?;
                s.upload(&zeros[..len * size_of::<Rgba>()], out.as_bytes())
            })?;
            match (textures.get(way), &baseline) {
                (Some(texture), _) => watch.time(|| {
                    stream
                        .scope(|s| s.lend((texture, &out), |(loan, out)| launch(loan.handle, out)))
                })??,
                (None, Some((bare, twin))) => {
                    let work = |out| {
                        let (to, from) =
                            (copy.device_address() as usize, pixels.as_ptr().cast_mut());
                        // SAFETY: both ranges are as long as `pixels`, and outlive the scope.
                        unsafe {
                            bare.cudaMemcpyAsync(
                                to as _,
                                from.cast(),
                                pixels.len(),
                                Direction::Up,
                                stream.as_raw(),
                            )
                        }?;
                        anyhow::Ok(launch(twin.handle, out)?)
                    };
                    watch.time(|| stream.scope(|s| s.lend(&out, work)))??;
                }
                (None, None) => return Ok(()),
            }
            stream.scope(|s| s.download(&out, &mut got))?;
            Ok(data::compare(&got, &expected)?)
        })?;
        for (memory, ours) in [("plain", &plain), ("write-combined", &combined)] {
            let row = Row::speed(
                &format!("{}, {memory}", pattern.name),
                pixels.len(),
                ours,
                &copied,
            );
            let share = (pattern.side < side).then(|| format!("1/{}", side * side / len));
            let row = row
                .with("share", share)
                .with("passes", Some(pattern.passes).filter(|&n| n > 1));
            cx.report(row.against("cudaMemcpyAsync, then sampling the copy"))?;
        }
    }
    Ok(())
}
