//! `half` and `num-complex`.

use bytemuck::Pod;
use cuda_pinned::image::{Filter, Image, Layout, Sampling, Texture};
use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
use cuda_pinned_rig::{Rig, data};
use half::{bf16, f16};
use num_complex::Complex;

use crate::fixture::LEN;
use crate::harness::Outcome;

cases![
    both(half_floats_make_a_round_trip),
    both(half_floats_are_texture_channels_that_can_be_filtered),
    both(complex_numbers_make_a_round_trip),
];

fn round_trip<T: Pod + Send>(rig: &Rig, value: impl Fn(f32) -> T) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, LEN)?);
    let sent = PinnedBuf::from_fn(gpu, LEN, |i| value(i as f32))?;
    let sent = stream.upload(sent, &dev)?.wait()?;
    let back = stream.download(&dev, cuda_pinned::alloc(gpu, LEN)?)?;
    Ok(data::compare(&back.wait()?, &sent)?)
}

fn half_floats_make_a_round_trip(rig: &Rig) -> Outcome {
    round_trip(rig, f16::from_f32)?;
    round_trip(rig, bf16::from_f32)
}

fn half_floats_are_texture_channels_that_can_be_filtered(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let mut image = Image::alloc(gpu, Layout::<[f16; 4]>::aligned(gpu, 8, 8)?)?;
    image.row_mut(2)[3] = [f16::PI; 4];
    // Linear filtering is refused unless the channels are known to be floats.
    let texture = Texture::new(gpu, image, Sampling::new().filter(Filter::Linear))?;
    assert_eq!(texture.into_image()?.row(2)[3], [f16::PI; 4]);
    Ok(())
}

fn complex_numbers_make_a_round_trip(rig: &Rig) -> Outcome {
    round_trip(rig, |x| Complex::new(x, -x))?;
    round_trip(rig, |x| Complex::new(f16::from_f32(x), f16::ONE))
}
