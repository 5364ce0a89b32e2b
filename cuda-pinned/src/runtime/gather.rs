//! The batch copy, and the interface of `kernels/gather.cu`.

use super::{RawStream, Status};

/// The tiles of a piece are counted from the start of the host line that it begins in.
pub(crate) const LINE: usize = 128;
/// What one warp copies in one turn.
pub(crate) const TILE: usize = 2048;
pub(crate) const TINY_TABLE: usize = 16;
pub(crate) const SMALL_TABLE: usize = 128;
pub(crate) const LARGE_TABLE: usize = 1360;
#[cfg(any(test, feature = "sim", feature = "__tuning"))]
pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const LANES: u32 = 32;

/// One piece, as the kernel reads it. It is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Entry {
    /// Where the device sees the host memory.
    pub host: u64,
    pub device: u64,
    pub bytes: u32,
    /// The tiles of this piece and of all before it.
    pub tiles_end: u32,
}

/// Part of [`Runtime`](super::Runtime), under the same terms.
pub(crate) trait BatchCalls {
    fn has_batch_copy(&self) -> bool;
    /// `cuMemcpyBatchAsync`. The three lists are of one length, and name pinned memory by the
    /// address at which the device sees it.
    unsafe fn copy_batch(
        &self,
        to: &mut [u64],
        from: &mut [u64],
        bytes: &mut [usize],
        stream: RawStream,
    ) -> Status;
}

#[test]
fn the_kernel_has_the_same_constants_and_layout() {
    let (source, ptx) = (
        include_str!("../../kernels/gather.cu"),
        include_str!("../../kernels/gather.ptx"),
    );
    for (name, value) in [
        ("LINE", LINE),
        ("TILE", TILE),
        ("MAX_THREADS", MAX_THREADS as usize),
        ("LANES", LANES as usize),
    ] {
        assert!(source.contains(&format!("u32 {name} = {value};")), "{name}");
    }
    for (name, entries) in [
        ("tiny", TINY_TABLE),
        ("small", SMALL_TABLE),
        ("large", LARGE_TABLE),
    ] {
        let bytes = entries * size_of::<Entry>();
        assert!(ptx.contains(&format!("gather_{name}_param_0[{bytes}]")));
    }
}
