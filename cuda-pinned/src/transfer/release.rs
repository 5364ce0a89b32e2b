//! Releasing memory once a stream has passed it. Everything that recycles comes through here.
#![forbid(unsafe_code)]

use std::mem;
use std::sync::Arc;

use super::completion::{Completion, Deferred, Fence};
use super::event::destroy_spare_events;
use super::foreign_event::destroy_streams_of_ended_captures;
use super::graph::Recording;
use super::lifecycle::{InFlight, Kept};
use super::scratch::release_scratch;
use super::{Event, Outcome, Stream};
use crate::device::{Backend, Device};
use crate::error::{Error, ErrorKind, Result, with_retries};
use crate::memory::{Foreign, Owner, PinnedBuf, PoolId, Token};

pub(super) fn completion(backend: &Backend) -> Arc<Completion<Event>> {
    backend.extensions.get()
}

/// For a caller that is about to hand over memory, which an allocation may then want back.
fn completion_to_park(backend: &Backend) -> Arc<Completion<Event>> {
    backend.extensions.set_reclaim(reclaim);
    completion(backend)
}

pub(super) fn may_spawn(device: &Device) -> bool {
    device.runtime().before_os_call("pthread_create").is_ok()
}

fn defer(owner: Box<dyn Owner + Send>) -> Deferred {
    let group = owner.pool(Token(())).map(|pool| pool.0);
    Deferred {
        group,
        value: Box::new(owner),
    }
}

/// Leaks what it is given and tells the user's hook, on the thread that drops it.
pub(super) struct Report(pub Device, pub Kept, pub Error);

impl Owner for Report {}

impl Drop for Report {
    fn drop(&mut self) {
        match mem::take(&mut self.1).leak() {
            0 => self.0.report(0, &self.2),
            bytes => self.0.report(bytes, &self.2.clone().with_bytes(bytes)),
        }
    }
}

/// A leak that a pool may reclaim, so that it learns of it even where no thread can be started.
/// The user's hook is left to the releaser.
struct Loss(Device, Kept, Error);

impl Owner for Loss {
    fn pool(&self, _: Token) -> Option<PoolId> {
        self.1.pools().next()
    }
}

impl Drop for Loss {
    fn drop(&mut self) {
        let Self(device, kept, error) = self;
        let bytes = mem::take(kept).leak();
        device.count_leak(bytes);
        device.report_elsewhere(error.clone().with_bytes(bytes));
    }
}

impl Fence for Event {
    type Load = Kept;

    fn place(&self) -> (u64, u64) {
        Event::place(self)
    }

    fn has_passed(&self) -> Option<bool> {
        self.poll()
            .map(|outcome| matches!(outcome, Outcome::Passed))
    }

    fn imply_passed(&self) {
        self.note_passed();
    }

    fn unload(&self, kept: &mut Kept, mut release: impl FnMut(Deferred)) {
        match (self.settle(), self.device()) {
            (Outcome::Unknown(error), Some(device)) => {
                let loss = Loss(device.clone(), mem::take(kept), error);
                release(defer(Box::new(loss)));
            }
            _ => kept.let_go().map(defer).for_each(release),
        }
    }

    fn may_spawn(&self) -> bool {
        self.device().is_some_and(may_spawn)
    }
}

impl Event {
    /// Releases `kept` once this event has passed, or leaks it if that cannot be told. It never
    /// waits for the GPU.
    pub(crate) fn release_after(&self, kept: Kept) {
        match self.device() {
            Some(device) if device.refuse_if_forked().is_err() => device.count_leak(kept.leak()),
            Some(device) if !kept.is_empty() => {
                completion_to_park(device.backend()).release_at(self, kept);
            }
            _ => {}
        }
    }
}

impl InFlight {
    /// Lets the work run on unwatched. The caller has seen to its host memory.
    pub fn detach(self) {
        self.event.release_after(self.kept);
    }
}

impl<T> PinnedBuf<T> {
    /// Releases the memory, or returns it to its pool, once `stream` has passed the work that is on
    /// it now. This is for a buffer that another library's copy or kernel is still using. It does
    /// not wait. If the stream is capturing a graph, the graph keeps the memory too, and it does
    /// not go before this library's next call on `stream` after the capture.
    ///
    /// ```
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// # fn their_upload(_: *const u8, _: *mut std::ffi::c_void) {}
    /// # let pool = cuda_pinned::Pool::builder(&gpu).build()?;
    /// let stream = cuda_pinned::Stream::new(&gpu)?;
    /// let block = pool.alloc::<u8>(4096)?;
    /// their_upload(block.as_ptr(), stream.as_raw());
    /// block.free_after(&stream)?;
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// If CUDA fails. The memory is never used again early: it is leaked and counted, unless a
    /// fault has ended all work.
    pub fn free_after(self, stream: &Stream) -> Result<()> {
        let (device, kept) = (stream.device(), Kept::of(self.into_owner()));
        let error = match with_retries(|| stream.mark(&stream.enter()?, false)) {
            Ok(event) => {
                event.release_after(kept);
                return Ok(());
            }
            Err(error) if error.kind() != ErrorKind::Capturing => error,
            Err(_) => match retain_in_graph(stream, &kept) {
                // A capture that is spoiled already gives no graph.
                Err(error) if error.kind() != ErrorKind::Capturing => error,
                _ => {
                    _ = stream.keep_past_its_work(kept);
                    return Ok(());
                }
            },
        };
        match error.ends_all_work() {
            true => device.release_elsewhere(kept),
            false => device.count_leak(kept.leak()),
        }
        Err(error)
    }
}

fn retain_in_graph(stream: &Stream, kept: &Kept) -> Result<()> {
    let cuda = stream.device().enter()?;
    Recording::of(stream, &cuda)?.map_or(Ok(()), |mut graph| graph.retain(&cuda, kept))
}

/// Drops all the parked memory whose stream has passed, and the scratch and events kept for reuse.
pub(crate) fn reclaim(backend: &Arc<Backend>) {
    if !backend.generation.has_forked() {
        backend.opened().iter().for_each(release_scratch);
        completion(backend).reclaim(None);
        backend.opened().iter().for_each(destroy_spare_events);
        destroy_streams_of_ended_captures(backend);
    }
}

/// Returns to a pool its parked blocks whose stream has passed. It releases nothing else, so it
/// does not stall. The pool must not hold its lock.
pub(crate) fn reclaim_for_pool(device: &Device, pool: PoolId) {
    device.unless_forked(|| completion(device.backend()).reclaim(Some(pool.0)));
}

impl Device {
    /// Lets go of `kept`, which no work uses, for a caller that must not stall. A pool can take
    /// its blocks back at once. After a fork and at exit it is leaked.
    pub(crate) fn release_elsewhere(&self, mut kept: Kept) {
        if self.is_forked_or_exiting() {
            return self.count_leak(kept.leak());
        }
        for last in kept.let_go() {
            completion_to_park(self.backend()).release_unfenced(defer(last), &|| may_spawn(self));
        }
    }

    /// Has the releaser drop `value`, whose destructor may stall or run a user's code.
    pub(crate) fn drop_elsewhere(&self, value: impl Send + 'static) {
        self.release_elsewhere(Kept::of(Foreign {
            device: self.clone(),
            bytes: 0,
            value: Some(value),
        }));
    }

    /// Has the releaser tell the user's hook of `error`.
    pub(super) fn report_elsewhere(&self, error: Error) {
        self.release_elsewhere(Kept::of(Report(self.clone(), Kept::default(), error)));
    }

    /// Releases now, on this thread, the memory of dropped transfers whose work has ended.
    ///
    /// A background thread does the same within about a millisecond, so this is for code that
    /// must know it is done. It does not wait for transfers that are still in flight.
    pub fn reclaim(&self) {
        reclaim(self.backend());
    }
}
