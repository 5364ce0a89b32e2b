//! Lossless packing, for data that leaves the GPU and comes back unchanged.
//!
//! A kernel packs bf16 or f32 values on their way into pinned memory, and another unpacks them on
//! their way back. Fewer bytes cross PCIe, and fewer stay pinned. It needs the `packed` feature.
//!
//! ```
//! use cuda_pinned::packed::{Format, Packed};
//! use cuda_pinned::{DeviceBuf, Pool, Stream};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! let (stream, weights) = (Stream::new(&gpu)?, DeviceBuf::<u16>::zeroed(&gpu, 100_000)?);
//! let pool = Pool::builder(&gpu).limit(1 << 20).build()?;
//!
//! let packed: Packed = stream.download_packed(&weights, Format::Bf16, &pool)?.wait()?;
//! assert!(packed.pinned_bytes() < packed.unpacked_bytes());
//! stream.upload_packed(packed, &weights)?.wait()?; // or `.await`
//! # Ok::<(), cuda_pinned::Error>(())
//! ```

mod calls;
mod kernels;
mod launch;
mod part;

use std::sync::Arc;

use kernels::Cursor;
#[cfg(feature = "__tuning")]
#[doc(hidden)]
pub use kernels::set_part_bytes;
pub use kernels::{load_kernels, set_max_blocks};
use part::{Cut, PART_BYTES, Part};

use crate::memory::{Owner, PinnedBuf, PoolId, Token};
use crate::trace::impl_debug;

/// What the bytes probably hold. It affects size and speed alone: any bytes come back as they were.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Format {
    /// 16-bit floats with 8 bits of exponent.
    Bf16,
    /// 32-bit floats.
    F32,
}

/// Bytes from a GPU, packed in a pool's pinned memory. It cannot be read or changed, and can be
/// uploaded any number of times. It holds no device memory.
///
/// [`Stream::download_packed`](crate::Stream::download_packed) makes one. The default is empty.
pub struct Packed {
    parts: Vec<Part>,
    cut: Cut,
    format: Format,
    /// Only while its download is in flight.
    cursor: Option<Cursor>,
}

impl Packed {
    /// The room in a pool that a download of `bytes` takes until it has ended: about 0.05% more.
    /// It need not be in one piece.
    ///
    /// A pool rounds its limit down to 4 KiB, so round this up to make a limit of it.
    pub fn room_for(bytes: usize) -> usize {
        Cut::new(bytes, PART_BYTES).room()
    }

    /// How much of its pool it keeps, before the pool rounds that up to its alignment.
    pub fn pinned_bytes(&self) -> usize {
        self.buffers().map(|buffer| buffer.len()).sum()
    }

    /// How many bytes an upload of it writes.
    pub fn unpacked_bytes(&self) -> usize {
        self.cut.bytes
    }

    fn buffers(&self) -> impl Iterator<Item = &PinnedBuf<u8>> {
        self.parts.iter().flat_map(|part| [&part.main, &part.spare])
    }

    /// Each tile's form and lines, so that a test can compare two machines.
    #[cfg(feature = "__tuning")]
    #[doc(hidden)]
    pub fn tiles(&self) -> impl Iterator<Item = (u32, Vec<u8>)> {
        use crate::runtime::packed::LINE;
        self.parts.iter().enumerate().flat_map(|(number, part)| {
            let tiles = self.cut.tiles(number).len();
            let lines = [&part.main[part::table_bytes(tiles)..], &part.spare].concat();
            (1..=tiles).map(move |tile| {
                let (form, first) = ((part.entry(tile) >> 32) as u32, part.entry(tile) as u32);
                let lines = &lines[first as usize * LINE..];
                (form, lines[..(form & 255) as usize * LINE].to_vec())
            })
        })
    }
}

impl Default for Packed {
    fn default() -> Self {
        Self {
            parts: Vec::new(),
            cut: Cut::new(0, PART_BYTES),
            format: Format::Bf16,
            cursor: None,
        }
    }
}

impl_debug!([] Packed, |this| Packed {
    format: this.format,
    unpacked_bytes: this.cut.bytes,
    pinned_bytes: this.pinned_bytes(),
});

impl Owner for Packed {
    fn leak(&self, token: Token) -> usize {
        self.buffers().map(|buffer| buffer.leak(token)).sum()
    }

    fn pool(&self, token: Token) -> Option<PoolId> {
        self.parts.first()?.main.pool(token)
    }

    fn park(&mut self, token: Token) {
        for part in &mut self.parts {
            part.main.park(token);
            part.spare.park(token);
        }
    }

    fn arrive(&mut self, passed: bool, _: Token) {
        match self.cursor.take() {
            Some(cursor) if passed => {
                for (number, part) in self.parts.iter_mut().enumerate() {
                    part.shrink(self.cut.tiles(number).len());
                }
                cursor.note(self.format, self.cut.bytes, self.pinned_bytes());
            }
            Some(_) => *self = Self::default(),
            None => {}
        }
    }
}

/// What a packed upload can take: a [`Packed`], or an [`Arc`] of one, which several uploads can
/// share. Sealed.
pub trait PackedSource: std::borrow::Borrow<Packed> + Owner + Send + 'static {}

impl PackedSource for Packed {}
impl PackedSource for Arc<Packed> {}
