//! A kernel rotates and tiles an image that lives in host memory, with no copy on the device. The
//! CPU repaints the image between two frames, which end up one above the other in a PPM picture.
//!
//! Its arguments are `[PICTURE.ppm] [--sim]`. cudarc launches the kernel. With `--sim` the CPU
//! draws in its place, and no GPU is needed.
//!
//! ```toml
//! [dependencies]
//! cuda-pinned = { version = "0.1", features = ["cudarc-fallback", "sim"] }
//! cudarc = { version = "0.19", default-features = false, features = ["driver", "nvrtc", "std"] }
//! ```

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use cuda_pinned::image::{AddressMode, Filter, Image, Layout, ReadMode, Sampling, Texture};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, Stream};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

const TILE: usize = 100;
const WIDTH: usize = 320;
const HEIGHT: usize = 160;
/// Pixel (x, y) shows the texture at (x * COS - y * SIN, x * SIN + y * COS), in tiles.
const COS: f32 = 0.006;
const SIN: f32 = 0.002;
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

/// What the kernel should draw at (x, y): a blend of the four nearest texels.
fn expected(x: usize, y: usize, frame: usize) -> [u8; 4] {
    let (x, y) = (x as f32, y as f32);
    let [across, down] = [x * COS - y * SIN, x * SIN + y * COS].map(|tiles| {
        let at = tiles * TILE as f32 - 0.5;
        let texel = |at: f32| at.rem_euclid(TILE as f32) as usize;
        let (low, weight) = (at.floor(), at - at.floor());
        [(texel(low), 1.0 - weight), (texel(low + 1.0), weight)]
    });
    let mut blend = [0.0; 4];
    for (x, x_weight) in across {
        for (y, y_weight) in down {
            for (sum, value) in blend.iter_mut().zip(paint(x, y, frame)) {
                *sum += x_weight * y_weight * f32::from(value);
            }
        }
    }
    blend.map(|sum| sum.round() as u8)
}

fn main() -> Result<(), Box<dyn Error>> {
    let given = env::args_os().skip(1).find(|argument| argument != "--sim");
    if given
        .as_ref()
        .is_some_and(|path| path.as_encoded_bytes().starts_with(b"-"))
    {
        return Err("usage: host_texture [PICTURE.ppm] [--sim]".into());
    }
    let path = given.map_or_else(|| env::temp_dir().join("host_texture.ppm"), PathBuf::from);

    let (stream, kernel) = if env::args_os().any(|argument| argument == "--sim") {
        println!("The kernel needs a GPU. Here the CPU draws in its place.");
        (Stream::new(&Sim::new().device(0)?)?, None)
    } else {
        // Asked before cudarc is, which panics without a driver.
        let context = CudaContext::new(Device::open(0)?.ordinal())?;
        let function = context.load_module(PTX.into())?.load_function("rotate")?;
        let theirs = context.new_stream()?;
        (Stream::from_cudarc(&theirs)?, Some((theirs, function)))
    };

    let gpu = stream.device();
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
        let Some((theirs, function)) = &kernel else {
            for (index, pixel) in out.iter_mut().enumerate() {
                *pixel = expected(index % WIDTH, index / WIDTH, frame);
            }
            continue;
        };
        // The kernel reads the texture and writes the picture, both in host memory.
        stream.scope(|s| {
            s.lend((&texture, &mut *out), |(texture, out)| {
                let a_block_a_row = LaunchConfig {
                    grid_dim: (HEIGHT as u32, 1, 1),
                    block_dim: (WIDTH as u32, 1, 1),
                    shared_mem_bytes: 0,
                };
                let mut launch = theirs.launch_builder(function);
                launch
                    .arg(&texture.handle)
                    .arg(&out.device_address)
                    .arg(&COS)
                    .arg(&SIN);
                // SAFETY: these are the kernel's parameters, `out` has a pixel for each thread,
                // and both it and the texture are lent to this stream.
                unsafe { launch.launch(a_block_a_row) }.map(drop)
            })
        })??;

        for (index, got) in out.iter().enumerate() {
            let at @ [x, y] = [index % WIDTH, index / WIDTH];
            let expected = expected(x, y, frame);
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

/// Thread x of block y stores `tex2D<float4>` at the rotated (x, y), as four bytes. Yours would
/// come from `nvcc --ptx`.
const PTX: &str = "
.version 8.0
.target sm_75
.address_size 64
.visible .entry rotate(.param .u64 texture, .param .u64 out, .param .f32 cosine, .param .f32 sine) {
    .reg .u32 column, row, width, index, byte<4>;
    .reg .u64 handle, at;
    .reg .f32 x, y, c, s, t, u, v, color<4>;
    ld.param.u64 handle, [texture];
    ld.param.u64 at, [out];
    ld.param.f32 c, [cosine];
    ld.param.f32 s, [sine];
    mov.u32 column, %tid.x;
    mov.u32 row, %ctaid.x;
    mov.u32 width, %ntid.x;
    cvt.rn.f32.u32 x, column;
    cvt.rn.f32.u32 y, row;
    mul.f32 u, x, c;  mul.f32 t, y, s;  sub.f32 u, u, t;
    mul.f32 v, x, s;  mul.f32 t, y, c;  add.f32 v, v, t;
    tex.2d.v4.f32.f32 {color0, color1, color2, color3}, [handle, {u, v}];
    mul.f32 t, color0, 255.0;  cvt.rni.u32.f32 byte0, t;
    mul.f32 t, color1, 255.0;  cvt.rni.u32.f32 byte1, t;
    mul.f32 t, color2, 255.0;  cvt.rni.u32.f32 byte2, t;
    mul.f32 t, color3, 255.0;  cvt.rni.u32.f32 byte3, t;
    mad.lo.u32 index, row, width, column;
    mad.wide.u32 at, index, 4, at;
    st.v4.u8 [at], {byte0, byte1, byte2, byte3};
    ret;
}";
