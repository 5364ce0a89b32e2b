//! `half` and `num-complex`.

use bytemuck::Pod;
use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
use cuda_pinned_rig::{Rig, data};
use half::{bf16, f16};
use num_complex::Complex;

use crate::fixture::LEN;
use crate::harness::Outcome;

cases![
    both(half_floats_make_a_round_trip),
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

fn complex_numbers_make_a_round_trip(rig: &Rig) -> Outcome {
    round_trip(rig, |x| Complex::new(x, -x))?;
    round_trip(rig, |x| Complex::new(f16::from_f32(x), f16::ONE))
}
