//! What a pool's handles, blocks and waiters share, and the one lock over it.
//!
//! A thread cache's lock is taken alone or inside this one. Whoever makes room unlocks through
//! [`PoolCore::settle`], which passes that room on to the queue.
#![forbid(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::task::Waker;

use super::arena::{Need, Span};
use super::fork;
use super::sizing::Sizing;
use super::state::{Locked, State, StateLock};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AllocOptions, PoolId};
use crate::sync::{AtomicBool, Condvar, Mutex, contain, lock, unpoisoned};
use crate::transfer::reclaim_for_pool;

pub(super) struct PoolCore {
    pub this: Weak<Self>,
    pub device: Device,
    pub options: AllocOptions,
    pub sizing: Sizing,
    /// The most that one thread's cache holds.
    pub cache_bytes: u64,
    /// Thread caches neither give nor take. It is written under the pool's lock and read under a
    /// cache's, so whoever sets it and then empties a cache knows that the cache stays empty.
    bypass: AtomicBool,
    state: Arc<StateLock>,
    pub resized: Condvar,
}

impl Drop for PoolCore {
    fn drop(&mut self) {
        fork::withdraw(&self.state);
    }
}

/// What can be done for a block that no free range holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NextStep {
    Grow,
    AwaitResize,
    Full,
}

impl PoolCore {
    pub fn new(
        device: Device,
        options: AllocOptions,
        sizing: Sizing,
        cache_bytes: u64,
    ) -> Arc<Self> {
        let state = Arc::new(StateLock(Mutex::new(State::default())));
        fork::enroll(&state);
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            device,
            options,
            sizing,
            cache_bytes,
            bypass: AtomicBool::new(false),
            state,
            resized: Condvar::new(),
        })
    }

    pub fn id(&self) -> PoolId {
        PoolId(std::ptr::from_ref(self).addr())
    }

    /// The caller has seen that the process has not forked.
    pub fn lock(&self) -> Locked<'_> {
        lock(&self.state.0)
    }

    pub fn lock_unless_forked(&self) -> Option<Locked<'_>> {
        self.device.unless_forked(|| self.lock())
    }

    #[inline]
    pub fn bypasses_caches(&self) -> bool {
        self.bypass.load(Ordering::Relaxed)
    }

    pub fn reclaim(&self) {
        reclaim_for_pool(&self.device, self.id());
    }

    /// Empties every thread's cache. When it returns, no block that has been freed is in one.
    pub fn drain_caches(&self, state: &mut State) {
        self.bypass.store(true, Ordering::Relaxed);
        for cache in &state.caches {
            cache.drain_into(&mut state.arena);
        }
        self.update_bypass(state);
    }

    fn update_bypass(&self, state: &State) {
        let bypass = state.closed || state.queue.len() > 0;
        if self.bypasses_caches() != bypass {
            self.bypass.store(bypass, Ordering::Relaxed);
        }
    }

    /// How many idle bytes must be released before a slab for the block fits under the limit.
    pub fn shortfall(&self, state: &State, need: Need) -> u64 {
        let room = self.sizing.limit - state.pinned;
        self.sizing.least_slab(need).saturating_sub(room)
    }

    pub fn next_step(&self, state: &State, need: Need) -> NextStep {
        if state.resizing {
            NextStep::AwaitResize
        } else if self.shortfall(state, need) <= state.arena.idle_bytes() {
            NextStep::Grow
        } else {
            NextStep::Full
        }
    }

    /// A block for a request that is not in the queue, or `None` if it would have to wait: for
    /// room, or for a slab unless it `may_pin`.
    pub fn take(&self, need: Need, may_pin: bool) -> Result<Option<Span>> {
        if self.sizing.least_slab(need) > self.sizing.limit {
            return Err(self.too_large(need.bytes, need.align));
        }
        let mut state = self.lock();
        let mut reclaimed = false;
        while !state.starved {
            if reclaimed {
                self.drain_caches(&mut state);
            }
            let anywhere = reclaimed && self.shortfall(&state, need) > 0;
            if let Some(span) = state.hit(need, anywhere) {
                return Ok(Some(span));
            }
            if !reclaimed {
                drop(state);
                self.reclaim();
                (state, reclaimed) = (self.lock(), true);
                continue;
            }
            match self.next_step(&state, need) {
                NextStep::Grow if may_pin => {
                    state.resizing = true;
                    let (mut state, grown) = self.grow(state, need);
                    let span = state.take_after(grown, need);
                    self.settle(state);
                    return span;
                }
                NextStep::AwaitResize if may_pin => state = unpoisoned(self.resized.wait(state)),
                _ => break,
            }
        }
        Ok(None)
    }

    /// Serves the queue, unlocks, and then wakes and releases what that calls for.
    pub fn settle(&self, state: Locked<'_>) {
        self.settle_waking(state, Vec::new());
    }

    pub fn settle_waking(&self, mut state: Locked<'_>, mut wakers: Vec<Waker>) {
        while let Some((ticket, need)) = state.queue.head() {
            let at_limit = self.shortfall(&state, need) > 0;
            if let Some(span) = state.hit(need, at_limit) {
                wakers.extend(state.queue.answer(ticket, Ok(span)));
                continue;
            }
            // Also when idle slabs can make way: latecomers would put them to use first.
            state.starved |= at_limit;
            if self.next_step(&state, need) == NextStep::Grow {
                // A task may not be polled again until a request behind it has been served.
                if state.queue.is_sleeping_task(ticket) && self.grow_elsewhere(ticket, need) {
                    state.resizing = true;
                } else {
                    wakers.extend(state.queue.swap_waker(ticket, None));
                }
            }
            break;
        }
        state.starved &= state.queue.len() > 0;
        self.update_bypass(&state);
        let unwanted = if state.closed { u64::MAX } else { 0 };
        let slabs = state.arena.remove_idle(unwanted);
        drop(state);
        for waker in wakers {
            contain(|| waker.wake());
        }
        drop(slabs);
    }

    /// From now on each slab is released as soon as it is idle.
    pub fn close(&self) {
        let Some(mut state) = self.lock_unless_forked() else {
            return;
        };
        state.closed = true;
        self.drain_caches(&mut state);
        state.caches.clear();
        self.settle(state);
    }

    pub fn too_large(&self, bytes: u64, align: u64) -> Error {
        let limit = self.sizing.limit;
        let message = if bytes > limit {
            format!(
                "{bytes} bytes can never fit in a pool whose limit, in whole pages, is {limit}; \
                 raise the limit or ask for less"
            )
        } else {
            format!("the pool can never align {bytes} bytes to {align}; ask for less alignment")
        };
        Error::new(ErrorKind::TooLarge, message).with_bytes(bytes as usize)
    }

    /// Counts and describes a request that is turned away for lack of room.
    #[cold]
    pub fn refuse(&self, kind: ErrorKind, need: Need) -> Error {
        let mut state = self.lock();
        state.tally.refusals += 1;
        let (taken, parked, waiting) = (state.arena.taken_bytes(), state.parked, state.queue.len());
        drop(state);
        let when = match kind {
            ErrorKind::TimedOut => "had no room in time",
            _ => "has no room",
        };
        let message = format!(
            "the pool {when} for {} bytes in one piece: {taken} of {} are taken, {parked} of them \
             by dropped transfers, and {waiting} requests wait; free some buffers or wait for room",
            need.bytes, self.sizing.limit
        );
        Error::new(kind, message).with_bytes(need.bytes as usize)
    }
}
