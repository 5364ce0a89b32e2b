//! The memory that a data loader's workers fill, and the uploads from it.

use std::ffi::c_int;
#[cfg(unix)]
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cuda_pinned::{HostView, Upload};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::job::{Job, Reporter};
use crate::memory;
use crate::owners::Owners;

/// Shared bytes behind the buffer protocol. This mapping is never pinned, so a fork keeps it.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct SharedMemory(cuda_pinned::SharedMemory);

#[pymethods]
impl SharedMemory {
    #[new]
    fn new(py: Python<'_>, size: usize) -> Result<Self> {
        Ok(Self(py.detach(|| cuda_pinned::SharedMemory::create(size))?))
    }

    /// Takes over `descriptor`.
    #[cfg(unix)]
    #[staticmethod]
    fn open(descriptor: c_int) -> Result<Self> {
        // SAFETY: the Python half passes an open descriptor that nothing else owns.
        let descriptor = unsafe { OwnedFd::from_raw_fd(descriptor) };
        Ok(Self(cuda_pinned::SharedMemory::open(descriptor)?))
    }

    #[cfg(unix)]
    fn fileno(&self) -> c_int {
        self.0.as_fd().as_raw_fd()
    }

    fn pin(&self, py: Python<'_>, ordinal: usize) -> Result<SharedPin> {
        let gpu = Gpu::get(py, ordinal)?;
        Ok(SharedPin(py.detach(|| self.0.pin(&gpu.device))?))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let shared = &this.get().0;
        let (address, size) = (shared.as_ptr().expose_provenance(), shared.len());
        // SAFETY: Python passes a view to fill, and this object owns the mapping.
        unsafe { memory::export(this.as_any(), view, flags, address, size) }
    }
}

#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct SharedPin(HostView<u8>);

#[pymethods]
impl SharedPin {
    /// Starts a copy for each piece: an offset in this memory, a device address and a size.
    fn upload(
        &self,
        py: Python<'_>,
        job: Job,
        pieces: Vec<(usize, u64, usize)>,
    ) -> Result<Uploads> {
        let (started, owners) = job.start(py, |job| {
            let start = |(offset, address, bytes): (usize, _, _)| {
                let from = self.0.slice(offset..offset.saturating_add(bytes))?;
                // SAFETY: the range lies in the job's owners.
                let to = unsafe { job.view(address, bytes) }?;
                Ok(job.stream.upload(from, to)?)
            };
            pieces.into_iter().map(start).collect()
        })?;
        Ok(Uploads(started, owners))
    }
}

/// Copies in flight. Dropping them does not wait.
#[derive(Debug)]
#[pyclass(module = "cuda_pinned._native")]
pub struct Uploads(Vec<Upload<HostView<u8>>>, Arc<Owners>);

#[pymethods]
impl Uploads {
    /// After Ctrl-C it can be called again.
    fn wait(&mut self, py: Python<'_>) -> Result {
        py.detach(|| -> Result {
            // They are on one stream, so the last one ends last.
            if let Some(last) = self.0.last() {
                Reporter::new(None).wait(last.as_ref())?;
            }
            self.0
                .drain(..)
                .try_for_each(|upload| Ok(upload.wait().map(drop)?))
        })?;
        self.1.release(py);
        Ok(())
    }
}
