//! The GPUs that this process has opened, each with its stager and pool.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use cuda_pinned::{AllocOptions, Device, MemoryKind, Pool, Stager, Stream};
use pyo3::prelude::*;

use crate::error::Result;
use crate::owners::Dropped;
use crate::simulator::SIMULATOR;

static OPENED: Mutex<Vec<&'static Gpu>> = Mutex::new(Vec::new());

/// It is kept until the process ends.
#[derive(Debug)]
pub struct Gpu {
    pub device: Device,
    pub pool: Pool,
    pub dropped: Dropped,
    legacy: Stream,
    /// By the handle of the stream that each runs beside.
    sides: Mutex<HashMap<usize, Stream>>,
    stager: OnceLock<Stager>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    pub fn opened(_: Python<'_>) -> Vec<&'static Self> {
        lock(&OPENED).clone()
    }

    pub fn get(py: Python<'_>, ordinal: usize) -> Result<&'static Self> {
        let find = |all: &[&'static Self]| {
            let mut all = all.iter().copied();
            all.find(|gpu| gpu.device.ordinal() == ordinal)
        };
        let found = find(&lock(&OPENED));
        if let Some(gpu) = found {
            gpu.dropped.release(py);
            return Ok(gpu);
        }
        let gpu = py.detach(|| Self::open(ordinal))?;
        let mut all = lock(&OPENED);
        Ok(find(&all).unwrap_or_else(|| {
            let gpu = &*Box::leak(Box::new(gpu));
            all.push(gpu);
            gpu
        }))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let device = match SIMULATOR.get() {
            Some((sim, _)) => sim.device(ordinal),
            None => Device::open(ordinal),
        }?;
        let shared = AllocOptions::new().shared_across_fork(true);
        Ok(Self {
            pool: Pool::builder(&device).options(shared).build()?,
            dropped: Dropped::new(),
            legacy: Stream::legacy(&device),
            sides: Mutex::default(),
            stager: OnceLock::new(),
            device,
        })
    }

    pub fn stager(&self) -> cuda_pinned::Result<&Stager> {
        if let Some(stager) = self.stager.get() {
            return Ok(stager);
        }
        // Jobs here have a progress function, so each may hold only a quarter of the ring.
        let stager = (Stager::builder(&self.device).pinned_bytes(96 << 20)).build()?;
        Ok(self.stager.get_or_init(|| stager))
    }

    /// The private stream for moves that start behind `stream`. With one for all, a busy stream
    /// would hold up the moves of the others. Not for a forked child.
    pub fn beside(&self, stream: &Stream) -> cuda_pinned::Result<Stream> {
        let handle = stream.as_raw().addr();
        if let Some(side) = lock(&self.sides).get(&handle) {
            return Ok(side.clone());
        }
        let side = Stream::new(&self.device)?;
        Ok(lock(&self.sides).entry(handle).or_insert(side).clone())
    }

    /// The stream that a framework knows by `handle`.
    ///
    /// # Safety
    /// The handle is one of CUDA's special ones, or stays live while the result is used.
    pub unsafe fn stream(&self, handle: usize) -> Result<Stream> {
        match handle {
            0 | 1 => Ok(self.legacy.clone()),
            2 => Ok(Stream::per_thread(&self.device)),
            _ => {
                let handle = ptr::with_exposed_provenance_mut(handle);
                // SAFETY: the caller says that it is live.
                Ok(unsafe { Stream::from_raw(&self.device, handle, ()) }?)
            }
        }
    }
}

#[pyfunction]
pub fn device_count(py: Python<'_>) -> Result<usize> {
    match SIMULATOR.get() {
        Some(&(_, count)) => Ok(count),
        None => Ok(py.detach(Device::count)?),
    }
}

/// Whether `address` is pinned, once everything that was dropped has been released.
#[pyfunction]
pub fn is_pinned(py: Python<'_>, ordinal: usize, address: usize) -> Result<bool> {
    let device = &Gpu::get(py, ordinal)?.device;
    py.detach(|| {
        device.reclaim();
        let found = cuda_pinned::query(device, ptr::without_provenance::<u8>(address))?;
        Ok(found.kind == MemoryKind::Pinned)
    })
}
