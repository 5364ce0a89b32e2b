//! Opening a device with and without a real libcudart. `.ci/run` sets the scene for each case.

use cuda_pinned::{CudaError, Device, ErrorKind};

#[test]
#[ignore = "needs a real libcudart"]
fn with_libcudart_opening_a_device_asks_the_driver() {
    let driver = if cfg!(windows) {
        "nvcuda.dll"
    } else {
        "libcuda.so.1"
    };
    // SAFETY: libcudart loads the same library.
    let has_driver = unsafe { libloading::Library::new(driver) }
        .map(std::mem::forget)
        .is_ok();
    let error = Device::open(0).err();
    if has_driver {
        assert!(
            error.as_ref().is_none_or(|error| error.cuda().is_some()),
            "{error:?}"
        );
    } else {
        assert_eq!(error.unwrap().cuda(), Some(CudaError::InsufficientDriver));
    }
}

#[test]
#[ignore = "needs CUDA_PINNED_LIBCUDART=/nonexistent"]
fn without_libcudart_the_error_says_what_was_tried() {
    let error = Device::open(0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotInstalled);
    assert!(error.to_string().contains("/nonexistent"), "{error}");
}
