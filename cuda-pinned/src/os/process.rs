//! `fork` and `exit`: the two moments after which the library must keep quiet.

use std::io::Write;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

static FORKS: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static BACKGROUND_STEPS: AtomicUsize = AtomicUsize::new(0);

/// Forks are counted from the moment that the library is loaded. A handler that the first call
/// registered would miss a `fork` that another thread had already begun.
#[cfg(unix)]
#[used]
// SAFETY: the loader calls each entry of this section as a C function, which this is.
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
#[cfg_attr(
    target_vendor = "apple",
    unsafe(link_section = "__DATA,__mod_init_func")
)]
static COUNT_FORKS: extern "C" fn() = {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
        EXITING.store(false, Ordering::Relaxed);
        BACKGROUND_STEPS.store(0, Ordering::Relaxed);
    }
    extern "C" fn at_load() {
        // SAFETY: the handler touches only atomics, which is async-signal-safe.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
    at_load
};

/// Tells a process from its forked children, without a lock or a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Generation(u32);

impl Generation {
    pub fn current() -> Self {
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
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, Ordering::Relaxed) {
        atexit(at_exit);
    }
}

pub(crate) fn is_exiting() -> bool {
    EXITING.load(Ordering::SeqCst)
}

/// Runs a step of a background thread, which the exit waits for. `None` once the exit has begun.
pub(crate) fn unless_exiting<R>(step: impl FnOnce() -> R) -> Option<R> {
    let generation = Generation::current();
    BACKGROUND_STEPS.fetch_add(1, Ordering::SeqCst);
    let result = (!is_exiting()).then(step);
    // A user's destructor may have forked, and a child's count starts at zero.
    if !generation.has_forked() {
        BACKGROUND_STEPS.fetch_sub(1, Ordering::SeqCst);
    }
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

/// A thread that `spawn` starts takes none of the signals that are meant for the program's own.
pub(crate) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    #[cfg(unix)]
    // SAFETY: each call gets sets of its own, and the mask is put back.
    unsafe {
        use libc::{SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV, SIGSYS};
        let (mut all, mut old) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        // These concern the thread itself: its faults, and a profiler's ticks.
        for own in [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGSYS, SIGPROF] {
            libc::sigdelset(&raw mut all, own);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut old);
        let result = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const old, std::ptr::null_mut());
        result
    }
    #[cfg(not(unix))]
    spawn()
}
