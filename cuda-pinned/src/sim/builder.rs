//! The choice of machine.

#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Sim;
use super::calls::Simulator;
use super::machine::Machine;
use crate::device::Backend;

/// Describes a simulated machine.
///
/// ```
/// use cuda_pinned::sim::Sim;
///
/// let sim = Sim::builder().devices(2).pinned_limit(1 << 20).build();
/// let second = sim.device(1)?;
/// assert!(cuda_pinned::alloc::<u8>(&second, 2 << 20).is_err());
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SimBuilder {
    pub(super) devices: usize,
    pub(super) pinned_limit: usize,
    pub(super) device_memory: usize,
    pub(super) host_register: bool,
    pub(super) read_only_register: bool,
    pub(super) batch_copy: bool,
    pub(super) pageable_access: bool,
    pub(super) host_addresses: bool,
    pub(super) stalling_releases: bool,
}

impl Default for SimBuilder {
    fn default() -> Self {
        Self {
            devices: 1,
            pinned_limit: (1usize << 30).saturating_mul(1024),
            device_memory: (1usize << 30).saturating_mul(32),
            host_register: true,
            read_only_register: true,
            batch_copy: true,
            pageable_access: false,
            host_addresses: true,
            stalling_releases: false,
        }
    }
}

impl SimBuilder {
    /// The number of devices. The default is one.
    pub fn devices(mut self, count: usize) -> Self {
        self.devices = count;
        self
    }

    /// The most bytes that can be pinned at once, allocated and registered together. The default
    /// is 1 TiB.
    pub fn pinned_limit(mut self, bytes: usize) -> Self {
        self.pinned_limit = bytes;
        self
    }

    /// The memory of each device, which is taken from the host as it is used. The default is
    /// 32 GiB.
    pub fn device_memory(mut self, bytes: usize) -> Self {
        self.device_memory = bytes;
        self
    }

    /// Whether `cudaHostRegister` is supported. It is by default.
    pub fn host_register(mut self, supported: bool) -> Self {
        self.host_register = supported;
        self
    }

    /// Whether memory can be registered as read-only. It can by default.
    pub fn read_only_register(mut self, supported: bool) -> Self {
        self.read_only_register = supported;
        self
    }

    /// Whether the driver has the batch copy of CUDA 12.8. It has by default.
    pub fn batch_copy(mut self, supported: bool) -> Self {
        self.batch_copy = supported;
        self
    }

    /// Whether devices reach pageable memory directly, so that a copy of it outlasts the call
    /// that queued it. By default they do not.
    pub fn pageable_access(mut self, enabled: bool) -> Self {
        self.pageable_access = enabled;
        self
    }

    /// Whether devices reach registered memory at the host's addresses. By default they do; under
    /// WSL2 they do not. A kernel or a batch copy that is given the host's address then faults the
    /// device, and a closure cannot follow the device's.
    pub fn host_addresses(mut self, usable: bool) -> Self {
        self.host_addresses = usable;
        self
    }

    /// Whether freeing and unregistering wait for the device's streams, and make other threads'
    /// calls wait meanwhile, as hardware does. By default they do not, since CUDA does not
    /// promise it and the wait hides releases that come too early.
    pub fn stalling_releases(mut self, enabled: bool) -> Self {
        self.stalling_releases = enabled;
        self
    }

    /// Makes the machine.
    pub fn build(self) -> Sim {
        let machine = Machine::new(self);
        Sim {
            backend: Backend::new(Arc::new(Simulator(machine.clone()))),
            machine,
        }
    }
}
