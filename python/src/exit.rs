//! Taking the GIL in the middle of a job, which a daemon thread may be in as the program ends.
//!
//! Attaching to an interpreter that is being finalized can crash, and nothing tells in time that it
//! is. So the package's `atexit` handler closes the way beforehand.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{process, thread};

use pyo3::prelude::*;

use crate::soon;

/// A callback that never returns must not keep the program from ending.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// The threads that are in [`attach_unless_exiting`], with their process's id in the upper half.
static INSIDE: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The process in which this thread is one of those, or 0.
    static COUNTED_IN: Cell<u32> = const { Cell::new(0) };
}

/// A forked child has none of the threads that its parent counted.
fn count(inside: u64, id: u32) -> u64 {
    match inside >> 32 == u64::from(id) {
        true => inside & u64::from(u32::MAX),
        false => 0,
    }
}

/// `None` once the program is ending. The job goes on, since a later handler may wait for it.
///
/// The thread counts until `work` returns, since that may let go of the GIL and take it again.
pub fn attach_unless_exiting<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    let id = process::id();
    let before = COUNTED_IN.replace(id);
    let step = u64::from(before != id);
    let entered = |inside| Some((u64::from(id) << 32) + count(inside, id) + step);
    _ = INSIDE.fetch_update(SeqCst, SeqCst, entered);
    let result = (!IS_CLOSED.load(SeqCst)).then(|| Python::attach(work));
    if process::id() == id {
        INSIDE.fetch_sub(step, SeqCst);
    }
    COUNTED_IN.set(before);
    result
}

#[pyfunction]
pub fn at_exit(py: Python<'_>) {
    IS_CLOSED.store(true, SeqCst);
    soon::bar();
    let (id, deadline) = (process::id(), Instant::now() + LONGEST_WAIT);
    let own = u64::from(COUNTED_IN.get() == id);
    py.detach(|| {
        while count(INSIDE.load(SeqCst), id) > own && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
