//! What to move, and the user's limits on how.
#![forbid(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use super::Method;
use super::check::Checked;
use crate::runtime::gather::LARGE_TABLE;

/// An element of one of a call's buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Place {
    pub index: usize,
    pub offset: usize,
}

/// A run of elements, with its place in a host buffer and in a device view.
///
/// ```
/// // 512 elements: from 4096 in the third host buffer, and from 0 in the first device view.
/// let piece = cuda_pinned::gather::Piece::new(512).host(2, 4096).device(0, 0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Piece {
    pub(super) host: Place,
    pub(super) device: Place,
    pub(super) len: usize,
}

impl Piece {
    /// `len` elements, at the start of the first buffer on each side. An empty piece is ignored.
    #[inline]
    pub const fn new(len: usize) -> Self {
        let start = Place {
            index: 0,
            offset: 0,
        };
        Self {
            host: start,
            device: start,
            len,
        }
    }

    /// Places it `offset` elements into the call's host buffer number `index`.
    #[inline]
    pub const fn host(mut self, index: usize, offset: usize) -> Self {
        self.host = Place { index, offset };
        self
    }

    /// Places it `offset` elements into the call's device view number `index`.
    #[inline]
    pub const fn device(mut self, index: usize, offset: usize) -> Self {
        self.device = Place { index, offset };
        self
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub preferred: Option<Method>,
    pub max_blocks: u32,
    pub threads: u32,
    pub per_launch: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            preferred: None,
            // `bench gather --set parts=tuning` on an H200 (PCIe 5), 4096 pieces of 4 KiB: 64 blocks
            // of 512 threads went up at 42.5 GB/s, 64 of 256 at 41.5 and 16 of 256 at 37.5, and 128
            // blocks gained nothing. Down, every grid gave 40 to 45.
            max_blocks: 64,
            threads: 512,
            // In the same run, tables of 128 went up at 33 GB/s.
            per_launch: LARGE_TABLE,
        }
    }
}

/// A list of [`Piece`]s that is checked once and can run many times: either way, on any device, and
/// with any buffers that are long enough.
///
/// The first run in each direction checks the pieces, and the plan remembers the result. Clones are
/// cheap and share it. For a single run, pass the [pieces themselves](super::Pieces).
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

    /// Caps the kernel's blocks, to leave more of the GPU to other work. The default is 64. Zero
    /// rules the kernel out, so that it is never loaded and the copy takes no multiprocessor.
    pub fn max_blocks(mut self, blocks: u32) -> Self {
        self.options.max_blocks = blocks;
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
        self.options.per_launch = pieces.clamp(1, LARGE_TABLE);
        self
    }
}

impl FromIterator<Piece> for Plan {
    fn from_iter<I: IntoIterator<Item = Piece>>(pieces: I) -> Self {
        Self::new(Vec::from_iter(pieces))
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("pieces", &self.pieces.count)
            .field("options", &self.options)
            .finish()
    }
}
