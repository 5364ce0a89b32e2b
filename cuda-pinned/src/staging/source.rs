//! Where an upload's bytes come from, and how they get into a block.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::{ptr, slice};

use super::chunk::{Arrangement, Outline, Segment};
use super::copy::{Copier, CopyRange, demote};
use super::file::{self, Mapping, Reopened, Shortfall};
use super::rows::Rows;
use crate::os::{SMALL_PAGE, process::Generation};
use crate::runtime::Runtime;

/// So much is zeroed, filled and demoted at a time, while it lies in the core's nearest cache.
const FILL_STEP: usize = 32 << 10;

/// Gets the index of an element, and the address and number of elements to fill from there on.
/// Those are zeroed and aligned, and the caller's alone.
pub(super) type Fill<'a> = dyn Fn(usize, usize, usize) + Sync + 'a;

pub(super) enum Source<'a> {
    Memory(Rows),
    File(&'a File, Rows),
    /// The size and alignment of an element, and the function.
    Fill(usize, usize, Box<Fill<'a>>),
    /// Its index among the job's readers, which only the leader may touch.
    Reader(usize),
}

/// What a job has opened for one segment of a file.
#[derive(Clone)]
pub(super) enum Handle {
    Callers,
    Direct(Arc<Option<Reopened>>),
    Mapped(Arc<Option<Mapping>>),
}

impl Source<'_> {
    /// Puts `part` of a segment into the block at `block`. A reader's are left to [`read_from`].
    /// A shortfall counts from the start of the part.
    ///
    /// # Safety
    /// The segment is the cutter's, of this piece with this outline. Its memory is valid and
    /// unwritten. The part, with the rest of its pages if the shape asks for those, is this call's
    /// alone in the block, and so is the end of an element that starts in it.
    pub unsafe fn load(
        &self,
        (runtime, copier): (&dyn Runtime, Copier),
        (outline, handle): (&Outline, &Handle),
        (block, part): (usize, Segment),
    ) -> Result<(), Shortfall> {
        match (self, handle) {
            (Self::Memory(rows), _) => {
                let runs = rows.runs(part).map(|(from, in_block, bytes)| CopyRange {
                    from: from as usize,
                    to: block + in_block,
                    bytes,
                });
                // SAFETY: the runs lie in the source, and tile the part.
                unsafe { copier.copy(runs) };
            }
            (Self::Fill(size, _, fill), _) => {
                let (first, end) = (part.offset, part.offset + part.bytes);
                let (end, step) = (end.div_ceil(*size), (FILL_STEP / size).max(1));
                let process = Generation::current();
                for first in (first.div_ceil(*size)..end).step_by(step) {
                    let to = block + part.in_block + (first * size - part.offset);
                    let len = step.min(end - first);
                    // SAFETY: these are the elements that start in the part.
                    unsafe {
                        ptr::with_exposed_provenance_mut::<u8>(to).write_bytes(0, len * size)
                    };
                    fill(first, to, len);
                    if process.has_forked() {
                        break;
                    }
                    demote(to, len * size);
                }
            }
            (Self::File(file, rows), handle)
                if matches!(outline.arrangement, Arrangement::Pages(_)) =>
            {
                let file = match handle {
                    Handle::Direct(direct) => Option::as_ref(direct).map_or(*file, Reopened::file),
                    _ => file,
                };
                let lead_in = part.in_block % SMALL_PAGE;
                let offset = rows.start + part.offset as u64 - lead_in as u64;
                let (to, needed) = (block + part.in_block - lead_in, lead_in + part.bytes);
                let bytes = (needed, needed.next_multiple_of(SMALL_PAGE));
                // SAFETY: the range is the part's pages.
                unsafe { file::read_at(runtime, (file, offset), to, bytes) }
                    .map_err(|(done, error)| (done.saturating_sub(lead_in), error))?;
            }
            (Self::File(file, rows), handle) => {
                if let Handle::Mapped(mapping) = handle
                    && let Some(mapping) = &**mapping
                {
                    let ranges = Vec::from_iter(rows.runs(part).map(|(at, _, bytes)| (at, bytes)));
                    // SAFETY: the ranges add up to the part.
                    if unsafe { mapping.read(file, &ranges, block + part.in_block) } {
                        return Ok(());
                    }
                }
                // After a failure in the mapping, this says what the cause is.
                for (offset, in_block, bytes) in rows.runs(part) {
                    // SAFETY: the run lies in the part.
                    unsafe {
                        file::read_at(runtime, (file, offset), block + in_block, (bytes, bytes))
                    }
                    .map_err(|(done, error)| (in_block - part.in_block + done, error))?;
                }
            }
            (Self::Reader(_), _) => unreachable!("a reader has chunks of its own"),
        }
        Ok(())
    }
}

/// # Safety
/// `to` has `bytes` that nothing else uses. They need not be initialised.
pub(super) unsafe fn read_from(
    reader: &mut dyn Read,
    to: usize,
    bytes: usize,
) -> Result<(), Shortfall> {
    let start = ptr::with_exposed_provenance_mut::<u8>(to);
    // SAFETY: the range is the caller's, and what earlier jobs left there is zeroed first.
    let buffer = unsafe {
        start.write_bytes(0, bytes);
        slice::from_raw_parts_mut(start, bytes)
    };
    let read = |done| reader.read(&mut buffer[done..]);
    file::repeat(bytes, io::ErrorKind::UnexpectedEof, read)
}
