//! Reading a DLPack capsule without taking its tensor, so that the capsule stays the owner.

use std::slice;

use cuda_pinned::dlpack::{Abi, DataType};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, with which the legacy struct starts.
#[derive(Debug)]
#[repr(C)]
pub struct Header {
    data: usize,
    pub device: [i32; 2],
    ndim: i32,
    data_type: DataType,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context_and_deleter: [usize; 2],
    flags: u64,
    header: Header,
}

/// The capsule's description, and its flags if it is of a version that has them.
pub fn header(capsule: &Bound<'_, PyCapsule>) -> PyResult<(*mut Header, Option<u64>)> {
    if let Ok(legacy) = capsule.pointer_checked(Some(Abi::Legacy.capsule_name())) {
        return Ok((legacy.cast().as_ptr(), None));
    }
    let managed = capsule.pointer_checked(Some(Abi::Versioned.capsule_name()))?;
    let managed = managed.cast::<Versioned>().as_ptr();
    // SAFETY: the name says that this is a versioned tensor, whose version says what follows.
    unsafe {
        match (*managed).version {
            [1, _] => Ok((&raw mut (*managed).header, Some((*managed).flags))),
            [major, _] => Err(PyBufferError::new_err(format!(
                "DLPack {major} is not supported"
            ))),
        }
    }
}

/// The address, shape, strides, `(code, bits, lanes)` and flags.
type Description = (u64, Vec<i64>, Option<Vec<i64>>, (u8, u8, u16), Option<u64>);

#[pyfunction]
pub fn describe(capsule: &Bound<'_, PyCapsule>) -> PyResult<Description> {
    let (header, flags) = header(capsule)?;
    // SAFETY: the capsule keeps its tensor alive.
    let header = unsafe { &*header };
    let ndim = header.ndim as usize;
    let read = |values: *const i64| match ndim {
        0 => Some(Vec::new()),
        // SAFETY: in a DLPack tensor, an array that is there has `ndim` values.
        1..=64 if !values.is_null() => Some(unsafe { slice::from_raw_parts(values, ndim) }.into()),
        _ => None,
    };
    let shape = read(header.shape).filter(|shape| shape.iter().all(|&n| n >= 0));
    let shape = shape.ok_or_else(|| PyBufferError::new_err("the DLPack shape is not valid"))?;
    let (address, element) = (header.data as u64, header.data_type);
    Ok((
        address.wrapping_add(header.byte_offset),
        shape,
        read(header.strides),
        (element.code(), element.bits(), element.lanes()),
        flags,
    ))
}
