//! The structs and numbers of `dlpack.h`. Its enums are integers here, since a producer may send
//! any value.

use std::ffi::{CStr, c_void};

use super::DataType;

/// Which of DLPack's two structs a [`Tensor`](super::Tensor) points to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Abi {
    /// `DLManagedTensorVersioned`, for a consumer that passes a `max_version` of 1.0 or more.
    #[default]
    Versioned,
    /// `DLManagedTensor`, for a consumer that passes none, as JAX does.
    Legacy,
}

impl Abi {
    /// The name of a Python capsule that owns such a tensor.
    pub const fn capsule_name(self) -> &'static CStr {
        match self {
            Self::Versioned => c"dltensor_versioned",
            Self::Legacy => c"dltensor",
        }
    }

    /// The name that a consumer gives the capsule as it takes the tensor out.
    pub const fn used_capsule_name(self) -> &'static CStr {
        match self {
            Self::Versioned => c"used_dltensor_versioned",
            Self::Legacy => c"used_dltensor",
        }
    }
}

/// What an exported tensor says about its memory, which is pinned either way. Cast to an integer,
/// it is what `__dlpack_device__` returns, with a device id of 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum DeviceType {
    /// `kDLCPU`, which every consumer takes and PyTorch needs.
    #[default]
    Cpu = 1,
    /// `kDLCUDAHost`, which tells the consumer that the memory is pinned.
    CudaHost = 3,
}

pub(super) const VERSION: Version = Version { major: 1, minor: 1 };
pub(super) const READ_ONLY: u64 = 1;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Version {
    pub major: u32,
    pub minor: u32,
}

/// `DLTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    pub data: *mut c_void,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub data_type: DataType,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// Takes a pointer to the struct that holds it.
pub(super) type Deleter = Option<unsafe extern "C" fn(*mut c_void)>;

/// `DLManagedTensor`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Legacy {
    pub header: Header,
    pub context: *mut c_void,
    pub deleter: Deleter,
}

/// `DLManagedTensorVersioned`. Under another major version, nothing after `deleter` may be read.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Versioned {
    pub version: Version,
    pub context: *mut c_void,
    pub deleter: Deleter,
    pub flags: u64,
    pub header: Header,
}
