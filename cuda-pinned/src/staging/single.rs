//! Copies that need no pipeline: those of pinned memory, and those that fit one small block.

use std::sync::Arc;

use super::blocks::Risk;
use super::chunk::Arrangement;
use super::copy::{Copier, CopyRange, prefetch};
use super::list::BoundPiece;
use super::resources::Resources;
use super::rows::Rows;
use crate::error::Result;
use crate::runtime::{Direction, Location};
use crate::transfer::{Submission, SubmitError};

/// Copying this many bytes once more costs less than asking whether they are pinned.
const TINY: usize = 16 << 10;

/// In a job, a smaller piece does better in a block with others than as a copy of its own.
const LEAST_PINNED_PIECE: usize = 256 << 10;

/// Whether a range can be copied where it lies. The driver refuses one that runs out of its pin,
/// and a submission cuts a copy only at the seams of shared memory.
fn is_pinned(
    submission: &mut Submission<'_>,
    direction: Direction,
    (address, bytes): (usize, usize),
) -> Result<bool> {
    if submission.cuda()?.locate(address)? == Location::Pageable {
        return Ok(false);
    }
    // Apart, so that the work takes no lease on memory which it will not read.
    let pin = Submission::new(submission.stream()).pin_at(address, direction)?;
    Ok(pin.is_some_and(|pin| pin.holds_across_seams(address, bytes)))
}

/// How a piece of the caller's memory gets to or from the device in a job.
pub(super) fn arrange_memory(
    submission: &mut Submission<'_>,
    direction: Direction,
    rows: Rows,
    bytes: usize,
) -> Result<Arrangement> {
    let address = rows.start as usize;
    if direction == Direction::Down {
        submission.host(address, direction)?;
    }
    let may_be = rows.is_contiguous() && bytes >= LEAST_PINNED_PIECE;
    Ok(
        if may_be && is_pinned(submission, direction, (address, bytes))? {
            Arrangement::Pinned
        } else {
            Arrangement::Bytes
        },
    )
}

/// Copies a piece of memory, or gives the submission back if that takes a pipeline.
///
/// # Safety
/// The piece's device memory is bound to `submission`. Its host memory is valid for this call, and
/// as the direction needs: unwritten going up, and otherwise unused and fit to hold the device's
/// bytes coming down.
pub(super) unsafe fn copy<'a>(
    stager: &Resources,
    mut submission: Submission<'a>,
    direction: Direction,
    piece: &BoundPiece<usize>,
) -> Result<Option<Submission<'a>>> {
    let (host, bytes) = (piece.host, piece.bytes);
    if bytes > TINY && is_pinned(&mut submission, direction, (host, bytes))? {
        submission.host(host, direction)?;
        // SAFETY: the caller vouches for both ranges, and `complete` waits.
        let enqueued = unsafe { submission.copy(direction, host, piece.device, bytes) };
        submission
            .complete(enqueued)
            .map_err(SubmitError::or_abort)?;
        return Ok(None);
    }
    if bytes > stager.tuning.small {
        return Ok(Some(submission));
    }
    let Some(block) = stager.blocks.take((bytes, bytes), 0, Risk::BusyStream)? else {
        return Ok(Some(submission));
    };
    // The work keeps the block as it keeps the device memory, and leaks both if it must.
    let (staged, block) = (block.address, Arc::new(block));
    submission.keep(block.clone());
    let run = |from, to| [CopyRange { from, to, bytes }];
    if direction == Direction::Up {
        let copier = match bytes {
            0..=TINY => Copier::PLAIN,
            _ => stager.tuning.copier(direction, 0),
        };
        // SAFETY: the caller vouches for the piece, and the block is as long and ours.
        let enqueued = unsafe {
            copier.copy(run(host, staged));
            submission.copy(direction, staged, piece.device, bytes)
        };
        let work = submission.finish(enqueued);
        work.map_err(SubmitError::into_error)?.detach();
    } else {
        // SAFETY: as above.
        let enqueued = unsafe { submission.copy(direction, staged, piece.device, bytes) };
        // The wait hides the destination's cache misses, and the caller finds its data cached.
        prefetch(host, bytes);
        (submission.complete(enqueued)).map_err(SubmitError::into_error)?;
        // SAFETY: `block` still holds the device's bytes, for the caller's destination.
        unsafe { Copier::PLAIN.copy(run(staged, host)) };
    }
    Ok(None)
}
