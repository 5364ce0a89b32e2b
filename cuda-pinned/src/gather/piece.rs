//! One piece, and where it lies on each side.
#![forbid(unsafe_code)]

/// An element of one of a call's buffers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Position {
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
    pub(super) host: Position,
    pub(super) device: Position,
    pub(super) len: usize,
}

impl Piece {
    /// `len` elements, at the start of the first buffer on each side. An empty piece is ignored.
    #[inline]
    pub const fn new(len: usize) -> Self {
        let start = Position {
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
        self.host = Position { index, offset };
        self
    }

    /// Places it `offset` elements into the call's device view number `index`.
    #[inline]
    pub const fn device(mut self, index: usize, offset: usize) -> Self {
        self.device = Position { index, offset };
        self
    }
}
