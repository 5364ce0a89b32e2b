use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use super::flags::require_known;
use super::pin::Pin;
use super::pinned_buf::impl_slice;
use super::stable::is_shared;
use super::{Exclusive, RegisterFlags, StableMemory};
use crate::device::Device;
use crate::error::{Failed, Result};
use crate::os::{self, Claim};
use crate::trace::impl_debug;

/// Pins the memory of `owner` where it is, for every device.
///
/// Linux can loop for ever when it pins a huge page of a private file mapping read-only. So this
/// writes one byte of each 2 MiB back through `/proc/self/mem`, which leaves the file alone. Where
/// that is forbidden it fails with `Unsupported`: map the file shared instead.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let mut pinned = cuda_pinned::register(&gpu, vec![7u32; 1024])?;
/// pinned[0] = 8;
/// let vec = pinned.unregister()?;
/// assert_eq!(vec[..2], [8, 7]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Errors
/// [`CudaError::HostMemoryAlreadyRegistered`](crate::CudaError::HostMemoryAlreadyRegistered) if a
/// byte of it is registered, and [`ErrorKind::OutOfMemory`](crate::ErrorKind::OutOfMemory) if its
/// untouched pages would not fit. A mapping also fails if its file cannot supply every page. The
/// owner comes back.
pub fn register<O: StableMemory>(device: &Device, owner: O) -> Result<Registered<O>, Failed<O>> {
    register_with(device, owner, RegisterFlags::default())
}

/// As [`register`], with these flags alone: include `PORTABLE` to pin for every device. Shared
/// owners are read-only whatever the flags say.
///
/// # Errors
/// As [`register`].
pub fn register_with<O: StableMemory>(
    device: &Device,
    owner: O,
    flags: RegisterFlags,
) -> Result<Registered<O>, Failed<O>> {
    let mut registered = Registered::without_pin(device, owner);
    // SAFETY: by `StableMemory` the slice is valid and is shared only if it says so. It stays
    // mapped until the owner is taken out, which follows the release of the pin.
    match unsafe { pin_slice(device, registered.memory, flags, is_shared::<O>()) } {
        Ok(pin) => {
            registered.pin = pin;
            Ok(registered)
        }
        Err(error) => Err(Failed::returning(error, registered.into_owner())),
    }
}

/// Registers a slice of the user's. `None` if it has no bytes.
///
/// # Safety
/// The slice stays mapped until the pin is released. If `shared`, nothing writes it. Otherwise it
/// may be written, and nothing else uses it.
pub(super) unsafe fn pin_slice<T>(
    device: &Device,
    memory: NonNull<[T]>,
    flags: RegisterFlags,
    shared: bool,
) -> Result<Option<Pin>> {
    require_known(flags)?;
    let (address, bytes) = (
        memory.as_ptr().expose_provenance(),
        memory.len() * size_of::<T>(),
    );
    if bytes == 0 {
        return Ok(None);
    }
    device.refuse_if_forked()?;
    device.with_reclaiming(|| {
        let _claim = Claim::for_mapped(address, bytes)?;
        if shared {
            // SAFETY: the slice is mapped, and nobody writes a shared one.
            unsafe { os::prepare_to_read(device.runtime(), address, bytes) }?;
        } else if flags.contains(RegisterFlags::READ_ONLY) {
            // A read-only pin may take a copy-on-write frame. The CPU's next write would then go
            // to a new one, which the GPU does not see.
            // SAFETY: the caller has the slice exclusively.
            unsafe { os::unshare(device.runtime(), address, bytes) }?;
        }
        // SAFETY: the caller keeps the slice mapped.
        unsafe { Pin::register(device, (address, bytes), flags, shared) }.map(Some)
    })
}

/// An owner whose memory is pinned in place, from [`register`]. It derefs to a slice.
///
/// The owner itself is out of reach until [`unregister`](Self::unregister), so it cannot grow or
/// move. Dropping unregisters the memory and then drops the owner, with the device's context
/// current.
pub struct Registered<O: StableMemory> {
    owner: NonNull<O>,
    memory: NonNull<[O::Item]>,
    pin: Option<Pin>,
    device: Device,
    owns: PhantomData<O>,
}

// SAFETY: it owns the owner and its elements. An owner that shares them is `Send` only if that
// is sound, as `Arc` is.
unsafe impl<O: StableMemory<Item: Send> + Send> Send for Registered<O> {}
// SAFETY: a shared reference gives out nothing but the elements.
unsafe impl<O: StableMemory<Item: Sync> + Sync> Sync for Registered<O> {}

impl<O: StableMemory> Registered<O> {
    /// Unpins the memory and gives the owner back. It can stall every CUDA call in the process
    /// until running kernels end.
    ///
    /// # Errors
    /// If CUDA refuses, the memory stays registered and `self` comes back.
    pub fn unregister(mut self) -> Result<O, Failed<Self>> {
        match self.unpin() {
            Ok(()) => Ok(self.into_owner()),
            Err(error) => Err(Failed::returning(error, self)),
        }
    }

    /// Holds `owner` and registers nothing, which is all that memory pinned by others needs.
    pub(crate) fn without_pin(device: &Device, owner: O) -> Self {
        // Behind a raw pointer, since moving a `Box` would invalidate pointers into its memory.
        let mut owner = NonNull::from(Box::leak(Box::new(owner)));
        // SAFETY: the box was just made, and nothing else points to it.
        let memory = unsafe { owner.as_mut() }.memory();
        Self {
            owner,
            memory,
            pin: None,
            device: device.clone(),
            owns: PhantomData,
        }
    }

    /// Whether this holds a pin that the runtime of `device` made.
    pub(crate) fn has_pin_for(&self, device: &Device) -> bool {
        self.pin.is_some() && std::sync::Arc::ptr_eq(self.device.backend(), device.backend())
    }

    pub(crate) fn as_raw_slice(&self) -> *const [O::Item] {
        self.memory.as_ptr()
    }

    #[cfg(feature = "cudarc")]
    pub(crate) fn is_read_only(&self) -> bool {
        is_shared::<O>() || self.pin.as_ref().is_some_and(Pin::is_read_only)
    }

    fn unpin(&mut self) -> Result<()> {
        if let Some(pin) = &self.pin {
            // SAFETY: work in flight owns or borrows `self`, and we have it exclusively.
            unsafe { pin.release() }?;
            self.pin = None;
        }
        Ok(())
    }

    fn into_owner(self) -> O {
        assert!(self.pin.is_none());
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither used nor dropped, so the device is moved out once.
        drop(unsafe { std::ptr::read(&raw const this.device) });
        // SAFETY: the pointer came from a box, and `Drop` will not free it again.
        *unsafe { Box::from_raw(this.owner.as_ptr()) }
    }
}

impl<O: StableMemory> Drop for Registered<O> {
    fn drop(&mut self) {
        match (self.unpin(), &self.pin) {
            (Err(error), Some(pin)) => pin.device().report(pin.bytes(), &error),
            _ => {
                // SAFETY: the pointer came from a box, and its memory is not pinned.
                let owner = unsafe { Box::from_raw(self.owner.as_ptr()) };
                self.device.drop_owner(owner);
            }
        }
    }
}

impl<O: StableMemory> Deref for Registered<O> {
    type Target = [O::Item];

    fn deref(&self) -> &[O::Item] {
        // SAFETY: the owner is alive and untouched, so by `StableMemory` the slice is valid.
        unsafe { self.memory.as_ref() }
    }
}

impl<O: StableMemory<Access = Exclusive>> DerefMut for Registered<O> {
    fn deref_mut(&mut self) -> &mut [O::Item] {
        // SAFETY: as in `deref`, and exclusive access allows writing.
        unsafe { self.memory.as_mut() }
    }
}

impl_slice!([O: StableMemory] Registered<O> => O::Item);
impl_slice!(mut [O: StableMemory<Access = Exclusive>] Registered<O> => O::Item);
impl_debug!([O: StableMemory] Registered<O>, |this|
    Registered { ptr: this.as_ptr(), len: this.len() });

impl<O: StableMemory> super::Owner for Registered<O> {
    fn leak(&self, _: super::Token) -> usize {
        size_of_val(&self[..])
    }
}
