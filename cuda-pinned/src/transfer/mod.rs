//! Streams, events, and the one mechanism that keeps memory alive and untouched until a stream
//! has passed.
//!
//! All work is enqueued through a [`Submission`], which ends in an [`Event`] behind that work. An
//! owned [`Transfer`] holds the memory until the event, or parks it with [`completion`]; a
//! [`Scope`] borrows the memory and waits for the event.

mod completion;
mod device_alloc;
mod endpoints;
mod event;
mod lend;
#[cfg(all(test, loom))]
mod models;
mod owned;
mod parking;
mod scope;
mod stream;
mod submission;

pub(crate) use endpoints::sealed;
pub use endpoints::{DeviceDestination, DeviceSource, HostDestination, HostSource};
pub use event::Event;
pub(crate) use event::Outcome;
pub use lend::{Lend, Loan};
pub use owned::{EventFuture, Opaque, Readable, Transfer, Upload};
#[cfg(feature = "sim")]
pub(crate) use parking::reclaim;
pub(crate) use parking::{PoolWatch, reclaim_for_pool};
pub use scope::Scope;
pub use stream::{Stream, WaitMode};
#[cfg(feature = "cudarc")]
pub(crate) use submission::Guard;
pub(crate) use submission::{InFlight, Stopped, Submission, require_equal_lengths};
