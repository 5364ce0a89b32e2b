//! Safe CUDA pinned (page-locked) host memory.
//!
//! A GPU reads and writes pinned memory directly, so copies run at full PCIe bandwidth and overlap
//! with other work. Building needs no CUDA toolkit. Running needs NVIDIA's driver and libcudart 12
//! or 13: set `CUDA_PATH` if that is not found, and see [installing](manual::installing).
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
//! The [`manual`] has a page for each subject, with examples.
//!
//! | To | Use |
//! |---|---|
//! | Get pinned memory, or pin your own | [`alloc`], [`PinnedBuf`], [`register`] |
//! | [Overlap copies with kernels](manual::transfers#overlapping-copies-with-kernels) | [`Stream::upload`], [`Stream::scope`], [`Stream::lend`] |
//! | [Copy inside a CUDA graph](manual::graphs) | [`HostView`], [`Stream::enqueue_upload`] |
//! | Reuse it within a limit | [`Pool`] |
//! | [Share it between processes](manual::sharing) | [`SharedMemory`], [`SharedPool`] |
//! | Move ordinary memory, or [load a file](manual::staging#loading-a-file) | [`Stager`], [`Ring`] |
//! | [Await a copy of ordinary memory](manual::staging#in-async-code) | [`Stager::upload_async`] |
//! | Move thousands of small pieces | [`gather`] |
//! | Copy or sample pitched images | [`image`] |
//! | Use another library's handles | [`Stream::from_raw`], [`DeviceView::from_raw`] |
//!
//! A copy owns its buffer until the GPU has finished with it, or borrows it inside a scope that
//! waits; see [safety](manual::safety). A failed call hands back what it took, in a [`Failed`].
//!
//! # Features
//!
//! None is on by default, and then libcudart 12 or 13 is loaded at run time.
//!
//! | Feature | Gives |
//! |---|---|
//! | `sim` | The [simulator](manual::simulator), for tests without a GPU |
//! | `packed` | Lossless packing on the GPU, for data that is offloaded and brought back |
//! | `safetensors` | A [reader of checkpoints](manual::checkpoints): files, indexes and model folders |
//! | `linked`, `static` | libcudart linked at build time |
//! | `cudarc`, `dlpack`, `bytes`, `memmap2` | [Adapters](manual::interop) for those libraries |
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
mod kernels;
// Only rustdoc follows the `docs` symlink, so a checkout without symlinks still builds.
#[cfg(doc)]
pub mod manual;
mod memory;
mod os;
#[cfg(feature = "packed")]
pub mod packed;
mod pool;
mod progress;
pub mod raw;
mod runtime;
#[cfg(feature = "safetensors")]
pub mod safetensors;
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
    Access, AllocFlags, AllocOptions, AssumeValid, DeviceBuf, DeviceView, Exclusive, HostView,
    MemoryKind, PinJob, PinnedBuf, PointerInfo, RegisterFlags, Registered, Shared, SharedMemory,
    StableMemory, alloc, query, register, register_with, with_registered, with_registered_mut,
};
pub use pool::{
    Pool, PoolBuilder, PoolFuture, PoolRegion, PoolRequest, PoolStats, SharedPool, Unfilled,
};
pub use staging::{DownloadJob, Progress, Ring, Slot, Stager, StagerBuilder, Staging, UploadJob};
pub use transfer::{
    DeviceDestination, DeviceSource, Event, EventFuture, HostDestination, HostSource, Lend, Loan,
    Opaque, Readable, Scope, Stream, Transfer, Upload, WaitMode,
};

/// For the Python package, whose moves run beside those of [`Staging`]. It is not part of the API.
#[doc(hidden)]
pub mod __background {
    pub use crate::staging::steps::{Background, STEP, Steps};
}
