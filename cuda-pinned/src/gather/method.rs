//! The choice between the kernel, the batch call and a loop.
#![forbid(unsafe_code)]

use super::kernel;
use super::pieces::Job;
use crate::error::Result;
use crate::runtime::gather::RawKernel;
use crate::transfer::Submission;

/// From this mean size of a piece, the copy engines are used. `bench gather` on an H200 (PCIe 5),
/// kernel against batch call, up: 47.9 and 47.0 GB/s at 512 KiB, and 49.7 and 51.1 at 1 MiB.
const LARGE_PIECE: usize = 1 << 20;

/// A way to move pieces. All give the same result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Method {
    /// A kernel that reads or writes the pinned memory itself. The choice for small pieces.
    Kernel,
    /// CUDA's batch copy. The choice for large pieces; it needs a driver for CUDA 12.8, and a
    /// stream other than the legacy one.
    Batch,
    /// A `cudaMemcpyAsync` for each piece. It always works, on memory that is not pinned too.
    Loop,
}

/// A method that is ready to run.
pub(super) enum Route {
    Kernel(RawKernel),
    Batch,
    Loop,
}

impl Route {
    /// For pieces of pinned memory, with elements of `size` bytes.
    pub fn choose(submission: &mut Submission<'_>, job: Job<'_>, size: usize) -> Result<Self> {
        let Job { pieces, options } = job;
        let wanted = options.preferred.unwrap_or_else(|| match pieces.count {
            0 | 1 => Method::Loop,
            count if pieces.elements.saturating_mul(size) / count < LARGE_PIECE => Method::Kernel,
            _ => Method::Batch,
        });
        if wanted == Method::Kernel
            && options.max_blocks > 0
            && let Some(kernel) = kernel::available(submission.cuda()?)?
        {
            return Ok(Self::Kernel(kernel));
        }
        let batches = wanted != Method::Loop && submission.stream().takes_batches();
        Ok(if batches { Self::Batch } else { Self::Loop })
    }

    pub fn method(&self) -> Method {
        match self {
            Self::Kernel(_) => Method::Kernel,
            Self::Batch => Method::Batch,
            Self::Loop => Method::Loop,
        }
    }
}
