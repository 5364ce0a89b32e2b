//! What a device and its host can do.
#![forbid(unsafe_code)]

use std::path::PathBuf;

use super::Device;
use crate::os;

/// Facts about a GPU and the CUDA that drives it, from [`Device::info`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// The PCI address, as in `0000:3b:00.0`. Empty if there is none.
    pub pci_address: String,
    /// The size of its memory.
    pub total_bytes: usize,
    /// The NUMA node that it is attached to, where the system says.
    pub numa_node: Option<u32>,
    /// Whether existing host memory can be registered.
    pub can_register: bool,
    /// Whether it can be registered read-only, which read-only mappings need.
    pub can_register_read_only: bool,
    /// Whether this is a simulated device.
    pub simulated: bool,
    /// The major and minor version of libcudart.
    pub runtime_version: (u32, u32),
    /// The newest CUDA version that the driver supports.
    pub driver_version: (u32, u32),
    /// The libcudart that was loaded. `None` if it is linked or simulated.
    pub library: Option<PathBuf>,
}

impl Device {
    /// Facts about this GPU. It makes no CUDA call.
    pub fn info(&self) -> DeviceInfo {
        let (properties, versions) = (self.properties().clone(), self.0.state.versions.clone());
        let split = |version: u32| (version / 1000, version % 1000 / 10);
        DeviceInfo {
            name: properties.name,
            pci_address: properties.pci_address,
            total_bytes: properties.total_memory,
            numa_node: self.numa_node(),
            can_register: properties.can_register,
            can_register_read_only: properties.can_register_read_only,
            simulated: self.runtime().is_simulated(),
            runtime_version: split(versions.runtime),
            driver_version: split(versions.driver),
            library: versions.library,
        }
    }
}

/// What limits pinning on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostInfo {
    /// How much more memory can be pinned, where the system says.
    pub available_bytes: Option<usize>,
    /// In words, the limit behind [`available_bytes`](Self::available_bytes).
    pub limited_by: Option<&'static str>,
    /// Whether large buffers get transparent huge pages, which makes pinning faster.
    pub huge_pages: bool,
    /// The threads that touch and copy by default: the usable CPUs, up to 16.
    pub threads: usize,
}

impl HostInfo {
    /// Reads the limits as they are now. It needs no GPU.
    pub fn read() -> Self {
        let room = os::available_memory();
        Self {
            available_bytes: room.map(|room| room.bytes),
            limited_by: room.map(|room| room.limit),
            huge_pages: os::huge_pages_enabled(),
            threads: os::default_threads(),
        }
    }
}
