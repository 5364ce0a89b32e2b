//! What a pool tells of itself: its numbers and its slabs.
#![forbid(unsafe_code)]

use std::ptr;
use std::sync::Arc;

use super::arena::SlabId;
use super::core::PoolCore;
use super::state::PoolStats;
use crate::trace::impl_debug;

/// One slab of a pool, from [`Pool::regions`](super::Pool::regions).
///
/// While this value lives, the slab stays mapped and pinned at its address, even through a trim or
/// the end of the pool. Keep it for as long as another library has the range registered.
///
/// It gives no right to the bytes: those belong to the buffers that lie there.
pub struct PoolRegion {
    pool: Arc<PoolCore>,
    slab: SlabId,
    start: usize,
    bytes: usize,
}

impl PoolRegion {
    /// The slab's first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start)
    }

    /// The slab's length.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many bytes into the slab `values` start, if they lie within it.
    pub fn offset_of<T>(&self, values: &[T]) -> Option<usize> {
        let offset = values.as_ptr().addr().checked_sub(self.start)?;
        (offset < self.bytes && size_of_val(values) <= self.bytes - offset).then_some(offset)
    }
}

impl Drop for PoolRegion {
    fn drop(&mut self) {
        if let Some(mut state) = self.pool.lock_unless_forked() {
            state.arena.let_go(self.slab);
            self.pool.settle(state);
        }
    }
}

impl_debug!([] PoolRegion, |this| PoolRegion { ptr: this.as_ptr(), bytes: this.bytes });

impl PoolCore {
    pub(super) fn stats(&self) -> PoolStats {
        let state = self.lock();
        let tallies = state.caches.iter().map(|cache| cache.tally());
        let (cached, hits) = tallies.fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
        // A block that moves between two threads' caches meanwhile can be counted in both.
        let used = (state.arena.taken_bytes() - state.parked).saturating_sub(cached);
        PoolStats {
            limit_bytes: self.sizing.limit as usize,
            pinned_bytes: state.pinned as usize,
            used_bytes: used as usize,
            parked_bytes: state.parked as usize,
            cached_bytes: cached as usize,
            slabs: state.arena.slab_count(),
            waiting: state.queue.len(),
            hits: state.tally.hits + hits,
            ..state.tally
        }
    }

    pub(super) fn regions(self: &Arc<Self>) -> Vec<PoolRegion> {
        let mut state = self.lock();
        let slabs: Vec<_> = state.arena.slabs().collect();
        let held = slabs.into_iter().map(|(slab, start, bytes)| {
            state.arena.hold(slab);
            PoolRegion {
                pool: Arc::clone(self),
                slab,
                start: start as usize,
                bytes: bytes as usize,
            }
        });
        held.collect()
    }
}
