//! Copies that are too small for a pipeline, which the calling thread does alone.

use std::ptr;

use super::Stager;
use super::copy::{Copier, prefetch};
use super::pipeline::Piece;
use super::slots::Lease;
use super::tuning::Work;
use crate::device;
use crate::error::{CudaError, Result};
use crate::runtime::gather::Reads;
use crate::runtime::{Direction, Location};
use crate::transfer::{Scratch, Stopped, Submission};

/// Copying this many bytes once more costs less than asking whether they are pinned.
const TINY: usize = 16 << 10;

/// How a small upload goes. The driver's plain call never gets the caller's memory: it does not
/// promise to be done with a pageable source when it returns.
pub(super) enum Upload {
    /// As a batch of one, which does promise that. It spares a copy, worth 4 to 7 percent.
    Batch,
    /// From a copy on the heap, which the work keeps.
    Heap(Scratch),
    Slot(Lease),
}

impl Upload {
    /// `None` leaves the piece to the pipeline.
    pub fn choose(
        stager: &Stager,
        submission: &mut Submission<'_>,
        &Piece { host, bytes, .. }: &Piece<usize>,
    ) -> Result<Option<Self>> {
        let (tuning, slots) = (stager.tuning(), stager.slots());
        let heap = || stager.scratch().take(bytes).map(Self::Heap);
        if bytes <= tuning.plain_upload {
            if bytes > tuning.tiny_upload && submission.stream().takes_batches() {
                return Ok(Some(Self::Batch));
            }
            if let Some(heap) = heap() {
                return Ok(Some(heap));
            }
        }
        // Only the speed rests on this answer, so it needs no lease.
        if bytes > tuning.small_upload.min(slots.slot_bytes())
            || submission.cuda()?.locate(host)? != Location::Pageable
        {
            return Ok(None);
        }
        Ok(slots.take_spare()?.map(Self::Slot).or_else(heap))
    }

    /// Gives the submission back if the piece has to go through the pipeline after all.
    ///
    /// # Safety
    /// The way was chosen for this piece. Its device memory is bound to `submission`, and its host
    /// memory is valid and unwritten for this call.
    pub unsafe fn run<'a>(
        self,
        stager: &Stager,
        mut submission: Submission<'a>,
        piece @ &Piece {
            host,
            device,
            bytes,
        }: &Piece<usize>,
    ) -> Result<Option<Submission<'a>>> {
        let from = |submission: &mut Submission<'_>, staged: usize, copier: Copier| {
            let to = ptr::with_exposed_provenance_mut(staged);
            // SAFETY: scratch and slot have room for the source, and are left alone until the work
            // ends: the one is kept by it, and the other cools. The device memory is bound.
            unsafe {
                copier.copy(ptr::with_exposed_provenance(host), to, bytes);
                submission.copy(Direction::Up, staged, device, bytes)
            }
        };
        let stream = submission.stream();
        let work = match self {
            // SAFETY: the caller's promise.
            Self::Batch => match unsafe { as_a_batch(&mut submission, piece) } {
                // The driver refuses a range that runs out of its registration.
                Err(error) if error.cuda() == Some(CudaError::InvalidValue) => {
                    return Ok(Some(submission));
                }
                enqueued => submission
                    .finish(enqueued)
                    .map_err(|stopped| stopped.error)?,
            },
            Self::Heap(scratch) => {
                let staged = submission.keep_scratch(scratch);
                let enqueued = from(&mut submission, staged, Copier::PLAIN);
                submission
                    .finish(enqueued)
                    .map_err(|stopped| stopped.error)?
            }
            Self::Slot(slot) => {
                slot.taint();
                let copier = stager.tuning().copier(Work::Up, (bytes, 0), 1);
                let enqueued = from(&mut submission, slot.address(), copier);
                let end = submission.finish(enqueued);
                let (slot, work) = slot.submitted(end).map_err(|(_, error)| error)?;
                slot.cool(work.event.clone());
                work
            }
        };
        stream.detach_small(work);
        Ok(None)
    }
}

/// # Safety
/// As [`Upload::run`].
unsafe fn as_a_batch(submission: &mut Submission<'_>, piece: &Piece<usize>) -> Result<()> {
    submission.cuda()?;
    // If the source is pinned, it stays so while the driver reads it.
    let mut lease = device::Lease::new(submission.device());
    lease.add(piece.host);
    let (to, from) = (&mut [piece.device as u64], &mut [piece.host as u64]);
    // SAFETY: the device memory is bound, and the source is valid for the call, which is all that
    // the driver may read it for.
    submission.enqueue("cuMemcpyBatchAsync", piece.bytes, |rt, stream| unsafe {
        rt.copy_batch(to, from, &mut [piece.bytes], Reads::DuringTheCall, stream)
    })
}

/// How a small download goes.
pub(super) enum Download {
    /// Straight to pinned memory, or through the driver's own staging.
    Driver,
    /// Even for 64 bytes this measured faster than the driver's own staging.
    Slot(Lease),
}

impl Download {
    /// `None` leaves the piece to the pipeline.
    pub fn choose(
        stager: &Stager,
        submission: &mut Submission<'_>,
        &Piece { host, bytes, .. }: &Piece<usize>,
    ) -> Result<Option<Self>> {
        let (tuning, slots) = (stager.tuning(), stager.slots());
        let fits_a_slot = bytes <= tuning.small_download.min(slots.slot_bytes());
        if !fits_a_slot && bytes >= tuning.plain_download {
            return Ok(None);
        }
        if bytes > TINY {
            match submission.pin_at(host, Direction::Down)? {
                Some(pin) if pin.holds(host, bytes) => return Ok(Some(Self::Driver)),
                None if !fits_a_slot => return Ok(Some(Self::Driver)),
                // The driver refuses a range that runs out of its registration.
                _ => {}
            }
        }
        if !fits_a_slot {
            return Ok(None);
        }
        Ok(slots.take_spare()?.map(Self::Slot))
    }

    /// # Safety
    /// The way was chosen for this piece and submission. The piece's device memory is bound, and
    /// its host memory is valid, otherwise unused for this call, and may hold the device's bytes.
    pub unsafe fn run(
        self,
        mut submission: Submission<'_>,
        Piece {
            host,
            device,
            bytes,
        }: Piece<usize>,
    ) -> Result<()> {
        let Self::Slot(slot) = self else {
            // SAFETY: the caller vouches for both ranges, and `complete` waits.
            let enqueued = unsafe { submission.copy(Direction::Down, host, device, bytes) };
            return submission.complete(enqueued).map_err(Stopped::or_abort);
        };
        slot.taint();
        // SAFETY: the device memory is bound, and the slot is kept until the copy has ended.
        let enqueued = unsafe { submission.copy(Direction::Down, slot.address(), device, bytes) };
        // The wait hides the destination's cache misses, and the caller finds its data cached.
        prefetch(host, bytes);
        let (slot, ()) = slot
            .submitted(submission.complete(enqueued))
            .map_err(|(_, error)| error)?;
        let arrived = ptr::with_exposed_provenance::<u8>(slot.address());
        // SAFETY: the slot holds the device's `bytes`, for the caller's destination.
        unsafe { arrived.copy_to_nonoverlapping(ptr::with_exposed_provenance_mut(host), bytes) };
        Ok(())
    }
}
