//! Counting calls, and failing the chosen ones.

#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::CudaError;

/// Which call is to fail, and how. Pass it to [`Sim::inject`](super::Sim::inject).
///
/// Calls into CUDA and into the OS count alike. Those that only restore a thread's state
/// (`cudaGetLastError`, `cuCtxPopCurrent`, and putting the capture mode back) never fail and are
/// passed over.
///
/// ```
/// use cuda_pinned::sim::{Failure, Sim};
/// use cuda_pinned::{CudaError, Stream};
///
/// let sim = Sim::new();
/// let gpu = sim.device(0)?;
/// let injected = sim.inject(Failure::of("cudaStreamCreateWithFlags"));
/// let error = Stream::new(&gpu).unwrap_err();
/// assert_eq!(error.cuda(), Some(CudaError::MemoryAllocation));
/// assert!(injected.fired());
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Failure {
    name: Option<&'static str>,
    nth: u64,
    for_good: bool,
    pub(super) after_effect: bool,
    pub(super) error: CudaError,
    os_error: Option<i32>,
}

impl Failure {
    /// Fails the next call of any name, once, for lack of memory.
    pub fn any() -> Self {
        Self {
            name: None,
            nth: 1,
            for_good: false,
            after_effect: false,
            error: CudaError::MemoryAllocation,
            os_error: None,
        }
    }

    /// Fails the next call with this C name, once, for lack of memory.
    pub fn of(name: &'static str) -> Self {
        Self {
            name: Some(name),
            ..Self::any()
        }
    }

    /// Fails the `n`th such call from now. The next is the first.
    ///
    /// # Panics
    ///
    /// If `n` is zero.
    pub fn nth(mut self, n: u64) -> Self {
        assert!(n > 0, "calls are numbered from one");
        self.nth = n;
        self
    }

    /// Fails every later such call too.
    pub fn for_good(mut self) -> Self {
        self.for_good = true;
        self
    }

    /// Lets a call that queues a copy, a fill, an event, a wait or a free do so before it fails,
    /// as when CUDA reports an earlier error through it. Other calls still fail with no effect.
    pub fn after_effect(mut self) -> Self {
        self.after_effect = true;
        self
    }

    /// What a CUDA call returns. A [fatal](CudaError::is_fatal) code kills the context.
    pub fn error(mut self, error: CudaError) -> Self {
        self.error = error;
        self
    }

    /// The `errno` that an OS call fails with.
    pub fn os_error(mut self, code: i32) -> Self {
        self.os_error = Some(code);
        self
    }

    pub(super) fn to_io(self) -> io::Error {
        self.os_error.map_or_else(
            || io::ErrorKind::OutOfMemory.into(),
            io::Error::from_raw_os_error,
        )
    }
}

/// Tells whether an injected [`Failure`] has happened. Dropping it leaves the failure armed.
#[derive(Clone, Debug)]
pub struct Injected(Arc<AtomicBool>);

impl Injected {
    /// Whether a call has been failed.
    pub fn fired(&self) -> bool {
        self.0.load(Ordering::Acquire)
    }
}

#[derive(Default)]
pub(super) struct Script {
    counts: HashMap<&'static str, u64>,
    armed: Vec<(Failure, Injected)>,
}

impl Script {
    pub fn arm(&mut self, failure: Failure) -> Injected {
        let injected = Injected(Arc::default());
        self.armed.push((failure, injected.clone()));
        injected
    }

    pub fn disarm(&mut self) {
        self.armed.clear();
    }

    pub fn calls(&self, name: &str) -> u64 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    pub fn total_calls(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    /// Counts a call that can fail, and says whether it does.
    pub fn step(&mut self, name: &'static str) -> Option<Failure> {
        self.count(name);
        let mut due = None;
        self.armed.retain_mut(|(failure, injected)| {
            if failure.name.is_some_and(|wanted| wanted != name) {
                return true;
            }
            if failure.nth > 1 {
                failure.nth -= 1;
                return true;
            }
            if due.is_some() {
                return true;
            }
            due = Some(*failure);
            injected.0.store(true, Ordering::Release);
            failure.for_good
        });
        due
    }
}
