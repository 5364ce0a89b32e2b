//! Fresh pinned memory: pages of our own, registered, or else the driver's.

use std::alloc::Layout;
use std::{io, mem};

use super::pin::Pin;
use super::{AllocFlags, AllocOptions, Owner, RegisterFlags, Release, Token};
use crate::device::Device;
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::os::{self, Claim, Pages};
use crate::trace::event;

/// `cudaHostAlloc` aligns at least as well as `cudaMalloc` is documented to.
const DRIVER_ALIGNMENT: usize = 256;

/// Whether the system rules out pages of our own, where the driver's may still be had.
fn is_forbidden(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Io)
        || matches!(
            error.cuda(),
            Some(CudaError::OperatingSystem | CudaError::NotPermitted)
        )
}

/// Zeroed, pinned memory in one registration. Dropping it releases it, or leaks and reports it.
pub(crate) struct Allocation {
    address: usize,
    bytes: usize,
    /// `None` once released.
    live: Option<(Pin, Option<Pages>)>,
}

impl Allocation {
    /// `layout` is not empty.
    pub fn new(device: &Device, layout: Layout, options: &AllocOptions) -> Result<Self> {
        device.refuse_if_forked()?;
        options.check()?;
        let _claim = Claim::new(layout.size())?;
        if options.uses_own_pages(device) {
            match Self::from_pages(device, layout, options) {
                Err(error) if is_forbidden(&error) => event!(
                    WARN,
                    device,
                    "falling back on cudaHostAlloc",
                    bytes = layout.size(),
                    error = error.to_string()
                ),
                result => return result,
            }
        }
        Self::from_driver(device, layout, options.flags)
    }

    /// Stands for pinned memory that something else owns. It releases nothing.
    pub fn kept_elsewhere(address: usize, bytes: usize) -> Self {
        Self {
            address,
            bytes,
            live: None,
        }
    }

    fn from_pages(device: &Device, layout: Layout, options: &AllocOptions) -> Result<Self> {
        let (runtime, bytes) = (device.runtime(), layout.size());
        let huge = options.huge_pages && bytes >= os::huge_page_size();
        let align = if huge {
            layout.align().max(os::huge_page_size())
        } else {
            layout.align()
        };
        let mut pages = Pages::map(runtime, bytes, align, options.shared_across_fork)?;
        let address = pages.address();
        // These are wishes. Where the system refuses, the memory is slower and just as right.
        let small_pages = |error: io::Error| {
            event!(
                INFO,
                device,
                "falling back on small pages",
                bytes = bytes,
                error = error.to_string()
            );
        };
        if huge {
            os::advise_huge(runtime, address, bytes).unwrap_or_else(small_pages);
        }
        if options.wipe_on_fork {
            // SAFETY: the option is set only for memory that no child can reach.
            _ = unsafe { pages.wipe_on_fork(runtime) };
        }
        let near_the_gpu = || device.numa_node().filter(|_| !os::has_memory_policy());
        if let Some(node) = options.numa_node.or_else(near_the_gpu)
            && let Err(error) = pages.prefer_node(runtime, node)
        {
            event!(
                INFO,
                device,
                "falling back on any NUMA node",
                bytes = bytes,
                error = error.to_string()
            );
        }
        if huge {
            // SAFETY: the mapping is new, and was aligned to a huge page above.
            unsafe { pages.make_huge(runtime, options.threads) }.unwrap_or_else(small_pages);
        }
        // The driver would fault the pages in on one thread, and stall all others meanwhile.
        // SAFETY: the mapping is new, writable and at least `bytes` long.
        unsafe { os::fault_in(runtime, address, bytes, options.threads) };
        let flags = RegisterFlags::from_bits_truncate(options.flags.bits());
        // SAFETY: `try_release` unmaps the pages only after the pin is released.
        let pin = unsafe { Pin::register(device, (address, bytes), flags, false) }?;
        Ok(Self {
            address,
            bytes,
            live: Some((pin, Some(pages))),
        })
    }

    fn from_driver(device: &Device, layout: Layout, flags: AllocFlags) -> Result<Self> {
        let bytes = layout.size();
        let slack = if layout.align() > DRIVER_ALIGNMENT {
            layout.align()
        } else {
            0
        };
        let pin = Pin::allocate(device, bytes + slack, flags)?;
        let address = pin.start().next_multiple_of(layout.align());
        let fits = address + bytes <= pin.start() + pin.bytes();
        let allocation = Self {
            address,
            bytes,
            live: Some((pin, None)),
        };
        if !fits {
            let message = format!(
                "cudaHostAlloc gave memory not aligned to {}",
                layout.align()
            );
            return Err(Error::new(ErrorKind::Misaligned, message));
        }
        // SAFETY: the range lies in the new allocation, which may hold an earlier owner's bytes.
        unsafe { os::zero(device.runtime(), address, bytes) };
        Ok(allocation)
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// `None` for the driver's memory.
    pub fn pages(&mut self) -> Option<&mut Pages> {
        self.live.as_mut()?.1.as_mut()
    }

    /// After a success the memory is gone. After a failure it is as it was.
    ///
    /// Whoever has made pointers from [`address`](Self::address) calls this, or drops the
    /// allocation, only once they are out of use.
    pub fn try_release(&mut self) -> Result<()> {
        if let Some((pin, _)) = &self.live {
            // SAFETY: work in flight owns or borrows the allocation, and we have it exclusively.
            unsafe { pin.release() }?;
            self.live = None;
        }
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Err(error) = self.try_release()
            && let Some((pin, pages)) = self.live.take()
        {
            // Unmapped while registered, the addresses would deliver stale bytes when reused.
            mem::forget(pages);
            pin.device().report(self.bytes, &error);
        }
    }
}

impl Owner for Allocation {
    fn leak(&self, _: Token) -> usize {
        self.bytes
    }
}

impl Release for Allocation {
    fn release(mut self: Box<Self>) -> Result<(), (Box<dyn Release>, Error)> {
        self.try_release()
            .map_err(|error| (self as Box<dyn Release>, error))
    }
}
