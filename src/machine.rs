//! Choosing between the GPU and the simulator, and saying which it is.
#![forbid(unsafe_code)]

use std::{fmt, thread};

use anyhow::{Context, Result};
use cuda_pinned_rig::{self as rig, Rig};
use serde::Serialize;

use crate::output::{one_line, remark};

/// Where to run.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Choice {
    /// Run on the simulator, which checks everything and shows no speeds
    #[arg(long, global = true)]
    pub sim: bool,
    /// Fail if there is no GPU, instead of running on the simulator
    #[arg(long, global = true)]
    pub gpu: bool,
}

impl Choice {
    /// With neither flag, takes the GPU, or says why not and takes the simulator.
    pub fn open(self) -> Result<Rig> {
        if self.sim {
            return Ok(Rig::sim());
        }
        match Rig::gpu() {
            Err(rig::Error::NoGpu(why)) if self.gpu => Err(why).context("no GPU"),
            Err(rig::Error::NoGpu(why)) => {
                let why = one_line(&why.into());
                remark(format_args!("No GPU, so this runs on the simulator: {why}"));
                Ok(Rig::sim())
            }
            opened => Ok(opened?),
        }
    }
}

/// What a result was obtained on.
#[derive(Debug, Serialize)]
pub struct Machine {
    pub simulated: bool,
    pub device: String,
    pub cuda_runtime: String,
    pub cuda_driver: String,
    pub cpus: usize,
}

impl Machine {
    pub fn of(rig: &Rig) -> Self {
        let info = rig.device().info();
        Self {
            simulated: info.simulated,
            device: info.name,
            cuda_runtime: version(info.runtime_version),
            cuda_driver: version(info.driver_version),
            cpus: cpus(),
        }
    }
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.simulated {
            return f.write_str("Simulator: everything is run and checked, and nothing is timed");
        }
        write!(
            f,
            "{}, CUDA {} (driver {}), {} CPUs",
            self.device, self.cuda_runtime, self.cuda_driver, self.cpus
        )?;
        if cfg!(debug_assertions) {
            f.write_str(", a debug build: use --release for true speeds")?;
        }
        Ok(())
    }
}

pub fn version((major, minor): (u32, u32)) -> String {
    format!("{major}.{minor}")
}

/// The CPUs that this process may use.
pub fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}
