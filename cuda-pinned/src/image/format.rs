//! The pixel formats that a texture can have.

use bytemuck::{Pod, Zeroable};

use crate::transfer::sealed::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// An integer that a texture can also read as a fraction.
    Narrow,
    /// An integer that it cannot.
    Wide,
    Float,
}

#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// A `CUarray_format`.
    pub code: u32,
    pub class: Class,
    pub name: &'static str,
    pub channels: u32,
}

pub trait HasFormat {
    fn format(_: Token) -> Format;
}

pub(super) fn format_of<P: Texel>() -> Format {
    P::format(Token(()))
}

/// One channel of a [`Texel`]: `u8`, `i8`, `u16`, `i16`, `u32`, `i32`, [`Half`] or `f32`,
/// and `half::f16` with the `half` feature. Sealed.
pub trait Channel: Texel {}

/// A pixel that a texture can read: a [`Channel`], or an array of two or four. Sealed.
///
/// The hardware has no format of three channels:
///
/// ```compile_fail,E0277
/// fn texel<P: cuda_pinned::image::Texel>() {}
/// texel::<[u8; 3]>();
/// ```
#[diagnostic::on_unimplemented(
    message = "a texture cannot have pixels of `{Self}`",
    note = "a pixel is a `Channel`, or an array of 2 or 4 of them; pad RGB to RGBA"
)]
pub trait Texel: HasFormat + Pod {}

/// The bits of an IEEE 754 half-precision float. Kernels read it from a texture as a `float`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Half(pub u16);

// SAFETY: it is a transparent `u16`.
unsafe impl Zeroable for Half {}
// SAFETY: it is a transparent `u16`.
unsafe impl Pod for Half {}

macro_rules! channels {
    ($($(#[$only:meta])* $type:ty: $code:literal, $class:ident;)*) => {$(
        $(#[$only])*
        const _: () = {
            impl HasFormat for $type {
                fn format(_: Token) -> Format {
                    Format { code: $code, class: Class::$class, name: stringify!($type), channels: 1 }
                }
            }
            impl Texel for $type {}
            impl Channel for $type {}
        };
    )*};
}

channels! {
    u8: 0x01, Narrow;
    u16: 0x02, Narrow;
    u32: 0x03, Wide;
    i8: 0x08, Narrow;
    i16: 0x09, Narrow;
    i32: 0x0a, Wide;
    Half: 0x10, Float;
    #[cfg(feature = "half")] half::f16: 0x10, Float;
    f32: 0x20, Float;
}

impl<C: Channel> HasFormat for [C; 2] {
    fn format(token: Token) -> Format {
        Format {
            channels: 2,
            ..C::format(token)
        }
    }
}

impl<C: Channel> HasFormat for [C; 4] {
    fn format(token: Token) -> Format {
        Format {
            channels: 4,
            ..C::format(token)
        }
    }
}

impl<C: Channel> Texel for [C; 2] {}
impl<C: Channel> Texel for [C; 4] {}
