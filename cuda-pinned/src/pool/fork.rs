//! Keeping a pool's free memory out of a `fork`, which copies every pinned page at once.
//!
//! Just before a `fork`, the free ranges are marked so that the child gets zeroes there, and just
//! after it the marks are removed. At other times a pool makes no call for this.
//!
//! No lock is held across the `fork`: another library's handler may be waiting for a thread that
//! uses the pool. Instead, whoever takes a block from a marked slab unmarks the block first.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::state::{State, StateLock};
use crate::memory::Allocation;
use crate::os::backoff::patiently;
use crate::os::{Lazy, process::around_forks};
use crate::sync::unpoisoned;

/// For all pools together. Each marked range adds up to two mappings, of the 65,530 that Linux
/// allows by default, and the child keeps them.
const MOST_RANGES: usize = 8192;

#[derive(Default)]
struct Pools {
    /// A pool takes itself out when it ends, so a handler never drops one.
    states: Mutex<Vec<Arc<StateLock>>>,
    forks_under_way: AtomicUsize,
}

/// A child has a list of its own, since the lock of its parent's may be held for ever.
static POOLS: Lazy<Pools> = Lazy::new();

pub(super) fn enroll(state: &Arc<StateLock>) {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if cfg!(loom) {
        return;
    }
    unpoisoned(POOLS.own(Pools::default).states.lock()).push(Arc::clone(state));
    if !WATCHING.swap(true, Ordering::Relaxed) {
        around_forks(before_fork, after_fork);
    }
}

pub(super) fn withdraw(state: &Arc<StateLock>) {
    if let Some(pools) = POOLS.made_here() {
        unpoisoned(pools.states.lock()).retain(|other| !Arc::ptr_eq(other, state));
    }
}

impl Pools {
    /// `visit` also hears how many pools are still to be visited, that one included.
    fn each(&self, mut visit: impl FnMut(&mut State, usize)) {
        let Some(states) = patiently(|| self.states.try_lock()) else {
            return;
        };
        for (index, state) in states.iter().enumerate() {
            if let Some(mut state) = patiently(|| state.0.try_lock()) {
                visit(&mut state, states.len() - index);
            }
        }
    }
}

extern "C" fn before_fork() {
    if let Some(pools) = POOLS.made_here() {
        pools.forks_under_way.fetch_add(1, Ordering::Relaxed);
        let mut left = MOST_RANGES;
        pools.each(|state, sharers| left -= state.mark_free_ranges(left / sharers));
    }
}

extern "C" fn after_fork() {
    if let Some(pools) = POOLS.made_here() {
        // The first pool may have been made since `before_fork` looked.
        let forks = &pools.forks_under_way;
        _ = forks.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
        pools.each(|state, _| {
            if forks.load(Ordering::Relaxed) == 0 {
                let slabs = state.arena.memories().filter_map(Allocation::pages);
                slabs.for_each(|pages| pages.copy_all_in_forks());
            }
        });
    }
}

impl State {
    /// Marks the longest ones, `most` at most, and returns how many.
    fn mark_free_ranges(&mut self, most: usize) -> usize {
        // A block that stayed in a cache could be handed out without the pool's lock. Nobody is
        // owed these: while requests wait, every cache is empty.
        for cache in &self.caches {
            cache.try_drain_into(&mut self.arena);
        }
        let ranges = self.arena.longest_free(most);
        let count = ranges.len();
        for (slab, range) in ranges {
            if let Some(pages) = self.arena.memory(slab).pages() {
                // SAFETY: the range is free, and every block that leaves the arena is unmarked.
                unsafe { pages.skip_in_forks(range.start as usize..range.end as usize) };
            }
        }
        count
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::{Pool, sim::Sim};

    #[test]
    fn a_fork_goes_on_though_its_thread_holds_the_pools_lock() {
        let builder = Pool::builder(&Sim::new().device(0).unwrap());
        let pool = builder.build().unwrap();
        drop(pool.alloc::<u8>(256).unwrap());
        let held = pool.0.0.lock();
        before_fork();
        assert_eq!(held.arena.taken_bytes(), 256);
        drop(held);
        after_fork();
    }
}
