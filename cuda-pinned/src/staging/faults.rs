//! Faulting in a download's new memory, well ahead of the copies into it.
//!
//! Each huge page goes to one thread: several that met in a page would each clear one.

use std::collections::VecDeque;

use crate::os::team::{TaskGroupId, Team};
use crate::os::{self, HUGE_PAGE};
use crate::runtime::Runtime;

/// How far the faults run ahead. The small pages at the ends of a range take a millisecond, in
/// which the bus carries about this much.
const AHEAD: usize = 64 << 20;

pub(super) struct Faults<'env> {
    runtime: &'env dyn Runtime,
    /// What has no task yet: each range's place in the job, its address and its length.
    ranges: VecDeque<(usize, usize, usize)>,
    /// The tasks that may not be done, each with the place in the job at which its page starts.
    posted: VecDeque<(usize, TaskGroupId)>,
}

impl<'env> Faults<'env> {
    /// `pieces` are the job's lengths, each with an address if that piece is new memory.
    pub fn new(
        runtime: &'env dyn Runtime,
        pieces: impl Iterator<Item = (usize, Option<usize>)>,
    ) -> Self {
        let (mut ranges, mut place) = (VecDeque::new(), 0usize);
        for (bytes, address) in pieces {
            ranges.extend(address.map(|address| (place, address, bytes)));
            place = place.saturating_add(bytes);
        }
        Self {
            runtime,
            ranges,
            posted: VecDeque::new(),
        }
    }

    /// Posts the faults for the job's bytes before `end`, and for some beyond.
    ///
    /// # Safety
    /// The ranges are valid and otherwise unused until the workers have left. Nothing is copied
    /// into them but what [`are_done`](Self::are_done) allows.
    pub unsafe fn post(&mut self, team: &mut Team<'env>, end: usize) {
        let (runtime, horizon) = (self.runtime, end.saturating_add(AHEAD));
        while let Some(&(place, address, bytes)) = self.ranges.front()
            && place < horizon
        {
            let page = bytes.min(HUGE_PAGE - address % HUGE_PAGE);
            self.ranges[0] = (place + page, address + page, bytes - page);
            if page == bytes {
                self.ranges.pop_front();
            }
            // SAFETY: the page lies in the caller's range, and in no other task of this kind.
            let fault = move |_| unsafe { os::fault_in(runtime, address, page, Some(1)) };
            self.posted.push_back((place, team.post(1, fault)));
        }
    }

    /// Whether the job's bytes before `end`, for which `post` was called, may be written.
    pub fn are_done(&mut self, team: &mut Team<'env>, end: usize) -> bool {
        while let Some(&(_, task)) = self.posted.front().filter(|&&(place, _)| place < end) {
            if !team.is_done(task) {
                return false;
            }
            self.posted.pop_front();
        }
        true
    }
}
