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

use std::fmt;
use std::sync::Arc;

use kernels::Cursor;
pub use kernels::{load_kernels, set_max_blocks};

use crate::memory::{Owner, PinnedBuf, PoolId, Token};
use crate::pool::GRANULE;
use crate::runtime::packed::{ENTRY, LINE, TILE};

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
    /// The count of lines, an entry for each tile, and from `table_bytes` on the lines.
    buffer: PinnedBuf<u8>,
    bytes: usize,
    format: Format,
    /// Only while its download is in flight.
    cursor: Option<Cursor>,
}

/// The size of what comes before the lines.
fn table_bytes(bytes: usize) -> usize {
    ((1 + bytes.div_ceil(TILE)) * ENTRY).next_multiple_of(LINE)
}

impl Packed {
    /// The room in a pool that a download of `bytes` takes until it has ended: about 0.05% more.
    ///
    /// A pool rounds its limit down to 4 KiB, so round this up to make a limit of it.
    pub fn room_for(bytes: usize) -> usize {
        if bytes == 0 {
            return 0;
        }
        let room = bytes.checked_add(table_bytes(bytes));
        let room = room.and_then(|room| room.checked_next_multiple_of(GRANULE as usize));
        room.unwrap_or(usize::MAX)
    }

    /// How much of its pool it keeps, before the pool rounds that up to its alignment.
    pub fn pinned_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// How many bytes an upload of it writes.
    pub fn unpacked_bytes(&self) -> usize {
        self.bytes
    }

    fn entry(&self, number: usize) -> u64 {
        bytemuck::pod_read_unaligned(&self.buffer[number * ENTRY..][..ENTRY])
    }

    /// Each tile's form and lines, so that a test can compare two machines.
    #[cfg(feature = "__tuning")]
    #[doc(hidden)]
    pub fn tiles(&self) -> impl Iterator<Item = (u32, &[u8])> {
        (1..=self.bytes.div_ceil(TILE)).map(|number| {
            let entry = self.entry(number);
            let (form, first) = ((entry >> 32) as u32, entry as u32 as usize);
            let data = &self.buffer[table_bytes(self.bytes)..];
            (form, &data[first * LINE..][..(form & 255) as usize * LINE])
        })
    }
}

impl Default for Packed {
    fn default() -> Self {
        Self {
            buffer: PinnedBuf::default(),
            bytes: 0,
            format: Format::Bf16,
            cursor: None,
        }
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Packed")
            .field("format", &self.format)
            .field("unpacked_bytes", &self.bytes)
            .field("pinned_bytes", &self.pinned_bytes())
            .finish()
    }
}

impl Owner for Packed {
    fn leak(&self, token: Token) -> usize {
        self.buffer.leak(token)
    }

    fn pool(&self, token: Token) -> Option<PoolId> {
        self.buffer.pool(token)
    }

    fn park(&mut self, token: Token) {
        self.buffer.park(token);
    }

    fn arrive(&mut self, passed: bool, _: Token) {
        match self.cursor.take() {
            Some(_) if passed => {
                let used = table_bytes(self.bytes) + self.entry(0) as u32 as usize * LINE;
                self.buffer.shrink(used.next_multiple_of(GRANULE as usize));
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
