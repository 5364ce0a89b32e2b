//! Owners whose memory can be registered where it is.

use std::ptr::NonNull;
use std::sync::Arc;

mod sealed {
    pub trait Sealed {
        const SHARED: bool;
    }
}

/// Who else can reach an owner's memory: [`Exclusive`] or [`Shared`]. Sealed.
pub trait Access: sealed::Sealed {}

/// Nothing but the owner reaches the memory, so it may be written.
#[derive(Debug)]
pub enum Exclusive {}

/// Others may read the memory, and nobody writes it.
#[derive(Debug)]
pub enum Shared {}

impl Access for Exclusive {}
impl Access for Shared {}

impl sealed::Sealed for Exclusive {
    const SHARED: bool = false;
}

impl sealed::Sealed for Shared {
    const SHARED: bool = true;
}

pub(super) fn is_shared<O: StableMemory>() -> bool {
    <O::Access as sealed::Sealed>::SHARED
}

/// An owner of memory that [`register`](crate::register) can pin in place.
///
/// While it is registered the owner is not moved, and nothing calls it.
///
/// ```
/// use std::ptr::NonNull;
/// use cuda_pinned::{Exclusive, StableMemory};
///
/// struct Frame { pixels: Vec<u8> }
///
/// // SAFETY: the vector's heap memory is the frame's alone, and stays put.
/// unsafe impl StableMemory for Frame {
///     type Item = u8;
///     type Access = Exclusive;
///     fn memory(&mut self) -> NonNull<[u8]> {
///         NonNull::from(&mut self.pixels[..])
///     }
/// }
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let frame = cuda_pinned::register(&gpu, Frame { pixels: vec![9; 64] })?;
/// assert_eq!(frame[0], 9);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
///
/// # Safety
/// The slice from [`memory`](Self::memory) holds valid elements, and stays mapped at its address
/// until the owner is next moved, used or dropped. If the owner is leaked it stays for good, which
/// rules out borrowed memory. With [`Exclusive`] access the pointer may be written through, and
/// nothing else reads or writes the slice. With [`Shared`] access nothing writes it.
pub unsafe trait StableMemory {
    /// The element.
    type Item: Copy;
    /// [`Exclusive`] or [`Shared`].
    type Access: Access;

    /// The memory to pin.
    fn memory(&mut self) -> NonNull<[Self::Item]>;
}

// SAFETY: a vector owns its heap memory alone, and moves it only when it is used.
unsafe impl<T: Copy> StableMemory for Vec<T> {
    type Item = T;
    type Access = Exclusive;

    fn memory(&mut self) -> NonNull<[T]> {
        NonNull::from(&mut self[..])
    }
}

// SAFETY: a box owns its heap memory alone.
unsafe impl<T: Copy> StableMemory for Box<[T]> {
    type Item = T;
    type Access = Exclusive;

    fn memory(&mut self) -> NonNull<[T]> {
        NonNull::from(&mut self[..])
    }
}

// SAFETY: this reference keeps the memory alive, and keeps any other from getting it mutably.
// `Copy` elements have no interior mutability.
unsafe impl<T: Copy> StableMemory for Arc<[T]> {
    type Item = T;
    type Access = Shared;

    fn memory(&mut self) -> NonNull<[T]> {
        NonNull::from(&self[..])
    }
}
