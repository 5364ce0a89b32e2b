//! Copies that are too small for a pipeline, which the calling thread does alone.

use std::ptr;

use super::Stager;
use super::copy::Copier;
use super::pipeline::Piece;
use super::slots::Lease;
use super::tuning::Work;
use crate::error::Result;
use crate::runtime::{Direction, Location};
use crate::transfer::{Scratch, Stopped, Submission};

/// Copying this many bytes once more costs less than asking whether they are pinned.
const TINY: usize = 16 << 10;

/// How a small upload goes. Neither way shows the driver the caller's memory: it does not promise
/// to be done with a pageable source when its call returns.
pub(super) enum Upload {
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
        if bytes <= tuning.plain_upload
            && let Some(heap) = heap()
        {
            return Ok(Some(heap));
        }
        // Only the speed rests on this answer, so it needs no lease.
        if bytes > tuning.small_upload.min(slots.slot_bytes())
            || submission.cuda()?.locate(host)? != Location::Pageable
        {
            return Ok(None);
        }
        Ok(slots.take_spare()?.map(Self::Slot).or_else(heap))
    }

    /// # Safety
    /// The way was chosen for this piece. Its device memory is bound to `submission`, and its host
    /// memory is valid and unwritten for this call.
    pub unsafe fn run(
        self,
        stager: &Stager,
        mut submission: Submission<'_>,
        Piece {
            host,
            device,
            bytes,
        }: Piece<usize>,
    ) -> Result<()> {
        let (staged, copier, slot) = match self {
            Self::Heap(scratch) => (submission.keep_scratch(scratch), Copier::PLAIN, None),
            Self::Slot(slot) => {
                slot.taint();
                let copier = stager.tuning().copier(Work::Up, (bytes, 0), 1);
                (slot.address(), copier, Some(slot))
            }
        };
        let (from, to) = (
            ptr::with_exposed_provenance(host),
            ptr::with_exposed_provenance_mut(staged),
        );
        // SAFETY: both have room for the source, and are left alone until the work ends: the one
        // is kept by it, and the other cools. The device memory is bound and as long.
        let enqueued = unsafe {
            copier.copy(from, to, bytes);
            submission.copy(Direction::Up, staged, device, bytes)
        };
        let stream = submission.stream();
        let end = submission.finish(enqueued);
        let work = match slot {
            None => end.map_err(|stopped| stopped.error)?,
            Some(slot) => {
                let (slot, work) = slot.submitted(end).map_err(|(_, error)| error)?;
                slot.cool(work.event.clone());
                work
            }
        };
        stream.detach_small(work);
        Ok(())
    }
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
        stager: &Stager,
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
        let (slot, ()) = slot
            .submitted(submission.complete(enqueued))
            .map_err(|(_, error)| error)?;
        let copier = if bytes > TINY {
            stager.tuning().copier(Work::Down, (bytes, 0), 1)
        } else {
            Copier::PLAIN
        };
        let arrived = ptr::with_exposed_provenance::<u8>(slot.address());
        // SAFETY: the slot holds the device's `bytes`, for the caller's destination.
        unsafe { copier.copy(arrived, ptr::with_exposed_provenance_mut(host), bytes) };
        Ok(())
    }
}
