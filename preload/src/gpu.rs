//! The GPU that a call is for, if it is safe to work there.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{process, thread};

use cuda_pinned::{Device, Stager};

use crate::real::{Call, Function, function_at};
use crate::report::{Fate, say};
use crate::{Name, allocations, loader, objects, settings};

pub const CUDA: &CStr = c"libcuda.so.1";

/// In the order in which the library looks for them.
const CUDARTS: [&CStr; 2] = [c"libcudart.so.13", c"libcudart.so.12"];

/// `CU_POINTER_ATTRIBUTE_RANGE_START_ADDR` and `CU_POINTER_ATTRIBUTE_RANGE_SIZE`.
const RANGE: [usize; 2] = [11, 12];

pub struct Gpu {
    pub device: Device,
    driver: &'static Driver,
    /// Of its primary context, which gets another when it is reset.
    context_id: usize,
    stager: Mutex<Option<Stager>>,
}

/// By ordinal. `None` once it has been reset, since the library's device does not outlive that.
static GPUS: Mutex<BTreeMap<usize, Option<Arc<Gpu>>>> = Mutex::new(BTreeMap::new());

/// The process that may take this library's locks, once any has.
static OWNER: AtomicU32 = AtomicU32::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this process has been at work, and is no forked child of one that has.
pub fn is_owner() -> bool {
    let owner = OWNER.load(Relaxed);
    owner != 0 && owner == process::id()
}

/// Runs `work`, whose panic is a failure like any other. It leaves `errno` as it was.
pub fn contain<T>(work: impl FnOnce() -> Result<T, Fate>) -> Result<T, Fate> {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: i32, old: *mut i32) -> i32;
    }
    const DISABLE: i32 = 1;
    // SAFETY: it gives the place of this thread's `errno`.
    let (mut state, errno) = (0, unsafe { *libc::__errno_location() });
    // SAFETY: it takes a place for the old state. A cancellation must not unwind through Rust.
    unsafe { pthread_setcancelstate(DISABLE, &raw mut state) };
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Fate::Failed));
    // SAFETY: as above.
    unsafe {
        pthread_setcancelstate(state, &raw mut state);
        *libc::__errno_location() = errno;
    }
    result
}

/// What the library's own calls do not tell, from libraries that the program has loaded.
struct Driver {
    current_context: Function,
    context_device: Function,
    context_id: Function,
    primary_state: Function,
    retain_primary: Function,
    release_primary: Function,
    pointer_attribute: Function,
    /// Of the libcudart that the library uses, whose last error a failure of ours would clear.
    peek_at_last_error: Function,
}

/// Calls a function whose first argument is a place for a result of up to eight bytes.
///
/// # Safety
/// Its other arguments are these.
unsafe fn ask(function: Function, [b, c]: [usize; 2]) -> Result<usize, Fate> {
    let mut answer = 0;
    // SAFETY: the caller's promise.
    match unsafe { function((&raw mut answer).expose_provenance(), b, c, 0, 0) } {
        0 => Ok(answer),
        _ => Err(Fate::NoContext),
    }
}

impl Driver {
    fn get() -> Result<&'static Self, Fate> {
        static DRIVER: OnceLock<Result<Driver, Fate>> = OnceLock::new();
        if DRIVER.get().is_none() {
            // A child that is forked before CUDA has started may start it, and be the owner.
            Self::need_context()?;
            // With neither, the library would go and load one.
            if !CUDARTS.into_iter().any(objects::is_loaded) {
                return Err(Fate::Failed);
            }
            OWNER.store(process::id(), Relaxed);
            loader::errand(|| _ = DRIVER.get_or_init(Self::load));
        }
        let driver = DRIVER.get().ok_or(Fate::Starting)?;
        driver.as_ref().map_err(|&fate| fate)
    }

    fn need_context() -> Result<(), Fate> {
        static CURRENT: AtomicUsize = AtomicUsize::new(0);
        if CURRENT.load(Acquire) == 0 {
            if !objects::is_loaded(CUDA) {
                return Err(Fate::NoContext);
            }
            // A library is listed before it can be called. The loader waits until it can.
            loader::errand(|| {
                if let Some(cuda) = loader::keep(CUDA) {
                    // SAFETY: the handle is from `keep`.
                    CURRENT.store(unsafe { loader::symbol(cuda, c"cuCtxGetCurrent") }, Release);
                }
            });
        }
        // SAFETY: it is that function, which takes a place for the context.
        let context = unsafe {
            let current = function_at(CURRENT.load(Acquire)).ok_or(Fate::Starting)?;
            ask(current, [0; 2])?
        };
        (context != 0).then_some(()).ok_or(Fate::NoContext)
    }

    /// Does all that will ever need the loader, here and in the library. It is an errand.
    fn load() -> Result<Self, Fate> {
        extern "C" fn at_exit() {
            IS_EXITING.store(true, Relaxed);
        }
        let cuda = loader::keep(CUDA).ok_or(Fate::Failed)?;
        let cudart = CUDARTS
            .into_iter()
            .find_map(loader::keep)
            .ok_or(Fate::Failed)?;
        let find = |library: *mut c_void, name| {
            // SAFETY: the handle is one of those two, and the name is a function's.
            unsafe { function_at(loader::symbol(library, name)) }.ok_or(Fate::Failed)
        };
        let driver = Self {
            current_context: find(cuda, c"cuCtxGetCurrent")?,
            context_device: find(cuda, c"cuCtxGetDevice")?,
            context_id: find(cuda, c"cuCtxGetId")?,
            primary_state: find(cuda, c"cuDevicePrimaryCtxGetState")?,
            retain_primary: find(cuda, c"cuDevicePrimaryCtxRetain")?,
            release_primary: find(cuda, c"cuDevicePrimaryCtxRelease_v2")?,
            pointer_attribute: find(cuda, c"cuPointerGetAttribute")?,
            peek_at_last_error: find(cudart, c"cudaPeekAtLastError")?,
        };
        // The library finds its functions. Unlike opening a GPU, this makes no context, so it does
        // no harm if it comes late, after a reset.
        Device::count()?;
        // A libcudart that the program has not called yet loads the driver at its first call.
        // SAFETY: it takes no arguments.
        unsafe { (driver.peek_at_last_error)(0, 0, 0, 0, 0) };
        // The standard library calls `dlsym` for its first thread, which must not be a worker.
        _ = thread::Builder::new()
            .spawn(|| ())
            .map(|first| first.join());
        // SAFETY: the handler touches an atomic alone.
        unsafe { libc::atexit(at_exit) };
        Ok(driver)
    }

    /// It makes no context: one that is not active is not the one that is current.
    fn is_primary(&self, context: usize, ordinal: usize) -> bool {
        let mut state = [0u32; 2];
        let [flags, is_active] = state
            .each_mut()
            .map(|one| (&raw mut *one).expose_provenance());
        // SAFETY: each gets its own arguments, and the release follows a retain.
        unsafe {
            (self.primary_state)(ordinal, flags, is_active, 0, 0) == 0
                && state[1] != 0
                && ask(self.retain_primary, [ordinal, 0]).is_ok_and(|primary| {
                    (self.release_primary)(ordinal, 0, 0, 0, 0);
                    primary == context
                })
        }
    }
}

impl Gpu {
    /// The GPU whose primary context is current on this thread.
    pub fn current() -> Result<Arc<Self>, Fate> {
        if IS_EXITING.load(Relaxed) || !(is_owner() || OWNER.load(Relaxed) == 0) {
            return Err(Fate::Ending);
        }
        // An ending thread has lost its Rust handle.
        thread_local!(static ALIVE: Vec<u8> = const { Vec::new() });
        if ALIVE.try_with(|_| ()).is_err() {
            return Err(Fate::Ending);
        }
        let (driver, mut context_id) = (Driver::get()?, 0);
        // SAFETY: each gets its own arguments.
        let (context, ordinal) = unsafe {
            let ordinal = ask(driver.context_device, [0; 2])?;
            let context = ask(driver.current_context, [0; 2])?;
            if (driver.context_id)(context, (&raw mut context_id).expose_provenance(), 0, 0, 0) != 0
            {
                return Err(Fate::OtherContext);
            }
            if (driver.peek_at_last_error)(0, 0, 0, 0, 0) != 0 {
                return Err(Fate::PendingError);
            }
            (context, ordinal)
        };
        // The driver may need the loader's lock, which a constructor that calls us holds.
        let is_known = lock(&GPUS).contains_key(&ordinal);
        if !is_known && driver.is_primary(context, ordinal) {
            static OPENING: Mutex<()> = Mutex::new(());
            let _alone = OPENING.try_lock().map_err(|_| Fate::Starting)?;
            let (device, stager) = (Device::open(ordinal)?, Mutex::default());
            lock(&GPUS).entry(ordinal).or_insert(Some(Arc::new(Self {
                device,
                driver,
                context_id,
                stager,
            })));
        }
        let gpu = lock(&GPUS).get(&ordinal).cloned().flatten();
        gpu.filter(|gpu| gpu.context_id == context_id)
            .ok_or(Fate::OtherContext)
    }

    pub fn stager(&self) -> Result<Stager, Fate> {
        let mut stager = lock(&self.stager);
        if let Some(stager) = &*stager {
            return Ok(stager.clone());
        }
        let mut builder = Stager::builder(&self.device);
        match &settings::get().threads {
            Some(Ok(threads)) => builder = builder.threads(*threads),
            Some(Err(text)) => say(&format!(
                "cuda-pinned: ignoring CUDA_PINNED_PRELOAD_THREADS={text:?}, which is not a count of 1 or more\n"
            )),
            None => {}
        }
        Ok(stager.insert(builder.build()?).clone())
    }

    /// Whether the device range lies in one allocation. libcudart refuses a copy that runs on
    /// into the next.
    pub fn is_one_allocation(&self, address: usize, bytes: usize) -> bool {
        // SAFETY: both attributes have eight bytes.
        let range =
            RANGE.map(|which| unsafe { ask(self.driver.pointer_attribute, [which, address]) });
        matches!(range, [Ok(start), Ok(size)] if bytes <= size && address - start <= size - bytes)
    }
}

/// Releases what is ours on the GPU while its context is still there.
pub fn reset(call: Call) -> i32 {
    let mut ordinal = 0;
    let place = (&raw mut ordinal).expose_provenance();
    // SAFETY: it takes a place for the ordinal.
    if is_owner() && unsafe { call.runtime.call(Name::cudaGetDevice, [place, 0, 0, 0, 0]) } == 0 {
        _ = contain(|| {
            let gpu = lock(&GPUS).get_mut(&ordinal).and_then(Option::take);
            if let Some(gpu) = gpu {
                _ = gpu.device.synchronize();
                allocations::free_all(ordinal);
                lock(&gpu.stager).take();
                gpu.device.reclaim();
            }
            Ok(())
        });
    }
    call.pass_on()
}
