//! Device arrays that are packed into the pool, and unpacked again.

use std::sync::Arc;

use cuda_pinned::packed::{self, Format};
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::job::Job;

/// A download holds room for its worst case until it has ended, so only this many run at a time.
const AT_ONCE: usize = 32;

#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Packed(Arc<packed::Packed>);

#[pymethods]
impl Packed {
    #[getter]
    fn pinned_bytes(&self) -> usize {
        self.0.pinned_bytes()
    }
}

/// A piece is a device address, a size that is not zero, and whether it holds 32-bit floats.
#[pyfunction]
pub fn pack(py: Python<'_>, job: Job, pieces: Vec<(u64, usize, bool)>) -> Result<Vec<Packed>> {
    let (pool, mut results) = (&Gpu::get(py, job.ordinal())?.pool, Vec::new());
    job.run(py, |job| {
        for group in pieces.chunks(AT_ONCE) {
            let mut started = Vec::new();
            for &(address, bytes, wide) in group {
                // SAFETY: the piece lies in the job's owners.
                let from = unsafe { job.view(address, bytes) }?;
                let format = if wide { Format::F32 } else { Format::Bf16 };
                started.push(job.stream.download_packed(from, format, pool)?);
            }
            job.finish()?;
            for download in started {
                results.push(Packed(Arc::new(download.wait()?)));
            }
        }
        Ok(())
    })?;
    Ok(results)
}

/// Each piece goes to its device address.
#[pyfunction]
pub fn unpack(py: Python<'_>, job: Job, pieces: Vec<(Py<Packed>, u64)>) -> Result {
    job.run(py, |job| {
        let mut started = Vec::new();
        for (packed, address) in &pieces {
            let packed = packed.get().0.clone();
            // SAFETY: the address is that of a tensor of this size among the job's owners.
            let to = unsafe { job.view(*address, packed.unpacked_bytes()) }?;
            started.push(job.stream.upload_packed(packed, to)?);
        }
        job.finish()?;
        for upload in started {
            upload.wait()?;
        }
        Ok(())
    })
}
