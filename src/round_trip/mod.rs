//! The default command: data to the GPU and back, a chunk at a time, with every byte checked.
#![forbid(unsafe_code)]

mod source;
mod ways;

use std::borrow::Cow;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::machine::{Choice, Machine};
use crate::output::{Output, size};
use source::Source;
use ways::Ways;

/// The size of a chunk and of the generated data. Memory use is a few chunks, whatever is sent.
const ON_GPU: (usize, u64) = (256 << 20, 2 << 30);
const SIMULATED: (usize, u64) = (1 << 20, 4 << 20);

#[derive(Debug, Serialize)]
struct Report<'a> {
    ok: bool,
    error: Option<String>,
    machine: &'a Machine,
    file: Option<Cow<'a, str>>,
    bytes: u64,
    ways: Vec<Speeds>,
}

#[derive(Debug, Serialize)]
struct Speeds {
    name: &'static str,
    upload_gb_per_s: Option<f64>,
    download_gb_per_s: Option<f64>,
}

pub fn run(file: Option<&Path>, choice: Choice, output: &Output) -> Result<()> {
    let opened = file.map(Source::open).transpose()?;
    let rig = choice.open()?;
    let machine = Machine::of(&rig);
    let (chunk_bytes, generated) = if machine.simulated { SIMULATED } else { ON_GPU };
    let mut source = opened.unwrap_or(Source::generated(generated));

    let mut chunk = Vec::with_capacity(chunk_bytes);
    source.read(&mut chunk, chunk_bytes)?;
    output.line(&machine)?;
    let progress = progress_bar(source.total_bytes())?;
    // No later chunk is larger than the first.
    let mut ways = Ways::new(rig.device(), chunk.len())?;
    ways.warm_up(&chunk)?;
    let mut bytes = 0;
    loop {
        ways.send(&chunk)
            .with_context(|| format!("in the chunk at byte {bytes}"))?;
        bytes += chunk.len() as u64;
        progress.set_position(bytes);
        if chunk.len() < chunk_bytes {
            break;
        }
        source.read(&mut chunk, chunk_bytes)?;
    }
    progress.finish_and_clear();

    let timed = !machine.simulated && bytes > 0;
    let speed = |time: Duration| timed.then(|| bytes as f64 / time.as_secs_f64() / 1e9);
    let speeds = ways.times().map(|(name, [up, down])| Speeds {
        name,
        upload_gb_per_s: speed(up),
        download_gb_per_s: speed(down),
    });
    let report = Report {
        ok: true,
        error: None,
        machine: &machine,
        file: file.map(Path::to_string_lossy),
        bytes,
        ways: speeds.collect(),
    };
    print(&report, source.name(), output)?;
    output.object(&report)
}

fn print(report: &Report, source: &str, output: &Output) -> Result<()> {
    let amount = size(report.bytes);
    output.line(format_args!(
        "Sent {source} ({amount}) to the device and back: every byte matches"
    ))?;
    for way in &report.ways {
        let name = way.name;
        output.line(match way.upload_gb_per_s.zip(way.download_gb_per_s) {
            Some((up, down)) => format!("  {name:<9} up {up:6.2} GB/s   down {down:6.2} GB/s"),
            None => format!("  {name:<9} checked"),
        })?;
    }
    Ok(())
}

/// It draws on standard error, and only if that is a terminal.
fn progress_bar(total_bytes: Option<u64>) -> Result<ProgressBar> {
    let (bar, template) = match total_bytes {
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes}/{total_bytes}"),
        None => (ProgressBar::no_length(), "{spinner} {bytes}"),
    };
    Ok(bar.with_style(ProgressStyle::with_template(template)?))
}
