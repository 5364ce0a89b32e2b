//! DLPack, against a producer and a consumer written in Rust. python/tests has the real ones.

pub mod export;
pub mod import;
#[cfg(target_os = "linux")]
pub mod process;
mod producer;
