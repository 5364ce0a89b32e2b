//! Our buffers as the host side of cudarc's copies.
//!
//! A buffer derefs to a slice without asking any event, so the copy must end before the call does.
//! On a capturing stream that wait fails and voids the capture, so no graph keeps the pointer.

use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use super::wait;
use crate::memory::{PinnedBuf, Registered, StableMemory};

/// Gives the slice `memory` to a copy, with a guard that waits. Without one the copy gets no bytes.
fn lend<S: Default>(memory: S, stream: &CudaStream) -> (S, SyncOnDrop<'_>) {
    match wait::guard(stream) {
        Some(guard) => (memory, guard),
        None => (S::default(), SyncOnDrop::Sync(None)),
    }
}

/// cudarc's copy waits for its stream before it returns. Pass the buffer, not a slice of it.
impl<T> HostSlice<T> for PinnedBuf<T> {
    fn len(&self) -> usize {
        <[T]>::len(self)
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        lend(&self[..], stream)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        lend(&mut self[..], stream)
    }
}

/// cudarc's copy waits for its stream before it returns. Pass the buffer, not a slice of it.
///
/// # Panics
/// A copy into a shared or read-only registration panics, since the trait has no way to refuse.
impl<O: StableMemory> HostSlice<O::Item> for Registered<O> {
    fn len(&self) -> usize {
        <[O::Item]>::len(self)
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [O::Item], SyncOnDrop<'a>) {
        lend(&self[..], stream)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [O::Item], SyncOnDrop<'a>) {
        assert!(
            !self.is_read_only(),
            "the destination of a cudarc copy is registered read-only"
        );
        // SAFETY: shared owners are read-only, so this one is exclusive and may be written.
        lend(unsafe { &mut *self.as_raw_slice().cast_mut() }, stream)
    }
}
