//! Checking another library's tensor, and pinning its memory.

use std::ptr::NonNull;

use super::abi::Header;
use super::imported::Held;
use super::{DeviceType, Element, Imported, Tensor, geometry};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Access, Exclusive, Registered, register};

/// Takes a contiguous, row-major tensor of `T` as pinned memory that is only read.
///
/// A `kDLCUDAHost` tensor must be pinned already. A `kDLCPU` one is registered, unless it is pinned
/// already, as PyTorch's pinned tensors are.
///
/// ```
/// use cuda_pinned::dlpack::{self, Element, Export};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let host = cuda_pinned::alloc::<f32>(&gpu, 6)?;
/// let tensor = Export::new().shape(&[2, 3]).buffer(&gpu, host)?; // or `Tensor::from_raw`
/// assert_eq!(tensor.data_type()?, f32::DATA_TYPE);
/// // SAFETY: the tensor owns its memory, and nothing else reaches it.
/// let batch = unsafe { dlpack::import::<f32>(&gpu, tensor) }?;
/// assert_eq!((batch.shape(), batch.len()), (&[2, 3][..], 6));
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Errors
/// The tensor comes back, and dropping it or the error calls its deleter.
///
/// | Kind | Cause |
/// |---|---|
/// | [`Unsupported`](ErrorKind::Unsupported) | The major version is not 1 |
/// | [`WrongDevice`](ErrorKind::WrongDevice) | The device type is neither of the two |
/// | [`TypeMismatch`](ErrorKind::TypeMismatch) | The elements are not `T` |
/// | [`InvalidArgument`](ErrorKind::InvalidArgument) | A null pointer, or a negative `ndim` or length |
/// | [`TooLarge`](ErrorKind::TooLarge) | Over 64 dimensions, or the shape or offset overflows |
/// | [`NotContiguous`](ErrorKind::NotContiguous) | The strides are not row-major with no gaps |
/// | [`Misaligned`](ErrorKind::Misaligned) | The first element is not aligned for `T` |
/// | [`NotPinned`](ErrorKind::NotPinned) | `kDLCUDAHost` memory is not one range pinned for `device` |
///
/// Registering fails as [`register`](crate::register) does, also when another import has
/// registered the same memory.
///
/// # Safety
/// A tensor that passes these checks describes initialised memory. Until its deleter is called,
/// that memory stays mapped, stays pinned if it is pinned now, and is written by nothing.
pub unsafe fn import<T: Element>(
    device: &Device,
    tensor: Tensor,
) -> Result<Imported<T>, Failed<Tensor>> {
    // SAFETY: the caller promises what shared access needs.
    unsafe { take(device, tensor, false) }
}

/// As [`import`], for memory that is also written.
///
/// # Errors
/// As [`import`], and [`ErrorKind::ReadOnly`] if the tensor is marked so or its memory is
/// registered so.
///
/// # Safety
/// As [`import`], and the memory may be written and is read by nothing else either. A legacy tensor
/// cannot say that it is read-only, as JAX's arrays are.
pub unsafe fn import_mut<T: Element>(
    device: &Device,
    tensor: Tensor,
) -> Result<Imported<T, Exclusive>, Failed<Tensor>> {
    // SAFETY: the caller promises what exclusive access needs.
    unsafe { take(device, tensor, true) }
}

/// # Safety
/// As [`import_mut`] if `A` is [`Exclusive`], and otherwise as [`import`].
unsafe fn take<T: Element, A: Access>(
    device: &Device,
    tensor: Tensor,
    writes: bool,
) -> Result<Imported<T, A>, Failed<Tensor>> {
    let checked = describe::<T>(&tensor, writes)
        .and_then(|found| Ok((is_pinned(device, &found, writes)?, found)));
    let (pinned, Description { memory, shape, .. }) = match checked {
        Ok(checked) => checked,
        Err(error) => return Err(Failed::returning(error, tensor)),
    };
    // SAFETY: `memory` is aligned and is what the tensor describes, which the caller vouches for.
    let held = unsafe { Held::new(tensor, memory) };
    let registered = match pinned {
        true => Registered::without_pin(device, held),
        false => register(device, held).map_err(|failed| failed.map(Held::into_tensor))?,
    };
    Ok(Imported::new(registered, shape))
}

struct Description<T> {
    memory: NonNull<[T]>,
    shape: Vec<usize>,
    claims_pinned: bool,
}

fn refuse<T>(kind: ErrorKind, message: impl Into<String>) -> Result<T> {
    Err(Error::new(kind, message))
}

fn describe<T: Element>(tensor: &Tensor, writes: bool) -> Result<Description<T>> {
    let (header, read_only) = tensor.header()?;
    let claims_pinned = header.device_type == DeviceType::CudaHost as i32;
    if !claims_pinned && header.device_type != DeviceType::Cpu as i32 {
        let message = format!(
            "the tensor has device type {}, not kDLCPU (1) or kDLCUDAHost (3); move it to the host",
            header.device_type
        );
        return refuse(ErrorKind::WrongDevice, message);
    }
    if header.data_type != T::DATA_TYPE {
        let message = format!(
            "the tensor holds {}, not {}",
            header.data_type,
            T::DATA_TYPE
        );
        return refuse(ErrorKind::TypeMismatch, message);
    }
    let size = T::DATA_TYPE.size_as::<T>()?;
    if writes && read_only {
        let message = "the tensor is read-only; take it with `import`, or copy it";
        return refuse(ErrorKind::ReadOnly, message);
    }
    let Ok(ndim) = usize::try_from(header.ndim) else {
        let message = format!("the tensor has {} dimensions", header.ndim);
        return refuse(ErrorKind::InvalidArgument, message);
    };
    geometry::require_few_dimensions(ndim)?;
    let read = |array: *const i64| -> Option<Vec<i64>> {
        // SAFETY: by `Tensor::from_raw`, an array that is there has `ndim` readable values.
        let value = |axis| unsafe { array.add(axis).read_unaligned() };
        (ndim == 0 || !array.is_null()).then(|| (0..ndim).map(value).collect())
    };
    let shape = lengths(read(header.shape))?;
    let len = geometry::count(&shape, size)?;
    if let Some(strides) = read(header.strides) {
        geometry::require_row_major(&shape, &strides)?;
    }
    Ok(Description {
        memory: NonNull::slice_from_raw_parts(first_element(&header, len)?, len),
        shape,
        claims_pinned,
    })
}

fn lengths(shape: Option<Vec<i64>>) -> Result<Vec<usize>> {
    let Some(shape) = shape else {
        return refuse(ErrorKind::InvalidArgument, "the tensor's shape is null");
    };
    if shape.iter().any(|&n| n < 0) {
        let message = format!("the tensor's shape {shape:?} has a negative length");
        return refuse(ErrorKind::InvalidArgument, message);
    }
    let saturated = |&n: &i64| usize::try_from(n).unwrap_or(usize::MAX);
    Ok(shape.iter().map(saturated).collect())
}

/// The size of `len` elements is known to fit an `isize`.
fn first_element<T>(header: &Header, len: usize) -> Result<NonNull<T>> {
    if len == 0 {
        return Ok(NonNull::dangling());
    }
    let Some(data) = NonNull::new(header.data) else {
        let message = format!("the tensor has {len} elements, but its data is null");
        return refuse(ErrorKind::InvalidArgument, message);
    };
    let (offset, bytes) = (header.byte_offset, len * size_of::<T>());
    let address = isize::try_from(offset)
        .ok()
        .and_then(|offset| data.addr().checked_add(offset.unsigned_abs()))
        .filter(|address| address.checked_add(bytes).is_some());
    let Some(address) = address else {
        let message = format!("{bytes} bytes at {data:p} plus {offset} overflow an address");
        return refuse(ErrorKind::TooLarge, message);
    };
    let first = data.with_addr(address).cast::<T>();
    if !first.is_aligned() {
        let align = align_of::<T>();
        let message = format!("the tensor's data at {first:p} is not aligned to {align}");
        return refuse(ErrorKind::Misaligned, message);
    }
    Ok(first)
}

/// Whether the memory can be used with no registration of ours.
fn is_pinned<T>(device: &Device, tensor: &Description<T>, writes: bool) -> Result<bool> {
    let address = tensor.memory.as_ptr().expose_provenance();
    let bytes = tensor.memory.len() * size_of::<T>();
    if bytes == 0 {
        return Ok(true);
    }
    let cuda = device.enter()?;
    let region = device.backend().registry.find(address);
    let pin = cuda.pin_at(address, region.as_deref())?;
    match pin.filter(|pin| pin.holds(address, bytes)) {
        Some(pin) if writes && pin.read_only => {
            let message = format!("the tensor's memory at {address:#x} is registered read-only");
            refuse(ErrorKind::ReadOnly, message)
        }
        // A pin of shared memory belongs to another reader, who may drop it at any time.
        Some(_) => Ok(tensor.claims_pinned || region.is_none_or(|region| !region.shared)),
        None if tensor.claims_pinned => {
            let message = format!(
                "the tensor says kDLCUDAHost, but its {bytes} bytes at {address:#x} do not lie in \
                 one range that is pinned for {device:?}"
            );
            Err(Error::new(ErrorKind::NotPinned, message).with_bytes(bytes))
        }
        None => Ok(false),
    }
}
