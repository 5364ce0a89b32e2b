//! Many pieces, between many host buffers and many device views, in one call.
//!
//! A `cudaMemcpyAsync` for each small piece leaves PCIe idle most of the time. Here one kernel
//! reads or writes the pinned memory itself and moves them all. Large pieces use CUDA's own copies.
//!
//! ```
//! use cuda_pinned::gather::{Piece, Plan};
//! use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
//! # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
//! let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u8>::zeroed(&gpu, 6)?);
//! let hosts = vec![PinnedBuf::from_slice(&gpu, b"..ther")?, PinnedBuf::from_slice(&gpu, b"ga")?];
//! let plan = Plan::new([
//!     Piece::new(4).host(0, 2).device(0, 2),
//!     Piece::new(2).host(1, 0).device(0, 0),
//! ]);
//! let hosts = stream.upload_pieces(hosts, [&dev], &plan)?.wait()?; // or `.await`
//!
//! let mut word = [0; 6];
//! stream.scope(|s| s.download(&dev, &mut word))?;
//! assert_eq!(&word, b"gather");
//! # Ok::<(), cuda_pinned::Error>(())
//! ```
//!
//! The calls are [`Stream::upload_pieces`](crate::Stream::upload_pieces),
//! [`Stream::download_pieces`](crate::Stream::download_pieces), and those of the same names on
//! [`Scope`](crate::Scope). For views and graphs there is
//! [`Stream::enqueue_upload_pieces`](crate::Stream::enqueue_upload_pieces).

mod calls;
mod check;
mod enqueue;
mod kernel;
mod options;
mod piece;
mod plan;
mod relay;
mod route;
mod run;
mod seams;
mod table;

pub(crate) use check::any_overlap;
pub(crate) use kernel::launch_kernel;
pub use kernel::load_kernel;
pub use options::Method;
pub use piece::Piece;
pub use plan::{Pieces, Plan};
pub(crate) use table::Located;
