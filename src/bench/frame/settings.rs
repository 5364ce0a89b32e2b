//! Tuning values, and `--set`.
#![forbid(unsafe_code)]

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail};
use serde::Serialize;

use super::Benchmark;

/// A tuning value of a benchmark: a list, with commas, of positive numbers (which may end in K, M
/// or G, for powers of 1024), of `auto`, or of words.
#[derive(Debug, Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub default: &'static str,
    #[serde(skip)]
    pub simulated: &'static str,
    #[serde(skip)]
    cost: Option<usize>,
}

impl Setting {
    /// A setting with its defaults on a GPU and on the simulator.
    pub const fn new(name: &'static str, default: &'static str, simulated: &'static str) -> Self {
        Self {
            name,
            default,
            simulated,
            cost: None,
        }
    }

    /// How many bytes of memory the benchmark needs for each unit of this setting. By default it
    /// is 4 for a size, which is a setting whose default has a unit, and 128 for a count.
    pub const fn costs(self, bytes: usize) -> Self {
        Self {
            cost: Some(bytes),
            ..self
        }
    }

    /// The memory that the largest of these values needs.
    pub fn bytes_for(&self, values: &str) -> usize {
        let is_size = self.default.ends_with(['K', 'M', 'G']);
        let largest = values.split(',').filter_map(|one| number(one).ok()).max();
        (largest.unwrap_or(0)).saturating_mul(self.cost.unwrap_or(if is_size { 4 } else { 128 }))
    }
}

/// One `--set [BENCHMARK.]NAME=VALUES`.
#[derive(Clone, Debug)]
pub struct Assignment {
    key: String,
    pub values: String,
}

impl Assignment {
    pub fn is_for(&self, benchmark: &Benchmark, setting: &Setting) -> bool {
        match self.key.split_once('.') {
            Some(parts) => parts == (benchmark.name, setting.name),
            None => self.key == setting.name,
        }
    }

    /// The benchmark's setting that this changes.
    pub fn setting_of(&self, benchmark: &Benchmark) -> Option<&'static Setting> {
        let mut settings = benchmark.settings.iter();
        settings.find(|setting| self.is_for(benchmark, setting))
    }
}

impl FromStr for Assignment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, values) = text.split_once('=').context("expected KEY=VALUES")?;
        let (key, values) = (key.into(), values.into());
        Ok(Self { key, values })
    }
}

impl fmt::Display for Assignment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.values)
    }
}

/// Refuses an unknown key or a bad number before any time is spent.
pub fn validate(assignments: &[Assignment], chosen: &[&Benchmark]) -> Result<()> {
    let numeric = |values: &str| values.split(',').try_for_each(|one| choice(one).map(drop));
    for assignment in assignments {
        let changed = chosen.iter().filter_map(|one| assignment.setting_of(one));
        let changed: Vec<_> = changed.collect();
        if changed.is_empty() {
            let key = &assignment.key;
            bail!("no chosen benchmark has the setting {key:?}; see `bench --list`");
        }
        // A word that the simulator's run uses, such as `none`, is good on a GPU too.
        let takes_numbers =
            |one: &&Setting| numeric(one.default).is_ok() && one.simulated != assignment.values;
        if changed.iter().any(takes_numbers) {
            numeric(&assignment.values).with_context(|| format!("--set {assignment}"))?;
        }
    }
    Ok(())
}

/// A number, or `None` for `auto`.
pub fn choice(text: &str) -> Result<Option<usize>> {
    (text != "auto").then(|| number(text)).transpose()
}

/// A positive number, which may end in K, M or G, or in KiB, MiB or GiB.
pub fn number(text: &str) -> Result<usize> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    unit.and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit))
        .filter(|&number| number > 0)
        .with_context(|| format!("{text:?} is not a positive number such as 12, 4K, 16M or 1G"))
}
