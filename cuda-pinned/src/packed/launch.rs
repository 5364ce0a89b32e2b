//! The device side of a packed transfer, and the launches that move it.

use super::kernels::Kernels;
use super::{Format, Packed, table_bytes};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::Direction;
use crate::runtime::kernels::{Arguments, Launch, Module};
use crate::runtime::packed::{LINE, TABLE, THREADS, TILE, Tiles};
use crate::transfer::Submission;
use crate::transfer::sealed::Bind;

/// The kernels count lines in 32 bits.
const MOST_BYTES: u64 = 256 << 30;
/// So that the blocks of a tile fit in one launch.
const LEAST_BLOCK: usize = 16;
const _: () = assert!(TILE / LEAST_BLOCK < TABLE);

/// Equal blocks of a view, which are moved as one sequence of bytes. Each lies within the view.
pub(super) struct Blocks<'a> {
    block_bytes: usize,
    indices: &'a [usize],
    /// Of all of them, and no more than [`MOST_BYTES`].
    pub bytes: usize,
}

impl<'a> Blocks<'a> {
    /// A view of `len` elements, as one block.
    pub fn whole<T>(len: usize) -> Result<Self> {
        Self::new(len.saturating_mul(size_of::<T>()), &[0])
    }

    /// Blocks of `block_len` elements, in a view of `len`.
    pub fn within<T>(len: usize, block_len: usize, indices: &'a [usize]) -> Result<Self> {
        let block_bytes = block_len.saturating_mul(size_of::<T>());
        if block_bytes < LEAST_BLOCK {
            let message = format!(
                "blocks of {block_bytes} bytes are too small to pack; the least is {LEAST_BLOCK}"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let count = (len / block_len).min(u32::MAX as usize);
        if let Some(index) = indices.iter().find(|&&index| index >= count) {
            let message = format!(
                "there is no block {index} among the view's {count} blocks of {block_len} elements"
            );
            return Err(Error::new(ErrorKind::OutOfBounds, message));
        }
        Self::new(block_bytes, indices)
    }

    fn new(block_bytes: usize, indices: &'a [usize]) -> Result<Self> {
        let bytes = block_bytes.saturating_mul(indices.len());
        if bytes as u64 > MOST_BYTES {
            let message = format!("cannot pack {bytes} bytes as one; the limit is {MOST_BYTES}");
            return Err(Error::new(ErrorKind::TooLarge, message).with_bytes(bytes));
        }
        Ok(Self {
            block_bytes,
            indices,
            bytes,
        })
    }

    /// Checks that an upload of `packed` would write each of these bytes once.
    pub fn require_destination_for(&self, packed: &Packed) -> Result<()> {
        if packed.bytes != self.bytes {
            let message = format!(
                "the packed data unpacks to {} bytes, and the destination has {}",
                packed.bytes, self.bytes
            );
            return Err(Error::new(ErrorKind::LengthMismatch, message));
        }
        let mut sorted = self.indices.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            let message = format!("block {} is a destination twice", pair[0]);
            return Err(Error::new(ErrorKind::Overlap, message));
        }
        Ok(())
    }

    /// Binds `view`, and enqueues the kernel. A failure sets `cut_short` if only a part of the
    /// tiles may have been launched.
    ///
    /// # Safety
    /// These are blocks of `view`, and `packed` is for as many bytes. It stays as the direction
    /// needs until the work ends: unwritten going up; unused, and with its cursor, coming down.
    pub unsafe fn launch<'s, T>(
        &self,
        submission: &mut Submission<'s>,
        direction: Direction,
        view: impl Bind<T> + 's,
        (packed, host): (&Packed, usize),
        cut_short: &mut bool,
    ) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let state = Kernels::of(submission.device())?;
        let pin = submission.require_pinned((host, packed.pinned_bytes()), direction)?;
        let kernels = submission.cuda()?.load(Module::Packed, true)?;
        let (entries, table) = (pin.device_address(host), table_bytes(self.bytes));
        let mut args = Tiles {
            entries: entries as u64,
            data: (entries + table) as u64,
            device: view.bind(submission)? as u64,
            bytes: self.bytes as u64,
            piece_bytes: self.block_bytes as u64,
            first_piece: 0,
            first_tile: 0,
            end_tile: 0,
            lines: ((packed.pinned_bytes() - table) / LINE) as u32,
            is_f32: u32::from(packed.format == Format::F32),
            cursor: packed.cursor.as_ref().map_or(0, |cursor| cursor.index()),
            unused: 0,
            places: [0; TABLE],
        };
        let tiles = self.bytes.div_ceil(TILE);
        while (args.end_tile as usize) < tiles {
            // As many whole tiles as one table of blocks covers.
            let first = args.end_tile as usize * TILE / self.block_bytes;
            let end = match first + TABLE {
                past if past < self.indices.len() => past * self.block_bytes / TILE,
                _ => tiles,
            };
            for (place, &index) in args.places.iter_mut().zip(&self.indices[first..]) {
                *place = index as u32;
            }
            (args.first_piece, args.first_tile) = (first as u64, args.end_tile);
            args.end_tile = end as u32;
            let launch = Launch {
                arguments: Arguments::Packed(&args),
                direction,
                blocks: state.max_blocks().min(args.end_tile - args.first_tile),
                threads: THREADS as u32,
            };
            // SAFETY: the blocks lie in bound device memory, and the entries and lines in
            // `packed`, which the device reaches and for which the caller vouches.
            let launched = unsafe { submission.launch(kernels, launch, self.bytes) };
            launched.inspect_err(|_| *cut_short = args.first_tile > 0 || end < tiles)?;
        }
        Ok(())
    }
}
