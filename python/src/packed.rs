//! Device arrays that are packed into the pool, and unpacked again.

use std::collections::VecDeque;
use std::sync::Arc;

use cuda_pinned::Transfer;
use cuda_pinned::packed::{self, Format};
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::job::Job;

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

/// A piece is a device address, a size that is not zero, and whether it holds 32-bit floats.
#[pyfunction]
pub fn pack(py: Python<'_>, job: Job, pieces: Vec<(u64, usize, bool)>) -> Result<Vec<Packed>> {
    let pool = &Gpu::get(py, job.ordinal())?.pool;
    let mut results = Vec::from_iter(pieces.iter().map(|_| Packed(Vec::new())));
    job.run(py, |job| {
        let mut flying = VecDeque::<(usize, usize, Transfer<packed::Packed>)>::new();
        let mut arrive = |(number, _, download): (usize, _, Transfer<_>)| {
            job.reporter.wait(download.as_ref())?;
            results[number].0.push(Arc::new(download.wait()?));
            Result::Ok(())
        };
        for (number, &(address, bytes, wide)) in pieces.iter().enumerate() {
            // SAFETY: the piece lies in the job's owners.
            let whole = unsafe { job.view(address, bytes) }?;
            let format = if wide { Format::F32 } else { Format::Bf16 };
            for start in (0..bytes).step_by(SLICE) {
                let from = whole.slice(start..bytes.min(start + SLICE))?;
                while (flying.len() == SLICES_AT_ONCE
                    || flying.iter().map(|one| one.1).sum::<usize>() + from.len() > BYTES_AT_ONCE)
                    && let Some(oldest) = flying.pop_front()
                {
                    arrive(oldest)?;
                }
                let download = job.stream.download_packed(&from, format, pool)?;
                flying.push_back((number, from.len(), download));
            }
        }
        flying.into_iter().try_for_each(arrive)
    })?;
    Ok(results)
}

/// Each piece goes to its device address.
#[pyfunction]
pub fn unpack(py: Python<'_>, job: Job, pieces: Vec<(Py<Packed>, u64)>) -> Result {
    job.run(py, |job| {
        let mut started = Vec::new();
        for (packed, address) in &pieces {
            let mut address = *address;
            for slice in &packed.get().0 {
                // SAFETY: the slices fill the tensor at the piece's address, among the job's owners.
                let to = unsafe { job.view(address, slice.unpacked_bytes()) }?;
                address += to.len() as u64;
                started.push(job.stream.upload_packed(slice.clone(), to)?);
            }
        }
        job.finish()?;
        for upload in started {
            upload.wait()?;
        }
        Ok(())
    })
}
