//! Allocating and registering.

pub mod buffers;
pub mod chunks;
pub mod host_views;
#[cfg(target_os = "linux")]
pub mod pages;
pub mod raw_calls;
pub mod registration;
#[cfg(target_os = "linux")]
pub mod seams;
#[cfg(target_os = "linux")]
pub mod shared;
