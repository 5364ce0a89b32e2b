//! Cutting a job's pieces into chunks that each fit a slot. It is arithmetic and nothing else.
#![forbid(unsafe_code)]

use super::file::BLOCK;

/// Each segment costs the leader a CUDA call, during which it feeds no worker.
const MOST_SEGMENTS: usize = 64;

/// Segments start on a cache line, so that no two tasks share one.
const LINE: usize = 64;

/// How a piece lies in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    /// Packed with its neighbours.
    Packed,
    /// From this file offset, with room for the whole blocks around it.
    Blocks(u64),
    /// In slots of its own, since a user's code sees them.
    Alone,
    /// Pinned already: it takes no slot.
    Direct,
}

/// Part of one piece, moved by one CUDA call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Segment {
    pub piece: usize,
    /// Where it starts in its piece, in its slot, and in the job.
    pub offset: usize,
    pub in_slot: usize,
    pub position: u64,
    pub bytes: usize,
}

/// A place in a job whose pieces are given by size and shape. No piece is empty.
pub(super) struct Cutter {
    pieces: Vec<(usize, Shape)>,
    piece: usize,
    offset: usize,
    position: u64,
}

impl Cutter {
    pub fn new(pieces: Vec<(usize, Shape)>) -> Self {
        Self {
            pieces,
            piece: 0,
            offset: 0,
            position: 0,
        }
    }

    /// How many bytes have been cut.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The shape that the next chunk starts with. `None` at the end.
    pub fn peek(&self) -> Option<Shape> {
        self.pieces.get(self.piece).map(|&(_, shape)| shape)
    }

    /// The next chunk, within `room` bytes, a multiple of [`BLOCK`].
    pub fn cut(&mut self, room: usize) -> Vec<Segment> {
        let (mut segments, mut used) = (Vec::new(), 0usize);
        while let Some(&(length, shape)) = self.pieces.get(self.piece) {
            let solitary = matches!(shape, Shape::Alone | Shape::Direct);
            let in_slot = match shape {
                Shape::Blocks(start) => {
                    used.next_multiple_of(BLOCK)
                        + ((start + self.offset as u64) % BLOCK as u64) as usize
                }
                _ => used.next_multiple_of(LINE),
            };
            if in_slot >= room || segments.len() == MOST_SEGMENTS || (solitary && used > 0) {
                break;
            }
            let bytes = (length - self.offset).min(room - in_slot);
            let Self {
                piece,
                offset,
                position,
                ..
            } = *self;
            segments.push(Segment {
                piece,
                offset,
                in_slot,
                position,
                bytes,
            });
            used = match shape {
                Shape::Blocks(_) => (in_slot + bytes).next_multiple_of(BLOCK),
                _ if solitary => room,
                _ => in_slot + bytes,
            };
            self.position += bytes as u64;
            self.offset += bytes;
            if self.offset == length {
                (self.piece, self.offset) = (self.piece + 1, 0);
            }
        }
        segments
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_cover_every_byte_once_and_their_segments_never_meet() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let room = BLOCK * random.usize(1..40);
            let pieces: Vec<_> = (0..random.usize(1..200))
                .map(|_| {
                    let blocks = Shape::Blocks(random.u64(..1 << 40));
                    let shapes = [
                        Shape::Packed,
                        Shape::Packed,
                        blocks,
                        blocks,
                        Shape::Alone,
                        Shape::Direct,
                    ];
                    let most = 2 << random.usize(..17);
                    (
                        random.usize(1..most),
                        shapes[random.usize(..if seed % 2 == 0 { 6 } else { 2 })],
                    )
                })
                .collect();
            let mut cutter = Cutter::new(pieces.clone());
            let (mut covered, mut position) = (vec![0; pieces.len()], 0);
            while cutter.peek().is_some() {
                let (segments, mut free_from) = (cutter.cut(room), 0);
                assert!((1..=MOST_SEGMENTS).contains(&segments.len()));
                for segment in &segments {
                    assert_eq!(
                        (segment.offset, segment.position),
                        (covered[segment.piece], position)
                    );
                    let (mut start, mut end) = (segment.in_slot, segment.in_slot + segment.bytes);
                    match pieces[segment.piece].1 {
                        Shape::Blocks(at) => {
                            assert_eq!(start % BLOCK, (at as usize + segment.offset) % BLOCK);
                            (start, end) = (start / BLOCK * BLOCK, end.next_multiple_of(BLOCK));
                        }
                        Shape::Alone | Shape::Direct => assert_eq!(segments.len(), 1),
                        Shape::Packed => {}
                    }
                    assert!(
                        free_from <= start && start < end && end <= room,
                        "seed {seed}"
                    );
                    free_from = end;
                    covered[segment.piece] += segment.bytes;
                    position += segment.bytes as u64;
                }
            }
            assert!(covered.iter().eq(pieces.iter().map(|(length, _)| length)));
        }
    }
}
