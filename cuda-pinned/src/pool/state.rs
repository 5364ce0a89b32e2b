//! What a pool's lock guards.
#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::sync::Arc;

use super::arena::{Arena, Need, SlabId, Span};
use super::queue::WaitQueue;
use crate::error::Result;
use crate::memory::Allocation;
use crate::sync::{Mutex, MutexGuard};

/// A pool's state, from [`Pool::stats`](super::Pool::stats). Blocks count at their rounded size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The most that `pinned_bytes` can be.
    pub limit_bytes: usize,
    /// All slabs together: used, parked, cached and free.
    pub pinned_bytes: usize,
    /// In buffers that are alive or were forgotten.
    pub used_bytes: usize,
    /// In buffers whose transfer was dropped while the GPU may still be using them.
    pub parked_bytes: usize,
    /// Free, and kept by the threads that freed them.
    pub cached_bytes: usize,
    /// The most that `pinned_bytes` has been.
    pub peak_pinned_bytes: usize,
    /// The most that used, parked and cached bytes have been together.
    pub peak_used_bytes: usize,
    /// The number of slabs, each of which is one registration.
    pub slabs: usize,
    /// Requests that are waiting now.
    pub waiting: usize,
    /// Requests served from memory that was pinned already.
    pub hits: u64,
    /// Requests that needed a new slab.
    pub misses: u64,
    /// Requests that found the pool full, or timed out.
    pub refusals: u64,
    /// Attempts to pin a slab.
    pub pin_calls: u64,
    /// Attempts to release a slab.
    pub release_calls: u64,
}

/// One thread's freed blocks, as the pool sees them.
pub(super) trait ThreadCache: Send + Sync {
    /// The bytes that it holds, and the requests that it has served.
    fn tally(&self) -> (u64, u64);
    /// The caller has a reference to the pool, so the blocks do not drop the last one.
    fn drain_into(&self, arena: &mut Arena<Allocation>);
    /// The same, unless the cache stays locked.
    fn try_drain_into(&self, arena: &mut Arena<Allocation>);
}

/// Keeps what is often written off the cache lines that every warm call reads.
#[repr(align(128))]
pub(super) struct StateLock(pub Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    pub arena: Arena<Allocation>,
    pub caches: Vec<Arc<dyn ThreadCache>>,
    pub queue: WaitQueue,
    /// Includes slabs that have left the arena and are not yet released.
    pub pinned: u64,
    pub parked: u64,
    /// One thread at a time pins or releases, outside the lock. Threads that miss together would
    /// otherwise pin a slab each.
    pub resizing: bool,
    /// The queue has met the limit, so until it is empty nobody else is served. A queue that only
    /// waits for a slab to be pinned turns nobody away.
    pub starved: bool,
    /// How many blocks were leaked, and the slabs that they lie in.
    pub lost_blocks: usize,
    pub lost_slabs: BTreeSet<SlabId>,
    /// The last handle is gone.
    pub closed: bool,
    /// The peaks and the counters. The other fields are worked out when asked for.
    pub tally: PoolStats,
}

pub(super) type Locked<'a> = MutexGuard<'a, State>;

impl State {
    /// The only way out of the arena for a block. A small one goes into a slab of large ones only
    /// `anywhere`, which is for when no slab can be pinned for it.
    fn take(&mut self, need: Need, anywhere: bool) -> Option<Span> {
        let span = if anywhere {
            self.arena.take_anywhere(need)?
        } else {
            self.arena.take(need)?
        };
        self.unmark(span);
        let peak = &mut self.tally.peak_used_bytes;
        *peak = (self.arena.taken_bytes() as usize).max(*peak);
        Some(span)
    }

    pub fn hit(&mut self, need: Need, anywhere: bool) -> Option<Span> {
        self.take(need, anywhere).inspect(|_| self.tally.hits += 1)
    }

    /// The block that the pool has tried to grow for. A failure to grow counts only without one.
    pub fn take_after(&mut self, grown: Result<()>, need: Need) -> Result<Option<Span>> {
        match self.take(need, true) {
            None => grown.map(|()| None),
            span => Ok(span),
        }
    }

    /// It makes a system call only while a `fork` is under way.
    fn unmark(&mut self, span: Span) {
        if let Some(pages) = self.arena.memory(span.slab).pages() {
            pages.copy_in_forks(span.start as usize..(span.start + span.bytes) as usize);
        }
    }
}
