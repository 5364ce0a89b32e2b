//! The choice between the kernel, the batch call and a loop.
#![forbid(unsafe_code)]

use super::kernel;
use super::options::{MOST_BLOCKS, Method, Options};
use super::plan::PlanRef;
use crate::error::Result;
use crate::runtime::gather::{LANES, TILE};
use crate::runtime::kernels::Functions;
use crate::transfer::Submission;

/// From this mean size of a piece, the copy engines are used. `bench gather` on an H200 (PCIe 5),
/// kernel against batch call, up: 47.9 and 47.0 GB/s at 512 KiB, and 49.7 and 51.1 at 1 MiB.
const LARGE_PIECE: usize = 1 << 20;

impl PlanRef<'_> {
    /// Fills in what the user left open, for pieces that move between kernels, where the time to
    /// the last byte counts and the bandwidth does not. Elements have `size` bytes.
    pub(super) fn for_a_step(mut self, size: usize) -> Self {
        let (options, bytes) = (&mut self.options, self.pieces.elements.saturating_mul(size));
        if self.pieces.count == 1 && bytes < LARGE_PIECE {
            options.preferred.get_or_insert(Method::Kernel);
        }
        if options.threads == Options::default().threads {
            // A few tiles get a block each, so that no one multiprocessor has to fetch them all.
            let tiles = (bytes / TILE).saturating_add(self.pieces.count);
            let warps = tiles.div_ceil(options.max_blocks.unwrap_or(MOST_BLOCKS).max(1) as usize);
            options.threads = warps.clamp(1, (options.threads / LANES) as usize) as u32 * LANES;
        }
        self
    }
}

/// A method that is ready to run.
pub(super) enum Route {
    Kernel(Functions),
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
            && options.max_blocks != Some(0)
            && let Some(kernel) = kernel::available(submission)?
        {
            return Ok(Self::Kernel(kernel));
        }
        // CUDA cannot capture a batch.
        let batches = wanted != Method::Loop
            && !submission.is_recording()
            && submission.stream().takes_batches();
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
