//! The requests that wait for room, in the order in which they came.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::task::Waker;

use super::arena::{Need, Span};

use crate::error::Result;

pub(super) type Ticket = u64;

/// Where a slab is pinned, if the request needs one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pinning {
    Here,
    Elsewhere,
}

/// Wakers leave it only by being returned, so that none is run or dropped under the pool's lock.
#[derive(Default)]
pub(super) struct WaitQueue {
    next: Ticket,
    waiting: BTreeMap<Ticket, (Need, Option<Waker>, Pinning)>,
    /// What requests have been given, and have not yet collected.
    answers: BTreeMap<Ticket, Result<Span>>,
}

impl WaitQueue {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn head(&self) -> Option<(Ticket, Need)> {
        let (&ticket, &(need, ..)) = self.waiting.first_key_value()?;
        Some((ticket, need))
    }

    pub fn is_head(&self, ticket: Ticket) -> bool {
        self.head().is_some_and(|(head, _)| head == ticket)
    }

    /// Whether it is a task that has been polled, and has not been woken since.
    pub fn is_sleeping_task(&self, ticket: Ticket) -> bool {
        matches!(
            self.waiting.get(&ticket),
            Some((_, Some(_), Pinning::Elsewhere))
        )
    }

    pub fn join(&mut self, need: Need, pinning: Pinning) -> Ticket {
        self.next += 1;
        self.waiting.insert(self.next, (need, None, pinning));
        self.next
    }

    /// Returns the waker that is no longer wanted.
    #[must_use]
    pub fn swap_waker(&mut self, ticket: Ticket, waker: Option<Waker>) -> Option<Waker> {
        match self.waiting.get_mut(&ticket) {
            Some((_, slot, _)) => std::mem::replace(slot, waker),
            None => waker,
        }
    }

    #[must_use]
    pub fn answer(&mut self, ticket: Ticket, answer: Result<Span>) -> Option<Waker> {
        self.answers.insert(ticket, answer);
        self.leave(ticket)
    }

    pub fn collect(&mut self, ticket: Ticket) -> Option<Result<Span>> {
        self.answers.remove(&ticket)
    }

    #[must_use]
    pub fn leave(&mut self, ticket: Ticket) -> Option<Waker> {
        self.waiting.remove(&ticket)?.1
    }
}
