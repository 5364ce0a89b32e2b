//! One pin: a range that the driver knows, and that the registry lists for as long.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::{AllocFlags, RegisterFlags};
use crate::device::{Change, Device, Parts, Region};
use crate::error::{CudaError, Error, Result};
use crate::os;
use crate::trace::event;

/// It has no `Drop`: whoever owns the memory must know whether [`release`](Self::release) worked.
pub(crate) struct Pin {
    device: Device,
    region: Arc<Region>,
    driver_allocated: bool,
}

impl Pin {
    /// `shared` says that others can read the memory without borrowing this pin, and that nobody
    /// may write it.
    ///
    /// # Safety
    /// The range stays mapped until `release` succeeds.
    pub unsafe fn register(
        device: &Device,
        (start, bytes): (usize, usize),
        mut flags: RegisterFlags,
        shared: bool,
    ) -> Result<Self> {
        let read_only = shared || flags.contains(RegisterFlags::READ_ONLY);
        let began = Instant::now();
        let cuda = device.enter()?;
        // Other threads may be about to read it, and must not find a pin that is half made.
        let leases = &device.backend().leases;
        let closed = shared.then(|| leases.close(start..start + bytes, Change::Coming));
        let mut register = |as_read_only| {
            flags.set(RegisterFlags::READ_ONLY, as_read_only);
            // SAFETY: the caller keeps the range mapped.
            cuda.call_for("cudaHostRegister", bytes, |rt| unsafe {
                rt.host_register(start, bytes, flags.bits())
            })
        };
        // The driver will not pin one page both ways, so its flag would lock out the range's
        // neighbours on the heap. It is kept for whole pages and for memory that needs it. The
        // registry refuses writes in any case.
        let may_flag = read_only && device.properties().can_register_read_only;
        let flagged = may_flag && (start | bytes).is_multiple_of(os::page_size());
        match register(flagged) {
            Err(error) if may_flag && !flagged && error.cuda() == Some(CudaError::InvalidValue) => {
                register(true)
            }
            registered => registered,
        }?;
        let region = Region {
            read_only,
            shared,
            ..region(
                device,
                start,
                bytes,
                flags.contains(RegisterFlags::PORTABLE),
            )
        };
        let pin = Self::list(device, region, false);
        drop((closed, cuda));
        Ok(pin.announced(began))
    }

    /// Registers one of `parts`, writable and portable.
    ///
    /// # Safety
    /// As [`register`](Self::register).
    pub unsafe fn register_part(
        device: &Device,
        (start, bytes): (usize, usize),
        parts: Parts,
    ) -> Result<Self> {
        let began = Instant::now();
        let cuda = device.enter()?;
        // SAFETY: the caller keeps the range mapped.
        cuda.call_for("cudaHostRegister", bytes, |rt| unsafe {
            rt.host_register(start, bytes, RegisterFlags::PORTABLE.bits())
        })?;
        drop(cuda);
        let region = Region {
            parts: (bytes < parts.bytes).then_some(parts),
            ..region(device, start, bytes, true)
        };
        Ok(Self::list(device, region, false).announced(began))
    }

    pub fn allocate(device: &Device, bytes: usize, flags: AllocFlags) -> Result<Self> {
        let began = Instant::now();
        let start = device.enter()?.call_for("cudaHostAlloc", bytes, |rt| {
            rt.host_alloc(bytes, flags.bits())
        })?;
        let region = region(device, start, bytes, flags.contains(AllocFlags::PORTABLE));
        Ok(Self::list(device, region, true).announced(began))
    }

    fn list(device: &Device, region: Region, driver_allocated: bool) -> Self {
        let region = Arc::new(region);
        device.backend().registry.insert(&region);
        Self {
            device: device.clone(),
            region,
            driver_allocated,
        }
    }

    fn announced(self, began: Instant) -> Self {
        event!(
            DEBUG,
            &self.device,
            "pinned",
            bytes = self.bytes(),
            driver_allocated = self.driver_allocated,
            seconds = began.elapsed().as_secs_f64()
        );
        self
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn start(&self) -> usize {
        self.region.start
    }

    pub fn bytes(&self) -> usize {
        self.region.bytes
    }

    #[cfg(feature = "cudarc")]
    pub fn is_read_only(&self) -> bool {
        self.region.read_only
    }

    /// If its context is lost, a portable pin is released through another open device. After a
    /// failure the range is still pinned, and this can be called again.
    ///
    /// # Safety
    /// No work in flight has borrowed the pin's owner, and after a success the pin is dropped.
    pub unsafe fn release(&self) -> Result<()> {
        let through_others = |error: Error| {
            if !error.ends_all_work() || !self.region.portable {
                return Err(error);
            }
            // SAFETY: the caller's promise, and `release_or` has waited for the pin's readers.
            let release = |other: &Device| unsafe { self.release_in(other) };
            self.device
                .through_a_survivor(release)
                .unwrap_or(Err(error))
        };
        // SAFETY: the caller's promise. A portable pin that one device releases is gone for all.
        unsafe { self.release_or(through_others) }
    }

    /// As [`release`](Self::release), for a registration of memory that cannot be leaked. If its
    /// context is lost the other devices let go of it, and the inner result is that loss.
    ///
    /// # Safety
    /// As `release`.
    pub unsafe fn release_everywhere(&self) -> Result<Result<()>> {
        let mut lost = Ok(());
        let through_others = |error: Error| {
            if !error.ends_all_work() {
                return Err(error);
            }
            lost = Err(error);
            // SAFETY: the registration is ours, and `release_or` has waited for its readers.
            unsafe { self.device.orphan(self.start(), self.bytes()) }
        };
        // SAFETY: the caller's promise, and `orphan` succeeds only if no live device has the range.
        unsafe { self.release_or(through_others) }.map(|()| lost)
    }

    /// `refused` gets the failure of the pin's own context, while no work can begin on the range.
    ///
    /// # Safety
    /// As [`release`](Self::release). If `refused` succeeds, no live device knows the range.
    unsafe fn release_or(&self, refused: impl FnOnce(Error) -> Result<()>) -> Result<()> {
        self.device
            .refuse_if_forked()
            .map_err(|error| error.with_bytes(self.bytes()))?;
        let (start, bytes, backend) = (self.start(), self.bytes(), self.device.backend());
        let vacate = || backend.leases.vacate(start..start + bytes);
        let vacated = self
            .region
            .shared
            .then(vacate)
            .transpose()
            .map_err(|error| error.with_bytes(bytes))?;
        // Unlisted first: once it is released, another thread may pin the same address.
        backend.registry.remove(&self.region);
        let began = Instant::now();
        // SAFETY: the caller and the wait show that nothing uses it.
        if let Err(error) = unsafe { self.release_in(&self.device) } {
            refused(error).inspect_err(|_| backend.registry.insert(&self.region))?;
        }
        drop(vacated);
        event!(
            DEBUG,
            &self.device,
            "released",
            bytes = bytes,
            seconds = began.elapsed().as_secs_f64()
        );
        Ok(())
    }

    /// # Safety
    /// No work uses the range, and the pin has not been released.
    unsafe fn release_in(&self, device: &Device) -> Result<()> {
        let (start, bytes, cuda) = (self.start(), self.bytes(), device.enter()?);
        if self.driver_allocated {
            // SAFETY: `allocate` made it, and the caller says that nothing uses it.
            return cuda.call_for("cudaFreeHost", bytes, |rt| unsafe { rt.host_free(start) });
        }
        // SAFETY: `register` made it, and the caller says that nothing uses it.
        match cuda.call_for("cudaHostUnregister", bytes, |rt| unsafe {
            rt.host_unregister(start)
        }) {
            // A reset of the context has done it already.
            Err(error) if error.cuda() == Some(CudaError::HostMemoryNotRegistered) => Ok(()),
            result => result,
        }
    }
}

fn region(device: &Device, start: usize, bytes: usize, portable: bool) -> Region {
    Region {
        start,
        bytes,
        ordinal: device.ordinal(),
        portable,
        read_only: false,
        device_address: OnceLock::new(),
        shared: false,
        parts: None,
    }
}
