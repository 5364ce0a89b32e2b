//! Taking the GIL in the middle of a job, which a daemon thread may be in as the program ends.
//!
//! Attaching to an interpreter that is being finalized can crash, and nothing tells in time that it
//! is. So the package's `atexit` handler closes the way beforehand.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

static IS_CLOSED: AtomicBool = AtomicBool::new(false);

/// The threads that have found the way open, and have yet to get the GIL.
static ATTACHING: AtomicUsize = AtomicUsize::new(0);

/// `None` once the program is ending. The job goes on, since a later handler may wait for it.
pub fn attach_unless_exiting<R>(work: impl FnOnce(Python<'_>) -> R) -> Option<R> {
    ATTACHING.fetch_add(1, SeqCst);
    if IS_CLOSED.load(SeqCst) {
        ATTACHING.fetch_sub(1, SeqCst);
        return None;
    }
    Some(Python::attach(|py| {
        ATTACHING.fetch_sub(1, SeqCst);
        work(py)
    }))
}

#[pyfunction]
pub fn at_exit(py: Python<'_>) {
    IS_CLOSED.store(true, SeqCst);
    // Not for ever, since a forked child may have counted a thread of its parent's.
    let deadline = Instant::now() + Duration::from_secs(1);
    py.detach(|| {
        while ATTACHING.load(SeqCst) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
