//! Where the pixels of one plane lie in a buffer.
#![forbid(unsafe_code)]

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;

use super::Limits;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::within;
use crate::trace::impl_debug;

/// A layout without its pixel type. No sum or product of its fields that lies within it overflows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub offset: usize,
    pub width: usize,
    pub height: usize,
    pub pitch: usize,
    pub pixel_bytes: usize,
    pub pixel_align: usize,
}

impl Shape {
    fn checked(self) -> Result<Self> {
        let Self {
            width,
            height,
            pitch,
            pixel_bytes,
            pixel_align,
            ..
        } = self;
        if pixel_bytes == 0 {
            let message = "a pixel must take at least one byte";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let row = width.checked_mul(pixel_bytes);
        let end = pitch
            .checked_mul(height)
            .and_then(|rows| rows.checked_add(self.offset));
        let Some(row) = row.filter(|_| end.is_some_and(|end| end <= isize::MAX as usize)) else {
            let offset = self.offset;
            let message = format!(
                "{width} x {height} pixels of {pixel_bytes} bytes at offset {offset} overflow a size"
            );
            return Err(Error::new(ErrorKind::TooLarge, message));
        };
        if pitch < row {
            let message = format!("a pitch of {pitch} bytes is less than a row, which takes {row}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if !pitch.is_multiple_of(pixel_align) {
            let message = format!(
                "a pitch of {pitch} bytes misaligns pixels; use a multiple of {pixel_align}"
            );
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        Ok(self)
    }

    pub fn is_empty(&self) -> bool {
        self.width == 0 || self.height == 0
    }

    pub fn row_bytes(&self) -> usize {
        self.width * self.pixel_bytes
    }

    /// From the first pixel to the end of the last.
    pub fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return self.offset..self.offset;
        }
        self.offset..self.offset + (self.height - 1) * self.pitch + self.row_bytes()
    }

    /// Whether the pixels follow each other with no gap.
    pub fn is_packed(&self) -> bool {
        self.span().len() == self.row_bytes() * self.height
    }

    pub fn require_within(&self, what: &str, bytes: usize) -> Result<()> {
        let end = self.span().end;
        if end <= bytes {
            return Ok(());
        }
        let message = format!("{self} ends at byte {end}, and the {what} has {bytes}");
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            offset,
            width,
            height,
            pitch,
            ..
        } = self;
        write!(
            f,
            "a {width} x {height} plane with pitch {pitch} at offset {offset}"
        )
    }
}

/// Where a rectangle of pixels `P` lies in a buffer, host or device: pixel (x, y) starts at byte
/// `offset + y * pitch + x * size_of::<P>()`.
///
/// ```
/// use cuda_pinned::image::Layout;
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let luma = Layout::<u8>::aligned(&gpu, 1920, 1080)?;
/// let chroma = Layout::<[u8; 2]>::aligned(&gpu, 960, 540)?.after(&gpu, luma)?;
/// assert!(chroma.offset() >= luma.end());
/// assert_eq!(luma.crop(8..24, 1..3)?.offset(), luma.pitch() + 8);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct Layout<P> {
    pub(super) shape: Shape,
    pixel: PhantomData<fn() -> P>,
}

impl<P: Pod> Layout<P> {
    fn of(shape: Shape) -> Result<Self> {
        Ok(Self {
            shape: shape.checked()?,
            pixel: PhantomData,
        })
    }

    /// Rows that start `pitch` bytes apart, from offset zero.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] if a size overflows, [`ErrorKind::InvalidArgument`] if the pitch is
    /// less than a row or `P` has no size, and [`ErrorKind::Misaligned`] if it misaligns `P`.
    pub fn new(width: usize, height: usize, pitch: usize) -> Result<Self> {
        Self::of(Shape {
            offset: 0,
            width,
            height,
            pitch,
            pixel_bytes: size_of::<P>(),
            pixel_align: align_of::<P>(),
        })
    }

    /// Rows with no padding.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn packed(width: usize, height: usize) -> Result<Self> {
        Self::new(width, height, width.saturating_mul(size_of::<P>()))
    }

    /// Rows with the least pitch that `device` takes for a texture.
    ///
    /// # Errors
    /// As [`new`](Self::new).
    pub fn aligned(device: &Device, width: usize, height: usize) -> Result<Self> {
        let row = Self::packed(width, 1)?.pitch();
        Self::new(
            width,
            height,
            row.next_multiple_of(Limits::of(device).pitch_alignment),
        )
    }

    /// The same rows, starting at byte `offset`.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] if the end overflows.
    pub fn at(self, offset: usize) -> Result<Self> {
        Self::of(Shape {
            offset,
            ..self.shape
        })
    }

    /// The same rows, at the first offset after `previous` that has the base alignment of `device`.
    ///
    /// # Errors
    /// As [`at`](Self::at).
    pub fn after<Q: Pod>(self, device: &Device, previous: Layout<Q>) -> Result<Self> {
        let align = Limits::of(device).base_alignment.max(align_of::<P>());
        self.at(previous.end().next_multiple_of(align))
    }

    /// A rectangle within this one.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`].
    pub fn crop(
        self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> Result<Self> {
        let (columns, rows) = (within(columns, self.width())?, within(rows, self.height())?);
        let mut shape = Shape {
            width: columns.len(),
            height: rows.len(),
            ..self.shape
        };
        // An empty rectangle at the far edge would start beyond the buffer.
        if !shape.is_empty() {
            shape.offset += rows.start * shape.pitch + columns.start * shape.pixel_bytes;
        }
        Self::of(shape)
    }

    /// The byte at which the first pixel starts.
    pub fn offset(&self) -> usize {
        self.shape.offset
    }

    /// The pixels in a row.
    pub fn width(&self) -> usize {
        self.shape.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.shape.height
    }

    /// The bytes from the start of one row to the start of the next.
    pub fn pitch(&self) -> usize {
        self.shape.pitch
    }

    /// The byte after the last pixel, and so the size that a buffer needs.
    pub fn end(&self) -> usize {
        self.shape.span().end
    }

    pub(crate) fn require_within(&self, what: &str, bytes: usize) -> Result<()> {
        self.shape.require_within(what, bytes)
    }
}

impl<P> Clone for Layout<P> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<P> Copy for Layout<P> {}

impl<P> PartialEq for Layout<P> {
    fn eq(&self, other: &Self) -> bool {
        self.shape == other.shape
    }
}

impl<P> Eq for Layout<P> {}

impl<P> Hash for Layout<P> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.shape.hash(hasher);
    }
}

impl_debug!([P] Layout<P>, |this| "Layout({})", this.shape);
