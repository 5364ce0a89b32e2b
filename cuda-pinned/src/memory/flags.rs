#![forbid(unsafe_code)]

use crate::error::{Error, ErrorKind, Result};

bitflags::bitflags! {
    /// The flags of `cudaHostAlloc`. The default is `PORTABLE`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct AllocFlags: u32 {
        /// Pinned for every device, not just the one that pinned it.
        const PORTABLE = 1;
        /// Reachable from kernels. Under unified addressing all pinned memory is.
        const MAPPED = 2;
        /// Kept out of the CPU's caches: good to write and upload, and often slow to read.
        const WRITE_COMBINED = 4;
    }

    /// The flags of `cudaHostRegister`. The default is `PORTABLE`.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct RegisterFlags: u32 {
        /// Pinned for every device, not just the one that pinned it.
        const PORTABLE = 1;
        /// Reachable from kernels. Under unified addressing all pinned memory is.
        const MAPPED = 2;
        /// The GPU may not write it, so it cannot be the destination of a copy.
        const READ_ONLY = 8;
    }
}

impl Default for AllocFlags {
    fn default() -> Self {
        Self::PORTABLE
    }
}

impl Default for RegisterFlags {
    fn default() -> Self {
        Self::PORTABLE
    }
}

/// Safe calls pass on no flag whose meaning they do not know.
pub(super) fn require_known<F: bitflags::Flags<Bits = u32>>(flags: F) -> Result<()> {
    match flags.bits() & !F::all().bits() {
        0 => Ok(()),
        bits => Err(Error::new(
            ErrorKind::InvalidArgument,
            format!("unknown flags {bits:#x}"),
        )),
    }
}
