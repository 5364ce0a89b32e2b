//! A simulated CUDA machine, for tests that run without a GPU. It needs the `sim` feature.
//!
//! A [`Sim`] opens ordinary [`Device`]s, so the code under test does not change. Its streams run
//! later, on threads of their own; it returns the errors that CUDA returns; and it reports what
//! CUDA would let pass in silence, such as memory released while a copy is queued on it. Device
//! addresses are host addresses, so a closure can stand in for a kernel.
//!
//! It says nothing about speed, and the library never falls back on it. A forked child can make a
//! simulator of its own. Calls on its parent's give [`ErrorKind::Forked`], or panic if they return
//! no `Result`.
//!
//! ```
//! use cuda_pinned::sim::Sim;
//! use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
//!
//! let sim = Sim::new();
//! {
//!     let gpu = sim.device(0)?;
//!     let stream = Stream::new(&gpu)?;
//!     let host: PinnedBuf<u32> = cuda_pinned::alloc(&gpu, 1024)?;
//!     let dev = DeviceBuf::<u32>::zeroed(&gpu, 1024)?;
//!
//!     let hold = sim.hold(&stream)?;
//!     let upload = stream.upload(host, &dev)?;
//!     assert!(!upload.is_done());
//!     hold.release();
//!     upload.wait()?;
//! }
//! sim.settle();
//! assert!(sim.report().is_clean());
//! # Ok::<(), cuda_pinned::Error>(())
//! ```

mod address;
mod batch;
mod builder;
mod calls;
#[cfg(feature = "packed")]
mod codec;
mod context;
mod default_streams;
mod failure;
mod foreign;
mod graph;
mod image;
mod kernels;
mod machine;
mod mapping;
mod memory;
#[cfg(feature = "packed")]
mod packed;
mod queue;
mod report;
#[cfg(test)]
mod tests;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

pub use builder::SimBuilder;
pub use failure::{Failure, Injected};
pub use foreign::Foreign;
pub use graph::Graph;
pub use report::{Report, Violation, ViolationKind};

use crate::Stream;
use crate::device::{Backend, Device};
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::runtime::{EventOptions, RawContext, RawStream};
use crate::sync::unpoisoned;
use crate::trace::impl_debug;
use machine::{Machine, State};
use queue::{Marker, Work};

const LAUNCH: &str = "cudaLaunchKernel";

/// One simulated machine. Clones share it; separate machines share nothing.
#[derive(Clone)]
pub struct Sim {
    backend: Arc<Backend>,
    machine: Arc<Machine>,
}

impl Sim {
    /// A machine with one device and the defaults of [`SimBuilder`].
    pub fn new() -> Self {
        Self::builder().build()
    }

    /// Chooses the machine's devices, limits and abilities.
    pub fn builder() -> SimBuilder {
        SimBuilder::default()
    }

    /// Opens a device, as [`Device::open`] does for a real one.
    ///
    /// # Errors
    ///
    /// The machine has no such device, or an injected failure fired.
    pub fn device(&self, ordinal: usize) -> Result<Device> {
        self.backend.open(ordinal)
    }

    /// Keeps work that is queued on `stream` from now on from starting until the hold ends.
    ///
    /// # Errors
    ///
    /// The stream belongs to another machine or is capturing, or its device has faulted.
    pub fn hold(&self, stream: &Stream) -> Result<Hold> {
        let gate = Arc::new(Marker::default());
        let mut state = self.machine.lock_or_refuse()?;
        let stream = self.admit(&mut state, stream)?;
        state.push(stream, Work::Wait(gate.clone()));
        Ok(Hold {
            machine: self.machine.clone(),
            gate,
        })
    }

    /// Queues a closure in place of a kernel. If it panics, the device faults.
    ///
    /// # Errors
    ///
    /// As for [`hold`](Self::hold).
    pub fn launch(&self, stream: &Stream, kernel: impl FnOnce() + Send + 'static) -> Result<()> {
        self.launch_over(stream, &[], kernel)
    }

    /// Like [`launch`](Self::launch), for a kernel that touches the given address ranges.
    ///
    /// They are watched as those of a copy are: if one is released before its turn, the kernel is
    /// skipped and a [`Violation`] is reported. If one is neither device memory nor pinned, the
    /// device faults.
    ///
    /// # Errors
    ///
    /// As for [`hold`](Self::hold).
    pub fn launch_over(
        &self,
        stream: &Stream,
        ranges: &[Range<usize>],
        kernel: impl FnOnce() + Send + 'static,
    ) -> Result<()> {
        let mut state = self.machine.lock_or_refuse()?;
        let stream = self.admit(&mut state, stream)?;
        let work = state.kernel(stream, ranges, Box::new(kernel));
        state.push(stream, work);
        Ok(())
    }

    /// Kills the device's context now, as an illegal address in a kernel does: queued work never
    /// runs, waiters wake, and calls fail with [`CudaError::IllegalAddress`] from then on.
    ///
    /// # Panics
    ///
    /// If the device belongs to another machine.
    pub fn fault(&self, device: &Device) {
        let mut state = self.machine.lock();
        let context = self
            .context_of(&mut state, device)
            .unwrap_or_else(|error| panic!("{error}"));
        state.kill(context, CudaError::IllegalAddress);
        self.machine.wake();
    }

    /// Waits until every stream has run out of work or stands behind a [`Hold`].
    pub fn settle(&self) {
        self.machine.lock().wait_until(State::is_settled);
    }

    /// Arranges for a call to fail. Several failures can be armed at once.
    pub fn inject(&self, failure: Failure) -> Injected {
        self.machine.lock().script.arm(failure)
    }

    /// Disarms every injected failure. A context that one has killed stays dead.
    pub fn clear_failures(&self) {
        self.machine.lock().script.disarm();
    }

    /// How often the library has made the call with this C name, such as `"cudaHostRegister"` or
    /// `"mmap"`, failed calls included.
    pub fn calls(&self, name: &str) -> u64 {
        self.machine.lock().script.calls(name)
    }

    /// How many calls the library has made in all.
    pub fn total_calls(&self) -> u64 {
        self.machine.lock().script.total_calls()
    }

    /// What is live now and what has gone wrong so far, after releasing the memory of dropped
    /// transfers that have finished. It does not wait for streams: see [`settle`](Self::settle).
    ///
    /// Memory that was unmapped while registered shows as such only while its address is unused,
    /// and then as a registration that was never released. A free that a background destructor
    /// enqueues on a stream that others know is reported too, since it can crash the driver.
    pub fn report(&self) -> Report {
        // First, so that a forked child panics before it can wait for one of the library's locks.
        drop(self.machine.lock());
        crate::transfer::reclaim(&self.backend);
        let mut spare = HashSet::new();
        for device in self.backend.opened() {
            for (timed, sleeps) in [(false, false), (false, true), (true, false), (true, true)] {
                let events = device.spare_events(EventOptions { timed, sleeps });
                spare.extend(unpoisoned(events.lock()).iter().copied());
            }
        }
        self.machine.lock().report(&spare)
    }

    /// The machine as another library in the process sees it.
    pub fn foreign(&self) -> Foreign<'_> {
        Foreign {
            machine: &self.machine,
        }
    }

    fn context_of(&self, state: &mut State, device: &Device) -> Result<RawContext> {
        if !Arc::ptr_eq(device.backend(), &self.backend) {
            let message = "the device was not opened by this simulator";
            return Err(Error::new(ErrorKind::WrongDevice, message));
        }
        state
            .primary_context(device.ordinal())
            .map_err(|code| Error::from_cuda("cuDevicePrimaryCtxRetain", code))
    }

    fn admit(&self, state: &mut machine::Locked<'_>, stream: &Stream) -> Result<RawStream> {
        let context = self.context_of(state, stream.device())?;
        let admitted = state.resolve(context, stream.raw()).and_then(|stream| {
            if state.streams[&stream].capture.is_some() {
                return Err(CudaError::StreamCaptureUnsupported);
            }
            state.start_worker(stream).map(|()| stream)
        });
        admitted.map_err(|code| {
            state.drain_dead_contexts();
            Error::from_cuda(LAUNCH, code)
        })
    }
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl_debug!([] Sim, |_| Sim { .. });

/// Blocks a simulated stream until it is released or dropped.
#[must_use = "dropping a hold releases the stream"]
pub struct Hold {
    machine: Arc<Machine>,
    gate: Arc<Marker>,
}

impl Hold {
    /// Lets the stream go on.
    pub fn release(self) {}
}

impl Drop for Hold {
    fn drop(&mut self) {
        if !self.machine.is_forked() {
            let _state = self.machine.lock();
            self.gate.pass();
            self.machine.wake();
        }
    }
}

impl_debug!([] Hold, |_| Hold { .. });
