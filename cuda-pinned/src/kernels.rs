//! The library's own kernels: loading a module once for each device, and launching from it.

use std::sync::Mutex;

use crate::device::Cuda;
use crate::error::Result;
use crate::runtime::kernels::{Functions, Launch, Module};
use crate::sync::unpoisoned;
use crate::trace::event;
use crate::transfer::Submission;

/// What a device's last attempt to load each module gave.
#[derive(Default)]
struct Attempts([Mutex<Option<Result<Functions>>>; 2]);

impl Cuda<'_> {
    /// Loads `module` unless it is loaded. Without `retry`, an earlier failure stands.
    pub fn load(&self, module: Module, retry: bool) -> Result<Functions> {
        let device = self.device();
        let attempts = device.extension::<Attempts>();
        let mut attempt = unpoisoned(attempts.0[module as usize].lock());
        attempt.take_if(|last| retry && last.is_err());
        if let Some(last) = &*attempt {
            return last.clone();
        }
        let loaded = self.call("cuModuleLoadData", |rt| rt.load_module(module));
        *attempt = Some(loaded.clone());
        drop(attempt);
        if let (Module::Gather, Err(error)) = (module, &loaded) {
            event!(
                WARN,
                device,
                "falling back on gathering without the kernel",
                error = error.to_string()
            );
        }
        loaded
    }
}

impl Submission<'_> {
    /// Enqueues a kernel that moves `bytes`.
    ///
    /// # Safety
    /// The arguments are for `module`, and name memory as the device sees it. That stays alive,
    /// and as the direction needs, until the work ends. They have no byte written twice.
    pub(crate) unsafe fn launch(
        &mut self,
        module: Functions,
        launch: Launch<'_>,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and `self` keeps the stream live.
        self.enqueue("cuLaunchKernel", bytes, |rt, stream| unsafe {
            rt.launch(module, launch, stream)
        })
    }
}
