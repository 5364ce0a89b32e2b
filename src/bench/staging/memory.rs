//! Ordinary memory through the stager, against the driver and against pinned memory.

use std::time::Duration;

use anyhow::Result;
use cuda_pinned::Stager;

use super::{GIB, Ground, MIB, compare, rounds, sizes};
use crate::bench::frame::{Benchmark, Context, Row, Setting, Side, Watch, interleave};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "staged",
    about: "ordinary memory through the stager, against the driver and pinned memory",
    settings: &[
        Setting::new(
            "sizes",
            "64,4K,16K,32K,128K,256K,512K,1M,4M,16M,64M,1G,4G",
            "64,256K,4M",
        ),
        Setting::new("rounds", "auto", "1"),
        Setting::new("also_on_cpus", "2", "none"),
    ],
    run,
};

/// Long enough for the workers to fall asleep.
pub(super) const IDLE: Duration = Duration::from_millis(3);

fn run(cx: &Context) -> Result<()> {
    let (sizes, largest) = sizes(cx)?;
    {
        let (ground, stager) = (Ground::new(cx, largest)?, Stager::new(cx.device())?);
        let all_cpus = cx.held_to().is_none();
        for &bytes in &sizes {
            let least = if all_cpus && bytes >= 4 * MIB {
                3.0
            } else {
                0.95
            };
            let job = (bytes, ground.repeats(bytes));
            cx.report(
                against_driver(cx, (&ground, &stager), "up", job, Duration::ZERO)?.at_least(least),
            )?;
        }
        for &bytes in &sizes {
            let job = (bytes, ground.repeats(bytes));
            cx.report(
                against_driver(cx, (&ground, &stager), "down", job, Duration::ZERO)?.at_least(0.95),
            )?;
        }
        if all_cpus {
            // One copy at a time, with the workers asleep before each.
            for &bytes in sizes.iter().filter(|bytes| (MIB..=4 * MIB).contains(bytes)) {
                for name in ["up, after idling", "down, after idling"] {
                    cx.report(against_driver(
                        cx,
                        (&ground, &stager),
                        name,
                        (bytes, 1),
                        IDLE,
                    )?)?;
                }
            }
            against_pinned(cx, &ground, &stager, largest.min(GIB))?;
            into_a_new_vec(cx, &ground, &stager, largest.min(GIB))?;
        }
    }
    match cx.words("also_on_cpus")?[..] {
        ["none"] => Ok(()),
        _ => cx.on_cpus(cx.number("also_on_cpus")?, &[]),
    }
}

/// One turn of ours. An upload is timed until its bytes are on the device.
pub(super) fn turn(
    ground: &Ground,
    stager: &Stager,
    up: bool,
    job: (usize, usize),
    watch: &mut Watch,
) -> Result<()> {
    let stream = &ground.stream;
    if up {
        ground.uploads(job, watch, |from, to| {
            stager.upload(stream, from, to)?;
            Ok(stream.synchronize()?)
        })
    } else {
        ground.downloads(
            job,
            watch,
            |from, to| Ok(stager.download(stream, from, to)?),
        )
    }
}

fn against_driver(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    name: &str,
    job @ (bytes, repeats): (usize, usize),
    idle: Duration,
) -> Result<Row> {
    let (stream, up) = (&ground.stream, name.starts_with("up"));
    let (ours, driver) = cx.compare(rounds(cx, bytes)?, |side, watch| {
        std::thread::sleep(idle);
        match side {
            Side::Ours => turn(ground, stager, up, job, watch),
            Side::Baseline(bare) if up => ground.uploads(job, watch, |from, to| {
                // SAFETY: both are equally long, and borrowed until the stream has passed.
                unsafe { bare.upload(stream, from, to.device_address()) }?;
                bare.synchronize(stream)
            }),
            Side::Baseline(bare) => ground.downloads(job, watch, |from, to| {
                // SAFETY: both are equally long, and borrowed until the stream has passed.
                unsafe { bare.download(stream, from.device_address(), to) }?;
                bare.synchronize(stream)
            }),
        }
    })?;
    Ok(
        Row::speed(name, bytes, &ours.per(repeats), &driver.per(repeats))
            .against("cudaMemcpyAsync"),
    )
}

fn against_pinned(cx: &Context, ground: &Ground, stager: &Stager, bytes: usize) -> Result<()> {
    let expected = &ground.source[..bytes];
    let mut pinned = cuda_pinned::PinnedBuf::from_slice(cx.device(), expected)?;
    let (stream, mirror) = (&ground.stream, ground.mirror.slice(..bytes)?);
    for (name, up, least) in [
        ("up, of pinned", true, 0.9),
        ("down, of pinned", false, 0.8),
    ] {
        let [ours, link] = interleave(cx.choice("rounds")?.unwrap_or(7), |way, watch| {
            if way == 0 {
                return turn(ground, stager, up, (bytes, 1), watch);
            }
            if up {
                watch.time(|| stream.scope(|s| s.upload(&pinned, &mirror)))?;
                ground.check_device(&mirror, expected)
            } else {
                watch.time(|| stream.scope(|s| s.download(&mirror, &mut pinned)))?;
                compare(&pinned, expected)
            }
        })?;
        cx.report(
            Row::speed(name, bytes, &ours, &link)
                .against("pinned memory")
                .at_least(least),
        )?;
    }
    Ok(())
}

fn into_a_new_vec(cx: &Context, ground: &Ground, stager: &Stager, bytes: usize) -> Result<()> {
    let (stream, mirror) = (&ground.stream, ground.mirror.slice(..bytes)?);
    let (ours, driver) = cx.compare(cx.choice("rounds")?.unwrap_or(3), |side, watch| {
        let values = watch.time(|| match side {
            Side::Ours => Ok(stager.download_vec(stream, &mirror)?),
            Side::Baseline(bare) => {
                // Zeroed by the kernel as it is touched, so this costs nothing up front.
                let mut values = vec![0; bytes];
                // SAFETY: both are equally long, and kept until the stream has passed.
                unsafe { bare.download(stream, mirror.device_address(), &mut values) }?;
                bare.synchronize(stream).map(|()| values)
            }
        })?;
        compare(&values, &ground.source[..bytes])
    })?;
    cx.report(
        Row::speed("down, new Vec", bytes, &ours, &driver)
            .against("cudaMemcpyAsync")
            .at_least(10.0),
    )
}
