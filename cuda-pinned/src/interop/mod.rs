//! Adapters to other libraries, each behind the feature of its name.

#[cfg(feature = "bytes")]
mod bytes;
#[cfg(feature = "cudarc")]
mod cudarc;
#[cfg(feature = "dlpack")]
pub mod dlpack;
#[cfg(feature = "memmap2")]
mod memmap2;
