use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::lifecycle::Outcome;
use crate::device::{Cuda, Device, Reader};
use crate::error::{Error, ErrorKind, Result, with_retries};
use crate::os::backoff::Backoff;
use crate::runtime::{EventOptions, RawEvent, RawStream};
use crate::sync::unpoisoned;
use crate::trace::impl_debug;

/// How many events of a kind a device keeps for reuse.
const SPARE_EVENTS: usize = 1024;

/// A point in a stream, from [`Stream::record`](crate::Stream::record). Clones share it.
///
/// An event is recorded once, when it is made, so it cannot be mistaken for finished work before
/// that. It can be awaited.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let stream = cuda_pinned::Stream::new(&gpu)?;
/// let start = stream.record()?;
/// // Enqueue work here.
/// let took = stream.record()?.elapsed_since(&start)?;
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Event(Option<Arc<Marker>>);

struct Marker {
    device: Device,
    raw: RawEvent,
    options: EventOptions,
    /// The id of its queue, and its number there. The per-thread stream has a queue for each thread.
    place: (u64, u64),
    outcome: OnceLock<Outcome>,
}

impl Event {
    /// Stands behind no work, and so has passed.
    pub(crate) const NONE: Self = Self(None);

    /// Takes a spare event or a new one, and has `record` put it in a stream.
    pub(super) fn record(
        cuda: &Cuda<'_>,
        options: EventOptions,
        record: impl FnOnce(RawEvent) -> Result<(u64, u64)>,
    ) -> Result<Self> {
        let device = cuda.device();
        let spare = unpoisoned(device.spare_events(options).lock()).pop();
        let create = || cuda.call("cudaEventCreateWithFlags", |rt| rt.event_create(options));
        let raw = spare.map_or_else(create, Ok)?;
        let place = record(raw).inspect_err(|_| recycle(device, raw, options))?;
        let marker = Marker {
            device: device.clone(),
            raw,
            options,
            place,
            outcome: OnceLock::new(),
        };
        Ok(Self(Some(Arc::new(marker))))
    }

    /// Whether [`wait`](Self::wait) would return at once, with success or with an error.
    pub fn is_done(&self) -> bool {
        self.poll().is_some()
    }

    /// Waits for the work that was enqueued before this event.
    ///
    /// # Errors
    /// If the GPU faulted.
    pub fn wait(&self) -> Result<()> {
        self.settle().into_result()
    }

    /// Waits for at most `timeout`, mostly asleep, and returns [`is_done`](Self::is_done).
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let (start, mut backoff) = (Instant::now(), Backoff::new());
        while !self.is_done() {
            if start.elapsed() >= timeout {
                return false;
            }
            backoff.wait();
        }
        true
    }

    /// Waits for both events, and gives the GPU's time from `start` to this one: zero if this one
    /// came earlier.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for the event of a transfer, which keeps no time, and
    /// [`ErrorKind::WrongDevice`] for events of two devices.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let (from, to) = (start.timed()?, self.timed()?);
        to.device.require_own("the start event", &from.device)?;
        start.wait()?;
        self.wait()?;
        // SAFETY: each marker keeps its event live.
        let millis = to.device.call("cudaEventElapsedTime", |rt| unsafe {
            rt.event_elapsed(from.raw, to.raw)
        })?;
        Ok(Duration::try_from_secs_f64(f64::from(millis) / 1e3).unwrap_or_default())
    }

    /// The `cudaEvent_t`, for other libraries to wait for or query. It is null for a transfer of no
    /// bytes, which has nothing to wait for.
    ///
    /// It is this event's for as long as a clone of it lives, and a wait that was enqueued by then
    /// stays good. Never record or destroy it: memory is released on its word.
    pub fn as_raw(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0.as_ref().map_or(0, |marker| marker.raw.0))
    }

    fn timed(&self) -> Result<&Marker> {
        self.0
            .as_deref()
            .filter(|marker| marker.options.timed)
            .ok_or_else(|| {
                let message = "the event keeps no time; get one from `Stream::record`";
                Error::new(ErrorKind::InvalidArgument, message)
            })
    }

    pub(crate) fn device(&self) -> Option<&Device> {
        self.0.as_ref().map(|marker| &marker.device)
    }

    pub(crate) fn place(&self) -> (u64, u64) {
        self.0.as_ref().map_or((0, 0), |marker| marker.place)
    }

    /// `None` while the stream has not come this far.
    pub(crate) fn poll(&self) -> Option<Outcome> {
        self.0
            .as_ref()
            .map_or(Some(Outcome::Passed), |marker| marker.poll())
    }

    /// Takes it as known that the stream has passed.
    pub(super) fn note_passed(&self) {
        if let Some(marker) = &self.0 {
            marker.conclude(Outcome::Passed);
        }
    }

    /// Waits for an outcome.
    pub(crate) fn settle(&self) -> Outcome {
        self.0
            .as_ref()
            .map_or(Outcome::Passed, |marker| marker.settle())
    }

    /// Makes `stream` wait for this event.
    ///
    /// # Safety
    /// `stream` is live, not capturing, and in the context of `cuda`.
    pub(crate) unsafe fn order_before(&self, cuda: &Cuda<'_>, stream: RawStream) -> Result<()> {
        let Some(marker) = &self.0 else { return Ok(()) };
        if !Arc::ptr_eq(marker.device.backend(), cuda.device().backend()) {
            return cuda.device().require_own("the event", &marker.device);
        }
        if let Some(outcome) = marker.outcome.get() {
            return outcome.clone().into_result();
        }
        // SAFETY: the marker keeps its event live, and the caller the stream.
        cuda.call("cudaStreamWaitEvent", |rt| unsafe {
            rt.stream_wait_event(stream, marker.raw)
        })
    }

    pub(super) fn as_reader(&self) -> Option<Arc<dyn Reader>> {
        Some(Arc::clone(self.0.as_ref()?) as Arc<dyn Reader>)
    }
}

impl Marker {
    fn known(&self) -> Option<Outcome> {
        match self.outcome.get() {
            Some(outcome) => Some(outcome.clone()),
            None => self.device.refuse_if_forked().err().map(Outcome::Dead),
        }
    }

    fn conclude(&self, outcome: Outcome) -> Outcome {
        self.outcome.get_or_init(|| outcome).clone()
    }

    fn poll(&self) -> Option<Outcome> {
        if let Some(outcome) = self.known() {
            return Some(outcome);
        }
        let Self { device, raw, .. } = self;
        // SAFETY: `self` keeps its event live.
        let query = || device.call("cudaEventQuery", |rt| unsafe { rt.event_query(*raw) });
        match with_retries(query) {
            Ok(false) => None,
            ended => Some(self.conclude(Outcome::of(ended.map(drop)))),
        }
    }

    fn settle(&self) -> Outcome {
        if let Some(outcome) = self.known() {
            return outcome;
        }
        let Self { device, raw, .. } = self;
        // SAFETY: `self` keeps its event live.
        let outcome = Outcome::of(device.call("cudaEventSynchronize", |rt| unsafe {
            rt.event_synchronize(*raw)
        }));
        if outcome.is_settled() {
            return self.conclude(outcome);
        }
        let mut backoff = Backoff::new();
        loop {
            match self.poll() {
                Some(outcome) => return outcome,
                None => backoff.wait(),
            }
        }
    }
}

impl Reader for Marker {
    fn has_finished(&self) -> bool {
        self.poll().is_some_and(|outcome| outcome.is_settled())
    }

    fn wait_until_finished(&self) -> Result<()> {
        match self.settle() {
            Outcome::Unknown(error) => Err(error),
            _ => Ok(()),
        }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        recycle(&self.device, self.raw, self.options);
    }
}

/// A pending event can be recorded again: waits that were enqueued keep the old record.
fn recycle(device: &Device, raw: RawEvent, options: EventOptions) {
    let Some(mut spare) = device.lock_unless_forked(device.spare_events(options)) else {
        return;
    };
    if spare.len() < SPARE_EVENTS {
        return spare.push(raw);
    }
    drop(spare);
    destroy(device, raw, options);
}

/// An event that CUDA will not destroy stays a spare, so that its handle is not lost.
fn destroy(device: &Device, raw: RawEvent, options: EventOptions) {
    // SAFETY: no marker has the event, and it has left the spares.
    let destroyed = device.call("cudaEventDestroy", |rt| unsafe { rt.event_destroy(raw) });
    if destroyed.is_err() {
        unpoisoned(device.spare_events(options).lock()).push(raw);
    }
}

pub(super) fn destroy_spare_events(device: &Device) {
    for (timed, sleeps) in [(false, false), (false, true), (true, false), (true, true)] {
        let options = EventOptions { timed, sleeps };
        let spare = device.spare_events(options);
        let spare = std::mem::take(&mut *unpoisoned(spare.lock()));
        spare
            .into_iter()
            .for_each(|raw| destroy(device, raw, options));
    }
}

impl AsRef<Event> for Event {
    fn as_ref(&self) -> &Event {
        self
    }
}

impl_debug!([] Event, |this| Event { device: this.device(), .. });
