//! Worker processes write batches into a shared pool, and one thread uploads them as they come.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context as _, Result};
use cuda_pinned::{DeviceBuf, DeviceView, SharedMemory, SharedPool, Stream, WaitMode};
use cuda_pinned_rig::data;

use super::super::frame::{Context, Row, Side};
use super::peer::{Batches, Peer, Role, receive, send};

/// A worker that has died shows as silence for this long.
const PATIENCE: Duration = Duration::from_secs(20);
/// Each worker has its next order already when it finishes one.
const ORDERS_AHEAD: usize = 2;

struct Loader {
    workers: Vec<Peer>,
    answers: UnixStream,
    pool: SharedPool,
    stream: Stream,
    /// Where each batch of a round goes, so that all can be checked afterwards.
    places: Vec<DeviceView<u8>>,
}

impl Loader {
    /// One round, of the batches from number `first` on.
    fn feed(&self, first: usize) -> Result<()> {
        let (bytes, mut numbers) = (self.places[0].len(), first..first + self.places.len());
        let mut ordered = HashMap::new();
        let mut order = |worker: usize, ordered: &mut HashMap<_, _>| {
            let Some(number) = numbers.next() else {
                return anyhow::Ok(());
            };
            let block = self.pool.alloc_timeout(bytes, PATIENCE)?;
            let offset = block.shared_offset().expect("the pool's memory is shared");
            ordered.insert(number, (worker, block));
            Ok(send(&self.workers[worker].socket, [number, offset])?)
        };
        let ahead = ORDERS_AHEAD * self.workers.len();
        for turn in 0..ahead.min(self.pool.stats().limit_bytes / bytes.next_multiple_of(4096)) {
            order(turn % self.workers.len(), &mut ordered)?;
        }
        while !ordered.is_empty() {
            let [number, _] = receive(&self.answers).context("a worker did not answer")?;
            let (worker, block) = ordered
                .remove(&number)
                .context("nobody ordered that batch")?;
            drop(self.stream.upload(block, &self.places[number - first])?);
            order(worker, &mut ordered)?;
        }
        Ok(self.stream.synchronize()?)
    }
}

pub fn run(cx: &Context) -> Result<()> {
    let (gpu, workers, bytes) = (cx.device(), cx.number("workers")?, cx.number("batch")?);
    let (count, rounds) = (cx.number("batches")?, cx.number("rounds")?);
    let total = bytes.saturating_mul(count);
    let blocks = workers.saturating_mul(cx.number("blocks")?);
    let on_host = bytes.saturating_mul(blocks.saturating_add(workers));
    cx.require_memory(on_host.saturating_add(if cx.simulated() { total } else { 0 }))?;

    let memory = SharedMemory::create(blocks * bytes.next_multiple_of(4096))?;
    let (dev, all) = (DeviceBuf::<u8>::zeroed(gpu, total)?, count * (rounds + 1));
    let (answers, theirs) = UnixStream::pair()?;
    answers.set_read_timeout(Some(PATIENCE))?;
    let start = |_| {
        let worker = Peer::start(
            cx,
            Role::Fill,
            [bytes, all],
            Some(theirs.try_clone()?.into()),
        )?;
        memory.send(&worker.socket)?;
        Ok(worker)
    };
    let places = (0..count).map(|n| dev.slice(n * bytes..(n + 1) * bytes));
    let loader = Loader {
        workers: (0..workers).map(start).collect::<Result<_>>()?,
        answers,
        pool: SharedPool::new(gpu, super::pin(gpu, &memory, cx.choice("part")?)?)?,
        stream: Stream::new(gpu)?.with_wait_mode(WaitMode::Sleep),
        places: places.collect::<Result<_, _>>()?,
    };

    let (batches, stream) = (Batches::new(bytes, all), Stream::new(gpu)?);
    let mut back = cuda_pinned::alloc::<u8>(gpu, bytes)?;
    let mut pinned = cx.bare().map(|bare| bare.host_alloc(bytes)).transpose()?;
    (pinned.iter_mut()).for_each(|pinned| pinned.copy_from_slice(batches.get(all)));
    let mut first = 0;
    let (ours, baseline) = cx.compare(rounds, |side, watch| {
        if let (Side::Baseline(bare), Some(pinned)) = (side, &pinned) {
            return watch.time(|| {
                let enqueued = loader.places.iter().try_for_each(|place| {
                    // SAFETY: the sizes are equal, and the stream is waited for below.
                    unsafe { bare.upload(&stream, pinned, place.device_address()) }
                });
                enqueued.and(bare.synchronize(&stream))
            });
        }
        watch.time(|| loader.feed(first))?;
        for (number, place) in (first..).zip(&loader.places) {
            stream.scope(|s| s.download(place, &mut back))?;
            data::compare(&back, batches.get(number)).with_context(|| format!("batch {number}"))?;
        }
        first += count;
        Ok(())
    })?;
    let row = Row::speed("Batches from workers", total, &ours, &baseline);
    cx.report(
        (row.against("cudaMemcpyAsync")
            .with("workers", Some(workers)))
        .at_least(0.6),
    )?;
    match ours.cores().filter(|_| !cx.simulated()) {
        Some(cores) => {
            cx.report(Row::count("The parent's CPU use", "cores", cores, None).at_most(1.0))
        }
        None => Ok(()),
    }
}
