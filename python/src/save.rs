//! Adding tensors to the end of a checkpoint file.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use pyo3::prelude::*;

use crate::copy::host;
use crate::error::Result;
use crate::job::{HOST_STEP, Job, Reporter};

/// An address, and a size that is not zero.
type Piece = (u64, usize);

#[pyfunction]
pub fn save_from_device(py: Python<'_>, job: Job, path: PathBuf, pieces: Vec<Piece>) -> Result {
    job.run(py, |job| {
        // Several threads can write one file only if it is open to read as well.
        let file = File::options().read(true).write(true).open(path)?;
        let mut offset = file.metadata()?.len();
        let mut downloads = job.gpu.stager()?.downloads(&job.stream);
        for (address, bytes) in pieces {
            // SAFETY: the range is a tensor among the job's owners.
            downloads.file(unsafe { job.view(address, bytes) }?, &file, offset);
            offset += bytes as u64;
        }
        Ok(downloads.on_progress(job.reporter.watcher()).run()?)
    })
}

/// It needs no GPU.
#[pyfunction]
pub fn save_from_host(
    py: Python<'_>,
    path: PathBuf,
    pieces: Vec<Piece>,
    callback: Option<Py<PyAny>>,
) -> Result {
    py.detach(|| {
        let reporter = Reporter::new(callback.as_ref());
        let mut file = File::options().append(true).open(path)?;
        for (address, bytes) in pieces {
            // SAFETY: the range is a tensor that the caller holds, and leaves alone meanwhile.
            for step in unsafe { host(address as usize, bytes) }.chunks(HOST_STEP) {
                file.write_all(step)?;
                reporter.advance(step.len() as u64)?;
            }
        }
        Ok(())
    })
}
