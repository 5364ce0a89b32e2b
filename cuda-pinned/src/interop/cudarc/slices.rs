//! cudarc's slices and views as the device side of our copies.
//!
//! Each type is named. Anyone can implement `DevicePtr` in safe code, so it proves nothing.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::handles::home_beside;
use super::ordering::{self, Tracked};
use crate::error::{CudaError, Error, Result};
use crate::transfer::sealed::{Bind, Token, Valid, Writable};
use crate::transfer::{DeviceDestination, DeviceSource, Submission};

/// `device_ptr` or `device_ptr_mut`: it enqueues the waits, and its guard records the use.
type Pointer<M> = for<'a> fn(&'a mut M, &'a CudaStream) -> (u64, SyncOnDrop<'a>);

/// The memory stays borrowed from `acquire` to `record`, so a guard taken at the end stands for
/// one that was held throughout.
struct Slice<M> {
    memory: M,
    home: Arc<CudaStream>,
    pointer: Pointer<M>,
}

impl<M> Slice<M> {
    /// An error stored earlier makes cudarc skip a wait, and is then found here too.
    fn stored_error(&self) -> Result<()> {
        self.home.context().check_err().map_err(|error| {
            // The driver and the runtime number their errors alike.
            let code = CudaError::from_code(error.0 as u32).unwrap_or(CudaError::Unknown);
            Error::from_cuda("a call that cudarc made", code)
        })
    }
}

impl<M> Tracked for Slice<M> {
    fn acquire(&mut self) -> Result<usize> {
        let (address, too_early) = (self.pointer)(&mut self.memory, &self.home);
        mem::forget(too_early);
        self.stored_error().map(|()| address as usize)
    }

    fn record(&mut self) -> Result<()> {
        drop((self.pointer)(&mut self.memory, &self.home));
        self.stored_error()
    }
}

macro_rules! bind_by {
    ($pointer:ident: $($memory:ty),*) => {$(
        impl<T> Bind<T> for $memory {
            fn elements(&self, _: Token) -> usize {
                self.len()
            }

            fn bind<'a>(self, submission: &mut Submission<'a>) -> Result<usize>
            where
                Self: 'a,
            {
                let home = home_beside(submission.stream(), self.stream())?;
                let slice = Slice {
                    home: Arc::clone(self.stream()),
                    memory: self,
                    pointer: |memory, stream| memory.$pointer(stream),
                };
                ordering::bind(slice, home, submission)
            }
        }
    )*};
}

macro_rules! sources {
    ($($memory:ty),*) => {
        bind_by!(device_ptr: $($memory),*);
        $(
            impl<T: Pod> Valid<T> for $memory {}
            impl<T: Pod> DeviceSource<T> for $memory {}
        )*
    };
}

macro_rules! destinations {
    ($($memory:ty),*) => {
        bind_by!(device_ptr_mut: $($memory),*);
        $(
            impl<T> Writable<T> for $memory {}
            impl<T> DeviceDestination<T> for $memory {}
        )*
    };
}

sources!(
    &CudaSlice<T>,
    CudaView<'_, T>,
    &CudaView<'_, T>,
    &CudaViewMut<'_, T>
);
destinations!(
    &mut CudaSlice<T>,
    CudaViewMut<'_, T>,
    &mut CudaViewMut<'_, T>
);
