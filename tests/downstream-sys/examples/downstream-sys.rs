//! Calls CUDA from Rust and from C through one libcudart. With a GPU it also sends pinned memory
//! there and back; `CUDA_PINNED_REQUIRE_GPU=1` makes the lack of one a failure.

use std::ffi::{c_int, c_void};
use std::{env, ptr, slice};

use cuda_pinned_sys::*;

unsafe extern "C" {
    safe fn header_version() -> c_int;
    safe fn count_devices(count: &mut c_int) -> cudaError_t;
    fn upload(
        device: *mut c_void,
        host: *const c_void,
        bytes: usize,
        stream: cudaStream_t,
    ) -> cudaError_t;
}

#[track_caller]
fn check(status: cudaError_t) {
    assert_eq!(status, cudaError::cudaSuccess);
}

fn main() {
    assert_eq!(header_version().to_string(), env!("TOOLKIT_VERSION"));
    let (mut runtime, mut driver, mut count) = (0, 0, 0);
    // SAFETY: each pointer is a place for an `int`.
    let status = unsafe {
        check(cudaRuntimeGetVersion(&mut runtime));
        check(cudaDriverGetVersion(&mut driver));
        cudaGetDeviceCount(&mut count)
    };
    assert_eq!(runtime / 1000, header_version() / 1000);
    assert_eq!(count_devices(&mut count), status);
    if driver == 0 {
        assert_eq!(status, cudaError::cudaErrorInsufficientDriver);
    }
    println!("Rust and C agree on CUDA {runtime}");

    if status == cudaError::cudaSuccess && count > 0 {
        round_trip();
        println!("round trip: ok");
    } else {
        assert!(
            env::var("CUDA_PINNED_REQUIRE_GPU").as_deref() != Ok("1"),
            "no GPU: {status:?}"
        );
        println!("round trip: skipped, no GPU ({status:?})");
    }
}

fn round_trip() {
    let sent: Vec<u8> = (0..=250).cycle().take(1 << 20).collect();
    let bytes = sent.len();
    let (mut host, mut device, mut stream) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: both allocations hold `bytes` bytes, and the host's is touched only while the stream
    // is idle.
    unsafe {
        check(cudaHostAlloc(&mut host, bytes, cudaHostAllocDefault));
        check(cudaMalloc(&mut device, bytes));
        check(cudaStreamCreate(&mut stream));

        ptr::copy_nonoverlapping(sent.as_ptr(), host.cast(), bytes);
        check(upload(device, host, bytes, stream));
        check(cudaStreamSynchronize(stream));
        ptr::write_bytes(host.cast::<u8>(), 0, bytes);
        check(cudaMemcpyAsync(
            host,
            device,
            bytes,
            cudaMemcpyKind::cudaMemcpyDeviceToHost,
            stream,
        ));
        check(cudaStreamSynchronize(stream));
        assert!(slice::from_raw_parts(host.cast::<u8>(), bytes) == sent);

        check(cudaStreamDestroy(stream));
        check(cudaFree(device));
        check(cudaFreeHost(host));
    }
}
