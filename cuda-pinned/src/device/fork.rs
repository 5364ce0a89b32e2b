//! What a forked child may do with the library's objects.
//!
//! CUDA does not work in the child, and any lock may be held there by a thread that no longer
//! exists. So a call fails with [`ErrorKind::Forked`], bookkeeping is skipped, and whatever would
//! have been released is leaked. Each of those is one method here.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::{Mutex, MutexGuard};

use super::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::os::process::{Generation, is_exiting};
use crate::sync::unpoisoned;

impl Generation {
    pub(crate) fn refuse_if_forked(self) -> Result<()> {
        if self.has_forked() {
            let message = "CUDA does not work in a forked child; start a new process instead";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        Ok(())
    }
}

impl Device {
    /// For a call that can fail, before it takes any lock. [`enter`](Self::enter) includes it.
    pub(crate) fn refuse_if_forked(&self) -> Result<()> {
        self.backend().generation.refuse_if_forked()
    }

    /// For bookkeeping that takes a lock.
    pub(crate) fn unless_forked<R>(&self, step: impl FnOnce() -> R) -> Option<R> {
        (!self.backend().generation.has_forked()).then(step)
    }

    pub(crate) fn lock_unless_forked<'a, T>(
        &self,
        lock: &'a Mutex<T>,
    ) -> Option<MutexGuard<'a, T>> {
        self.unless_forked(|| unpoisoned(lock.lock()))
    }

    /// For a release. The parent gets `value` back. A child leaks it, and counts `bytes`.
    #[inline]
    pub(crate) fn leak_if_forked<T>(&self, value: T, bytes: usize) -> Option<T> {
        if self.backend().generation.has_forked() {
            self.count_leak(bytes);
            mem::forget(value);
            return None;
        }
        Some(value)
    }

    /// Whether hooks and background threads are out of bounds, as they also are during `exit`.
    pub(crate) fn is_forked_or_exiting(&self) -> bool {
        self.backend().generation.has_forked() || is_exiting()
    }
}
