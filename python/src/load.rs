//! Reading tensors out of checkpoint files.

use std::collections::VecDeque;
use std::io::Read;
use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{mem, process};

use cuda_pinned::safetensors::Tensor;
use cuda_pinned::{DeviceView, Event, Progress, Stream};
use pyo3::prelude::*;

use crate::checkpoint::Stored;
use crate::copy::host_mut;
use crate::error::{Failure, Result};
use crate::gpu::{Gpu, lock};
use crate::job::{HOST_STEP, Job, Reporter};
use crate::owners::Owners;

/// A tensor that is not empty, and the address at which it is to lie.
type Piece = (Py<Stored>, u64);

/// PyTorch pads each tensor on a GPU to a multiple of this.
const ALIGNMENT: u64 = 512;

/// The longest that a wait goes without a look at whether it should end.
const GLANCE: Duration = Duration::from_millis(20);

struct Batch {
    /// Behind the work that may still be using the memory.
    after: Event,
    pieces: Vec<(Tensor, u64)>,
    owners: Arc<Owners>,
}

#[derive(Debug, Default)]
struct Shared {
    done: AtomicU64,
    stop: AtomicBool,
}

/// Loads batches of tensors in order, on a thread and a stream of its own, while its caller
/// allocates the next ones or uses the last.
#[derive(Debug)]
#[pyclass(module = "cuda_pinned._native")]
pub struct Loader {
    shared: Arc<Shared>,
    /// `None` once it is closed. The thread says whether its copies are known to have ended.
    worker: Option<(Sender<Batch>, JoinHandle<bool>)>,
    /// For each batch, an event behind its copies.
    enqueued: Mutex<Receiver<Result<Event>>>,
    /// For each batch that has not been waited for, what keeps its memory alive.
    owners: Mutex<VecDeque<Arc<Owners>>>,
    process: u32,
}

#[pymethods]
impl Loader {
    #[new]
    fn new(py: Python<'_>, ordinal: usize, direct_io: bool) -> Result<Self> {
        let (gpu, shared) = (Gpu::get(py, ordinal)?, Arc::<Shared>::default());
        let stream = py.detach(|| gpu.stager().and_then(|_| Stream::new(&gpu.device)))?;
        let ((batches, queue), (results, enqueued)) = (mpsc::channel(), mpsc::channel());
        let theirs = Arc::clone(&shared);
        let work = move || {
            for batch in queue {
                let result = load(gpu, &stream, &batch, direct_io, &theirs);
                let failed = result.is_err();
                if results.send(result).is_err() || failed {
                    break;
                }
            }
            let ended = stream.synchronize();
            ended.map_or_else(
                |error| error.cuda().is_some_and(|code| code.is_fatal()),
                |()| true,
            )
        };
        let thread = thread::Builder::new()
            .name("cuda-pinned-load".into())
            .spawn(work)?;
        Ok(Self {
            shared,
            worker: Some((batches, thread)),
            enqueued: Mutex::new(enqueued),
            owners: Mutex::default(),
            process: process::id(),
        })
    }

    /// Queues a batch, which starts after the work that is on the job's stream now.
    fn add(&self, py: Python<'_>, job: Job, pieces: Vec<Piece>) -> Result {
        let sender = self.sender()?;
        let pieces = Vec::from_iter(pieces.iter().map(|(one, to)| (one.get().0.clone(), *to)));
        let (after, owners) = job.start(py, |job| Ok(job.stream.record()?))?;
        lock(&self.owners).push_back(owners.clone());
        // If the thread has failed, `wait` says why.
        _ = sender.send(Batch {
            after,
            pieces,
            owners,
        });
        Ok(())
    }

    /// Waits for the earliest batch that is left. `callback` gets 0, and can ask for `done`.
    fn wait(&self, py: Python<'_>, callback: Option<Py<PyAny>>) -> Result {
        self.sender()?;
        py.detach(|| {
            let reporter = Reporter::new(callback.as_ref());
            let enqueued =
                reporter.until(|time| match lock(&self.enqueued).recv_timeout(time) {
                    Err(RecvTimeoutError::Timeout) => None,
                    received => Some(received.unwrap_or_else(|_| Err(ended()))),
                })?;
            reporter.wait(&enqueued?)
        })?;
        let arrived = lock(&self.owners).pop_front();
        arrived.inspect(|owners| owners.release(py));
        Ok(())
    }

    /// The bytes that have been read so far.
    #[getter]
    fn done(&self) -> u64 {
        self.shared.done.load(Relaxed)
    }

    /// Stops. Its stream waits for no other, so that takes a moment at most.
    fn close(&mut self, py: Python<'_>) {
        if py.detach(|| self.stop()) {
            let left = mem::take(&mut *lock(&self.owners));
            left.iter().for_each(|owners| owners.release(py));
        }
    }
}

fn ended() -> Failure {
    let message = "the load has ended, or began in the process that this one was forked from";
    Failure::Named("UnavailableError", message.into())
}

impl Loader {
    fn sender(&self) -> Result<&Sender<Batch>> {
        let worker = self
            .worker
            .as_ref()
            .filter(|_| self.process == process::id());
        worker.map(|(sender, _)| sender).ok_or_else(ended)
    }

    /// Whether its copies are known to have ended. If not, the library keeps their owners.
    fn stop(&mut self) -> bool {
        let Some((batches, thread)) = self.worker.take() else {
            return false;
        };
        if self.process != process::id() {
            // The channels may be locked for good.
            let enqueued = mem::replace(&mut self.enqueued, Mutex::new(mpsc::channel().1));
            mem::forget((batches, thread, enqueued));
            return false;
        }
        self.shared.stop.store(true, Relaxed);
        drop(batches);
        thread.join().unwrap_or(false)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.stop();
    }
}

fn load(
    gpu: &Gpu,
    stream: &Stream,
    batch: &Batch,
    direct_io: bool,
    shared: &Shared,
) -> Result<Event> {
    // On the host, so that stopping never has to wait for the user's stream.
    while shared.stop.load(Relaxed) || !batch.after.wait_timeout(GLANCE) {
        if shared.stop.load(Relaxed) {
            return Err(ended());
        }
    }
    batch.after.wait()?;
    let mut uploads = gpu.stager()?.uploads(stream);
    let end = |(tensor, address): &(Tensor, u64)| address + tensor.bytes() as u64;
    // A view takes two CUDA calls to check, so tensors that lie side by side share one.
    for run in batch
        .pieces
        .chunk_by(|one, next| next.1.wrapping_sub(end(one)) < ALIGNMENT)
    {
        let (start, bytes) = (run[0].1, (end(&run[run.len() - 1]) - run[0].1) as usize);
        let owners = batch.owners.clone();
        // SAFETY: the range is tensors and padding in their pages, which the owners keep alive.
        let all = unsafe { DeviceView::<u8>::from_raw(&gpu.device, start, bytes, owners) }?;
        for (tensor, address) in run {
            let at = (address - start) as usize;
            uploads.tensor(tensor, all.slice(at..at + tensor.bytes())?);
        }
    }
    let before = shared.done.load(Relaxed);
    let watch = move |progress: Progress| {
        shared.done.store(before + progress.done, Relaxed);
        match shared.stop.load(Relaxed) {
            true => ControlFlow::Break(()),
            false => ControlFlow::Continue(()),
        }
    };
    uploads.direct_io(direct_io).on_progress(watch).run()?;
    Ok(stream.record()?)
}

/// It needs no GPU.
#[pyfunction]
pub fn load_to_host(py: Python<'_>, pieces: Vec<Piece>, callback: Option<Py<PyAny>>) -> Result {
    py.detach(|| {
        let reporter = Reporter::new(callback.as_ref());
        for (stored, address) in &pieces {
            let Stored(tensor) = stored.get();
            // SAFETY: the range is a tensor that the caller holds, and leaves alone meanwhile.
            let to = unsafe { host_mut::<u8>(*address as usize, tensor.bytes()) };
            let mut reader = tensor.reader();
            for step in to.chunks_mut(HOST_STEP) {
                reader.read_exact(step)?;
                reporter.advance(step.len() as u64)?;
            }
        }
        Ok(())
    })
}
