#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

#[cfg(feature = "loaded")]
#[macro_use]
mod loaded;
#[cfg(feature = "loaded")]
mod search;

mod bindings;

pub use bindings::root::*;
pub use bindings::{v12, v13};
#[cfg(feature = "loaded")]
pub use loaded::{Api, Library, LoadError};

/// Whether this build links libcudart. If not, a program that calls one of the functions at the
/// crate's root compiles but does not link, unless the call is under `if LINKED`.
pub const LINKED: bool = cfg!(cuda_linked);
