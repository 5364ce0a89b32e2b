//! Registering a borrowed slice for the length of a closure.

use std::ptr::NonNull;

use super::RegisterFlags;
use super::pin::Pin;
use super::registered::pin_slice;
use crate::device::Device;
use crate::error::{ErrorKind, Result, with_retries};
use crate::os;

/// Pins `slice`, read-only, while `work` runs.
///
/// # Errors
/// As [`register`](crate::register), and then `work` does not run. Also if the context is lost
/// by the time that `work` ends.
///
/// # Aborts
/// If a live context refuses to unregister the slice, since a borrow cannot be leaked. When the
/// context of `device` is lost, the other open devices are asked.
pub fn with_registered<T: Copy, R>(
    device: &Device,
    slice: &[T],
    flags: RegisterFlags,
    work: impl FnOnce(&[T]) -> R,
) -> Result<R> {
    // SAFETY: the borrow outlasts the pin, which `Borrow` releases on every way out.
    let pin = unsafe { pin_slice(device, NonNull::from(slice), flags, true) }?;
    Borrow(pin).around(|| work(slice))
}

/// Pins `slice` while `work` runs.
///
/// ```
/// use cuda_pinned::{DeviceBuf, RegisterFlags, Stream, with_registered_mut};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u32>::zeroed(&gpu, 100)?);
/// let mut values = [1; 100];
/// with_registered_mut(&gpu, &mut values, RegisterFlags::default(), |pinned| {
///     stream.scope(|s| s.download(&dev, pinned))
/// })??;
/// assert_eq!(values, [0; 100]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Errors
/// As [`with_registered`].
///
/// # Aborts
/// As [`with_registered`].
pub fn with_registered_mut<T: Copy, R>(
    device: &Device,
    slice: &mut [T],
    flags: RegisterFlags,
    work: impl FnOnce(&mut [T]) -> R,
) -> Result<R> {
    // SAFETY: the borrow is exclusive and outlasts the pin, which `Borrow` releases on every way
    // out. `work` gets a shorter borrow, so no outer scope can keep the slice in flight.
    let pin = unsafe { pin_slice(device, NonNull::from(&mut *slice), flags, false) }?;
    Borrow(pin).around(|| work(slice))
}

struct Borrow(Option<Pin>);

impl Borrow {
    fn around<R>(mut self, work: impl FnOnce() -> R) -> Result<R> {
        let result = work();
        self.end().map(|()| result)
    }

    fn end(&mut self) -> Result<()> {
        let Some(pin) = self.0.take() else {
            return Ok(());
        };
        // SAFETY: the closure has ended, and with it every scope that borrowed from it.
        match with_retries(|| unsafe { pin.release_everywhere() }) {
            Ok(released) => released,
            // No device reaches a child's copy of the memory.
            Err(error) if error.kind() == ErrorKind::Forked => Err(error),
            Err(error) => os::process::abort("borrowed memory cannot be unregistered", &error),
        }
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        _ = self.end();
    }
}
