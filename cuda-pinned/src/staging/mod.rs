//! Ordinary memory and files to and from the GPU, through blocks of a small pinned pool.
//!
//! The calling thread leads a job: it cuts the pieces into chunks and makes every CUDA call, in
//! order and on the caller's stream. Each chunk's block goes to or from the GPU as an ordinary
//! owned transfer. Workers only fill and empty blocks, many to a chunk, so they never contend for
//! the driver's lock.

mod blocks;
mod builder;
mod chunk;
mod copy;
mod download;
mod faults;
mod file;
mod futures;
mod jobs;
mod list;
mod owned;
mod pace;
mod pipeline;
mod resources;
mod ring;
mod rows;
mod send;
mod single;
mod source;
mod stager;
pub(crate) mod steps;
mod tally;
mod tasks;
mod tuning;
mod upload;

pub use crate::progress::Progress;
pub use builder::StagerBuilder;
pub use futures::Staging;
pub use jobs::{DownloadJob, UploadJob};
pub use ring::{Ring, Slot};
pub use stager::Stager;
