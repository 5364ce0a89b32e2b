//! What a texture unit computes, on the CPU.

#![forbid(unsafe_code)]

use std::array;

use cuda_pinned::image::{AddressMode, Filter, Half, Layout, ReadMode, Sampling, Texel};

/// A pixel whose channels can be read as numbers.
pub trait Pixel: Texel + Send + Sync {
    /// How many channels it has.
    const CHANNELS: usize;
    /// The least and greatest value of an integer channel. `None` for floats.
    const INTEGERS: Option<[f64; 2]>;

    /// One channel's value.
    fn channel(self, index: usize) -> f64;
}

macro_rules! pixels {
    ($($type:ty: $integers:expr, $value:expr;)*) => {$(
        impl Pixel for $type {
            const CHANNELS: usize = 1;
            const INTEGERS: Option<[f64; 2]> = $integers;

            fn channel(self, _: usize) -> f64 {
                $value(self)
            }
        }
        pixels!(@array $type, 2);
        pixels!(@array $type, 4);
    )*};
    (@array $type:ty, $channels:literal) => {
        impl Pixel for [$type; $channels] {
            const CHANNELS: usize = $channels;
            const INTEGERS: Option<[f64; 2]> = <$type>::INTEGERS;

            fn channel(self, index: usize) -> f64 {
                self[index].channel(0)
            }
        }
    };
}

pixels! {
    u8: Some([0.0, u8::MAX as f64]), f64::from;
    u16: Some([0.0, u16::MAX as f64]), f64::from;
    u32: Some([0.0, u32::MAX as f64]), f64::from;
    i8: Some([i8::MIN as f64, i8::MAX as f64]), f64::from;
    i16: Some([i16::MIN as f64, i16::MAX as f64]), f64::from;
    i32: Some([i32::MIN as f64, i32::MAX as f64]), f64::from;
    Half: None, from_half;
    f32: None, f64::from;
}

fn from_half(Half(bits): Half) -> f64 {
    let fraction = f64::from(bits & 0x3ff) / 1024.0;
    let magnitude = match i32::from(bits >> 10 & 0x1f) {
        0 => fraction / 16384.0,
        31 if fraction == 0.0 => f64::INFINITY,
        31 => f64::NAN,
        exponent => (1.0 + fraction) * f64::from(1 << exponent) / 32768.0,
    };
    if bits >> 15 == 1 {
        -magnitude
    } else {
        magnitude
    }
}

/// The pixel that stands for `index` along an axis of `len`. `None` is the border.
fn resolve(index: i64, len: usize, mode: AddressMode) -> Option<usize> {
    let len = len as i64;
    let index = match mode {
        AddressMode::Wrap => index.rem_euclid(len),
        AddressMode::Mirror => index
            .rem_euclid(2 * len)
            .min((-1 - index).rem_euclid(2 * len)),
        AddressMode::Clamp => index.clamp(0, len - 1),
        _ => index,
    };
    (0..len).contains(&index).then_some(index as usize)
}

/// The sample at `point`, with exact filter weights where the GPU's have eight fractional bits.
/// `bytes` starts at the first pixel. Channels that `P` lacks are zero.
pub fn sample<P: Pixel>(
    bytes: &[u8],
    layout: Layout<P>,
    sampling: Sampling,
    point: [f32; 2],
) -> [f64; 4] {
    let size = [layout.width(), layout.height()];
    let read = |at: [i64; 2], channel: usize| {
        let [x, y] = array::from_fn(|axis| resolve(at[axis], size[axis], sampling.address[axis]));
        let (Some(x), Some(y), true) = (x, y, channel < P::CHANNELS) else {
            return 0.0;
        };
        let pixel = &bytes[y * layout.pitch() + x * size_of::<P>()..][..size_of::<P>()];
        let value = bytemuck::pod_read_unaligned::<P>(pixel).channel(channel);
        match (sampling.read, P::INTEGERS) {
            (ReadMode::NormalizedFloat, Some([_, most])) => (value / most).max(-1.0),
            _ => value,
        }
    };
    let scale = |axis: usize| {
        if sampling.normalized_coordinates {
            size[axis] as f64
        } else {
            1.0
        }
    };
    let at: [f64; 2] = array::from_fn(|axis| f64::from(point[axis]) * scale(axis));
    if sampling.filter == Filter::Point {
        return array::from_fn(|channel| read(at.map(|at| at.floor() as i64), channel));
    }
    let [x, y] = at.map(|at| (at - 0.5).floor() as i64);
    let [a, b] = at.map(|at| (at - 0.5).rem_euclid(1.0));
    array::from_fn(|channel| {
        let row = |y| (1.0 - a) * read([x, y], channel) + a * read([x + 1, y], channel);
        (1.0 - b) * row(y) + b * row(y + 1)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_linear_sample_blends_the_four_nearest_pixels() {
        let pixels = Vec::from_iter((0..32).map(|i| (i / 8 * 10 + i % 8) as f32));
        let (layout, linear) = (
            Layout::<f32>::packed(8, 4).unwrap(),
            Sampling::new().filter(Filter::Linear),
        );
        assert_eq!(
            sample(bytemuck::cast_slice(&pixels), layout, linear, [2.0, 1.5])[0],
            11.5
        );
    }

    #[test]
    fn each_address_mode_continues_the_image_in_its_own_way() {
        let along = |mode| [-2, -1, 0, 2, 3, 4].map(|index| resolve(index, 3, mode));
        assert_eq!(along(AddressMode::Wrap), [1, 2, 0, 2, 0, 1].map(Some));
        assert_eq!(along(AddressMode::Mirror), [1, 0, 0, 2, 2, 1].map(Some));
        assert_eq!(along(AddressMode::Clamp), [0, 0, 0, 2, 2, 2].map(Some));
        assert_eq!(
            along(AddressMode::Border),
            [None, None, Some(0), Some(2), None, None]
        );
    }

    #[test]
    fn halves_have_their_ieee_values() {
        let values = [0x3c00, 0xc000, 0x7bff, 1].map(|bits| from_half(Half(bits)));
        assert_eq!(values, [1.0, -2.0, 65504.0, 1.0 / 16_777_216.0]);
    }
}
