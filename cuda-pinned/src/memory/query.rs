//! What kind of memory a pointer points to.
#![forbid(unsafe_code)]

use super::AllocFlags;
use crate::device::{Cuda, Device, Parts, Region};
use crate::error::{CudaError, Result};
use crate::runtime::Location;

/// The kinds of memory that CUDA tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary host memory, or an address that CUDA does not know.
    Pageable,
    /// Page-locked host memory, allocated or registered.
    Pinned,
    /// The memory of a GPU.
    Device,
    /// Managed memory, which migrates.
    Managed,
}

/// The answer of [`query`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PointerInfo {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// For pinned memory, the flags that `cudaHostGetFlags` gives, if any. Otherwise empty.
    pub flags: AllocFlags,
    /// Whether this library registered it read-only.
    pub read_only: bool,
    /// The address at which kernels reach it. `None` for pageable memory.
    pub device_address: Option<u64>,
    /// For device memory, the GPU that holds it.
    pub ordinal: Option<usize>,
}

/// Asks what `ptr` points to, whichever library it came from. The pointer is not followed.
///
/// ```
/// use cuda_pinned::{MemoryKind, query};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let pinned = cuda_pinned::alloc::<u8>(&gpu, 64)?;
/// assert_eq!(query(&gpu, pinned.as_ptr())?.kind, MemoryKind::Pinned);
/// assert_eq!(query(&gpu, [0u8; 64].as_ptr())?.kind, MemoryKind::Pageable);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Errors
/// If the context is lost.
pub fn query<T: ?Sized>(device: &Device, ptr: *const T) -> Result<PointerInfo> {
    let (cuda, address) = (device.enter()?, ptr.addr());
    let mut info = PointerInfo {
        kind: MemoryKind::Pageable,
        flags: AllocFlags::empty(),
        read_only: false,
        device_address: Some(address as u64),
        ordinal: None,
    };
    match cuda.locate(address)? {
        Location::Pageable => info.device_address = None,
        Location::Managed => info.kind = MemoryKind::Managed,
        Location::Device { ordinal } => {
            (info.kind, info.ordinal) = (MemoryKind::Device, Some(ordinal));
        }
        Location::Pinned { device_address } => {
            let flags = match cuda.call("cudaHostGetFlags", |rt| rt.host_flags(address)) {
                // CUDA promises an answer for what it allocated, and not for a registration.
                Err(error) if error.cuda() == Some(CudaError::InvalidValue) => 0,
                answer => answer?,
            };
            info.kind = MemoryKind::Pinned;
            info.flags = AllocFlags::from_bits_truncate(flags);
            info.read_only = device
                .backend()
                .registry
                .find(address)
                .is_some_and(|r| r.read_only);
            info.device_address = (device_address != 0).then_some(device_address as u64);
        }
    }
    Ok(info)
}

/// One whole pin, as one device sees it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pinned {
    pub start: usize,
    pub bytes: usize,
    pub device_start: usize,
    pub read_only: bool,
    /// The memory that this is one of several parts of.
    pub parts: Option<Parts>,
}

impl Pinned {
    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        address >= self.start && address + bytes <= self.start + self.bytes
    }

    /// Whether a range that starts in this pin ends in it, or in a later part of the same memory.
    pub fn holds_across_seams(&self, address: usize, bytes: usize) -> bool {
        self.holds(address, bytes) || self.parts.is_some_and(|parts| parts.holds(address, bytes))
    }

    /// Where kernels reach the host byte at `address`.
    pub fn device_address(&self, address: usize) -> usize {
        self.device_start + (address - self.start)
    }
}

impl Cuda<'_> {
    pub fn locate(&self, address: usize) -> Result<Location> {
        self.call("cudaPointerGetAttributes", |rt| rt.locate(address))
    }

    /// The pin that holds the byte at `address`, if this device can use it. `region` is what the
    /// registry has for that address.
    pub fn pin_at(&self, address: usize, region: Option<&Region>) -> Result<Option<Pinned>> {
        let own = region.filter(|region| region.ordinal == self.device().ordinal());
        if own.is_none() && region.is_some_and(|region| !region.portable) {
            return Ok(None);
        }
        let seen_at = match own.and_then(|own| Some((own.start, own.device_address.get()?))) {
            Some((start, device_start)) => device_start + (address - start),
            None => match self.locate(address)? {
                Location::Pinned { device_address } if device_address != 0 => device_address,
                _ => return Ok(None),
            },
        };
        let (start, bytes) = match region {
            Some(region) => (region.start, region.bytes),
            None => self.call("cuPointerGetAttribute", |rt| rt.extent(address))?,
        };
        // The driver gives the range in device addresses, which need not be the host's.
        if address.wrapping_sub(start) >= bytes {
            return Ok(None);
        }
        let device_start = seen_at - (address - start);
        if let Some(own) = own {
            _ = own.device_address.set(device_start);
        }
        let read_only = region.is_some_and(|region| region.read_only);
        Ok(Some(Pinned {
            start,
            bytes,
            device_start,
            read_only,
            parts: region.and_then(|region| region.parts),
        }))
    }
}
