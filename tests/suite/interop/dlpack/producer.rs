//! The other library's side: `dlpack.h` declared afresh, so that a slip in the crate's copy shows.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use cuda_pinned::dlpack::{Abi, Tensor};

pub const ABIS: [Abi; 2] = [Abi::Versioned, Abi::Legacy];
pub const CPU: i32 = 1;
pub const CUDA_HOST: i32 = 3;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DlTensor {
    pub data: *mut u8,
    pub device_type: i32,
    pub device_id: i32,
    pub ndim: i32,
    pub code: u8,
    pub bits: u8,
    pub lanes: u16,
    pub shape: *const i64,
    pub strides: *const i64,
    pub byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: DlTensor,
    context: *mut Context,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut Context,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: DlTensor,
}

struct Context {
    deleted: Deleted,
    _owner: Box<dyn Send>,
}

/// Counts the calls of a deleter.
#[derive(Clone, Default)]
pub struct Deleted(Arc<AtomicUsize>);

impl Deleted {
    pub fn times(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// A tensor of `u32` to be made. Cases spoil its fields.
pub struct Offer {
    pub tensor: DlTensor,
    pub major: u32,
    pub flags: u64,
    owner: Box<dyn Send>,
}

impl Offer {
    /// All of `memory` in one dimension, with no strides.
    pub fn of(memory: impl AsMut<[u32]> + Send + 'static) -> Self {
        let mut owner = Box::new(memory);
        let slice = (*owner).as_mut();
        let len = slice.len() as i64;
        let tensor = DlTensor {
            data: slice.as_mut_ptr().cast(),
            device_type: CPU,
            device_id: 0,
            ndim: 0,
            code: 1,
            bits: 32,
            lanes: 1,
            shape: ptr::null(),
            strides: ptr::null(),
            byte_offset: 0,
        };
        let mut offer = Self {
            tensor,
            major: 1,
            flags: 0,
            owner,
        };
        offer.shape(&[len]);
        offer
    }

    pub fn shape(&mut self, shape: &[i64]) {
        (self.tensor.shape, self.tensor.ndim) = (self.keep(shape), shape.len() as i32);
    }

    pub fn strides(&mut self, strides: &[i64]) {
        self.tensor.strides = self.keep(strides);
    }

    fn keep(&mut self, values: &[i64]) -> *const i64 {
        let values = values.to_vec();
        let pointer = values.as_ptr();
        self.owner = Box::new((std::mem::replace(&mut self.owner, Box::new(())), values));
        pointer
    }

    pub fn make(self, abi: Abi) -> (Tensor, Deleted) {
        macro_rules! leak {
            ($struct:ident { $($fields:tt)* }, $context:expr) => {{
                unsafe extern "C" fn delete(managed: *mut $struct) {
                    // SAFETY: both are leaked boxes, and a deleter is called once.
                    let context = unsafe { Box::from_raw(Box::from_raw(managed).context) };
                    context.deleted.0.fetch_add(1, SeqCst);
                }
                let managed = $struct { context: $context, deleter: Some(delete), $($fields)* };
                NonNull::from(Box::leak(Box::new(managed))).cast::<c_void>()
            }};
        }
        let (deleted, tensor) = (Deleted::default(), self.tensor);
        let context = Box::into_raw(Box::new(Context {
            deleted: deleted.clone(),
            _owner: self.owner,
        }));
        let (version, flags) = ([self.major, 9], self.flags);
        let managed = match abi {
            Abi::Legacy => leak!(Legacy { tensor }, context),
            _ => leak!(
                Versioned {
                    version,
                    flags,
                    tensor
                },
                context
            ),
        };
        // SAFETY: the struct is the one named, and its context owns the arrays.
        (unsafe { Tensor::from_raw(managed, abi) }, deleted)
    }
}

/// A tensor in a consumer's hands, which deletes it as C code does.
pub struct Consumed {
    managed: NonNull<c_void>,
    abi: Abi,
    pub tensor: DlTensor,
}

// SAFETY: the crate's deleters may run on any thread.
unsafe impl Send for Consumed {}

impl Consumed {
    pub fn new(tensor: Tensor) -> Self {
        let (abi, managed) = (tensor.abi(), tensor.into_raw());
        let tensor = match abi {
            // SAFETY: the tensor has said which struct it is.
            Abi::Legacy => unsafe { managed.cast::<Legacy>().as_ref() }.tensor,
            _ => {
                // SAFETY: as above.
                let versioned = unsafe { managed.cast::<Versioned>().as_ref() };
                assert_eq!((versioned.version[0], versioned.flags), (1, 0));
                versioned.tensor
            }
        };
        Self {
            managed,
            abi,
            tensor,
        }
    }

    pub fn shape_and_strides(&self) -> [&[i64]; 2] {
        // SAFETY: an export has both arrays, each of `ndim` values.
        [self.tensor.shape, self.tensor.strides]
            .map(|array| unsafe { std::slice::from_raw_parts(array, self.tensor.ndim as usize) })
    }
}

impl Drop for Consumed {
    fn drop(&mut self) {
        let managed = self.managed.as_ptr();
        // SAFETY: the struct is the one named, and this is the one call of its deleter.
        unsafe {
            match self.abi {
                Abi::Legacy => (*managed.cast::<Legacy>()).deleter.unwrap()(managed.cast()),
                _ => (*managed.cast::<Versioned>()).deleter.unwrap()(managed.cast()),
            }
        }
    }
}
