//! The driver's own functions, for what the runtime cannot do without creating a context or
//! touching the thread's last error, and for the calls of a small copy, where going through the
//! runtime measured a percent of the time.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem;

use cuda_pinned_sys::v13::{
    cudaDeviceAttr, cudaError, cudaEvent_t, cudaMemcpyAttributes, cudaStream_t,
};

use super::texture::{Resource, Sampler};
use super::{check, output};
use crate::error::CudaError;
use crate::runtime::image::Limits;
use crate::runtime::{Properties, Status};

fn open() -> Option<libloading::Library> {
    // SAFETY: this is the library that libcudart itself loads by this name.
    #[cfg(not(windows))]
    let library = unsafe { libloading::Library::new("libcuda.so.1") };
    // SAFETY: as above. The flag keeps the current folder out of the search.
    #[cfg(windows)]
    let library = unsafe {
        use libloading::os::windows::{LOAD_LIBRARY_SEARCH_SYSTEM32, Library};
        Library::load_with_flags("nvcuda.dll", LOAD_LIBRARY_SEARCH_SYSTEM32).map(Into::into)
    };
    library.ok()
}

/// `CU_POINTER_ATTRIBUTE_RANGE_START_ADDR`.
pub(super) const RANGE_START: c_uint = 11;
/// `CU_POINTER_ATTRIBUTE_RANGE_SIZE`.
pub(super) const RANGE_SIZE: c_uint = 12;

/// A `CUcontext`.
type Context = *mut c_void;
/// A `CUdevice`.
type Device = c_int;
/// A `CUmodule`.
type Module = *mut c_void;
/// A `CUfunction`.
type Function = *mut c_void;
/// A `CUgraph`.
type Graph = *mut c_void;
/// A `CUuserObject`.
type UserObject = *mut c_void;
/// A `CUhostFn`.
type HostFunction = unsafe extern "system" fn(*mut c_void);

/// What `cudaMemcpyBatchAsync` calls, from CUDA 12.8 on. The runtime changed that function's
/// arguments under one name and could not be linked without it; the driver gave the new form a new
/// name, so this one serves every libcudart, loaded or linked. `CUmemcpyAttributes` has the layout
/// and the values of the runtime's struct.
type BatchCopy = unsafe extern "C" fn(
    to: *mut u64,
    from: *mut u64,
    bytes: *mut usize,
    count: usize,
    attributes: *mut cudaMemcpyAttributes,
    attribute_starts: *mut usize,
    attribute_count: usize,
    failed_at: *mut usize,
    stream: cudaStream_t,
) -> cudaError;

macro_rules! driver {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Functions of `cuda.h`, under their exported names. The driver shares the runtime's
        /// streams and events, and the numbers of its errors and device attributes.
        #[allow(non_snake_case)]
        pub(super) struct Driver {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> cudaError,)*
            pub cuMemcpyBatchAsync: Option<BatchCopy>,
        }

        impl Driver {
            /// `None` if there is no driver, or one too old to have all of these.
            pub fn load() -> Option<Self> {
                let library = mem::ManuallyDrop::new(open()?);
                Some(Self {
                    // SAFETY: the signature is from `cuda.h`, and the library is never unloaded.
                    $($name: *unsafe { library.get(stringify!($name)) }.ok()?,)*
                    // SAFETY: as above.
                    cuMemcpyBatchAsync: unsafe { library.get("cuMemcpyBatchAsync") }.ok().map(|f| *f),
                })
            }
        }
    };
}

driver! {
    cuInit(c_uint);
    cuDeviceGet(*mut Device, c_int);
    cuDeviceGetName(*mut c_char, c_int, Device);
    cuDeviceGetPCIBusId(*mut c_char, c_int, Device);
    cuDeviceGetAttribute(*mut c_int, cudaDeviceAttr, Device);
    cuDeviceTotalMem_v2(*mut usize, Device);
    cuDevicePrimaryCtxRetain(*mut Context, Device);
    cuCtxGetCurrent(*mut Context);
    cuCtxPushCurrent_v2(Context);
    cuCtxPopCurrent_v2(*mut Context);
    cuCtxSynchronize();
    cuThreadExchangeStreamCaptureMode(*mut c_uint);
    cuPointerGetAttribute(*mut c_void, c_uint, u64);
    cuTexObjectCreate(*mut u64, *const Resource, *const Sampler, *const c_void);
    cuTexObjectDestroy(u64);
    cuStreamGetCtx(cudaStream_t, *mut Context);
    cuStreamIsCapturing(cudaStream_t, *mut c_uint);
    cuStreamSynchronize(cudaStream_t);
    cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, cudaStream_t);
    cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, cudaStream_t);
    cuEventQuery(cudaEvent_t);
    cuStreamGetCaptureInfo_v2(
        cudaStream_t, *mut c_uint, *mut u64, *mut Graph, *mut *const *mut c_void, *mut usize
    );
    cuUserObjectCreate(*mut UserObject, *mut c_void, HostFunction, c_uint, c_uint);
    cuUserObjectRelease(UserObject, c_uint);
    cuGraphRetainUserObject(Graph, UserObject, c_uint, c_uint);
    cuLaunchHostFunc(cudaStream_t, HostFunction, *mut c_void);
    cuModuleLoadData(*mut Module, *const c_void);
    cuModuleGetFunction(*mut Function, Module, *const c_char);
    cuModuleUnload(Module);
    cuLaunchKernel(
        Function, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint,
        cudaStream_t, *mut *mut c_void, *mut *mut c_void
    );
}

impl Driver {
    pub fn device(&self, ordinal: usize) -> Status<Device> {
        let ordinal = c_int::try_from(ordinal).map_err(|_| CudaError::InvalidDevice)?;
        // SAFETY: `cuInit` takes no pointer, and may be called any number of times.
        check(unsafe { (self.cuInit)(0) })?;
        // SAFETY: `device` is a place for the result.
        output(|device| unsafe { (self.cuDeviceGet)(device, ordinal) })
    }

    fn image_limits(&self, device: Device) -> Status<Limits> {
        let ask = |attribute| {
            // SAFETY: `value` is a place for the result.
            output(|value| unsafe { (self.cuDeviceGetAttribute)(value, attribute, device) })
                .map(|value: c_int| value.cast_unsigned() as usize)
        };
        Ok(Limits {
            base_alignment: ask(cudaDeviceAttr::cudaDevAttrTextureAlignment)?.max(1),
            pitch_alignment: ask(cudaDeviceAttr::cudaDevAttrTexturePitchAlignment)?.max(1),
            max_width: ask(cudaDeviceAttr::cudaDevAttrMaxTexture2DLinearWidth)?,
            max_height: ask(cudaDeviceAttr::cudaDevAttrMaxTexture2DLinearHeight)?,
            max_pitch: ask(cudaDeviceAttr::cudaDevAttrMaxTexture2DLinearPitch)?,
            // The driver calls this one deprecated. If it goes, the device must still open.
            max_linear_len: ask(cudaDeviceAttr::cudaDevAttrMaxTexture1DLinearWidth)
                .unwrap_or(usize::MAX),
            max_copy_pitch: ask(cudaDeviceAttr::cudaDevAttrMaxPitch)?,
        })
    }

    pub fn properties(&self, ordinal: usize) -> Status<Properties> {
        let device = self.device(ordinal)?;
        let value = |attribute| -> Status<c_int> {
            // SAFETY: `value` is a place for the result.
            output(|value| unsafe { (self.cuDeviceGetAttribute)(value, attribute, device) })
        };
        let has = |attribute| value(attribute).map(|value| value != 0);
        let text = |call: unsafe extern "C" fn(*mut c_char, c_int, Device) -> cudaError| {
            let mut bytes = [0u8; 256];
            // SAFETY: both calls write at most the length that they are given.
            check(unsafe { call(bytes.as_mut_ptr().cast(), 255, device) })?;
            let text = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
            Status::Ok(text.to_string_lossy().into_owned())
        };
        let pci_address = text(self.cuDeviceGetPCIBusId).ok();
        Ok(Properties {
            name: text(self.cuDeviceGetName)?,
            pci_address: pci_address
                .as_deref()
                .and_then(sysfs_form)
                .unwrap_or_default(),
            // SAFETY: `bytes` is a place for the result.
            total_memory: output(|bytes| unsafe { (self.cuDeviceTotalMem_v2)(bytes, device) })?,
            multiprocessors: value(cudaDeviceAttr::cudaDevAttrMultiProcessorCount)? as u32,
            image_limits: self.image_limits(device)?,
            can_register: has(cudaDeviceAttr::cudaDevAttrHostRegisterSupported)?,
            can_register_read_only: has(cudaDeviceAttr::cudaDevAttrHostRegisterReadOnlySupported)?,
            has_memory_pools: has(cudaDeviceAttr::cudaDevAttrMemoryPoolsSupported)?,
        })
    }
}

fn sysfs_form(pci_address: &str) -> Option<String> {
    let (domain, rest) = pci_address.split_once(':')?;
    let domain = u32::from_str_radix(domain, 16).ok()?;
    Some(format!("{domain:04x}:{}", rest.to_ascii_lowercase()))
}

#[cfg(test)]
mod tests {
    use super::sysfs_form;

    #[test]
    fn a_pci_address_is_spelled_as_in_sysfs() {
        assert_eq!(sysfs_form("0000:3B:00.0").as_deref(), Some("0000:3b:00.0"));
        assert_eq!(
            sysfs_form("0000000A:01:00.0").as_deref(),
            Some("000a:01:00.0")
        );
        assert_eq!(sysfs_form(""), None);
    }
}
