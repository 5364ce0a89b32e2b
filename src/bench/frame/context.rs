//! What a running benchmark is given.
#![forbid(unsafe_code)]

use std::cell::RefCell;
use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context as _, Result, bail};
use cuda_pinned::{Device, HostInfo};
use cuda_pinned_rig::Rig;
use serde::Deserialize;

use super::{Bare, Benchmark, Options, Row, Samples, Watch, interleave, settings};
use crate::machine;
use crate::output::{self, Output};

/// Whose turn it is.
#[derive(Clone, Copy, Debug)]
pub enum Side<'a> {
    Ours,
    /// Never on the simulator.
    Baseline(&'a Bare),
}

#[derive(Debug)]
pub struct Context<'a> {
    benchmark: &'static Benchmark,
    options: &'a Options,
    rig: &'a Rig,
    bare: Option<&'a Bare>,
    output: &'a Output,
    rows: RefCell<Vec<Row>>,
}

impl<'a> Context<'a> {
    pub(super) fn new(
        benchmark: &'static Benchmark,
        options: &'a Options,
        rig: &'a Rig,
        bare: Option<&'a Bare>,
        output: &'a Output,
    ) -> Self {
        Self {
            benchmark,
            options,
            rig,
            bare,
            output,
            rows: RefCell::default(),
        }
    }

    pub(super) fn into_rows(self) -> Vec<Row> {
        self.rows.into_inner()
    }

    pub fn rig(&self) -> &'a Rig {
        self.rig
    }

    pub fn device(&self) -> &'a Device {
        self.rig.device()
    }

    pub fn simulated(&self) -> bool {
        self.rig.as_sim().is_some()
    }

    /// The bare CUDA calls, unless this is the simulator.
    pub fn bare(&self) -> Option<&'a Bare> {
        self.bare
    }

    /// A setting as it was given: the last `--set` of it, or else its default.
    fn text(&self, name: &str) -> Result<&'a str> {
        let setting = self.benchmark.settings.iter().find(|one| one.name == name);
        let setting = setting.with_context(|| format!("the setting {name} is not declared"))?;
        let mut assignments = self.options.assignments.iter();
        let assigned = assignments.rfind(|one| one.is_for(self.benchmark, setting));
        Ok(match assigned {
            Some(assignment) => &assignment.values,
            None if self.simulated() => setting.simulated,
            None => setting.default,
        })
    }

    /// Refuses a setting that needs more memory than is free. A failed allocation would abort.
    pub(super) fn check_settings(&self) -> Result<()> {
        self.benchmark.settings.iter().try_for_each(|setting| {
            let values = self.text(setting.name)?;
            // A large default may belong to a part that is not being run.
            if values == setting.default {
                return Ok(());
            }
            self.require_memory(setting.bytes_for(values))
                .with_context(|| format!("{}={values}", setting.name))
        })
    }

    /// Fails unless this much memory is free. For needs that follow from several settings.
    pub fn require_memory(&self, bytes: usize) -> Result<()> {
        match HostInfo::read().available_bytes {
            Some(free) if bytes > free => {
                let free = output::size(free as u64);
                bail!("too large for the {free} of memory that is free; ask for less")
            }
            Some(_) => Ok(()),
            None => (Vec::<u8>::new().try_reserve_exact(bytes))
                .context("too large for this machine's memory; ask for less"),
        }
    }

    /// A setting that lists words.
    pub fn words(&self, name: &str) -> Result<Vec<&'a str>> {
        Ok(self.text(name)?.split(',').collect())
    }

    /// A setting that lists numbers.
    pub fn numbers(&self, name: &str) -> Result<Vec<usize>> {
        let numbers: Result<_> = self.text(name)?.split(',').map(settings::number).collect();
        numbers.with_context(|| format!("the setting {name}"))
    }

    /// A setting that lists numbers, or `auto` for `None`.
    pub fn choices(&self, name: &str) -> Result<Vec<Option<usize>>> {
        let choices: Result<_> = self.text(name)?.split(',').map(settings::choice).collect();
        choices.with_context(|| format!("the setting {name}"))
    }

    /// A setting that is one number.
    pub fn number(&self, name: &str) -> Result<usize> {
        settings::number(self.text(name)?).with_context(|| format!("the setting {name}"))
    }

    /// A setting that is one number, or `auto` for `None`.
    pub fn choice(&self, name: &str) -> Result<Option<usize>> {
        settings::choice(self.text(name)?).with_context(|| format!("the setting {name}"))
    }

    /// Times our way and the baseline in turns. For more ways, see [`interleave`].
    pub fn compare(
        &self,
        rounds: usize,
        mut turn: impl FnMut(Side<'a>, &mut Watch) -> Result<()>,
    ) -> Result<(Samples, Samples)> {
        let [ours, baseline] = interleave(rounds, |way, watch| match (way, self.bare) {
            (0, _) => turn(Side::Ours, watch),
            (_, Some(bare)) => turn(Side::Baseline(bare), watch),
            (_, None) => Ok(()),
        })?;
        Ok((ours, baseline))
    }

    /// Prints a row and keeps it for the JSON.
    pub fn report(&self, mut row: Row) -> Result<()> {
        row.benchmark = self.benchmark.name.into();
        row.cpus = machine::cpus();
        row.conclude(self.simulated());
        self.keep(row)
    }

    /// Prints a remark among the rows.
    pub fn note(&self, text: &str) -> Result<()> {
        self.output.line(format_args!("  {text}"))
    }

    fn keep(&self, row: Row) -> Result<()> {
        self.output.line(&row)?;
        self.rows.borrow_mut().push(row);
        Ok(())
    }

    /// The number of CPUs that this process is held to, by `--cpus` or [`on_cpus`](Self::on_cpus).
    pub fn held_to(&self) -> Option<usize> {
        self.options.cpus.map(usize::from)
    }

    /// Runs this benchmark again in a child process held to `count` CPUs, and reports its rows.
    /// `changes` are `NAME=VALUES`, and yield to the user's own. It does nothing in a process that
    /// is held already, or where the system cannot hold one.
    pub fn on_cpus(&self, count: usize, changes: &[&str]) -> Result<()> {
        #[derive(Deserialize)]
        struct Answer {
            error: Option<String>,
            #[serde(default)]
            rows: Vec<Row>,
        }

        if self.held_to().is_some() || !cfg!(target_os = "linux") {
            return Ok(());
        }
        let inherited = self.options.assignments.iter();
        let inherited = inherited.filter(|one| one.setting_of(self.benchmark).is_some());
        let child = Command::new(env::current_exe()?)
            .args(["bench", self.benchmark.name, "--json"])
            .arg(if self.simulated() { "--sim" } else { "--gpu" })
            .arg(format!("--cpus={count}"))
            .args(changes.iter().map(|change| format!("--set={change}")))
            .args(inherited.map(|assignment| format!("--set={assignment}")))
            .stdin(Stdio::null())
            .output()
            .context("cannot start a child process")?;
        let Ok(answer) = serde_json::from_slice::<Answer>(&child.stdout) else {
            let said = String::from_utf8_lossy(&child.stderr);
            bail!(
                "the run on {count} CPUs ended with {}: {said}",
                child.status
            );
        };
        for row in answer.rows {
            self.keep(row.with("cpus", Some(count)))?;
        }
        match answer.error {
            Some(error) => bail!("on {count} CPUs: {error}"),
            None => Ok(()),
        }
    }
}
