//! The memory that a data loader's workers fill, and the uploads from it.

use std::ffi::c_int;
#[cfg(unix)]
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cuda_pinned::{DeviceView, HostView, Upload};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::{Gpu, lock};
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
        let view = py.detach(|| self.0.pin(&gpu.device))?;
        Ok(SharedPin { gpu, view })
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
pub struct SharedPin {
    gpu: &'static Gpu,
    view: HostView<u8>,
}

#[pymethods]
impl SharedPin {
    /// Starts a copy for each piece: an offset in this memory, a device address and a size.
    fn upload(
        &self,
        py: Python<'_>,
        stream: usize,
        owners: Py<PyAny>,
        pieces: Vec<(usize, u64, usize)>,
    ) -> Result<Uploads> {
        self.gpu.dropped.release(py);
        let owners = Arc::new(Owners::new(owners, &self.gpu.dropped));
        py.detach(|| {
            // SAFETY: it is one of PyTorch's streams, which are never destroyed.
            let stream = unsafe { self.gpu.stream(stream) }?;
            let mut started = Vec::with_capacity(pieces.len());
            for (offset, address, bytes) in pieces {
                let from = self.view.slice(offset..offset.saturating_add(bytes))?;
                // SAFETY: the range lies in the owners, which the view keeps alive.
                let to = unsafe {
                    DeviceView::<u8>::from_raw(&self.gpu.device, address, bytes, owners.clone())
                }?;
                started.push(stream.upload(from, to)?);
            }
            Ok(Uploads(Mutex::new(started), owners))
        })
    }
}

/// Copies in flight. Dropping them does not wait.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Uploads(Mutex<Vec<Upload<HostView<u8>>>>, Arc<Owners>);

#[pymethods]
impl Uploads {
    /// After Ctrl-C it can be called again.
    fn wait(&self, py: Python<'_>) -> Result {
        loop {
            let Some(upload) = lock(&self.0).pop() else {
                self.1.release(py);
                return Ok(());
            };
            let (done, upload) =
                py.detach(|| (upload.wait_timeout(Duration::from_millis(100)), upload));
            if done {
                upload.wait()?;
            } else {
                lock(&self.0).push(upload);
                py.check_signals()?;
            }
        }
    }
}
