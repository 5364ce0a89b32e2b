//! Transfers that borrow their host memory.

use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::Mutex;

use super::lifecycle::{InFlight, SubmitError};
use super::per_thread::LastEvents;
use super::{DeviceDestination, DeviceSource, Stream, Submission};
use crate::error::Result;
use crate::runtime::Direction;
use crate::sync::unpoisoned;
use crate::trace::impl_debug;

/// Enqueues work on borrowed memory, inside [`Stream::scope`].
///
/// It takes any slice, so a part of a buffer works as the whole does. Pinned memory is copied
/// asynchronously and at full PCIe bandwidth. Ordinary memory gives the same result, at the
/// driver's much lower speed and perhaps before the call returns.
pub struct Scope<'scope, 'env: 'scope> {
    stream: &'env Stream,
    /// The latest event, and all that the work before it keeps alive.
    work: Mutex<InFlight>,
    /// On the per-thread stream, where no one event stands behind all the work.
    threads: Mutex<LastEvents>,
    /// Owners that were lent by value. Emptied after the wait, while what they borrow is still there.
    held: Mutex<ManuallyDrop<Vec<Box<dyn Send + 'scope>>>>,
    /// Invariant, so that a borrow cannot shrink to less than the whole scope:
    ///
    /// ```compile_fail,E0597
    /// # fn f(stream: &cuda_pinned::Stream, dev: &cuda_pinned::DeviceBuf<u8>) {
    /// stream.scope(|s| {
    ///     let local = [0u8; 4];
    ///     s.upload(&local, dev)
    /// });
    /// # }
    /// ```
    scope: PhantomData<&'scope mut &'scope ()>,
    env: PhantomData<&'env mut &'env ()>,
}

impl Stream {
    /// Runs `work`, which can enqueue copies of borrowed memory, and waits for those on every way
    /// out: a result, an error or a panic.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, 2)?);
    /// let mut host = PinnedBuf::from_slice(&gpu, &[1, 2, 0, 0])?;
    /// let (front, back) = host.split_at_mut(2);
    /// stream.scope(|s| {
    ///     s.upload(front, &dev)?;
    ///     s.download(&dev, back)
    /// })?;
    /// assert_eq!(host[..], [1, 2, 1, 2]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// The error of `work`, or else that of the GPU if it faulted. To pass on an error of another
    /// type, make `R` a `Result` of it.
    ///
    /// # Aborts
    /// If CUDA keeps failing to say whether the work has ended: a borrow cannot be leaked.
    pub fn scope<'env, R>(
        &'env self,
        work: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope {
            stream: self,
            work: Mutex::default(),
            threads: Mutex::default(),
            held: Mutex::default(),
            scope: PhantomData,
            env: PhantomData,
        };
        let result = catch_unwind(AssertUnwindSafe(|| work(&scope)));
        let mut waited = scope.wait();
        let mut panics = Vec::new();
        // The destructor of a lent owner can reach the scope, and enqueue more.
        while let Some(held) = scope.take_held() {
            let dropped = catch_unwind(AssertUnwindSafe(|| drop(held)));
            waited = waited.and(scope.wait());
            panics.extend(dropped.err());
        }
        match (result, panics.pop()) {
            (Err(panic), _) | (_, Some(panic)) => resume_unwind(panic),
            (Ok(result), None) => result.and_then(|value| waited.map(|()| value)),
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Enqueues a copy of `source` to the device.
    ///
    /// # Errors
    /// As [`Stream::upload`].
    pub fn upload<T: Copy>(
        &'scope self,
        source: &'scope [T],
        destination: impl DeviceDestination<T>,
    ) -> Result<()> {
        // SAFETY: the source is borrowed for the whole scope, which waits for the copy.
        self.submit(|submission| unsafe {
            submission.copy_slice(Direction::Up, source, destination)
        })
    }

    /// Enqueues a copy from the device into `destination`.
    ///
    /// # Errors
    /// As [`Stream::download`].
    pub fn download<T: Copy>(
        &'scope self,
        source: impl DeviceSource<T>,
        destination: &'scope mut [T],
    ) -> Result<()> {
        // SAFETY: the destination is borrowed exclusively for the whole scope, which waits for the
        // copy. A `DeviceSource` holds valid elements.
        self.submit(|submission| unsafe {
            submission.copy_slice(Direction::Down, ptr::from_mut(destination), source)
        })
    }

    /// Has `enqueue` start work on memory that is borrowed for `'scope`.
    pub(crate) fn submit<'a>(
        &'a self,
        enqueue: impl FnOnce(&mut Submission<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut submission = Submission::new(self.stream);
        let enqueued = enqueue(&mut submission);
        let work = submission.finish(enqueued).map_err(SubmitError::or_abort)?;
        if self.stream.is_per_thread() {
            unpoisoned(self.threads.lock()).add(&work.event);
        }
        unpoisoned(self.work.lock()).follow(work);
        Ok(())
    }

    /// Keeps `owner` until the work has ended.
    pub(super) fn hold(&self, owner: impl Send + 'scope) {
        unpoisoned(self.held.lock()).push(Box::new(owner));
    }

    fn wait(&self) -> Result<()> {
        if self.stream.is_per_thread() {
            let last = mem::take(&mut *unpoisoned(self.threads.lock()));
            let waits = last.iter().map(|event| self.stream.wait_or_abort(event));
            return waits.fold(Ok(()), Result::and);
        }
        let event = unpoisoned(self.work.lock()).event.clone();
        self.stream.wait_or_abort(&event)
    }

    fn take_held(&self) -> Option<Vec<Box<dyn Send + 'scope>>> {
        let held = mem::take(&mut **unpoisoned(self.held.lock()));
        (!held.is_empty()).then_some(held)
    }
}

impl_debug!([] Scope<'_, '_>, |this| Scope { stream: this.stream, .. });
