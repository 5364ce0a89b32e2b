//! Ordinary memory through the stager, against the driver and against pinned memory.

use std::time::Duration;

use anyhow::{Result, bail};
use cuda_pinned::Stager;

use super::{GIB, Ground, MIB, compare, rounds, sizes, tuning};
use crate::bench::frame::{Benchmark, Context, Row, Setting, Side};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "staged",
    about: "ordinary memory through the stager, against the driver and pinned memory",
    settings: &[
        Setting::new(
            "sizes",
            "64,4K,16K,32K,128K,256K,512K,1M,4M,16M,64M,1G,4G",
            "64,256K,4M",
        ),
        Setting::new("parts", PARTS, PARTS),
        Setting::new("variants", "default", "default"),
        Setting::new("rounds", "auto", "1"),
        Setting::new("also_on_cpus", "2", "none"),
    ],
    run,
};

const PARTS: &str = "driver,pinned,apart,new";

/// The time between batches that come one at a time. The workers fall asleep in it.
pub(super) const IDLE: Duration = Duration::from_millis(5);

/// The least share of a pinned copy's speed: back to back going up and down, and then apart.
const SHARES: [(usize, [Option<f64>; 3]); 5] = [
    (MIB, [Some(0.5), Some(0.5), None]),
    (4 * MIB, [Some(0.68), Some(0.7), Some(0.55)]),
    (16 * MIB, [Some(0.78), Some(0.82), Some(0.7)]),
    (64 * MIB, [Some(0.85), Some(0.88), None]),
    (GIB, [Some(0.9), Some(0.95), None]),
];

fn run(cx: &Context) -> Result<()> {
    let ((sizes, largest), parts) = (sizes(cx)?, cx.words("parts")?);
    if let Some(part) = parts
        .iter()
        .find(|&&part| !PARTS.split(',').any(|p| p == part))
    {
        bail!("there is no part {part:?}; there are: {PARTS}");
    }
    let all_cpus = cx.held_to().is_none();
    {
        let ground = Ground::new(cx, largest)?;
        for (variant, stager) in tuning::stagers(cx)? {
            let report = |row: Row| cx.report(row.with("variant", variant));
            if parts.contains(&"driver") {
                against_driver(cx, (&ground, &stager), &sizes, report)?;
            }
            for (part, apart) in [("pinned", false), ("apart", true)] {
                if all_cpus && parts.contains(&part) {
                    against_pinned(cx, (&ground, &stager), (&sizes, apart), report)?;
                }
            }
            if all_cpus && parts.contains(&"new") {
                report(into_a_new_vec(cx, &ground, &stager, largest.min(GIB))?)?;
            }
        }
    }
    match cx.words("also_on_cpus")?[..] {
        ["none"] => Ok(()),
        _ => cx.on_cpus(cx.number("also_on_cpus")?, &[]),
    }
}

fn against_driver(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    sizes: &[usize],
    report: impl Fn(Row) -> Result<()>,
) -> Result<()> {
    for (name, up) in [("up", true), ("down", false)] {
        for &bytes in sizes {
            let job @ (_, repeats) = (bytes, ground.repeats(bytes));
            let (ours, driver) = cx.compare(rounds(cx, bytes)?, |side, watch| match side {
                Side::Ours => ground.turn(stager, up, job, watch),
                Side::Baseline(bare) => ground.bare_turn((bare, None), up, job, watch),
            })?;
            let least = match bytes {
                _ if up && bytes >= 4 * MIB && cx.held_to().is_none() => 3.0,
                0..0x6000 => 0.85,
                _ => 0.9,
            };
            let row = Row::speed(name, bytes, &ours.per(repeats), &driver.per(repeats));
            report(row.against("cudaMemcpyAsync").at_least(least))?;
        }
    }
    Ok(())
}

/// `apart` has each copy wait for [`IDLE`] first, on both sides.
fn against_pinned(
    cx: &Context,
    (ground, stager): (&Ground, &Stager),
    (sizes, apart): (&[usize], bool),
    report: impl Fn(Row) -> Result<()>,
) -> Result<()> {
    let mut pinned = cuda_pinned::PinnedBuf::from_slice(cx.device(), &ground.source)?;
    // Uploads come first, since downloads overwrite the pinned copy of the source.
    for (way, up) in [("up", true), ("down", false)] {
        for &(bytes, shares) in SHARES.iter().filter(|(bytes, _)| sizes.contains(bytes)) {
            let (name, least, repeats, rounds) = match apart {
                true if bytes > 16 * MIB => continue,
                true => ("5 ms apart", shares[2], 1, 31),
                false => (
                    "of pinned",
                    shares[usize::from(!up)],
                    ground.repeats(bytes),
                    7,
                ),
            };
            let rounds = cx.choice("rounds")?.unwrap_or(rounds);
            let (ours, bus) = cx.compare(rounds, |side, watch| {
                std::thread::sleep(if apart { IDLE } else { Duration::ZERO });
                match side {
                    Side::Ours => ground.turn(stager, up, (bytes, repeats), watch),
                    Side::Baseline(bare) => {
                        ground.bare_turn((bare, Some(&mut pinned)), up, (bytes, repeats), watch)
                    }
                }
            })?;
            let (ours, bus) = (ours.per(repeats), bus.per(repeats));
            let row = Row::speed(&format!("{way}, {name}"), bytes, &ours, &bus);
            report(row.against("pinned memory").at_least(least))?;
        }
    }
    Ok(())
}

fn into_a_new_vec(cx: &Context, ground: &Ground, stager: &Stager, bytes: usize) -> Result<Row> {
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
    let row = Row::speed("down, new Vec", bytes, &ours, &driver);
    Ok(row.against("cudaMemcpyAsync").at_least(10.0))
}
