//! What bridge.py calls through `ctypes.PyDLL`: under the GIL, and with errors as exceptions.
#![cfg(target_os = "linux")]

mod capsule;

use std::ffi::{CStr, CString, c_char};
use std::sync::OnceLock;
use std::{ptr, slice};

use capsule::Object;
use cuda_pinned::dlpack::{self, Abi, DataType, DeviceType, Element, Export, Tensor};
use cuda_pinned::image::{Image, Layout};
use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, DeviceBuf, MemoryKind, PinnedBuf, Pool, Stream, register};
use half::{bf16, f16};
use num_complex::Complex;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Rows of this many three-channel pixels need padding.
const IMAGE_WIDTH: usize = 5;

static DEVICE: OnceLock<Device> = OnceLock::new();

fn device() -> Result<&'static Device> {
    Ok(DEVICE.get().ok_or("no device is open")?)
}

/// # Safety
/// The thread holds the GIL.
unsafe fn or_raise<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    let raise = |error| {
        let message = CString::new(format!("{error:?}")).unwrap_or_default();
        // SAFETY: the caller holds the GIL.
        unsafe { capsule::raise(&message) }
    };
    work().map_err(raise).ok()
}

/// Calls `function` for the element type that NumPy knows as `name`.
macro_rules! for_type {
    ($name:expr, $function:ident($($argument:expr),*)) => {
        match $name.to_str()? {
            "int8" => $function::<i8>($($argument),*),
            "int16" => $function::<i16>($($argument),*),
            "int32" => $function::<i32>($($argument),*),
            "int64" => $function::<i64>($($argument),*),
            "uint8" => $function::<u8>($($argument),*),
            "uint16" => $function::<u16>($($argument),*),
            "uint32" => $function::<u32>($($argument),*),
            "uint64" => $function::<u64>($($argument),*),
            "float16" => $function::<f16>($($argument),*),
            "bfloat16" => $function::<bf16>($($argument),*),
            "float32" => $function::<f32>($($argument),*),
            "float64" => $function::<f64>($($argument),*),
            "complex64" => $function::<Complex<f32>>($($argument),*),
            "complex128" => $function::<Complex<f64>>($($argument),*),
            other => Err(format!("no element is named {other}").into()),
        }
    };
}

/// Opens GPU 0, or a simulator.
///
/// # Safety
/// The thread holds the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bridge_open(gpu: bool) {
    let open = || {
        let device = if gpu {
            Device::open(0)
        } else {
            Sim::new().device(0)
        }?;
        Ok(DEVICE.set(device).map_err(|_| "a device is open")?)
    };
    // SAFETY: the caller holds the GIL.
    unsafe { or_raise(open) };
}

/// Whether `address` is pinned, once every deleted export has been released.
///
/// # Safety
/// The thread holds the GIL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bridge_is_pinned(address: *const u8) -> bool {
    let ask = || {
        device()?.reclaim();
        Ok(cuda_pinned::query(device()?, address)?.kind == MemoryKind::Pinned)
    };
    // SAFETY: the caller holds the GIL.
    unsafe { or_raise(ask) }.unwrap_or(false)
}

/// A Python sequence.
#[derive(Debug)]
#[repr(C)]
pub struct Span<T> {
    start: *mut T,
    len: usize,
}

impl<T> Span<T> {
    /// # Safety
    /// `start` is null or starts `len` values that nothing else uses.
    unsafe fn get(&mut self) -> Option<&mut [T]> {
        // SAFETY: the caller vouches for the values.
        (!self.start.is_null()).then(|| unsafe { slice::from_raw_parts_mut(self.start, self.len) })
    }
}

/// What to export. `address` is filled in.
#[derive(Debug)]
#[repr(C)]
pub struct Request {
    element: *const c_char,
    owner: *const c_char,
    bytes: Span<u8>,
    shape: Span<usize>,
    strides: Span<usize>,
    cuda_host: bool,
    versioned: bool,
    address: usize,
}

fn export<T: Element>(how: Export, owner: &CStr, bytes: &[u8]) -> Result<(Tensor, usize)> {
    let (gpu, values) = (device()?, bytemuck::pod_collect_to_vec::<u8, T>(bytes));
    let buffer = match owner.to_str()? {
        "buffer" => PinnedBuf::from_slice(gpu, &values)?,
        "pool" => {
            let mut buffer = Pool::builder(gpu)
                .limit(4 << 20)
                .build()?
                .alloc(values.len())?;
            buffer.copy_from_slice(&values);
            buffer
        }
        "image" => {
            let mut image = Image::alloc(
                gpu,
                Layout::<[T; 3]>::aligned(gpu, IMAGE_WIDTH, values.len() / 3 / IMAGE_WIDTH)?,
            )?;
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

fn export_mask(how: Export, bytes: &[u8]) -> Result<(Tensor, usize)> {
    let buffer = PinnedBuf::from_slice(device()?, bytes)?;
    let address = buffer.as_ptr().addr();
    Ok((how.buffer_as(device()?, buffer, DataType::BOOL)?, address))
}

/// A capsule with a pinned copy of the request's bytes.
///
/// # Safety
/// The thread holds the GIL, and the request's pointers are valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bridge_export(request: &mut Request) -> Object {
    let mut how = Export::new();
    if request.cuda_host {
        how = how.device_type(DeviceType::CudaHost);
    }
    if !request.versioned {
        how = how.abi(Abi::Legacy);
    }
    // SAFETY: the caller vouches for the GIL and the pointers.
    unsafe {
        if let Some(shape) = request.shape.get() {
            how = how.shape(shape);
        }
        if let Some(strides) = request.strides.get() {
            how = how.strides(strides);
        }
        let (element, owner) = (
            CStr::from_ptr(request.element),
            CStr::from_ptr(request.owner),
        );
        let bytes = request.bytes.get().unwrap_or_default();
        let exported = or_raise(|| match element.to_bytes() {
            b"bool" => export_mask(how, bytes),
            _ => for_type!(element, export(how, owner, bytes)),
        });
        exported.map_or(ptr::null_mut(), |(tensor, address)| {
            request.address = address;
            capsule::wrap(tensor)
        })
    }
}

/// What an import saw.
#[derive(Debug)]
#[repr(C)]
pub struct Seen {
    address: usize,
    ndim: usize,
    shape: [usize; 64],
}

impl Seen {
    fn note<T>(&mut self, elements: &[T], shape: &[usize]) {
        (self.address, self.ndim) = (elements.as_ptr().addr(), shape.len());
        self.shape[..shape.len()].copy_from_slice(shape);
    }
}

/// # Safety
/// Nothing else uses the tensor's memory during the call.
unsafe fn copy<T: Element + Sync>(
    tensor: Tensor,
    bytes: &mut [u8],
    write: bool,
    seen: &mut Seen,
) -> Result {
    let (gpu, len) = (device()?, bytes.len() / size_of::<T>());
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::<T>::zeroed(gpu, len)?);
    let host = PinnedBuf::from_slice(gpu, &bytemuck::pod_collect_to_vec::<u8, T>(bytes))?;
    if write {
        // SAFETY: the import ends within this call.
        let imported = unsafe { dlpack::import_mut::<T>(gpu, tensor) }?;
        seen.note(&imported, imported.shape());
        stream.upload(host, &dev)?.wait()?;
        stream.download(&dev, imported)?.wait()?;
    } else {
        // SAFETY: the import ends within this call.
        let imported = unsafe { dlpack::import::<T>(gpu, tensor) }?;
        seen.note(&imported, imported.shape());
        stream.upload(imported, &dev)?.wait()?;
        bytes.copy_from_slice(bytemuck::cast_slice(&stream.download(&dev, host)?.wait()?));
    }
    Ok(())
}

/// Imports the tensor in `capsule`, and copies it through device memory: from `bytes` if `write`,
/// and otherwise to them.
///
/// # Safety
/// The thread holds the GIL, the pointers are valid, and nothing else uses the tensor meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bridge_copy(
    capsule: Object,
    element: *const c_char,
    bytes: &mut Span<u8>,
    write: bool,
    seen: &mut Seen,
) {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        or_raise(|| {
            let tensor = capsule::take(capsule).ok_or("the capsule holds no tensor")?;
            let bytes = bytes.get().unwrap_or_default();
            for_type!(CStr::from_ptr(element), copy(tensor, bytes, write, seen))
        });
    }
}
