//! Leading an upload: fill slots, then send them in order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;
use std::{ptr, slice};

use super::Stager;
use super::chunk::{Segment, Shape};
use super::file::{self, BLOCK};
use super::pipeline::{self, Piece, Pipeline, Watcher, shape_of_memory};
use super::slots::{Lease, Ticket};
use super::tasks::{Batch, Task};
use super::tuning::Work;
use crate::error::{Error, Result};
use crate::runtime::Direction;
use crate::transfer::{Event, Stream, Submission};

pub(super) enum Source<'a> {
    Memory(usize),
    File(&'a File, u64),
    Reader(Box<dyn Read + 'a>),
}

struct Filling {
    segments: Vec<Segment>,
    /// `None` for pinned memory, which needs no filling.
    slot: Option<Lease>,
    batch: Arc<Batch>,
}

enum Sent {
    Slot(Ticket),
    Direct(Event),
}

/// Runs an upload. The sources are free once it returns, and the copies are in stream order.
///
/// # Safety
/// Each piece's device memory is bound to `bound`, and each `Source::Memory` is valid and
/// unwritten for this call.
pub(super) unsafe fn run<'a>(
    stager: &'a Stager,
    bound: Submission<'_>,
    stream: &'a Stream,
    pieces: &mut [Piece<Source<'a>>],
    watcher: Option<&mut Watcher<'a>>,
) -> Result<()> {
    let shape = |piece: &Piece<Source<'_>>| match piece.host {
        Source::Memory(address) => shape_of_memory(stream, (address, piece.bytes), Direction::Up),
        Source::File(_, offset) => Ok(Shape::Blocks(offset)),
        Source::Reader(_) => Ok(Shape::Alone),
    };
    let shapes = pieces
        .iter()
        .map(|piece| Ok((piece.bytes, shape(piece)?)))
        .collect::<Result<_>>()?;
    // Out here, so that on every way out the slots go back only after the workers have left.
    let mut filling = VecDeque::new();
    pipeline::run(
        (stager, Work::Up),
        bound,
        stream,
        shapes,
        watcher,
        |pipeline| {
            // SAFETY: the caller's promise, and `filling` outlives the workers.
            unsafe { lead(pipeline, pieces, &mut filling) }
        },
    )
}

/// # Safety
/// As [`run`]. `filling` and `pieces` outlive the pipeline's workers.
unsafe fn lead<'a>(
    pipeline: &mut Pipeline<'_, 'a>,
    pieces: &mut [Piece<Source<'a>>],
    filling: &mut VecDeque<Filling>,
) -> Result<()> {
    let mut sent = VecDeque::new();
    while pipeline.cutter.peek().is_some() || !filling.is_empty() {
        let mut moved = false;
        while filling.front().is_some_and(|chunk| chunk.batch.is_done()) {
            let chunk = filling.pop_front().expect("it was just seen");
            // SAFETY: its tasks are done, and the pieces are the caller's.
            sent.push_back(unsafe { send(pipeline, pieces, chunk) }?);
            moved = true;
        }
        let next = pipeline.cutter.peek();
        if next.is_some() && filling.len() + sent.len() >= pipeline.depth() {
            let outcome = match sent.front() {
                Some(Sent::Slot(ticket)) => pipeline.stager.slots().recall(ticket),
                Some(Sent::Direct(event)) => event.poll(),
                None => None,
            };
            if let Some(outcome) = outcome {
                outcome.into_result()?;
                sent.pop_front();
                moved = true;
            }
        // A reader can block, and what it gives up cannot be put back, so all before it go first.
        } else if (next != Some(Shape::Alone) || filling.is_empty())
            && let Some((segments, slot)) = pipeline.next_chunk()?
        {
            filling.push_back(Filling {
                segments,
                slot,
                batch: Arc::default(),
            });
            // SAFETY: the chunk is new, and stays in `filling` until its batch is done.
            unsafe { fill(pipeline, pieces, &filling[filling.len() - 1]) };
            moved = true;
        }
        pipeline.turn(moved)?;
    }
    Ok(())
}

/// # Safety
/// The chunk is the cutter's, and it and `pieces` stay until its batch is done or the workers
/// have left.
unsafe fn fill<'a>(pipeline: &Pipeline<'_, 'a>, pieces: &mut [Piece<Source<'a>>], chunk: &Filling) {
    let Filling {
        segments,
        slot: Some(slot),
        batch,
    } = chunk
    else {
        return;
    };
    for segment in segments {
        let to = slot.address() + segment.in_slot;
        match &mut pieces[segment.piece].host {
            Source::Memory(address) => {
                slot.taint();
                // SAFETY: the segment lies in its piece, and has its part of the slot to itself.
                unsafe { pipeline.post_copy(*address + segment.offset, to, segment.bytes, batch) };
            }
            &mut Source::File(file, start) => {
                let lead_in = segment.in_slot % BLOCK;
                let (offset, needed) = (
                    start + segment.offset as u64 - lead_in as u64,
                    lead_in + segment.bytes,
                );
                for at in (0..needed).step_by(pipeline.grain) {
                    let least = pipeline.grain.min(needed - at);
                    let task = Task::Read {
                        from: (file, offset + at as u64),
                        to: to - lead_in + at,
                        bytes: (least, least.next_multiple_of(BLOCK)),
                        skipped: lead_in.saturating_sub(at),
                        position: segment.position + at.saturating_sub(lead_in) as u64,
                    };
                    // SAFETY: the cutter keeps the whole blocks around the segment for it, and the
                    // grain is a multiple of a block, so tasks do not meet.
                    unsafe { pipeline.post(task, batch) };
                }
            }
            Source::Reader(reader) => {
                let start = ptr::with_exposed_provenance_mut::<u8>(slot.address());
                // SAFETY: the segment has the slot to itself, from its start, and any padding that
                // was left there is zeroed before it is seen as bytes.
                let buffer = unsafe {
                    if slot.untaint() {
                        start.write_bytes(0, slot.bytes());
                    }
                    slice::from_raw_parts_mut(start, segment.bytes)
                };
                let read = |done| reader.read(&mut buffer[done..]);
                if let Err((done, error)) =
                    file::repeat(segment.bytes, io::ErrorKind::UnexpectedEof, read)
                {
                    batch.fail(
                        segment.position + done as u64,
                        Error::from_io("read", error),
                    );
                }
            }
        }
    }
}

/// Sends a chunk, or as much of it as is good before failing.
///
/// # Safety
/// As [`run`], and the chunk's batch is done.
unsafe fn send(
    pipeline: &mut Pipeline<'_, '_>,
    pieces: &[Piece<Source<'_>>],
    chunk: Filling,
) -> Result<Sent> {
    let Filling {
        mut segments,
        slot,
        batch,
    } = chunk;
    let failure = batch.take_failure();
    if let Some((good, _)) = failure {
        segments.retain_mut(|segment| {
            segment.bytes = good
                .saturating_sub(segment.position)
                .min(segment.bytes as u64) as usize;
            segment.bytes > 0
        });
    }
    let sent = match slot {
        Some(slot) => {
            // SAFETY: the tasks are done, and the lease cools until the event.
            let (slot, event) = unsafe { pipeline.send(pieces, &segments, slot) }?;
            Sent::Slot(slot.cool(event))
        }
        None => {
            let piece = &pieces[segments[0].piece];
            let Source::Memory(address) = piece.host else {
                unreachable!("only memory is pinned")
            };
            // SAFETY: the caller says that the memory is valid and unwritten for the job.
            Sent::Direct(unsafe { pipeline.send_direct(piece, address, segments[0]) }?)
        }
    };
    pipeline.done += segments
        .iter()
        .map(|segment| segment.bytes as u64)
        .sum::<u64>();
    failure.map_or(Ok(sent), |(_, error)| Err(error))
}
