use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::RangeBounds;
use std::sync::Mutex;

use bytemuck::Pod;

use super::device_memory::{Backing, DeviceMemory, ViewHold};
use super::{layout_of, within};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::runtime::Location;
use crate::trace::impl_debug;

/// Another library's memory, which its owner's destructor releases. The mutex is never locked:
/// it makes an owner that is `Send` shareable.
struct Foreign<O>(Option<Mutex<O>>);

impl<O: Send> Backing for Foreign<O> {
    fn release(&mut self, device: &Device) -> Result<()> {
        device.drop_owner(self.0.take());
        Ok(())
    }
}

/// A range of device memory, which keeps its allocation alive. Cloning is cheap.
///
/// A [`DeviceBuf`](crate::DeviceBuf) derefs to its whole view. Calls take views by shared
/// reference, so that an upload, a kernel and a download queue up with no wait between them.
/// Streams that are not ordered can race on device memory; the result is mixed bytes, which is
/// why downloads need [`Pod`] elements.
///
/// ```
/// use cuda_pinned::DeviceBuf;
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let arena = DeviceBuf::<u8>::zeroed(&gpu, 4096)?;
/// let weights = arena.slice(1024..2048)?.cast::<f32>()?;
/// drop(arena); // the view keeps the memory
/// assert_eq!(weights.len(), 256);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct DeviceView<T> {
    pub(crate) hold: ViewHold,
    address: usize,
    len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl<T> DeviceView<T> {
    pub(crate) fn new(memory: DeviceMemory, address: usize, len: usize) -> Self {
        Self {
            hold: ViewHold::new(memory),
            address,
            len,
            element: PhantomData,
        }
    }

    fn part<U>(&self, offset: usize, len: usize) -> DeviceView<U> {
        DeviceView {
            hold: self.hold.clone(),
            address: self.address + offset,
            len,
            element: PhantomData,
        }
    }

    /// Wraps `len` elements of another library's device memory. `owner` is dropped once the last
    /// view is gone and the last transfer has ended: on any thread, with the device's context current.
    ///
    /// # Errors
    /// [`ErrorKind::WrongDevice`] if the range does not start and end in this GPU's memory, and
    /// [`ErrorKind::Misaligned`] if `address` is not aligned for `T`. The owner comes back.
    ///
    /// # Safety
    /// The whole range can be read and written from the device's primary context for as long as
    /// `owner` lives, or for good if it is leaked. No Rust reference points into it. If it was
    /// allocated in stream order, the streams that use the view are ordered after that. Dropping
    /// `owner` enqueues nothing, such as a free, on a stream that ever captures a graph; for a
    /// cudarc slice, `DeviceBuf::from_cudarc` sees to that.
    pub unsafe fn from_raw<O: Send + 'static>(
        device: &Device,
        address: u64,
        len: usize,
        owner: O,
    ) -> Result<Self, Failed<O>> {
        let address = address as usize;
        let bytes = match Self::check_foreign(device, address, len) {
            Ok(bytes) => bytes,
            Err(error) => return Err(Failed::returning(error, owner)),
        };
        let memory = DeviceMemory {
            device: device.clone(),
            bytes,
            backing: Some(Box::new(Foreign(Some(Mutex::new(owner))))),
        };
        Ok(Self::new(memory, address, len))
    }

    fn check_foreign(device: &Device, address: usize, len: usize) -> Result<usize> {
        let bytes = layout_of::<T>(len)?.size();
        if bytes == 0 {
            return Ok(0);
        }
        require_aligned::<T>(address)?;
        let cuda = device.enter()?;
        for at in [address, address.saturating_add(bytes - 1)] {
            match cuda.locate(at)? {
                Location::Device { ordinal } if ordinal == device.ordinal() => {}
                Location::Managed => {}
                found => {
                    let message = format!("{at:#x} is not memory of {device:?}: it is {found:?}");
                    return Err(Error::new(ErrorKind::WrongDevice, message));
                }
            }
        }
        Ok(bytes)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds the memory.
    pub fn device(&self) -> &Device {
        &self.hold.memory.device
    }

    /// The device address, a `CUdeviceptr`. Keep a view until work that uses it has ended;
    /// [`Stream::lend`](crate::Stream::lend) does that for you.
    pub fn device_address(&self) -> u64 {
        self.address as u64
    }

    /// A view of part of this one.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(self.part(range.start * size_of::<T>(), range.len()))
    }

    /// The same memory, as bytes that may be padding, for work that a background thread ends.
    ///
    /// It holds the memory as work in flight does. Stream-ordered memory whose last view went in
    /// the background would stay until the next call on its stream.
    pub(crate) fn bytes_for_work(&self) -> DeviceView<MaybeUninit<u8>> {
        DeviceView {
            hold: self.hold.for_work(),
            address: self.address,
            len: self.len * size_of::<T>(),
            element: PhantomData,
        }
    }

    /// Allows downloads of elements that are not [`Pod`], such as another crate's types.
    ///
    /// # Safety
    /// Whenever a download from the result runs, the memory holds valid values of `T` that may be
    /// used on the thread that receives them, and nothing is writing it. A download that fails
    /// can leave torn elements, so its destination is not read until it has been overwritten.
    pub unsafe fn assume_valid(&self) -> AssumeValid<T> {
        AssumeValid(self.clone())
    }
}

impl<T: Pod> DeviceView<T> {
    /// The same memory, as bytes.
    pub fn as_bytes(&self) -> DeviceView<u8> {
        self.part(0, self.len * size_of::<T>())
    }

    /// The same memory, as elements of another type.
    ///
    /// # Errors
    /// [`ErrorKind::Misaligned`] if the address or the size does not suit `U`.
    pub fn cast<U: Pod>(&self) -> Result<DeviceView<U>> {
        let bytes = self.len * size_of::<T>();
        Ok(self.part(0, len_after_cast::<U>(self.address, bytes)?))
    }
}

/// How many elements of `U` the `bytes` at `address` are, if they suit that type.
pub(super) fn len_after_cast<U>(address: usize, bytes: usize) -> Result<usize> {
    let size = size_of::<U>();
    if !bytes.is_multiple_of(size) {
        let message = format!("{bytes} bytes are not a whole number of {size}-byte elements");
        return Err(Error::new(ErrorKind::Misaligned, message));
    }
    if bytes > 0 {
        require_aligned::<U>(address)?;
    }
    Ok(bytes.checked_div(size).unwrap_or(0))
}

pub(crate) fn require_aligned<T>(address: usize) -> Result<()> {
    if address.is_multiple_of(align_of::<T>()) {
        return Ok(());
    }
    let message = format!("{address:#x} is not aligned to {} bytes", align_of::<T>());
    Err(Error::new(ErrorKind::Misaligned, message))
}

impl<T> Clone for DeviceView<T> {
    fn clone(&self) -> Self {
        self.part(0, self.len)
    }
}

impl_debug!([T] DeviceView<T>, |this|
    "DeviceView({} elements at {:#x} on {:?})", this.len, this.address, this.device());

/// A view that can be downloaded whatever its elements, from [`DeviceView::assume_valid`].
pub struct AssumeValid<T>(DeviceView<T>);

impl<T> AssumeValid<T> {
    pub(crate) fn view(&self) -> &DeviceView<T> {
        &self.0
    }

    /// Part of this view, under the same promise.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }
}

impl<T> Clone for AssumeValid<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl_debug!([T] AssumeValid<T>, |this| AssumeValid(this.0));
