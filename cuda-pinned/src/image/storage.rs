//! The pinned memory that an image can sit in.

use std::sync::Arc;

use bytemuck::Pod;

use crate::memory::{PinnedBuf, Registered, StableMemory};
use crate::transfer::sealed::Token;
use crate::transfer::{HostDestination, HostSource};

/// Pinned memory of [`Pod`] elements: a [`PinnedBuf`] of any kind, a [`Registered`], or an [`Arc`]
/// of either. Sealed.
///
/// CUDA makes a texture over pageable memory and faults when it is sampled. Here that does not
/// compile:
///
/// ```compile_fail,E0277
/// use cuda_pinned::image::{Image, Layout};
/// Image::new(vec![0u8; 4], Layout::<u8>::packed(2, 2).unwrap());
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not pinned memory that can hold an image",
    note = "pass a `PinnedBuf` or a `Registered` of `Pod` elements, or an `Arc` of either"
)]
pub trait Storage: HostSource<<Self as Storage>::Item> {
    /// Its elements, which need not be the pixels.
    type Item: Pod;
}

/// [`Storage`] that can be written. Sealed.
pub trait StorageMut: Storage + HostDestination<<Self as Storage>::Item> {}

impl<T: Pod + Send> Storage for PinnedBuf<T> {
    type Item = T;
}

impl<O: StableMemory<Item: Pod + Send> + Send + 'static> Storage for Registered<O> {
    type Item = O::Item;
}

impl<B: Storage> Storage for Arc<B>
where
    Self: HostSource<B::Item>,
{
    type Item = B::Item;
}

impl<B: Storage + HostDestination<B::Item>> StorageMut for B {}

// Only elements of no size can fail to cast, and those hold no bytes.
pub(super) fn bytes_of<B: Storage>(storage: &B) -> &[u8] {
    // SAFETY: no `Storage` is a view, so its elements are unwritten while it is borrowed.
    bytemuck::try_cast_slice(unsafe { &*storage.host_ptr(Token(())) }).unwrap_or_default()
}

pub(super) fn bytes_of_mut<B: StorageMut>(storage: &mut B) -> &mut [u8] {
    // SAFETY: no `Storage` is a view, so this exclusive borrow is the only way to its elements.
    bytemuck::try_cast_slice_mut(unsafe { &mut *storage.host_ptr_mut(Token(())) })
        .unwrap_or_default()
}
