//! Where a piece's bytes lie in memory or in a file.
#![forbid(unsafe_code)]

use bytemuck::Pod;

use super::chunk::Segment;
use crate::image::Layout;

/// Rows of equal length, `pitch` apart. A contiguous piece is one row.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    /// An address, or an offset in a file.
    pub start: u64,
    pub row: usize,
    pub pitch: usize,
}

impl Rows {
    pub fn contiguous(start: u64) -> Self {
        Self {
            start,
            row: usize::MAX,
            pitch: usize::MAX,
        }
    }

    pub fn of_slice<T>(slice: *const [T]) -> Self {
        Self::contiguous(slice.expose_provenance() as u64)
    }

    /// The rows of a layout that starts at `base`.
    pub fn of<T: Pod>(base: u64, layout: Layout<T>) -> Self {
        let start = base.wrapping_add(layout.offset() as u64);
        let (row, pitch) = (layout.width() * size_of::<T>(), layout.pitch());
        if row == pitch || layout.height() <= 1 {
            return Self::contiguous(start);
        }
        Self { start, row, pitch }
    }

    pub fn is_contiguous(&self) -> bool {
        self.row == self.pitch
    }

    /// The contiguous parts of a segment: where each lies, its place in the block, and its length.
    pub fn runs(self, segment: Segment) -> impl Iterator<Item = (u64, usize, usize)> {
        let (mut row, mut column) = (segment.offset / self.row, segment.offset % self.row);
        let mut in_block = segment.in_block;
        std::iter::from_fn(move || {
            let bytes = (self.row - column).min(segment.end() - in_block);
            if bytes == 0 {
                return None;
            }
            let run = (
                self.start + (row * self.pitch + column) as u64,
                in_block,
                bytes,
            );
            (row, column, in_block) = (row + 1, 0, in_block + bytes);
            Some(run)
        })
    }
}
