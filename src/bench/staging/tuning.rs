//! The stager's constants, a few at a time, beside the defaults.
#![forbid(unsafe_code)]

use anyhow::{Context as _, Result, bail};
use cuda_pinned::Stager;

use super::memory::IDLE;
use super::{Ground, compare, rounds, sizes};
use crate::bench::frame::{Benchmark, Context, Row, Setting, Watch, interleave, number};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "staged-tuning",
    about: "the stager with other constants (NAME:VALUE+NAME:VALUE), against its defaults",
    settings: &[
        Setting::new("sizes", "1G", "1M"),
        Setting::new(
            "variants",
            "threads:4,threads:8,vector_bits:0",
            "window:512K+threads:3",
        ),
        Setting::new("works", "up,down", WORKS),
        Setting::new("rounds", "3", "1"),
    ],
    run,
};

/// The `idle` ones are single copies with the workers asleep. `down-cached` is such a copy into
/// memory that was just written, and `down-new` goes into a new `Vec`.
const WORKS: &str = "up,down,up-idle,down-idle,down-cached,down-new";

/// Each stager that the setting `variants` names, with that name unless it is the default one.
pub(super) fn stagers<'a>(cx: &Context<'a>) -> Result<Vec<(Option<&'a str>, Stager)>> {
    let named = |name| {
        Ok((
            Some(name).filter(|&name| name != "default"),
            stager(cx, name)?,
        ))
    };
    cx.words("variants")?.into_iter().map(named).collect()
}

/// A stager with the changes that `variant` names.
fn stager(cx: &Context, variant: &str) -> Result<Stager> {
    let mut builder = Stager::builder(cx.device());
    for change in variant.split('+').filter(|&change| change != "default") {
        let (name, value) = change
            .split_once(':')
            .with_context(|| format!("{change:?} is not NAME:VALUE"))?;
        let value = if value == "0" { 0 } else { number(value)? };
        builder = match name {
            "threads" => builder.threads(value),
            "pinned_bytes" => builder.pinned_bytes(value),
            _ => builder
                .tune(name, value)
                .with_context(|| format!("the stager has no constant {name:?}"))?,
        };
    }
    Ok(builder.build()?)
}

fn run(cx: &Context) -> Result<()> {
    let (sizes, largest) = sizes(cx)?;
    let (ground, default) = (Ground::new(cx, largest)?, Stager::new(cx.device())?);
    for variant in cx.words("variants")? {
        let stagers = [&stager(cx, variant)?, &default];
        for work in cx.words("works")? {
            for &bytes in &sizes {
                let repeats = match work {
                    "up" | "down" => ground.repeats(bytes),
                    _ => 1,
                };
                let [changed, default] = interleave(rounds(cx, bytes)?, |way, watch| {
                    work_once(&ground, stagers[way], work, (bytes, repeats), watch)
                })?;
                let row = Row::speed(work, bytes, &changed.per(repeats), &default.per(repeats));
                cx.report(row.against("the defaults").with("variant", Some(variant)))?;
            }
        }
    }
    Ok(())
}

fn work_once(
    ground: &Ground,
    stager: &Stager,
    work: &str,
    job @ (bytes, _): (usize, usize),
    watch: &mut Watch,
) -> Result<()> {
    if !["up", "down"].contains(&work) {
        std::thread::sleep(IDLE);
    }
    let (stream, mirror) = (&ground.stream, ground.mirror.slice(..bytes)?);
    let expected = &ground.source[..bytes];
    match work {
        "up" | "up-idle" => ground.turn(stager, true, job, watch),
        "down" | "down-idle" => ground.turn(stager, false, job, watch),
        "down-cached" => {
            let back = &mut ground.back.borrow_mut()[..bytes];
            back.fill(0);
            watch.time(|| stager.download(stream, &mirror, back))?;
            compare(back, expected)
        }
        "down-new" => compare(
            &watch.time(|| stager.download_vec(stream, &mirror))?,
            expected,
        ),
        _ => bail!("there is no work {work:?}; there are: {WORKS}"),
    }
}
