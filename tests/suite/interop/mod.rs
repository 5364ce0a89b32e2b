//! DLPack and the optional adapters, each against the other side.

#[cfg(feature = "interop")]
pub mod bytes;
#[cfg(feature = "interop")]
pub mod cudarc;
#[cfg(feature = "interop")]
pub mod cudarc_graphs;
#[cfg(feature = "interop")]
pub mod cudarc_per_thread;
pub mod dlpack;
#[cfg(feature = "interop")]
pub mod mappings;
#[cfg(feature = "interop")]
pub mod numbers;
#[cfg(feature = "interop")]
pub mod tracing;
