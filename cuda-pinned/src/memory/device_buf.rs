use std::ops::Deref;
use std::sync::Arc;

use super::{Backing, DeviceMemory, DeviceView, GivenUp, Owner, layout_of};
use crate::device::Device;
use crate::error::{Failed, Result};
use crate::os::background;
use crate::trace::impl_debug;

/// Device allocations are aligned to at least this.
const DEVICE_ALIGNMENT: usize = 256;

/// The bytes to allocate so that `len` aligned elements fit. Zero if they take none.
pub(crate) fn padded_for_device<T>(len: usize) -> Result<usize> {
    let layout = layout_of::<T>(len)?;
    let over_aligned = layout.size() > 0 && layout.align() > DEVICE_ALIGNMENT;
    Ok(layout.size() + if over_aligned { layout.align() } else { 0 })
}

/// From `cudaMalloc`.
struct Plain(usize);

impl Backing for Plain {
    fn release(&mut self, device: &Device) -> Result<()> {
        // SAFETY: `cudaMalloc` gave this address, and no view or transfer is left.
        device.call("cudaFree", |rt| unsafe { rt.device_free(self.0) })
    }
}

/// An allocation of device memory. It derefs to its [`DeviceView`].
///
/// The memory is freed once the buffer and its views are gone and its transfers have ended.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let dev = cuda_pinned::DeviceBuf::<u32>::zeroed(&gpu, 100)?;
/// assert_eq!(dev.slice(10..20)?.as_bytes().len(), 40);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct DeviceBuf<T>(DeviceView<T>);

impl<T> DeviceBuf<T> {
    /// `backing` holds `bytes` at `base`, as [`padded_for_device`] counts them.
    pub(crate) fn from_backing(
        device: &Device,
        (base, bytes): (usize, usize),
        len: usize,
        backing: Option<Box<dyn Backing>>,
    ) -> Self {
        let memory = DeviceMemory {
            device: device.clone(),
            bytes,
            backing,
        };
        let address = base.next_multiple_of(align_of::<T>());
        Self(DeviceView::new(memory, address, len))
    }

    /// `cudaMalloc`. The contents are arbitrary, and `bytes` is not zero.
    pub(crate) fn allocate(device: &Device, bytes: usize, len: usize) -> Result<Self> {
        let base = device
            .enter()?
            .call_for("cudaMalloc", bytes, |rt| rt.device_alloc(bytes))?;
        Ok(Self::from_backing(
            device,
            (base, bytes),
            len,
            Some(Box::new(Plain(base))),
        ))
    }

    /// A view of the whole buffer that does not borrow it.
    pub fn view(&self) -> DeviceView<T> {
        self.0.clone()
    }

    /// Frees the memory, as dropping does. If a view or a transfer still has it, the last of those
    /// frees it instead.
    ///
    /// # Errors
    /// If CUDA refuses, the buffer comes back. Inside a destructor that the library runs in the
    /// background, this is a plain drop.
    pub fn free(mut self) -> Result<(), Failed<Self>> {
        if background::is_on() {
            return Ok(()); // The drop knows which streams are out of bounds there.
        }
        let released = Arc::get_mut(&mut self.0.hold.memory).map_or(Ok(()), DeviceMemory::release);
        released.map_err(|error| Failed::returning(error, self))
    }
}

impl<T> Deref for DeviceBuf<T> {
    type Target = DeviceView<T>;

    fn deref(&self) -> &DeviceView<T> {
        &self.0
    }
}

impl<T> From<DeviceBuf<T>> for DeviceView<T> {
    fn from(buffer: DeviceBuf<T>) -> Self {
        buffer.0
    }
}

impl_debug!([T] DeviceBuf<T>, |this| DeviceBuf(this.0));

/// The work that uses device memory has a hold of its own. So a view is dropped at once, and on its
/// user's thread, which stream-ordered memory needs.
impl<T> Owner for DeviceView<T> {
    fn give_up(self, _: &mut GivenUp<'_>) {}
}

impl<T> Owner for DeviceBuf<T> {
    fn give_up(self, _: &mut GivenUp<'_>) {}
}
