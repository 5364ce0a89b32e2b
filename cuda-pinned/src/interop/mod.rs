//! Adapters to other libraries, each behind the feature of its name.

#[cfg(feature = "dlpack")]
pub mod dlpack;
