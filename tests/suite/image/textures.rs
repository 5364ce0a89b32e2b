//! What kernels read from textures in host memory.

use std::any::type_name;
use std::error::Error;
use std::sync::Arc;

use cuda_pinned::image::AddressMode::{Border, Clamp, Mirror, Wrap};
use cuda_pinned::image::{
    Filter, Half, Image, Layout, Limits, ReadMode, Sampling, Storage, StorageMut, Texture,
};
use cuda_pinned::{AllocFlags, AllocOptions, DeviceBuf, ErrorKind, PinnedBuf, Pool, Stream};
use cuda_pinned_rig::texels::{self, Pixel};
use cuda_pinned_rig::textures::{Samplers, Source};
use cuda_pinned_rig::{Rig, data};

use super::fill_rows;
use crate::harness::Outcome;

cases![
    both(every_format_and_mode_matches_the_cpu_or_is_refused),
    both(every_format_can_be_fetched_from_a_linear_texture),
    both(a_rewritten_image_shows_its_new_pixels_in_every_kind_of_memory),
    both(shared_read_only_memory_can_be_sampled),
    both(both_planes_of_nv12_are_textures),
    both(a_download_can_rewrite_a_texture),
    both(the_widest_and_the_highest_texture_can_be_sampled),
];

const WIDTH: usize = 13;
const HEIGHT: usize = 7;
const POINTS: usize = 96;

/// Runs the sampling kernel and compares it with the CPU. Its buffers are pinned once.
struct Probe<'a> {
    rig: &'a Rig,
    stream: Stream,
    samplers: Samplers,
    points: PinnedBuf<[f32; 2]>,
    out: PinnedBuf<[f64; 4]>,
}

impl<'a> Probe<'a> {
    fn new(rig: &'a Rig) -> Result<Self, Box<dyn Error>> {
        Ok(Self {
            rig,
            stream: Stream::new(rig.device())?,
            samplers: rig.samplers()?,
            points: cuda_pinned::alloc(rig.device(), POINTS)?,
            out: cuda_pinned::alloc(rig.device(), POINTS)?,
        })
    }

    /// The handle's texture outlives the call, and `bytes` are what its storage should hold.
    fn compare<P: Pixel>(&mut self, source: Source<P>, bytes: &[u8]) -> Outcome {
        let Source {
            layout,
            sampling,
            linear,
            ..
        } = source;
        let size = [layout.width(), layout.height()];
        // Odd sixteenths of a pixel, so that rounding cannot choose another one. Every other point
        // of a 2D texture may lie up to an image away from it.
        for (index, (point, dice)) in self
            .points
            .iter_mut()
            .zip(data::random::<[u32; 2]>(POINTS, 5))
            .enumerate()
        {
            let around = usize::from(!linear) * (index % 2);
            *point = [0, 1].map(|axis| {
                let eighths = dice[axis] as usize % (8 * size[axis] * (1 + 2 * around));
                let at = (eighths as f32 + 0.5) / 8.0 - (around * size[axis]) as f32;
                if sampling.normalized_coordinates {
                    at / size[axis] as f32
                } else {
                    at
                }
            });
        }
        self.out.fill([f64::NAN; 4]);
        self.stream.scope(|s| {
            // SAFETY: the loans have the kernel's elements, and the caller keeps the texture.
            s.lend(
                (&self.points[..], &mut self.out[..]),
                |(points, out)| unsafe { self.samplers.sample(&self.stream, source, points, out) },
            )
        })??;
        let tolerance = match (sampling.filter, sampling.read) {
            // Values span 2, and each of the four weights may be off by 1/256.
            (Filter::Linear, _) => 8.0 / 256.0,
            (_, ReadMode::NormalizedFloat) => 1e-4,
            _ => 0.0,
        };
        for (&point, got) in self.points.iter().zip(&self.out) {
            let expected = texels::sample(&bytes[layout.offset()..], layout, sampling, point);
            if !(0..P::CHANNELS).all(|i| (got[i] - expected[i]).abs() <= tolerance) {
                let name = type_name::<P>();
                return Err(format!(
                    "{name}, {sampling:?}: {got:?} at {point:?}, not {expected:?}"
                )
                .into());
            }
        }
        Ok(())
    }

    fn check<P: Pixel, B: Storage + Sync>(
        &mut self,
        texture: &Texture<Layout<P>, B>,
        sampling: Sampling,
        linear: bool,
    ) -> Outcome {
        let (stream, layout) = (self.stream.clone(), texture.layout());
        stream.scope(|s| {
            s.lend(texture, |loan| {
                assert_eq!((loan.width, loan.height), (layout.width(), layout.height()));
                self.compare(
                    Source {
                        handle: loan.handle,
                        layout,
                        sampling,
                        linear,
                    },
                    texture.as_bytes(),
                )
            })
        })?
    }

    fn rewrite<B: StorageMut + Sync>(&mut self, image: Image<Layout<u32>, B>) -> Outcome {
        let mut texture = Texture::new(self.rig.device(), image, Sampling::new())?;
        for seed in 0..3 {
            data::fill(texture.as_bytes_mut(), seed);
            self.check(&texture, Sampling::new(), false)?;
        }
        Ok(())
    }
}

/// Any integers, or floats of either sign from 1/4 to 1.
fn fill<P: Pixel>(bytes: &mut [u8]) {
    data::fill(bytes, 9);
    match (P::INTEGERS, size_of::<P>() / P::CHANNELS) {
        (Some(_), _) => {}
        (None, 2) => (bytemuck::cast_slice_mut::<_, u16>(bytes).iter_mut())
            .for_each(|bits| *bits = (*bits & 0x87ff) + 0x3400),
        (None, _) => (bytemuck::cast_slice_mut::<_, u32>(bytes).iter_mut())
            .for_each(|bits| *bits = (*bits & 0x80ff_ffff) + 0x3e80_0000),
    }
}

fn takes_normalized_reads<P: Pixel>() -> bool {
    P::INTEGERS.is_some() && size_of::<P>() / P::CHANNELS < 4
}

fn every_sampling() -> Vec<Sampling> {
    let mut all = Vec::new();
    for read in [ReadMode::Element, ReadMode::NormalizedFloat] {
        for filter in [Filter::Point, Filter::Linear] {
            for (x, y) in [
                (Clamp, Border),
                (Border, Clamp),
                (Wrap, Mirror),
                (Mirror, Wrap),
            ] {
                let sampling = Sampling::new().read(read).filter(filter).address(x, y);
                all.extend([false, true].map(|on| sampling.normalized_coordinates(on)));
            }
        }
    }
    all
}

/// Every mismatch goes to `wrong`, so that one run on a GPU shows them all.
fn sample_every_mode<P: Pixel>(probe: &mut Probe, wrong: &mut Vec<String>) -> Outcome {
    let gpu = probe.rig.device();
    let mut image = Image::alloc(gpu, Layout::<P>::aligned(gpu, WIDTH, HEIGHT)?)?;
    fill::<P>(image.as_bytes_mut());
    for sampling in every_sampling() {
        let valid = match sampling.read {
            ReadMode::Element => sampling.filter == Filter::Point || P::INTEGERS.is_none(),
            _ => takes_normalized_reads::<P>(),
        } && (sampling.normalized_coordinates || sampling.address.contains(&Clamp));
        image = match Texture::new(gpu, image, sampling) {
            Ok(texture) => {
                assert!(valid, "{} took {sampling:?}", type_name::<P>());
                wrong.extend(
                    probe
                        .check(&texture, sampling, false)
                        .err()
                        .map(|error| error.to_string()),
                );
                texture.into_image()?
            }
            Err(failed) => {
                if valid || failed.error().kind() != ErrorKind::InvalidArgument {
                    wrong.push(format!("{}, {sampling:?}: {failed}", type_name::<P>()));
                }
                failed.into_inner().ok_or("the image was lost")?
            }
        };
    }
    Ok(())
}

fn fetch_both_ways<P: Pixel>(probe: &mut Probe, wrong: &mut Vec<String>) -> Outcome {
    let gpu = probe.rig.device();
    let options = AllocOptions::new().align(Limits::of(gpu).base_alignment);
    let mut image = Image::from_row(options.alloc::<P>(gpu, 1001)?)?;
    fill::<P>(image.as_bytes_mut());
    let texture = Texture::linear(gpu, image, ReadMode::Element)?;
    wrong.extend(
        probe
            .check(&texture, Sampling::new(), true)
            .err()
            .map(|error| error.to_string()),
    );
    let fractions = Sampling::new().read(ReadMode::NormalizedFloat);
    let texture = Texture::linear(gpu, texture.into_image()?, fractions.read);
    assert_eq!(
        texture.is_ok(),
        takes_normalized_reads::<P>(),
        "{texture:?}"
    );
    if let Ok(texture) = texture {
        wrong.extend(
            probe
                .check(&texture, fractions, true)
                .err()
                .map(|error| error.to_string()),
        );
    }
    Ok(())
}

macro_rules! for_every_format {
    ($check:ident, $rig:ident) => {
        for_every_format!($check, $rig, u8, i8, u16, i16, u32, i32, Half, f32)
    };
    ($check:ident, $rig:ident, $($channel:ty),*) => {{
        let (mut probe, mut wrong) = (Probe::new($rig)?, Vec::new());
        $(
            $check::<$channel>(&mut probe, &mut wrong)?;
            $check::<[$channel; 2]>(&mut probe, &mut wrong)?;
            $check::<[$channel; 4]>(&mut probe, &mut wrong)?;
        )*
        assert!(wrong.is_empty(), "{} are wrong:\n{}", wrong.len(), wrong.join("\n"));
        Ok(())
    }};
}

fn every_format_and_mode_matches_the_cpu_or_is_refused(rig: &Rig) -> Outcome {
    for_every_format!(sample_every_mode, rig)
}

fn every_format_can_be_fetched_from_a_linear_texture(rig: &Rig) -> Outcome {
    for_every_format!(fetch_both_ways, rig)
}

fn a_rewritten_image_shows_its_new_pixels_in_every_kind_of_memory(rig: &Rig) -> Outcome {
    let (gpu, mut probe) = (rig.device(), Probe::new(rig)?);
    let layout = Layout::aligned(gpu, WIDTH, HEIGHT)?;
    let room = layout.end() + Limits::of(gpu).base_alignment;
    let options = AllocOptions::new();
    for options in [
        options.clone(),
        options.clone().driver_allocated(true),
        options.flags(AllocFlags::WRITE_COMBINED),
    ] {
        probe.rewrite(Image::alloc_with(gpu, layout, options)?)?;
    }
    let pool = Pool::builder(gpu).build()?;
    let _neighbour = pool.alloc::<u8>(100)?;
    probe.rewrite(Image::new_aligned(gpu, pool.alloc::<u8>(room)?, layout)?)?;
    probe.rewrite(Image::new_aligned(
        gpu,
        cuda_pinned::register(gpu, vec![0u16; room])?,
        layout,
    )?)
}

fn shared_read_only_memory_can_be_sampled(rig: &Rig) -> Outcome {
    let (gpu, mut probe) = (rig.device(), Probe::new(rig)?);
    let layout = Layout::<u16>::aligned(gpu, WIDTH, HEIGHT)?;
    let pixels = Arc::<[u8]>::from(data::random(
        layout.end() + Limits::of(gpu).base_alignment,
        3,
    ));
    let storage = Arc::new(cuda_pinned::register(gpu, pixels)?);
    let samplings = [
        Sampling::new(),
        Sampling::new().read(ReadMode::NormalizedFloat),
    ];
    let mut textures = Vec::new();
    for sampling in samplings {
        textures.push(Texture::new(
            gpu,
            Image::new_aligned(gpu, storage.clone(), layout)?,
            sampling,
        )?);
    }
    (textures.iter().zip(samplings))
        .try_for_each(|(texture, sampling)| probe.check(texture, sampling, false))
}

fn both_planes_of_nv12_are_textures(rig: &Rig) -> Outcome {
    let (gpu, mut probe) = (rig.device(), Probe::new(rig)?);
    let luma = Layout::<u8>::aligned(gpu, 50, 22)?;
    let chroma = Layout::<[u8; 2]>::aligned(gpu, 25, 11)?.after(gpu, luma)?;
    let sampling = Sampling::new()
        .filter(Filter::Linear)
        .read(ReadMode::NormalizedFloat);
    let mut frame = Texture::new(gpu, Image::alloc(gpu, (luma, chroma))?, sampling)?;
    let (y, uv) = frame.planes_mut();
    fill_rows(y.rows_mut(), 0);
    fill_rows(uv.rows_mut(), 100);
    probe.stream.clone().scope(|s| {
        s.lend(&frame, |(y, uv)| {
            probe.compare(
                Source {
                    handle: y.handle,
                    layout: luma,
                    sampling,
                    linear: false,
                },
                frame.as_bytes(),
            )?;
            probe.compare(
                Source {
                    handle: uv.handle,
                    layout: chroma,
                    sampling,
                    linear: false,
                },
                frame.as_bytes(),
            )
        })
    })?
}

fn a_download_can_rewrite_a_texture(rig: &Rig) -> Outcome {
    let (gpu, mut probe) = (rig.device(), Probe::new(rig)?);
    let (layout, packed) = (
        Layout::<u32>::aligned(gpu, WIDTH, HEIGHT)?,
        Layout::packed(WIDTH, HEIGHT)?,
    );
    let texture = Texture::new(gpu, Image::alloc(gpu, layout)?, Sampling::new())?;
    probe.check(&texture, Sampling::new(), false)?;
    let pixels = data::random::<u32>(WIDTH * HEIGHT, 4);
    let dev = DeviceBuf::zeroed(gpu, pixels.len())?;
    probe.stream.scope(|s| s.upload(&pixels, &dev))?;
    let texture = probe
        .stream
        .download_2d(&dev, packed, texture, layout)?
        .wait()?;
    assert!(texture.rows().eq(pixels.chunks(WIDTH)));
    probe.check(&texture, Sampling::new(), false)
}

fn the_widest_and_the_highest_texture_can_be_sampled(rig: &Rig) -> Outcome {
    let (gpu, mut probe, limits) = (rig.device(), Probe::new(rig)?, Limits::of(rig.device()));
    probe.rewrite(Image::alloc(
        gpu,
        Layout::aligned(gpu, limits.max_width, 2)?,
    )?)?;
    probe.rewrite(Image::alloc(
        gpu,
        Layout::aligned(gpu, 2, limits.max_height)?,
    )?)
}
