//! Our buffers as the host side of cudarc's copies.
//!
//! A buffer derefs to a slice without asking any event, so the copy must end before the call does.
//! On a capturing stream that wait fails and voids the capture, so no graph keeps the pointer.

use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use crate::memory::{PinnedBuf, Registered, StableMemory};

/// Gives `memory` to a download, unless cudarc has stored an error: it would then skip the wait,
/// and the GPU would write after the borrow. Its next call reports that error.
fn lend<'a, T>(memory: &'a mut [T], stream: &'a CudaStream) -> (&'a mut [T], SyncOnDrop<'a>) {
    let stored = stream.context().check_err();
    let memory = if stored.is_ok() { memory } else { &mut [] };
    stream.context().record_err(stored);
    (memory, SyncOnDrop::sync_stream(stream))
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
        (self, SyncOnDrop::sync_stream(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        lend(self, stream)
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
        (self, SyncOnDrop::sync_stream(stream))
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
