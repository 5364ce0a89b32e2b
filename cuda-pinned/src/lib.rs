//! Safe CUDA pinned (page-locked) host memory, and transfers at the speed of the link.
//!
//! ```
//! use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
//!
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! # #[cfg(any())]
//! let gpu = cuda_pinned::Device::open(0)?;
//! let stream = Stream::new(&gpu)?;
//! let dev = DeviceBuf::<f64>::zeroed(&gpu, 1024)?;
//!
//! let host = PinnedBuf::from_fn(&gpu, 1024, |i| i as f64)?;
//! let mut host = stream.upload(host, &dev)?.wait()?; // or `.await`
//! host.fill(0.0);
//! stream.scope(|s| s.download(&dev, &mut host))?;
//! assert_eq!(host[1023], 1023.0);
//! # Ok::<(), cuda_pinned::Error>(())
//! ```
#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[cfg(doctest)]
mod compile_fail;
mod device;
mod error;
pub mod gather;
pub mod image;
mod interop;
mod memory;
mod os;
mod pool;
pub mod raw;
mod runtime;
#[cfg(feature = "sim")]
pub mod sim;
mod staging;
mod sync;
mod trace;
mod transfer;

pub use device::{Device, DeviceInfo, HostInfo};
pub use error::{CudaError, Error, ErrorKind, Failed, Result};
#[cfg(feature = "dlpack")]
pub use interop::dlpack;
pub use memory::{
    Access, AllocFlags, AllocOptions, AssumeValid, DeviceBuf, DeviceView, Exclusive, MemoryKind,
    PinnedBuf, PointerInfo, RegisterFlags, Registered, Shared, StableMemory, alloc, query,
    register, register_with, with_registered, with_registered_mut,
};
pub use pool::{Pool, PoolBuilder, PoolFuture, PoolRegion, PoolRequest, PoolStats, Unfilled};
pub use staging::{DownloadJob, Progress, Ring, Slot, Stager, StagerBuilder, UploadJob};
pub use transfer::{
    DeviceDestination, DeviceSource, Event, HostDestination, HostSource, Lend, Loan, Opaque,
    Readable, Scope, Stream, Transfer, Upload, WaitMode,
};
