//! What higher layers keep with a driver or a device.
#![forbid(unsafe_code)]

use std::any::Any;
use std::sync::{Arc, OnceLock, RwLock};

use super::{Backend, Device};
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::sync::unpoisoned;

/// One value of each type, so that a higher layer can keep state with a driver or a device
/// which knows nothing of it.
#[derive(Default)]
pub(crate) struct Extensions {
    values: RwLock<Vec<Arc<dyn Any + Send + Sync>>>,
    /// Releases the memory of finished, dropped transfers. Unset until there has been one.
    reclaim: OnceLock<fn(&Arc<Backend>)>,
}

impl Extensions {
    pub fn set_reclaim(&self, reclaim: fn(&Arc<Backend>)) {
        self.reclaim.get_or_init(|| reclaim);
    }

    pub fn get<T: Any + Send + Sync + Default>(&self) -> Arc<T> {
        let find = |all: &[Arc<dyn Any + Send + Sync>]| {
            Arc::clone(all.iter().find(|value| value.is::<T>())?)
                .downcast()
                .ok()
        };
        if let Some(value) = find(&unpoisoned(self.values.read())) {
            return value;
        }
        let mut all = unpoisoned(self.values.write());
        find(&all).unwrap_or_else(|| {
            let value = Arc::<T>::default();
            all.push(value.clone());
            value
        })
    }
}

impl Device {
    /// This device's one `T`, which must not hold the device. It takes a lock, so not after a fork.
    pub(crate) fn extension<T: Any + Send + Sync + Default>(&self) -> Arc<T> {
        self.0.state.extensions.get()
    }

    /// Runs `allocate`, and once more if [`reclaim_after`](Self::reclaim_after) says so.
    pub(crate) fn with_reclaiming<R>(&self, mut allocate: impl FnMut() -> Result<R>) -> Result<R> {
        match allocate() {
            Err(error) if self.reclaim_after(&error) => allocate(),
            result => result,
        }
    }

    /// Dropped transfers may hold just the memory that an allocation lacked. If so, this releases
    /// those that have finished, and returns `true`.
    ///
    /// That runs users' destructors and waits for other threads that do, so the caller holds
    /// nothing that one could wait for: no lock, no place in a pool's queue, and no resize.
    pub(crate) fn reclaim_after(&self, error: &Error) -> bool {
        let lacks_room = error.kind() == ErrorKind::OutOfMemory
            || error.cuda() == Some(CudaError::OperatingSystem);
        let reclaim = self
            .backend()
            .extensions
            .reclaim
            .get()
            .filter(|_| lacks_room);
        reclaim.map(|reclaim| reclaim(self.backend())).is_some()
    }
}
