//! Streams, events, and the one mechanism that keeps memory alive and untouched until a stream
//! has passed.
//!
//! All work is enqueued through a [`Submission`]. Read [`lifecycle`] first: it shows the states
//! that the work goes through, and who owns the memory in each.

mod callback_thread;
mod completion;
mod device_alloc;
mod endpoints;
mod enqueue;
mod event;
mod foreign_event;
mod graph;
mod lend;
mod lifecycle;
mod overdue;
mod owned;
mod per_thread;
mod relay;
mod release;
mod scope;
mod scratch;
mod seams;
mod stream;
mod submission;
mod waits;

pub use endpoints::{DeviceDestination, DeviceSource, HostDestination, HostSource};
pub(crate) use endpoints::{impl_host, sealed};
pub use event::Event;
pub(crate) use lend::impl_lend;
pub use lend::{Lend, Loan};
#[cfg(feature = "dlpack")]
pub(crate) use lifecycle::Kept;
pub(crate) use lifecycle::{InFlight, Outcome, SubmitError};
pub use owned::{EventFuture, Opaque, Readable, Transfer, Upload};
#[cfg(feature = "sim")]
pub(crate) use release::reclaim;
pub(crate) use release::reclaim_for_pool;
pub use scope::Scope;
pub use stream::{Stream, WaitMode};
#[cfg(feature = "cudarc")]
pub(crate) use submission::Guard;
pub(crate) use submission::{Submission, require_equal_lengths};
pub(crate) use waits::{PoolWait, TaskWait};
