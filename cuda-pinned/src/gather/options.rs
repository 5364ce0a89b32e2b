//! The user's say in how pieces move.
#![forbid(unsafe_code)]

use crate::runtime::gather::LARGE_TABLE;

/// A way to move pieces. All give the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A kernel that reads or writes the pinned memory itself. The choice for small pieces.
    Kernel,
    /// CUDA's batch copy. The choice for large pieces; it needs a driver for CUDA 12.8, and a
    /// stream that is neither the legacy one nor capturing.
    Batch,
    /// A `cudaMemcpyAsync` for each piece. It always works, on memory that is not pinned too.
    Loop,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub preferred: Option<Method>,
    pub max_blocks: u32,
    pub threads: u32,
    pub per_launch: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            preferred: None,
            // `bench gather --set parts=tuning` on an H200 (PCIe 5), 4096 pieces of 4 KiB: 64 blocks
            // of 512 threads went up at 42.5 GB/s, 64 of 256 at 41.5 and 16 of 256 at 37.5, and 128
            // blocks gained nothing. Down, every grid gave 40 to 45.
            max_blocks: 64,
            threads: 512,
            // In the same run, tables of 128 went up at 33 GB/s.
            per_launch: LARGE_TABLE,
        }
    }
}
