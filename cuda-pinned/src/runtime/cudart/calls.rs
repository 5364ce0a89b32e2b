//! The libcudart functions that the library calls, looked up once.
//!
//! To add one that every version from 12.0 has, add its line to the table; a test holds the line
//! to both versions' bindings. Look up any other through [`Calls::library`], whose `api` gives
//! each version's own signature.

use std::ffi::{c_int, c_uint, c_void};
use std::mem;

use cuda_pinned_sys::v13::{
    cudaError, cudaEvent_t, cudaMemcpyKind, cudaPointerAttributes, cudaStream_t,
};
use cuda_pinned_sys::{Library, LoadError, v12, with_api};

// CUDA 13 only added to the end of this struct, so 12 can fill in one of 13's.
const _: () = {
    type Old = v12::cudaPointerAttributes;
    type New = cudaPointerAttributes;
    assert!(size_of::<Old>() <= size_of::<New>());
    assert!(mem::offset_of!(Old, type_) == mem::offset_of!(New, type_));
    assert!(mem::offset_of!(Old, device) == mem::offset_of!(New, device));
    assert!(mem::offset_of!(Old, devicePointer) == mem::offset_of!(New, devicePointer));
};

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Functions with one ABI in CUDA 12 and 13, under the types of 13.
        #[allow(non_snake_case)]
        pub(super) struct Calls {
            /// Where they are from, unless they were linked.
            pub library: Option<Library>,
            $(pub $name: unsafe extern "C" fn($($argument),*) -> cudaError,)*
        }

        #[allow(clippy::missing_transmute_annotations)]
        impl Calls {
            pub fn find() -> Result<Self, LoadError> {
                #[cfg(feature = "linked")]
                if cuda_pinned_sys::LINKED {
                    return Ok(Self {
                        library: None,
                        // SAFETY: each line of the table has the ABI of both versions.
                        $($name: unsafe { mem::transmute(cuda_pinned_sys::$name as *const ()) },)*
                    });
                }
                let library = Library::load()?;
                Ok(Self {
                    library: Some(library),
                    $($name: {
                        let address = with_api!(library, |api| api.$name()? as *const ());
                        // SAFETY: each line of the table has the ABI of both versions.
                        unsafe { mem::transmute(address) }
                    },)*
                })
            }
        }

        #[test]
        fn each_signature_is_that_of_both_versions() {
            use std::any::type_name;

            fn found<Api, F>(_: fn(Api) -> Result<F, LoadError>) -> String {
                type_name::<F>().replace("12", "13")
            }
            $(
                let declared = type_name::<unsafe extern "C" fn($($argument),*) -> cudaError>();
                assert_eq!(found(v12::Functions::$name), declared);
                assert_eq!(found(cuda_pinned_sys::v13::Functions::$name), declared);
            )*
        }
    };
}

calls! {
    cudaRuntimeGetVersion(*mut c_int);
    cudaDriverGetVersion(*mut c_int);
    cudaGetDeviceCount(*mut c_int);
    cudaGetLastError();

    cudaHostAlloc(*mut *mut c_void, usize, c_uint);
    cudaFreeHost(*mut c_void);
    cudaHostRegister(*mut c_void, usize, c_uint);
    cudaHostUnregister(*mut c_void);
    cudaHostGetFlags(*mut c_uint, *mut c_void);
    cudaPointerGetAttributes(*mut cudaPointerAttributes, *const c_void);

    cudaMalloc(*mut *mut c_void, usize);
    cudaFree(*mut c_void);
    cudaMallocAsync(*mut *mut c_void, usize, cudaStream_t);
    cudaFreeAsync(*mut c_void, cudaStream_t);
    cudaMemsetAsync(*mut c_void, c_int, usize, cudaStream_t);
    cudaMemcpy2DAsync(*mut c_void, usize, *const c_void, usize, usize, usize, cudaMemcpyKind, cudaStream_t);

    cudaStreamCreateWithFlags(*mut cudaStream_t, c_uint);
    cudaStreamCreateWithPriority(*mut cudaStream_t, c_uint, c_int);
    cudaStreamDestroy(cudaStream_t);
    cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, c_uint);

    cudaEventCreateWithFlags(*mut cudaEvent_t, c_uint);
    cudaEventDestroy(cudaEvent_t);
    cudaEventRecord(cudaEvent_t, cudaStream_t);
    cudaEventSynchronize(cudaEvent_t);
    cudaEventElapsedTime(*mut f32, cudaEvent_t, cudaEvent_t);
}
