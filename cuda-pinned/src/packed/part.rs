//! How a `Packed` lies in pinned memory.
//!
//! It is a row of parts, each of which a kernel packs by itself. A download must have room for data
//! that does not shrink, but a part keeps that apart as its *spare*. So what goes back to the pool
//! is a whole block that the next download can use, and not a tail that is too short for it.
#![forbid(unsafe_code)]

use std::ops::Range;

use crate::error::{ErrorKind, Result};
use crate::memory::PinnedBuf;
use crate::os::SMALL_PAGE;
use crate::pool::{GRANULE, Pool, Unfilled};
use crate::runtime::packed::{ENTRY, LINE, TILE};

/// The most unpacked bytes in a part. Its kernel may have to wait for one of the user's to end, so
/// it should keep the link busy for as long as a large matrix product takes.
pub(super) const PART_BYTES: usize = 80 << 20;

/// The size of what comes before the lines.
pub(super) fn table_bytes(tiles: usize) -> usize {
    ((1 + tiles) * ENTRY).next_multiple_of(LINE)
}

/// Some bytes, in parts of equally many tiles. The last may have fewer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cut {
    pub bytes: usize,
    part_tiles: usize,
}

impl Cut {
    pub fn new(bytes: usize, part_bytes: usize) -> Self {
        let parts = bytes.div_ceil(part_bytes).max(1);
        let part_tiles = bytes.div_ceil(TILE).div_ceil(parts).max(1);
        Self { bytes, part_tiles }
    }

    pub fn count(self) -> usize {
        self.bytes.div_ceil(TILE).div_ceil(self.part_tiles)
    }

    pub fn tiles(self, part: usize) -> Range<usize> {
        let first = part * self.part_tiles;
        first..self.bytes.div_ceil(TILE).min(first + self.part_tiles)
    }

    /// A part's table, and this many thousandths of its bytes.
    fn share(self, part: usize, thousandths: u64) -> usize {
        let tiles = self.tiles(part);
        let bytes = (self.bytes - tiles.start * TILE).min(tiles.len() * TILE);
        table_bytes(tiles.len()) + (bytes as u64 * thousandths).div_ceil(1000) as usize
    }

    /// In whole pages if there are several parts, since each may get a slab of its own.
    fn room_of(self, part: usize) -> usize {
        let unit = match self.count() {
            1 => GRANULE as usize,
            _ => SMALL_PAGE,
        };
        self.share(part, 1000).next_multiple_of(unit)
    }

    pub fn room(self) -> usize {
        let Some(last) = self.count().checked_sub(1) else {
            return 0;
        };
        (self.room_of(0).saturating_mul(last)).saturating_add(self.room_of(last))
    }

    /// Takes the room from `pool`, as one part with no spare if that is the way that it fits.
    /// The bytes are `expected` to shrink to so many thousandths.
    pub fn take(self, expected: u64, pool: &Pool) -> Result<(Self, Vec<Part>)> {
        let block = |bytes| (pool.request(bytes).lasting().now()).map(Unfilled::dirty);
        let apart = || {
            let mut parts = Vec::with_capacity(self.count());
            for part in 0..self.count() {
                let bytes = self.share(part, expected).next_multiple_of(SMALL_PAGE);
                parts.push(Part::new(block(bytes.min(self.room_of(part)))?));
            }
            // Afterwards, so that they lie together.
            for (number, part) in parts.iter_mut().enumerate() {
                part.spare = block(self.room_of(number) - part.main.len())?;
            }
            Ok(parts)
        };
        let taken: Result<_> = apart();
        match taken {
            Err(error) if matches!(error.kind(), ErrorKind::PoolFull | ErrorKind::TooLarge) => {
                let whole = Self::new(self.bytes, usize::MAX);
                Ok((whole, vec![Part::new(block(whole.room())?)]))
            }
            taken => Ok((self, taken?)),
        }
    }
}

pub(super) struct Part {
    /// The count of lines, an entry for each tile, and from `table_bytes` on the lines.
    pub main: PinnedBuf<u8>,
    /// The lines that follow those.
    pub spare: PinnedBuf<u8>,
}

impl Part {
    fn new(main: PinnedBuf<u8>) -> Self {
        let spare = PinnedBuf::default();
        Self { main, spare }
    }

    /// Number 0 is the count of lines.
    pub fn entry(&self, number: usize) -> u64 {
        bytemuck::pod_read_unaligned(&self.main[number * ENTRY..][..ENTRY])
    }

    /// Gives back what its download, of this many tiles, has not filled.
    pub fn shrink(&mut self, tiles: usize) {
        let used = table_bytes(tiles) + self.entry(0) as u32 as usize * LINE;
        let used = used.next_multiple_of(GRANULE as usize);
        match used.saturating_sub(self.main.len()) {
            0 => self.spare = PinnedBuf::default(),
            beyond => self.spare.shrink(beyond),
        }
        self.main.shrink(used);
    }
}

#[test]
fn the_parts_have_every_tile_and_room_for_it() {
    for bytes in [1, TILE, PART_BYTES, PART_BYTES + 1, 5 * PART_BYTES - TILE] {
        let cut = Cut::new(bytes, PART_BYTES);
        let tiles = (0..cut.count()).flat_map(|part| cut.tiles(part));
        assert!(tiles.eq(0..bytes.div_ceil(TILE)), "{bytes}");
        assert!(cut.tiles(0).len() * TILE <= PART_BYTES);
        let whole = Cut::new(bytes, usize::MAX).room();
        assert!(bytes < whole && whole <= cut.room() && cut.room() <= whole + bytes / 9999);
    }
    assert_eq!(Cut::new(usize::MAX, PART_BYTES).room(), usize::MAX);
}
