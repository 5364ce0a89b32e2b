//! Having Python's main thread release what the library's threads have let go of.
//!
//! Those threads never take the GIL, and a program that drops a handle may make no further call.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{ptr, thread};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::gpu::Gpu;

/// Python's queue is short and shared, so it holds at most one call of ours.
static IS_QUEUED: AtomicBool = AtomicBool::new(false);

/// The threads that may be adding to that queue, which takes a lock of the interpreter's.
static ASKING: AtomicUsize = AtomicUsize::new(0);

/// The forks that are under way, and the exit. A child could find that lock held, and the exit
/// frees it.
static BARS: AtomicUsize = AtomicUsize::new(0);

/// Any thread may call this. If Python refuses, the package's next call does the releasing.
pub fn release_dropped() {
    ASKING.fetch_add(1, SeqCst);
    if BARS.load(SeqCst) == 0 && !IS_QUEUED.swap(true, SeqCst) {
        // SAFETY: it needs no GIL, and the interpreter is whole: `bar` waits for this thread.
        let refused = unsafe { ffi::Py_AddPendingCall(Some(release), ptr::null_mut()) } != 0;
        if refused {
            IS_QUEUED.store(false, SeqCst);
        }
    }
    ASKING.fetch_sub(1, SeqCst);
}

extern "C" fn release(_: *mut c_void) -> c_int {
    IS_QUEUED.store(false, SeqCst);
    if BARS.load(SeqCst) == 0 {
        Python::attach(|py| {
            for gpu in Gpu::opened(py) {
                gpu.dropped.release(py);
            }
        });
    }
    0
}

pub fn bar() {
    BARS.fetch_add(1, SeqCst);
    while ASKING.load(SeqCst) > 0 {
        thread::yield_now();
    }
}

#[pyfunction]
pub fn before_fork() {
    bar();
}

#[pyfunction]
pub fn after_fork(in_child: bool) {
    if in_child {
        ASKING.store(0, SeqCst);
        BARS.store(0, SeqCst);
    } else {
        // The package may have been imported after this fork's `before` hooks had run.
        _ = BARS.fetch_update(SeqCst, SeqCst, |bars| bars.checked_sub(1));
        release_dropped();
    }
}
