//! Staged copies that are awaited: many at once, and many that are cancelled.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use anyhow::{Result, ensure};
use cuda_pinned::{DeviceBuf, Stager, Stream};

use super::{Ground, compare, parts};
use crate::bench::frame::{Benchmark, Context, Row, Setting, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "async",
    about: "tasks that await staged copies, against one blocking job of the same bytes",
    settings: &[
        Setting::new("tasks", "64", "4"),
        Setting::new("size", "16M", "256K"),
        Setting::new("cancelled", "1000", "20"),
        Setting::new("rounds", "11", "1"),
    ],
    run,
};

/// The size of a body that is never sent.
const CANCELLED_BYTES: usize = 1 << 20;

fn run(cx: &Context) -> Result<()> {
    let stager = Stager::new(cx.device())?;
    cancelled(cx, &stager)?;
    many_tasks(cx, &stager)
}

fn many_tasks(cx: &Context, stager: &Stager) -> Result<()> {
    let (tasks, size) = (cx.number("tasks")?, cx.number("size")?);
    let bytes = tasks.saturating_mul(size);
    cx.require_memory(bytes.saturating_mul(4))?;
    let ground = Ground::new(cx, bytes)?;
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let mut bodies = vec![vec![0; size]; tasks];
    for (name, up) in [("up", true), ("down", false)] {
        let [ours, blocking] = interleave(cx.number("rounds")?, |way, watch| {
            if way == 1 {
                return ground.turn(stager, up, (bytes, 1), watch);
            }
            let (from, to) = ground.next_places(bytes);
            let expected = &ground.source[from..from + bytes];
            let dev = match up {
                true => ground.target.slice(to..to + bytes)?,
                false => ground.mirror.slice(from..from + bytes)?,
            };
            if up {
                let pairs = bodies.iter_mut().zip(expected.chunks(size));
                pairs.for_each(|(body, part)| body.copy_from_slice(part));
            }
            let work = mem::take(&mut bodies).into_iter().zip(parts(&dev, size)?);
            watch.time(|| {
                let spawned = Vec::from_iter(work.map(|(body, part)| {
                    let (stager, stream) = (stager.clone(), ground.stream.clone());
                    runtime.spawn(async move {
                        match up {
                            true => stager.upload_async(&stream, body, part).await,
                            false => stager.download_async(&stream, part, body).await,
                        }
                    })
                }));
                for task in spawned {
                    bodies.push(runtime.block_on(task)??);
                }
                anyhow::Ok(())
            })?;
            ground.check_device(&dev, expected)?;
            let mut pairs = bodies.iter().zip(expected.chunks(size));
            pairs.try_for_each(|(body, part)| compare(body, part))
        })?;
        let row = Row::speed(name, bytes, &ours, &blocking).with("tasks", Some(tasks));
        cx.report(row.against("one blocking job").at_least(up.then_some(0.9)))?;
    }
    Ok(())
}

/// Counts as alive for as long as its clone of the token is.
struct Body(
    Vec<u8>,
    #[expect(dead_code, reason = "it is counted")] Arc<()>,
);

impl AsRef<[u8]> for Body {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

fn cancelled(cx: &Context, stager: &Stager) -> Result<()> {
    let (count, stream, token) = (
        cx.number("cancelled")?,
        Stream::new(cx.device())?,
        Arc::new(()),
    );
    cx.require_memory(count.saturating_mul(CANCELLED_BYTES))?;
    let dev = DeviceBuf::zeroed(cx.device(), CANCELLED_BYTES)?;
    let body = |_| Body(vec![1; CANCELLED_BYTES], Arc::clone(&token));
    let (bodies, one_more) = (Vec::from_iter((0..count).map(body)), body(count));
    let threads = || fs::read_dir("/proc/self/task").ok().map(Iterator::count);

    let hold = cx.rig().hold(&stream)?;
    // The watcher serves the whole process, and starts with this one.
    let mut copies = vec![stager.upload_async(&stream, one_more, &dev)];
    let before = threads();
    copies.extend((bodies.into_iter()).map(|body| stager.upload_async(&stream, body, &dev)));
    thread::sleep(Duration::from_millis(20));
    let more = Option::zip(threads(), before).map(|(now, before)| now.saturating_sub(before));
    drop(copies);
    ensure!(!hold.timed_out(), "something waited for the busy stream");
    hold.release();

    let ended = Instant::now();
    while Arc::strong_count(&token) > 1 {
        ensure!(ended.elapsed().as_secs() < 10, "the memory never came back");
        thread::sleep(Duration::from_micros(200));
    }
    let millis = ended.elapsed().as_secs_f64() * 1e3;
    let report = |row: Row| cx.report(row.with("futures", Some(count)));
    if let Some(more) = more {
        report(
            Row::count("Threads behind a busy stream", "threads", more as f64, None).at_most(0.0),
        )?;
    }
    if !cx.simulated() {
        report(
            Row::count("Cancelled, their memory is back in", "ms", millis, None).at_most(100.0),
        )?;
    }
    Ok(())
}
