//! `fork` and `exit`: the two moments after which the library must keep quiet.

use std::io::Write;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static BACKGROUND_STEPS: AtomicUsize = AtomicUsize::new(0);

/// Tells a process from its forked children, without a lock or a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
                BACKGROUND_STEPS.store(0, Ordering::Relaxed);
            }
            static WATCH: Once = Once::new();
            // SAFETY: the handler touches two atomics, which is async-signal-safe.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    pub fn has_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// Has the forking thread run these before and after each `fork`, in the parent. The second also
/// runs if the `fork` fails.
pub(crate) fn around_forks(before: extern "C" fn(), after: extern "C" fn()) {
    #[cfg(unix)]
    // SAFETY: both are safe functions, and neither runs in the child.
    unsafe {
        libc::pthread_atfork(Some(before), Some(after), None)
    };
    #[cfg(not(unix))]
    let _ = (before, after);
}

/// Stops our threads at exit. Handlers run in reverse order, so this is called once CUDA has
/// started: ours then runs before the ones that take CUDA apart.
pub(crate) fn watch_exit() {
    unsafe extern "C" {
        safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    extern "C" fn at_exit() {
        EXITING.store(true, Ordering::SeqCst);
        // A release can be stuck behind a kernel, and must not hold up the exit for long.
        let deadline = Instant::now() + Duration::from_secs(2);
        while BACKGROUND_STEPS.load(Ordering::SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    static WATCH: Once = Once::new();
    WATCH.call_once(|| _ = atexit(at_exit));
}

pub(crate) fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Runs a step of a background thread, which the exit waits for. `None` once the exit has begun.
pub(crate) fn unless_exiting<R>(step: impl FnOnce() -> R) -> Option<R> {
    BACKGROUND_STEPS.fetch_add(1, Ordering::SeqCst);
    let result = (!is_exiting()).then(step);
    BACKGROUND_STEPS.fetch_sub(1, Ordering::SeqCst);
    result
}

/// Ends the process, because returning would hand back memory that the GPU may still use.
pub(crate) fn abort(what: &str, error: &crate::Error) -> ! {
    if is_exiting() || error.cuda() == Some(crate::CudaError::CudartUnloading) {
        // Another thread is ending the process. Let it, with its own exit status.
        std::thread::sleep(Duration::from_secs(10));
    }
    _ = writeln!(
        std::io::stderr(),
        "cuda-pinned: aborting, because {what}: {error}"
    );
    std::process::abort()
}
