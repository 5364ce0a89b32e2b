//! Leading a download: have the GPU fill slots, then empty them in order.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::{ptr, slice};

use super::Stager;
use super::chunk::{Segment, Shape};
use super::file;
use super::pipeline::{self, Piece, Pipeline, Watcher, shape_of_memory};
use super::slots::Lease;
use super::tasks::{Batch, Task};
use super::tuning::Work;
use crate::error::{Error, Result};
use crate::os::HUGE_PAGE;
use crate::runtime::Direction;
use crate::transfer::{Event, Stream, Submission};

/// A writer is slower than the link and may block, so it gets no more slots than keep it fed.
const WRITER_DEPTH: usize = 3;

/// The one call that fails after the last byte of its piece.
pub(super) const FLUSH: &str = "flush";

pub(super) enum Sink<'a> {
    Memory(usize),
    /// Memory whose pages are not there yet, and whose contents do not matter.
    Fresh(usize),
    File(&'a File, u64),
    Writer(Box<dyn Write + 'a>),
}

struct Chunk {
    segments: Vec<Segment>,
    /// `None` for pinned memory, which the GPU writes itself.
    slot: Option<Lease>,
    arrival: Event,
    batch: Arc<Batch>,
}

impl Drop for Chunk {
    /// A job that stops early does not wait for its stream: the slot does.
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            slot.cool(self.arrival.clone());
        }
    }
}

/// Runs a download. The data is there once it returns.
///
/// # Safety
/// Each piece's device memory is bound to `bound`. Each `Sink::Memory` is valid and otherwise
/// unused for this call, and may hold that device memory's bytes.
pub(super) unsafe fn run<'a>(
    stager: &'a Stager,
    bound: Submission<'_>,
    stream: &'a Stream,
    pieces: &mut [Piece<Sink<'a>>],
    watcher: Option<&mut Watcher<'a>>,
) -> Result<()> {
    let shape = |piece: &Piece<Sink<'_>>| match piece.host {
        Sink::Memory(address) | Sink::Fresh(address) => {
            shape_of_memory(stream, (address, piece.bytes), Direction::Down)
        }
        Sink::File(..) | Sink::Writer(_) => Ok(Shape::Alone),
    };
    let shapes = pieces
        .iter()
        .map(|piece| Ok((piece.bytes, shape(piece)?)))
        .collect::<Result<_>>()?;
    let fresh = pieces
        .iter()
        .any(|piece| matches!(piece.host, Sink::Fresh(_)));
    let work = if fresh { Work::DownFresh } else { Work::Down };
    // Out here, so that on every way out the slots go back only after the workers have left.
    let mut chunks = VecDeque::new();
    pipeline::run((stager, work), bound, stream, shapes, watcher, |pipeline| {
        // SAFETY: the caller's promise, and `chunks` outlives the workers.
        unsafe { lead(pipeline, pieces, &mut chunks) }
    })
}

/// # Safety
/// As [`run`]. `chunks` and `pieces` outlive the pipeline's workers.
unsafe fn lead(
    pipeline: &mut Pipeline<'_, '_>,
    pieces: &mut [Piece<Sink<'_>>],
    chunks: &mut VecDeque<Chunk>,
) -> Result<()> {
    // The chunks before this one have arrived, and are being emptied.
    let mut arrived = 0;
    while pipeline.cutter.peek().is_some() || !chunks.is_empty() {
        let mut moved = false;
        let writes = pipeline.cutter.peek() == Some(Shape::Alone);
        let depth = if writes {
            WRITER_DEPTH.min(pipeline.depth())
        } else {
            pipeline.depth()
        };
        if chunks.len() < depth
            && let Some((segments, slot)) = pipeline.next_chunk()?
        {
            // SAFETY: the chunk is new, and the pieces are the caller's.
            chunks.push_back(unsafe { request(pipeline, pieces, segments, slot) }?);
            moved = true;
        }
        if let Some(chunk) = chunks.get(arrived) {
            // What is written cannot be taken back, so all before it is finished first.
            let host = &pieces[chunk.segments[0].piece].host;
            let writes = matches!(host, Sink::File(..) | Sink::Writer(_));
            // Its batch so far is the faults, which must not land on what has been copied.
            if let Some(outcome) = ((arrived == 0 || !writes) && chunk.batch.is_done())
                .then(|| chunk.arrival.poll())
                .flatten()
            {
                outcome.into_result()?;
                pipeline.note_arrival(arrived);
                // SAFETY: the chunk has arrived, and stays in `chunks` until its batch is done.
                unsafe { empty(pipeline, pieces, chunk) }?;
                arrived += 1;
                moved = true;
            }
        }
        while arrived > 0 && chunks[0].batch.is_done() {
            let mut chunk = chunks.pop_front().expect("it was just seen");
            drop(chunk.slot.take());
            pipeline.done += chunk
                .segments
                .iter()
                .map(|segment| segment.bytes as u64)
                .sum::<u64>();
            arrived -= 1;
            moved = true;
        }
        pipeline.turn(moved)?;
    }
    Ok(())
}

/// # Safety
/// As [`run`], and the chunk is new from the pipeline.
unsafe fn request(
    pipeline: &mut Pipeline<'_, '_>,
    pieces: &[Piece<Sink<'_>>],
    segments: Vec<Segment>,
    slot: Option<Lease>,
) -> Result<Chunk> {
    let batch = Arc::default();
    let (slot, arrival) = match slot {
        Some(slot) => {
            // The device's bytes may be another type's padding.
            slot.taint();
            // SAFETY: a `Chunk` touches its slot only after the event, and cools it if dropped.
            let (slot, event) = unsafe { pipeline.send(pieces, &segments, slot) }?;
            for segment in &segments {
                // SAFETY: the caller's promise, and the chunk is emptied after those before it.
                unsafe { fault_in(pipeline, &pieces[segment.piece], segment, &batch) };
            }
            (Some(slot), event)
        }
        None => {
            let piece = &pieces[segments[0].piece];
            let (Sink::Memory(address) | Sink::Fresh(address)) = piece.host else {
                unreachable!("only memory is pinned")
            };
            // SAFETY: the caller says that the memory is valid and otherwise unused for the job.
            (None, unsafe {
                pipeline.send_direct(piece, address, segments[0])
            }?)
        }
    };
    Ok(Chunk {
        segments,
        slot,
        arrival,
        batch,
    })
}

/// Has the workers fault in the huge pages that begin in a fresh segment, while it is on its way.
/// Each goes to one thread: several that met in a page would each clear one.
///
/// # Safety
/// As [`run`]. Nothing is copied into this segment or a later one before `batch` is done.
unsafe fn fault_in(
    pipeline: &Pipeline<'_, '_>,
    piece: &Piece<Sink<'_>>,
    segment: &Segment,
    batch: &Arc<Batch>,
) {
    let Sink::Fresh(start) = piece.host else {
        return;
    };
    let mut address = match segment.offset {
        0 => start,
        offset => (start + offset).next_multiple_of(HUGE_PAGE),
    };
    while address < start + segment.offset + segment.bytes {
        let bytes = (HUGE_PAGE - address % HUGE_PAGE).min(start + piece.bytes - address);
        // SAFETY: the range lies in the piece, in this segment and later ones, and in no other
        // task of this kind.
        unsafe { pipeline.post(Task::FaultIn { address, bytes }, batch) };
        address += bytes;
    }
}

/// # Safety
/// As [`run`]. The chunk has arrived, and stays until its batch is done or the workers have left.
unsafe fn empty(
    pipeline: &mut Pipeline<'_, '_>,
    pieces: &mut [Piece<Sink<'_>>],
    chunk: &Chunk,
) -> Result<()> {
    let Some(slot) = &chunk.slot else {
        return Ok(());
    };
    for segment in &chunk.segments {
        let from = slot.address() + segment.in_slot;
        // SAFETY: used for files and writers, whose elements are `Pod`. The GPU has written the
        // segment, and nothing writes it now.
        let bytes = || unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(from), segment.bytes)
        };
        let piece = &mut pieces[segment.piece];
        let (call, written) = match &mut piece.host {
            Sink::Memory(address) | Sink::Fresh(address) => {
                // SAFETY: the segment lies in the slot and in its piece, and no other meets it.
                unsafe {
                    pipeline.post_copy(from, *address + segment.offset, segment.bytes, &chunk.batch)
                };
                continue;
            }
            Sink::File(file, start) => {
                let runtime = pipeline.stager.device().runtime();
                (
                    "pwrite",
                    file::write_at(runtime, (file, *start + segment.offset as u64), bytes()),
                )
            }
            Sink::Writer(writer) => {
                let write = |done| writer.write(&bytes()[done..]);
                let written = file::repeat(segment.bytes, io::ErrorKind::WriteZero, write);
                // A buffered writer would otherwise fail in its destructor, unheard.
                if written.is_ok() && segment.offset + segment.bytes == piece.bytes {
                    (
                        FLUSH,
                        writer.flush().map_err(|error| (segment.bytes, error)),
                    )
                } else {
                    ("write", written)
                }
            }
        };
        if let Err((done, error)) = written {
            pipeline.done = segment.position + done as u64;
            return Err(Error::from_io(call, error));
        }
    }
    Ok(())
}
