//! A ring that producers fill in place.

use std::alloc::Layout;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytemuck::Pod;

use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{AllocOptions, PinnedBuf, Token, layout_of};
use crate::os::{SMALL_PAGE, backoff::Backoff};
use crate::pool::Pool;
use crate::runtime::Direction;
use crate::sync::unpoisoned;
use crate::trace::impl_debug;
use crate::transfer::{DeviceDestination, Event, Stream, Transfer, Upload};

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
    pool: Pool,
    slots: usize,
    /// The size of a slot's elements, and its alignment.
    slot: Layout,
    last: Last,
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
        let too_large = || {
            let message = format!("{slots} slots of {slot_len} elements overflow a size");
            Error::new(ErrorKind::TooLarge, message)
        };
        let slot = options
            .aligned(slot)?
            .align_to(SMALL_PAGE)
            .map_err(|_| too_large())?;
        let bytes = slot.pad_to_align().size().checked_mul(slots);
        let all = bytes.and_then(|bytes| Layout::from_size_align(bytes, slot.align()).ok());
        Ok(Self {
            pool: Pool::fixed(device, all.ok_or_else(too_large)?, options)?,
            slots,
            slot,
            last: Last::default(),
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
        // It polls, since a pool's waiters hear of a finished copy only within a millisecond.
        let (mut backoff, count) = (Backoff::new(), self.slots);
        loop {
            match self
                .pool
                .request(self.slot.size())
                .align(self.slot.align())
                .now()
            {
                Ok(room) => {
                    return Ok(Slot {
                        bytes: room.dirty(),
                        last: self.last.clone(),
                        element: PhantomData,
                    });
                }
                Err(error) if error.kind() != ErrorKind::PoolFull => return Err(error),
                Err(_) if self.pool.lost_blocks() == count => {
                    let last = unpoisoned(self.last.lock()).clone();
                    last.map_or(Ok(()), |last| last?.wait())?;
                    let message = format!("all {count} slots were leaked, since CUDA failed");
                    return Err(Error::new(ErrorKind::Cuda, message));
                }
                Err(_) => {}
            }
            if backoff.waited() >= timeout {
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
            pool: self.pool.clone(),
            last: self.last.clone(),
            ..*self
        }
    }
}

impl_debug!([T] Ring<T>, |this| "Ring({} slots of {} elements)", this.slots, this.slot.size() / size_of::<T>());

/// One slot of a [`Ring`]. It derefs to a slice, and goes back to the ring if it is dropped.
pub struct Slot<T> {
    bytes: PinnedBuf<u8>,
    last: Last,
    element: PhantomData<T>,
}

/// A ring's latest upload that kept its slot. It has the cause if every slot is lost.
type Last = Arc<Mutex<Option<Result<Event>>>>;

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
        let (wanted, len) = (destination.elements(Token(())), self.len());
        let started = Transfer::start(stream, self.bytes, |submission, bytes| {
            let Some(filled) = bytemuck::cast_slice::<u8, T>(bytes).get(..wanted) else {
                let message = format!(
                    "the device side has {wanted} elements and the slot {len}; slice the device side"
                );
                return Err(Error::new(ErrorKind::OutOfBounds, message));
            };
            // SAFETY: the transfer owns the slot until the copy has ended.
            unsafe { submission.copy_slice(Direction::Up, filled, destination) }
        });
        let sent = match started.map_err(Failed::into_parts) {
            Ok(upload) => Ok(Upload::as_ref(&upload).clone()),
            Err((error, Some(bytes))) => {
                return Err(Failed::returning(error, Self { bytes, ..self }));
            }
            Err((error, None)) => Err(error),
        };
        let _earlier = unpoisoned(self.last.lock()).replace(sent.clone());
        sent.map_err(Failed::leaked)
    }
}

impl<T: Pod> Deref for Slot<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.bytes)
    }
}

impl<T: Pod> DerefMut for Slot<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.bytes)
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

impl_debug!([T] Slot<T>, |this| "Slot({} elements)", this.bytes.len() / size_of::<T>());
