//! Timing several ways of doing one job, in turns.

use std::hint::black_box;
use std::time::Instant;

use anyhow::Result;

/// Times the parts of one turn that count. Setting up, checking and releasing stay outside.
#[derive(Debug, Default)]
pub struct Watch {
    seconds: Option<f64>,
    cpu_seconds: Option<f64>,
}

impl Watch {
    /// Runs `work` and adds its time to the turn. What it returns is dropped outside the timing.
    pub fn time<R>(&mut self, work: impl FnOnce() -> R) -> R {
        let cpu_before = cpu_seconds();
        let start = Instant::now();
        let result = black_box(work());
        self.add(start.elapsed().as_secs_f64());
        if let (Some(before), Some(after)) = (cpu_before, cpu_seconds()) {
            *self.cpu_seconds.get_or_insert(0.0) += after - before;
        }
        result
    }

    /// Adds time that was measured some other way.
    pub fn add(&mut self, seconds: f64) {
        *self.seconds.get_or_insert(0.0) += seconds;
    }
}

/// The turns of one way. Empty if it was skipped, as baselines are on the simulator.
#[derive(Clone, Debug, Default)]
pub struct Samples {
    pub(super) seconds: Vec<f64>,
    pub(super) cpu_seconds: Vec<f64>,
}

impl Samples {
    /// For turns that each did the job `repeats` times: the samples for doing it once.
    #[must_use]
    pub fn per(&self, repeats: usize) -> Self {
        let divided = |all: &[f64]| all.iter().map(|one| one / repeats as f64).collect();
        Self {
            seconds: divided(&self.seconds),
            cpu_seconds: divided(&self.cpu_seconds),
        }
    }

    /// One sample, the mean, so that a rare long turn counts in full.
    #[must_use]
    pub fn by_total(&self) -> Self {
        let count = self.seconds.len() as f64;
        let mean = (count > 0.0).then(|| self.seconds.iter().sum::<f64>() / count);
        Self {
            seconds: Vec::from_iter(mean),
            cpu_seconds: self.cpu_seconds.clone(),
        }
    }

    /// One sample: the time that this fraction of `seconds` stays within.
    pub fn within(seconds: &[f64], fraction: f64) -> Self {
        Self {
            seconds: Vec::from_iter(quantile(seconds, fraction)),
            cpu_seconds: Vec::new(),
        }
    }

    /// How many cores this process kept busy during the turns.
    #[cfg(target_os = "linux")]
    pub fn cores(&self) -> Option<f64> {
        let [cpu, wall] = [&self.cpu_seconds, &self.seconds].map(|all| all.iter().sum::<f64>());
        (!self.cpu_seconds.is_empty()).then(|| cpu / wall)
    }

    /// The median time in seconds.
    pub fn median(&self) -> Option<f64> {
        quantile(&self.seconds, 0.5)
    }
}

/// Calls `turn` for each of `N` ways, by index, in one round to warm up and `rounds` that count.
/// The way that goes first rotates, so that drift and order favour none. A turn that times
/// nothing leaves no sample.
pub fn interleave<const N: usize>(
    rounds: usize,
    mut turn: impl FnMut(usize, &mut Watch) -> Result<()>,
) -> Result<[Samples; N]> {
    let mut samples = [(); N].map(|()| Samples::default());
    for round in 0..=rounds {
        for way in (0..N).map(|place| (place + round) % N) {
            let mut watch = Watch::default();
            turn(way, &mut watch)?;
            if round > 0 {
                samples[way].seconds.extend(watch.seconds);
                samples[way].cpu_seconds.extend(watch.cpu_seconds);
            }
        }
    }
    Ok(samples)
}

/// Interpolates between the two nearest values.
pub fn quantile(values: &[f64], fraction: f64) -> Option<f64> {
    let place = values.len().checked_sub(1)? as f64 * fraction;
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (low, high) = (sorted[place as usize], sorted[place.ceil() as usize]);
    Some(low + (high - low) * place.fract())
}

/// The CPU time of all the process's threads.
#[cfg(unix)]
fn cpu_seconds() -> Option<f64> {
    let mut time = std::mem::MaybeUninit::uninit();
    // SAFETY: the call writes only its output, and all of it when it succeeds.
    let time = unsafe {
        let status = libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, time.as_mut_ptr());
        (status == 0).then(|| time.assume_init())?
    };
    Some(time.tv_sec as f64 + time.tv_nsec as f64 * 1e-9)
}

#[cfg(not(unix))]
fn cpu_seconds() -> Option<f64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ways_take_turns_at_going_first_and_the_warm_up_does_not_count() -> Result<()> {
        let mut order = Vec::new();
        let [first, second] = interleave(2, |way, watch| {
            order.push(way);
            watch.add(order.len() as f64);
            Ok(())
        })?;
        assert_eq!(order, [0, 1, 1, 0, 0, 1]);
        assert_eq!(first.seconds, [4.0, 5.0]);
        assert_eq!(second.seconds, [3.0, 6.0]);
        Ok(())
    }
}
