use std::alloc::Layout;
use std::mem::MaybeUninit;

use bytemuck::Zeroable;

use super::flags::require_known;
use super::{AllocFlags, Allocation, PinnedBuf, layout_of};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};

/// Allocates `len` zeroed elements of pinned memory, usable from every device.
///
/// On Linux, free memory is an estimate that counts the page cache as free and leaves out hugetlb
/// mappings. `CUDA_PINNED_AVAILABLE_MEMORY` replaces it. A call that runs out of memory releases
/// the buffers of dropped transfers that have finished, which can stall, and tries once more.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let mut samples = cuda_pinned::alloc::<f32>(&gpu, 1024)?;
/// samples[0] = 1.0;
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Errors
/// [`ErrorKind::TooLarge`] if the size overflows. [`ErrorKind::OutOfMemory`], before any page is
/// touched, if it is beyond free memory or the cgroup's limit.
pub fn alloc<T: Zeroable + Copy>(device: &Device, len: usize) -> Result<PinnedBuf<T>> {
    AllocOptions::new().alloc(device, len)
}

/// How a [`PinnedBuf`] is made.
///
/// By default it is portable, and made of the process's own pages: huge ones where they fit, on
/// the GPU's NUMA node unless the thread has a policy of its own, touched by several threads and
/// registered once.
///
/// ```
/// use cuda_pinned::{AllocFlags, AllocOptions};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let options = AllocOptions::new().flags(AllocFlags::PORTABLE | AllocFlags::WRITE_COMBINED);
/// let frame = options.alloc::<u8>(&gpu, 1920 * 1080)?;
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct AllocOptions {
    pub(crate) flags: AllocFlags,
    pub(crate) numa_node: Option<u32>,
    pub(crate) huge_pages: bool,
    pub(crate) threads: Option<usize>,
    pub(crate) driver_allocated: bool,
    pub(crate) align: usize,
    pub(crate) shared_across_fork: bool,
    /// A forked child finds zeroes in place of a copy. Only for memory that no child can reach.
    pub(crate) wipe_on_fork: bool,
}

impl Default for AllocOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl AllocOptions {
    /// The defaults.
    pub const fn new() -> Self {
        Self {
            flags: AllocFlags::PORTABLE,
            numa_node: None,
            huge_pages: true,
            threads: None,
            driver_allocated: false,
            align: 1,
            shared_across_fork: false,
            wipe_on_fork: false,
        }
    }

    /// Replaces the flags, so include `PORTABLE` to keep it. Write-combined memory comes from
    /// `cudaHostAlloc`.
    pub fn flags(self, flags: AllocFlags) -> Self {
        Self { flags, ..self }
    }

    /// Places the pages on this node instead of the GPU's. A node that does not exist is an error
    /// when allocating; one that is full spills over. `cudaHostAlloc` memory is not placed.
    pub fn numa_node(self, node: u32) -> Self {
        Self {
            numa_node: Some(node),
            ..self
        }
    }

    /// Whether to ask for huge pages.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// How many threads fault the pages in, the caller included. It is kept within 1 to 256.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads.clamp(1, crate::os::THREAD_LIMIT)),
            ..self
        }
    }

    /// Whether to use `cudaHostAlloc`. That is slower, and its memory is shared with forked
    /// children and dies with the context.
    /// A system that cannot register memory always uses it.
    pub fn driver_allocated(self, driver_allocated: bool) -> Self {
        Self {
            driver_allocated,
            ..self
        }
    }

    /// Whether forked children share the memory, as they do `cudaHostAlloc`'s. By default `fork`
    /// copies every live buffer at once, which takes about a second for each GiB.
    ///
    /// A child must leave such buffers alone, since the parent may write or reuse them. It may
    /// drop them. The pages are huge from Linux 6.1 on; before that they take longer to get.
    pub fn shared_across_fork(self, shared_across_fork: bool) -> Self {
        Self {
            shared_across_fork,
            ..self
        }
    }

    /// Aligns the buffer to at least this many bytes. It must be a power of two.
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// `len` zeroed elements.
    ///
    /// # Errors
    /// As [`alloc`], and [`ErrorKind::InvalidArgument`] for a bad option.
    pub fn alloc<T: Zeroable + Copy>(&self, device: &Device, len: usize) -> Result<PinnedBuf<T>> {
        // SAFETY: an allocation is zeroed, and zeroes are a valid `T`.
        Ok(unsafe { self.zero_bytes(device, len)?.assume_init() })
    }

    /// A copy of `values`.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_from_slice<T: Copy>(&self, device: &Device, values: &[T]) -> Result<PinnedBuf<T>> {
        Ok(self
            .zero_bytes(device, values.len())?
            .init_from_slice(device, values))
    }

    /// `len` elements, of which element `i` is `value(i)`.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_from_fn<T: Copy>(
        &self,
        device: &Device,
        len: usize,
        value: impl FnMut(usize) -> T,
    ) -> Result<PinnedBuf<T>> {
        Ok(self.zero_bytes(device, len)?.init_from_fn(value))
    }

    /// Refuses unknown flags, and a node that this machine lacks.
    pub(crate) fn check(&self) -> Result<()> {
        require_known(self.flags)?;
        if let Some(node) = self
            .numa_node
            .filter(|&node| crate::os::node_is_absent(node))
        {
            let message = format!("this machine has no NUMA node {node}");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        Ok(())
    }

    /// Whether the memory is the process's own, registered, and not from `cudaHostAlloc`.
    pub(crate) fn uses_own_pages(&self, device: &Device) -> bool {
        let write_combined = self.flags.contains(AllocFlags::WRITE_COMBINED);
        device.properties().can_register && !self.driver_allocated && !write_combined
    }

    pub(crate) fn aligned(&self, layout: Layout) -> Result<Layout> {
        layout.align_to(self.align).map_err(|_| {
            let message = format!("cannot align to {}: use a smaller power of two", self.align);
            Error::new(ErrorKind::InvalidArgument, message)
        })
    }

    fn zero_bytes<T: Copy>(
        &self,
        device: &Device,
        len: usize,
    ) -> Result<PinnedBuf<MaybeUninit<T>>> {
        let layout = self.aligned(layout_of::<T>(len)?)?;
        if layout.size() == 0 {
            return Ok(PinnedBuf::without_memory(len));
        }
        let allocation = device.with_reclaiming(|| Allocation::new(device, layout, self))?;
        // SAFETY: the allocation is new, and has the layout of `len` elements.
        Ok(unsafe { PinnedBuf::from_memory(allocation.address(), len, Box::new(allocation)) })
    }
}
