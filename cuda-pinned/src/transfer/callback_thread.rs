//! Letting a thread end while its per-thread stream still has work.
//!
//! If that stream has ever used stream-ordered memory, or waited for a stream that has, the driver
//! leaves its clean-up to the thread that runs host functions. It starts that thread on first need.
//! Started by a thread that is ending, the two wait for each other for ever (driver 580).

use std::sync::atomic::{AtomicBool, Ordering};

use crate::device::Cuda;
use crate::error::Result;
use crate::runtime::Runtime;

#[derive(Default)]
struct Started(AtomicBool);

/// Has the driver start its thread for host functions, which then stays. It waits for no work.
pub(super) fn start_callback_thread(cuda: &Cuda<'_>) -> Result<()> {
    let started = cuda.device().extension::<Started>();
    if started.0.load(Ordering::Acquire) {
        return Ok(());
    }
    // Not a `Stream`, whose drop could run the user's hook in the middle of a submission.
    let stream = cuda.call("cudaStreamCreateWithFlags", |rt| rt.stream_create())?;
    // SAFETY: the stream is live.
    let launched = cuda.call("cuLaunchHostFunc", |rt| unsafe {
        rt.launch_empty_host_function(stream)
    });
    started.0.fetch_or(launched.is_ok(), Ordering::Release);
    // SAFETY: nobody else has the stream.
    let destroy = |rt: &dyn Runtime| unsafe { rt.stream_destroy(stream) };
    if let Err(error) = cuda.call("cudaStreamDestroy", destroy) {
        cuda.device().report_elsewhere(error);
    }
    launched
}
