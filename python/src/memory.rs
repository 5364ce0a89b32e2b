//! Pinned blocks for Python's arrays, and the quarantine in which dropped ones wait.

use std::ffi::c_int;
use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuda_pinned::HostView;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::{Gpu, lock};

/// Blocks that Python has dropped, and that a framework's copy may still be using.
static QUARANTINE: Mutex<Vec<HostView<u8>>> = Mutex::new(Vec::new());
static QUARANTINED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What a pool's block takes at least.
const GRAIN: usize = 256;

fn weight(buffer: &HostView<u8>) -> usize {
    buffer.len().next_multiple_of(GRAIN)
}

fn quarantine(buffer: HostView<u8>) {
    QUARANTINED_BYTES.fetch_add(weight(&buffer), Ordering::Relaxed);
    lock(&QUARANTINE).push(buffer);
}

/// Pinned bytes behind the buffer protocol. `ptr` and `size` are the names that CuPy reads.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct Block {
    /// Python writes the bytes when it likes, so Rust never looks at them.
    buffer: HostView<u8>,
    quarantined: bool,
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
}

impl Block {
    pub fn over(buffer: HostView<u8>, quarantined: bool) -> Self {
        Self {
            ptr: buffer.as_ptr().expose_provenance(),
            size: buffer.len(),
            buffer,
            quarantined,
        }
    }
}

#[pymethods]
impl Block {
    #[new]
    fn new(py: Python<'_>, ordinal: usize, size: usize, quarantined: bool) -> Result<Self> {
        let pool = &Gpu::get(py, ordinal)?.pool;
        let buffer = py.detach(|| pool.alloc_dirty::<u8>(size.max(1)))?;
        Ok(Self::over(buffer.into(), quarantined))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (address, size) = (this.get().ptr, this.get().size);
        // SAFETY: Python passes a view to fill, and the block owns the bytes.
        unsafe { export(this.as_any(), view, flags, address, size) }
    }
}

/// # Safety
/// `view` and `flags` are those of a `__getbuffer__` call, and `owner` keeps the bytes writable.
pub unsafe fn export(
    owner: &Bound<'_, PyAny>,
    view: *mut ffi::Py_buffer,
    flags: c_int,
    address: usize,
    size: usize,
) -> PyResult<()> {
    let start = std::ptr::with_exposed_provenance_mut(address);
    // SAFETY: the caller's promise. The view takes a reference to the owner.
    match unsafe { ffi::PyBuffer_FillInfo(view, owner.as_ptr(), start, size as isize, 0, flags) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(owner.py())),
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.quarantined {
            quarantine(self.buffer.clone());
        }
    }
}

#[pyfunction]
pub fn quarantined_bytes() -> usize {
    QUARANTINED_BYTES.load(Ordering::Relaxed)
}

/// Waits for the GPUs that are open and for `others`, then gives the quarantine back to the pools.
#[pyfunction]
pub fn drain(py: Python<'_>, others: Vec<usize>) -> Result {
    for ordinal in others {
        Gpu::get(py, ordinal)?;
    }
    // What is dropped during the wait may have later copies, so it stays for the next time.
    let (gpus, buffers) = (Gpu::opened(py), mem::take(&mut *lock(&QUARANTINE)));
    QUARANTINED_BYTES.store(0, Ordering::Relaxed);
    let waited = py.detach(|| gpus.iter().try_for_each(|gpu| gpu.device.synchronize()));
    match waited {
        Ok(()) => py.detach(|| drop(buffers)),
        Err(_) => buffers.into_iter().for_each(quarantine),
    }
    Ok(waited?)
}

/// Unpins the pools' idle slabs, and counts their bytes.
#[pyfunction]
pub fn trim(py: Python<'_>) -> Result<usize> {
    let gpus = Gpu::opened(py);
    py.detach(|| gpus.iter().map(|gpu| Ok(gpu.pool.trim()?)).sum())
}

/// The bytes that the pools have pinned, and those that they have handed out.
#[pyfunction]
pub fn pool_bytes(py: Python<'_>) -> (usize, usize) {
    let stats = Gpu::opened(py).into_iter().map(|gpu| gpu.pool.stats());
    stats.fold((0, 0), |(pinned, used), pool| {
        (pinned + pool.pinned_bytes, used + pool.used_bytes)
    })
}
