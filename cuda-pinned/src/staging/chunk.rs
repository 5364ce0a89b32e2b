//! Cutting a job's pieces into chunks that each fit a block. It is arithmetic and nothing else.
#![forbid(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;

use crate::os::SMALL_PAGE as PAGE;

/// As many as one launch of the gather kernel takes.
const MOST_SEGMENTS: usize = 1024;

const LINE: usize = 64;

/// How a piece lies in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Arrangement {
    /// Beside its neighbours, and cut anywhere.
    Bytes,
    /// Beside its neighbours, aligned, and cut between elements. The alignment divides a page.
    Elements { size: usize, align: usize },
    /// Read from this file offset with direct I/O, and so with room for the whole pages around it.
    Pages(u64),
    /// Written at this file offset. A chunk is one range of the file, and ends where the offset is
    /// a multiple of the block's size.
    Written(u64),
    /// In blocks of its own, for a reader or a writer.
    Alone,
    /// Pinned already: it takes no block.
    Pinned,
}

/// What the cutter knows of a piece. It is not empty.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outline {
    pub bytes: usize,
    pub device: usize,
    pub arrangement: Arrangement,
}

/// Part of one piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub piece: usize,
    /// Where it starts in its piece, in its block, and on the device.
    pub offset: usize,
    pub in_block: usize,
    pub device: usize,
    pub bytes: usize,
}

impl Segment {
    pub fn end(&self) -> usize {
        self.in_block + self.bytes
    }

    /// The part of it that lies in this range of the block, which it meets.
    pub fn within(&self, range: &Range<usize>) -> Self {
        let skipped = range.start.saturating_sub(self.in_block);
        Self {
            piece: self.piece,
            offset: self.offset + skipped,
            in_block: self.in_block + skipped,
            device: self.device + skipped,
            bytes: self.end().min(range.end) - (self.in_block + skipped),
        }
    }
}

/// A chunk's block, divided at pages among tasks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shares {
    pub count: usize,
    pub step: usize,
}

impl Shares {
    /// At most `count` shares, which is not zero.
    pub fn of(segments: &[Segment], count: usize) -> Self {
        let used = segments.last().map_or(1, Segment::end);
        let step = used.div_ceil(count).next_multiple_of(PAGE);
        let count = used.div_ceil(step);
        Self { count, step }
    }

    /// The segments that meet some shares, each cut down to those and with its index.
    pub fn get(
        self,
        segments: &[Segment],
        shares: Range<usize>,
    ) -> impl Iterator<Item = (usize, Segment)> {
        let range = shares.start * self.step..shares.end * self.step;
        let first = segments.partition_point(|segment| segment.end() <= range.start);
        let end = segments.partition_point(|segment| segment.in_block < range.end);
        (first..end).map(move |index| (index, segments[index].within(&range)))
    }
}

/// Pieces that are cut in order.
struct Lane {
    pieces: VecDeque<usize>,
    offset: usize,
}

/// A place in a job. Usually that is one lane. With several, a few at a time take turns.
pub(super) struct Cutter {
    outlines: Vec<Outline>,
    turns: VecDeque<Lane>,
    later: VecDeque<Lane>,
    /// How many bytes have been cut, and how many are left.
    pub cut: usize,
    pub left: usize,
}

impl Cutter {
    pub fn new(outlines: Vec<Outline>) -> Self {
        let all = (0..outlines.len()).collect();
        Self::in_lanes(outlines, vec![all], 1)
    }

    /// Every piece is in one of `lanes`, of which `at_once` take turns.
    pub fn in_lanes(outlines: Vec<Outline>, lanes: Vec<VecDeque<usize>>, at_once: usize) -> Self {
        let lanes = lanes.into_iter().filter(|pieces| !pieces.is_empty());
        let mut later: VecDeque<_> = lanes.map(|pieces| Lane { pieces, offset: 0 }).collect();
        Self {
            turns: later.drain(..at_once.min(later.len())).collect(),
            later,
            cut: 0,
            left: (outlines.iter()).fold(0, |sum, piece| sum.saturating_add(piece.bytes)),
            outlines,
        }
    }

    pub fn outlines(&self) -> &[Outline] {
        &self.outlines
    }

    /// The shape that the next chunk starts with. `None` at the end.
    pub fn peek(&self) -> Option<Arrangement> {
        Some(self.outlines[self.turns.front()?.pieces[0]].arrangement)
    }

    /// The smallest block that the next chunk can be cut for.
    pub fn least_room(&self) -> usize {
        match self.peek() {
            Some(Arrangement::Elements { size, .. }) => size.next_multiple_of(PAGE),
            _ => PAGE,
        }
    }

    /// The next chunk, within `room`: whole pages, and at least [`least_room`](Self::least_room).
    pub fn cut(&mut self, mut room: usize) -> Vec<Segment> {
        let mut lane = self.turns.pop_front().expect("a chunk is left");
        let mut segments = Vec::<Segment>::new();
        // Where the last segment ends, with its pages, and in its file if it is written to one.
        let (mut used, mut file_end) = (0usize, None);
        while let Some(&piece) = lane
            .pieces
            .front()
            .filter(|_| segments.len() < MOST_SEGMENTS)
        {
            let (outline, offset) = (self.outlines[piece], lane.offset);
            let (device, first) = (outline.device + offset, segments.is_empty());
            let beside = used.next_multiple_of(LINE);
            let (in_block, unit) = match outline.arrangement {
                Arrangement::Written(start) if first => {
                    room -= ((start + offset as u64) % room as u64) as usize;
                    (0, 1)
                }
                Arrangement::Written(start) if file_end == Some(start) => (used, 1),
                Arrangement::Alone | Arrangement::Pinned if first => (0, 1),
                Arrangement::Written(_) | Arrangement::Alone | Arrangement::Pinned => break,
                _ if file_end.is_some() => break,
                Arrangement::Bytes => (beside, 1),
                Arrangement::Elements { size, align } => (beside.next_multiple_of(align), size),
                Arrangement::Pages(start) => {
                    let lead_in = ((start + offset as u64) % PAGE as u64) as usize;
                    (used.next_multiple_of(PAGE) + lead_in, 1)
                }
            };
            let bytes = (outline.bytes - offset).min(room.saturating_sub(in_block) / unit * unit);
            if bytes == 0 {
                break;
            }
            segments.push(Segment {
                piece,
                offset,
                in_block,
                device,
                bytes,
            });
            used = in_block + bytes;
            match outline.arrangement {
                Arrangement::Pages(_) => used = used.next_multiple_of(PAGE),
                Arrangement::Written(start) => file_end = Some(start + (offset + bytes) as u64),
                Arrangement::Alone | Arrangement::Pinned => used = room,
                Arrangement::Bytes | Arrangement::Elements { .. } => {}
            }
            (self.cut, self.left) = (self.cut + bytes, self.left.saturating_sub(bytes));
            lane.offset += bytes;
            if lane.offset < outline.bytes {
                break;
            }
            lane.pieces.pop_front();
            lane.offset = 0;
        }
        let next = if lane.pieces.is_empty() {
            self.later.pop_front()
        } else {
            Some(lane)
        };
        self.turns.extend(next);
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outlines(random: &mut fastrand::Rng, kinds: usize) -> Vec<Outline> {
        let (mut device, mut in_file) = (0, 0);
        let outline = |_| {
            let (most, align) = (2 << random.usize(..17), 1 << random.usize(..13));
            let (mut bytes, size) = (random.usize(1..most), align * random.usize(1..4));
            device += random.usize(..2);
            in_file += random.u64(..2);
            let arrangement = [
                Arrangement::Bytes,
                Arrangement::Written(in_file),
                Arrangement::Elements { size, align },
                Arrangement::Pages(random.u64(..1 << 40)),
                Arrangement::Alone,
                Arrangement::Pinned,
            ][random.usize(..kinds)];
            if matches!(arrangement, Arrangement::Elements { .. }) {
                bytes = bytes.next_multiple_of(size);
            }
            (device, in_file) = (device + bytes, in_file + bytes as u64);
            Outline {
                bytes,
                device: device - bytes,
                arrangement,
            }
        };
        (0..200).map(outline).collect()
    }

    #[test]
    fn chunks_cover_every_byte_once_and_their_segments_never_meet() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let pieces = outlines(&mut random, seed as usize % 6 + 1);
            let lanes = random.usize(1..5);
            let lane = |lane| (lane..pieces.len()).step_by(lanes).collect();
            let mut cutter = Cutter::in_lanes(pieces.clone(), (0..lanes).map(lane).collect(), 2);
            let mut covered = vec![0; pieces.len()];
            while cutter.peek().is_some() {
                let room = (PAGE * random.usize(1..40)).max(cutter.least_room());
                let (segments, mut free_from) = (cutter.cut(room), 0);
                assert!((1..=MOST_SEGMENTS).contains(&segments.len()));
                let origin = |segment: &Segment| match pieces[segment.piece].arrangement {
                    Arrangement::Written(at) => {
                        Some(at as usize + segment.offset - segment.in_block)
                    }
                    _ => None,
                };
                for segment in &segments {
                    let piece = pieces[segment.piece];
                    assert_eq!(segment.offset, covered[segment.piece]);
                    assert_eq!(segment.device, piece.device + segment.offset);
                    assert_eq!(origin(segment), origin(&segments[0]));
                    let (mut start, mut end) = (segment.in_block, segment.end());
                    match piece.arrangement {
                        Arrangement::Pages(at) => {
                            assert_eq!(start % PAGE, (at as usize + segment.offset) % PAGE);
                            (start, end) = (start / PAGE * PAGE, end.next_multiple_of(PAGE));
                        }
                        Arrangement::Elements { size, align } => {
                            assert_eq!((start % align, segment.bytes % size), (0, 0));
                        }
                        Arrangement::Written(_) => assert_eq!(start, free_from),
                        Arrangement::Alone | Arrangement::Pinned => assert_eq!(segments.len(), 1),
                        Arrangement::Bytes => {}
                    }
                    assert!(free_from <= start && start < end && end <= room, "{seed}");
                    free_from = end;
                    covered[segment.piece] += segment.bytes;
                }
                let shares = Shares::of(&segments, random.usize(1..20));
                let mut seen = vec![0; segments.len()];
                for (index, part) in (0..shares.count).flat_map(|n| shares.get(&segments, n..n + 1))
                {
                    assert_eq!(part.offset, segments[index].offset + seen[index]);
                    assert_eq!(part.in_block, segments[index].in_block + seen[index]);
                    seen[index] += part.bytes;
                }
                assert!(seen.iter().eq(segments.iter().map(|one| &one.bytes)));
            }
            assert!(covered.iter().eq(pieces.iter().map(|piece| &piece.bytes)));
            assert_eq!(cutter.left, 0);
        }
    }
}
