//! Calls into the real libcudart, which answer with or without a driver.

#![cfg(feature = "linked")]

use std::ffi::CStr;

use cuda_pinned_sys as cuda;

#[test]
#[cfg_attr(not(cuda_linked), ignore = "needs a CUDA toolkit")]
fn the_linked_library_matches_the_bindings_and_answers() {
    // Without this, the test binary would not link where there is no toolkit.
    if !cuda::LINKED {
        panic!("libcudart is not linked");
    }
    let (mut version, mut driver, mut count) = (0, 0, 0);
    // SAFETY: each pointer is a place for an `int`, and an error's name is a static C string.
    let (status, name) = unsafe {
        assert_eq!(
            cuda::cudaRuntimeGetVersion(&mut version),
            cuda::cudaError::cudaSuccess
        );
        assert_eq!(
            cuda::cudaDriverGetVersion(&mut driver),
            cuda::cudaError::cudaSuccess
        );
        let name = cuda::cudaGetErrorName(cuda::cudaError::cudaErrorHostMemoryNotRegistered);
        (cuda::cudaGetDeviceCount(&mut count), CStr::from_ptr(name))
    };
    assert_eq!(version.unsigned_abs() / 1000, cuda::CUDART_VERSION / 1000);
    assert_eq!(name, c"cudaErrorHostMemoryNotRegistered");
    if driver == 0 {
        assert_eq!(status, cuda::cudaError::cudaErrorInsufficientDriver);
    }
}

#[test]
#[cfg(feature = "loaded")]
#[cfg_attr(not(cuda_linked), ignore = "needs a CUDA toolkit")]
fn a_loaded_library_has_every_function_unless_it_is_older_than_the_bindings() {
    let library = cuda::Library::load().unwrap();
    let (bindings, list) = match library.api() {
        cuda::Api::V12(_) => (
            cuda::v12::CUDART_VERSION,
            include_str!("../src/generated/v12/functions.rs"),
        ),
        _ => (
            cuda::v13::CUDART_VERSION,
            include_str!("../src/generated/v13/functions.rs"),
        ),
    };
    let names = list
        .split("pub fn ")
        .skip(1)
        .filter_map(|rest| rest.split('(').next());
    // SAFETY: no function is called.
    let (present, missing): (Vec<_>, Vec<_>) =
        names.partition(|name| unsafe { library.function::<unsafe extern "C" fn()>(name) }.is_ok());
    assert!(present.contains(&"cudaHostRegister"));
    assert!(
        missing.is_empty() || library.version() < bindings,
        "{missing:?}"
    );
}

#[test]
#[cfg(feature = "bindgen")]
#[cfg_attr(not(local_bindings), ignore = "needs a CUDA toolkit and libclang")]
fn generated_bindings_are_of_the_toolkits_own_minor_version() {
    if !cuda::LINKED {
        panic!("libcudart is not linked");
    }
    let mut version = 0;
    // SAFETY: `version` is a place for an `int`.
    let status = unsafe { cuda::cudaRuntimeGetVersion(&mut version) };
    assert_eq!(
        (status, version.unsigned_abs()),
        (cuda::cudaError::cudaSuccess, cuda::CUDART_VERSION)
    );
}
