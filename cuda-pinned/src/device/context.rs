//! Entering a device's context, and leaving the thread as it was found.

use std::marker::PhantomData;
use std::mem;

use super::Device;
use crate::error::{Result, with_retries};
use crate::runtime::{CaptureMode, Runtime, Status};

/// Proof that the device's context is current on this thread, with a capture mode in which our
/// calls cannot spoil another thread's graph capture.
pub(crate) struct Cuda<'a> {
    device: &'a Device,
    pushed: bool,
    found_mode: Option<CaptureMode>,
    this_thread: PhantomData<*const ()>,
}

impl Device {
    #[inline]
    pub(crate) fn enter(&self) -> Result<Cuda<'_>> {
        self.enter_with(false)
    }

    /// Enters the context for one C call, which `name` names.
    pub(crate) fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce(&dyn Runtime) -> Status<T>,
    ) -> Result<T> {
        self.enter()?.call(name, call)
    }

    /// Drops a user's owner inside the context, on whichever thread this is: destructors such as
    /// cudarc's free in the context that is current. If it cannot be entered, the owner still goes.
    pub(crate) fn drop_owner<O>(&self, owner: O) {
        // Pushed even if it is current, so that the pop undoes a destructor's `cuCtxSetCurrent`.
        let _entered = mem::needs_drop::<O>().then(|| with_retries(|| self.enter_with(true)));
        drop(owner);
    }

    fn enter_with(&self, always_push: bool) -> Result<Cuda<'_>> {
        self.refuse_if_forked()?;
        let mut cuda = Cuda {
            device: self,
            pushed: false,
            found_mode: None,
            this_thread: PhantomData,
        };
        if always_push || cuda.call("cuCtxGetCurrent", |rt| rt.current_context())? != self.context()
        {
            // SAFETY: the primary context was retained for good when the device was opened.
            cuda.call("cuCtxPushCurrent", |rt| unsafe {
                rt.push_context(self.context())
            })?;
            cuda.pushed = true;
        }
        // After the push, since a runtime call with no current context makes one on GPU 0.
        cuda.found_mode = Some(cuda.call("cudaThreadExchangeStreamCaptureMode", |rt| {
            rt.exchange_capture_mode(CaptureMode::RELAXED)
        })?);
        Ok(cuda)
    }
}

impl<'a> Cuda<'a> {
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// Makes the C call that `name` names.
    pub fn call<T>(
        &self,
        name: &'static str,
        call: impl FnOnce(&dyn Runtime) -> Status<T>,
    ) -> Result<T> {
        self.device
            .backend()
            .check(name, call(self.device.runtime()))
    }

    /// As [`call`](Self::call), with a size for the error to name.
    pub fn call_for<T>(
        &self,
        name: &'static str,
        bytes: usize,
        call: impl FnOnce(&dyn Runtime) -> Status<T>,
    ) -> Result<T> {
        self.call(name, call)
            .map_err(|error| error.with_bytes(bytes))
    }
}

impl Drop for Cuda<'_> {
    fn drop(&mut self) {
        // These fail only once the context is lost, and the next call reports that.
        if let Some(mode) = self.found_mode.filter(|&mode| mode != CaptureMode::RELAXED) {
            _ = self.call("cudaThreadExchangeStreamCaptureMode", |rt| {
                rt.exchange_capture_mode(mode)
            });
        }
        if self.pushed {
            _ = self.call("cuCtxPopCurrent", |rt| rt.pop_context());
        }
    }
}
