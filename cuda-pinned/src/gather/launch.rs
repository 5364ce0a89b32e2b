//! The kernel, for parts of the library that have addresses in place of a plan.

use super::kernel;
use super::options::Options;
use super::table::{Located, for_each_launch};
use crate::error::Result;
use crate::runtime::Direction;
use crate::transfer::Submission;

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
    let Some(kernel) = kernel::available(submission.cuda()?)? else {
        return Ok(false);
    };
    for_each_launch(pieces, direction, &Options::default(), |launch, bytes| {
        // SAFETY: the caller's promise.
        submission.enqueue("cuLaunchKernel", bytes, |rt, stream| unsafe {
            rt.launch_gather(kernel, launch, stream)
        })
    })?;
    Ok(true)
}
