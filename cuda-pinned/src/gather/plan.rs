//! What a call takes as its pieces: a plan, or the pieces themselves.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::check::Checked;
use super::options::{Method, Options};
use super::piece::Piece;
use crate::trace::impl_debug;
use crate::transfer::sealed::Token;

/// A list of [`Piece`]s that is checked once and can run many times: either way, on any device, and
/// with any buffers that are long enough.
///
/// The first run in each direction checks the pieces, and the plan remembers the result. Clones are
/// cheap and share it. For a single run, pass the [pieces themselves](super::Pieces).
///
/// The check is linear for ascending pieces or nearby blocks, and n log n at worst. If two
/// destination views interleave in one allocation, every run sorts again: pass one view of both.
/// The kernel is fastest when a piece's two addresses are equal modulo 16.
///
/// ```
/// use cuda_pinned::gather::{Piece, Plan};
/// let slots = [7, 2, 9].into_iter().enumerate();
/// let plan: Plan = slots.map(|(i, slot)| Piece::new(64).host(i, 0).device(0, slot * 64)).collect();
/// let modest = plan.clone().max_blocks(8);
/// ```
#[derive(Clone)]
#[must_use]
pub struct Plan {
    pub(super) pieces: Arc<Checked<'static>>,
    pub(super) options: Options,
}

impl Plan {
    /// A plan for these pieces, which move in no particular order.
    pub fn new(pieces: impl Into<Vec<Piece>>) -> Self {
        Self {
            pieces: Arc::new(Checked::new(pieces.into())),
            options: Options::default(),
        }
    }

    /// Caps the kernel's grid, which otherwise has 2 to 64 blocks by the size of the pieces, and
    /// keeps them out of [scratch](crate::Device::set_max_scratch). Zero rules the kernel out, so
    /// that it is never loaded and the copy takes no multiprocessor.
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.options.max_blocks = Some(blocks);
        self
    }

    /// Uses `method` whatever the size of the pieces, where it is available.
    pub fn prefer(mut self, method: Method) -> Self {
        self.options.preferred = Some(method);
        self
    }

    /// The threads in each of the kernel's blocks, rounded up to a multiple of 32 and kept within
    /// 32 to 1024. The default is 512.
    #[cfg(any(test, feature = "__tuning"))]
    #[doc(hidden)]
    pub fn threads_per_block(mut self, threads: u32) -> Self {
        use crate::runtime::gather::{LANES, MAX_THREADS};
        self.options.threads = threads.clamp(LANES, MAX_THREADS).next_multiple_of(LANES);
        self
    }

    /// The most pieces in one launch of the kernel, kept within 1 and the default of 1360.
    #[cfg(any(test, feature = "__tuning"))]
    #[doc(hidden)]
    pub fn pieces_per_launch(mut self, pieces: usize) -> Self {
        self.options.per_launch = pieces.clamp(1, crate::runtime::gather::LARGE_TABLE);
        self
    }
}

impl FromIterator<Piece> for Plan {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        Self::new(Vec::from_iter(pieces))
    }
}

impl_debug!([] Plan, |this| Plan { pieces: this.pieces.count, options: this.options });

/// Pieces and options, wherever they are kept.
#[derive(Clone, Copy)]
#[allow(missing_debug_implementations)]
pub struct PlanRef<'a> {
    pub(super) pieces: &'a Checked<'a>,
    pub(super) options: Options,
}

pub trait Sealed {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R;
}

/// The pieces of a call: a [`Plan`], which is checked once; a slice, array or `Vec` of [`Piece`],
/// which each call checks; or a reference to any of these. Sealed.
pub trait Pieces: Sealed {}

impl<P: Sealed + ?Sized> Pieces for P {}

impl Sealed for Plan {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R {
        let (pieces, options) = (&*self.pieces, self.options);
        run(PlanRef { pieces, options })
    }
}

// Borrowed, since the page faults of a copy can cost more than all the checks.
impl Sealed for [Piece] {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R {
        run(PlanRef {
            pieces: &Checked::new(self),
            options: Options::default(),
        })
    }
}

impl<const N: usize> Sealed for [Piece; N] {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R {
        self[..].with_plan(Token(()), run)
    }
}

impl Sealed for Vec<Piece> {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R {
        self[..].with_plan(Token(()), run)
    }
}

impl<P: Sealed + ?Sized> Sealed for &P {
    fn with_plan<R>(&self, _: Token, run: impl FnOnce(PlanRef<'_>) -> R) -> R {
        (**self).with_plan(Token(()), run)
    }
}
