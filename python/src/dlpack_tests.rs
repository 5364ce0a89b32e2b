//! The Rust library's DLPack export and import, for tests against real frameworks.

use std::ptr::NonNull;

use cuda_pinned::dlpack::{self, Abi, DataType, DeviceType, Element, Export, Tensor};
use cuda_pinned::image::{Image, Layout};
use cuda_pinned::{Device, DeviceBuf, PinnedBuf, Pool, Stream, register};
use half::{bf16, f16};
use num_complex::Complex;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::gpu::Gpu;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Rows of this many three-channel pixels need padding.
const IMAGE_WIDTH: usize = 5;

/// Calls `function` for the element type that NumPy knows as `name`.
macro_rules! for_type {
    ($name:expr, $function:ident $arguments:tt) => {
        for_type!($name, $function $arguments,
            "int8" i8, "int16" i16, "int32" i32, "int64" i64,
            "uint8" u8, "uint16" u16, "uint32" u32, "uint64" u64,
            "float16" f16, "bfloat16" bf16, "float32" f32, "float64" f64,
            "complex64" Complex<f32>, "complex128" Complex<f64>)
    };
    ($name:expr, $function:ident $arguments:tt, $($known:literal $type:ty),*) => {
        match $name {
            $($known => $function::<$type> $arguments,)*
            other => Err(format!("no element is named {other}").into()),
        }
    };
}

fn raise(error: Box<dyn std::error::Error>) -> PyErr {
    PyBufferError::new_err(format!("{error:?}"))
}

/// The tensor in `capsule`, unless it has none or it is taken.
///
/// # Safety
/// `capsule` is a live object, and the thread holds the GIL.
unsafe fn take(capsule: *mut ffi::PyObject) -> Option<Tensor> {
    // SAFETY: the name says which struct the capsule owns, and the new name passes that to us.
    unsafe {
        let holds = |abi: &Abi| ffi::PyCapsule_IsValid(capsule, abi.capsule_name().as_ptr()) != 0;
        let abi = [Abi::Versioned, Abi::Legacy].into_iter().find(holds)?;
        let managed = ffi::PyCapsule_GetPointer(capsule, abi.capsule_name().as_ptr());
        ffi::PyCapsule_SetName(capsule, abi.used_capsule_name().as_ptr());
        Some(Tensor::from_raw(NonNull::new(managed)?, abi))
    }
}

/// A capsule that deletes `tensor` unless a consumer takes it.
fn wrap(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
        // SAFETY: Python calls this with the capsule, under the GIL.
        drop(unsafe { take(capsule) });
    }
    let (name, managed) = (tensor.abi().capsule_name(), tensor.into_raw());
    // SAFETY: the name is static, and the call returns a new reference or null.
    unsafe {
        let capsule = ffi::PyCapsule_New(managed.as_ptr(), name.as_ptr(), Some(destroy));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

fn export<T: Element>(
    gpu: &Device,
    how: Export,
    owner: &str,
    bytes: &[u8],
) -> Result<(Tensor, usize)> {
    let values = bytemuck::pod_collect_to_vec::<u8, T>(bytes);
    let buffer = match owner {
        "buffer" => PinnedBuf::from_slice(gpu, &values)?,
        "pool" => {
            let pool = Pool::builder(gpu).limit(4 << 20).build()?;
            pool.alloc_from_slice(&values)?
        }
        "image" => {
            let height = values.len() / 3 / IMAGE_WIDTH;
            let mut image =
                Image::alloc(gpu, Layout::<[T; 3]>::aligned(gpu, IMAGE_WIDTH, height)?)?;
            for (row, values) in image.rows_mut().zip(values.chunks(3 * IMAGE_WIDTH)) {
                row.as_flattened_mut().copy_from_slice(values);
            }
            let address = image.as_bytes().as_ptr().addr();
            return Ok((how.image(gpu, image)?, address));
        }
        "registered" => {
            let address = values.as_ptr().addr();
            return Ok((how.buffer(gpu, register(gpu, values)?)?, address));
        }
        other => return Err(format!("no owner is named {other}").into()),
    };
    let address = buffer.as_ptr().addr();
    Ok((how.buffer(gpu, buffer)?, address))
}

fn export_mask(gpu: &Device, how: Export, bytes: &[u8]) -> Result<(Tensor, usize)> {
    let buffer = PinnedBuf::from_slice(gpu, bytes)?;
    let address = buffer.as_ptr().addr();
    Ok((how.buffer_as(gpu, buffer, DataType::BOOL)?, address))
}

/// A capsule with a pinned copy of `bytes`, and that copy's address.
#[pyfunction]
#[expect(
    clippy::too_many_arguments,
    reason = "one for each setting of an export"
)]
pub fn dlpack_export<'py>(
    py: Python<'py>,
    bytes: &[u8],
    element: &str,
    owner: &str,
    shape: Option<Vec<usize>>,
    strides: Option<Vec<usize>>,
    cuda_host: bool,
    versioned: bool,
) -> PyResult<(Bound<'py, PyAny>, usize)> {
    let (gpu, mut how) = (&Gpu::get(py, 0)?.device, Export::new());
    if cuda_host {
        how = how.device_type(DeviceType::CudaHost);
    }
    if !versioned {
        how = how.abi(Abi::Legacy);
    }
    if let Some(shape) = shape {
        how = how.shape(&shape);
    }
    if let Some(strides) = strides {
        how = how.strides(&strides);
    }
    let exported = match element {
        "bool" => export_mask(gpu, how, bytes),
        _ => for_type!(element, export(gpu, how, owner, bytes)),
    };
    let (tensor, address) = exported.map_err(raise)?;
    Ok((wrap(py, tensor)?, address))
}

/// An import's address and shape, and the bytes that went through the device.
type Seen = (usize, Vec<usize>, Vec<u8>);

fn copy<T: Element + Sync>(
    gpu: &Device,
    tensor: Tensor,
    bytes: &[u8],
    write: bool,
) -> Result<Seen> {
    let host = PinnedBuf::from_slice(gpu, &bytemuck::pod_collect_to_vec::<u8, T>(bytes))?;
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<T>::zeroed(gpu, host.len())?);
    if write {
        // SAFETY: the import ends within this call, during which the test leaves the array alone.
        let imported = unsafe { dlpack::import_mut::<T>(gpu, tensor) }?;
        let (address, shape) = (imported.as_ptr().addr(), imported.shape().to_vec());
        stream.upload(host, &dev)?.wait()?;
        stream.download(&dev, imported)?.wait()?;
        return Ok((address, shape, bytes.to_vec()));
    }
    // SAFETY: as above.
    let imported = unsafe { dlpack::import::<T>(gpu, tensor) }?;
    let (address, shape) = (imported.as_ptr().addr(), imported.shape().to_vec());
    stream.upload(imported, &dev)?.wait()?;
    let host = stream.download(&dev, host)?.wait()?;
    Ok((address, shape, bytemuck::cast_slice(&host).to_vec()))
}

/// Imports the tensor in `capsule`, and copies it through device memory: from `bytes` if `write`,
/// and otherwise into as many new ones.
#[pyfunction]
pub fn dlpack_copy(
    capsule: &Bound<'_, PyAny>,
    element: &str,
    bytes: &[u8],
    write: bool,
) -> PyResult<Seen> {
    let gpu = &Gpu::get(capsule.py(), 0)?.device;
    // SAFETY: `Bound` is a live object under the GIL.
    let tensor = unsafe { take(capsule.as_ptr()) };
    let tensor = tensor.ok_or_else(|| PyBufferError::new_err("the capsule holds no tensor"))?;
    for_type!(element, copy(gpu, tensor, bytes, write)).map_err(raise)
}
