//! Ordinary memory and files to and from the GPU, through a ring of pinned slots.
//!
//! The calling thread leads a job: it cuts the pieces into chunks and makes every CUDA call, in
//! order and on the caller's stream. Workers only copy and read, many to a chunk. So they never
//! contend for the driver's lock, and a job that waits for its stream holds none of them.

mod builder;
mod chunk;
mod copy;
mod download;
mod file;
mod jobs;
mod list;
mod pipeline;
mod ring;
mod slots;
mod small;
mod stager;
mod tasks;
mod tuning;
mod upload;

pub use builder::StagerBuilder;
pub use jobs::{DownloadJob, Progress, UploadJob};
pub use ring::{Ring, Slot};
pub use stager::Stager;
