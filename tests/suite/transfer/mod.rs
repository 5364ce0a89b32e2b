//! Streams, events, and memory in flight.

pub mod events;
pub mod failures;
pub mod futures;
pub mod graphs;
pub mod lending;
pub mod owned;
pub mod per_thread;
pub mod raw_events;
pub mod releasing;
pub mod scopes;
mod sides;
pub mod stream_ordered;
