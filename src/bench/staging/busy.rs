//! The stager where it has the least to offer: beside busy threads, on one thread, and beside a
//! large job of its own.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cuda_pinned::{DeviceBuf, Stager, Stream};

use super::{GIB, Ground, SHIFT, compare, sizes, tuning};
use crate::bench::frame::{Benchmark, Context, Row, Samples, Setting, Side};
use crate::machine;

pub const BENCHMARK: Benchmark = Benchmark {
    name: "staged-busy",
    about: "the stager beside busy threads, on one thread, and beside a large job",
    settings: &[
        Setting::new("sizes", "64K,256K,1M,4M,16M,64M,1G", "64K,1M"),
        Setting::new("parts", PARTS, PARTS),
        Setting::new("busy_per_cpu", "1,3", "1"),
        Setting::new("large", "4G", "4M"),
        Setting::new("variants", "default", "default"),
        Setting::new("rounds", "auto", "1"),
    ],
    run,
};

const PARTS: &str = "busy,alone,beside";
const SMALL: usize = 128 << 10;

fn run(cx: &Context) -> Result<()> {
    let (sizes, largest) = sizes(cx)?;
    for part in cx.words("parts")? {
        match part {
            "busy" => {
                let ground = Ground::new(cx, largest)?;
                for per_cpu in cx.numbers("busy_per_cpu")? {
                    let count = per_cpu * machine::cpus();
                    for (variant, stager) in tuning::stagers(cx)? {
                        let describe = |row: Row, bytes| {
                            let row = row.with("busy", Some(count)).with("variant", variant);
                            row.at_least(if bytes >= GIB { 1.5 } else { 0.9 })
                        };
                        let compare = || by_total_time(cx, (&ground, &stager), &sizes, describe);
                        beside_busy_threads(count, compare)?;
                    }
                }
            }
            "alone" => {
                let ground = Ground::new(cx, largest)?;
                let stager = Stager::builder(cx.device()).threads(1).build()?;
                let describe = |row: Row, _| row.with("threads", Some(1)).at_least(0.9);
                by_total_time(cx, (&ground, &stager), &sizes, describe)?;
            }
            "beside" => {
                let large = cx.number("large")?.max(SMALL);
                let ground = Ground::new(cx, large)?;
                for (variant, stager) in tuning::stagers(cx)? {
                    for up in [true, false] {
                        let row = beside_a_large_job(cx, (&ground, &stager), large, up)?;
                        cx.report(row.with("variant", variant))?;
                    }
                }
            }
            _ => bail!("there is no part {part:?}; there are: {PARTS}"),
        }
    }
    Ok(())
}

/// Raises its flag when it is dropped, so that a failure or a panic ends the other threads too.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn beside_busy_threads(count: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let stopped = AtomicBool::new(false);
    thread::scope(|threads| {
        let _stop = Stop(&stopped);
        for _ in 0..count {
            thread::Builder::new().spawn_scoped(threads, || {
                while !stopped.load(Relaxed) {
                    std::hint::black_box(());
                }
            })?;
        }
        work()
    })
}

fn by_total_time(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    sizes: &[usize],
    describe: impl Fn(Row, usize) -> Row,
) -> Result<()> {
    for (name, up) in [("up", true), ("down", false)] {
        for &bytes in sizes {
            let job @ (_, repeats) = (bytes, ground.repeats(bytes));
            let rounds = (3 * GIB / 2 / (bytes * repeats)).clamp(2, 16);
            let rounds = cx.choice("rounds")?.unwrap_or(rounds);
            let (ours, driver) = cx.compare(rounds, |side, watch| match side {
                Side::Ours => ground.turn(stager, up, job, watch),
                Side::Baseline(bare) => ground.bare_turn((bare, None), up, job, watch),
            })?;
            let [ours, driver] = [ours, driver].map(|side| side.by_total().per(repeats));
            let row = Row::speed(name, bytes, &ours, &driver).against("cudaMemcpyAsync");
            cx.report(describe(row, bytes))?;
        }
    }
    Ok(())
}

/// The time within which 99 of 100 small copies end, while large ones go the same way.
fn beside_a_large_job(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    large: usize,
    up: bool,
) -> Result<Row> {
    let (stream, dev) = (
        Stream::new(cx.device())?,
        DeviceBuf::zeroed(cx.device(), SMALL)?,
    );
    let (source, mirror) = (&ground.source, &ground.mirror);
    let small_copies = |stopped: &AtomicBool, seconds: &mut Vec<f64>| {
        let mut back = vec![0; SMALL];
        loop {
            let from = seconds.len() % 32 * SHIFT;
            let (expected, began) = (&source[from..from + SMALL], Instant::now());
            if up {
                stager.upload(&stream, expected, &dev)?;
                stream.synchronize()?;
                seconds.push(began.elapsed().as_secs_f64());
                stream.scope(|s| s.download(&dev, &mut back))?;
            } else {
                stager.download(&stream, mirror.slice(from..from + SMALL)?, &mut back)?;
                seconds.push(began.elapsed().as_secs_f64());
            }
            compare(&back, expected)?;
            thread::sleep(Duration::from_micros(200));
            if stopped.load(Relaxed) {
                return anyhow::Ok(());
            }
        }
    };
    let seconds = std::cell::RefCell::new(Vec::new());
    // The small copies run only while the large one does, and not while it is checked.
    let beside = |job: &mut dyn FnMut() -> cuda_pinned::Result<()>| {
        let (stopped, seconds) = (AtomicBool::new(false), &mut *seconds.borrow_mut());
        thread::scope(|threads| {
            let stop = Stop(&stopped);
            let small = threads.spawn(|| small_copies(&stopped, seconds));
            job()?;
            drop(stop);
            small.join().expect("copying does not panic")
        })
    };
    for _ in 0..cx.choice("rounds")?.unwrap_or(5) {
        let (watch, stream) = (&mut Default::default(), &ground.stream);
        if up {
            ground.uploads((large, 1), watch, |from, to| {
                beside(&mut || stager.upload(stream, from, to))
            })?;
        } else {
            ground.downloads((large, 1), watch, |from, to| {
                beside(&mut || stager.download(stream, from, to))
            })?;
        }
    }
    let name = if up {
        "up, 99 in 100"
    } else {
        "down, 99 in 100"
    };
    let within = Samples::within(&seconds.into_inner(), 0.99);
    Ok(Row::time(name, &within, &Samples::default())
        .bytes(SMALL)
        .at_most(2000.0))
}
