//! Copies between host arrays and device arrays.

use std::{ptr, slice};

use pyo3::prelude::*;

use crate::error::{Failure, Result};
use crate::job::Job;

/// A host address, a device address, and a size that is not zero.
pub type Piece = (usize, u64, usize);

/// One piece under this size is over too soon to report on, and takes the stager's short way.
const SHORT: usize = 4 << 20;

/// # Safety
/// The range is a live array, which nothing writes while the slice is used.
pub unsafe fn host<'a>(address: usize, bytes: usize) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), bytes) }
}

/// # Safety
/// The range is a live, writable array of `len` values, which nothing else uses meanwhile.
pub unsafe fn host_mut<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), len) }
}

#[pyfunction]
pub fn upload(py: Python<'_>, job: Job, pieces: Vec<Piece>) -> Result {
    job.run(py, |job| {
        // SAFETY: the pieces lie in the job's owners, which the user leaves alone during the call.
        let ends =
            |(from, to, bytes)| unsafe { job.view(to, bytes).map(|to| (host(from, bytes), to)) };
        if let [piece @ (_, _, ..SHORT)] = pieces[..] {
            let (from, to) = ends(piece)?;
            job.gpu.stager()?.upload(&job.stream, from, to)?;
        } else {
            let mut uploads = job.gpu.stager()?.uploads(&job.stream);
            for piece in pieces {
                let (from, to) = ends(piece)?;
                uploads.slice(from, to);
            }
            uploads.on_progress(job.reporter.watcher()).run()?;
        }
        job.finish()
    })
}

/// `fresh` says that the destinations were just allocated.
#[pyfunction]
pub fn download(py: Python<'_>, job: Job, pieces: Vec<Piece>, fresh: bool) -> Result {
    require_disjoint(&pieces)?;
    job.run(py, |job| {
        if let [(to, from, bytes @ ..SHORT)] = pieces[..] {
            // SAFETY: the piece lies in the job's owners, which the user leaves alone meanwhile.
            let (from, to) = unsafe { (job.view(from, bytes)?, host_mut(to, bytes)) };
            return Ok(job.gpu.stager()?.download(&job.stream, from, to)?);
        }
        let mut downloads = job.gpu.stager()?.downloads(&job.stream);
        for (to, from, bytes) in pieces {
            // SAFETY: as above, and the destinations are disjoint.
            unsafe {
                match fresh {
                    true => downloads.uninit(job.view(from, bytes)?, host_mut(to, bytes)),
                    false => downloads.slice(job.view(from, bytes)?, host_mut(to, bytes)),
                };
            }
        }
        Ok(downloads.on_progress(job.reporter.watcher()).run()?)
    })
}

fn require_disjoint(pieces: &[Piece]) -> Result {
    let mut sorted = pieces.to_vec();
    sorted.sort_unstable();
    if sorted.windows(2).any(|two| two[0].0 + two[0].2 > two[1].0) {
        let message = "two destinations on the host overlap";
        return Err(Failure::Named("ArgumentError", message.into()));
    }
    Ok(())
}
