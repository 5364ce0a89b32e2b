//! cudarc's contexts, streams and slices in our calls, and our buffers in its copies.
//!
//! Two habits of cudarc shape this code. Its calls make their context current and leave it so,
//! which changes nothing if they are made inside [`Device::enter`](crate::Device). And its guards
//! and destructors store an error in the context, where the next call finds it and does nothing.

mod adopt;
mod capture;
mod handles;
mod host;
mod lend;
mod ordering;
mod slices;
mod wait;
