//! The ranges that this library has pinned, so that a plain slice can be traced to its pin.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, RwLock};

use super::Parts;
use crate::sync::unpoisoned;

/// One pinned range.
pub(crate) struct Region {
    pub start: usize,
    pub bytes: usize,
    pub ordinal: usize,
    pub portable: bool,
    pub read_only: bool,
    /// Where device `ordinal` sees `start`. Asked for on first use.
    pub device_address: OnceLock<usize>,
    /// Whether the memory can be reached without borrowing its pin; see [`leases`](super::leases).
    pub shared: bool,
    /// The memory that this is one of several parts of.
    pub parts: Option<Parts>,
}

#[derive(Default)]
pub(crate) struct Registry {
    regions: RwLock<BTreeMap<usize, Arc<Region>>>,
    has_had_seams: AtomicBool,
}

impl Registry {
    /// Until then, no copy needs to look for one.
    #[inline]
    pub fn has_had_seams(&self) -> bool {
        // Whoever has memory with seams got it after the store.
        self.has_had_seams.load(Ordering::Relaxed)
    }

    pub fn insert(&self, region: &Arc<Region>) {
        if region.parts.is_some() {
            self.has_had_seams.store(true, Ordering::Relaxed);
        }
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
