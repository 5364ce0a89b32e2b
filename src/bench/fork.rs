//! What pinned memory adds to a `fork`, and what it costs to get memory that adds nothing.

use std::io;

use anyhow::{Result, ensure};
use cuda_pinned::{AllocOptions, DeviceBuf, PinnedBuf, Pool, Stager, Stream};
use cuda_pinned_rig::data;

use super::alloc::check;
use super::frame::{Benchmark, Context, Row, Samples, Setting, Side, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "fork",
    about: "a fork beside pinned memory, and getting memory that is shared across one",
    settings: &[
        Setting::new("pinned", "8G", "8M").costs(1),
        Setting::new("sizes", "1G", "3M").costs(1),
        Setting::new("rounds", "5", "1"),
    ],
    run,
};

const MIB: usize = 1 << 20;
const MOST_MICROSECONDS: f64 = 50_000.0;
const SEED: u64 = 1;

fn run(cx: &Context) -> Result<()> {
    for bytes in cx.numbers("pinned")? {
        beside_a_pool(cx, bytes)?;
        beside_shared_buffers(cx, bytes)?;
    }
    cx.numbers("sizes")?
        .into_iter()
        .try_for_each(|bytes| getting_shared(cx, bytes))
}

fn beside_a_pool(cx: &Context, bytes: usize) -> Result<()> {
    let (gpu, piece) = (cx.device(), (bytes / 128).next_multiple_of(4096).max(4096));
    let (stager, stream) = (Stager::new(gpu)?, Stream::new(gpu)?);
    let (dev, values) = (
        DeviceBuf::zeroed(gpu, piece)?,
        data::random::<u8>(piece, SEED),
    );
    stager.upload(&stream, &values, &dev)?;
    data::compare(&stager.download_vec(&stream, &dev)?, &values)?;

    let pool = Pool::builder(gpu).limit(bytes).build()?;
    let use_one = |_| {
        Ok(stream
            .download(&dev, pool.alloc_dirty::<u8>(piece)?)?
            .wait()?)
    };
    drop(
        (0..bytes / piece)
            .map(use_one)
            .collect::<Result<Vec<_>>>()?,
    );
    let pinned = pool.stats().pinned_bytes;
    let row = forks(cx, "stager and emptied pool", &[])?;
    cx.report(row.bytes(pinned).at_most(MOST_MICROSECONDS))?;

    let mut live = [pool.alloc_dirty::<u8>(MIB.min(piece))?];
    data::fill(&mut live[0], SEED);
    cx.report(forks(cx, "one live block", &live)?.bytes(pinned))?;
    // The GPU must still reach the parent's pages, those that the children were not given too.
    data::compare(&use_one(0)?, &values)
        .and_then(|()| data::check(&live[0], SEED))
        .map_err(Into::into)
}

fn beside_shared_buffers(cx: &Context, bytes: usize) -> Result<()> {
    const COUNT: usize = 8;
    let (options, each) = (shared(), bytes.div_ceil(COUNT));
    let buffers = (0..COUNT).map(|_| options.alloc::<u8>(cx.device(), each));
    let buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let row = forks(cx, "live shared buffers", &[])?;
    buffers.iter().try_for_each(|buffer| check(cx, buffer))?;
    cx.report(row.bytes(COUNT * each).at_most(MOST_MICROSECONDS))
}

fn getting_shared(cx: &Context, bytes: usize) -> Result<()> {
    let (ours, baseline) = cx.compare(cx.number("rounds")?, |side, watch| match side {
        Side::Ours => {
            let buffer = watch.time(|| shared().alloc::<u8>(cx.device(), bytes))?;
            check(cx, &buffer)?;
            Ok(buffer.free()?)
        }
        Side::Baseline(bare) => watch.time(|| bare.host_alloc(bytes)).map(drop),
    })?;
    let row = Row::speed("getting shared memory", bytes, &ours, &baseline);
    cx.report((row.against("cudaHostAlloc")).at_least((bytes >= 1 << 30).then_some(6.0)))
}

fn shared() -> AllocOptions {
    AllocOptions::new().shared_across_fork(true)
}

/// Times `fork` in the parent. Each child checks its copy of the `live` buffers.
fn forks(cx: &Context, name: &str, live: &[PinnedBuf<u8>]) -> Result<Row> {
    let [samples] = interleave(cx.number("rounds")?, |_, watch| {
        // SAFETY: the child reads memory and ends, with no lock and no allocation.
        let child = watch.time(|| unsafe {
            match libc::fork() {
                0 => libc::_exit(
                    live.iter()
                        .any(|one| data::check(one, SEED).is_err())
                        .into(),
                ),
                -1 => Err(io::Error::last_os_error()),
                child => Ok(child),
            }
        })?;
        let mut status = -1;
        // SAFETY: the call writes only `status`.
        unsafe { libc::waitpid(child, &raw mut status, 0) };
        ensure!(status == 0, "a child did not get its copy of a live buffer");
        Ok(())
    })?;
    Ok(Row::time(name, &samples, &Samples::default()))
}
