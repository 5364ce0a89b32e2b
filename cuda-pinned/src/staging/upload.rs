//! Leading an upload: fill blocks, then send them in order.

use std::cell::Cell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::panic::resume_unwind;
use std::ptr;
use std::sync::Arc;

use super::blocks::StagingBlock;
use super::chunk::{Arrangement, Cutter, Outline};
use super::faults::Faults;
use super::file::{self, Mapping, Opened, Reopened};
use super::list::BoundPiece;
use super::pipeline::{self, BoundJob, Pipeline, Schedule};
use super::single::arrange_memory;
use super::source::{Handle, Source, read_from};
use super::tasks::{Chunk, IoFailure};
use crate::error::Result;
use crate::os::HUGE_PAGE;
use crate::os::team::{MOST_TASKS, TaskGroupId};
use crate::runtime::Direction;
use crate::trace::event;
use crate::transfer::{Submission, Transfer};

/// Rows of a file that are shorter than this come out of a mapping. With a `pread` each, rows of
/// 4 KiB measured a third of the speed, and rows of 32 KiB the same.
const LONG_ROW: usize = 32 << 10;

/// The most chunks that are cut and not yet sent.
const MOST_FILLING: usize = 32;

/// With more tasks than this, posting a chunk's could have to wait for room in the team's queue. A
/// child that a `fill` function forked meanwhile would wait there for good.
const MOST_POSTED: usize = 3 * MOST_TASKS;

struct Filling<'a> {
    chunk: Arc<Chunk>,
    /// The copies of its leading shares. Before the block, since dropping it waits for them.
    work: Submission<'a>,
    /// How many leading shares are filled, and how many of those sent.
    filled: usize,
    sent: usize,
    /// `None` for pinned memory, which needs no filling.
    block: Option<StagingBlock>,
    tasks: TaskGroupId,
}

/// The host's side of an upload.
struct Sources<'env, 'r> {
    sources: &'env [BoundPiece<Source<'env>>],
    outlines: &'env [Outline],
    readers: &'env mut [Box<dyn Read + 'r>],
    reopened: Option<Opened<'env, Reopened>>,
    mapped: Opened<'env, Mapping>,
}

impl<'env> Sources<'env, '_> {
    /// Those of large slices, which may be mappings. A job with a `fill` function has none, since
    /// they would go beyond [`MOST_POSTED`].
    fn faults(&self, pipeline: &Pipeline<'_, 'env>) -> Faults<'env> {
        let fills = (self.sources.iter()).any(|piece| matches!(piece.host, Source::Fill(..)));
        let is_shared = !fills && pipeline.team.workers() > 0;
        let pieces = self.sources.iter().zip(self.outlines).filter(|_| is_shared);
        let pieces = pieces.map(
            |(piece, outline)| match (&piece.host, outline.arrangement) {
                (Source::Memory(rows), Arrangement::Bytes)
                    if rows.is_contiguous() && piece.bytes >= 2 * HUGE_PAGE =>
                {
                    (piece.bytes, Some(rows.start as usize))
                }
                _ => (piece.bytes, None),
            },
        );
        Faults::new(pipeline.stager.device().runtime(), Direction::Up, pieces)
    }
}

/// Runs an upload. The sources are free once it returns, and the copies are in stream order.
///
/// # Safety
/// Each piece's device memory is bound to the job, and each `Source::Memory` is valid and
/// unwritten for this call.
pub(super) unsafe fn run<'env>(
    mut job: BoundJob<'env, '_>,
    sources: &'env [BoundPiece<Source<'env>>],
    readers: &'env mut [Box<dyn Read + '_>],
    direct_io: bool,
) -> Result<()> {
    let mut asked: Option<(&File, bool)> = None;
    let outline = |piece: &'env BoundPiece<Source<'env>>| {
        Ok(piece.outline(match piece.host {
            Source::Memory(rows) => {
                arrange_memory(&mut job.bound, Direction::Up, rows, piece.bytes)?
            }
            Source::File(file, rows) if rows.is_contiguous() => {
                asked.take_if(|(known, _)| !ptr::eq(*known, file));
                match asked.get_or_insert_with(|| (file, direct_io || file::is_direct(file))) {
                    (_, true) => Arrangement::Pages(rows.start),
                    (_, false) => Arrangement::Bytes,
                }
            }
            Source::File(..) => Arrangement::Bytes,
            Source::Fill(size, align, _) => Arrangement::Elements { size, align },
            Source::Reader(_) => Arrangement::Alone,
        }))
    };
    let outlines = sources.iter().map(outline).collect::<Result<Vec<_>>>()?;
    let schedule = Schedule {
        direction: Direction::Up,
        cutter: Cutter::new(outlines.clone()),
        threads: usize::MAX,
        crowded_workers: usize::MAX,
    };
    let mut hosts = Sources {
        sources,
        outlines: &outlines,
        readers,
        reopened: direct_io.then(Opened::new),
        mapped: Opened::new(),
    };
    // Out here, so that on every way out the blocks go back only after the workers have left.
    let mut filling = VecDeque::new();
    let ran = pipeline::run(job, schedule, &Cell::new(0), |pipeline| {
        // SAFETY: the caller's promise, and `filling` outlives the workers.
        unsafe { lead(pipeline, &mut hosts, &mut filling) }
    });
    // A job that stops early does not wait for its stream: a block that is partly sent is parked.
    for Filling { work, block, .. } in filling {
        _ = block.map(|block| Transfer::<StagingBlock>::of(work, Ok(()), block));
    }
    ran.unwrap_or_else(|panic| resume_unwind(panic))
}

/// # Safety
/// As [`run`]. `filling` outlives the pipeline's workers.
unsafe fn lead<'env>(
    pipeline: &mut Pipeline<'_, 'env>,
    hosts: &mut Sources<'env, '_>,
    filling: &mut VecDeque<Filling<'env>>,
) -> Result<()> {
    // What is left of these at the end is parked, as any dropped transfer is.
    let mut sent = VecDeque::<Transfer<StagingBlock>>::new();
    let mut faults = hosts.faults(pipeline);
    while pipeline.cutter.peek().is_some() || !filling.is_empty() {
        let mut moved = false;
        while (filling.front()).is_some_and(|next| pipeline.team.is_done(next.tasks))
            && (filling[0].sent > 0 || pipeline.pace.may_send())
        {
            let next = filling.pop_front().expect("it was just seen");
            // SAFETY: its tasks are done, and the sources are the caller's.
            sent.extend(unsafe { send(pipeline, hosts, next) }?);
            moved = true;
        }
        if let Some(oldest) = filling.front_mut() {
            // SAFETY: it is the oldest chunk that is not sent, and `run` sees to its block.
            moved |= unsafe { send_early(pipeline, oldest) }?;
        }
        // A reader can block, and what it gives up cannot be put back, so all before it go first.
        let may_cut = match pipeline.cutter.peek() {
            None => false,
            Some(Arrangement::Alone) => filling.is_empty(),
            Some(_) => {
                let posted: usize = filling.iter().map(|one| one.chunk.shares.count).sum();
                filling.len() < MOST_FILLING && posted <= MOST_POSTED
            }
        };
        if may_cut && let Some((chunk, block)) = pipeline.next_chunk()? {
            // SAFETY: the sources are the caller's. The copies need not wait for the faults.
            unsafe { faults.post(pipeline.team, pipeline.cutter.cut) };
            // This forgets those that have ended.
            faults.are_done(pipeline.team, pipeline.cutter.cut);
            let tasks = TaskGroupId::default();
            filling.push_back(Filling {
                chunk,
                work: Submission::new(pipeline.stream),
                filled: 0,
                sent: 0,
                block,
                tasks,
            });
            let newest = filling.back_mut().expect("it was just added");
            // SAFETY: the chunk is new, and stays in `filling` until its tasks are done.
            newest.tasks = unsafe { fill(pipeline, hosts, newest) };
            // A reader or a `fill` function may have forked.
            pipeline.stager.device().refuse_if_forked()?;
            moved = true;
        } else if may_cut && sent.front().is_some_and(Transfer::is_done) {
            pipeline.held -= sent.pop_front().expect("it was just seen").wait()?.bytes;
            moved = true;
        }
        pipeline.turn(moved)?;
    }
    Ok(())
}

/// # Safety
/// As [`run`]. The chunk is new, and its block stays until its tasks are done or the workers have
/// left.
unsafe fn fill<'env>(
    pipeline: &mut Pipeline<'_, 'env>,
    hosts: &mut Sources<'env, '_>,
    Filling { chunk, block, .. }: &Filling<'_>,
) -> TaskGroupId {
    let (Some(block), first) = (block.as_ref().map(|b| b.address), chunk.segments[0]) else {
        return TaskGroupId::default();
    };
    if let Source::Reader(index) = hosts.sources[first.piece].host {
        // SAFETY: the segment has the block to itself, from its start.
        let read = unsafe { read_from(&mut hosts.readers[index], block, first.bytes) };
        if let Err((done, error)) = read {
            let (at, call) = ((0, done), "read");
            chunk.fail(IoFailure { at, call, error });
        }
        return TaskGroupId::default();
    }
    let (device, sources, outlines) = (pipeline.stager.device(), hosts.sources, hosts.outlines);
    let (runtime, copier) = (device.runtime(), pipeline.copier());
    let mut handle = |piece: usize| match (&sources[piece].host, &mut hosts.reopened) {
        (&Source::File(file, rows), Some(reopened)) if rows.is_contiguous() => {
            Handle::Direct(reopened.get(file, || {
                let reopened = Reopened::new(file);
                if reopened.is_none() {
                    event!(
                        INFO,
                        device,
                        "falling back on the page cache",
                        files = 1usize
                    );
                }
                reopened
            }))
        }
        (&Source::File(file, rows), _) if rows.row < LONG_ROW => {
            Handle::Mapped(hosts.mapped.get(file, || Mapping::to_read(runtime, file)))
        }
        _ => Handle::Callers,
    };
    let handles = Vec::from_iter(chunk.segments.iter().map(|segment| handle(segment.piece)));
    pipeline.share_out(chunk, move |chunk, index, part| {
        let piece = (&outlines[part.piece], &handles[index]);
        // SAFETY: parts share no page, an element belongs to the part that it starts in, and the
        // caller keeps the block and vouches for the source.
        let loaded = unsafe {
            sources[part.piece]
                .host
                .load((runtime, copier), piece, (block, part))
        };
        if let Err((done, error)) = loaded {
            let at = (index, part.offset - chunk.segments[index].offset + done);
            let call = "pread";
            chunk.fail(IoFailure { at, call, error });
        }
    })
}

/// Sends the leading shares of a chunk that is still being filled, if enough of them are ready.
///
/// # Safety
/// As [`run`]. All chunks before this one are sent, and its block outlives its work.
unsafe fn send_early(pipeline: &mut Pipeline<'_, '_>, filling: &mut Filling<'_>) -> Result<bool> {
    let (chunk, filled, sent) = (&filling.chunk, &mut filling.filled, &mut filling.sent);
    *filled = chunk.leading_shares(*filled);
    let enough = pipeline
        .stager
        .tuning
        .early_copy(pipeline.tally.done(), pipeline.tally.total);
    let is_due = (*filled - *sent) * chunk.shares.step >= enough && *filled < chunk.shares.count;
    let Some(block) = filling
        .block
        .as_ref()
        .filter(|_| is_due && !chunk.has_failed())
    else {
        return Ok(false);
    };
    if *sent == 0 && !pipeline.pace.may_send() {
        return Ok(false);
    }
    let ready = chunk.shares.get(&chunk.segments, *sent..*filled);
    let segments = Vec::from_iter(ready.map(|(_, segment)| segment));
    // SAFETY: the tasks of these shares have ended, and later ones write only behind them.
    let enqueued = unsafe { pipeline.send(&mut filling.work, block, &segments) };
    filling.work.step_out();
    enqueued?;
    pipeline.count(&segments);
    *sent = *filled;
    Ok(true)
}

/// Sends the rest of a chunk, or as much of it as is good before failing.
///
/// # Safety
/// As [`run`], and the chunk's tasks are done.
unsafe fn send(
    pipeline: &mut Pipeline<'_, '_>,
    hosts: &Sources<'_, '_>,
    mut filling: Filling<'_>,
) -> Result<Option<Transfer<StagingBlock>>> {
    let chunk = &filling.chunk;
    let failure = pipeline.failure(chunk);
    let good = failure.as_ref().map_or(&chunk.segments, |(good, _)| good);
    let rest = chunk.shares.get(good, filling.sent..chunk.shares.count);
    let segments = Vec::from_iter(rest.map(|(_, segment)| segment));
    let sent = match (&filling.block, &hosts.sources[chunk.segments[0].piece].host) {
        (Some(block), _) => {
            // SAFETY: the segments are the block's, and its tasks are done.
            let enqueued = unsafe { pipeline.send(&mut filling.work, block, &segments) };
            let block = filling.block.expect("it was just seen");
            Some(pipeline.close(filling.work, enqueued, block)?)
        }
        (None, Source::Memory(rows)) => {
            // SAFETY: the caller says that the memory is valid and unwritten for the job.
            unsafe { pipeline.send_pinned(segments[0], rows.start) }?;
            None
        }
        (None, _) => unreachable!("only memory is pinned"),
    };
    pipeline.count(&segments);
    failure.map_or(Ok(sent), |(_, error)| Err(error))
}
