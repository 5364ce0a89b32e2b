//! One runtime and its devices: the process has one for CUDA, and each simulator is another.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::leases::Leases;
use super::orphans::Orphans;
use super::registry::Registry;
use super::{Device, Extensions, Handle, State};
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::os::{self, Lazy, process::Generation};
use crate::runtime::cudart::Cudart;
use crate::runtime::{Runtime, Status};
use crate::sync::unpoisoned;

pub(crate) struct Backend {
    runtime: Arc<dyn Runtime>,
    pub generation: Generation,
    devices: Mutex<BTreeMap<usize, Arc<State>>>,
    pub registry: Registry,
    pub leases: Leases,
    pub(super) orphans: Orphans,
    pub extensions: Extensions,
}

impl Backend {
    pub fn new(runtime: Arc<dyn Runtime>) -> Arc<Self> {
        Arc::new(Self {
            runtime,
            generation: Generation::current(),
            devices: Mutex::default(),
            registry: Registry::default(),
            leases: Leases::default(),
            orphans: Orphans::default(),
            extensions: Extensions::default(),
        })
    }

    pub(super) fn real() -> Result<Arc<Self>> {
        static REAL: Lazy<Mutex<Option<Arc<Backend>>>> = Lazy::new();
        let (starter, real) = REAL.inherited(Mutex::default);
        starter.refuse_if_forked()?;
        let mut real = unpoisoned(real.lock());
        if let Some(backend) = &*real {
            return Ok(Arc::clone(backend));
        }
        let cudart = Cudart::load().map_err(|tried| Error::new(ErrorKind::NotInstalled, tried))?;
        Ok(Arc::clone(real.insert(Self::new(Arc::new(cudart)))))
    }

    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    /// Names a failure, and takes it out of the thread's last error, where another library would
    /// find it later.
    pub(super) fn check<T>(&self, call: &'static str, status: Status<T>) -> Result<T> {
        status.map_err(|code| {
            self.runtime.clear_last_error();
            Error::from_cuda(call, code)
        })
    }

    pub fn device_count(&self) -> Result<usize> {
        self.generation.refuse_if_forked()?;
        self.check("cudaGetDeviceCount", self.runtime.device_count())
    }

    pub fn open(self: &Arc<Self>, ordinal: usize) -> Result<Device> {
        self.generation.refuse_if_forked()?;
        let mut devices = unpoisoned(self.devices.lock());
        let state = match devices.get(&ordinal) {
            Some(state) => Arc::clone(state),
            None => Arc::new(self.start(ordinal)?),
        };
        devices.insert(ordinal, Arc::clone(&state));
        drop(devices);
        let device = self.handle(state);
        match device.unregister_orphans() {
            Err(error) if !error.ends_all_work() => Err(error),
            _ => Ok(device),
        }
    }

    /// The devices that have been opened.
    pub fn opened(self: &Arc<Self>) -> Vec<Device> {
        unpoisoned(self.devices.lock())
            .values()
            .map(|state| self.handle(Arc::clone(state)))
            .collect()
    }

    fn handle(self: &Arc<Self>, state: Arc<State>) -> Device {
        Device(Arc::new(Handle {
            backend: Arc::clone(self),
            state,
        }))
    }

    fn start(&self, ordinal: usize) -> Result<State> {
        if ordinal >= self.device_count()? {
            return Err(Error::from_cuda("cuDeviceGet", CudaError::InvalidDevice));
        }
        let properties = self.check("cudaDeviceGetAttribute", self.runtime.properties(ordinal))?;
        let context = self.runtime.retain_primary_context(ordinal);
        let context = self.check("cuDevicePrimaryCtxRetain", context)?;
        os::process::watch_exit();
        Ok(State {
            ordinal,
            context,
            numa_node: os::node_of_pci_device(&properties.pci_address),
            properties,
            versions: self.runtime.versions(),
            spare_events: Default::default(),
            extensions: Extensions::default(),
            leaked_bytes: Default::default(),
            drop_hook: Mutex::default(),
        })
    }
}
