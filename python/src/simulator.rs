//! The simulator in place of the GPUs, and what tests need to play a framework on it.

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;

use cuda_pinned::sim::{Hold, Sim};
use cuda_pinned::{DeviceBuf, Stream};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::{Failure, Result};
use crate::gpu::Gpu;
use crate::{capsule, memory};

/// The simulator and its number of GPUs, once a test has asked for it.
pub static SIMULATOR: OnceLock<(Sim, usize)> = OnceLock::new();

const DL_CUDA: i32 = 2;

fn refuse<T>(message: &str) -> Result<T> {
    Err(Failure::Named("UnavailableError", message.into()))
}

fn simulator() -> Result<&'static Sim> {
    match SIMULATOR.get() {
        Some((sim, _)) => Ok(sim),
        None => refuse("call cuda_pinned.testing.use_simulator() first"),
    }
}

#[pyfunction]
pub fn use_simulator(py: Python<'_>, devices: usize) -> Result {
    if SIMULATOR.get().is_none() && !Gpu::opened(py).is_empty() {
        return refuse("a real GPU is open already; ask for the simulator before any other call");
    }
    // Python frees with the GIL held, so a free that waited for a held stream would never end.
    let builder = Sim::builder().devices(devices).stalling_releases(false);
    match SIMULATOR.get_or_init(|| (builder.build(), devices)) {
        &(_, count) if count == devices => Ok(()),
        _ => refuse("the simulator is running already, with another number of GPUs"),
    }
}

/// Makes one stream of simulated GPU 0 wait for the work that another has so far.
#[pyfunction]
pub fn order_streams(py: Python<'_>, earlier: usize, later: usize) -> Result {
    simulator()?;
    let gpu = Gpu::get(py, 0)?;
    // SAFETY: the simulator looks a handle up, and refuses one that it does not know.
    let (earlier, later) = unsafe { (gpu.stream(earlier)?, gpu.stream(later)?) };
    Ok(later.wait_for(earlier.record()?)?)
}

/// Makes a capsule over [`SimulatedMemory`] say that it is on a GPU.
#[pyfunction]
pub fn mark_as_cuda(capsule: &Bound<'_, PyCapsule>, ordinal: i32) -> PyResult<()> {
    let (header, _) = capsule::header(capsule)?;
    // SAFETY: the capsule keeps its tensor alive, and no consumer has seen it yet.
    unsafe { (*header).device = [DL_CUDA, ordinal] };
    Ok(())
}

/// Zeroed memory of a simulated GPU, which the host can reach through the buffer protocol.
#[derive(Debug)]
#[pyclass(frozen, module = "cuda_pinned._native")]
pub struct SimulatedMemory(DeviceBuf<u8>);

#[pymethods]
impl SimulatedMemory {
    #[new]
    fn new(py: Python<'_>, ordinal: usize, size: usize) -> Result<Self> {
        simulator()?;
        let device = &Gpu::get(py, ordinal)?.device;
        Ok(Self(py.detach(|| DeviceBuf::zeroed(device, size.max(1)))?))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (address, size) = (this.get().0.device_address() as usize, this.get().0.len());
        // SAFETY: Python passes a view to fill, and the simulator's device memory is host memory.
        unsafe { memory::export(this.as_any(), view, flags, address, size) }
    }
}

/// A framework's stream on simulated GPU 0.
#[derive(Debug)]
#[pyclass(module = "cuda_pinned._native")]
pub struct SimulatedStream {
    sim: &'static Sim,
    stream: Stream,
    hold: Option<Hold>,
}

#[pymethods]
impl SimulatedStream {
    #[new]
    fn new(py: Python<'_>) -> Result<Self> {
        Ok(Self {
            sim: simulator()?,
            stream: Stream::new(&Gpu::get(py, 0)?.device)?,
            hold: None,
        })
    }

    fn handle(&self) -> usize {
        self.stream.as_raw().expose_provenance()
    }

    fn hold(&mut self) -> Result {
        self.hold = Some(self.sim.hold(&self.stream)?);
        Ok(())
    }

    fn release(&mut self) {
        self.hold = None;
    }

    /// Queues a copy that keeps neither side alive, like PyTorch's `non_blocking` ones.
    fn copy_later(&self, to: usize, from: usize, bytes: usize) -> Result {
        let ranges = [to..to + bytes, from..from + bytes];
        Ok(self.sim.launch_over(&self.stream, &ranges, move || {
            let from = ptr::with_exposed_provenance::<u8>(from);
            // SAFETY: the simulator runs this only while both ranges are pinned or on the device.
            unsafe { ptr::copy(from, ptr::with_exposed_provenance_mut(to), bytes) }
        })?)
    }

    fn begin_capture(&self) -> Result {
        Ok(self.sim.foreign().begin_capture(self.stream.as_raw())?)
    }

    /// Fails if the capture was spoiled.
    fn end_capture(&self) -> Result {
        Ok(self.sim.foreign().end_capture(self.stream.as_raw())?)
    }
}
