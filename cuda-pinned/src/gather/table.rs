//! Putting pieces into the kernel's tables.
//!
//! A table travels as the kernel's parameter, so no memory has to outlive the launch, and the GPU
//! copies the pieces of one table while the CPU fills the next.
#![forbid(unsafe_code)]

use super::options::{MOST_BLOCKS, Options};
use crate::error::Result;
use crate::runtime::Direction;
use crate::runtime::gather::{Entry, LANES, LARGE_TABLE, LINE, SMALL_TABLE, TILE};
use crate::runtime::kernels::{Arguments, Launch};

/// Longer pieces are split, so that the kernel can count in 32 bits.
const MAX_ENTRY: usize = 1 << 30;
const _: () = assert!(LARGE_TABLE * (MAX_ENTRY / TILE + 1) < 1 << 31);

/// From this mean size, what is done once for each piece no longer shows.
pub(super) const LONG_PIECE: usize = 16 << 10;

/// A piece by its addresses. It is not empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Located {
    pub host: usize,
    pub device: usize,
    pub bytes: usize,
}

/// The most blocks for a table that moves `bytes`. Each one slows the user's kernels, and most of
/// all by its writes to the host.
///
/// `bench beside` on an H200, 32 KiB pieces: 2 blocks came down at 0.92 of a pinned copy and left
/// small products 0.9 of their speed, where 4 left them 0.47. Going up it takes 4 to fill the link.
/// A fence after each tile, to pace the writes, gained less than fewer blocks did.
fn enough_blocks(entries: &[Entry], bytes: usize, direction: Direction) -> u32 {
    // Any other piece moves in narrow words, and needs more threads.
    let is_aligned = |entry: &Entry| (entry.host ^ entry.device).is_multiple_of(16);
    if bytes < 1 << 20 || !entries.iter().all(is_aligned) {
        return MOST_BLOCKS;
    }
    match (bytes / entries.len(), direction) {
        (LONG_PIECE.., Direction::Down) => 2,
        (LONG_PIECE.., Direction::Up) => 4,
        (TILE.., _) => 16,
        _ => MOST_BLOCKS,
    }
}

/// Gives `launch` each table in turn, with the bytes that it moves.
pub(super) fn for_each_launch(
    pieces: impl Iterator<Item = Located>,
    direction: Direction,
    options: &Options,
    mut launch: impl FnMut(Launch<'_>, usize) -> Result<()>,
) -> Result<()> {
    let most = pieces.size_hint().1.unwrap_or(LARGE_TABLE);
    let mut entries = Vec::<Entry>::with_capacity(options.per_launch.min(most));
    let mut flush = |entries: &[Entry], bytes| {
        let Some(last) = entries.last() else {
            return Ok(());
        };
        let threads = options.threads;
        let blocks = last.tiles_end.div_ceil(threads / LANES);
        // The kernel numbers its threads in 32 bits.
        let cap = (options.max_blocks).unwrap_or_else(|| enough_blocks(entries, bytes, direction));
        let blocks = blocks.min(cap).min(u32::MAX / threads);
        let table = Launch {
            arguments: Arguments::Gather(entries),
            direction,
            blocks,
            threads,
        };
        launch(table, bytes)
    };
    // The GPU is idle until the first launch, so a job of several tables starts with a small one.
    // Only the first: on an H200, 4096 pieces of 4 KiB went up at 33 GB/s in small tables alone,
    // and at 42.5 in large ones.
    let mut room = options.per_launch;
    if most > room {
        room = room.min(SMALL_TABLE);
    }
    let (mut tiles_end, mut total) = (0, 0usize);
    for mut rest in pieces {
        while rest.bytes > 0 {
            let bytes = rest.bytes.min(MAX_ENTRY);
            tiles_end += (rest.host % LINE + bytes).div_ceil(TILE) as u32;
            total = total.saturating_add(bytes);
            entries.push(Entry {
                host: rest.host as u64,
                device: rest.device as u64,
                bytes: bytes as u32,
                tiles_end,
            });
            rest = Located {
                host: rest.host + bytes,
                device: rest.device + bytes,
                bytes: rest.bytes - bytes,
            };
            if entries.len() == room {
                flush(&entries, total)?;
                entries.clear();
                (tiles_end, total, room) = (0, 0, options.per_launch);
            }
        }
    }
    flush(&entries, total)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gather::Plan;

    /// The entries and blocks of each launch, for pieces given as host address and size.
    fn launches(pieces: &[(usize, usize)], plan: Plan) -> Vec<(Vec<Entry>, u32)> {
        let pieces = pieces.iter().map(|&(host, bytes)| Located {
            host,
            device: 0,
            bytes,
        });
        let mut seen = Vec::new();
        for_each_launch(pieces, Direction::Up, &plan.options, |launch, _| {
            match launch.arguments {
                Arguments::Gather(entries) => seen.push((entries.to_vec(), launch.blocks)),
                #[cfg(feature = "packed")]
                Arguments::Packed(_) => unreachable!(),
            }
            Ok(())
        })
        .unwrap();
        seen
    }

    #[test]
    fn a_piece_past_32_bits_is_split() {
        let seen = launches(&[(5, (4 << 30) + 7)], Plan::new([]));
        let parts = seen[0].0.iter().map(|e| (e.host, e.device, e.bytes));
        let expected = (0..5).map(|i| ((i << 30) + 5, i << 30, if i < 4 { 1 << 30 } else { 7 }));
        assert!(parts.eq(expected), "{seen:?}");
    }

    #[test]
    fn only_a_job_of_several_tables_starts_with_a_small_one() {
        let sizes = |count| {
            let seen = launches(&vec![(0, 1); count], Plan::new([]));
            Vec::from_iter(seen.iter().map(|(entries, _)| entries.len()))
        };
        assert_eq!(sizes(LARGE_TABLE), [LARGE_TABLE]);
        let several = [SMALL_TABLE, LARGE_TABLE, 5];
        assert_eq!(sizes(several.iter().sum()), several);
    }

    #[test]
    fn long_aligned_pieces_get_few_blocks() {
        let blocks = |piece| launches(&[piece; 512], Plan::new([]))[0].1;
        let pieces = [(0, 32 << 10), (2, 32 << 10), (0, 4096), (0, 1024)];
        assert_eq!(pieces.map(blocks), [4, 64, 16, 32]);
    }

    #[test]
    fn blocks_follow_the_tiles_up_to_the_cap() {
        let plan = Plan::new([]).threads_per_block(1).max_blocks(5);
        let pieces = [(0, TILE), (LINE + 1, TILE), (0, 100 * TILE)];
        let seen = launches(&pieces, plan.pieces_per_launch(2));
        let shapes = seen.iter().map(|(entries, blocks)| {
            (Vec::from_iter(entries.iter().map(|e| e.tiles_end)), *blocks)
        });
        assert_eq!(Vec::from_iter(shapes), [(vec![1, 3], 3), (vec![100], 5)]);
    }
}
