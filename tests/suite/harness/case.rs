//! A case, and where and how it runs.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use cuda_pinned::sim::{Sim, SimBuilder};
use cuda_pinned_rig::Rig;

use super::child::Exit;

pub type Outcome = Result<(), Box<dyn Error>>;

/// Why this system cannot run a case.
#[derive(Debug)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(super) struct Skipped(String);

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for Skipped {}

/// What a case returns when this system lacks something that it needs. It shows as ignored.
#[cfg(target_os = "linux")]
pub fn skip(why: &str) -> Outcome {
    Err(Box::new(Skipped(why.into())))
}

/// Lists a module's cases: `cases![both(a), sim(b).leaks(), gpu(c).own_process()];`.
macro_rules! cases {
    ($($(#[$only:meta])* $on:ident($body:ident) $(.$option:ident($($argument:expr),*))*),* $(,)?) => {
        pub fn cases() -> Vec<$crate::harness::Case> {
            vec![$(
                $(#[$only])*
                $crate::harness::Case::$on(concat!(module_path!(), "::", stringify!($body)), $body)
                    $(.$option($($argument),*))*
            ),*]
        }
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Sim,
    Gpu,
}

#[derive(Clone, Copy)]
pub struct Case {
    path: &'static str,
    pub(super) body: fn(&Rig) -> Outcome,
    pub(super) targets: &'static [Target],
    pub(super) machine: fn() -> SimBuilder,
    pub(super) ends_clean: bool,
    pub(super) ends_a_held_stream: bool,
    /// Set for a case that has a process of its own.
    pub(super) judge_exit: Option<fn(&Exit) -> Outcome>,
    pub(super) limit: Duration,
}

impl Case {
    /// Runs on the simulator and on the GPU.
    pub fn both(path: &'static str, body: fn(&Rig) -> Outcome) -> Self {
        Self {
            path,
            body,
            targets: &[Target::Sim, Target::Gpu],
            machine: Sim::builder,
            ends_clean: true,
            ends_a_held_stream: false,
            judge_exit: None,
            limit: Duration::from_secs(60),
        }
    }

    /// Runs on the simulator alone.
    pub fn sim(path: &'static str, body: fn(&Rig) -> Outcome) -> Self {
        let targets = &[Target::Sim];
        Self {
            targets,
            ..Self::both(path, body)
        }
    }

    /// Runs on the GPU alone.
    pub fn gpu(path: &'static str, body: fn(&Rig) -> Outcome) -> Self {
        let targets = &[Target::Gpu];
        Self {
            targets,
            ..Self::both(path, body)
        }
    }

    /// Chooses the simulated machine.
    pub fn machine(self, machine: fn() -> SimBuilder) -> Self {
        Self { machine, ..self }
    }

    /// Lets the case leave the simulator with a report that is not clean.
    pub fn leaks(self) -> Self {
        Self {
            ends_clean: false,
            ..self
        }
    }

    /// Says that a held stream must outlive its handle or its thread. compute-sanitizer waits for
    /// such a stream, so the case is ignored under it.
    pub fn ends_a_held_stream(self) -> Self {
        Self {
            ends_a_held_stream: true,
            ..self
        }
    }

    /// Runs on the main thread of a new process, which must succeed.
    pub fn own_process(self) -> Self {
        self.exits(Exit::success)
    }

    /// Runs on the main thread of a new process, whose end `judge` decides on.
    pub fn exits(self, judge: fn(&Exit) -> Outcome) -> Self {
        Self {
            judge_exit: Some(judge),
            ..self
        }
    }

    /// Changes the time after which the case counts as hung.
    pub fn seconds(self, limit: u64) -> Self {
        Self {
            limit: Duration::from_secs(limit),
            ..self
        }
    }

    pub(super) fn name(&self, target: Target) -> String {
        let (_crate, path) = self.path.split_once("::").unwrap_or(("", self.path));
        match target {
            Target::Sim => format!("sim::{path}"),
            Target::Gpu => format!("gpu::{path}"),
        }
    }
}
