//! Pinned memory that processes share: getting it, copying from it, and feeding a GPU through it.

mod loader;
mod peer;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cuda_pinned::{Device, DeviceBuf, HostView, SharedMemory, Stream};
use cuda_pinned_rig::data;

use super::frame::{Benchmark, Context, Direction, Route, Row, Samples, Setting, Side, interleave};
use peer::Peer;
pub use peer::{Role, serve};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "sharing",
    about: "pinned memory that processes share",
    settings: &[
        Setting::new(
            "parts",
            "getting,copies,stalls,loader",
            "getting,copies,stalls,loader",
        ),
        Setting::new("memory", "1G", "3M").costs(3),
        Setting::new("part", "auto", "1M").costs(1),
        Setting::new("copied", "64M", "1M"),
        Setting::new("large", "32G", "4M").costs(1),
        Setting::new("workers", "8", "2"),
        Setting::new("batch", "32M", "256K").costs(32),
        Setting::new("batches", "256", "8"),
        Setting::new("blocks", "3", "2"),
        Setting::new("rounds", "3", "1"),
    ],
    run,
};

const GIB: usize = 1 << 30;

fn run(cx: &Context) -> Result<()> {
    cx.words("parts")?
        .into_iter()
        .try_for_each(|part| match part {
            "getting" => getting(cx),
            "copies" => copies(cx),
            "stalls" => stalls(cx),
            "loader" => loader::run(cx),
            other => {
                bail!("there is no part {other:?}; choose from getting, copies, stalls and loader")
            }
        })
}

fn pin(gpu: &Device, memory: &SharedMemory, part: Option<usize>) -> Result<HostView<u8>> {
    Ok(match part {
        Some(bytes) => memory.pinning(gpu).part_size(bytes).run()?,
        None => memory.pin(gpu)?,
    })
}

/// Checks that the GPU finds `expected` in the view. `scratch` is no shorter.
fn check_upload(
    view: &HostView<u8>,
    expected: &[u8],
    scratch: &HostView<u8>,
    stream: &Stream,
) -> Result<()> {
    let dev = DeviceBuf::zeroed(stream.device(), view.len())?;
    stream.upload(view.clone(), &dev)?.wait()?;
    let back = stream
        .download(&dev, scratch.slice(..view.len())?)?
        .wait()?;
    // SAFETY: the download has ended, and the scratch memory is this thread's alone.
    Ok(data::compare(unsafe { back.as_slice() }, expected)?)
}

fn getting(cx: &Context) -> Result<()> {
    let (gpu, bytes, part) = (cx.device(), cx.number("memory")?, cx.choice("part")?);
    let (stream, values) = (Stream::new(gpu)?, data::random::<u8>(bytes, peer::SEED));
    let scratch = cuda_pinned::alloc(gpu, bytes)?.into();
    let mut second = Peer::start(cx, Role::Pin, [bytes, part.unwrap_or(0)], None)?;
    let [made, attached, baseline] = interleave(cx.number("rounds")?, |way, watch| {
        let make = || -> Result<_> {
            let memory = SharedMemory::create(bytes)?;
            Ok((pin(gpu, &memory, part)?, memory))
        };
        match (way, cx.bare()) {
            (0, _) => {
                let (view, memory) = watch.time(make)?;
                memory.write(0, &values)?;
                check_upload(&view, &values, &scratch, &stream)?;
            }
            (1, _) => {
                let (_pinned_here_too, memory) = make()?;
                memory.write(0, &values)?;
                watch.add(second.attach(&memory)?.as_secs_f64());
            }
            (_, Some(bare)) => drop(watch.time(|| bare.host_alloc(bytes))?),
            (_, None) => {}
        }
        Ok(())
    })?;
    for (name, ours, target) in [
        ("make and pin", made, 6.0),
        ("pin in a second process", attached, 12.0),
    ] {
        let row = Row::speed(name, bytes, &ours, &baseline).against("cudaHostAlloc");
        cx.report(row.at_least((bytes >= GIB).then_some(target)))?;
    }
    Ok(())
}

fn copies(cx: &Context) -> Result<()> {
    /// These turns are short, so there can be many.
    const TURNS_PER_ROUND: usize = 30;
    let (gpu, bytes) = (cx.device(), cx.number("copied")?);
    let (stream, rounds) = (Stream::new(gpu)?, cx.number("rounds")? * TURNS_PER_ROUND);
    let part = bytes.next_multiple_of(2 << 20);
    let whole = pin(gpu, &SharedMemory::create(2 * part)?, Some(part))?;
    for (place, offset) in [("within a part", 0), ("across a seam", part - bytes / 2)] {
        let (view, dev) = (
            whole.slice(offset..offset + bytes)?,
            DeviceBuf::zeroed(gpu, bytes)?,
        );
        let mut theirs = cx
            .bare()
            .map(|bare| Route::bare(cx, bare, bytes))
            .transpose()?;
        view.write(&data::random::<u8>(bytes, 1))?;
        for (name, way) in [("Upload", Direction::Up), ("Download", Direction::Down)] {
            if way == Direction::Down {
                view.write(&vec![0; bytes])?;
                theirs.iter_mut().for_each(|route| route.host.fill(0));
            }
            let (ours, baseline) = cx.compare(rounds, |side, watch| {
                watch.time(|| match (side, &mut theirs, way) {
                    (Side::Baseline(bare), Some(route), _) => route.copy(bare, &stream, way),
                    (_, _, Direction::Up) => {
                        Ok(stream.upload(view.clone(), &dev)?.wait().map(drop)?)
                    }
                    _ => Ok(stream.download(&dev, view.clone())?.wait().map(drop)?),
                })
            })?;
            // The downloads bring back what the uploads took, so this checks both.
            if way == Direction::Down {
                data::check(&view.to_vec(), 1)?;
                theirs.iter().try_for_each(Route::check_host)?;
            }
            let row = Row::speed(&format!("{name} {place}"), bytes, &ours, &baseline);
            cx.report(row.against("cudaMemcpyAsync").at_least(0.98))?;
        }
    }
    Ok(())
}

fn stalls(cx: &Context) -> Result<()> {
    const MOST_MICROSECONDS: f64 = 50_000.0;
    let (gpu, bytes) = (cx.device(), cx.number("large")?);
    let (memory, stream) = (SharedMemory::create(bytes)?, Stream::new(gpu)?);
    let (view, waited) = longest_wait_beside(gpu, || pin(gpu, &memory, cx.choice("part")?))?;

    let span = bytes.min(64 << 10);
    let scratch = cuda_pinned::alloc(gpu, span)?.into();
    for seam in view.seams().chain([bytes]) {
        let start = seam.saturating_sub(span / 2).min(bytes - span);
        let values = data::random::<u8>(span, seam as u64);
        memory.write(start, &values)?;
        check_upload(
            &view.slice(start..start + span)?,
            &values,
            &scratch,
            &stream,
        )?;
    }
    drop(view);
    let row = |name, waited| Row::time(name, &Samples::within(&[waited], 1.0), &Samples::default());
    cx.report(
        (row("Longest wait beside pinning", waited).bytes(bytes)).at_most(MOST_MICROSECONDS),
    )?;

    // For comparison alone, so a system that refuses so large a registration fails nothing.
    if let Ok((_view, waited)) = longest_wait_beside(gpu, || pin(gpu, &memory, Some(bytes))) {
        cx.report(row("The same, in one part", waited).bytes(bytes))?;
    }
    Ok(())
}

/// Runs `work`, and gives the longest that another thread took meanwhile over a small copy and a
/// wait for it. That is several CUDA calls, so none of them took longer.
fn longest_wait_beside<R>(gpu: &Device, work: impl FnOnce() -> Result<R>) -> Result<(R, f64)> {
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<u8>::zeroed(gpu, 64)?);
    let (host, stop) = (cuda_pinned::alloc::<u8>(gpu, 64)?, AtomicBool::new(false));
    let copy = || stream.scope(|s| s.upload(&host, &dev));
    copy()?;
    thread::scope(|threads| {
        let other = threads.spawn(|| {
            let mut longest = Duration::ZERO;
            while !stop.load(Relaxed) {
                let began = Instant::now();
                copy()?;
                longest = longest.max(began.elapsed());
                thread::sleep(Duration::from_micros(200));
            }
            anyhow::Ok(longest.as_secs_f64())
        });
        let result = work();
        stop.store(true, Relaxed);
        Ok((result?, other.join().expect("the thread does not panic")?))
    })
}
