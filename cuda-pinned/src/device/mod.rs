//! A GPU, and the state that everything on it shares.

mod backend;
mod context;
mod extensions;
mod fork;
mod info;
mod leases;
mod orphans;
mod parts;
mod registry;

use std::hash::{Hash, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use backend::Backend;
pub(crate) use context::Cuda;
pub(crate) use extensions::Extensions;
pub use info::{DeviceInfo, HostInfo};
pub(crate) use leases::{Change, Lease, Reader};
pub(crate) use parts::{Parts, Seams};
pub(crate) use registry::Region;

use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::trace::impl_debug;

use crate::runtime::{EventOptions, Properties, RawContext, RawEvent, Runtime, Versions};
use crate::sync::{contain, unpoisoned};

type DropHook = Arc<dyn Fn(&Error) + Send + Sync>;

/// One GPU. Cloning is cheap, and every handle to a GPU shares its state.
///
/// The library works in the GPU's primary context, as the CUDA runtime, cudarc and PyTorch do.
/// Each call leaves the thread's current context and capture mode as it found them.
///
/// ```no_run
/// let gpu = cuda_pinned::Device::open(0)?;
/// println!("{}", gpu.info().name);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Handle>);

struct Handle {
    backend: Arc<Backend>,
    state: Arc<State>,
}

struct State {
    ordinal: usize,
    context: RawContext,
    properties: Properties,
    versions: Versions,
    numa_node: Option<u32>,
    /// Events that are free to be recorded again, by [`Device::spare_events`].
    spare_events: [Mutex<Vec<RawEvent>>; 4],
    extensions: Extensions,
    leaked_bytes: AtomicUsize,
    drop_hook: Mutex<Option<DropHook>>,
}

impl Device {
    /// Opens the GPU with this ordinal, loading libcudart if that has not happened yet.
    ///
    /// # Errors
    /// [`ErrorKind::NotInstalled`] without libcudart, [`CudaError::InsufficientDriver`] without a
    /// driver, and [`CudaError::NoDevice`] or [`CudaError::InvalidDevice`] without that GPU.
    pub fn open(ordinal: usize) -> Result<Self> {
        Backend::real()?.open(ordinal)
    }

    /// The number of GPUs. It creates no context.
    ///
    /// # Errors
    /// As [`open`](Self::open).
    pub fn count() -> Result<usize> {
        Backend::real()?.device_count()
    }

    /// The number that this GPU was opened with.
    pub fn ordinal(&self) -> usize {
        self.0.state.ordinal
    }

    /// Waits for the work enqueued so far on all of this GPU's streams, other libraries' included.
    /// Prefer [`Stream::synchronize`](crate::Stream::synchronize) where the stream is known.
    ///
    /// ```
    /// # let sim = cuda_pinned::sim::Sim::new();
    /// # let gpu = sim.device(0)?;
    /// let stream = cuda_pinned::Stream::new(&gpu)?;
    /// # sim.launch(&stream, || std::thread::sleep(std::time::Duration::from_millis(50)))?;
    /// let event = stream.record()?;
    /// gpu.synchronize()?;
    /// assert!(event.is_done());
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the GPU faulted, or if any of its streams is capturing a graph. CUDA then invalidates
    /// that capture, whichever thread began it.
    pub fn synchronize(&self) -> Result<()> {
        self.enter()?
            .call("cuCtxSynchronize", |rt| rt.context_synchronize())
    }

    /// The bytes, host and device, that were leaked because their release failed or the GPU could
    /// not be shown to have finished with them. Memory that several lost transfers shared, and that
    /// is no pool's, counts for each.
    ///
    /// Portable memory of a GPU that has faulted is released through another that is open. With
    /// none it is leaked, and the range of a `with_registered` is unregistered by the next GPU
    /// opened.
    pub fn leaked_bytes(&self) -> usize {
        self.0.state.leaked_bytes.load(Ordering::Relaxed)
    }

    /// Sets the function that is called for failures which have no caller to return to: those in
    /// `Drop`. It replaces the one before, may run on any thread, and is not called in a forked
    /// child or at exit. A panic in it is caught.
    pub fn on_drop_error(&self, hook: impl Fn(&Error) + Send + Sync + 'static) {
        let replaced = (self.lock_unless_forked(&self.0.state.drop_hook))
            .and_then(|mut slot| slot.replace(Arc::new(hook)));
        drop(replaced);
    }

    pub(crate) fn count_leak(&self, bytes: usize) {
        let leaked = &self.0.state.leaked_bytes;
        leaked.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Counts `leaked` bytes, and tells the hook. Never call it under a lock.
    pub(crate) fn report(&self, leaked: usize, error: &Error) {
        self.count_leak(leaked);
        if self.is_forked_or_exiting() || error.cuda() == Some(CudaError::CudartUnloading) {
            return;
        }
        let hook = unpoisoned(self.0.state.drop_hook.lock()).clone();
        if let Some(hook) = hook {
            contain(move || hook(error));
        }
    }

    pub(crate) fn backend(&self) -> &Arc<Backend> {
        &self.0.backend
    }

    /// For calls into the OS and questions that need no context. CUDA calls go through
    /// [`enter`](Self::enter).
    pub(crate) fn runtime(&self) -> &dyn Runtime {
        self.0.backend.runtime()
    }

    pub(crate) fn properties(&self) -> &Properties {
        &self.0.state.properties
    }

    pub(crate) fn context(&self) -> RawContext {
        self.0.state.context
    }

    pub(crate) fn numa_node(&self) -> Option<u32> {
        self.0.state.numa_node
    }

    pub(crate) fn spare_events(&self, options: EventOptions) -> &Mutex<Vec<RawEvent>> {
        &self.0.state.spare_events[usize::from(options.timed) * 2 + usize::from(options.sleeps)]
    }

    /// Refuses `what`, which belongs to `owner`, unless that is this device.
    pub(crate) fn require_own(&self, what: &str, owner: &Device) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let message = format!("{what} belongs to {owner:?}, and this call is for {self:?}");
        Err(Error::new(ErrorKind::WrongDevice, message))
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.state, &other.0.state)
    }
}

impl Eq for Device {}

impl Hash for Device {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0.state).hash(hasher);
    }
}

impl_debug!([] Device, |this| "Device({}, {})", this.ordinal(), this.properties().name);
