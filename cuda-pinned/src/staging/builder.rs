#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Stager;
use super::blocks::Blocks;
use super::resources::Resources;
use super::tuning::Tuning;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::AllocOptions;
use crate::os;
use crate::os::team::Cpus;

/// Half of it is kept for streams that are not busy, with two pages in each half.
const LEAST_PINNED: usize = 4 * os::SMALL_PAGE;

/// Sets up a [`Stager`].
#[derive(Clone, Debug)]
#[must_use]
pub struct StagerBuilder {
    device: Device,
    threads: Option<usize>,
    pinned_bytes: usize,
    options: AllocOptions,
    tuning: Tuning,
}

impl StagerBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            threads: None,
            pinned_bytes: 64 << 20,
            options: AllocOptions::new(),
            tuning: Tuning::default(),
        }
    }

    /// The most threads that work on one job, the caller's included: from 1 to 256. The default
    /// follows the CPUs that the building thread may use, up to 16.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// The most memory that the stager pins, whatever its jobs: at least 16 KiB, and 64 MiB by
    /// default.
    pub fn pinned_bytes(self, pinned_bytes: usize) -> Self {
        Self {
            pinned_bytes,
            ..self
        }
    }

    /// Places that memory on this NUMA node instead of the GPU's.
    pub fn numa_node(self, node: u32) -> Self {
        Self {
            options: self.options.numa_node(node),
            ..self
        }
    }

    /// Sets a constant of the tuned path. `None` if there is no such name.
    #[cfg(feature = "__tuning")]
    #[doc(hidden)]
    pub fn tune(mut self, name: &str, value: usize) -> Option<Self> {
        self.tuning.set(name, value)?;
        Some(self)
    }

    /// Pins the stager's memory. Its threads start with the first job that needs them.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a setting out of range, and otherwise as
    /// [`alloc`](crate::alloc).
    pub fn build(self) -> Result<Stager> {
        let refuse = |message| Error::new(ErrorKind::InvalidArgument, message);
        let (pinned, least) = (self.pinned_bytes, LEAST_PINNED);
        let threads = self.threads.unwrap_or_else(os::default_threads);
        if !(1..=os::THREAD_LIMIT).contains(&threads) {
            return Err(refuse(format!(
                "a stager takes 1 to {} threads, not {threads}",
                os::THREAD_LIMIT
            )));
        }
        if pinned < least {
            return Err(refuse(format!(
                "a stager needs {least} pinned bytes or more, not {pinned}"
            )));
        }
        let options = AllocOptions {
            wipe_on_fork: true,
            ..self.options.threads(threads)
        };
        let blocks = Blocks::new(&self.device, pinned, options)?;
        Ok(Stager(Arc::new(Resources {
            blocks,
            threads,
            cpus: Cpus::for_threads(threads),
            tuning: self.tuning,
        })))
    }
}
