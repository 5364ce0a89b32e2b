//! Every operation, with its first, second, ... nth call into CUDA or the OS failing.

mod borrowing;
mod graphs;
mod operations;
mod owning;
mod servers;
#[cfg(target_os = "linux")]
mod sharing;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use cuda_pinned::sim::{Failure, Injected, Sim};
use cuda_pinned::{CudaError, Device, Failed, Result, Stream};
use cuda_pinned_rig::Rig;

use crate::fixture::Flag;
use crate::harness::{Outcome, child};
use operations::OPERATIONS;

cases![
    sim(each_call_can_fail_once).seconds(480),
    sim(each_call_can_fail_after_it_took_effect).seconds(480),
    sim(each_call_can_report_a_fault).seconds(480),
    sim(failing_for_good_leaks_what_is_owned).seconds(480),
    sim(failing_for_good_aborts_only_over_a_borrow).seconds(480),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Once,
    AfterEffect,
    Fatal,
    ForGood,
}

struct Operation {
    name: &'static str,
    body: fn(&Run) -> Result<()>,
    /// Whether the GPU is given borrowed memory, which cannot be leaked.
    borrows: bool,
}

/// One run of one operation, on a machine of its own.
struct Run {
    sim: Sim,
    gpu: Device,
    mode: Mode,
    nth: u64,
    injected: OnceLock<Injected>,
}

impl Run {
    /// Arms the failure for `work`. If it strikes there, `work` must succeed when tried again.
    /// If not, it stays armed for the drops that follow.
    fn attempt(&self, mut work: impl FnMut() -> Result<()>) -> Result<()> {
        let failure = Failure::any().nth(self.nth);
        let injected = self.injected.get_or_init(|| {
            self.sim.inject(match self.mode {
                Mode::Once => failure,
                Mode::AfterEffect => failure.after_effect(),
                Mode::Fatal => failure.error(CudaError::LaunchFailure),
                Mode::ForGood => failure.for_good(),
            })
        });
        let result = work();
        if injected.fired() {
            self.sim.clear_failures();
            if let Err(error) = work() {
                let fault = error.cuda() == Some(CudaError::LaunchFailure);
                assert!(fault, "it does not recover: {error}");
            }
        }
        result
    }

    /// Keeps the next work on `stream` in flight while the calls after it fail.
    fn delay(&self, stream: &Stream) -> Result<()> {
        let pause = || thread::sleep(Duration::from_micros(200));
        self.sim.launch(stream, pause)
    }

    /// Requires a failed call to hand its value back, unless CUDA has stopped answering.
    #[track_caller]
    fn back<T, B>(&self, result: Result<T, Failed<B>>) -> Result<T> {
        let (error, value) = match result {
            Ok(value) => return Ok(value),
            Err(failed) => failed.into_parts(),
        };
        let excused = self.mode == Mode::ForGood;
        assert!(value.is_some() || excused, "nothing came back: {error}");
        Err(error)
    }
}

/// Says whether the operation got as far as its `nth` call.
fn run_once(operation: &Operation, mode: Mode, nth: u64) -> bool {
    let sim = Sim::new();
    let (gpu, heard) = (sim.device(0).unwrap(), Flag::default());
    let flag = heard.clone();
    gpu.on_drop_error(move |_| flag.raise());
    let run = Run {
        sim: sim.clone(),
        gpu: gpu.clone(),
        mode,
        nth,
        injected: OnceLock::new(),
    };
    let result = (operation.body)(&run);
    sim.settle();
    gpu.reclaim();
    sim.clear_failures();

    let fired = run.injected.get().is_some_and(Injected::fired);
    if let Err(error) = result {
        let names_its_cause = error.cuda().is_some() || error.io().is_some();
        assert!(fired && names_its_cause, "{:?}: {error}", error.kind());
    }
    let thread = sim.foreign();
    assert_eq!(thread.current_context(), None);
    assert_eq!((thread.capture_mode(), thread.take_last_error()), (0, None));

    // A background thread may still be letting go of something.
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        sim.settle();
        let (report, leaked) = (sim.report(), gpu.leaked_bytes());
        assert!(report.violations.is_empty(), "{report}");
        let told = heard.is_raised() || (mode == Mode::ForGood && leaked > 0);
        let counted = told && report.pinned_bytes + report.device_bytes <= leaked;
        if report.is_clean() || (fired && counted) {
            return fired;
        }
        assert!(
            Instant::now() < deadline,
            "{leaked} bytes counted of {report}"
        );
        thread::sleep(Duration::from_micros(200));
    }
}

/// Fails each call from the `first` on, and tells `before` of each run.
fn sweep(operation: &Operation, mode: Mode, first: u64, before: impl Fn(u64)) -> Outcome {
    let name = operation.name;
    // Polling makes the number of calls vary, so one short run does not show the end.
    let mut unreached = 0;
    for nth in first.. {
        before(nth);
        let fired = catch_unwind(AssertUnwindSafe(|| run_once(operation, mode, nth)))
            .map_err(|_| format!("{name}: call {nth} failing {mode:?}"))?;
        assert!(fired || nth > 1, "{name} makes no call");
        unreached += usize::from(!fired);
        if unreached == 3 {
            break;
        }
    }
    Ok(())
}

fn sweep_all(mode: Mode) -> Outcome {
    let failures = OPERATIONS
        .iter()
        .filter(|operation| mode != Mode::ForGood || !operation.borrows)
        .filter_map(|operation| sweep(operation, mode, 1, |_| ()).err());
    match &Vec::from_iter(failures.map(|failure| failure.to_string()))[..] {
        [] => Ok(()),
        failures => Err(failures.join("\n").into()),
    }
}

fn each_call_can_fail_once(_: &Rig) -> Outcome {
    sweep_all(Mode::Once)
}

fn each_call_can_fail_after_it_took_effect(_: &Rig) -> Outcome {
    sweep_all(Mode::AfterEffect)
}

fn each_call_can_report_a_fault(_: &Rig) -> Outcome {
    sweep_all(Mode::Fatal)
}

fn failing_for_good_leaks_what_is_owned(_: &Rig) -> Outcome {
    sweep_all(Mode::ForGood)
}

/// Sweeps in a child, and starts another at the next call each time that one aborts.
fn failing_for_good_aborts_only_over_a_borrow(_: &Rig) -> Outcome {
    const CASE: &str = "sim::sweep::failing_for_good_aborts_only_over_a_borrow";
    const START: &str = "CUDA_PINNED_SWEEP_START";

    if let Ok(start) = env::var(START) {
        let (index, first) = start.split_once(' ').ok_or(START)?;
        let operation = &OPERATIONS[index.parse::<usize>()?];
        return sweep(operation, Mode::ForGood, first.parse()?, |nth| {
            eprintln!("{nth}");
        });
    }
    for (index, operation) in OPERATIONS.iter().enumerate().filter(|(_, o)| o.borrows) {
        let mut first = 1;
        loop {
            let start = [(START, &*format!("{index} {first}"))];
            let exit = child::run(CASE, &start, Duration::from_secs(60))?;
            if exit.status.success() {
                break;
            }
            let mut lines = exit.stderr.lines().rev();
            let documented = lines.next().is_some_and(|last| {
                last.starts_with("cuda-pinned: aborting, because") && last.contains("borrowed")
            });
            assert!(documented, "{}: {}", operation.name, exit.stderr);
            first = lines.next().ok_or("no call was named")?.parse::<u64>()? + 1;
        }
        assert!(first > 1, "{} never aborts", operation.name);
    }
    Ok(())
}
