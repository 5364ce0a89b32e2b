//! Finding out whether a slice's events were recorded in a graph capture.
//!
//! A stream that waits for such an event joins the capture, and a query of the event spoils it. So
//! a spare stream, which never gets any work, waits first.

use std::sync::Mutex;

use crate::device::Cuda;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::{RawContext, RawStream};
use crate::sync::unpoisoned;

/// Streams that no thread has in hand. None is destroyed, since it may be part of a capture.
#[derive(Default)]
struct Spares(Mutex<Vec<Spare>>);

#[derive(Clone, Copy)]
struct Spare {
    context: RawContext,
    stream: RawStream,
    /// Whether it may have joined a capture, which it leaves when that ends.
    suspect: bool,
}

/// Has `wait` make a live stream wait for events, and fails if that drew it into a capture.
pub(super) fn refuse_if_captured(
    cuda: &Cuda<'_>,
    wait: impl FnOnce(RawStream) -> Result<()>,
) -> Result<()> {
    let spares = cuda.device().backend().extensions.get::<Spares>();
    let mut spare = spares.take(cuda)?;
    let waited = wait(spare.stream);
    let joined = spare.is_capturing(cuda);
    spare.suspect = !matches!(joined, Ok(false));
    unpoisoned(spares.0.lock()).push(spare);
    if joined? {
        let message = "the slice was last used on a stream that is capturing a graph, which the \
                       copy would join; copy it before the capture begins";
        return Err(Error::new(ErrorKind::Capturing, message));
    }
    waited
}

impl Spares {
    fn take(&self, cuda: &Cuda<'_>) -> Result<Spare> {
        let context = cuda.device().context();
        let is_free = |spare: &Spare| {
            spare.context == context
                && (!spare.suspect || matches!(spare.is_capturing(cuda), Ok(false)))
        };
        let mut spares = unpoisoned(self.0.lock());
        if let Some(at) = spares.iter().rposition(is_free) {
            return Ok(spares.swap_remove(at));
        }
        drop(spares);
        Ok(Spare {
            context,
            stream: cuda.call("cudaStreamCreateWithFlags", |rt| rt.stream_create())?,
            suspect: false,
        })
    }
}

impl Spare {
    fn is_capturing(&self, cuda: &Cuda<'_>) -> Result<bool> {
        // SAFETY: spare streams are never destroyed.
        cuda.call("cudaStreamIsCapturing", |rt| unsafe {
            rt.stream_is_capturing(self.stream)
        })
    }
}

#[cfg(all(test, feature = "sim"))]
mod tests {
    use super::*;
    use crate::Stream;
    use crate::runtime::EventOptions;
    use crate::sim::Sim;

    #[test]
    fn only_a_captured_event_is_refused_and_its_capture_survives() -> Result<()> {
        let sim = Sim::new();
        let gpu = sim.device(0)?;
        let (writer, cuda) = (Stream::new(&gpu)?, gpu.enter()?);
        let record = || {
            let (timed, sleeps) = (false, false);
            let event = cuda.call("create", |rt| {
                rt.event_create(EventOptions { timed, sleeps })
            })?;
            // SAFETY: both handles are live.
            cuda.call("record", |rt| unsafe {
                rt.event_record(event, writer.raw())
            })?;
            Result::<_>::Ok(event)
        };
        let check = |event| {
            refuse_if_captured(&cuda, |spare| {
                // SAFETY: both handles are live.
                cuda.call("wait", |rt| unsafe { rt.stream_wait_event(spare, event) })
            })
        };
        let plain = record()?;
        for _ in 0..3 {
            sim.foreign().begin_capture(writer.as_raw())?;
            assert_eq!(check(record()?).unwrap_err().kind(), ErrorKind::Capturing);
            check(plain)?;
            sim.foreign().end_capture(writer.as_raw())?;
        }
        // The writer, the spare that was drawn in, and the one that stood in for it meanwhile.
        assert_eq!(sim.calls("cudaStreamCreateWithFlags"), 3);
        Ok(())
    }
}
