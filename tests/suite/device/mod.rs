//! Contexts, other libraries and the life of the process.

pub mod neighbours;
#[cfg(target_os = "linux")]
pub mod process;
