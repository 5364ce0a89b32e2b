//! Locks and threads: loom's in the models, the standard library's everywhere else.
//!
//! No lock here is held while a user's code runs, so poisoning carries no news and is ignored.
#![forbid(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::PoisonError;
use std::time::Duration;

#[cfg(loom)]
pub(crate) use loom::{
    sync::{Condvar, Mutex, MutexGuard, atomic::AtomicBool},
    thread,
};
#[cfg(not(loom))]
pub(crate) use std::{
    sync::{Condvar, Mutex, MutexGuard, atomic::AtomicBool},
    thread,
};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    unpoisoned(mutex.lock())
}

pub(crate) fn unpoisoned<T>(result: Result<T, PoisonError<T>>) -> T {
    result.unwrap_or_else(PoisonError::into_inner)
}

/// Runs a user's code where a panic has nobody to go to.
pub(crate) fn contain(code: impl FnOnce()) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(code)) {
        // The payload is the user's too, and its destructor may panic in turn.
        catch_unwind(AssertUnwindSafe(|| drop(panic))).unwrap_or_else(std::mem::forget);
    }
}

/// Waits for a notification or the timeout. loom has no clock, so there the timeout is at once.
pub(crate) fn pause<'a, T>(
    mutex: &'a Mutex<T>,
    guard: MutexGuard<'a, T>,
    condvar: &Condvar,
    timeout: Duration,
) -> MutexGuard<'a, T> {
    if cfg!(loom) || timeout.is_zero() {
        drop(guard);
        thread::yield_now();
        return lock(mutex);
    }
    unpoisoned(condvar.wait_timeout(guard, timeout)).0
}
