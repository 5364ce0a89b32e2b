//! Events of ours that follow another library's.
//!
//! Its event can be recorded again at any time, and looks finished if it never was. So it is not
//! kept: a new stream waits for it once, and one of our own events is recorded behind that wait.

use std::ffi::c_void;
use std::mem;
use std::sync::Mutex;

use super::{Event, Stream};
use crate::device::{Backend, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::RawEvent;
use crate::sync::unpoisoned;

/// Streams that a captured event may have drawn into its capture, which they must outlast.
#[derive(Default)]
struct InCaptures(Mutex<Vec<Stream>>);

/// Destroys those whose capture has ended.
pub(super) fn destroy_streams_of_ended_captures(backend: &Backend) {
    let kept = backend.extensions.get::<InCaptures>();
    let mut streams = mem::take(&mut *unpoisoned(kept.0.lock()));
    streams.retain(|stream| stream.enter().is_err_and(|error| !error.ends_all_work()));
    unpoisoned(kept.0.lock()).append(&mut streams);
}

impl Event {
    /// An event on `device` that passes with the work that another library's `cudaEvent_t` or
    /// `CUevent` stands behind now. If that was never recorded, there is no work to wait for.
    ///
    /// The handle is not kept, so it needs no owner: recording it again or destroying it afterwards
    /// changes nothing. The result keeps no time for [`elapsed_since`](Self::elapsed_since).
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a null handle. [`ErrorKind::Capturing`] if it was last
    /// recorded in a graph capture that is still going on, which is left intact.
    ///
    /// # Safety
    /// `handle` is null, or a live event during this call.
    pub unsafe fn from_raw(device: &Device, handle: *mut c_void) -> Result<Self> {
        if handle.is_null() {
            let message = "the event handle is null";
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        let cuda = device.enter()?;
        destroy_streams_of_ended_captures(device.backend());
        let (stream, theirs) = (Stream::new(device)?, RawEvent(handle.expose_provenance()));
        // SAFETY: `stream` keeps its handle live, and the caller the event.
        let waited = cuda.call("cudaStreamWaitEvent", |rt| unsafe {
            rt.stream_wait_event(stream.raw(), theirs)
        });
        let Some(error) = stream.enter().err() else {
            return waited.and_then(|()| stream.mark(&cuda, false));
        };
        let kept = device.backend().extensions.get::<InCaptures>();
        unpoisoned(kept.0.lock()).push(stream);
        if error.kind() != ErrorKind::Capturing {
            return Err(error);
        }
        let message = "the event was recorded in a graph capture, so it stands for no work yet; \
                       record one behind the graph's launch";
        Err(Error::new(ErrorKind::Capturing, message))
    }
}
