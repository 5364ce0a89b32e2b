//! What a call takes as its pieces.
#![forbid(unsafe_code)]

use super::check::Checked;
use super::plan::Options;
use super::{Piece, Plan};
use crate::transfer::sealed::Token;

/// Pieces and options, wherever they are kept.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations)]
pub struct Job<'a> {
    pub(super) pieces: &'a Checked<'a>,
    pub(super) options: Options,
}

pub trait Sealed {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R;
}

/// The pieces of a call: a [`Plan`], which is checked once; a slice, array or `Vec` of [`Piece`],
/// which each call checks; or a reference to any of these. Sealed.
pub trait Pieces: Sealed {}

impl<P: Sealed + ?Sized> Pieces for P {}

impl Sealed for Plan {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R {
        run(Job {
            pieces: &self.pieces,
            options: self.options,
        })
    }
}

// Borrowed, since the page faults of a copy can cost more than all the checks.
impl Sealed for [Piece] {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R {
        run(Job {
            pieces: &Checked::new(self),
            options: Options::default(),
        })
    }
}

impl<const N: usize> Sealed for [Piece; N] {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R {
        self[..].with_job(Token(()), run)
    }
}

impl Sealed for Vec<Piece> {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R {
        self[..].with_job(Token(()), run)
    }
}

impl<P: Sealed + ?Sized> Sealed for &P {
    fn with_job<R>(&self, _: Token, run: impl FnOnce(Job<'_>) -> R) -> R {
        (**self).with_job(Token(()), run)
    }
}
