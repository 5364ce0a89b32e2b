//! Calls of the dynamic loader, which are kept off the program's threads.
//!
//! The loader holds its lock while a library's constructor runs, and that constructor may be waiting
//! for the thread that has called us. Each call also clears its thread's `dlerror`.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{process, ptr, thread};

use crate::gpu::contain;

/// Long enough for a busy machine to run a new thread. A constructor's first call loses this much.
const PATIENCE: Duration = Duration::from_millis(200);

/// The process in which an errand is under way, which a forked child is not.
static BUSY: AtomicU32 = AtomicU32::new(0);

/// Somebody has given up on that errand, so others need not wait for it.
static IS_LATE: AtomicBool = AtomicBool::new(false);

/// Runs `work` on a thread of its own, and waits a while for it. It may end after this returns, and
/// it is dropped if an earlier errand is late or there is no thread to be had.
pub fn errand(work: impl FnOnce() + Send + 'static) {
    /// A late errand must not meet libraries that are shutting down. Nor may it meet a `fork`,
    /// whose child would find the list of objects locked for good.
    extern "C" fn finish() {
        IS_LATE.store(false, SeqCst);
        _ = contain(|| Ok(wait()));
    }
    static WATCHES_FORKS: AtomicBool = AtomicBool::new(false);
    let me = process::id();
    while BUSY.swap(me, SeqCst) == me {
        if !wait() {
            return;
        }
    }
    IS_LATE.store(false, SeqCst);
    if !spawn(work) {
        BUSY.store(0, SeqCst);
    } else if !wait() {
        // SAFETY: the handler is a plain function, and this library is never unloaded.
        unsafe {
            libc::atexit(finish);
            if !WATCHES_FORKS.swap(true, SeqCst) {
                libc::pthread_atfork(Some(finish), None, None);
            }
        }
    }
}

/// Whether the errand has ended in time. It polls, since a forked child could inherit a lock.
fn wait() -> bool {
    let began = Instant::now();
    while BUSY.load(SeqCst) == process::id() {
        if IS_LATE.load(SeqCst) || began.elapsed() > PATIENCE {
            IS_LATE.store(true, SeqCst);
            return false;
        }
        thread::sleep(Duration::from_micros(50));
    }
    true
}

/// Not with `std::thread`, whose first spawn calls `dlsym`.
fn spawn<F: FnOnce() + Send + 'static>(work: F) -> bool {
    extern "C" fn run<F: FnOnce()>(work: *mut c_void) -> *mut c_void {
        // SAFETY: this is the box from below, which has been left to this thread.
        let work = unsafe { Box::from_raw(work.cast::<F>()) };
        _ = contain(|| {
            work();
            Ok(())
        });
        BUSY.store(0, SeqCst);
        ptr::null_mut()
    }
    let work = Box::into_raw(Box::new(work));
    let (mut all, mut old, mut id) = (MaybeUninit::zeroed(), MaybeUninit::zeroed(), 0);
    // SAFETY: each call gets places of its own, and the box is freed only if no thread has it.
    unsafe {
        // The thread must take none of the signals that are meant for the program's own.
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_BLOCK, all.as_ptr(), old.as_mut_ptr());
        let status = libc::pthread_create(&raw mut id, ptr::null(), run::<F>, work.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), ptr::null_mut());
        match status {
            0 => _ = libc::pthread_detach(id),
            _ => drop(Box::from_raw(work)),
        }
        status == 0
    }
}

/// A handle that keeps a library loaded for good. It loads nothing. For an errand alone.
pub fn keep(file: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is a C string.
    let handle = unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY) };
    (!handle.is_null()).then_some(handle)
}

/// The address of `name` in a library or in those that it needs, or zero. For an errand, or for
/// this library's constructor.
///
/// # Safety
/// `library` is from [`keep`], or is `RTLD_NEXT`.
pub unsafe fn symbol(library: *mut c_void, name: &CStr) -> usize {
    // SAFETY: the caller's promise.
    unsafe { libc::dlsym(library, name.as_ptr()) }.expose_provenance()
}
