//! What can stand at either end of a copy.
#![forbid(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;

use super::Submission;
use crate::device::Device;
use crate::error::Result;
use crate::memory::{
    AssumeValid, DeviceBuf, DeviceView, Exclusive, HostView, Owner, PinnedBuf, Registered,
    StableMemory,
};
use sealed::{Bind, Host, HostMut, Token, Valid, Writable};

pub(crate) mod sealed {
    use super::*;
    pub use crate::memory::owner::Token;

    /// Elements that stay where they are when the value is moved or shared. Unless it is a view,
    /// they stay unwritten too.
    pub trait Host<T>: Owner {
        fn host_ptr(&self, _: Token) -> *const [T];

        /// Whether others may write the elements, so that no reference may point into them.
        fn is_view(&self, _: Token) -> bool {
            false
        }

        /// Whether this owns a registration that `device` can know of. Others can pin shared
        /// elements too, so the registry does not tell.
        fn is_registered_for(&self, _: &Device, _: Token) -> bool {
            false
        }
    }

    /// As `Host`, and the elements may be written. Unless it is a view, nothing else reaches them.
    pub trait HostMut<T>: Host<T> {
        fn host_ptr_mut(&mut self, _: Token) -> *mut [T];
    }

    pub trait Bind<T> {
        fn elements(&self, _: Token) -> usize;

        /// A hold on the memory that can outlast the call, unless it is another library's loan.
        fn as_view(&self, _: Token) -> Option<&DeviceView<T>> {
            None
        }

        /// Keeps the memory alive for the submission's work, orders that work after whatever it
        /// must follow, and gives the device address.
        fn bind<'a>(self, submission: &mut Submission<'a>) -> Result<usize>
        where
            Self: 'a;
    }

    // `Bind` alone is no seal: another crate may implement a public trait for our type over an
    // element type of its own, wherever the supertraits hold.

    /// Device memory that holds valid elements.
    pub trait Valid<T> {}

    /// Device memory that may be written.
    pub trait Writable<T> {}
}

/// Pinned memory that an owned upload can take: a [`PinnedBuf`], a [`Registered`], an [`Arc`] of
/// either, which several uploads can share, or a [`HostView`]. Sealed.
///
/// It has no methods. Generic code that reads the elements adds a bound such as `AsRef<[T]>`:
///
/// ```
/// use cuda_pinned::{DeviceBuf, HostSource, Result, Stream};
///
/// fn to_device<T: Copy, B>(stream: &Stream, host: B) -> Result<DeviceBuf<T>>
/// where
///     B: HostSource<T> + AsRef<[T]>,
/// {
///     let dev = DeviceBuf::zeroed_on(stream, host.as_ref().len())?;
///     stream.upload(host, &dev)?.wait()?;
///     Ok(dev)
/// }
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let dev = to_device(&Stream::new(&gpu)?, cuda_pinned::register(&gpu, vec![1u16; 8])?)?;
/// assert_eq!(dev.len(), 8);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not pinned memory that an upload can own",
    note = "pass a `PinnedBuf`, a `Registered`, an `Arc` of either or a `HostView`, by value",
    note = "to borrow a slice or a `Vec`, use `Stager::upload` or `Stream::scope`"
)]
pub trait HostSource<T>: Host<T> + Send + 'static {}

/// Pinned memory that an owned download can take: a [`PinnedBuf`], a [`Registered`] with
/// [`Exclusive`] access, or a [`HostView`]. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not pinned memory that a download can own and write",
    note = "pass a `PinnedBuf`, a `Registered` that is not shared, or a `HostView`, by value",
    note = "to borrow a slice or a `Vec`, use `Stager::download` or `Stream::scope`"
)]
pub trait HostDestination<T>: HostSource<T> + HostMut<T> {}

/// Device memory that a copy can write: a [`DeviceView`], or a reference to one or to a
/// [`DeviceBuf`]. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not device memory of `{T}` that a copy can write",
    note = "pass a `&DeviceBuf` or a `DeviceView`; `cast` changes the element type"
)]
pub trait DeviceDestination<T>: Bind<T> + Writable<T> {}

/// Device memory that a copy can read: the same as [`DeviceDestination`] with [`Pod`] elements,
/// or an [`AssumeValid`] with any. Sealed.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not device memory of `{T}` that a copy can read",
    note = "pass a `&DeviceBuf` or a `DeviceView`; `cast` changes the element type",
    note = "elements that are not `bytemuck::Pod` need `DeviceView::assume_valid`"
)]
pub trait DeviceSource<T>: Bind<T> + Valid<T> {}

/// `Host` or `HostMut`, from the function that gives the slice.
macro_rules! impl_host {
    ([$($generics:tt)*] Host<$item:ty> for $type:ty: $slice:path) => {
        impl<$($generics)*> Host<$item> for $type {
            fn host_ptr(&self, _: Token) -> *const [$item] {
                $slice(self)
            }
        }
    };
    ([$($generics:tt)*] HostMut<$item:ty> for $type:ty: $slice:path) => {
        impl<$($generics)*> HostMut<$item> for $type {
            fn host_ptr_mut(&mut self, _: Token) -> *mut [$item] {
                $slice(self)
            }
        }
    };
}

pub(crate) use impl_host;

impl_host!([T] Host<T> for PinnedBuf<T>: Self::as_ref);
impl_host!([T] HostMut<T> for PinnedBuf<T>: Self::as_mut);
impl_host!([O: StableMemory<Access = Exclusive>] HostMut<O::Item> for Registered<O>: Self::as_mut);

impl<T: Copy + Send + 'static> HostSource<T> for PinnedBuf<T> {}
impl<T: Copy + Send + 'static> HostDestination<T> for PinnedBuf<T> {}

impl<O: StableMemory> Host<O::Item> for Registered<O> {
    fn host_ptr(&self, _: Token) -> *const [O::Item] {
        &raw const self[..]
    }

    fn is_registered_for(&self, device: &Device, _: Token) -> bool {
        self.has_pin_for(device)
    }
}

impl<O: StableMemory<Item: Send> + Send + 'static> HostSource<O::Item> for Registered<O> {}

impl<O> HostDestination<O::Item> for Registered<O> where
    O: StableMemory<Item: Send, Access = Exclusive> + Send + 'static
{
}

impl<T, B: Host<T>> Host<T> for Arc<B> {
    fn host_ptr(&self, token: Token) -> *const [T] {
        (**self).host_ptr(token)
    }

    fn is_view(&self, token: Token) -> bool {
        (**self).is_view(token)
    }

    fn is_registered_for(&self, device: &Device, token: Token) -> bool {
        (**self).is_registered_for(device, token)
    }
}

impl<T, B: HostSource<T> + Sync> HostSource<T> for Arc<B> {}

impl<T: Pod> Host<T> for HostView<T> {
    fn host_ptr(&self, _: Token) -> *const [T] {
        self.as_raw_slice()
    }

    fn is_view(&self, _: Token) -> bool {
        true
    }
}

impl_host!([T: Pod] HostMut<T> for HostView<T>: Self::as_raw_slice);

impl<T: Pod> HostSource<T> for HostView<T> {}
impl<T: Pod> HostDestination<T> for HostView<T> {}

macro_rules! bind_by_view {
    ($($memory:ty: |$this:ident| $view:expr;)*) => {$(
        impl<T> Bind<T> for $memory {
            fn elements(&self, _: Token) -> usize {
                let $this = self;
                $view.len()
            }

            fn as_view(&self, _: Token) -> Option<&DeviceView<T>> {
                let $this = self;
                Some($view)
            }

            fn bind<'a>(self, submission: &mut Submission<'a>) -> Result<usize>
            where
                Self: 'a,
            {
                let $this = &self;
                submission.view($view)
            }
        }
    )*};
}

bind_by_view! {
    DeviceView<T>: |view| view;
    &DeviceView<T>: |view| view;
    &DeviceBuf<T>: |buffer| buffer;
    AssumeValid<T>: |valid| valid.view();
    &AssumeValid<T>: |valid| valid.view();
}

impl<T> Writable<T> for DeviceView<T> {}
impl<T> Writable<T> for &DeviceView<T> {}
impl<T> Writable<T> for &DeviceBuf<T> {}

impl<T> DeviceDestination<T> for DeviceView<T> {}
impl<T> DeviceDestination<T> for &DeviceView<T> {}
impl<T> DeviceDestination<T> for &DeviceBuf<T> {}

impl<T: Pod> Valid<T> for DeviceView<T> {}
impl<T: Pod> Valid<T> for &DeviceView<T> {}
impl<T: Pod> Valid<T> for &DeviceBuf<T> {}
impl<T> Valid<T> for AssumeValid<T> {}
impl<T> Valid<T> for &AssumeValid<T> {}

#[diagnostic::do_not_recommend]
impl<T: Pod> DeviceSource<T> for DeviceView<T> {}
#[diagnostic::do_not_recommend]
impl<T: Pod> DeviceSource<T> for &DeviceView<T> {}
#[diagnostic::do_not_recommend]
impl<T: Pod> DeviceSource<T> for &DeviceBuf<T> {}
impl<T> DeviceSource<T> for AssumeValid<T> {}
impl<T> DeviceSource<T> for &AssumeValid<T> {}
