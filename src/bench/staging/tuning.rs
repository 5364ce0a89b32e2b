//! The stager's constants, a few at a time, beside the defaults.
#![forbid(unsafe_code)]

use anyhow::{Context as _, Result};
use cuda_pinned::Stager;

use super::memory::turn;
use super::{Ground, rounds, sizes};
use crate::bench::frame::{Benchmark, Context, Row, Setting, interleave, number};

pub const BENCHMARK: Benchmark = Benchmark {
    name: "staged-tuning",
    about: "the stager with other constants (NAME:VALUE+NAME:VALUE), against its defaults",
    settings: &[
        Setting::new("sizes", "1G", "1M"),
        Setting::new(
            "variants",
            "threads:4,threads:8,vector_bits:0",
            "depth:2+threads:3",
        ),
        Setting::new("directions", "up,down", "up,down"),
        Setting::new("rounds", "3", "1"),
    ],
    run,
};

/// A stager with the changes that `variant` names.
pub(super) fn stager(cx: &Context, variant: &str) -> Result<Stager> {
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
        for direction in cx.words("directions")? {
            anyhow::ensure!(
                ["up", "down"].contains(&direction),
                "{direction:?} is neither up nor down"
            );
            for &bytes in &sizes {
                let repeats = ground.repeats(bytes);
                let [changed, default] = interleave(rounds(cx, bytes)?, |way, watch| {
                    turn(
                        &ground,
                        stagers[way],
                        direction == "up",
                        (bytes, repeats),
                        watch,
                    )
                })?;
                let row = Row::speed(
                    direction,
                    bytes,
                    &changed.per(repeats),
                    &default.per(repeats),
                );
                cx.report(row.against("the defaults").with("variant", Some(variant)))?;
            }
        }
    }
    Ok(())
}
