//! An imported tensor as pinned memory.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Element, Tensor};
use crate::error::{Failed, Result};
use crate::memory::{Access, Exclusive, Registered, Shared, StableMemory};
use crate::trace::impl_debug;
use crate::transfer::sealed::{Host, HostMut, Token};
use crate::transfer::{HostDestination, HostSource, Lend, Loan, Submission, impl_host, impl_lend};

/// A tensor, as the owner of its elements.
pub(super) struct Held<T, A> {
    tensor: Tensor,
    memory: NonNull<[T]>,
    access: PhantomData<fn() -> A>,
}

// SAFETY: the tensor is `Send` and owns the elements, which are plain numbers.
unsafe impl<T: Element, A> Send for Held<T, A> {}
// SAFETY: a shared reference gives out nothing.
unsafe impl<T: Element, A> Sync for Held<T, A> {}

// SAFETY: this is what `new` requires, and a leaked tensor is never deleted.
unsafe impl<T: Element, A: Access> StableMemory for Held<T, A> {
    type Item = T;
    type Access = A;

    fn memory(&mut self) -> NonNull<[T]> {
        self.memory
    }
}

impl<T, A> Held<T, A> {
    /// # Safety
    /// `memory` is as [`StableMemory`] requires for `A`, until `tensor` is deleted.
    pub unsafe fn new(tensor: Tensor, memory: NonNull<[T]>) -> Self {
        Self {
            tensor,
            memory,
            access: PhantomData,
        }
    }

    pub fn into_tensor(self) -> Tensor {
        self.tensor
    }
}

/// Another library's tensor in pinned memory, from [`import`](super::import) ([`Shared`]) or
/// [`import_mut`](super::import_mut) ([`Exclusive`]). It derefs to its elements in row-major order,
/// and transfers take it as they take a [`Registered`].
///
/// Dropping it undoes the import's registration, if there was one, and then calls the deleter. If
/// CUDA refuses to unregister, the tensor is leaked and reported.
pub struct Imported<T: Element, A: Access = Shared> {
    memory: Registered<Held<T, A>>,
    shape: Vec<usize>,
}

impl<T: Element, A: Access> Imported<T, A> {
    pub(super) fn new(memory: Registered<Held<T, A>>, shape: Vec<usize>) -> Self {
        Self { memory, shape }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Undoes the import, and gives the tensor back undeleted.
    ///
    /// # Errors
    /// As [`Registered::unregister`].
    pub fn into_tensor(self) -> Result<Tensor, Failed<Self>> {
        match self.memory.unregister() {
            Ok(held) => Ok(held.into_tensor()),
            Err(failed) => Err(failed.map(|memory| Self::new(memory, self.shape))),
        }
    }
}

impl<T: Element, A: Access> Deref for Imported<T, A> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.memory
    }
}

impl<T: Element> DerefMut for Imported<T, Exclusive> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.memory
    }
}

impl<T: Element, A: Access> AsRef<[T]> for Imported<T, A> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for Imported<T, Exclusive> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl_debug!([T: Element, A: Access] Imported<T, A>, |this|
    Imported { ptr: this.as_ptr(), shape: this.shape });

crate::memory::forward_owner!([T: Element, A: Access] Imported<T, A> => memory;);

impl_host!([T: Element, A: Access] Host<T> for Imported<T, A>: Self::as_ref);
impl_host!([T: Element] HostMut<T> for Imported<T, Exclusive>: Self::as_mut);

impl<T: Element, A: Access + 'static> HostSource<T> for Imported<T, A> {}
impl<T: Element> HostDestination<T> for Imported<T, Exclusive> {}

impl_lend! {
    [T: Element] Imported<T, Exclusive>: |this, s| this.memory.loan(s);
    // Lent as a shared slice, because a pin that was there already may allow writing.
    [T: Element] Imported<T, Shared>: |this, s| (&this[..]).loan(s);
    [T: Element, A: Access] Arc<Imported<T, A>>: |this, s| (&this[..]).loan(s);
}
