//! The allocator: best fit over 64-bit offsets, splitting and merging in logarithmic time.
//!
//! It knows no driver and never touches the memory that it divides.
//!
//! One live block keeps a whole slab from being released, so small blocks are kept together: they
//! go only into slabs that are *open* to them. Large blocks go anywhere.
#![forbid(unsafe_code)]

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Every block starts at a multiple of this, and is a multiple of it long. It is the alignment of
/// `cudaMalloc`, and keeps the blocks of two threads off one cache line.
pub(crate) const GRANULE: u64 = 256;

/// Blocks below this size are small.
pub(super) const LARGE: u64 = 2 << 20;

/// How many tight ranges are tried for an aligned block before one that is sure to fit.
const PROBES: usize = 8;

/// A block to find: a positive multiple of [`GRANULE`], and a power of two no less than that.
#[derive(Clone, Copy, Debug)]
pub(super) struct Need {
    pub bytes: u64,
    pub align: u64,
    /// Its user is short of memory, so a slab for it has little room to spare.
    pub is_lasting: bool,
}

impl Need {
    pub fn is_small(self) -> bool {
        self.bytes < LARGE
    }
}

/// Why a slab was pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It is always open to small blocks.
    SmallBlocks,
    /// It is opened when no open slab has room, and closed again when it falls idle.
    Reserved,
    /// The same, but only by [`Arena::take_anywhere`].
    LargeBlocks,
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
    /// Nothing in here has been handed out.
    untouched: Range<u64>,
    purpose: Purpose,
    open: bool,
    memory: M,
}

/// A free range: its length, slab and start.
type Free = (u64, SlabId, u64);

/// Slabs, each standing for some memory `M`, and their free ranges.
pub(super) struct Arena<M> {
    slabs: BTreeMap<SlabId, Slab<M>>,
    next_slab: SlabId,
    /// The length of each free range, by slab and start. No two of them touch.
    by_place: BTreeMap<(SlabId, u64), u64>,
    /// The same ranges, of closed slabs and of open ones.
    by_length: [BTreeSet<Free>; 2],
    idle: BTreeSet<(u64, SlabId)>,
    idle_bytes: u64,
    taken_bytes: u64,
    small_bytes: u64,
}

impl<M> Default for Arena<M> {
    fn default() -> Self {
        Self {
            slabs: BTreeMap::new(),
            next_slab: 0,
            by_place: BTreeMap::new(),
            by_length: Default::default(),
            idle: BTreeSet::new(),
            idle_bytes: 0,
            taken_bytes: 0,
            small_bytes: 0,
        }
    }
}

impl<M> Arena<M> {
    pub fn idle_bytes(&self) -> u64 {
        self.idle_bytes
    }

    pub fn taken_bytes(&self) -> u64 {
        self.taken_bytes
    }

    /// The part of the taken bytes that is in small blocks.
    pub fn small_bytes(&self) -> u64 {
        self.small_bytes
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

    pub fn memory(&mut self, id: SlabId) -> &mut M {
        &mut self.slab(id).memory
    }

    pub fn memories(&mut self) -> impl Iterator<Item = &mut M> {
        self.slabs.values_mut().map(|slab| &mut slab.memory)
    }

    /// The `count` longest free ranges, each with its slab.
    pub fn longest_free(&self, count: usize) -> Vec<(SlabId, Range<u64>)> {
        let longest = self
            .by_length
            .iter()
            .map(|all| all.iter().rev().take(count));
        let mut longest: Vec<_> = longest.flatten().collect();
        longest.sort_unstable_by_key(|&free| Reverse(free));
        let ranges = longest.into_iter().take(count);
        Vec::from_iter(ranges.map(|&(length, id, start)| (id, start..start + length)))
    }

    pub fn add_slab(
        &mut self,
        start: u64,
        bytes: u64,
        zeroed: bool,
        purpose: Purpose,
        memory: M,
    ) -> SlabId {
        let id = self.next_slab;
        self.next_slab += 1;
        let open = purpose == Purpose::SmallBlocks;
        let slab = Slab {
            start,
            bytes,
            users: 0,
            untouched: start..if zeroed { start + bytes } else { start },
            purpose,
            open,
            memory,
        };
        self.slabs.insert(id, slab);
        self.idle.insert((bytes, id));
        self.idle_bytes += bytes;
        self.list(open, (bytes, id, start));
        id
    }

    /// Takes out idle slabs, as few as add up to `bytes`, or all of them.
    pub fn remove_idle(&mut self, mut bytes: u64) -> Vec<(M, Purpose)> {
        let mut removed = Vec::new();
        while bytes > 0 {
            let enough = self.idle.range((bytes, 0)..).next();
            let Some(&(length, id)) = enough.or(self.idle.last()) else {
                break;
            };
            removed.extend(self.remove_if_idle(id));
            bytes = bytes.saturating_sub(length);
        }
        removed
    }

    pub fn remove_if_idle(&mut self, id: SlabId) -> Option<(M, Purpose)> {
        self.slabs.get(&id).filter(|slab| slab.users == 0)?;
        let slab = self.slabs.remove(&id)?;
        self.idle.remove(&(slab.bytes, id));
        self.idle_bytes -= slab.bytes;
        self.unlist(slab.open, (slab.bytes, id, slab.start));
        Some((slab.memory, slab.purpose))
    }

    /// `None` only if no free range can hold the block, or it is small and only slabs that were
    /// pinned for large blocks can.
    pub fn take(&mut self, need: Need) -> Option<Span> {
        let open = self.find(true, need);
        let free = if need.is_small() {
            open.or_else(|| self.open_one(need, |purpose| purpose == Purpose::Reserved))
        } else {
            open.into_iter().chain(self.find(false, need)).min()
        };
        Some(self.cut(free?, need))
    }

    /// `None` only if no free range can hold the block.
    pub fn take_anywhere(&mut self, need: Need) -> Option<Span> {
        self.take(need).or_else(|| {
            let free = self.open_one(need, |_| true)?;
            Some(self.cut(free, need))
        })
    }

    fn cut(&mut self, (length, id, from): Free, need: Need) -> Span {
        self.hold(id);
        let slab = self.slab(id);
        // Among large blocks, which go to the low end, a small one would split the free space.
        let start = if need.is_small() && slab.purpose != Purpose::SmallBlocks {
            (from + length - need.bytes) & !(need.align - 1)
        } else {
            from.next_multiple_of(need.align)
        };
        let (end, open, fresh) = (start + need.bytes, slab.open, slab.untouched.clone());
        let (below, above) = (
            start.clamp(fresh.start, fresh.end),
            end.clamp(fresh.start, fresh.end),
        );
        slab.untouched = if below - fresh.start > fresh.end - above {
            fresh.start..below
        } else {
            above..fresh.end
        };
        self.unlist(open, (length, id, from));
        self.list(open, (start - from, id, from));
        self.list(open, (from + length - end, id, end));
        self.taken_bytes += need.bytes;
        self.small_bytes += if need.is_small() { need.bytes } else { 0 };
        Span {
            slab: id,
            start,
            bytes: need.bytes,
            zeroed: fresh.start <= start && end <= fresh.end,
        }
    }

    fn at_least(&self, open: bool, bytes: u64) -> impl Iterator<Item = Free> {
        self.by_length[usize::from(open)]
            .range((bytes, 0, 0)..)
            .copied()
    }

    fn find(&self, open: bool, need: Need) -> Option<Free> {
        let fits = |free: &Free| fits(*free, need);
        let mut tight = self.at_least(open, need.bytes);
        let sure = need.bytes.saturating_add(need.align - GRANULE);
        (tight.by_ref().take(PROBES).find(fits))
            .or_else(|| self.at_least(open, sure).next())
            .or_else(|| tight.find(fits))
    }

    /// Opens the smallest closed slab that has room. Among equals it is the one with the most, so
    /// that the next small blocks need open no other.
    fn open_one(&mut self, need: Need, may: impl Fn(Purpose) -> bool) -> Option<Free> {
        let free = (self.at_least(false, need.bytes))
            .filter(|&free| fits(free, need) && may(self.slabs[&free.1].purpose))
            .min_by_key(|&(length, id, _)| (self.slabs[&id].bytes, Reverse(length)))?;
        self.set_open(free.1, true);
        Some(free)
    }

    fn set_open(&mut self, id: SlabId, open: bool) {
        self.slab(id).open = open;
        for (&(_, start), &length) in self.by_place.range((id, 0)..(id + 1, 0)) {
            self.by_length[usize::from(!open)].remove(&(length, id, start));
            self.by_length[usize::from(open)].insert((length, id, start));
        }
    }

    /// Gives back all but the first `bytes` of a block: a positive multiple of [`GRANULE`].
    #[cfg(feature = "packed")]
    pub fn shrink(&mut self, span: &mut Span, bytes: u64) {
        let small = |bytes| if bytes < LARGE { bytes } else { 0 };
        let tail = Span {
            start: span.start + bytes,
            bytes: span.bytes - bytes,
            ..*span
        };
        // For a moment they are two blocks.
        self.hold(span.slab);
        self.small_bytes = self.small_bytes + small(bytes) + small(tail.bytes) - small(span.bytes);
        span.bytes = bytes;
        self.give_back(tail);
    }

    pub fn give_back(&mut self, span: Span) {
        let (id, open) = (span.slab, self.slab(span.slab).open);
        let (mut start, mut end) = (span.start, span.start + span.bytes);
        let mut near = self.by_place.range((id, 0)..=(id, end)).rev();
        let near = [near.next(), near.next()].map(|range| range.map(|(at, &bytes)| (at.1, bytes)));
        for (from, length) in near.into_iter().flatten() {
            if from == end || from + length == start {
                self.unlist(open, (length, id, from));
                (start, end) = (start.min(from), end.max(from + length));
            }
        }
        self.list(open, (end - start, id, start));
        self.taken_bytes -= span.bytes;
        self.small_bytes -= if span.bytes < LARGE { span.bytes } else { 0 };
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
            if slab.open && slab.purpose != Purpose::SmallBlocks {
                self.set_open(id, false);
            }
            self.idle.insert((bytes, id));
            self.idle_bytes += bytes;
        }
    }

    fn slab(&mut self, id: SlabId) -> &mut Slab<M> {
        self.slabs.get_mut(&id).expect("a slab in use is listed")
    }

    fn list(&mut self, open: bool, free @ (bytes, id, start): Free) {
        if bytes > 0 {
            self.by_place.insert((id, start), bytes);
            self.by_length[usize::from(open)].insert(free);
        }
    }

    fn unlist(&mut self, open: bool, free @ (_, id, start): Free) {
        self.by_place.remove(&(id, start));
        self.by_length[usize::from(open)].remove(&free);
    }
}

/// Whether a range that is long enough for the block also has room to align it.
fn fits((length, _, start): Free, need: Need) -> bool {
    start.wrapping_neg() & (need.align - 1) <= length - need.bytes
}
