//! Loading the kernel, once for each device.
#![forbid(unsafe_code)]

use std::sync::Mutex;

use crate::device::{Cuda, Device};
use crate::error::Result;
use crate::runtime::gather::RawKernel;
use crate::sync::unpoisoned;
use crate::trace::event;

/// What a device's last attempt to load gave.
#[derive(Default)]
struct Attempt(Mutex<Option<Result<RawKernel>>>);

/// Loads the kernel for `device` now, unless it is loaded.
///
/// Otherwise the first call that wants the kernel loads it. That compiles it, and can wait for
/// every kernel that is running on the device, so a server calls this as it starts.
///
/// # Errors
/// Why the driver refuses the kernel. Pieces then move by the other [`Method`](super::Method)s,
/// and nothing but this function tries again.
pub fn load_kernel(device: &Device) -> Result<()> {
    load(&device.enter()?, true).map(drop)
}

/// The kernel, or `None` if it does not load.
pub(super) fn available(cuda: &Cuda<'_>) -> Result<Option<RawKernel>> {
    match load(cuda, false) {
        Err(error) if error.ends_all_work() => Err(error),
        loaded => Ok(loaded.ok()),
    }
}

fn load(cuda: &Cuda<'_>, retry: bool) -> Result<RawKernel> {
    let device = cuda.device();
    let kept = device.extension::<Attempt>();
    let mut attempt = unpoisoned(kept.0.lock());
    attempt.take_if(|last| retry && last.is_err());
    if let Some(last) = &*attempt {
        return last.clone();
    }
    let loaded = cuda.call("cuModuleLoadData", |rt| rt.load_gather_kernel());
    *attempt = Some(loaded.clone());
    drop(attempt);
    if let Err(error) = &loaded {
        event!(
            WARN,
            device,
            "falling back on gathering without the kernel",
            error = error.to_string()
        );
    }
    loaded
}
