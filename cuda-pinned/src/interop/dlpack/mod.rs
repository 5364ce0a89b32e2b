//! Exchanging pinned memory with NumPy, PyTorch, JAX and others through
//! [DLPack](https://dmlc.github.io/dlpack/latest/), with no copy.
//!
//! [`Export`] turns a buffer into a [`Tensor`], and [`import`] and [`import_mut`] turn a tensor
//! into pinned memory. A tensor crosses to other code as a pointer to the C struct.
//!
//! ```
//! use cuda_pinned::dlpack::{self, Abi, Export, Tensor};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! let host = cuda_pinned::PinnedBuf::from_fn(&gpu, 6, |i| i as f32)?;
//! let pointer = Export::new().shape(&[2, 3]).buffer(&gpu, host)?.into_raw();
//!
//! // SAFETY: the pointer is a versioned tensor that nothing else owns or writes.
//! let matrix = unsafe { dlpack::import::<f32>(&gpu, Tensor::from_raw(pointer, Abi::Versioned)) }?;
//! assert_eq!((matrix.shape(), matrix[5]), (&[2, 3][..], 5.0));
//! # Ok::<(), cuda_pinned::Error>(())
//! ```

mod abi;
mod element;
mod export;
mod geometry;
mod image;
mod import;
mod imported;
mod tensor;

pub use abi::{Abi, DeviceType};
pub use element::{DataType, Element};
pub use export::Export;
pub use image::Pixel;
pub use import::{import, import_mut};
pub use imported::Imported;
pub use tensor::Tensor;
