//! One layout, or several over one buffer.
#![forbid(unsafe_code)]

use std::fmt::Debug;
use std::mem;

use bytemuck::Pod;

use super::format::{Format, format_of};
use super::layout::Shape;
use super::{Layout, Plane, PlaneMut, Texel, TextureLoan};
use crate::error::Result;
use crate::transfer::sealed::Token;

pub trait Shapes: Sized {
    fn shapes(&self, _: Token) -> impl Iterator<Item = Shape> + Clone;

    fn shifted(self, bytes: usize, _: Token) -> Result<Self>;
}

/// A [`Layout`], or a tuple of two to four, such as the luma and chroma of NV12. Sealed.
pub trait Planes: Shapes + Copy + Debug + Send + Sync + 'static {
    /// A [`Plane`] for each layout.
    type Ref<'a>;
    /// A [`PlaneMut`] for each layout.
    type Mut<'a>;

    /// The byte behind the last pixel of any plane, and so the size that a buffer needs.
    fn end(&self) -> usize {
        self.shapes(Token(()))
            .map(|shape| shape.span().end)
            .max()
            .unwrap_or(0)
    }

    #[doc(hidden)]
    fn view(self, bytes: &[u8], _: Token) -> Self::Ref<'_>;

    #[doc(hidden)]
    fn view_mut<'a>(self, rest: &mut Rest<'a>) -> Self::Mut<'a>;
}

/// [`Planes`] whose pixels are [`Texel`]s. Sealed.
pub trait TexturePlanes: Planes {
    /// A [`TextureLoan`] for each layout.
    type Loan;

    #[doc(hidden)]
    fn formats(_: Token) -> impl Iterator<Item = Format>;

    #[doc(hidden)]
    fn loan(loans: &[TextureLoan], _: Token) -> Self::Loan;
}

/// What is left of a buffer behind the planes that have been taken from it.
#[derive(Debug)]
pub struct Rest<'a> {
    pub(super) bytes: &'a mut [u8],
    pub(super) offset: usize,
}

impl<P: Pod> Shapes for Layout<P> {
    fn shapes(&self, _: Token) -> impl Iterator<Item = Shape> + Clone {
        [self.shape].into_iter()
    }

    fn shifted(self, bytes: usize, _: Token) -> Result<Self> {
        self.at(self.offset().saturating_add(bytes))
    }
}

impl<P: Pod> Planes for Layout<P> {
    type Ref<'a> = Plane<'a, P>;
    type Mut<'a> = PlaneMut<'a, P>;

    fn view(self, bytes: &[u8], _: Token) -> Plane<'_, P> {
        Plane {
            bytes: &bytes[self.shape.span()],
            layout: self,
        }
    }

    fn view_mut<'a>(self, rest: &mut Rest<'a>) -> PlaneMut<'a, P> {
        let span = self.shape.span();
        let from_here = &mut mem::take(&mut rest.bytes)[span.start - rest.offset..];
        let (bytes, behind) = from_here.split_at_mut(span.len());
        *rest = Rest {
            bytes: behind,
            offset: span.end,
        };
        PlaneMut {
            bytes,
            layout: self,
        }
    }
}

impl<P: Texel> TexturePlanes for Layout<P> {
    type Loan = TextureLoan;

    fn formats(_: Token) -> impl Iterator<Item = Format> {
        [format_of::<P>()].into_iter()
    }

    fn loan(loans: &[TextureLoan], _: Token) -> TextureLoan {
        loans[0]
    }
}

macro_rules! tuples {
    ($(($($pixel:ident $index:tt),*))*) => {$(
        impl<$($pixel: Pod),*> Shapes for ($(Layout<$pixel>,)*) {
            fn shapes(&self, _: Token) -> impl Iterator<Item = Shape> + Clone {
                [$(self.$index.shape),*].into_iter()
            }

            fn shifted(self, bytes: usize, _: Token) -> Result<Self> {
                Ok(($(self.$index.shifted(bytes, Token(()))?,)*))
            }
        }

        impl<$($pixel: Pod),*> Planes for ($(Layout<$pixel>,)*) {
            type Ref<'a> = ($(Plane<'a, $pixel>,)*);
            type Mut<'a> = ($(PlaneMut<'a, $pixel>,)*);

            fn view(self, bytes: &[u8], _: Token) -> Self::Ref<'_> {
                ($(self.$index.view(bytes, Token(())),)*)
            }

            fn view_mut<'a>(self, rest: &mut Rest<'a>) -> Self::Mut<'a> {
                ($(self.$index.view_mut(rest),)*)
            }
        }

        impl<$($pixel: Texel),*> TexturePlanes for ($(Layout<$pixel>,)*) {
            type Loan = ($(<Layout<$pixel> as TexturePlanes>::Loan,)*);

            fn formats(_: Token) -> impl Iterator<Item = Format> {
                [$(format_of::<$pixel>()),*].into_iter()
            }

            fn loan(loans: &[TextureLoan], _: Token) -> Self::Loan {
                ($(loans[$index],)*)
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));
