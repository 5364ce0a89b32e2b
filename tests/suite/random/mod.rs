//! Random operations from several threads, each checked against a plain model.

#[cfg(target_os = "linux")]
mod usage;
mod worker;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use std::{env, thread};

use cuda_pinned_rig::Rig;

use crate::harness::Outcome;
use worker::{Shared, Worker};

cases![
    both(threads_agree_with_a_model).seconds(300),
    #[cfg(target_os = "linux")]
    both(usage_stays_flat).own_process().seconds(300),
];

#[derive(Clone, Copy, Debug)]
struct Load {
    operations: u64,
    threads: u64,
    seed: u64,
}

impl Load {
    fn from_env() -> Result<Self, String> {
        let number = |name: &str, least: u64, default: u64| match env::var(name) {
            Ok(text) => (text.parse().ok().filter(|&number| number >= least))
                .ok_or_else(|| format!("{name} must be a number from {least} up, not {text:?}")),
            Err(_) => Ok(default),
        };
        Ok(Self {
            operations: number("CUDA_PINNED_RANDOM_OPERATIONS", 1, 2000)?,
            threads: number("CUDA_PINNED_RANDOM_THREADS", 1, 4)?,
            seed: number("CUDA_PINNED_RANDOM_SEED", 0, 1)?,
        })
    }

    fn run(self, shared: &Shared) -> Outcome {
        let (done, start) = (AtomicU64::new(0), Instant::now());
        let mut seeds = fastrand::Rng::with_seed(self.seed);
        let work = |index: u64, seed: u64| -> Outcome {
            let mut worker = Worker::new(shared, seed)?;
            for step in (index..self.operations).step_by(self.threads as usize) {
                (worker.step()).map_err(|error| format!("operation {step}, {error}"))?;
                let done = done.fetch_add(1, Relaxed) + 1;
                if done % 100_000 == 0 {
                    println!("{done} operations in {:.1?}", start.elapsed());
                }
            }
            worker.finish()
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter((0..self.threads).map(|index| {
                let seed = seeds.u64(..);
                scope.spawn(move || work(index, seed).map_err(|error| format!("{self:?}: {error}")))
            }));
            threads.into_iter().try_for_each(|t| t.join().unwrap())
        })?;
        shared.finish()
    }
}

fn threads_agree_with_a_model(rig: &Rig) -> Outcome {
    let (load, leaked) = (Load::from_env()?, rig.device().leaked_bytes());
    load.run(&Shared::new(rig, load.threads as usize)?)?;
    assert_eq!(rig.device().leaked_bytes(), leaked);
    Ok(())
}

#[cfg(target_os = "linux")]
fn usage_stays_flat(rig: &Rig) -> Outcome {
    usage::keep_little_freed_memory();
    let load = Load::from_env()?;
    let shared = Shared::new(rig, load.threads as usize)?;
    let warm_up = Load {
        operations: load.operations / 20,
        seed: !load.seed,
        ..load
    };
    warm_up.run(&shared)?;
    // Its first use adds a thread to the driver for good, and a short warm-up can miss it.
    cuda_pinned::Stream::per_thread(rig.device()).synchronize()?;
    let warm = usage::Usage::at_rest(rig)?;
    load.run(&shared)?;
    warm.require_flat(&usage::Usage::at_rest(rig)?)
}
