//! Borrowed rows of pixels.
#![forbid(unsafe_code)]

use std::mem;
use std::ops::Range;

use bytemuck::Pod;

use super::Layout;
use crate::trace::impl_debug;

/// Where row `y` lies, counted from the first pixel.
#[track_caller]
fn row_range<P: Pod>(layout: Layout<P>, y: usize) -> Range<usize> {
    let height = layout.height();
    assert!(y < height, "row {y} is not in an image of {height} rows");
    let start = if layout.width() == 0 {
        0
    } else {
        y * layout.pitch()
    };
    start..start + layout.shape.row_bytes()
}

/// The rows of one plane of an [`Image`](super::Image).
#[derive(Clone, Copy)]
pub struct Plane<'a, P> {
    /// From the first pixel to the end of the last. Unless empty, it is aligned for `P`.
    pub(super) bytes: &'a [u8],
    pub(super) layout: Layout<P>,
}

impl<'a, P: Pod> Plane<'a, P> {
    /// Where the plane lies in its image's storage.
    pub fn layout(&self) -> Layout<P> {
        self.layout
    }

    /// Row `y`, without its padding.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn row(&self, y: usize) -> &'a [P] {
        match &self.bytes[row_range(self.layout, y)] {
            [] => &[],
            row => bytemuck::cast_slice(row),
        }
    }

    /// The rows, from the top.
    pub fn rows(self) -> impl ExactSizeIterator<Item = &'a [P]> {
        (0..self.layout.height()).map(move |y| self.row(y))
    }
}

/// The rows of one plane of an [`Image`](super::Image), to be written.
pub struct PlaneMut<'a, P> {
    /// As in [`Plane`].
    pub(super) bytes: &'a mut [u8],
    pub(super) layout: Layout<P>,
}

fn pixels_mut<P: Pod>(row: &mut [u8]) -> &mut [P] {
    match row {
        [] => &mut [],
        row => bytemuck::cast_slice_mut(row),
    }
}

impl<'a, P: Pod> PlaneMut<'a, P> {
    /// Where the plane lies in its image's storage.
    pub fn layout(&self) -> Layout<P> {
        self.layout
    }

    /// Row `y`, without its padding.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn row_mut(&mut self, y: usize) -> &mut [P] {
        pixels_mut(&mut self.bytes[row_range(self.layout, y)])
    }

    #[track_caller]
    pub(super) fn into_row(self, y: usize) -> &'a mut [P] {
        pixels_mut(&mut self.bytes[row_range(self.layout, y)])
    }

    /// The rows, from the top. They can be held at once, and handed to several threads.
    pub fn rows_mut(self) -> impl ExactSizeIterator<Item = &'a mut [P]> {
        let (shape, mut rest) = (self.layout.shape, self.bytes);
        (0..shape.height).map(move |_| {
            let step = shape.pitch.min(rest.len());
            let (row, below) = mem::take(&mut rest).split_at_mut(step);
            rest = below;
            pixels_mut(&mut row[..shape.row_bytes()])
        })
    }
}

impl_debug!([P] Plane<'_, P>, |this| Plane(this.layout));

impl_debug!([P] PlaneMut<'_, P>, |this| PlaneMut(this.layout));
