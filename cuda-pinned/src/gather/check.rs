//! Bounds and overlaps: what is worked out once for a list of pieces, and what is left for a run.
#![forbid(unsafe_code)]

use std::borrow::Cow;
use std::ops::Range;
use std::sync::OnceLock;

use super::piece::{Piece, Position};
use crate::error::{Error, ErrorKind, Result};

/// Caps the bitmap of the overlap check, so that it is smaller than the list of pieces.
const WORDS_PER_PIECE: usize = 4;

#[derive(Clone, Copy, Debug)]
pub(super) enum Side {
    Host,
    Device,
}

impl Side {
    #[inline]
    fn of(self, piece: &Piece) -> Position {
        match self {
            Self::Host => piece.host,
            Self::Device => piece.device,
        }
    }

    fn buffer(self) -> &'static str {
        match self {
            Self::Host => "host buffer",
            Self::Device => "device view",
        }
    }
}

/// One side of the pieces, taken as if they all lay in one buffer.
#[derive(Clone, Copy)]
struct Summary {
    last_index: usize,
    start: usize,
    end: usize,
    /// Every offset and length, or-ed together.
    bits: usize,
    ascending: bool,
    overflows: bool,
}

impl Summary {
    const EMPTY: Self = Self {
        last_index: 0,
        start: usize::MAX,
        end: 0,
        bits: 0,
        ascending: true,
        overflows: false,
    };

    #[inline]
    fn add(&mut self, Position { index, offset }: Position, len: usize) {
        let (end, wrapped) = offset.overflowing_add(len);
        self.last_index = self.last_index.max(index);
        self.ascending &= offset >= self.end;
        self.start = self.start.min(offset);
        self.end = self.end.max(end);
        self.bits |= offset | len;
        self.overflows |= wrapped;
    }
}

struct Facts {
    outline: Summary,
    /// Made only once a call has brought that many buffers, so a wild index allocates nothing.
    usage: OnceLock<Usage>,
    overlap: OnceLock<Option<[usize; 2]>>,
}

struct Usage {
    /// For each buffer, from the first element in use to the last. `0..0` if there is none.
    spans: Vec<Range<usize>>,
    /// Whether each piece starts after all the earlier ones in its buffer have ended.
    ascending: bool,
}

/// A list of pieces, and what has been found out about it.
pub(super) struct Checked<'a> {
    all: Cow<'a, [Piece]>,
    /// Of those that are not empty.
    pub count: usize,
    /// It saturates.
    pub elements: usize,
    sides: [Facts; 2],
}

impl<'a> Checked<'a> {
    pub fn new(all: impl Into<Cow<'a, [Piece]>>) -> Self {
        let all = all.into();
        let (mut count, mut elements) = (0, 0usize);
        let (mut host, mut device) = (Summary::EMPTY, Summary::EMPTY);
        for piece in all.iter().filter(|piece| piece.len > 0) {
            count += 1;
            elements = elements.saturating_add(piece.len);
            host.add(piece.host, piece.len);
            device.add(piece.device, piece.len);
        }
        Self {
            all,
            count,
            elements,
            sides: [host, device].map(|outline| Facts {
                outline,
                usage: OnceLock::new(),
                overlap: OnceLock::new(),
            }),
        }
    }

    /// Those that are not empty, each with its number in the user's list.
    #[inline]
    pub fn numbered(&self) -> impl Iterator<Item = (usize, &Piece)> + Clone {
        self.all.iter().enumerate().filter(|(_, p)| p.len > 0)
    }

    /// Checks that every piece lies within its buffer, and gives each buffer's span. Buffers after
    /// the last one in use have none.
    pub fn fit(&self, side: Side, lengths: &[usize]) -> Result<&[Range<usize>]> {
        if self.count == 0 {
            return Ok(&[]);
        }
        let outline = &self.sides[side as usize].outline;
        if outline.last_index < lengths.len() && !outline.overflows {
            let usage = self.usage(side);
            let mut spans = usage.spans.iter().zip(lengths);
            if spans.all(|(span, &len)| span.end <= len) {
                return Ok(&usage.spans);
            }
        }
        Err(self.out_of_bounds(side, lengths))
    }

    /// There are pieces, and the end of none overflows.
    fn usage(&self, side: Side) -> &Usage {
        let facts = &self.sides[side as usize];
        facts.usage.get_or_init(|| {
            let outline = facts.outline;
            if outline.last_index == 0 {
                return Usage {
                    spans: Vec::from_iter(Some(outline.start..outline.end)),
                    ascending: outline.ascending,
                };
            }
            let mut spans = vec![0..0; outline.last_index + 1];
            let mut ascending = true;
            for (_, piece) in self.numbered() {
                let Position { index, offset } = side.of(piece);
                let (span, end) = (&mut spans[index], offset + piece.len);
                ascending &= offset >= span.end;
                *span = match span.end {
                    0 => offset..end,
                    _ => span.start.min(offset)..span.end.max(end),
                };
            }
            Usage { spans, ascending }
        })
    }

    #[cold]
    fn out_of_bounds(&self, side: Side, lengths: &[usize]) -> Error {
        let (buffer, given) = (side.buffer(), lengths.len());
        let message = self.numbered().find_map(|(number, piece)| {
            let Position { index, offset } = side.of(piece);
            let end = offset as u128 + piece.len as u128;
            match lengths.get(index) {
                None => Some(format!(
                    "piece {number} is in {buffer} {index}, and the call has {given} of them"
                )),
                Some(&len) if end > len as u128 => Some(format!(
                    "piece {number} is at {offset}..{end} in {buffer} {index}, \
                     which has {len} elements"
                )),
                Some(_) => None,
            }
        });
        Error::new(ErrorKind::OutOfBounds, message.unwrap_or_default())
    }

    /// Refuses pieces that share an element of one buffer. They have been found to [`fit`].
    ///
    /// [`fit`]: Self::fit
    pub fn require_disjoint(&self, side: Side) -> Result<()> {
        let overlap = self.sides[side as usize].overlap.get_or_init(|| {
            let apart = self.count == 0 || self.usage(side).ascending || self.marks_apart(side);
            if apart {
                None
            } else {
                self.sorted_overlap(side)
            }
        });
        overlap.map_or(Ok(()), |pair| Err(overlapping(pair, side.buffer())))
    }

    /// Shows in linear time that no pieces overlap, with a bit for each grain: the largest power of
    /// two that divides every offset and length. Also `false` if there are too many grains.
    fn marks_apart(&self, side: Side) -> bool {
        let shift = self.sides[side as usize].outline.bits.trailing_zeros();
        // The spans are laid end to end.
        let mut grains = 0usize;
        let bases = Vec::from_iter(self.usage(side).spans.iter().map(|span| {
            let base = grains.wrapping_sub(span.start >> shift);
            grains = grains.saturating_add(span.len() >> shift);
            base
        }));
        let words = grains.div_ceil(64);
        if grains == usize::MAX || words > self.count * WORDS_PER_PIECE {
            return false;
        }
        let mut marks = vec![0; words];
        self.numbered().all(|(_, piece)| {
            let Position { index, offset } = side.of(piece);
            let first = bases[index].wrapping_add(offset >> shift);
            mark(&mut marks, first, first + (piece.len >> shift) - 1)
        })
    }

    /// For any offsets, by putting the buffers far apart on one line.
    fn sorted_overlap(&self, side: Side) -> Option<[usize; 2]> {
        self.overlap(|piece| {
            let Position { index, offset } = side.of(piece);
            let start = (index as u128) << usize::BITS | offset as u128;
            start..start + piece.len as u128
        })
    }

    /// Refuses pieces that share a byte because their views on `side` do. `spans` are those views',
    /// and no pieces of a single view overlap.
    pub fn require_disjoint_views(
        &self,
        side: Side,
        spans: &[Range<usize>],
        addresses: &[usize],
        size: usize,
    ) -> Result<()> {
        let in_bytes = |address: usize, elements: Range<usize>| {
            address + elements.start * size..address + elements.end * size
        };
        let used = spans.iter().zip(addresses).filter(|(s, _)| !s.is_empty());
        let views = used.map(|(span, &address)| in_bytes(address, span.clone()));
        if !any_overlap(views) {
            return Ok(());
        }
        let overlap = self.overlap(|piece| {
            let at = side.of(piece);
            in_bytes(addresses[at.index], at.offset..at.offset + piece.len)
        });
        let memory = match side {
            Side::Host => "host buffer, through two views",
            Side::Device => "device allocation, through two views",
        };
        overlap.map_or(Ok(()), |pair| Err(overlapping(pair, memory)))
    }

    /// The numbers of two pieces whose ranges overlap.
    fn overlap<K: Ord + Copy>(&self, range: impl Fn(&Piece) -> Range<K>) -> Option<[usize; 2]> {
        let mut starts = Vec::with_capacity(self.count);
        starts.extend(self.numbered().map(|(number, p)| (range(p).start, number)));
        starts.sort_unstable_by_key(|&(start, _)| start);
        let pair = starts
            .windows(2)
            .find(|pair| range(&self.all[pair[0].1]).end > pair[1].0)?;
        Some([pair[0].1.min(pair[1].1), pair[0].1.max(pair[1].1)])
    }
}

/// Sets the bits from `first` to `last`, and says whether all were clear.
#[inline]
fn mark(marks: &mut [u64], first: usize, last: usize) -> bool {
    let (mut word, mut bits, mut taken) = (first / 64, u64::MAX << (first % 64), 0);
    while word < last / 64 {
        taken |= marks[word] & bits;
        marks[word] |= bits;
        (word, bits) = (word + 1, u64::MAX);
    }
    bits &= u64::MAX >> (63 - last % 64);
    taken |= marks[word] & bits;
    marks[word] |= bits;
    taken == 0
}

pub(crate) fn any_overlap(ranges: impl Iterator<Item = Range<usize>>) -> bool {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).any(|pair| pair[0].end > pair[1].start)
}

#[cold]
fn overlapping([one, other]: [usize; 2], place: &str) -> Error {
    let message = format!(
        "pieces {one} and {other} write the same part of a {place}, and would race; \
         move them in separate calls"
    );
    Error::new(ErrorKind::Overlap, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a byte would be written twice, found by writing them all.
    fn collide(ranges: impl Iterator<Item = Range<usize>>) -> bool {
        let mut written = std::collections::HashSet::new();
        ranges.flatten().any(|byte| !written.insert(byte))
    }

    #[test]
    fn the_checks_agree_with_marking_every_byte() {
        let mut rng = fastrand::Rng::with_seed(6);
        let mut outcomes = [0; 4];
        for _ in 0..4000 {
            let all = Vec::from_iter((0..rng.usize(0..6)).map(|_| {
                Piece::new(rng.usize(0..6)).device(rng.usize(0..31) / 10, rng.usize(0..20))
            }));
            let lengths = [(); 3].map(|()| rng.usize(18..30));
            let addresses = [(); 3].map(|()| rng.usize(0..60));
            let real = || all.iter().filter(|piece| piece.len > 0);
            let at = |base: usize, p: &Piece| {
                base + 2 * p.device.offset..base + 2 * (p.device.offset + p.len)
            };
            let expected = if real()
                .any(|p| p.device.index > 2 || p.device.offset + p.len > lengths[p.device.index])
            {
                0
            } else if collide(real().map(|p| at(1000 * p.device.index, p))) {
                1
            } else if collide(real().map(|p| at(addresses[p.device.index], p))) {
                2
            } else {
                3
            };

            let pieces = Checked::new(all.clone());
            let found = match pieces.fit(Side::Device, &lengths) {
                Err(_) => 0,
                Ok(_) if pieces.require_disjoint(Side::Device).is_err() => 1,
                Ok(spans)
                    if pieces
                        .require_disjoint_views(Side::Device, spans, &addresses, 2)
                        .is_err() =>
                {
                    2
                }
                Ok(_) => 3,
            };
            assert_eq!(found, expected, "{all:?} {lengths:?} {addresses:?}");
            outcomes[found] += 1;
        }
        assert!(outcomes.iter().all(|&n| n > 100), "{outcomes:?}");
    }

    #[test]
    fn the_bitmap_and_the_sort_agree_with_marking_every_element() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut outcomes = [0; 2];
        for _ in 0..1500 {
            let (grain, far, buffers) =
                (1 << rng.u32(0..3), rng.usize(0..1 << 20), rng.usize(1..4));
            let all = Vec::from_iter((0..rng.usize(4..7)).map(|_| {
                let most = [2, 150][rng.usize(0..2)];
                let offset = far + rng.usize(0..330);
                Piece::new(rng.usize(1..most) * grain).host(rng.usize(0..buffers), offset * grain)
            }));
            let apart = !collide(all.iter().map(|p| {
                let start = (p.host.index << 24) + p.host.offset;
                start..start + p.len
            }));
            let pieces = Checked::new(&all[..]);
            pieces.fit(Side::Host, &[usize::MAX; 3]).unwrap();
            let spans = pieces.usage(Side::Host).spans.iter();
            if spans.map(|span| span.len() / grain).sum::<usize>() <= 4 * WORDS_PER_PIECE * 64 {
                assert_eq!(pieces.marks_apart(Side::Host), apart, "{all:?}");
                outcomes[usize::from(apart)] += 1;
            }
            assert_eq!(
                pieces.sorted_overlap(Side::Host).is_none(),
                apart,
                "{all:?}"
            );
        }
        assert!(outcomes.iter().all(|&n| n > 100), "{outcomes:?}");
    }

    #[test]
    fn overlaps_are_found_at_offsets_that_fill_a_word() {
        let (far, two) = (usize::MAX - 8, Piece::new(2));
        for (distance, apart) in [(1, false), (2, true)] {
            let pieces = Checked::new(vec![two.host(0, far + distance), two, two.host(0, far)]);
            pieces.fit(Side::Host, &[usize::MAX]).unwrap();
            assert_eq!(pieces.require_disjoint(Side::Host).is_ok(), apart);
        }
    }

    #[test]
    fn wild_numbers_are_out_of_bounds() {
        for piece in [
            Piece::new(1).host(usize::MAX, 0),
            Piece::new(2).host(0, usize::MAX),
            Piece::new(usize::MAX).host(0, 1),
        ] {
            let pieces = Checked::new(vec![Piece::new(0), piece]);
            let error = pieces.fit(Side::Host, &[usize::MAX]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfBounds);
            assert!(error.to_string().starts_with("piece 1 "), "{error}");
        }
    }
}
