//! Where a device sees host memory, on a machine where that is not the host's address.

#![forbid(unsafe_code)]

use super::machine::State;
use super::memory::{Kind, Region};
use crate::runtime::RawContext;

/// Set in a device's address for registered memory, and in no address of the process.
const ALIAS: usize = 1 << (usize::BITS - 1);

/// The host's address for a device's.
pub(super) fn on_host(address: usize) -> usize {
    address & !ALIAS
}

impl State {
    /// The device's address for `address`, which lies in `region`.
    pub fn on_device(&self, region: &Region, address: usize) -> usize {
        match region.kind {
            Kind::Registered if !self.options.host_addresses => address | ALIAS,
            _ => address,
        }
    }

    /// Whether the device faults at `address` because it is not its own for that memory.
    pub fn is_misaddressed(&self, context: RawContext, address: usize) -> bool {
        let host = on_host(address);
        let region = self.memory.find(context, host);
        address != region.map_or(host, |region| self.on_device(region, host))
    }
}
