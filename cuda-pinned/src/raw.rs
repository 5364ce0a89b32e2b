//! The C calls one for one, for other bindings.
//!
//! Each runs in the device's context and leaves the thread as it found it. Nothing here is owned,
//! zeroed or tracked.
//!
//! ```
//! use cuda_pinned::{AllocFlags, raw};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! // SAFETY: the memory is written before it is read, and freed once, with no work on it.
//! unsafe {
//!     let ptr = raw::alloc(&gpu, 72, AllocFlags::PORTABLE)?;
//!     ptr.write_bytes(0, 72);
//!     raw::free(&gpu, ptr)?;
//! }
//! # Ok::<(), cuda_pinned::Error>(())
//! ```

use std::ptr;

use crate::{AllocFlags, Device, RegisterFlags, Result};

/// `cudaHostAlloc`. Zero bytes give a null pointer.
///
/// # Errors
/// [`CudaError::MemoryAllocation`](crate::CudaError::MemoryAllocation) if the driver cannot pin
/// that much.
///
/// # Safety
/// The memory holds arbitrary bytes, lives no longer than the device's context, and is shared
/// with forked children. The caller allows for all three.
pub unsafe fn alloc(device: &Device, bytes: usize, flags: AllocFlags) -> Result<*mut u8> {
    let cuda = device.enter()?;
    cuda.call_for("cudaHostAlloc", bytes, |rt| {
        rt.host_alloc(bytes, flags.bits())
    })
    .map(ptr::with_exposed_provenance_mut)
}

/// `cudaFreeHost`. It can stall every CUDA call in the process until running kernels end.
///
/// # Errors
/// [`CudaError::InvalidValue`](crate::CudaError::InvalidValue) if `ptr` is neither null nor the
/// start of a live allocation.
///
/// # Safety
/// If `ptr` starts a live allocation, the caller owns it, no work in flight uses it, and nothing
/// uses it afterwards.
pub unsafe fn free(device: &Device, ptr: *mut u8) -> Result<()> {
    // SAFETY: the caller's promise is the contract of the C call.
    device.call("cudaFreeHost", |rt| unsafe {
        rt.host_free(ptr.expose_provenance())
    })
}

/// `cudaHostRegister`.
///
/// # Errors
/// [`CudaError::HostMemoryAlreadyRegistered`](crate::CudaError::HostMemoryAlreadyRegistered) if a
/// byte of the range is registered, and
/// [`CudaError::InvalidValue`](crate::CudaError::InvalidValue) if it is empty or cannot be pinned.
///
/// # Safety
/// The range stays mapped until it is unregistered. Otherwise later copies from its addresses
/// succeed, and deliver the bytes of the old pages.
pub unsafe fn register(
    device: &Device,
    ptr: *mut u8,
    bytes: usize,
    flags: RegisterFlags,
) -> Result<()> {
    // SAFETY: the caller's promise is the contract of the C call.
    device
        .enter()?
        .call_for("cudaHostRegister", bytes, |rt| unsafe {
            rt.host_register(ptr.expose_provenance(), bytes, flags.bits())
        })
}

/// `cudaHostUnregister`. It can stall every CUDA call in the process until running kernels end.
///
/// # Errors
/// [`CudaError::HostMemoryNotRegistered`](crate::CudaError::HostMemoryNotRegistered) if nothing is
/// registered there, and [`CudaError::InvalidValue`](crate::CudaError::InvalidValue) if `ptr` is
/// pinned but does not start a registration.
///
/// # Safety
/// If `ptr` starts a registration, the caller owns it and no work in flight uses it.
pub unsafe fn unregister(device: &Device, ptr: *mut u8) -> Result<()> {
    let address = ptr.expose_provenance();
    // SAFETY: the caller's promise is the contract of the C call.
    device.call("cudaHostUnregister", |rt| unsafe {
        rt.host_unregister(address)
    })
}
