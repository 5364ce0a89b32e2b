//! Contexts, other libraries and the life of the process.

#[cfg(target_os = "linux")]
pub mod forks;
pub mod neighbours;
#[cfg(target_os = "linux")]
pub mod process;
