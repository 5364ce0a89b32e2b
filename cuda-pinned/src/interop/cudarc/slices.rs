//! cudarc's slices and views as the device side of our copies.
//!
//! Each type is named. Anyone can implement `DevicePtr` in safe code, so it proves nothing.

use std::sync::Arc;
use std::{mem, ptr};

use bytemuck::Pod;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use super::capture::refuse_if_captured;
use super::handles::{home_beside, raw};
use super::ordering::{self, Tracked};
use crate::device::Cuda;
use crate::error::{CudaError, Error, Result};
use crate::runtime::RawEvent;
use crate::transfer::sealed::{Bind, Token, Valid, Writable};
use crate::transfer::{DeviceDestination, DeviceSource, Submission};

/// `device_ptr` or `device_ptr_mut`: it enqueues the waits, and its guard records the use.
pub(super) type Pointer<M> = for<'a> fn(&'a mut M, &'a CudaStream) -> (u64, SyncOnDrop<'a>);

/// The memory stays borrowed from `acquire` to `record`, which does what cudarc's guard would.
pub(super) struct Slice<M> {
    memory: M,
    home: Arc<CudaStream>,
    pointer: Pointer<M>,
    /// The slice's event for this kind of use, if it has events.
    event: Option<RawEvent>,
}

impl<M> Slice<M> {
    pub fn new(memory: M, home: Arc<CudaStream>, pointer: Pointer<M>) -> Self {
        Self {
            memory,
            home,
            pointer,
            event: None,
        }
    }

    /// Makes `stream`, or else the home stream, wait for the earlier uses, and gives the address.
    fn wait_on(&mut self, stream: Option<&CudaStream>) -> Result<usize> {
        let (address, guard) = (self.pointer)(&mut self.memory, stream.unwrap_or(&self.home));
        if let SyncOnDrop::Record(Some((event, _))) = &guard {
            self.event = Some(RawEvent(event.cu_event().expose_provenance()));
        }
        mem::forget(guard);
        self.stored_error().map(|()| address as usize)
    }

    fn is_tracked(&self) -> bool {
        self.home.context().is_managing_stream_synchronization()
    }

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
    fn acquire(&mut self, cuda: &Cuda<'_>) -> Result<usize> {
        if self.is_tracked() {
            refuse_if_captured(cuda, |spare| {
                let handle = ptr::with_exposed_provenance_mut(spare.0);
                // SAFETY: the spare stream is live, and in the slice's context.
                let spare = unsafe { self.home.context().wrap_borrowed_stream(handle) };
                self.wait_on(Some(&spare)).map(drop)
            })?;
        }
        self.wait_on(None)
    }

    fn record(&mut self, cuda: &Cuda<'_>) -> Result<()> {
        let Some(event) = self.event.filter(|_| self.is_tracked()) else {
            return Ok(());
        };
        // SAFETY: the borrowed slice keeps its event and its stream live.
        cuda.call("cudaEventRecord", |rt| unsafe {
            rt.event_record(event, raw(&self.home))
        })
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
                let theirs = Arc::clone(self.stream());
                let slice = Slice::new(self, theirs, |memory, stream| memory.$pointer(stream));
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
