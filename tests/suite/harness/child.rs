//! Running a case in a process of its own.

use std::error::Error;
use std::io::{self, Read};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::Outcome;

/// Names the one case that a child is to run.
pub const CASE_VARIABLE: &str = "CUDA_PINNED_SUITE_CHILD";

/// The exit status of a child whose case was skipped. Its standard error says why.
pub const SKIPPED: u8 = 77;

/// How a case's process ended.
pub struct Exit {
    pub status: ExitStatus,
    pub stderr: String,
}

impl Exit {
    /// Passes if the process succeeded.
    pub fn success(&self) -> Outcome {
        if !self.status.success() {
            return Err("the case's process failed".into());
        }
        Ok(())
    }

    /// Passes if the process succeeded and wrote nothing to standard error.
    pub fn silent(&self) -> Outcome {
        self.success()?;
        if !self.stderr.is_empty() {
            return Err("the case's process was not silent".into());
        }
        Ok(())
    }
}

/// Runs the case `name`, with `variables` added to its environment.
pub fn run(
    name: &str,
    variables: &[(&str, &str)],
    limit: Duration,
) -> Result<Exit, Box<dyn Error>> {
    let (mut pipe, writer) = io::pipe()?;
    let mut child = Command::new(env::current_exe()?)
        .env(CASE_VARIABLE, name)
        .envs(variables.iter().copied())
        .stdin(Stdio::null())
        .stderr(writer)
        .spawn()?;

    // A process that the child forked can keep the pipe open, so its end cannot be relied on.
    let written = Arc::new(Mutex::new(Vec::new()));
    let sink = written.clone();
    let reader = thread::spawn(move || {
        let mut chunk = [0; 4096];
        while let Ok(count @ 1..) = pipe.read(&mut chunk) {
            sink.lock().unwrap().extend_from_slice(&chunk[..count]);
        }
    });
    let stderr = || String::from_utf8_lossy(&written.lock().unwrap()).into_owned();

    let deadline = Instant::now() + limit;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()?
            && reader.is_finished()
        {
            return Ok(Exit {
                status,
                stderr: stderr(),
            });
        }
        thread::sleep(Duration::from_millis(5));
    }
    child.kill()?;
    child.wait()?;
    Err(format!("{name} hung: killed after {limit:?}\n{}", stderr()).into())
}
