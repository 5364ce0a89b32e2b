//! The user's say in how pieces move.
#![forbid(unsafe_code)]

use crate::runtime::gather::LARGE_TABLE;

/// A way to move pieces. All give the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A kernel, which reaches the pinned memory itself or by way of scratch. The choice for small
    /// pieces.
    Kernel,
    /// CUDA's batch copy. The choice for large pieces; it needs a driver for CUDA 12.8, and a
    /// stream that is neither the legacy one nor capturing.
    Batch,
    /// A `cudaMemcpyAsync` for each piece. It always works, on memory that is not pinned too.
    Loop,
}

/// `bench gather --set parts=tuning` on an H200 (PCIe 5), 4096 pieces of 4 KiB: 64 blocks of 512
/// threads went up at 42.5 GB/s, 64 of 256 at 41.5 and 16 of 256 at 37.5, and 128 blocks gained
/// nothing.
pub(super) const MOST_BLOCKS: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) struct Options {
    pub preferred: Option<Method>,
    /// The user's cap, which also keeps the pieces out of scratch.
    pub max_blocks: Option<u32>,
    pub threads: u32,
    pub per_launch: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            preferred: None,
            max_blocks: None,
            threads: 512,
            // In the run above, tables of 128 went up at 33 GB/s.
            per_launch: LARGE_TABLE,
        }
    }
}
