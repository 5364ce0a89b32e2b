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
//!
//! # Where to start
//!
//! | To | Use |
//! |---|---|
//! | Get pinned memory, or pin your own | [`alloc`], [`PinnedBuf`], [`register`] |
//! | Copy it while other work runs | [`Stream::upload`], [`Stream::scope`], [`Stream::lend`] |
//! | Reuse it within a limit | [`Pool`] |
//! | Move ordinary memory and files | [`Stager`], [`Ring`] |
//! | Move thousands of small pieces | [`gather`] |
//! | Copy or sample pitched images | [`image`] |
//! | Use another library's handles | [`Stream::from_raw`], [`DeviceView::from_raw`] |
//!
//! Memory in flight is owned by its transfer or borrowed by a scope that waits. A failed call hands
//! back what it was given, in a [`Failed`]. What cannot be shown to be finished is leaked, and
//! counted by [`Device::leaked_bytes`].
//!
//! # Features
//!
//! None is on by default, and then libcudart 12 or 13 is loaded at run time.
//!
//! | Feature | Gives |
//! |---|---|
//! | `sim` | The simulator, for tests without a GPU |
//! | `linked`, `static` | libcudart linked at build time |
//! | `cudarc`, `dlpack`, `bytes`, `memmap2` | Adapters for those |
//! | `half`, `num-complex` | Their types as elements |
//! | `tracing` | Events for pinning, releasing, growth and fallbacks |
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
    DeviceDestination, DeviceSource, Event, EventFuture, HostDestination, HostSource, Lend, Loan,
    Opaque, Readable, Scope, Stream, Transfer, Upload, WaitMode,
};
