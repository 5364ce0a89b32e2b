//! Another library's events, on either backend.

use std::ffi::c_void;
use std::ptr;

use cuda_pinned::Stream;

use crate::driver::{self, Handle, output, within};
use crate::{Backend, Result, Rig};

/// Another library's event, destroyed when dropped.
#[derive(Debug)]
pub struct ForeignEvent {
    backend: Backend,
    handle: Handle,
}

impl Rig {
    /// Creates an event in the primary context, without the library. It is not recorded.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn foreign_event(&self) -> Result<ForeignEvent> {
        let context = self.primary_context()?;
        let handle = match &self.backend {
            Backend::Gpu(_) => within(context, || {
                // SAFETY: the call writes only its output.
                output(|out| unsafe { driver::event_create(out, 0) })
            })?,
            Backend::Sim(sim) => sim.foreign().create_event(context)?.addr(),
        };
        let backend = self.backend.clone();
        Ok(ForeignEvent { backend, handle })
    }
}

impl ForeignEvent {
    /// The `cudaEvent_t`.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.handle)
    }

    /// Records it on a stream, which may be capturing.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn record(&self, stream: &Stream) -> Result {
        match &self.backend {
            // SAFETY: both handles are borrowed.
            Backend::Gpu(gpu) => within(gpu.context, || unsafe {
                driver::event_record(self.handle, stream.as_raw().expose_provenance())
            }),
            Backend::Sim(sim) => Ok(sim.foreign().record_event(self.as_raw(), stream.as_raw())?),
        }
    }
}

impl Drop for ForeignEvent {
    fn drop(&mut self) {
        match &self.backend {
            // SAFETY: the event is live, and this is its one owner.
            Backend::Gpu(gpu) => drop(within(gpu.context, || unsafe {
                driver::event_destroy(self.handle)
            })),
            Backend::Sim(sim) => drop(sim.foreign().destroy_event(self.as_raw())),
        }
    }
}
