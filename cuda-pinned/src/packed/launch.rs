//! The device side of a packed transfer, and the launches that move it.

use super::kernels::Kernels;
use super::part::table_bytes;
use super::{Format, Packed};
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
        if packed.cut.bytes != self.bytes {
            let message = format!(
                "the packed data unpacks to {} bytes, and the destination has {}",
                packed.cut.bytes, self.bytes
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

    /// Binds `view`, and enqueues the work. `hosts` has the addresses of each part's two buffers. A
    /// failure sets `cut_short` if only some of a part's tiles may have been launched.
    ///
    /// # Safety
    /// These are blocks of `view`, and `packed` is for as many bytes. It stays as the direction
    /// needs until the work ends: unwritten going up; unused, and with its cursor, coming down.
    pub unsafe fn launch<'s, T>(
        &self,
        submission: &mut Submission<'s>,
        direction: Direction,
        view: impl Bind<T> + 's,
        (packed, hosts): (&Packed, &[[usize; 2]]),
        cut_short: &mut bool,
    ) -> Result<()> {
        if self.bytes == 0 {
            return Ok(());
        }
        let max_blocks = Kernels::of(submission.device())?.max_blocks();
        let mut reach = |range @ (host, bytes)| match bytes {
            0 => Ok(0),
            _ => (submission.require_pinned(range, direction)).map(|pin| pin.device_address(host)),
        };
        let (mut mains, mut reached) = (Vec::new(), Vec::new());
        for (part, &[main, spare]) in packed.parts.iter().zip(hosts) {
            let (main, spare) = ((main, part.main.len()), (spare, part.spare.len()));
            mains.push(main);
            reached.push([reach(main)?, reach(spare)?]);
        }
        let kernels = submission.cuda()?.load(Module::Packed, true)?;
        let device = view.bind(submission)?;

        // The part's main buffer, or a copy of it, is at `main`.
        let mut launch_part = |submission: &mut Submission<'_>, number: usize, main, blocks| {
            let (part, tiles) = (&packed.parts[number], packed.cut.tiles(number));
            let table = table_bytes(tiles.len());
            let mut args = Tiles {
                entries: main as u64,
                data: (main + table) as u64,
                spare: reached[number][1] as u64,
                device: device as u64,
                bytes: self.bytes as u64,
                piece_bytes: self.block_bytes as u64,
                first_piece: 0,
                first_tile: 0,
                end_tile: tiles.start as u32,
                part_start: tiles.start as u32,
                part_tiles: tiles.len() as u32,
                near_lines: ((part.main.len() - table) / LINE) as u32,
                lines: ((part.main.len() + part.spare.len() - table) / LINE) as u32,
                is_f32: u32::from(packed.format == Format::F32),
                cursor: packed.cursor.as_ref().map_or(0, |cursor| cursor.index()),
                places: [0; TABLE],
            };
            while (args.end_tile as usize) < tiles.end {
                self.advance(&mut args, tiles.end);
                let count = args.end_tile - args.first_tile;
                let launch = Launch {
                    arguments: Arguments::Packed(&args),
                    direction,
                    blocks: count.min(blocks),
                    threads: THREADS as u32,
                };
                // SAFETY: the blocks lie in bound device memory. The entries and lines lie in
                // `packed`, which the device reaches and for which the caller vouches, or in scratch.
                let launched = unsafe { submission.launch(kernels, launch, self.bytes) };
                launched.inspect_err(|_| *cut_short = count < args.part_tiles)?;
            }
            Ok(())
        };

        let settings = submission.device().scratch_settings();
        // Without a spare, a download's copy would be as long as the unpacked bytes.
        let is_sized = direction == Direction::Up || !packed.parts[0].spare.is_empty();
        // On an H200, packing ran at 1000 GB/s with a block for each tile, and unpacking at 1250.
        let each = if direction == Direction::Down { 64 } else { 6 };
        let within = |kernels: &mut Submission<'_>, number, scratch| {
            launch_part(
                kernels,
                number,
                scratch,
                settings.blocks(kernels.device(), each),
            )
        };
        if self.bytes >= settings.least_bytes
            && is_sized
            // SAFETY: the chunks are buffers of `packed`, for which the caller vouches.
            && unsafe { submission.relay(direction, &mains, within) }?
        {
            return Ok(());
        }
        (0..mains.len())
            .try_for_each(|number| launch_part(submission, number, reached[number][0], max_blocks))
    }

    /// Moves `args` on to as many of the tiles before `end` as one table of blocks covers.
    fn advance(&self, args: &mut Tiles, end: usize) {
        let first = args.end_tile as usize * TILE / self.block_bytes;
        for (place, &index) in args.places.iter_mut().zip(&self.indices[first..]) {
            *place = index as u32;
        }
        (args.first_piece, args.first_tile) = (first as u64, args.end_tile);
        args.end_tile = match first + TABLE {
            past if past < self.indices.len() => end.min(past * self.block_bytes / TILE),
            _ => end,
        } as u32;
    }
}
