//! Leading a download: have the GPU fill blocks, then empty them in order.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::{mem, ptr, slice};

use super::blocks::StagingBlock;
use super::chunk::{Arrangement, Cutter, Segment};
use super::copy::CopyRange;
use super::faults::Faults;
use super::file::{self, Targets};
use super::list::BoundPiece;
use super::pipeline::{self, BoundJob, Pipeline, Schedule};
use super::rows::Rows;
use super::single::arrange_memory;
use super::tasks::{Chunk, IoFailure};
use super::tuning::Tuning;
use crate::error::{Error, Result};
use crate::os::{self, backoff::Backoff, team::TaskGroupId};
use crate::runtime::{Direction, Runtime};
use crate::transfer::{Event, Submission, Transfer};

/// The most chunks that are requested and not yet emptied.
const MOST_CHUNKS: usize = 64;

/// Threads that keep up with the bus have fewer chunks than this in hand.
const BEHIND: usize = 3;

#[derive(Clone, Copy)]
pub(super) enum Sink<'a> {
    Memory(Rows),
    /// Memory whose pages are not there yet, and whose contents do not matter.
    Fresh(Rows),
    File(&'a File, u64),
    /// Its index among the job's writers, which only the leader may touch.
    Writer(usize),
}

enum State {
    /// A job that stops early does not wait for its stream: the block is parked.
    Coming(Transfer<StagingBlock>),
    /// Into pinned memory, which the GPU writes itself.
    Direct(Event),
    Arrived(Option<StagingBlock>),
}

struct Requested {
    chunk: Arc<Chunk>,
    state: State,
    /// Its end, as a place in the job.
    end: usize,
    /// Those that empty it, once they are posted.
    tasks: Option<TaskGroupId>,
}

/// The host's side of a download.
struct Sinks<'env, 'w> {
    sinks: &'env [BoundPiece<Sink<'env>>],
    writers: &'env mut [Box<dyn Write + 'w>],
    /// Workers write these if they have lanes. Otherwise the leader does, in order.
    files: &'env Targets<'env>,
}

/// Runs a download. The data is there once it returns.
///
/// # Safety
/// Each piece's device memory is bound to the job. Each sink's memory is valid and otherwise unused
/// for this call, and may hold that device memory's bytes. Those for files and writers are `Pod`.
pub(super) unsafe fn run<'env>(
    mut job: BoundJob<'env, '_>,
    sinks: &'env [BoundPiece<Sink<'env>>],
    writers: &'env mut [Box<dyn Write + '_>],
) -> Result<()> {
    let outline = |piece: &BoundPiece<Sink<'_>>| {
        Ok(piece.outline(match piece.host {
            Sink::Memory(rows) => {
                arrange_memory(&mut job.bound, Direction::Down, rows, piece.bytes)?
            }
            Sink::Fresh(_) => Arrangement::Bytes,
            Sink::File(_, offset) => Arrangement::Written(offset),
            Sink::Writer(_) => Arrangement::Alone,
        }))
    };
    let outlines = sinks.iter().map(outline).collect::<Result<_>>()?;
    let in_a_file = |piece: &BoundPiece<Sink<'env>>| match piece.host {
        Sink::File(file, offset) => Some((file, offset, piece.bytes)),
        _ => None,
    };
    let files = Targets::new(sinks.iter().map(in_a_file));
    let (cutter, threads) = match &files.lanes {
        Some(lanes) => {
            let cutter = Cutter::in_lanes(outlines, lanes.clone(), job.stager.threads);
            (cutter, files.threads())
        }
        None if sinks.iter().all(|piece| in_a_file(piece).is_some()) => (Cutter::new(outlines), 1),
        None => (Cutter::new(outlines), usize::MAX),
    };
    let schedule = Schedule {
        direction: Direction::Down,
        crowded_workers: crowded_workers(&job.stager.tuning, sinks, cutter.left),
        cutter,
        threads,
    };
    let mut hosts = Sinks {
        sinks,
        writers,
        files: &files,
    };
    // Out here, so that on every way out the blocks go back only after the workers have left.
    let mut chunks = VecDeque::new();
    let done = Cell::new(0);
    pipeline::run(job, schedule, &done, |pipeline| {
        // SAFETY: the caller's promise, and `chunks` outlives the workers.
        let lead = || unsafe { lead(pipeline, &mut hosts, &mut chunks) };
        let led = catch_unwind(AssertUnwindSafe(lead));
        if files.lanes.is_some() && pipeline.stager.device().refuse_if_forked().is_ok() {
            finish_writes(pipeline, &chunks);
        }
        done.set(done.get().min(files.earliest_held().unwrap_or(u64::MAX)));
        led.unwrap_or_else(|panic| resume_unwind(panic))?;
        (files.require_whole()).map_err(|error| Error::from_io("pwrite", error))
    })
    .unwrap_or_else(|panic| resume_unwind(panic))
}

/// Sees through the writes that a stopped job has handed out. Their files are longer already, and
/// would be left with zeroes.
fn finish_writes(pipeline: &mut Pipeline<'_, '_>, chunks: &VecDeque<Requested>) {
    for Requested { chunk, tasks, .. } in chunks {
        let (Some(tasks), mut backoff) = (*tasks, Backoff::new()) else {
            return;
        };
        while !pipeline.team.is_done(tasks) {
            if !pipeline.team.lend_a_hand() {
                backoff.wait_in_place();
            }
        }
        if !chunk.has_failed() {
            pipeline.count(&chunk.segments);
        }
    }
}

/// The limit on the workers of a job of `bytes` on crowded CPUs. Writes and page faults have use
/// for every thread, so they get none. One page of the largest piece stands for all of them.
fn crowded_workers(tuning: &Tuning, sinks: &[BoundPiece<Sink<'_>>], bytes: usize) -> usize {
    let is_memory = |piece: &BoundPiece<Sink<'_>>| matches!(piece.host, Sink::Memory(_));
    let is_resident = |piece: &BoundPiece<Sink<'_>>| match piece.host {
        Sink::Memory(rows) => os::is_resident(rows.start as usize + piece.bytes / 2),
        _ => false,
    };
    let only_copies = bytes >= tuning.long_job
        && sinks.iter().all(is_memory)
        && (sinks.iter().max_by_key(|piece| piece.bytes)).is_some_and(is_resident);
    if only_copies {
        tuning.crowded_workers
    } else {
        usize::MAX
    }
}

/// # Safety
/// As [`run`]. `chunks` outlives the pipeline's workers.
unsafe fn lead<'env>(
    pipeline: &mut Pipeline<'_, 'env>,
    hosts: &mut Sinks<'env, '_>,
    chunks: &mut VecDeque<Requested>,
) -> Result<()> {
    // The chunks before this one have arrived, and are being emptied.
    let (mut arrived, mut lag) = (0, 0);
    let pieces = hosts.sinks.iter().map(|piece| match piece.host {
        Sink::Fresh(rows) => (piece.bytes, Some(rows.start as usize)),
        _ => (piece.bytes, None),
    });
    let runtime = pipeline.stager.device().runtime();
    let mut faults = Faults::new(runtime, Direction::Down, pieces);
    while pipeline.cutter.peek().is_some() || !chunks.is_empty() {
        let mut moved = false;
        if chunks.len() < MOST_CHUNKS
            && pipeline.pace.may_send()
            && let Some((chunk, block)) = pipeline.next_chunk()?
        {
            // SAFETY: the chunk is new, and the sinks are the caller's.
            chunks.push_back(unsafe { request(pipeline, hosts, chunk, block) }?);
            if pipeline.tally.done() == 0 && chunks.len() == 1 {
                // They wake while the earliest chunk is on its way.
                pipeline.team.wake();
            }
            // SAFETY: the sinks are the caller's, and a chunk is emptied only after its faults.
            unsafe { faults.post(pipeline.team, pipeline.cutter.cut) };
            moved = true;
        }
        // A thread that empties blocks alone first asks for the next, which then comes meanwhile.
        let asks_again = moved && chunks.len() < arrived + 2;
        let mut earlier = chunks.iter().take(arrived);
        let follows_in_its_file = (chunks.get(arrived))
            .is_some_and(|next| earlier.any(|one| hosts.share_a_lane(&one.chunk, &next.chunk)));
        if let Some(next) = chunks.get_mut(arrived).filter(|_| !asks_again) {
            // What the leader writes cannot be taken back, so all before it is finished first.
            let is_in_turn = arrived == 0 || !hosts.leader_writes(&next.chunk);
            // A fault writes a zero, which must not land on what has been copied.
            let is_ready =
                is_in_turn && faults.are_done(pipeline.team, next.end) && next.receive()?;
            let has_room = is_ready && hosts.make_room(runtime, &next.chunk);
            if has_room || (is_ready && !follows_in_its_file) {
                let most = pipeline.stager.tuning.lagging_chunks;
                lag = if arrived >= BEHIND || lag >= most {
                    lag + 1
                } else {
                    0
                };
                // SAFETY: the chunk has arrived, and stays in `chunks` until its tasks are done.
                next.tasks = Some(unsafe { empty(pipeline, hosts, next, lag >= most, has_room) });
                // A writer may have forked.
                pipeline.stager.device().refuse_if_forked()?;
                (arrived, moved) = (arrived + 1, true);
            }
        }
        while let Some(tasks) = chunks.front().and_then(|oldest| oldest.tasks)
            && pipeline.team.is_done(tasks)
        {
            let Requested { chunk, state, .. } = chunks.pop_front().expect("it was just seen");
            if let State::Arrived(Some(block)) = state {
                pipeline.held -= block.bytes;
            }
            if let Some((good, error)) = pipeline.failure(&chunk) {
                pipeline.count(&good);
                return Err(error);
            }
            pipeline.count(&chunk.segments);
            (arrived, moved) = (arrived - 1, true);
        }
        pipeline.turn(moved)?;
    }
    Ok(())
}

impl Sinks<'_, '_> {
    fn leader_writes(&self, chunk: &Chunk) -> bool {
        let sink = self.sinks[chunk.segments[0].piece].host;
        self.files.lanes.is_none() && matches!(sink, Sink::File(..) | Sink::Writer(_))
    }

    fn share_a_lane(&self, one: &Chunk, other: &Chunk) -> bool {
        let (one, other) = (one.segments[0].piece, other.segments[0].piece);
        self.files.lanes.is_some() && self.files.share_a_file(one, other)
    }

    /// Whether the chunk is for a file, and may be written beside that file's earlier ones.
    fn make_room(&self, runtime: &dyn Runtime, chunk: &Chunk) -> bool {
        let (first, bytes) = (
            chunk.segments[0],
            chunk.segments.last().map_or(0, Segment::end),
        );
        match self.sinks[first.piece].host {
            Sink::File(_, start) if self.files.lanes.is_some() => {
                let offset = start + first.offset as u64;
                self.files.of(first.piece).make_room(runtime, offset, bytes)
            }
            _ => false,
        }
    }
}

impl Requested {
    /// Whether the chunk has arrived.
    fn receive(&mut self) -> Result<bool> {
        match &self.state {
            State::Coming(transfer) if !transfer.is_done() => return Ok(false),
            State::Direct(event) if !event.is_done() => return Ok(false),
            _ => {}
        }
        self.state = State::Arrived(match mem::replace(&mut self.state, State::Arrived(None)) {
            State::Coming(transfer) => Some(transfer.wait()?),
            State::Direct(event) => event.wait().map(|()| None)?,
            State::Arrived(block) => block,
        });
        Ok(true)
    }
}

/// # Safety
/// As [`run`], and the chunk is new from the pipeline.
unsafe fn request<'env>(
    pipeline: &mut Pipeline<'_, 'env>,
    hosts: &Sinks<'env, '_>,
    chunk: Arc<Chunk>,
    block: Option<StagingBlock>,
) -> Result<Requested> {
    let first = chunk.segments[0];
    let piece = &hosts.sinks[first.piece];
    let state = match (block, piece.host) {
        (Some(block), _) => {
            let mut work = Submission::new(pipeline.stream);
            // SAFETY: the segments are the block's, which no task has seen.
            let enqueued = unsafe { pipeline.send(&mut work, &block, &chunk.segments) };
            State::Coming(pipeline.close(work, enqueued, block)?)
        }
        (None, Sink::Memory(rows)) => {
            // SAFETY: the caller says that the memory is valid and otherwise unused for the job.
            State::Direct(unsafe { pipeline.send_pinned(first, rows.start) }?)
        }
        (None, _) => unreachable!("only memory is pinned"),
    };
    Ok(Requested {
        chunk,
        state,
        end: pipeline.cutter.cut,
        tasks: None,
    })
}

/// `lagging` says that the threads are too slow to afford demoting. `has_room` is what
/// [`Sinks::make_room`] said.
///
/// # Safety
/// As [`run`]. The chunk has arrived, and stays until its tasks are done or the workers have left.
unsafe fn empty<'env>(
    pipeline: &mut Pipeline<'_, 'env>,
    hosts: &mut Sinks<'env, '_>,
    Requested { chunk, state, .. }: &Requested,
    lagging: bool,
    has_room: bool,
) -> TaskGroupId {
    let &State::Arrived(Some(StagingBlock { address: block, .. })) = state else {
        return TaskGroupId::default();
    };
    let (runtime, sinks, first) = (
        pipeline.stager.device().runtime(),
        hosts.sinks,
        chunk.segments[0],
    );
    // SAFETY: used for files and writers, whose elements are `Pod` and whose segments tile the
    // start of the block. The GPU has written those, and nothing writes them now.
    let bytes = move |from: usize, to: usize| unsafe {
        slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(block + from), to - from)
    };
    match sinks[first.piece].host {
        sink @ (Sink::Memory(_) | Sink::Fresh(_)) => {
            let copier = if lagging || matches!(sink, Sink::Fresh(_)) {
                pipeline.stager.tuning.copier(Direction::Down, 0)
            } else {
                pipeline.copier()
            };
            return pipeline.share_out(chunk, move |_, _, part| {
                let (Sink::Memory(rows) | Sink::Fresh(rows)) = sinks[part.piece].host else {
                    unreachable!("files and writers have chunks of their own")
                };
                let runs = rows.runs(part).map(|(to, in_block, bytes)| CopyRange {
                    from: block + in_block,
                    to: to as usize,
                    bytes,
                });
                // SAFETY: the runs lie in the block and in the sink, and no other part meets them.
                unsafe { copier.copy(runs) };
            });
        }
        Sink::File(file, start) if hosts.files.lanes.is_some() => {
            let (target, chunk) = (hosts.files.of(first.piece), Arc::clone(chunk));
            let place = (file, start + first.offset as u64);
            return pipeline.team.post(1, move |_| {
                let all = bytes(0, chunk.segments.last().map_or(0, Segment::end));
                if let Err((done, error)) = target.write(runtime, place, all, has_room) {
                    let index = chunk.segments.partition_point(|one| one.end() <= done);
                    let (at, call) = ((index, done - chunk.segments[index].in_block), "pwrite");
                    chunk.fail(IoFailure { at, call, error });
                }
            });
        }
        _ => {}
    }
    // Here all that comes before the chunk has been counted.
    let mut in_job = pipeline.tally.done() as u64;
    for (index, segment) in chunk.segments.iter().enumerate() {
        let (piece, bytes) = (
            &sinks[segment.piece],
            bytes(segment.in_block, segment.end()),
        );
        let (call, written) = match piece.host {
            Sink::File(file, start) => {
                let place = (file, start + segment.offset as u64);
                let target = hosts.files.of(segment.piece);
                // A byte that is held back is not counted, and a retry from there would give a writer
                // some bytes twice.
                let written = match hosts.writers.is_empty() {
                    true => target.write_in_order(runtime, place, (bytes, in_job)),
                    false => target.write(runtime, place, bytes, false),
                };
                ("pwrite", written)
            }
            Sink::Writer(writer) => {
                let is_last = segment.offset + segment.bytes == piece.bytes;
                write_to(&mut hosts.writers[writer], bytes, is_last)
            }
            Sink::Memory(_) | Sink::Fresh(_) => unreachable!("memory has chunks of its own"),
        };
        if let Err((done, error)) = written {
            let at = (index, done);
            chunk.fail(IoFailure { at, call, error });
            break;
        }
        in_job += segment.bytes as u64;
    }
    TaskGroupId::default()
}

/// The call that was made last, and how it went.
fn write_to(
    writer: &mut dyn Write,
    bytes: &[u8],
    is_last: bool,
) -> (&'static str, Result<(), file::Shortfall>) {
    let write = |done| writer.write(&bytes[done..]);
    match file::repeat(bytes.len(), io::ErrorKind::WriteZero, write) {
        // A buffered writer would otherwise fail in its destructor, unheard.
        Ok(()) if is_last => (
            "flush",
            writer.flush().map_err(|error| (bytes.len(), error)),
        ),
        written => ("write", written),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn only_long_copies_into_resident_memory_are_limited_on_crowded_cpus() {
        let tuning = Tuning::default();
        let mut memory = memmap2::MmapMut::map_anon(8 << 20).unwrap();
        let rows = Rows::of_slice(&raw const memory[..]);
        let limit = |hosts: &[Sink<'_>], job| {
            let (device, bytes) = (0, 8 << 20);
            let piece = |&host| BoundPiece {
                host,
                device,
                bytes,
            };
            crowded_workers(&tuning, &Vec::from_iter(hosts.iter().map(piece)), job)
        };
        let (sink, long) = (Sink::Memory(rows), tuning.long_job);
        assert_eq!(limit(&[sink], long), usize::MAX);
        memory.fill(1);
        assert_eq!(limit(&[sink], long), tuning.crowded_workers);
        assert_eq!(limit(&[sink], long - 1), usize::MAX);
        assert_eq!(limit(&[Sink::Fresh(rows), sink], long), usize::MAX);
        assert_eq!(limit(&[Sink::Writer(0), sink], long), usize::MAX);
    }
}
