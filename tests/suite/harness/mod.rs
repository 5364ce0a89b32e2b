//! Runs each case on the simulator and on the GPU, under a time limit.

#[macro_use]
mod case;
pub mod child;

use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use cuda_pinned::Stream;
use cuda_pinned::sim::Sim;
use cuda_pinned_rig::Rig;
use libtest_mimic::{Arguments, Completion, Failed, Trial};

#[cfg(target_os = "linux")]
pub use case::skip;
pub use case::{Case, Outcome};
use case::{Skipped, Target};
pub use child::Exit;

pub fn run(modules: &[fn() -> Vec<Case>]) -> ExitCode {
    let cases = modules.iter().flat_map(|cases| cases());
    let mut runs = cases.flat_map(|case| case.targets.iter().map(move |&target| (case, target)));

    if let Ok(name) = env::var(child::CASE_VARIABLE) {
        let outcome = match runs.find(|(case, target)| case.name(*target) == name) {
            Some((case, target)) => execute(case, target),
            None => Err(format!("there is no case {name}").into()),
        };
        return outcome.map_or_else(
            |error| {
                eprintln!("{error}");
                match error.is::<Skipped>() {
                    true => child::SKIPPED.into(),
                    false => ExitCode::FAILURE,
                }
            },
            |()| ExitCode::SUCCESS,
        );
    }

    let arguments = Arguments::from_args();
    let required = env::var_os("CUDA_PINNED_REQUIRE_GPU").is_some_and(|value| value == "1");
    let ignore_gpu = match Rig::gpu() {
        Err(cuda_pinned_rig::Error::NoGpu(why)) if !required => {
            eprintln!("No GPU, so its cases are ignored: {why}");
            true
        }
        _ => false,
    };
    let sanitized = env::var_os("CUDA_PINNED_UNDER_SANITIZER").is_some_and(|value| value == "1");
    let mut trials = Vec::from_iter(runs.map(|(case, target)| {
        let cannot_run = ignore_gpu || (sanitized && case.ends_a_held_stream);
        Trial::ignorable_test(case.name(target), move || supervise(case, target))
            .with_ignored_flag(target == Target::Gpu && cannot_run)
    }));
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&arguments, trials).exit_code()
}

/// Fails unless the simulator, once its streams have finished, holds nothing and saw no misuse.
pub fn expect_clean(sim: &Sim) -> Outcome {
    // Another thread may still be letting go of the last reference to something.
    let deadline = Instant::now() + Duration::from_secs(5);
    loop {
        sim.settle();
        let report = sim.report();
        if report.is_clean() {
            return Ok(());
        }
        if !report.violations.is_empty() || Instant::now() > deadline {
            return Err(format!("the simulator was left with {report}").into());
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn execute(case: Case, target: Target) -> Outcome {
    if target == Target::Gpu {
        let rig = Rig::gpu()?;
        // A release left over from the last case would stall behind this one's held stream.
        rig.device().reclaim();
        return (case.body)(&rig);
    }
    let sim = (case.machine)().build();
    (case.body)(&Rig::on(sim.clone())?)?;
    sim.clear_failures();
    if case.ends_clean {
        expect_clean(&sim)
    } else {
        Ok(())
    }
}

fn supervise(case: Case, target: Target) -> Result<Completion, Failed> {
    // Held for each GPU case, since a release stalls behind another case's waiting kernel. It is
    // set once a case has wrecked this process's context: later ones then get their own process.
    static GPU_WRECKED: Mutex<bool> = Mutex::new(false);
    let mut wrecked =
        (target == Target::Gpu).then(|| GPU_WRECKED.lock().unwrap_or_else(PoisonError::into_inner));

    let name = case.name(target);
    if case.judge_exit.is_some() || wrecked.as_deref() == Some(&true) {
        let exit = child::run(&name, &[], case.limit)?;
        if exit.status.code() == Some(child::SKIPPED.into()) {
            return Ok(Completion::ignored_with(exit.stderr.trim_end()));
        }
        let verdict = case.judge_exit.unwrap_or(Exit::success)(&exit);
        return verdict
            .map(|()| Completion::Completed)
            .map_err(|error| format!("{error} ({})\n{}", exit.status, exit.stderr).into());
    }

    let verdict = watch(&name, case.limit, move || execute(case, target));
    if let (Some(wrecked), Err(_)) = (&mut wrecked, &verdict) {
        let probe = || Ok(Stream::new(Rig::gpu()?.device())?.synchronize()?);
        let hung = matches!(verdict, Err(Ending::Hung));
        **wrecked = hung || watch(&name, case.limit, probe).is_err();
    }
    verdict.map_err(|ending| match ending {
        Ending::Failed(message) => message.into(),
        Ending::Hung => format!("{name} hung: given up after {:?}", case.limit).into(),
    })
}

enum Ending {
    Failed(String),
    Hung,
}

/// A new thread also starts each case with no current context and no last error.
fn watch(
    name: &str,
    limit: Duration,
    body: impl FnOnce() -> Outcome + Send + 'static,
) -> Result<Completion, Ending> {
    let (running, ended) = mpsc::channel::<()>();
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        let _running = running;
        match body() {
            Ok(()) => Ok(Completion::Completed),
            Err(why) if why.is::<Skipped>() => Ok(Completion::ignored_with(why)),
            Err(error) => Err(error.to_string()),
        }
    });
    let thread = thread.map_err(|error| Ending::Failed(error.to_string()))?;
    if ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
        return Err(Ending::Hung);
    }
    let outcome = thread.join().unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(format!("panicked: {}", text.unwrap_or("with no message")))
    });
    outcome.map_err(Ending::Failed)
}
