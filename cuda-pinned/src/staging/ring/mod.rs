//! A ring that producers fill in place.

mod slots;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};

use bytemuck::Pod;
use slots::{Slots, TakenSlot};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{AllocOptions, layout_of};
use crate::os::{SMALL_PAGE, backoff::Backoff};
use crate::runtime::Direction;
use crate::trace::impl_debug;
use crate::transfer::sealed::Token;
use crate::transfer::{DeviceDestination, Event, Stream, Submission};

/// Pinned slots that a decoder or a reader fills in place, so that nothing is copied on the host.
///
/// Clones share the slots, and any thread can take one. When all are being filled or sent,
/// [`acquire`](Self::acquire) waits, which holds producers to the pace of the GPU.
///
/// ```
/// use cuda_pinned::{DeviceBuf, Ring, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u16>::zeroed(&gpu, 2500)?);
/// let ring = Ring::<u16>::new(&gpu, 2, 1000)?;
/// for start in (0..2500).step_by(1000) {
///     let len = (2500 - start).min(1000);
///     let mut slot = ring.acquire()?;
///     slot[..len].fill(7);
///     slot.upload(&stream, dev.slice(start..start + len)?)?;
/// }
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct Ring<T> {
    slots: Arc<Slots>,
    slot_len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Ring<T> {
    /// Pins `slots` slots of `slot_len` elements. Each starts on a page, as direct I/O needs.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the ring would hold no bytes, and otherwise as
    /// [`alloc`](crate::alloc).
    pub fn new(device: &Device, slots: usize, slot_len: usize) -> Result<Self> {
        Self::with_options(device, slots, slot_len, &AllocOptions::new())
    }

    /// As [`new`](Self::new), with memory that is made as `options` say. Their alignment is every
    /// slot's.
    ///
    /// # Errors
    /// As [`new`](Self::new), and [`ErrorKind::InvalidArgument`] for a bad option.
    pub fn with_options(
        device: &Device,
        slots: usize,
        slot_len: usize,
        options: &AllocOptions,
    ) -> Result<Self> {
        let slot = layout_of::<T>(slot_len)?;
        if slots == 0 || slot.size() == 0 {
            let message = format!(
                "a ring of {slots} slots of {} bytes holds nothing",
                slot.size()
            );
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let slot = options.aligned(slot)?.align_to(SMALL_PAGE).map_err(|_| {
            Error::new(
                ErrorKind::TooLarge,
                format!("a slot of {slot_len} elements is too large"),
            )
        })?;
        let slots = Slots::new(device, slots, slot, options)?;
        Ok(Self {
            slots,
            slot_len,
            element: PhantomData,
        })
    }

    /// Takes a slot, and waits for one if need be. It holds zeroes or earlier contents.
    ///
    /// # Errors
    /// In a forked child, or if every slot had to be leaked.
    pub fn acquire(&self) -> Result<Slot<T>> {
        self.acquire_timeout(Duration::MAX)
    }

    /// As [`acquire`](Self::acquire), waiting for at most `timeout`, which may be zero.
    ///
    /// # Errors
    /// As [`acquire`](Self::acquire), and [`ErrorKind::TimedOut`].
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Slot<T>> {
        let mut backoff = Backoff::new();
        loop {
            if let Some(taken) = self.slots.take()? {
                return Ok(Slot {
                    taken,
                    len: self.slot_len,
                    element: PhantomData,
                });
            }
            if backoff.waited() >= timeout {
                let count = self.slots.count();
                let message = format!("all {count} slots were still in use after {timeout:?}");
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
            backoff.wait();
        }
    }
}

impl<T> Clone for Ring<T> {
    fn clone(&self) -> Self {
        Self {
            slots: Arc::clone(&self.slots),
            ..*self
        }
    }
}

impl_debug!([T] Ring<T>, |this| "Ring({} slots of {} elements)", this.slots.count(), this.slot_len);

/// One slot of a [`Ring`]. It derefs to a slice, and goes back to the ring if it is dropped.
pub struct Slot<T> {
    taken: TakenSlot,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Slot<T> {
    /// Starts uploading as many leading elements as `destination` has, and returns the event at
    /// which that ends. The slot then goes back to the ring by itself.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`] if `destination` is longer than the slot, and otherwise as
    /// [`Stream::upload`]. The slot comes back with its contents.
    pub fn upload(
        self,
        stream: &Stream,
        destination: impl DeviceDestination<T>,
    ) -> Result<Event, Failed<Self>> {
        let mut submission = Submission::new(stream);
        let wanted = destination.elements(Token(()));
        let enqueued = match self.get(..wanted) {
            // SAFETY: below, the slot is kept until the copy has ended, or is lost.
            Some(filled) => unsafe { submission.copy_slice(Direction::Up, filled, destination) },
            None => {
                let message = format!(
                    "the device side has {wanted} elements and the slot {}; slice the device side",
                    self.len
                );
                Err(Error::new(ErrorKind::OutOfBounds, message))
            }
        };
        let Self {
            taken,
            len,
            element,
        } = self;
        match taken.submitted(submission.finish(enqueued)) {
            Ok((taken, in_flight)) => {
                let event = in_flight.event.clone();
                taken.free_after(event.clone());
                in_flight.detach();
                Ok(event)
            }
            Err((Some(taken), error)) => Err(Failed::returning(
                error,
                Self {
                    taken,
                    len,
                    element,
                },
            )),
            Err((None, error)) => Err(Failed::leaked(error)),
        }
    }
}

impl<T: Pod> Deref for Slot<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the slot has room for `len` aligned elements, and this ring has held nothing
        // but zeroes and `T`s.
        unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance(self.taken.address()), self.len)
        }
    }
}

impl<T: Pod> DerefMut for Slot<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        let elements = ptr::with_exposed_provenance_mut(self.taken.address());
        // SAFETY: as in `deref`, and a taken slot is in no one else's hands and not in flight.
        unsafe { slice::from_raw_parts_mut(elements, self.len) }
    }
}

impl<T: Pod> AsRef<[T]> for Slot<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Slot<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl_debug!([T] Slot<T>, |this| "Slot({} elements)", this.len);
