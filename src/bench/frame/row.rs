//! One line of results. The field names are those of the JSON, which docs/command.md promises.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use serde::{Deserialize, Serialize};

use super::timing::{Samples, quantile};
use crate::output;

pub const HEADING: &str =
    "                              size    ours baseline unit   ratio spread%   cpu s/GiB target";

/// One side of a row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figure {
    /// In the row's unit: the median, where there are several samples.
    pub value: f64,
    /// The distance between the quartiles, as a fraction of the median.
    pub spread: Option<f64>,
    pub samples: usize,
    pub seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
}

impl Figure {
    fn of(samples: &Samples, value: impl Fn(f64) -> f64) -> Option<Self> {
        let (seconds, cpu) = (samples.median()?, &samples.cpu_seconds);
        let between = quantile(&samples.seconds, 0.75)? - quantile(&samples.seconds, 0.25)?;
        Some(Self {
            value: value(seconds),
            spread: Some(between / seconds),
            samples: samples.seconds.len(),
            seconds: Some(seconds),
            // The mean, since the system accounts for other threads only now and then.
            cpu_seconds: (!cpu.is_empty()).then(|| cpu.iter().sum::<f64>() / cpu.len() as f64),
        })
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

/// Our figure beside a baseline's. The ratio is always ours divided by the baseline's, so "8x
/// faster" is a [`speed`](Self::speed) or a [`rate`](Self::rate) that is `at_least(8.0)`, and
/// "within 1.15x" is a [`time`](Self::time) that is `at_most(1.15)`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[must_use]
pub struct Row {
    pub(super) benchmark: String,
    name: String,
    bytes: Option<u64>,
    parameters: BTreeMap<String, String>,
    pub(super) cpus: usize,
    unit: String,
    ours: Option<Figure>,
    baseline: Option<Figure>,
    baseline_name: Option<String>,
    ratio: Option<f64>,
    target: Option<Target>,
    pub(super) met: Option<bool>,
}

impl Row {
    /// GB/s, for turns that each handled `bytes`.
    pub fn speed(name: &str, bytes: usize, ours: &Samples, baseline: &Samples) -> Self {
        let speed = |seconds| bytes as f64 / seconds / 1e9;
        Self::timed(name, "GB/s", [ours, baseline], speed).bytes(bytes)
    }

    /// Millions of operations a second, for turns that each did `operations`.
    pub fn rate(name: &str, operations: usize, ours: &Samples, baseline: &Samples) -> Self {
        let (ours, baseline) = (ours.per(operations), baseline.per(operations));
        Self::timed(name, "M/s", [&ours, &baseline], |seconds| 1e-6 / seconds)
    }

    /// TFLOP/s, for turns that each did `flop` operations.
    pub fn flops(name: &str, flop: usize, ours: &Samples, baseline: &Samples) -> Self {
        let speed = |seconds| flop as f64 / seconds / 1e12;
        Self::timed(name, "TF/s", [ours, baseline], speed)
    }

    /// Microseconds a turn. See [`Samples::per`] for turns that repeat the job.
    pub fn time(name: &str, ours: &Samples, baseline: &Samples) -> Self {
        Self::timed(name, "us", [ours, baseline], |seconds| seconds * 1e6)
    }

    /// A count or an amount of memory, which the simulator shows too. Never a time or a speed.
    pub fn count(name: &str, unit: &str, ours: f64, baseline: Option<f64>) -> Self {
        let figure = |value| Figure {
            value,
            samples: 1,
            ..Figure::default()
        };
        Self::new(name, unit, [Some(figure(ours)), baseline.map(figure)])
    }

    fn timed(name: &str, unit: &str, sides: [&Samples; 2], value: impl Fn(f64) -> f64) -> Self {
        Self::new(name, unit, sides.map(|side| Figure::of(side, &value)))
    }

    fn new(name: &str, unit: &str, [ours, baseline]: [Option<Figure>; 2]) -> Self {
        Self {
            name: name.into(),
            unit: unit.into(),
            ours,
            baseline,
            ..Self::default()
        }
    }

    /// The size of the job.
    pub fn bytes(mut self, bytes: usize) -> Self {
        self.bytes = Some(bytes as u64);
        self
    }

    /// Names the baseline.
    pub fn against(mut self, baseline: &str) -> Self {
        self.baseline_name = Some(baseline.into());
        self
    }

    /// Marks a row whose ratio is a share of the speed of one copy from or to pinned memory.
    pub fn of_pinned(mut self) -> Self {
        self.name.push_str(", of pinned");
        self.against("pinned memory")
    }

    /// Notes a tuning value, unless it was left to the library.
    pub fn with(mut self, name: &str, value: Option<impl ToString>) -> Self {
        let entry = value.map(|value| (name.into(), value.to_string()));
        self.parameters.extend(entry);
        self
    }

    /// The least that the ratio should be; with no baseline, our own figure.
    pub fn at_least(mut self, bound: impl Into<Option<f64>>) -> Self {
        self.target = bound.into().map(Target::AtLeast);
        self
    }

    /// The most that the ratio should be; with no baseline, our own figure.
    pub fn at_most(mut self, bound: impl Into<Option<f64>>) -> Self {
        self.target = bound.into().map(Target::AtMost);
        self
    }

    /// Works out the ratio and the verdict or, on the simulator, removes all that was timed.
    pub(super) fn conclude(&mut self, simulated: bool) {
        if simulated {
            self.ours.take_if(|figure| figure.seconds.is_some());
            self.baseline.take_if(|figure| figure.seconds.is_some());
            self.target = None;
        } else if let Some(ours) = &self.ours {
            self.ratio = self.baseline.as_ref().map(|base| ours.value / base.value);
            let judged = self.ratio.unwrap_or(ours.value);
            self.met = self.target.map(|target| match target {
                Target::AtLeast(bound) => judged >= bound,
                Target::AtMost(bound) => judged <= bound,
            });
        }
    }

    fn both(&self, cell: impl Fn(&Figure) -> Option<String>) -> String {
        let sides = [&self.ours, &self.baseline].into_iter().flatten();
        sides.filter_map(cell).collect::<Vec<_>>().join("/")
    }
}

/// About four significant digits.
fn short(value: f64) -> String {
    let decimals = match value.abs() {
        _ if value.fract() == 0.0 => 0,
        1000.0.. => 0,
        100.0.. => 1,
        10.0.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut label = self.name.clone();
        for (name, value) in &self.parameters {
            write!(label, " {name}={value}")?;
        }
        let size = self.bytes.map(output::size).unwrap_or_default();
        let width = 31usize.saturating_sub(label.len());
        write!(f, "  {label} {size:>width$}")?;
        let Some(ours) = &self.ours else {
            return f.write_str(" checked");
        };
        let (ours, unit) = (short(ours.value), &self.unit);
        let baseline = self.baseline.as_ref().map(|figure| figure.value);
        let [baseline, ratio] = [baseline, self.ratio].map(|v| v.map(short).unwrap_or_default());
        let spread = self.both(|figure| Some(format!("{:.0}", figure.spread? * 100.0)));
        let cpu = self.both(|figure| {
            let gib = self.bytes.filter(|_| unit == "GB/s")? as f64 / f64::from(1 << 30);
            Some(format!("{:.3}", figure.cpu_seconds? / gib))
        });
        write!(
            f,
            " {ours:>7} {baseline:>8} {unit:<5} {ratio:>6} {spread:>7} {cpu:>11}"
        )?;
        match self.target {
            Some(Target::AtLeast(bound)) => write!(f, " >={bound}")?,
            Some(Target::AtMost(bound)) => write!(f, " <={bound}")?,
            None => {}
        }
        f.write_str(match self.met {
            Some(true) => " met",
            Some(false) => " MISSED",
            None => "",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples(seconds: &[f64]) -> Samples {
        Samples {
            seconds: seconds.to_vec(),
            cpu_seconds: vec![0.5],
        }
    }

    fn concluded(mut row: Row) -> Row {
        row.conclude(false);
        row
    }

    #[test]
    fn the_ratio_is_of_medians_and_is_held_to_the_target() {
        let (fast, slow) = (samples(&[1.0, 100.0, 0.5]), samples(&[3.0, 5.0]));
        let speed = || Row::speed("copy", 1 << 30, &fast, &slow);
        let met = concluded(speed().at_least(4.0));
        assert_eq!((met.ratio, met.met), (Some(4.0), Some(true)));
        assert_eq!(concluded(speed().at_least(4.1)).met, Some(false));
        assert_eq!(concluded(speed()).met, None);
        let missed = concluded(Row::time("wait", &slow, &fast).at_most(1.15));
        assert_eq!((missed.ratio, missed.met), (Some(4.0), Some(false)));

        let line = met.to_string();
        let cells: Vec<_> = line.split_whitespace().collect();
        assert_eq!(
            cells.join(" "),
            "copy 1 GiB 1.074 0.268 GB/s 4 4975/25 0.500/0.500 >=4 met"
        );
        assert!(missed.to_string().ends_with("<=1.15 MISSED"));
    }

    #[test]
    fn a_count_with_no_baseline_is_itself_held_to_the_target() {
        let row = |count| concluded(Row::count("calls", "", count, None).at_most(99.0));
        assert_eq!((row(99.0).met, row(100.0).met), (Some(true), Some(false)));
    }
}
