//! What a long job tells the function that watches it.
#![forbid(unsafe_code)]

/// How far a job has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes, from the start, that an upload has enqueued, that a download has delivered, or
    /// that are pinned.
    pub done: u64,
    /// The size of the whole job.
    pub total: u64,
}
