//! Putting the copies of one chunk on the stream.

use super::blocks::StagingBlock;
use super::chunk::Segment;
use crate::error::Result;
use crate::gather::{Located, any_overlap, launch_kernel};
use crate::runtime::Direction;
use crate::transfer::Submission;

/// From this size a copy goes to the copy engines, and so needs no free multiprocessor.
const LARGE_COPY: usize = 256 << 10;

/// For fewer small copies than this, a launch saves little.
const FEWEST_GATHERED: usize = 8;

/// Enqueues the copies between a block and the device. `may_gather` allows the kernel for the
/// small ones.
///
/// # Safety
/// The segments are not empty, and lie in the block and in device memory that stays alive until
/// the work has ended. Until then nothing else uses the block.
pub(super) unsafe fn send(
    submission: &mut Submission<'_>,
    direction: Direction,
    (block, segments): (&StagingBlock, &[Segment]),
    may_gather: bool,
) -> Result<()> {
    // Neighbours are not merged: CUDA refuses a copy that runs from one allocation into the next.
    let mut copies = Vec::from_iter(segments.iter().map(|segment| Located {
        host: block.address + segment.in_block,
        device: segment.device,
        bytes: segment.bytes,
    }));
    let is_small = |copy: &&Located| copy.bytes < LARGE_COPY;
    let on_device = |copy: &Located| copy.device..copy.device + copy.bytes;
    if may_gather
        && block.is_pinned()
        && copies.iter().filter(is_small).count() >= FEWEST_GATHERED
        // The kernel keeps no order, which matters where two copies write the same byte.
        && (direction == Direction::Down || !any_overlap(copies.iter().map(on_device)))
    {
        let pin = submission.require_pinned((block.address, block.bytes), direction)?;
        let small = copies.iter().filter(is_small).map(|&copy| Located {
            host: pin.device_address(copy.host),
            ..copy
        });
        // SAFETY: the caller vouches for both sides, the block is pinned for this device, and no
        // two copies write the same byte.
        if unsafe { launch_kernel(submission, direction, small) }? {
            copies.retain(|copy| !is_small(&copy));
        }
    }
    // SAFETY: the caller vouches for both sides.
    copies.iter().try_for_each(|copy| unsafe {
        submission.copy(direction, copy.host, copy.device, copy.bytes)
    })
}
