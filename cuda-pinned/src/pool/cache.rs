//! Each thread's recently freed blocks.
//!
//! A cache keeps whole boxes, so a warm call neither allocates nor counts references, and writes
//! nothing that another thread reads. Its lock is contended only when the pool empties it.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use super::arena::{Arena, Need};
use super::block::Block;
use super::core::PoolCore;
use super::state::ThreadCache;
use crate::memory::Allocation;
use crate::os::backoff::patiently;
use crate::sync::{Mutex, lock};

/// Few enough to search one by one.
const MOST_BLOCKS: usize = 32;

#[repr(align(128))]
struct Cache(Mutex<Contents>);

struct Contents {
    /// Oldest first, each beside its length so that a search follows no pointer.
    blocks: VecDeque<(u64, Box<Block>)>,
    bytes: u64,
    hits: u64,
}

impl ThreadCache for Cache {
    fn tally(&self) -> (u64, u64) {
        let contents = lock(&self.0);
        (contents.bytes, contents.hits)
    }

    fn drain_into(&self, arena: &mut Arena<Allocation>) {
        lock(&self.0).drain_into(arena);
    }

    fn try_drain_into(&self, arena: &mut Arena<Allocation>) {
        if let Some(mut contents) = patiently(|| self.0.try_lock()) {
            contents.drain_into(arena);
        }
    }
}

impl Contents {
    fn drain_into<M>(&mut self, arena: &mut Arena<M>) {
        self.bytes = 0;
        for (_, block) in self.blocks.drain(..) {
            arena.give_back(block.span);
        }
    }
}

/// This thread's cache for one pool. The weak reference keeps the pool's address from reuse.
struct Entry {
    pool: Weak<PoolCore>,
    cache: Arc<Cache>,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else {
            return;
        };
        let Some(mut state) = pool.lock_unless_forked() else {
            return;
        };
        // Nobody is owed these blocks: while requests wait, every cache is empty.
        self.cache.drain_into(&mut state.arena);
        state.tally.hits += self.cache.tally().1;
        let own = Arc::as_ptr(&self.cache);
        state
            .caches
            .retain(|cache| !std::ptr::addr_eq(Arc::as_ptr(cache), own));
    }
}

#[cfg(not(loom))]
thread_local!(static ENTRIES: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) });
#[cfg(loom)]
loom::thread_local!(static ENTRIES: RefCell<Vec<Entry>> = RefCell::new(Vec::new()));

#[inline]
fn position(entries: &[Entry], pool: &Arc<PoolCore>) -> Option<usize> {
    entries
        .iter()
        .position(|entry| entry.pool.as_ptr() == Arc::as_ptr(pool))
}

#[cold]
fn add_entry(entries: &mut Vec<Entry>, pool: &Arc<PoolCore>) -> usize {
    entries.retain(|entry| entry.pool.strong_count() > 0);
    let cache = Arc::new(Cache(Mutex::new(Contents {
        blocks: VecDeque::with_capacity(MOST_BLOCKS),
        bytes: 0,
        hits: 0,
    })));
    pool.lock().caches.push(cache.clone());
    let pool = Arc::downgrade(pool);
    entries.push(Entry { pool, cache });
    entries.len() - 1
}

/// The block of this very size that the thread freed last.
#[inline]
pub(super) fn take(pool: &Arc<PoolCore>, need: Need) -> Option<Box<Block>> {
    let search = |entries: &RefCell<Vec<Entry>>| {
        let entries = entries.borrow();
        let mut contents = lock(&entries[position(&entries, pool)?].cache.0);
        let at = contents.blocks.iter().rposition(|(bytes, block)| {
            *bytes == need.bytes && block.span.start & (need.align - 1) == 0
        })?;
        contents.bytes -= need.bytes;
        contents.hits += 1;
        contents.blocks.remove(at).map(|(_, block)| block)
    };
    ENTRIES.try_with(search).ok()?
}

/// Keeps a block on this thread, or else returns it to the arena.
#[inline]
pub(super) fn put(block: Box<Block>) {
    let (bytes, most) = (block.span.bytes, block.pool.cache_bytes);
    let mut homeless = Some(block);
    let mut evicted = Vec::new();
    if bytes <= most {
        _ = ENTRIES.try_with(|entries| {
            let mut entries = entries.borrow_mut();
            let pool = &homeless.as_ref()?.pool;
            let at = position(&entries, pool).unwrap_or_else(|| add_entry(&mut entries, pool));
            let mut contents = lock(&entries[at].cache.0);
            if pool.bypasses_caches() {
                return None;
            }
            let block = homeless.take()?;
            while contents.blocks.len() == MOST_BLOCKS || contents.bytes + bytes > most {
                let (length, oldest) = contents.blocks.pop_front()?;
                contents.bytes -= length;
                // One eviction is the rule, and needs no vector.
                evicted.extend(homeless.replace(oldest));
            }
            contents.bytes += bytes;
            contents.blocks.push_back((bytes, block));
            Some(())
        });
    }
    if let Some(block) = homeless {
        block.give_back();
        evicted.into_iter().for_each(|block| block.give_back());
    }
}
