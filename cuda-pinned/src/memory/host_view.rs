//! Pinned memory that others may write at any time.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::ptr;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::device_view::{len_after_cast, require_aligned};
use super::owner::{Foreign, GivenUp, Owner, PoolId, Returnable, Token};
use super::{Exclusive, PinnedBuf, Registered, StableMemory, layout_of, within};
use crate::device::{Device, Parts};
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::os::{backoff::patiently, racy};
use crate::runtime::Location;
use crate::sync::unpoisoned;
use crate::trace::impl_debug;

/// A pinned range and its owner, kept alive by its views and by the work and graphs that use them.
pub(crate) struct HostMemory {
    bytes: usize,
    /// The mutex makes an owner that is `Send` shareable.
    owner: Mutex<Box<dyn Returnable>>,
    pool: Option<PoolId>,
    pub(super) shared: Option<Parts>,
}

impl Owner for HostMemory {
    fn leak(&self, token: Token) -> usize {
        patiently(|| self.owner.try_lock()).map_or(0, |owner| owner.leak(token))
    }

    fn pool(&self, _: Token) -> Option<PoolId> {
        self.pool
    }

    fn park(&mut self, token: Token) {
        unpoisoned(self.owner.get_mut()).park(token);
    }
}

impl<T: Pod> Owner for HostView<T> {
    fn leak(&self, token: Token) -> usize {
        self.memory.leak(token)
    }

    fn give_up(self, holds: &mut GivenUp<'_>) {
        holds.share(self.memory);
    }
}

/// A range of pinned host memory that others may write: a graph's replay, another process, or
/// transfers in flight. It keeps its owner alive, and cloning is cheap.
///
/// It is the twin of [`DeviceView`](crate::DeviceView). Safe code never gets a reference into it,
/// and copies in and out with [`write`](Self::write) and [`read`](Self::read). A copy that races
/// with another gives a mix of old and new bytes, which is why the elements are [`Pod`].
///
/// It is a source or a destination of owned transfers as a [`PinnedBuf`] is, in any number at once,
/// and it is what [`Stream::enqueue_upload`](crate::Stream::enqueue_upload) takes.
///
/// ```
/// use cuda_pinned::{DeviceBuf, HostView, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, 2)?);
/// let view: HostView<u32> = cuda_pinned::alloc(&gpu, 4)?.into();
/// let (front, back) = (view.slice(..2)?, view.slice(2..)?);
///
/// front.write(&[1, 2])?;
/// stream.enqueue_upload(&front, &dev)?;
/// stream.download(&dev, back)?.wait()?;
/// assert_eq!(view.to_vec(), [1, 2, 1, 2]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct HostView<T: Pod> {
    pub(crate) memory: Arc<HostMemory>,
    /// Its provenance is exposed. If there are no bytes, it need not be aligned.
    pub(super) address: usize,
    len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Pod> HostView<T> {
    /// # Safety
    /// `address` is aligned, has exposed provenance, and starts `len` elements that can be read and
    /// written for as long as `owner` lives. No reference points into them meanwhile.
    pub(super) unsafe fn from_owner(
        (address, len): (usize, usize),
        owner: impl Returnable + 'static,
        shared: Option<Parts>,
    ) -> Self {
        let memory = HostMemory {
            bytes: len * size_of::<T>(),
            pool: owner.pool(Token(())),
            owner: Mutex::new(Box::new(owner)),
            shared,
        };
        Self {
            memory: Arc::new(memory),
            address,
            len,
            element: PhantomData,
        }
    }

    fn part<U: Pod>(&self, offset: usize, len: usize) -> HostView<U> {
        HostView {
            memory: Arc::clone(&self.memory),
            address: self.address + offset,
            len,
            element: PhantomData,
        }
    }

    /// Wraps `len` elements that another library has pinned. `owner` is dropped once the last view,
    /// transfer and graph is gone: on any thread, with the device's context current.
    ///
    /// # Errors
    /// [`ErrorKind::NotPinned`] if the range does not start and end in memory that is pinned for
    /// this GPU, and [`ErrorKind::Misaligned`] if `ptr` is not aligned. The owner comes back.
    ///
    /// # Safety
    /// The whole range is initialized, can be read and written, and stays pinned for as long as
    /// `owner` lives, or for good if it is leaked. Other Rust code in this process that reaches it
    /// without a view keeps the rules of [`as_slice`](Self::as_slice) and
    /// [`as_mut_slice`](Self::as_mut_slice).
    pub unsafe fn from_raw<O: Send + 'static>(
        device: &Device,
        ptr: *mut T,
        len: usize,
        owner: O,
    ) -> Result<Self, Failed<O>> {
        let address = ptr.expose_provenance();
        if let Err(error) = Self::check_foreign(device, address, len) {
            return Err(Failed::returning(error, owner));
        }
        let foreign = Foreign {
            device: device.clone(),
            bytes: len * size_of::<T>(),
            value: Some(owner),
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { Self::from_owner((address, len), foreign, None) })
    }

    fn check_foreign(device: &Device, address: usize, len: usize) -> Result<()> {
        let bytes = layout_of::<T>(len)?.size();
        if bytes == 0 {
            return Ok(());
        }
        require_aligned::<T>(address)?;
        let cuda = device.enter()?;
        for at in [address, address.saturating_add(bytes - 1)] {
            let found = cuda.locate(at)?;
            if !matches!(found, Location::Pinned { .. }) {
                let message = format!(
                    "{at:#x} is not host memory that is pinned for {device:?}: it is {found:?}; \
                     register it first"
                );
                return Err(Error::new(ErrorKind::NotPinned, message).with_bytes(bytes));
            }
        }
        Ok(())
    }

    /// Gives back the [`PinnedBuf`], [`Registered`] or other owner that the view was made from.
    ///
    /// ```
    /// use cuda_pinned::{HostView, PinnedBuf};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let view = HostView::from(PinnedBuf::from_slice(&gpu, &[1u8, 2])?);
    /// view.slice(1..)?.write(&[3])?;
    /// let buffer: PinnedBuf<u8> = view.into_owner()?;
    /// assert_eq!(buffer[..], [1, 3]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the view is a part, if the owner is not an `O`, or if
    /// another view, a transfer or a graph still has the memory. The view comes back. An
    /// `enqueue_` copy releases it shortly after it has ended, or at once in [`Device::reclaim`].
    pub fn into_owner<O: 'static>(mut self) -> Result<O, Failed<Self>> {
        let is_whole = self.bytes() == self.memory.bytes;
        let owner = Arc::get_mut(&mut self.memory).map(|all| unpoisoned(all.owner.get_mut()));
        let message = match owner {
            _ if !is_whole => "the view is only a part of its owner's memory".into(),
            None => "another view, a transfer or a graph still has the memory".into(),
            Some(owner) => match owner.slot().downcast_mut().and_then(Option::<O>::take) {
                Some(owner) => return Ok(owner),
                None => format!("the view's owner is not a `{}`", std::any::type_name::<O>()),
            },
        };
        let error = Error::new(ErrorKind::InvalidArgument, message);
        Err(Failed::returning(error, self))
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }

    /// The first element, for other libraries. It is valid while any view of the memory lives.
    pub fn as_ptr(&self) -> *mut T {
        match self.bytes() {
            0 => ptr::dangling_mut(),
            _ => ptr::with_exposed_provenance_mut(self.address),
        }
    }

    pub(crate) fn as_raw_slice(&self) -> *mut [T] {
        ptr::slice_from_raw_parts_mut(self.as_ptr(), self.len)
    }

    /// The elements in place, without a copy.
    ///
    /// # Safety
    /// Nothing writes them while the slice lives: no view, transfer, graph or other process.
    pub unsafe fn as_slice(&self) -> &[T] {
        // SAFETY: the view keeps the elements alive, and the caller keeps them unwritten.
        unsafe { &*self.as_raw_slice() }
    }

    /// The elements in place, to be written without a copy.
    ///
    /// # Safety
    /// Nothing else reads or writes them while the slice lives: no view, transfer, graph or other
    /// process.
    pub unsafe fn as_mut_slice(&mut self) -> &mut [T] {
        // SAFETY: the view keeps the elements alive, and the caller keeps everyone else off them.
        unsafe { &mut *self.as_raw_slice() }
    }

    /// A view of part of this one.
    ///
    /// # Errors
    /// [`ErrorKind::OutOfBounds`].
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        Ok(self.part(range.start * size_of::<T>(), range.len()))
    }

    /// The same memory, as bytes.
    pub fn as_bytes(&self) -> HostView<u8> {
        self.part(0, self.bytes())
    }

    /// The same memory, as elements of another type.
    ///
    /// # Errors
    /// [`ErrorKind::Misaligned`] if the address or the size does not suit `U`.
    pub fn cast<U: Pod>(&self) -> Result<HostView<U>> {
        Ok(self.part(0, len_after_cast::<U>(self.address, self.bytes())?))
    }

    /// Copies `values` into the view. It does not wait for work that is using the view.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] unless `values` is as long as the view.
    pub fn write(&self, values: &[T]) -> Result<()> {
        self.require_len(values.len())?;
        let from = values.as_ptr().expose_provenance();
        // SAFETY: both sides are alive and equally long, and only such copies race on a view.
        unsafe { racy::copy(from, self.address, self.bytes()) };
        Ok(())
    }

    /// Copies the view into `values`. It does not wait for work that is writing the view.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] unless `values` is as long as the view.
    pub fn read(&self, values: &mut [T]) -> Result<()> {
        self.require_len(values.len())?;
        let to = values.as_mut_ptr().expose_provenance();
        // SAFETY: as in `write`, and any bytes are valid elements.
        unsafe { racy::copy(self.address, to, self.bytes()) };
        Ok(())
    }

    /// As [`read`](Self::read), into a new vector.
    pub fn to_vec(&self) -> Vec<T> {
        let mut values = Vec::<T>::with_capacity(self.len);
        let to = values.as_mut_ptr().expose_provenance();
        // SAFETY: as in `read`. The vector has room, and the copy writes every element.
        unsafe {
            racy::copy(self.address, to, self.bytes());
            values.set_len(self.len);
        }
        values
    }

    fn require_len(&self, len: usize) -> Result<()> {
        if len == self.len {
            return Ok(());
        }
        let message = format!(
            "the view has {} elements and the slice {len}; slice the longer one",
            self.len
        );
        Err(Error::new(ErrorKind::LengthMismatch, message))
    }
}

impl<T: Pod + Send> From<PinnedBuf<T>> for HostView<T> {
    fn from(mut buffer: PinnedBuf<T>) -> Self {
        let (address, len) = (buffer.as_mut_ptr().expose_provenance(), buffer.len());
        // SAFETY: the elements are the buffer's alone and stay put, and it is now out of reach.
        unsafe { Self::from_owner((address, len), Some(buffer), None) }
    }
}

impl<O> From<Registered<O>> for HostView<O::Item>
where
    O: StableMemory<Item: Pod + Send, Access = Exclusive> + Send + 'static,
{
    fn from(registered: Registered<O>) -> Self {
        let memory = registered.as_raw_slice();
        // SAFETY: the elements are the owner's alone and stay put, and it is now out of reach.
        unsafe {
            Self::from_owner(
                (memory.expose_provenance(), memory.len()),
                Some(registered),
                None,
            )
        }
    }
}

impl<T: Pod> Clone for HostView<T> {
    fn clone(&self) -> Self {
        self.part(0, self.len)
    }
}

impl_debug!([T: Pod] HostView<T>, |this| "HostView({} elements at {:#x})", this.len, this.address);
