//! The choice between the kernel, the batch call and a loop.
#![forbid(unsafe_code)]

use super::kernel;
use super::options::Method;
use super::plan::PlanRef;
use crate::error::Result;
use crate::runtime::gather::RawKernel;
use crate::transfer::Submission;

/// From this mean size of a piece, the copy engines are used. `bench gather` on an H200 (PCIe 5),
/// kernel against batch call, up: 47.9 and 47.0 GB/s at 512 KiB, and 49.7 and 51.1 at 1 MiB.
const LARGE_PIECE: usize = 1 << 20;

/// A method that is ready to run.
pub(super) enum Route {
    Kernel(RawKernel),
    Batch,
    Loop,
}

impl Route {
    /// For pieces of pinned memory, with elements of `size` bytes.
    pub fn choose(submission: &mut Submission<'_>, plan: PlanRef<'_>, size: usize) -> Result<Self> {
        let PlanRef { pieces, options } = plan;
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
