//! The allocator against a plain model, and the slab policy, with offsets and no memory.

use std::collections::BTreeMap;

use super::arena::{Arena, GRANULE, Need, Purpose, SlabId, Span};
use super::sizing::{self, DEFAULT_SLAB, Sizing};
use super::workload::{self, Step};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq, Debug)]
enum Cell {
    Fresh,
    Taken,
    Freed,
}

/// Each slab's start, and the state of each of its granules.
#[derive(Default)]
struct Model(BTreeMap<SlabId, (u64, Vec<Cell>)>);

impl Model {
    fn cells(&mut self, span: Span) -> &mut [Cell] {
        let (start, cells) = self.0.get_mut(&span.slab).unwrap();
        let first = ((span.start - *start) / GRANULE) as usize;
        &mut cells[first..][..(span.bytes / GRANULE) as usize]
    }

    fn has_room(&self, need: Need) -> bool {
        self.0.values().any(|(start, cells)| {
            let places = cells.windows((need.bytes / GRANULE) as usize).zip(0..);
            places
                .filter(|(_, at)| (start + at * GRANULE).is_multiple_of(need.align))
                .any(|(cells, _)| !cells.contains(&Cell::Taken))
        })
    }

    fn idle_bytes(&self) -> u64 {
        let slabs = self.0.values().map(|(_, cells)| cells);
        let idle = slabs.filter(|cells| !cells.contains(&Cell::Taken));
        idle.map(|cells| cells.len() as u64 * GRANULE).sum()
    }
}

#[test]
fn the_arena_agrees_with_a_map_of_every_granule() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut arena, mut model) = (Arena::default(), Model::default());
        let mut live: Vec<Span> = Vec::new();
        // Slabs touch, so that merging across two would show. They lie beyond 32 bits.
        let (mut top, mut next_id) = (1 << 40, 0);
        for _ in 0..1500 {
            match random.u8(..100) {
                ..4 if model.0.len() < 5 => {
                    let (cells, zeroed) = (random.usize(1..96), random.bool());
                    let purposes = [
                        Purpose::SmallBlocks,
                        Purpose::Reserved,
                        Purpose::LargeBlocks,
                    ];
                    let purpose = purposes[random.usize(..3)];
                    arena.add_slab(top, cells as u64 * GRANULE, zeroed, purpose, next_id);
                    let cell = if zeroed { Cell::Fresh } else { Cell::Freed };
                    model.0.insert(next_id, (top, vec![cell; cells]));
                    (top, next_id) = (top + cells as u64 * GRANULE, next_id + 1);
                }
                ..6 => {
                    let (wanted, before) = (random.u64(..30_000), model.idle_bytes());
                    for (id, _) in arena.remove_idle(wanted) {
                        assert!(!model.0.remove(&id).unwrap().1.contains(&Cell::Taken));
                    }
                    assert!(before - model.idle_bytes() >= wanted.min(before));
                }
                ..48 if !live.is_empty() => {
                    let span = live.swap_remove(random.usize(..live.len()));
                    model.cells(span).fill(Cell::Freed);
                    arena.give_back(span);
                }
                _ => {
                    let most = 1 << random.u8(..6);
                    let need = Need {
                        is_lasting: false,
                        bytes: random.u64(1..=most) * GRANULE,
                        align: GRANULE << (random.u8(..6) * random.u8(..2)),
                    };
                    let taken = arena.take_anywhere(need);
                    assert_eq!(taken.is_some(), model.has_room(need), "seed {seed}");
                    let Some(span) = taken else { continue };
                    assert_eq!((span.bytes, span.start % need.align), (need.bytes, 0));
                    let cells = model.cells(span);
                    assert!(!cells.contains(&Cell::Taken), "seed {seed}");
                    assert!(!(span.zeroed && cells.contains(&Cell::Freed)));
                    cells.fill(Cell::Taken);
                    live.push(span);
                }
            }
            assert_eq!(arena.idle_bytes(), model.idle_bytes());
            assert_eq!(
                arena.taken_bytes(),
                live.iter().map(|s| s.bytes).sum::<u64>()
            );
        }
    }
}

#[test]
fn the_one_aligned_hole_among_many_is_found() {
    let mut arena = Arena::default();
    arena.add_slab(GRANULE, 64 * GRANULE, true, Purpose::SmallBlocks, ());
    let small = sizing::need(1, 1);
    let blocks: Vec<Span> = (0..64).map(|_| arena.take(small).unwrap()).collect();
    for &span in blocks.iter().skip(1).step_by(2) {
        arena.give_back(span);
    }
    let align = 64 * GRANULE;
    assert_eq!(arena.take(Need { align, ..small }).unwrap().start, align);
}

/// An arena that grows as a pool's does.
struct Growing {
    arena: Arena<()>,
    sizing: Sizing,
    pinned: u64,
}

impl Growing {
    fn new(limit: u64) -> Self {
        let sizing = Sizing {
            limit,
            largest_slab: DEFAULT_SLAB,
            stated_limit: limit,
            slabs_are_bounded: false,
            aligns_slabs: true,
        };
        Self {
            arena: Arena::default(),
            sizing,
            pinned: 0,
        }
    }

    fn take(&mut self, bytes: u64) -> Span {
        let need = sizing::need(bytes, 1);
        self.arena.take(need).unwrap_or_else(|| {
            let slab = self
                .sizing
                .next_slab(need, self.pinned, self.arena.small_bytes());
            self.arena
                .add_slab(self.pinned, slab, true, sizing::purpose(need), ());
            self.pinned += slab;
            assert!(self.pinned <= self.sizing.limit);
            self.arena.take(need).unwrap()
        })
    }
}

#[test]
fn a_mixed_trace_pins_little_more_than_is_live() {
    for seed in 1..=4 {
        let mut pool = Growing::new(100 * GIB);
        let (mut blocks, mut live, mut peak) = (Vec::new(), 0, 0);
        for step in workload::mixed(seed, 50_000, 256 << 20) {
            match step {
                Step::Alloc(bytes) => {
                    blocks.push((pool.take(bytes as u64), bytes as u64));
                    live += bytes as u64;
                    peak = peak.max(live);
                }
                Step::Free(block) => {
                    pool.arena.give_back(blocks[block].0);
                    live -= blocks[block].1;
                }
            }
        }
        assert!(peak > 15 * GIB);
        assert!(pool.pinned * 4 <= peak * 5, "{} for {peak}", pool.pinned);
    }
}

#[test]
fn blocks_of_one_size_fill_the_whole_limit_from_bounded_slabs() {
    for (bytes, limit) in [(MIB, 100 * GIB), (3 * MIB, 3 * GIB), (36 << 10, 90 * MIB)] {
        let mut pool = Growing::new(limit);
        for _ in 0..limit / bytes {
            pool.take(bytes);
        }
        assert_eq!(pool.arena.taken_bytes(), limit);
        assert!(pool.arena.slabs().all(|(.., bytes)| bytes <= DEFAULT_SLAB));
    }
}

#[test]
fn slabs_start_small_and_grow_fast() {
    let (sizing, need) = (Growing::new(100 * GIB).sizing, sizing::need(4096, 1));
    assert_eq!(sizing.next_slab(need, 0, 0), 2 * MIB);
    let (mut pinned, mut slabs) = (0, 0);
    while pinned < 4 * GIB {
        pinned += sizing.next_slab(need, pinned, pinned);
        slabs += 1;
    }
    assert!(slabs < 30, "{slabs}");
}

#[test]
fn an_oversized_block_gets_an_exact_slab() {
    let mut pool = Growing::new(100 * GIB);
    pool.take(4 * GIB + MIB);
    assert_eq!(pool.pinned, 4 * GIB + MIB);
}
