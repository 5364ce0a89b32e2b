//! A kernel rotates and tiles an image that lives in host memory, with no copy on the device. The
//! CPU repaints the image between two frames, which end up one above the other in a PPM picture.
//!
//! `cargo run --example host_texture -- [--gpu | --sim] [PICTURE.ppm]`

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use cuda_pinned::Stream;
use cuda_pinned::image::{AddressMode, Filter, Image, Layout, ReadMode, Sampling, Texture};
use cuda_pinned_rig::Rig;
use cuda_pinned_rig::textures::{Source, Warp};

const TILE: usize = 100;
const WIDTH: usize = 320;
const HEIGHT: usize = 160;
const WARP: Warp = Warp {
    origin: [0.0, 0.0],
    right: [0.006, 0.002],
    down: [-0.002, 0.006],
};
/// The GPU's filter weights have eight fractional bits, and the CPU's are exact.
const TOLERANCE: u8 = 4;

fn paint(x: usize, y: usize, frame: usize) -> [u8; 4] {
    let in_disc =
        x.abs_diff(TILE / 2).pow(2) + y.abs_diff(TILE / 2).pow(2) < (20 + 20 * frame).pow(2);
    match in_disc {
        true => [250, 200, 40, 255],
        false => [(2 * x) as u8, (2 * y) as u8, 160, 255],
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let rig = Rig::from_args()?;
    let given = env::args_os()
        .skip(1)
        .find(|argument| argument != "--gpu" && argument != "--sim");
    if given
        .as_ref()
        .is_some_and(|path| path.as_encoded_bytes().starts_with(b"-"))
    {
        return Err("usage: host_texture [--gpu | --sim] [PICTURE.ppm]".into());
    }
    let path = given.map_or_else(|| env::temp_dir().join("host_texture.ppm"), PathBuf::from);
    if rig.as_sim().is_some() {
        println!("The resampling kernel needs a GPU. Here the CPU does that step in its place.");
    }

    let (gpu, kernels) = (rig.device(), rig.samplers()?);
    let stream = Stream::new(gpu)?;
    let layout = Layout::<[u8; 4]>::aligned(gpu, TILE, TILE)?;
    let sampling = Sampling::new()
        .filter(Filter::Linear)
        .read(ReadMode::NormalizedFloat)
        .normalized_coordinates(true)
        .address(AddressMode::Wrap, AddressMode::Wrap);
    let mut texture = Texture::new(gpu, Image::alloc(gpu, layout)?, sampling)?;
    let mut picture = cuda_pinned::alloc::<[u8; 4]>(gpu, WIDTH * HEIGHT * 2)?;

    for (frame, out) in picture.chunks_mut(WIDTH * HEIGHT).enumerate() {
        for (y, row) in texture.rows_mut().enumerate() {
            for (x, pixel) in row.iter_mut().enumerate() {
                *pixel = paint(x, y, frame);
            }
        }
        // The kernel reads the texture and writes the picture, both in host memory.
        stream.scope(|s| {
            s.lend((&texture, &mut *out), |(texture, out)| {
                let source = Source {
                    handle: texture.handle,
                    layout,
                    sampling,
                    linear: false,
                };
                // SAFETY: the texture was made so, and both are lent to this stream.
                unsafe { kernels.resample(&stream, source, WARP, out, WIDTH) }
            })
        })??;

        for (index, got) in out.iter().enumerate() {
            let at = [index % WIDTH, index / WIDTH];
            let expected = WARP.pixel(texture.as_bytes(), layout, sampling, at);
            if got
                .iter()
                .zip(expected)
                .any(|(got, expected)| got.abs_diff(expected) > TOLERANCE)
            {
                return Err(
                    format!("frame {frame} has {got:?} at {at:?}, not {expected:?}").into(),
                );
            }
        }
    }

    let mut file = format!("P6\n{WIDTH} {}\n255\n", HEIGHT * 2).into_bytes();
    file.extend(picture.iter().flat_map(|pixel| &pixel[..3]));
    fs::write(&path, file).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    println!("Wrote two frames of one texture to {}", path.display());
    Ok(())
}
