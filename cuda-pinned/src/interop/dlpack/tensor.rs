//! The owner of one managed tensor, whoever produced it.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use super::abi::{Header, Legacy, READ_ONLY, VERSION, Versioned};
use super::{Abi, DataType};
use crate::error::{Error, ErrorKind, Result};

/// An owned DLPack tensor. Dropping it calls its deleter.
#[derive(Debug)]
#[must_use = "dropping a tensor deletes it"]
pub struct Tensor {
    managed: NonNull<c_void>,
    abi: Abi,
}

// SAFETY: `from_raw` requires a deleter that may run on any thread.
unsafe impl Send for Tensor {}
// SAFETY: a shared reference only reads the struct, which nothing changes.
unsafe impl Sync for Tensor {}

impl Tensor {
    /// Takes over a tensor. Its fields are checked when it is imported.
    ///
    /// # Safety
    /// `managed` points to the struct that `abi` names. It and the arrays that it points to stay
    /// readable and unchanged until its deleter is called. The deleter may be called on any
    /// thread, and nothing else calls it: rename a Python capsule to
    /// [`Abi::used_capsule_name`] first.
    pub unsafe fn from_raw(managed: NonNull<c_void>, abi: Abi) -> Self {
        Self { managed, abi }
    }

    /// Gives the tensor up. Whoever gets the pointer calls its deleter once, or passes it to
    /// [`from_raw`](Self::from_raw).
    #[must_use = "the tensor leaks unless its deleter is called"]
    pub fn into_raw(self) -> NonNull<c_void> {
        ManuallyDrop::new(self).managed
    }

    /// Which struct this is.
    pub fn abi(&self) -> Abi {
        self.abi
    }

    /// The type of the elements, for choosing what to import it as.
    ///
    /// # Errors
    /// [`ErrorKind::Unsupported`] if its major version is not 1.
    pub fn data_type(&self) -> Result<DataType> {
        Ok(self.header()?.0.data_type)
    }

    /// The description, and whether the tensor is marked read-only.
    pub(super) fn header(&self) -> Result<(Header, bool)> {
        let managed = self.managed.as_ptr();
        if self.abi == Abi::Legacy {
            // SAFETY: by `from_raw` this is a live legacy struct.
            return Ok((unsafe { (*managed.cast::<Legacy>()).header }, false));
        }
        let managed = managed.cast::<Versioned>();
        // SAFETY: by `from_raw` this is a live versioned struct, and each starts with its version.
        let version = unsafe { (*managed).version };
        if version.major != VERSION.major {
            let message = format!(
                "the tensor is of DLPack {}.{}; ask its producer for a version {}.x",
                version.major, version.minor, VERSION.major
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        // SAFETY: under this major version the struct has these fields.
        Ok(unsafe { ((*managed).header, (*managed).flags & READ_ONLY != 0) })
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let managed = self.managed.as_ptr();
        // SAFETY: the struct is live, every version keeps its deleter in this place, and by
        // `from_raw` the one call to it is ours.
        unsafe {
            let deleter = match self.abi {
                Abi::Versioned => (*managed.cast::<Versioned>()).deleter,
                Abi::Legacy => (*managed.cast::<Legacy>()).deleter,
            };
            if let Some(deleter) = deleter {
                deleter(managed);
            }
        }
    }
}
