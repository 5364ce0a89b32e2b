//! What benchmarks are written with, and the loop that runs them.

mod bare;
mod context;
mod cpus;
mod route;
mod row;
mod settings;
mod timing;

use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

use anyhow::{Context as _, Result, anyhow};
use serde::Serialize;

pub use bare::{Bare, BareBuffer, Direction, Status};
pub use context::{Context, Side};
pub use route::Route;
pub use row::Row;
pub use settings::{Setting, number};
pub use timing::{Samples, Watch, interleave};

use super::ALL;
use crate::machine::{Choice, Machine};
use crate::output::{Output, one_line};
use settings::Assignment;

/// An entry of the list of benchmarks.
#[derive(Debug)]
pub struct Benchmark {
    pub name: &'static str,
    pub about: &'static str,
    /// What `--set` can change.
    pub settings: &'static [Setting],
    pub run: fn(&Context) -> Result<()>,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// List the benchmarks and their settings
    #[arg(long)]
    list: bool,
    /// Change a setting, as in `sizes=4K,1G` or `alloc.threads=auto,4`
    #[arg(long = "set", value_name = "KEY=VALUES")]
    assignments: Vec<Assignment>,
    /// Also write the results to this file, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Fail if a target is missed
    #[arg(long)]
    check: bool,
    /// Hold the process to this many CPUs (Linux)
    #[arg(long, value_name = "N")]
    cpus: Option<NonZeroUsize>,
    /// Be one of the other processes of `sharing`
    #[cfg(target_os = "linux")]
    #[arg(long, hide = true)]
    peer: Option<super::sharing::Role>,
}

#[derive(Debug, Serialize)]
struct Report {
    ok: bool,
    error: Option<String>,
    machine: Machine,
    rows: Vec<Row>,
    failures: Vec<Failure>,
}

#[derive(Debug, Serialize)]
struct Failure {
    benchmark: &'static str,
    error: String,
}

pub fn run(options: &Options, choice: Choice, output: &Output) -> Result<()> {
    #[cfg(target_os = "linux")]
    if let Some(role) = options.peer {
        return super::sharing::serve(role, choice);
    }
    let chosen = choose(&options.names)?;
    settings::validate(&options.assignments, &chosen)?;
    if options.list {
        return list(&chosen, output);
    }
    // Before anything starts a thread, since threads inherit it.
    if let Some(count) = options.cpus {
        cpus::hold_to(count.get())?;
    }
    let rig = choice.open()?;
    let unwritable = |path: &PathBuf| format!("cannot write {path:?}");
    let create = |path| anyhow::Ok((File::create(path).with_context(|| unwritable(path))?, path));
    let save = options.save.as_ref().map(create).transpose()?;
    let bare = rig.as_sim().is_none().then(Bare::load).transpose()?;

    let machine = Machine::of(&rig);
    output.line(&machine)?;
    if !machine.simulated {
        output.line(row::HEADING)?;
    }
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for benchmark in chosen {
        output.line(format_args!("{}: {}", benchmark.name, benchmark.about))?;
        let cx = Context::new(benchmark, options, &rig, bare.as_ref(), output);
        let result = catch_unwind(AssertUnwindSafe(|| {
            cx.check_settings().and_then(|()| (benchmark.run)(&cx))
        }));
        rows.extend(cx.into_rows());
        if let Err(error) = result.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
            let (benchmark, error) = (benchmark.name, one_line(&error));
            output.line(format_args!("  FAILED: {error}"))?;
            failures.push(Failure { benchmark, error });
        }
    }

    let verdicts: Vec<bool> = rows.iter().filter_map(|row| row.met).collect();
    let missed = verdicts.iter().filter(|met| !**met).count();
    if !verdicts.is_empty() {
        let met = verdicts.len() - missed;
        output.line(format_args!("Targets: {met} met, {missed} missed"))?;
    }
    let error = verdict(&failures, if options.check { missed } else { 0 });
    let report = Report {
        ok: error.is_none(),
        error,
        machine,
        rows,
        failures,
    };
    if let Some((mut file, path)) = save {
        let json = serde_json::to_string_pretty(&report)?;
        writeln!(file, "{json}").with_context(|| unwritable(path))?;
    }
    output.object(&report)?;
    report.error.map_or(Ok(()), |error| Err(anyhow!(error)))
}

/// Why the run fails, if it does.
fn verdict(failures: &[Failure], missed: usize) -> Option<String> {
    let describe = |failure: &Failure| format!("{} failed: {}", failure.benchmark, failure.error);
    let mut reasons: Vec<String> = failures.iter().map(describe).collect();
    if missed > 0 {
        reasons.push(format!("targets missed: {missed}"));
    }
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

fn choose(names: &[String]) -> Result<Vec<&'static Benchmark>> {
    if names.is_empty() {
        return Ok(ALL.iter().collect());
    }
    let find = |name: &String| {
        ALL.iter().find(|one| one.name == name).with_context(|| {
            let known: Vec<_> = ALL.iter().map(|one| one.name).collect();
            let known = known.join(", ");
            format!("no benchmark is named {name:?}; there are: {known}")
        })
    };
    names.iter().map(find).collect()
}

fn list(chosen: &[&Benchmark], output: &Output) -> Result<()> {
    let mut benchmarks = Vec::new();
    for one in chosen {
        output.line(format_args!("{}: {}", one.name, one.about))?;
        for setting in one.settings {
            output.line(format_args!("  {}={}", setting.name, setting.default))?;
        }
        let (name, about, settings) = (one.name, one.about, one.settings);
        benchmarks.push(serde_json::json!({ "name": name, "about": about, "settings": settings }));
    }
    output.object(&serde_json::json!({ "ok": true, "error": null, "benchmarks": benchmarks }))
}
