//! What every job shares: its stream, the arrays that it keeps alive, its progress and Ctrl-C.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_pinned::{DeviceView, Event, Progress, Stream};
use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::exit::attach_unless_exiting;
use crate::gpu::Gpu;
use crate::owners::Owners;

/// Taking the GIL from a busy thread costs 5 ms, in which the job's leader enqueues nothing.
const REPORT_EVERY: Duration = Duration::from_millis(100);

/// Host memory and files are worked through in steps of this size, with a report between them.
pub const HOST_STEP: usize = 8 << 20;

/// Takes the GIL now and then, to run signal handlers and call `callback(done)`.
#[derive(Debug)]
pub struct Reporter<'a> {
    callback: Option<&'a Py<PyAny>>,
    last: Cell<Instant>,
    done: Cell<u64>,
    raised: RefCell<Option<PyErr>>,
}

impl<'a> Reporter<'a> {
    pub fn new(callback: Option<&'a Py<PyAny>>) -> Self {
        Self {
            callback,
            last: Cell::new(Instant::now()),
            done: Cell::new(0),
            raised: RefCell::new(None),
        }
    }

    /// Counts `bytes` more as done.
    pub fn advance(&self, bytes: u64) -> PyResult<()> {
        self.done.set(self.done.get() + bytes);
        if self.last.get().elapsed() < REPORT_EVERY {
            return Ok(());
        }
        let reported = attach_unless_exiting(|py| {
            py.check_signals()?;
            let call = |callback: &Py<PyAny>| callback.call1(py, (self.done.get(),)).map(drop);
            self.callback.map_or(Ok(()), call)
        });
        self.last.set(Instant::now());
        reported.unwrap_or(Ok(()))
    }

    /// Reports until `poll`, which may block for the time that it is given, has a result.
    pub fn until<T>(&self, mut poll: impl FnMut(Duration) -> Option<T>) -> PyResult<T> {
        loop {
            match poll(REPORT_EVERY) {
                Some(result) => return Ok(result),
                None => self.advance(0)?,
            }
        }
    }

    pub fn wait(&self, event: &Event) -> Result {
        self.until(|time| event.wait_timeout(time).then_some(()))?;
        Ok(event.wait()?)
    }

    /// For `on_progress`. An exception cancels the job, and is kept for [`Job::run`] to raise.
    pub fn watcher(&self) -> impl FnMut(Progress) -> ControlFlow<()> {
        |progress| match self.advance(progress.done.saturating_sub(self.done.get())) {
            Ok(()) => ControlFlow::Continue(()),
            Err(error) => {
                self.raised.replace(Some(error));
                ControlFlow::Break(())
            }
        }
    }
}

/// `cuda_pinned._jobs.Job`: the GPU, the stream's handle, what owns the memory, and the callback.
#[derive(Debug, FromPyObject)]
pub struct Job(usize, usize, Py<PyAny>, Option<Py<PyAny>>);

/// A job that is running, without the GIL.
#[derive(Debug)]
pub struct Running<'a> {
    pub gpu: &'static Gpu,
    pub stream: Stream,
    pub reporter: Reporter<'a>,
    owners: Arc<Owners>,
}

impl Job {
    pub fn ordinal(&self) -> usize {
        self.0
    }

    /// As [`start`](Self::start), for `work` that has waited for its copies if it succeeds.
    pub fn run(self, py: Python<'_>, work: impl FnOnce(&Running<'_>) -> Result + Send) -> Result {
        self.start(py, work)?.1.release(py);
        Ok(())
    }

    /// Calls `work` without the GIL, and gives the owners, to release when its copies have ended.
    ///
    /// A job that stops early does not wait. The library then holds the owners until the stream
    /// has passed, and a later call lets go of them.
    pub fn start<T: Send>(
        self,
        py: Python<'_>,
        work: impl FnOnce(&Running<'_>) -> Result<T> + Send,
    ) -> Result<(T, Arc<Owners>)> {
        let Self(ordinal, handle, owners, callback) = self;
        let gpu = Gpu::get(py, ordinal)?;
        let owners = Arc::new(Owners::new(owners, &gpu.dropped));
        let started = py.detach(|| {
            let running = Running {
                gpu,
                // SAFETY: it is a framework's current stream, which this thread keeps current.
                stream: unsafe { gpu.stream(handle) }?,
                reporter: Reporter::new(callback.as_ref()),
                owners: owners.clone(),
            };
            let result = work(&running);
            let raised = running.reporter.raised.take();
            raised.map_or(result, |error| Err(Failure::Python(error)))
        })?;
        Ok((started, owners))
    }
}

impl Running<'_> {
    /// # Safety
    /// The range is device memory that the job's owners keep alive.
    pub unsafe fn view(&self, address: u64, bytes: usize) -> Result<DeviceView<u8>> {
        let (device, owners) = (self.stream.device(), self.owners.clone());
        // SAFETY: the owners are let go only with the last view, or when the work has ended.
        Ok(unsafe { DeviceView::from_raw(device, address, bytes, owners) }?)
    }

    /// Waits for the end of an upload, which is still in flight when the stager returns.
    pub fn finish(&self) -> Result {
        self.reporter.wait(&self.stream.record()?)
    }
}
