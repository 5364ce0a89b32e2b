//! The optional adapters, each against the real other side.

pub mod bytes;
pub mod cudarc;
pub mod mappings;
pub mod numbers;
pub mod tracing;
