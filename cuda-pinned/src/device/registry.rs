//! The ranges that this library has pinned, so that a plain slice can be traced to its pin.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use std::thread::{self, ThreadId};

use crate::error::{Error, ErrorKind, Result};
use crate::os::backoff::Backoff;
use crate::sync::unpoisoned;

/// Work in flight that reads a region.
pub(crate) trait Reader: Send + Sync {
    fn has_finished(&self) -> bool;
    /// Fails if the work cannot be shown to have ended.
    fn wait_until_finished(&self) -> Result<()>;
}

/// One pinned range. Whoever enqueues work on it holds its `Arc` meanwhile, and no longer.
pub(crate) struct Region {
    pub start: usize,
    pub bytes: usize,
    pub ordinal: usize,
    pub portable: bool,
    pub read_only: bool,
    /// Where device `ordinal` sees `start`. Asked for on first use.
    pub device_address: OnceLock<usize>,
    /// `Some` if the memory can be reached without borrowing its pin, as through a clone of an
    /// `Arc<[T]>`. Borrows then prove nothing, so the pin waits for these before it goes.
    pub readers: Option<Mutex<Vec<Arc<dyn Reader>>>>,
    /// The thread of each [`Lease`].
    pub lessees: Mutex<Vec<ThreadId>>,
}

/// Keeps a shared region pinned while work on it is being enqueued.
pub(crate) struct Lease {
    pub region: Arc<Region>,
    thread: ThreadId,
}

impl Lease {
    pub fn new(region: &Arc<Region>) -> Self {
        let (region, thread) = (Arc::clone(region), thread::current().id());
        unpoisoned(region.lessees.lock()).push(thread);
        Self { region, thread }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut lessees = unpoisoned(self.region.lessees.lock());
        if let Some(at) = lessees.iter().position(|&thread| thread == self.thread) {
            lessees.swap_remove(at);
        }
    }
}

impl Region {
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        address >= self.start && address + bytes <= self.start + self.bytes
    }

    pub fn add_reader(&self, reader: Arc<dyn Reader>) {
        let Some(readers) = &self.readers else { return };
        let mut readers = unpoisoned(readers.lock());
        if readers.len() == readers.capacity() {
            readers.retain(|reader| !reader.has_finished());
            // Room for as many again keeps the pruning at a constant cost for each reader.
            let live = readers.len();
            readers.reserve(live);
        }
        readers.push(reader);
    }

    /// Waits until no work reads the region. It must have left the registry.
    pub fn wait_for_readers(self: &Arc<Self>) -> Result<()> {
        if self.readers.is_none() {
            return Ok(());
        }
        if unpoisoned(self.lessees.lock()).contains(&thread::current().id()) {
            let message =
                "the memory is lent to the call that is releasing it; release it afterwards";
            return Err(Error::new(ErrorKind::InvalidArgument, message).with_bytes(self.bytes));
        }
        let mut backoff = Backoff::new();
        while Arc::strong_count(self) > 1 {
            backoff.wait();
        }
        self.wait_for_known_readers()
    }

    /// Waits for the work that has been enqueued so far.
    pub fn wait_for_known_readers(&self) -> Result<()> {
        let Some(readers) = &self.readers else {
            return Ok(());
        };
        let readers = unpoisoned(readers.lock()).clone();
        readers
            .iter()
            .try_for_each(|reader| reader.wait_until_finished())
    }
}

#[derive(Default)]
pub(crate) struct Registry {
    regions: RwLock<BTreeMap<usize, Arc<Region>>>,
    gaps_begun: AtomicUsize,
    gaps_ended: AtomicUsize,
}

/// A time in which shared memory is pinned and not listed, because its pin is being made or
/// released. It looks like another library's then, though no borrow keeps it pinned.
pub(crate) struct Gap<'a>(&'a Registry);

impl Drop for Gap<'_> {
    fn drop(&mut self) {
        self.0.gaps_ended.fetch_add(1, SeqCst);
    }
}

impl Registry {
    pub fn gap(&self) -> Gap<'_> {
        self.gaps_begun.fetch_add(1, SeqCst);
        Gap(self)
    }

    /// Runs `look`, and says whether a [`Gap`] was open at any time meanwhile.
    pub fn watch_gaps<R>(&self, look: impl FnOnce() -> R) -> (R, bool) {
        let ended = self.gaps_ended.load(SeqCst);
        (look(), self.gaps_begun.load(SeqCst) != ended)
    }

    pub fn insert(&self, region: &Arc<Region>) {
        unpoisoned(self.regions.write()).insert(region.start, Arc::clone(region));
    }

    pub fn remove(&self, region: &Region) {
        unpoisoned(self.regions.write()).remove(&region.start);
    }

    /// The region that holds the byte at `address`.
    pub fn find(&self, address: usize) -> Option<Arc<Region>> {
        let regions = unpoisoned(self.regions.read());
        let (_, region) = regions.range(..=address).next_back()?;
        (address - region.start < region.bytes).then(|| Arc::clone(region))
    }
}
