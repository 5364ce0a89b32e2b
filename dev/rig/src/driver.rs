//! The calls of libcuda that the rig makes.

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use cuda_pinned::CudaError;
use libloading::Library;

use crate::{Error, Result};

/// A context, module, function, stream or graph. C passes these pointers as it does integers.
pub(crate) type Handle = usize;

const FILE: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

macro_rules! calls {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        struct Table {
            $($name: unsafe extern "system" fn($($type),*) -> c_int,)*
            _library: Library,
        }

        fn load() -> Result<Table> {
            // SAFETY: libcuda is fit to load at any time, and each signature is that of cuda.h.
            unsafe {
                let library = Library::new(FILE)?;
                Ok(Table { $($name: *library.get($symbol)?,)* _library: library })
            }
        }

        $(
            #[allow(clippy::too_many_arguments)]
            pub(crate) unsafe fn $name($($argument: $type),*) -> Result {
                let call = table()?.$name;
                // SAFETY: the caller keeps the C function's contract.
                match unsafe { call($($argument),*) } {
                    0 => Ok(()),
                    code => Err(Error::Driver { call: $symbol, code: to_error(code) }),
                }
            }
        )*
    };
}

calls! {
    device_get = "cuDeviceGet"(device: *mut c_int, ordinal: c_int);
    primary_retain = "cuDevicePrimaryCtxRetain"(context: *mut Handle, device: c_int);
    context_create = "cuCtxCreate_v2"(context: *mut Handle, flags: c_uint, device: c_int);
    context_destroy = "cuCtxDestroy_v2"(context: Handle);
    context_current = "cuCtxGetCurrent"(context: *mut Handle);
    context_push = "cuCtxPushCurrent_v2"(context: Handle);
    context_pop = "cuCtxPopCurrent_v2"(context: *mut Handle);
    module_load = "cuModuleLoadData"(module: *mut Handle, image: *const c_char);
    module_function = "cuModuleGetFunction"(out: *mut Handle, module: Handle, name: *const c_char);
    launch = "cuLaunchKernel"(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    host_alloc = "cuMemHostAlloc"(host: *mut *mut c_void, bytes: usize, flags: c_uint);
    host_address = "cuMemHostGetDevicePointer_v2"(out: *mut u64, host: *mut c_void, flags: c_uint);
    device_alloc = "cuMemAlloc_v2"(address: *mut u64, bytes: usize);
    memory_info = "cuMemGetInfo_v2"(free: *mut usize, total: *mut usize);
    device_free = "cuMemFree_v2"(address: u64);
    texture_create = "cuTexObjectCreate"(
        texture: *mut u64, resource: *const u64, sampler: *const u32, view: *const c_void
    );
    texture_destroy = "cuTexObjectDestroy"(texture: u64);
    texture_resource = "cuTexObjectGetResourceDesc"(resource: *mut u64, texture: u64);
    texture_sampler = "cuTexObjectGetTextureDesc"(sampler: *mut u32, texture: u64);
    event_create = "cuEventCreate"(event: *mut Handle, flags: c_uint);
    event_record = "cuEventRecord"(event: Handle, stream: Handle);
    event_destroy = "cuEventDestroy_v2"(event: Handle);
    stream_create = "cuStreamCreate"(stream: *mut Handle, flags: c_uint);
    stream_destroy = "cuStreamDestroy_v2"(stream: Handle);
    capture_begin = "cuStreamBeginCapture_v2"(stream: Handle, mode: c_int);
    capture_end = "cuStreamEndCapture"(stream: Handle, graph: *mut Handle);
    stream_synchronize = "cuStreamSynchronize"(stream: Handle);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(mode: *mut c_int);
    graph_create = "cuGraphCreate"(graph: *mut Handle, flags: c_uint);
    graph_clone = "cuGraphClone"(clone: *mut Handle, original: Handle);
    graph_add_child = "cuGraphAddChildGraphNode"(
        node: *mut Handle, graph: Handle, after: *const Handle, count: usize, child: Handle
    );
    graph_instantiate = "cuGraphInstantiateWithFlags"(out: *mut Handle, graph: Handle, flags: u64);
    graph_launch = "cuGraphLaunch"(executable: Handle, stream: Handle);
    executable_update = "cuGraphExecUpdate_v2"(executable: Handle, to: Handle, info: *mut [usize; 3]);
    executable_destroy = "cuGraphExecDestroy"(executable: Handle);
    graph_destroy = "cuGraphDestroy"(graph: Handle);
}

fn table() -> Result<&'static Table> {
    static TABLE: OnceLock<Table> = OnceLock::new();
    if let Some(table) = TABLE.get() {
        return Ok(table);
    }
    let table = load()?;
    Ok(TABLE.get_or_init(|| table))
}

fn to_error(code: c_int) -> CudaError {
    CudaError::from_code(code as _).unwrap_or(CudaError::InvalidValue)
}

/// Makes a call that gives its result through a pointer.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Result) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value)?;
    Ok(value)
}

/// Runs `action` with a live context current, and leaves the thread's context as it was.
pub(crate) fn within<T>(context: Handle, action: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: callers pass a context that they keep alive.
    unsafe { context_push(context)? };
    let result = action();
    // SAFETY: this pops what was pushed above.
    let popped = output(|out| unsafe { context_pop(out) });
    result.and_then(|value| popped.map(|_| value))
}

/// `cudaGetLastError` of the libcudart that the process has loaded. Each copy has its own.
pub(crate) fn take_last_error() -> Result<Option<CudaError>> {
    let library = loaded_cudart(13).or_else(|_| loaded_cudart(12))?;
    // SAFETY: this is the signature in cuda_runtime_api.h, and the call has no preconditions.
    let code =
        unsafe { library.get::<unsafe extern "system" fn() -> c_int>("cudaGetLastError")?() };
    Ok((code != 0).then(|| to_error(code)))
}

#[cfg(unix)]
fn loaded_cudart(major: u32) -> Result<Library> {
    use libloading::os::unix::Library;

    let name = format!("libcudart.so.{major}");
    // SAFETY: `RTLD_NOLOAD` finds a loaded library by its soname, and runs no initialiser.
    Ok(unsafe { Library::open(Some(&name), libc::RTLD_LAZY | libc::RTLD_NOLOAD) }?.into())
}

#[cfg(windows)]
fn loaded_cudart(major: u32) -> Result<Library> {
    let name = format!("cudart64_{major}.dll");
    Ok(libloading::os::windows::Library::open_already_loaded(&name)?.into())
}
