//! Telling a user's own calls from what the library does behind their back.
//!
//! The driver crashes if one thread frees memory on a stream while another begins a capture on it.
//! A user can keep their own calls apart from their captures, but not ours. So code that may run
//! in the background asks here before it touches a user's stream.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::thread::{self, JoinHandle};

use super::process::without_signals;
use crate::runtime::OsCalls;

thread_local!(static IS_ON: Cell<bool> = const { Cell::new(false) });

/// Whether this thread is one of the completion threads, or is doing their work in a reclaim.
pub(crate) fn is_on() -> bool {
    IS_ON.get()
}

/// Runs `work`, which does not unwind, as background work.
pub(crate) fn run<R>(work: impl FnOnce() -> R) -> R {
    let was = IS_ON.replace(true);
    let result = work();
    IS_ON.set(was);
    result
}

/// Starts one of the library's threads, which takes none of the program's signals.
pub(crate) fn spawn(
    runtime: &dyn OsCalls,
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    runtime.before_os_call("pthread_create")?;
    without_signals(|| thread::Builder::new().name(name.into()).spawn(work))
}
