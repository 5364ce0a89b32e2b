//! A wait for a cudarc stream that cudarc cannot skip.
//!
//! The only guard that a host slice can return calls `CudaStream::synchronize`, which does nothing
//! if an error is stored in that stream's `CudaContext`. Another thread can store one, and so does
//! the copy itself when its device slice is of another context. So the guard gets a twin of the
//! stream: the same handles, in a `CudaContext` that nobody else has.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::{mem, ptr};

use cudarc::driver::{CudaContext, CudaStream, DriverError, SyncOnDrop};

use crate::os::Lazy;
use crate::runtime::RawStream;
use crate::sync::unpoisoned;

/// By context, stream and thread. A guard borrows its twin and tells nobody when it ends, so twins
/// stay for good. One is two handles and no CUDA object, and serves whatever stream has them next.
static TWINS: Lazy<Mutex<BTreeMap<[usize; 3], &Arc<CudaStream>>>> = Lazy::new();

/// A guard that waits for `stream`. Without one, cudarc's next call reports why.
pub(super) fn guard(stream: &CudaStream) -> Option<SyncOnDrop<'_>> {
    let twin = twin(stream)
        .inspect_err(|&error| stream.context().record_err::<()>(Err(error)))
        .ok()?;
    // An earlier wait failed if the context was lost or the stream was capturing. The driver
    // reports both again by itself.
    _ = twin.context().check_err();
    Some(SyncOnDrop::sync_stream(twin))
}

/// The context must be current.
pub(super) fn twin(stream: &CudaStream) -> Result<&'static Arc<CudaStream>, DriverError> {
    // Its address tells live threads apart, and is used again after one has ended.
    thread_local!(static THREAD: u8 = const { 0 });
    let (theirs, handle) = (stream.context(), stream.cu_stream());
    let thread = match RawStream(handle.addr()) {
        RawStream::PER_THREAD => THREAD.with(|byte| ptr::from_ref(byte).addr()),
        _ => 0,
    };
    let key = [theirs.cu_ctx().addr(), handle.addr(), thread];
    let twins = TWINS.own(Mutex::default);
    if let Some(twin) = unpoisoned(twins.lock()).get(&key) {
        return Ok(twin);
    }
    // `from_raw_context` would destroy a context that it failed to make current.
    // SAFETY: `stream` keeps the context live.
    unsafe { cudarc::driver::result::ctx::set_current(theirs.cu_ctx()) }?;
    // SAFETY: as above, and the result is never dropped, so it does not destroy the context.
    let context = unsafe {
        CudaContext::from_raw_context(theirs.ordinal(), theirs.cu_device(), theirs.cu_ctx())
    }?;
    mem::forget(Arc::clone(&context));
    // SAFETY: nothing is allocated in this context, and a slice that is moved there is only dropped.
    unsafe { context.disable_event_tracking() };
    // SAFETY: the twin is used only while a stream with these handles is live.
    let twin = Box::leak(Box::new(unsafe { context.wrap_borrowed_stream(handle) }));
    Ok(unpoisoned(twins.lock()).entry(key).or_insert(twin))
}
