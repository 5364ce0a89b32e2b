//! Loading and launching the library's own kernels.

use super::{Direction, RawStream, Status, gather};

/// A file in `kernels/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Module {
    Gather,
    #[cfg(feature = "packed")]
    Packed,
}

/// The `CUfunction`s of a loaded module. Only the runtime that gave them knows their order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Functions(pub [usize; 3]);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Arguments<'a> {
    /// From 1 to [`gather::LARGE_TABLE`] entries.
    Gather(&'a [gather::Entry]),
    /// For no more blocks than tiles, of `THREADS` threads each.
    #[cfg(feature = "packed")]
    Packed(&'a super::packed::Tiles),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Launch<'a> {
    pub arguments: Arguments<'a>,
    pub direction: Direction,
    pub blocks: u32,
    /// A multiple of [`gather::LANES`], up to `MAX_THREADS`.
    pub threads: u32,
}

/// Part of [`Runtime`](super::Runtime), under the same terms.
pub(crate) trait KernelCalls {
    /// `cuModuleLoadData` and `cuModuleGetFunction`. The module is never unloaded.
    fn load_module(&self, module: Module) -> Status<Functions>;
    /// `cuLaunchKernel`. The arguments are for this module, and are copied before it returns.
    unsafe fn launch(&self, module: Functions, launch: Launch<'_>, stream: RawStream) -> Status;
}
