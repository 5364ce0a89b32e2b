//! Tensors in Python capsules. The interpreter that loads this library supplies the functions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::NonNull;

use cuda_pinned::dlpack::{Abi, Tensor};

/// `PyObject *`.
pub type Object = *mut c_void;

unsafe extern "C" {
    fn PyCapsule_New(
        pointer: *mut c_void,
        name: *const c_char,
        destructor: unsafe extern "C" fn(Object),
    ) -> Object;
    fn PyCapsule_IsValid(capsule: Object, name: *const c_char) -> c_int;
    fn PyCapsule_GetPointer(capsule: Object, name: *const c_char) -> *mut c_void;
    fn PyCapsule_SetName(capsule: Object, name: *const c_char) -> c_int;
    fn PyErr_SetString(class: Object, message: *const c_char);
    static PyExc_BufferError: Object;
}

/// A capsule that deletes `tensor` unless a consumer takes it.
///
/// # Safety
/// The thread holds the GIL.
pub unsafe fn wrap(tensor: Tensor) -> Object {
    unsafe extern "C" fn destroy(capsule: Object) {
        // SAFETY: Python calls this with the capsule, under the GIL.
        drop(unsafe { take(capsule) });
    }
    let (abi, managed) = (tensor.abi(), tensor.into_raw());
    // SAFETY: the name is static, and the caller holds the GIL.
    let capsule = unsafe { PyCapsule_New(managed.as_ptr(), abi.capsule_name().as_ptr(), destroy) };
    if capsule.is_null() {
        // SAFETY: nothing took the tensor.
        drop(unsafe { Tensor::from_raw(managed, abi) });
    }
    capsule
}

/// The tensor in `capsule`, unless it has none or it is taken.
///
/// # Safety
/// `capsule` is a live object, and the thread holds the GIL.
pub unsafe fn take(capsule: Object) -> Option<Tensor> {
    // SAFETY: the name says which struct the capsule owns, and the new name passes that to us.
    unsafe {
        let holds = |abi: &Abi| PyCapsule_IsValid(capsule, abi.capsule_name().as_ptr()) != 0;
        let abi = [Abi::Versioned, Abi::Legacy].into_iter().find(holds)?;
        let managed = NonNull::new(PyCapsule_GetPointer(capsule, abi.capsule_name().as_ptr()))?;
        PyCapsule_SetName(capsule, abi.used_capsule_name().as_ptr());
        Some(Tensor::from_raw(managed, abi))
    }
}

/// Raises `BufferError` once the call returns to Python.
///
/// # Safety
/// The thread holds the GIL.
pub unsafe fn raise(message: &CStr) {
    // SAFETY: the class lives as long as the interpreter, which copies the message.
    unsafe { PyErr_SetString(PyExc_BufferError, message.as_ptr()) }
}
