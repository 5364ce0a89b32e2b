//! Device arrays that are packed into the pool, and unpacked again.

use std::collections::VecDeque;
use std::sync::Arc;

use cuda_pinned::__background::{Background, Steps};
use cuda_pinned::packed::{self, Format};
use cuda_pinned::{DeviceView, Event, Pool, Stream, Transfer};
use pyo3::prelude::*;

use crate::error::Result;
use crate::job::{Job, Running};
use crate::pending::{self, AnyWork, Move, Part, State, Work};

/// A download holds room for its worst case until it has ended, and the pool keeps that room. So
/// large arrays go in slices, and only so much is in flight.
const SLICE: usize = 160 << 20;
const BYTES_AT_ONCE: usize = 2 * SLICE;
const SLICES_AT_ONCE: usize = 32;

#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Packed(Vec<Arc<packed::Packed>>);

#[pymethods]
impl Packed {
    #[getter]
    fn pinned_bytes(&self) -> usize {
        self.0.iter().map(|slice| slice.pinned_bytes()).sum()
    }
}

/// A device address, a size that is not zero, and whether it holds 32-bit floats.
type Piece = (u64, usize, bool);

/// Pieces on their way down.
#[derive(Debug)]
struct Packer {
    pool: &'static Pool,
    formats: Vec<Format>,
    waiting: VecDeque<Part>,
    flying: VecDeque<(Part, Transfer<packed::Packed>)>,
    results: Vec<Packed>,
}

impl Packer {
    fn new(job: &Running<'_>, pieces: &[Piece]) -> Result<Self> {
        let ranges = pieces.iter().map(|&(address, bytes, _)| (address, bytes));
        let format = |&(.., wide): &Piece| if wide { Format::F32 } else { Format::Bf16 };
        Ok(Self {
            pool: &job.gpu.pool,
            formats: pieces.iter().map(format).collect(),
            // SAFETY: the pieces lie in the job's owners.
            waiting: unsafe { pending::parts(job, ranges, SLICE) }?,
            flying: VecDeque::new(),
            results: pieces.iter().map(|_| Packed(Vec::new())).collect(),
        })
    }

    /// Starts what there is room for, and gives the end of the oldest download, if any is left.
    fn fill(&mut self, stream: &Stream) -> cuda_pinned::Result<Option<&Event>> {
        let mut bytes: usize = self.flying.iter().map(|(part, _)| part.view.len()).sum();
        while self.flying.len() < SLICES_AT_ONCE
            && (self.waiting.front()).is_some_and(|next| bytes + next.view.len() <= BYTES_AT_ONCE)
            && let Some(part) = self.waiting.pop_front()
        {
            bytes += part.view.len();
            let download = stream.download_packed(&part.view, self.formats[part.number], self.pool);
            self.flying.push_back((part, download?));
        }
        Ok(self.flying.front().map(|(_, download)| download.as_ref()))
    }

    fn take_oldest(&mut self) -> cuda_pinned::Result<()> {
        if let Some((part, download)) = self.flying.pop_front() {
            self.results[part.number].0.push(Arc::new(download.wait()?));
        }
        Ok(())
    }
}

impl Steps for Packer {
    fn step(&mut self, stream: &Stream) -> cuda_pinned::Result<bool> {
        self.fill(stream)?.map_or(Ok(()), pending::sleep_until)?;
        self.take_oldest()?;
        Ok(self.fill(stream)?.is_some())
    }
}

impl Work for Packer {
    fn results(self: Box<Self>, py: Python<'_>) -> PyResult<Vec<Py<PyAny>>> {
        let object = |packed| Ok(Py::new(py, packed)?.into_any());
        self.results.into_iter().map(object).collect()
    }
}

#[pyfunction]
pub fn pack(py: Python<'_>, job: Job, pieces: Vec<Piece>) -> Result<Vec<Packed>> {
    let (results, owners) = job.start(py, |job| {
        let mut packer = Packer::new(job, &pieces)?;
        while let Some(oldest) = packer.fill(&job.stream)? {
            job.reporter.wait(oldest)?;
            packer.take_oldest()?;
        }
        Ok(packer.results)
    })?;
    owners.release(py);
    Ok(results)
}

/// The results are those of [`pack`].
#[pyfunction]
pub fn start_pack(py: Python<'_>, job: Job, pieces: Vec<Piece>) -> Result<Move> {
    Move::start(py, job, |job| {
        let work = AnyWork(Box::new(Packer::new(job, &pieces)?));
        Ok(State::Stepping(Background::downloading(&job.stream, work)))
    })
}

/// Each slice, and where it goes. A piece goes to its device address.
fn slices(
    job: &Running<'_>,
    pieces: &[(Py<Packed>, u64)],
) -> Result<Vec<(Arc<packed::Packed>, DeviceView<u8>)>> {
    let mut slices = Vec::new();
    for (packed, address) in pieces {
        let mut address = *address;
        for slice in &packed.get().0 {
            // SAFETY: the slices fill the tensor at the piece's address, among the job's owners.
            let to = unsafe { job.view(address, slice.unpacked_bytes()) }?;
            address += to.len() as u64;
            slices.push((slice.clone(), to));
        }
    }
    Ok(slices)
}

#[pyfunction]
pub fn unpack(py: Python<'_>, job: Job, pieces: Vec<(Py<Packed>, u64)>) -> Result {
    job.run(py, |job| {
        let mut started = Vec::new();
        for (slice, to) in slices(job, &pieces)? {
            started.push(job.stream.upload_packed(slice, to)?);
        }
        job.finish()?;
        for upload in started {
            upload.wait()?;
        }
        Ok(())
    })
}

#[pyfunction]
pub fn start_unpack(py: Python<'_>, job: Job, pieces: Vec<(Py<Packed>, u64)>) -> Result<Move> {
    Move::start(py, job, |job| {
        let mut slices = slices(job, &pieces)?.into_iter();
        State::beside(job, |side| {
            slices.try_for_each(|(slice, to)| Ok(side.upload_packed(slice, to).map(drop)?))
        })
    })
}
