//! The gather kernel, which a device can do without.

use super::options::Options;
use super::table::{Located, for_each_launch};
use crate::device::Device;
use crate::error::Result;
use crate::runtime::Direction;
use crate::runtime::kernels::{Functions, Module};
use crate::transfer::Submission;

/// Loads the kernel for `device` now, unless it is loaded.
///
/// Otherwise the first call that wants the kernel loads it. That compiles it, and can wait for
/// every kernel that is running on the device, so a server calls this as it starts.
///
/// # Errors
/// Why the driver refuses the kernel. Pieces then move by the other [`Method`](super::Method)s,
/// and nothing but this function tries again.
pub fn load_kernel(device: &Device) -> Result<()> {
    device.enter()?.load(Module::Gather, true).map(drop)
}

/// The kernel, or `None` if it does not load.
pub(super) fn available(submission: &mut Submission<'_>) -> Result<Option<Functions>> {
    match submission.cuda()?.load(Module::Gather, false) {
        Err(error) if error.ends_all_work() => Err(error),
        loaded => Ok(loaded.ok()),
    }
}

/// Has the kernel copy `pieces`. Returns `false`, with nothing enqueued, if it does not load.
///
/// # Safety
/// Each piece's host address is the device's own for pinned memory. Both sides stay alive, and as
/// the direction needs, until the work ends. No two pieces write the same byte.
pub(crate) unsafe fn launch_kernel(
    submission: &mut Submission<'_>,
    direction: Direction,
    pieces: impl Iterator<Item = Located>,
) -> Result<bool> {
    let Some(kernel) = available(submission)? else {
        return Ok(false);
    };
    for_each_launch(pieces, direction, &Options::default(), |launch, bytes| {
        // SAFETY: the caller's promise.
        unsafe { submission.launch(kernel, launch, bytes) }
    })?;
    Ok(true)
}
