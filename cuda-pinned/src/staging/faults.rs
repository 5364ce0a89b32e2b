//! Faulting in a job's host memory, well ahead of its copies: a download's new memory, and an
//! upload's mapping of a file.
//!
//! Each huge page goes to one thread. Several that met in a page would each clear one, or wait for
//! the lock of one page table.

use std::collections::VecDeque;

use crate::os::team::{TaskGroupId, Team};
use crate::os::{self, HUGE_PAGE, SMALL_PAGES_STEP};
use crate::runtime::{Direction, Runtime};

/// How far the faults run ahead. One can take a millisecond, in which the bus carries this much.
const AHEAD: usize = 64 << 20;

pub(super) struct Faults<'env> {
    runtime: &'env dyn Runtime,
    direction: Direction,
    /// What has no task yet: each range's place in the job, its address and its length.
    ranges: VecDeque<(usize, usize, usize)>,
    /// The tasks that may not be done, each with the place in the job at which its page starts.
    posted: VecDeque<(usize, TaskGroupId)>,
}

impl<'env> Faults<'env> {
    /// `pieces` are the job's lengths, each with an address if that piece is to be faulted in.
    pub fn new(
        runtime: &'env dyn Runtime,
        direction: Direction,
        pieces: impl Iterator<Item = (usize, Option<usize>)>,
    ) -> Self {
        let (mut ranges, mut place) = (VecDeque::new(), 0usize);
        for (bytes, address) in pieces {
            ranges.extend(address.map(|address| (place, address, bytes)));
            place = place.saturating_add(bytes);
        }
        Self {
            runtime,
            direction,
            ranges,
            posted: VecDeque::new(),
        }
    }

    /// Posts the faults for the job's bytes before `end`, and for some beyond.
    ///
    /// # Safety
    /// The ranges are valid until the workers have left. An upload's are unwritten. A download's
    /// are otherwise unused, and nothing is copied into them but what
    /// [`are_done`](Self::are_done) allows.
    pub unsafe fn post(&mut self, team: &mut Team<'env>, end: usize) {
        let (runtime, horizon) = (self.runtime, end.saturating_add(AHEAD));
        let direction = self.direction;
        while let Some(&(place, address, bytes)) = self.ranges.front()
            && place < horizon
        {
            let mut page = bytes.min(HUGE_PAGE - address % HUGE_PAGE);
            if direction == Direction::Down && page < HUGE_PAGE {
                // The ends are small pages. On one thread each, they doubled the time for 6 MiB.
                page = page.min(SMALL_PAGES_STEP);
            }
            self.ranges[0] = (place + page, address + page, bytes - page);
            if page == bytes {
                self.ranges.pop_front();
            }
            // SAFETY: the page lies in the caller's range, and in no other task of this kind.
            let fault = move |_| unsafe {
                match direction {
                    Direction::Up => os::fault_in_to_read(address, page),
                    Direction::Down => os::fault_in(runtime, address, page, Some(1)),
                }
            };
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
