//! Keeps a pin of shared memory from going while work reads it.
//!
//! Shared memory can be reached without borrowing its pin, as through a clone of an `Arc<[T]>`, and
//! another thread can pin it at any moment. So work takes a lease on the address that it reads,
//! pinned or not, and whoever unpins shared memory waits for the leases within it.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::thread::{self, ThreadId};

use super::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::os::backoff::{Backoff, LONGEST_SLEEP};
use crate::sync::unpoisoned;

/// Work in flight that reads host memory.
pub(crate) trait Reader: Send + Sync {
    fn has_finished(&self) -> bool;

    /// Fails if the work cannot be shown to have ended.
    fn wait_until_finished(&self) -> Result<()>;
}

/// Work whose end will never be known, and why.
impl Reader for Error {
    fn has_finished(&self) -> bool {
        false
    }

    fn wait_until_finished(&self) -> Result<()> {
        Err(self.clone())
    }
}

struct Lessee {
    thread: ThreadId,
    /// Unset while the work is being enqueued. `None` if nothing was left in flight.
    work: OnceLock<Option<Arc<dyn Reader>>>,
}

impl Lessee {
    fn has_finished(&self) -> bool {
        let work = self.work.get();
        work.is_some_and(|work| work.as_ref().is_none_or(|work| work.has_finished()))
    }

    fn wait_until_finished(&self) -> Result<()> {
        if self.work.get().is_none() && self.thread == thread::current().id() {
            let message =
                "the memory is lent to the call that is releasing it; release it afterwards";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let work = self.work.wait().as_ref();
        work.map_or(Ok(()), |work| work.wait_until_finished())
    }
}

/// The addresses that one submission reads. Drop it only once its work has ended.
pub(crate) struct Lease {
    device: Device,
    lessee: Arc<Lessee>,
    addresses: Vec<usize>,
}

impl Lease {
    pub fn new(device: &Device) -> Self {
        let lessee = Lessee {
            thread: thread::current().id(),
            work: OnceLock::new(),
        };
        Self {
            device: device.clone(),
            lessee: Arc::new(lessee),
            addresses: Vec::new(),
        }
    }

    /// From now on, no pin that holds `address` goes. It waits out one that is coming, and one
    /// that is going unless this lease holds it already.
    pub fn add(&mut self, address: usize) {
        let leases = &self.device.backend().leases;
        // A pin that is going waits for its lessees, so they must be able to finish.
        let holds = |range: &Range<usize>| self.addresses.iter().rev().any(|a| range.contains(a));
        let bars = |(range, change): &(Range<usize>, Change)| {
            range.contains(&address) && (*change == Change::Coming || !holds(range))
        };
        let is_closed = |state: &mut State| state.closed.iter().any(bars);
        let state = unpoisoned(leases.state.lock());
        let mut state = unpoisoned(leases.reopened.wait_while(state, is_closed));
        let lessee = Arc::clone(&self.lessee);
        if state.taken.insert(self.key(address), lessee).is_none() {
            self.addresses.push(address);
        }
    }

    /// Says that all of the work has been enqueued.
    pub fn enqueued(&self, work: Arc<dyn Reader>) {
        _ = self.lessee.work.set(Some(work));
    }

    pub fn has_finished(&self) -> bool {
        self.lessee.has_finished()
    }

    fn key(&self, address: usize) -> (usize, usize) {
        (address, Arc::as_ptr(&self.lessee).addr())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let leases = &self.device.backend().leases;
        self.device.unless_forked(|| self.lessee.work.set(None));
        let Some(mut state) = self.device.lock_unless_forked(&leases.state) else {
            return;
        };
        for &address in &self.addresses {
            state.taken.remove(&self.key(address));
        }
    }
}

/// What is happening to the pin of a closed range.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Coming,
    Going,
}

#[derive(Default)]
struct State {
    /// By address, and then by lessee.
    taken: BTreeMap<(usize, usize), Arc<Lessee>>,
    closed: Vec<(Range<usize>, Change)>,
}

#[derive(Default)]
pub(crate) struct Leases {
    state: Mutex<State>,
    reopened: Condvar,
}

impl Leases {
    /// Waits until no work reads `range`, and keeps new work waiting while the result lives.
    ///
    /// Left open, the range might never fall quiet. Kept closed, it might hold up a thread that a
    /// lessee is waiting for. So it is closed for a while, and each time for twice as long.
    pub fn vacate(&self, range: Range<usize>) -> Result<Closed<'_>> {
        let mut patience = LONGEST_SLEEP;
        loop {
            for lessee in self.within(&range) {
                lessee.wait_until_finished()?;
            }
            let closed = self.close(range.clone(), Change::Going);
            let (mut late, mut backoff) = (self.within(&range), Backoff::new());
            loop {
                while late.pop_if(|lessee| lessee.has_finished()).is_some() {}
                if late.is_empty() {
                    return Ok(closed);
                } else if backoff.waited() > patience {
                    break;
                }
                backoff.wait();
            }
            patience = patience.saturating_mul(2);
        }
    }

    /// Has [`Lease::add`] wait for addresses within `range` while the result lives.
    pub fn close(&self, range: Range<usize>, change: Change) -> Closed<'_> {
        let entry = (range, change);
        unpoisoned(self.state.lock()).closed.push(entry.clone());
        Closed(self, entry)
    }

    fn within(&self, range: &Range<usize>) -> Vec<Arc<Lessee>> {
        let state = unpoisoned(self.state.lock());
        let taken = state.taken.range((range.start, 0)..(range.end, 0));
        taken.map(|(_, lessee)| Arc::clone(lessee)).collect()
    }
}

/// A range whose pin is coming or going.
pub(crate) struct Closed<'a>(&'a Leases, (Range<usize>, Change));

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        let mut state = unpoisoned(self.0.state.lock());
        if let Some(at) = state.closed.iter().position(|entry| *entry == self.1) {
            state.closed.swap_remove(at);
        }
        self.0.reopened.notify_all();
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_second_look_waits_for_a_range_that_was_closed_since_the_lease() {
        let device = crate::sim::Sim::new().device(0).unwrap();
        let mut lease = Lease::new(&device);
        lease.add(100);
        let closed = device.backend().leases.close(50..150, Change::Coming);
        lease.add(150);
        let looking = thread::spawn(move || lease.add(100));
        thread::sleep(Duration::from_millis(30));
        assert!(!looking.is_finished());
        drop(closed);
        looking.join().unwrap();
    }

    #[test]
    fn a_pin_that_is_going_holds_up_new_lessees_and_not_its_own() {
        let device = crate::sim::Sim::new().device(0).unwrap();
        let (mut own, mut new) = (Lease::new(&device), Lease::new(&device));
        own.add(100);
        new.add(150);
        let closed = device.backend().leases.close(50..150, Change::Going);
        let (done, added) = std::sync::mpsc::channel();
        for (name, mut lease) in [("new", new), ("own", own)] {
            let done = done.clone();
            thread::spawn(move || {
                lease.add(101);
                done.send(name)
            });
        }
        assert_eq!(added.recv_timeout(Duration::from_secs(10)), Ok("own"));
        assert!(added.recv_timeout(Duration::from_millis(30)).is_err());
        drop(closed);
        assert_eq!(added.recv(), Ok("new"));
    }
}
