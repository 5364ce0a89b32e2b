//! Plain copies that go on after their call has returned.

use std::collections::VecDeque;
use std::ptr;
use std::sync::Arc;

use cuda_pinned::__background::{Background, STEP, Steps};
use cuda_pinned::{Event, HostView, Pool, Stream};
use pyo3::prelude::*;

use crate::copy::{Piece, host};
use crate::error::Result;
use crate::gpu::Gpu;
use crate::job::Job;
use crate::memory::Block;
use crate::owners::Owners;
use crate::pending::{self, AnyWork, Move, Part, State, Work};

/// An upload through the stager.
#[derive(Debug)]
struct Uploader {
    gpu: &'static Gpu,
    addresses: Vec<usize>,
    waiting: VecDeque<Part>,
    _sources: Arc<Owners>,
}

impl Steps for Uploader {
    fn step(&mut self, stream: &Stream) -> cuda_pinned::Result<bool> {
        let mut uploads = self.gpu.stager()?.uploads(stream);
        for part in pending::next_step(&mut self.waiting) {
            let address = self.addresses[part.number] + part.offset;
            // SAFETY: the part lies in the sources, which the user leaves alone until `wait`.
            uploads.slice(unsafe { host(address, part.view.len()) }, part.view);
        }
        uploads.run()?;
        Ok(!self.waiting.is_empty())
    }
}

impl Work for Uploader {}

/// The job owns the device's side. `sources` owns the host's, which the GPU may still be reading
/// when the job's owners are released.
#[pyfunction]
pub fn start_upload(
    py: Python<'_>,
    job: Job,
    pieces: Vec<Piece>,
    sources: Py<PyAny>,
) -> Result<Move> {
    let sources = Arc::new(Owners::new(sources, &Gpu::get(py, job.ordinal())?.dropped));
    Move::start(py, job, |job| {
        let ranges = pieces.iter().map(|&(_, to, bytes)| (to, bytes));
        // SAFETY: the pieces lie in the job's owners.
        let waiting = unsafe { pending::parts(job, ranges, STEP) }?;
        let pinned = |part: &Part| {
            let start = ptr::with_exposed_provenance_mut(pieces[part.number].0 + part.offset);
            let (device, len) = (&job.gpu.device, part.view.len());
            // SAFETY: the part lies in the sources, and the call refuses it unless it is pinned.
            unsafe { HostView::<u8>::from_raw(device, start, len, sources.clone()) }.ok()
        };
        if let Some(views) = waiting.iter().map(pinned).collect::<Option<Vec<_>>>() {
            let mut copies = views.iter().zip(waiting);
            return State::beside(job, |side| {
                copies.try_for_each(|(from, to)| side.enqueue_upload(from, to.view))
            });
        }
        let work = AnyWork(Box::new(Uploader {
            gpu: job.gpu,
            addresses: pieces.iter().map(|piece| piece.0).collect(),
            waiting,
            _sources: sources,
        }));
        Ok(State::Stepping(Background::uploading(&job.stream, work)))
    })
}

/// A download into blocks of the pool, each of which is taken when its turn comes.
#[derive(Debug)]
struct Downloader {
    pool: &'static Pool,
    sizes: Vec<usize>,
    waiting: VecDeque<Part>,
    blocks: Vec<HostView<u8>>,
    last_step: Option<Event>,
}

impl Steps for Downloader {
    fn step(&mut self, stream: &Stream) -> cuda_pinned::Result<bool> {
        for part in pending::next_step(&mut self.waiting) {
            if part.offset == 0 {
                let block = self.pool.alloc_dirty::<u8>(self.sizes[part.number])?;
                self.blocks.push(block.into());
            }
            let to = self.blocks[part.number].slice(part.offset..part.offset + part.view.len())?;
            stream.enqueue_download(part.view, &to)?;
        }
        if self.waiting.is_empty() {
            return Ok(false);
        }
        // Two steps keep the link busy. More would hold up other jobs, and outlast a dropped handle.
        if let Some(before) = self.last_step.replace(stream.record()?) {
            pending::sleep_until(&before)?;
        }
        Ok(true)
    }
}

impl Work for Downloader {
    fn results(self: Box<Self>, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let object = |block| Ok(Py::new(py, Block::over(block, true))?.into_any());
        self.blocks.into_iter().map(object).collect()
    }
}

/// A piece is a device address and a size that is not zero. The result of each is a `Block`.
#[pyfunction]
pub fn start_download(py: Python<'_>, job: Job, pieces: Vec<(u64, usize)>) -> Result<Move> {
    Move::start(py, job, |job| {
        let work = AnyWork(Box::new(Downloader {
            pool: &job.gpu.pool,
            sizes: pieces.iter().map(|piece| piece.1).collect(),
            // SAFETY: the pieces lie in the job's owners.
            waiting: unsafe { pending::parts(job, pieces.iter().copied(), STEP) }?,
            blocks: Vec::new(),
            last_step: None,
        }));
        Ok(State::Stepping(Background::downloading(&job.stream, work)))
    })
}
