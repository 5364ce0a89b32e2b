//! A request's time in the queue, for a thread or for a task.
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

use super::arena::{Need, Span};
use super::core::{NextStep, PoolCore};
use super::queue::{Pinning, Ticket};
use crate::error::{Error, ErrorKind, Result};
use crate::os::process::unless_exiting;
use crate::sync::{Condvar, Mutex, lock, unpoisoned};
use crate::transfer::PoolWait;

/// A place in the queue. Dropping it passes on its turn, and the block if it had been given one.
pub(super) struct QueueEntry<'a> {
    pool: &'a Arc<PoolCore>,
    ticket: Ticket,
    need: Need,
    pinning: Pinning,
    watch: PoolWait,
}

impl<'a> QueueEntry<'a> {
    pub fn join(pool: &'a Arc<PoolCore>, need: Need, pinning: Pinning) -> Self {
        let mut state = pool.lock();
        let ticket = state.queue.join(need, pinning);
        if state.queue.len() == 1 {
            pool.drain_caches(&mut state);
        }
        pool.settle(state);
        Self {
            pool,
            ticket,
            need,
            pinning,
            watch: PoolWait::new(&pool.device, pool.id()),
        }
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Result<Span>> {
        let Self {
            pool,
            ticket,
            need,
            pinning,
            ..
        } = *self;
        loop {
            let kept = waker.clone();
            let mut state = pool.lock();
            let replaced = state.queue.swap_waker(ticket, Some(kept));
            let answer = state.queue.collect(ticket);
            let grows =
                state.queue.is_head(ticket) && pool.next_step(&state, need) == NextStep::Grow;
            state.resizing |= grows;
            drop(state);
            let pinned_here =
                grows && !(pinning == Pinning::Elsewhere && pool.grow_elsewhere(ticket, need));
            if pinned_here {
                pool.grow_for(ticket, need);
            }
            // Only now: its destructor is a user's code, and may wait for this very resize.
            drop(replaced);
            if !pinned_here {
                if answer.is_none() {
                    self.watch.arm(waker, pinning == Pinning::Here);
                }
                return answer.map_or(Poll::Pending, Poll::Ready);
            }
        }
    }

    /// `None` if the deadline comes first.
    pub fn block_until(self, deadline: Option<Instant>) -> Option<Result<Span>> {
        let signal = Arc::new(Signal::default());
        let waker = Waker::from(Arc::clone(&signal));
        loop {
            if let Poll::Ready(answer) = self.poll(&waker) {
                return Some(answer);
            }
            if deadline.is_some_and(|at| Instant::now() >= at) || !signal.wait(deadline) {
                return None;
            }
        }
    }
}

impl Drop for QueueEntry<'_> {
    fn drop(&mut self) {
        let Some(mut state) = self.pool.lock_unless_forked() else {
            return;
        };
        let waker = state.queue.leave(self.ticket);
        if let Some(Ok(span)) = state.queue.collect(self.ticket) {
            state.arena.give_back(span);
        }
        self.pool.settle(state);
        drop(waker);
    }
}

impl PoolCore {
    /// Starts a thread for [`grow_for`](Self::grow_for), if the system allows one.
    pub fn grow_elsewhere(&self, ticket: Ticket, need: Need) -> bool {
        let pool = self.this.upgrade().expect("the caller has the pool");
        let grow = move || _ = unless_exiting(move || pool.grow_for(ticket, need));
        crate::os::background::spawn(self.device.runtime(), "cuda-pinned-grow", grow).is_ok()
    }

    /// Pins a slab for the head of the queue, which has set `resizing` and may since have left.
    fn grow_for(&self, ticket: Ticket, need: Need) {
        let (mut state, grown) = self.grow(self.lock(), need);
        let mut wakers = Vec::new();
        if state.queue.is_head(ticket)
            && let Some(answer) = state.take_after(grown, need).transpose()
        {
            wakers.extend(state.queue.answer(ticket, answer));
        }
        self.settle_waking(state, wakers);
    }

    pub fn cancel_waits(&self) {
        let mut state = self.lock();
        let mut wakers = Vec::new();
        while let Some((ticket, need)) = state.queue.head() {
            let message = format!("the wait for {} bytes of a pool was cancelled", need.bytes);
            let error = Error::new(ErrorKind::Cancelled, message).with_bytes(need.bytes as usize);
            wakers.extend(state.queue.answer(ticket, Err(error)));
        }
        self.settle_waking(state, wakers);
    }
}

/// Wakes a blocked thread.
#[derive(Default)]
struct Signal {
    raised: Mutex<bool>,
    changed: Condvar,
}

impl Signal {
    /// Whether it was raised before the deadline. It is lowered again.
    fn wait(&self, deadline: Option<Instant>) -> bool {
        let mut raised = lock(&self.raised);
        while !std::mem::take(&mut *raised) {
            raised = match deadline.map(|at| at.saturating_duration_since(Instant::now())) {
                Some(left) if left.is_zero() => return false,
                Some(left) => unpoisoned(self.changed.wait_timeout(raised, left)).0,
                None => unpoisoned(self.changed.wait(raised)),
            };
        }
        true
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        *lock(&self.raised) = true;
        self.changed.notify_one();
    }
}
