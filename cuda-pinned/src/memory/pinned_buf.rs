use std::borrow::{Borrow, BorrowMut};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::slice;

use super::chunks::Share;
use super::{AllocOptions, Release, forward_owner};
use crate::device::Device;
use crate::error::{Failed, Result};
use crate::os;
use crate::trace::impl_debug;

/// An owned buffer of pinned host memory. It derefs to a slice.
///
/// Get one from [`alloc`](crate::alloc), [`from_slice`](Self::from_slice),
/// [`from_fn`](Self::from_fn) or [`AllocOptions`]. It lies within one registration, so its
/// pointer works in any library's copy call.
///
/// Releasing pinned memory stalls every CUDA call in the process until running kernels end. Keep
/// buffers, or take them from a pool, instead of making one for each transfer.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let squares = cuda_pinned::PinnedBuf::from_fn(&gpu, 4, |i| i * i)?;
/// assert_eq!(squares[..], [0, 1, 4, 9]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Other libraries' copies
///
/// **A copy call that is harmless on a `Vec` can race on pinned memory.** An asynchronous copy has
/// usually finished with ordinary memory when the call returns. With pinned memory it returns at
/// once, and the GPU reads or writes later. A library that takes a plain slice and does not wait,
/// as cudarc's safe copies do, then lets you change, read or free the buffer while it is in use.
///
/// Use this library's copies, synchronize before the borrow ends, wrap the call in
/// [`Stream::lend`](crate::Stream::lend), or end with [`free_after`](Self::free_after). With the
/// `cudarc` feature, pass the buffer itself (`&mut buffer`, not `&mut buffer[..]`), and the copy
/// waits.
pub struct PinnedBuf<T> {
    ptr: NonNull<T>,
    len: usize,
    /// `None` for a buffer of no bytes.
    memory: Option<Box<dyn Release>>,
    owns: PhantomData<T>,
}

// SAFETY: the buffer owns its elements as a `Box<[T]>` does, and `Release` is `Send`.
unsafe impl<T: Send> Send for PinnedBuf<T> {}
// SAFETY: a shared buffer gives out nothing but `&[T]`.
unsafe impl<T: Sync> Sync for PinnedBuf<T> {}

impl<T: Copy> PinnedBuf<T> {
    /// A pinned copy of `values`.
    ///
    /// # Errors
    /// As [`alloc`](crate::alloc).
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        AllocOptions::new().alloc_from_slice(device, values)
    }

    /// A buffer whose element `i` is `value(i)`.
    ///
    /// # Errors
    /// As [`alloc`](crate::alloc).
    pub fn from_fn(device: &Device, len: usize, value: impl FnMut(usize) -> T) -> Result<Self> {
        AllocOptions::new().alloc_from_fn(device, len, value)
    }
}

impl<T> PinnedBuf<T> {
    /// Releases the memory, or returns it to its pool. Dropping does the same, and reports a
    /// failure to [`Device::on_drop_error`].
    ///
    /// # Errors
    /// If CUDA refuses, the buffer comes back whole.
    pub fn free(mut self) -> Result<(), Failed<Self>> {
        let Some(memory) = self.memory.take() else {
            return Ok(());
        };
        memory.release().map_err(|(memory, error)| {
            self.memory = Some(memory);
            Failed::returning(error, self)
        })
    }

    /// Splits the buffer into owned parts of `len` elements, of which the last may be short. It
    /// copies nothing and makes no CUDA call.
    ///
    /// Each part is a buffer in its own right, aligned for `T`. The memory is released, or returns
    /// to its pool, with the last of them.
    ///
    /// ```
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let parts = cuda_pinned::PinnedBuf::from_slice(&gpu, &[1, 2, 3, 4, 5])?.into_chunks(2);
    /// assert_eq!((parts.len(), &parts[2][..]), (3, &[5][..]));
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Panics
    /// If `len` is zero, as [`slice::chunks`] does.
    #[track_caller]
    pub fn into_chunks(mut self, len: usize) -> Vec<Self> {
        assert!(len > 0, "a chunk must have at least one element");
        let count = self.len.div_ceil(len);
        let mut parts = Vec::with_capacity(count);
        if count <= 1 {
            parts.extend((count == 1).then_some(self));
            return parts;
        }
        let mut shares = (self.memory.take()).map(|memory| Share::split(memory, count));
        parts.extend((0..self.len).step_by(len).map(|start| Self {
            // SAFETY: `start` lies within the buffer, and no two parts share an element.
            ptr: unsafe { self.ptr.add(start) },
            len: len.min(self.len - start),
            memory: shares.as_mut().and_then(Iterator::next),
            owns: PhantomData,
        }));
        parts
    }

    /// What keeps the memory, with no way to reach it.
    pub(crate) fn into_owner(mut self) -> PinnedBuf<u8> {
        PinnedBuf::keeping(self.memory.take())
    }

    /// An empty buffer, whose drop discards `memory`.
    pub(crate) fn keeping(memory: Option<Box<dyn Release>>) -> Self {
        Self {
            ptr: NonNull::dangling(),
            len: 0,
            memory,
            owns: PhantomData,
        }
    }
}

forward_owner!([T] PinnedBuf<T> => memory;);

#[cfg(feature = "packed")]
impl PinnedBuf<u8> {
    /// Keeps at most the first `len` bytes, which are more than none. A pool gets the rest back.
    pub(crate) fn shrink(&mut self, len: usize) {
        if let Some(memory) = self.memory.as_mut().filter(|_| len < self.len) {
            self.len = len;
            memory.shrink(len);
        }
    }
}

impl<T: Copy> PinnedBuf<MaybeUninit<T>> {
    /// `len` elements that take no bytes.
    pub(crate) fn without_memory(len: usize) -> Self {
        assert!(len == 0 || size_of::<T>() == 0);
        Self {
            ptr: NonNull::dangling(),
            len,
            memory: None,
            owns: PhantomData,
        }
    }

    /// # Safety
    /// `address` is aligned for `T` and starts room for `len` of them, which is the buffer's alone
    /// for as long as `memory` lives.
    #[inline]
    pub(crate) unsafe fn from_memory(address: usize, len: usize, memory: Box<dyn Release>) -> Self {
        // SAFETY: memory that can be used is not at address zero.
        let ptr = unsafe { NonNull::new_unchecked(ptr::with_exposed_provenance_mut(address)) };
        Self {
            ptr,
            len,
            memory: Some(memory),
            owns: PhantomData,
        }
    }

    /// # Safety
    /// Every element is a valid `T`.
    #[inline]
    pub(crate) unsafe fn assume_init(mut self) -> PinnedBuf<T> {
        let memory = self.memory.take();
        PinnedBuf {
            ptr: self.ptr.cast(),
            len: self.len,
            memory,
            owns: PhantomData,
        }
    }

    pub(crate) fn init_from_fn(mut self, mut value: impl FnMut(usize) -> T) -> PinnedBuf<T> {
        for (index, element) in self.iter_mut().enumerate() {
            element.write(value(index));
        }
        // SAFETY: the loop wrote every element.
        unsafe { self.assume_init() }
    }

    pub(crate) fn init_from_slice(self, device: &Device, values: &[T]) -> PinnedBuf<T> {
        assert_eq!(self.len, values.len());
        let (from, to) = (
            values.as_ptr().expose_provenance(),
            self.ptr.as_ptr().expose_provenance(),
        );
        // SAFETY: the ranges are equally long and the buffer is ours, so every element is written.
        unsafe {
            os::copy(device.runtime(), from, to, size_of_val(values));
            self.assume_init()
        }
    }
}

/// What goes with `Deref` to a slice, or after `mut` with `DerefMut`: `AsRef` and iteration.
macro_rules! impl_slice {
    ([$($generics:tt)*] $type:ty => $item:ty) => {
        impl_slice!([$($generics)*] $type => $item, AsRef::as_ref, Iter::iter);
    };
    (mut [$($generics:tt)*] $type:ty => $item:ty) => {
        impl_slice!([$($generics)*] $type => $item, AsMut::as_mut, IterMut::iter_mut, mut);
    };
    (
        [$($generics:tt)*] $type:ty => $item:ty,
        $As:ident::$as:ident, $Iter:ident::$iter:ident $(, $mut:tt)?
    ) => {
        impl<$($generics)*> $As<[$item]> for $type {
            fn $as(&$($mut)? self) -> &$($mut)? [$item] {
                self
            }
        }

        impl<'a, $($generics)*> IntoIterator for &'a $($mut)? $type {
            type Item = &'a $($mut)? $item;
            type IntoIter = std::slice::$Iter<'a, $item>;

            fn into_iter(self) -> Self::IntoIter {
                self.$iter()
            }
        }
    };
}
pub(super) use impl_slice;

impl<T> Drop for PinnedBuf<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(memory) = self.memory.take() {
            memory.discard();
        }
    }
}

/// An empty buffer, which needs no device.
impl<T> Default for PinnedBuf<T> {
    fn default() -> Self {
        Self::keeping(None)
    }
}

impl<T> Deref for PinnedBuf<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the buffer owns `len` valid elements, and a download owns or borrows it whole.
        unsafe { slice::from_raw_parts(self.ptr.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for PinnedBuf<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and no transfer has the buffer while we have it exclusively.
        unsafe { slice::from_raw_parts_mut(self.ptr.as_ptr(), self.len) }
    }
}

impl_slice!([T] PinnedBuf<T> => T);
impl_slice!(mut [T] PinnedBuf<T> => T);

impl<T> Borrow<[T]> for PinnedBuf<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T> BorrowMut<[T]> for PinnedBuf<T> {
    fn borrow_mut(&mut self) -> &mut [T] {
        self
    }
}

impl_debug!([T] PinnedBuf<T>, |this| PinnedBuf { ptr: this.ptr, len: this.len });
