//! Pins whose own context was lost.
//!
//! Other devices still know such a range, and so does one that is opened later. Once its addresses
//! were reused, their copies would succeed and use the old pages. So the first live device
//! releases it. If none is open, owned memory is leaked, and a borrowed range waits here for one.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::Device;
use crate::error::{Error, Result};
use crate::runtime::Location;
use crate::sync::unpoisoned;

/// The size of each, by its start. The lock is held while one is unregistered, so that no device is
/// handed out before that has ended. Only opening a device waits for it.
#[derive(Default)]
pub(super) struct Orphans(Mutex<BTreeMap<usize, usize>>);

impl Device {
    /// Gives up a registration of this device, whose context is lost. After a success no device
    /// that is open, or is opened later, knows the range.
    ///
    /// # Safety
    /// The caller owns the registration, and no work in flight uses it.
    pub(crate) unsafe fn orphan(&self, start: usize, bytes: usize) -> Result<()> {
        unpoisoned(self.backend().orphans.0.lock()).insert(start, bytes);
        self.through_a_survivor(Device::unregister_orphans)
            .unwrap_or(Ok(()))
    }

    /// Runs `release` on the other open devices in turn, until one is live. `None` if none is.
    pub(crate) fn through_a_survivor(
        &self,
        release: impl FnMut(&Device) -> Result<()>,
    ) -> Option<Result<()>> {
        let opened = self.backend().opened();
        let mut results = opened.iter().filter(|&other| other != self).map(release);
        results.find(|result| !result.as_ref().is_err_and(Error::ends_all_work))
    }

    /// After a failure the rest wait for the next device.
    pub(super) fn unregister_orphans(&self) -> Result<()> {
        let mut orphans = unpoisoned(self.backend().orphans.0.lock());
        while let Some((&start, &bytes)) = orphans.first_key_value() {
            self.unregister_orphan(start, bytes)
                .map_err(|error| error.at("a lost GPU left memory registered".into()))?;
            orphans.remove(&start);
        }
        Ok(())
    }

    fn unregister_orphan(&self, start: usize, bytes: usize) -> Result<()> {
        let cuda = self.enter()?;
        let found = cuda.call("cudaPointerGetAttributes", |rt| rt.locate(start))?;
        // If the driver has dropped it, another library may have pinned these addresses since.
        if !matches!(found, Location::Pinned { .. })
            || cuda.call("cuPointerGetAttribute", |rt| rt.extent(start))?.1 != bytes
        {
            return Ok(());
        }
        // SAFETY: the caller of `orphan` gave this registration up, with no work on it.
        cuda.call_for("cudaHostUnregister", bytes, |rt| unsafe {
            rt.host_unregister(start)
        })
    }
}
