//! The allocator: best fit over 64-bit offsets, splitting and merging in logarithmic time.
//!
//! It knows no driver and never touches the memory that it divides.
#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};

/// Every block starts at a multiple of this, and is a multiple of it long. It is the alignment of
/// `cudaMalloc`, and keeps the blocks of two threads off one cache line.
pub(super) const GRANULE: u64 = 256;

/// How many tight ranges are tried for an aligned block before one that is sure to fit.
const PROBES: usize = 8;

/// A block to find: a positive multiple of [`GRANULE`], and a power of two no less than that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Need {
    pub bytes: u64,
    pub align: u64,
}

/// Counts up, so that among equal ranges the oldest slab is used and the newest can fall idle.
pub(super) type SlabId = u64;

/// A block within one slab.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub slab: SlabId,
    pub start: u64,
    pub bytes: u64,
    /// Every byte is known to be zero.
    pub zeroed: bool,
}

struct Slab<M> {
    start: u64,
    bytes: u64,
    /// Its blocks and its holds. With none it is idle.
    users: u64,
    /// Nothing from here on has been handed out.
    untouched: u64,
    memory: M,
}

/// Slabs, each standing for some memory `M`, and their free ranges.
pub(super) struct Arena<M> {
    slabs: BTreeMap<SlabId, Slab<M>>,
    next_slab: SlabId,
    /// The length of each free range, by slab and start. No two of them touch.
    by_place: BTreeMap<(SlabId, u64), u64>,
    /// The same ranges as length, slab and start.
    by_length: BTreeSet<(u64, SlabId, u64)>,
    idle: BTreeSet<(u64, SlabId)>,
    idle_bytes: u64,
    taken_bytes: u64,
}

impl<M> Arena<M> {
    pub fn new() -> Self {
        Self {
            slabs: BTreeMap::new(),
            next_slab: 0,
            by_place: BTreeMap::new(),
            by_length: BTreeSet::new(),
            idle: BTreeSet::new(),
            idle_bytes: 0,
            taken_bytes: 0,
        }
    }

    pub fn idle_bytes(&self) -> u64 {
        self.idle_bytes
    }

    pub fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    pub fn slab_count(&self) -> usize {
        self.slabs.len()
    }

    /// Each slab with its start and length, oldest first.
    pub fn slabs(&self) -> impl Iterator<Item = (SlabId, u64, u64)> {
        self.slabs
            .iter()
            .map(|(&id, slab)| (id, slab.start, slab.bytes))
    }

    pub fn add_slab(&mut self, start: u64, bytes: u64, zeroed: bool, memory: M) {
        let id = self.next_slab;
        self.next_slab += 1;
        let slab = Slab {
            start,
            bytes,
            users: 0,
            untouched: if zeroed { start } else { start + bytes },
            memory,
        };
        self.slabs.insert(id, slab);
        self.idle.insert((bytes, id));
        self.idle_bytes += bytes;
        self.list(id, start, bytes);
    }

    /// Takes out idle slabs, as few as add up to `bytes`, or all of them.
    pub fn remove_idle(&mut self, mut bytes: u64) -> Vec<M> {
        let mut removed = Vec::new();
        while bytes > 0 {
            let enough = self.idle.range((bytes, 0)..).next();
            let Some(&(length, id)) = enough.or(self.idle.last()) else {
                break;
            };
            self.idle.remove(&(length, id));
            self.idle_bytes -= length;
            let slab = self.slabs.remove(&id).expect("an idle slab is listed");
            self.unlist(id, slab.start, length);
            removed.push(slab.memory);
            bytes = bytes.saturating_sub(length);
        }
        removed
    }

    /// `None` only if no free range can hold the block.
    pub fn take(&mut self, need: Need) -> Option<Span> {
        let (length, id, from) = self.find(need)?;
        let start = from.next_multiple_of(need.align);
        let end = start + need.bytes;
        self.unlist(id, from, length);
        self.list(id, from, start - from);
        self.list(id, end, from + length - end);
        self.taken_bytes += need.bytes;
        self.hold(id);
        let slab = self.slab(id);
        let zeroed = start >= slab.untouched;
        slab.untouched = slab.untouched.max(end);
        Some(Span {
            slab: id,
            start,
            bytes: need.bytes,
            zeroed,
        })
    }

    fn find(&self, need: Need) -> Option<(u64, SlabId, u64)> {
        let fits = |&(length, _, start): &(u64, SlabId, u64)| {
            start.wrapping_neg() & (need.align - 1) <= length - need.bytes
        };
        let at_least = |bytes| self.by_length.range((bytes, 0, 0)..).copied();
        let mut tight = at_least(need.bytes);
        let sure = need.bytes.saturating_add(need.align - GRANULE);
        (tight.by_ref().take(PROBES).find(fits))
            .or_else(|| at_least(sure).next())
            .or_else(|| tight.find(fits))
    }

    pub fn give_back(&mut self, span: Span) {
        let id = span.slab;
        let (mut start, mut end) = (span.start, span.start + span.bytes);
        let mut near = self.by_place.range((id, 0)..=(id, end)).rev();
        let near = [near.next(), near.next()].map(|range| range.map(|(at, &bytes)| (at.1, bytes)));
        for (from, length) in near.into_iter().flatten() {
            if from == end || from + length == start {
                self.unlist(id, from, length);
                (start, end) = (start.min(from), end.max(from + length));
            }
        }
        self.list(id, start, end - start);
        self.taken_bytes -= span.bytes;
        self.let_go(id);
    }

    /// Keeps a slab from being idle until [`let_go`](Self::let_go).
    pub fn hold(&mut self, id: SlabId) {
        let slab = self.slab(id);
        slab.users += 1;
        if let (1, bytes) = (slab.users, slab.bytes) {
            self.idle.remove(&(bytes, id));
            self.idle_bytes -= bytes;
        }
    }

    pub fn let_go(&mut self, id: SlabId) {
        let slab = self.slab(id);
        slab.users -= 1;
        if let (0, bytes) = (slab.users, slab.bytes) {
            self.idle.insert((bytes, id));
            self.idle_bytes += bytes;
        }
    }

    fn slab(&mut self, id: SlabId) -> &mut Slab<M> {
        self.slabs.get_mut(&id).expect("a slab in use is listed")
    }

    fn list(&mut self, id: SlabId, start: u64, bytes: u64) {
        if bytes > 0 {
            self.by_place.insert((id, start), bytes);
            self.by_length.insert((bytes, id, start));
        }
    }

    fn unlist(&mut self, id: SlabId, start: u64, bytes: u64) {
        self.by_place.remove(&(id, start));
        self.by_length.remove(&(bytes, id, start));
    }
}
