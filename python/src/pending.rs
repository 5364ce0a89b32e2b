//! Moves that go on after their call has returned.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use cuda_pinned::__background::{Background, STEP, Steps};
use cuda_pinned::{DeviceView, Error, Event, Stream};
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::job::{Job, Reporter, Running};
use crate::owners::Owners;

/// Each costs a few microseconds to enqueue, so this many take about as long as `STEP` bytes.
const PARTS_IN_A_STEP: usize = 512;

/// Some of the device memory of the piece with this number.
#[derive(Debug)]
pub struct Part {
    pub number: usize,
    pub offset: usize,
    pub view: DeviceView<u8>,
}

/// Cuts pieces, each a device address and a size, into parts of at most `most` bytes.
///
/// # Safety
/// The pieces lie in the job's owners.
pub unsafe fn parts(
    job: &Running<'_>,
    pieces: impl Iterator<Item = (u64, usize)>,
    most: usize,
) -> Result<VecDeque<Part>> {
    let mut parts = VecDeque::new();
    for (number, (address, bytes)) in pieces.enumerate() {
        // SAFETY: the caller's promise.
        let whole = unsafe { job.view(address, bytes) }?;
        for offset in (0..bytes).step_by(most) {
            let view = whole.slice(offset..bytes.min(offset + most))?;
            parts.push_back(Part {
                number,
                offset,
                view,
            });
        }
    }
    Ok(parts)
}

/// Takes the parts of the next step.
pub fn next_step(parts: &mut VecDeque<Part>) -> impl Iterator<Item = Part> {
    let mut bytes = 0;
    let has_room = |part: &&Part| {
        let before = bytes;
        bytes += part.view.len();
        before < STEP
    };
    let count = parts.iter().take(PARTS_IN_A_STEP).take_while(has_room);
    parts.drain(..count.count())
}

/// `Event::wait` would spin on a CPU that the program wants for its own work.
pub fn sleep_until(event: &Event) -> cuda_pinned::Result<()> {
    while !event.wait_timeout(Duration::from_secs(1)) {}
    event.wait()
}

/// Steps that may leave something for Python.
pub trait Work: Steps + Sync + Debug {
    fn results(self: Box<Self>, _: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        Ok(Vec::new())
    }
}

#[derive(Debug)]
pub struct AnyWork(pub Box<dyn Work>);

impl Steps for AnyWork {
    fn step(&mut self, stream: &Stream) -> cuda_pinned::Result<bool> {
        self.0.step(stream)
    }
}

#[derive(Debug)]
pub enum State {
    Stepping(Background<AnyWork>),
    /// The event is behind all the copies.
    Enqueued(cuda_pinned::Result<Event>),
}

impl State {
    /// Has `enqueue` start copies at once, behind the job's stream and beside its later work.
    pub fn beside(
        job: &Running<'_>,
        enqueue: impl FnOnce(&Stream) -> cuda_pinned::Result<()>,
    ) -> Result<Self> {
        let gate = job.stream.record()?;
        let end = job.gpu.beside(&job.stream).and_then(|side| {
            side.wait_for(gate)?;
            enqueue(&side)?;
            side.record()
        });
        Ok(Self::Enqueued(end))
    }
}

/// One GPU's share of a `Pending`. Each method can be called again, also after Ctrl-C.
///
/// Dropping it stops the steps, and the library keeps the owners until the copies have ended.
#[derive(Debug)]
#[pyclass(module = "cuda_pinned._native")]
pub struct Move {
    gpu: &'static Gpu,
    owners: Arc<Owners>,
    stepping: Option<Background<AnyWork>>,
    /// `None` until the steps have ended.
    end: Option<cuda_pinned::Result<Event>>,
    results: Vec<Py<PyAny>>,
}

impl Move {
    pub fn start(
        py: Python<'_>,
        job: Job,
        start: impl FnOnce(&Running<'_>) -> Result<State> + Send,
    ) -> Result<Self> {
        let gpu = Gpu::get(py, job.ordinal())?;
        let (state, owners) = job.start(py, start)?;
        let (stepping, end) = match state {
            State::Stepping(steps) => (Some(steps), None),
            State::Enqueued(end) => (None, Some(end)),
        };
        Ok(Self {
            gpu,
            owners,
            stepping,
            end,
            results: Vec::new(),
        })
    }

    /// Waits for the steps, and gives the event behind their copies.
    fn end(&mut self, py: Python<'_>) -> Result<Event> {
        if let Some(steps) = &self.stepping {
            py.detach(|| Reporter::new(None).until(|time| steps.wait_timeout(time).then_some(())))?;
        }
        if let Some(steps) = self.stepping.take() {
            match py.detach(|| steps.wait().map_err(Error::from)) {
                Ok((AnyWork(work), end)) => {
                    self.end = Some(Ok(end));
                    self.results = work.results(py)?;
                }
                Err(error) => self.end = Some(Err(error)),
            }
        }
        Ok(self.end.clone().expect("the steps have ended")?)
    }

    /// Calls `work`, without the GIL, with the caller's current stream.
    fn on<T: Send>(
        &self,
        py: Python<'_>,
        handle: usize,
        work: impl FnOnce(Stream) -> cuda_pinned::Result<T> + Send,
    ) -> Result<T> {
        // SAFETY: it is a framework's current stream, which this thread keeps current.
        py.detach(|| Ok(work(unsafe { self.gpu.stream(handle) }?)?))
    }
}

#[pymethods]
impl Move {
    /// Waits for the steps, and gives what they made for each piece. Copies may still be writing it.
    fn results(&mut self, py: Python<'_>) -> Result<Vec<Py<PyAny>>> {
        self.end(py)?;
        Ok(self.results.iter().map(|one| one.clone_ref(py)).collect())
    }

    /// Waits for the copies.
    fn wait(&mut self, py: Python<'_>) -> Result {
        let end = self.end(py)?;
        py.detach(|| Reporter::new(None).wait(&end))
    }

    /// Waits for the steps, and makes `stream` wait for the copies.
    fn order(&mut self, py: Python<'_>, stream: usize) -> Result {
        let end = self.end(py)?;
        self.on(py, stream, |stream| stream.wait_for(end))
    }

    /// Counts the work on `stream`, which is ordered after the copies, as part of the move.
    fn extend(&mut self, py: Python<'_>, stream: usize) -> Result {
        self.end = Some(Ok(self.on(py, stream, |stream| stream.record())?));
        Ok(())
    }

    /// Lets go of the job's owners. The copies have ended, or the reuse of that memory is ordered
    /// after them.
    fn release(&self, py: Python<'_>) {
        self.owners.release(py);
        self.gpu.dropped.release(py);
    }
}
