//! Transfers that own their host memory.

use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{mem, ptr};

use super::lifecycle::{InFlight, Kept, SubmitError};
use super::waits::TaskWait;
use super::{
    DeviceDestination, DeviceSource, Event, HostDestination, HostSource, Outcome, Stream,
    Submission,
};
use crate::error::{Failed, Result};
use crate::memory::{Owner, Token, within};
use crate::runtime::Direction;
use crate::trace::impl_debug;

const GIVEN_BACK: &str = "the transfer has given its buffer back already";

/// Marks a [`Transfer`] whose buffer the GPU may be writing, so that it cannot be read.
#[derive(Debug)]
pub enum Opaque {}

/// Marks a [`Transfer`] whose buffer the GPU only reads.
#[derive(Debug)]
pub enum Readable {}

/// A [`Transfer`] whose [`source`](Transfer::source) can be read meanwhile.
pub type Upload<B> = Transfer<B, Readable>;

/// Work in flight that owns its buffer `B`, and gives it back from [`wait`](Self::wait) or
/// `.await`, under any executor.
///
/// Dropping it neither blocks nor cancels the work: a background thread keeps its memory, host and
/// device, and releases it when the work has ended. Forgetting it leaks that memory.
///
/// ```
/// use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u32>::zeroed(&gpu, 3)?);
/// let upload = stream.upload(PinnedBuf::from_slice(&gpu, &[1, 2, 3])?, &dev)?;
/// let download = stream.download(&dev, cuda_pinned::alloc(&gpu, 3)?)?; // queued behind it
/// assert_eq!(download.wait()?[..], upload.source()[..]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[must_use = "dropping a transfer gives up its buffer"]
pub struct Transfer<B: Send + 'static, A = Opaque> {
    event: Event,
    /// `None` once it has been given back.
    buffer: Option<B>,
    /// What `B` does as an owner, which a bound here would show to users.
    give_up: fn(&mut Kept, B),
    leak: fn(&B, Token) -> usize,
    arrive: fn(&mut B, bool, Token),
    kept: Kept,
    watch: TaskWait,
    access: PhantomData<fn() -> A>,
}

impl<B: Send + 'static, A> Transfer<B, A> {
    /// Has `enqueue` start work on `buffer`, which stays out of reach until that work has ended.
    /// The memory that the work uses must stay where it is when `buffer` is moved.
    pub(crate) fn start<'a>(
        stream: &'a Stream,
        mut buffer: B,
        enqueue: impl FnOnce(&mut Submission<'a>, &mut B) -> Result<()>,
    ) -> Result<Self, Failed<B>>
    where
        B: Owner,
    {
        // Declared after `buffer`, so a panic waits for the stream before it drops the buffer.
        let mut submission = Submission::new(stream);
        let enqueued = enqueue(&mut submission, &mut buffer);
        Self::of(submission, enqueued, buffer)
    }

    /// Ends a submission whose work uses `buffer`, as [`Submission::finish`] does.
    pub(crate) fn of(
        submission: Submission<'_>,
        enqueued: Result<()>,
        buffer: B,
    ) -> Result<Self, Failed<B>>
    where
        B: Owner,
    {
        let device = submission.device();
        match submission.finish(enqueued) {
            Ok(in_flight) => Ok(Self::new(in_flight, buffer)),
            Err(SubmitError::Settled(error)) => Err(Failed::returning(error, buffer)),
            Err(SubmitError::Unsettled(error)) => {
                device.count_leak(buffer.leak(Token(())));
                mem::forget(buffer);
                Err(Failed::leaked(error))
            }
        }
    }

    fn new(InFlight { event, kept }: InFlight, buffer: B) -> Self
    where
        B: Owner,
    {
        let (buffer, watch) = (Some(buffer), TaskWait::default());
        Self {
            event,
            buffer,
            give_up: Kept::take_over,
            leak: B::leak,
            arrive: B::arrive,
            kept,
            watch,
            access: PhantomData,
        }
    }

    /// Whether [`wait`](Self::wait) would return at once, with success or with an error.
    pub fn is_done(&self) -> bool {
        self.event.is_done()
    }

    /// Waits for at most `timeout`, mostly asleep, and returns [`is_done`](Self::is_done). The
    /// transfer goes on either way.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        self.event.wait_timeout(timeout)
    }

    /// Waits for the work to end, and gives the buffer back.
    ///
    /// # Errors
    /// If the GPU faulted, the buffer comes back with the error, and a destination may be half
    /// written. If the driver cannot say whether the work has ended, the buffer is leaked.
    ///
    /// # Panics
    /// If the transfer was polled to its end already.
    pub fn wait(mut self) -> Result<B, Failed<B>> {
        let outcome = self.event.settle();
        self.conclude(outcome)
    }

    fn conclude(&mut self, outcome: Outcome) -> Result<B, Failed<B>> {
        let mut buffer = self.buffer.take().expect(GIVEN_BACK);
        match outcome {
            Outcome::Passed => {
                (self.arrive)(&mut buffer, true, Token(()));
                Ok(buffer)
            }
            Outcome::Dead(error) => {
                (self.arrive)(&mut buffer, false, Token(()));
                Err(Failed::returning(error, buffer))
            }
            Outcome::Unknown(error) => {
                let own = (self.leak)(&buffer, Token(()));
                let lost = own.saturating_add(mem::take(&mut self.kept).leak());
                mem::forget(buffer);
                if let Some(device) = self.event.device() {
                    device.count_leak(lost);
                }
                Err(Failed::leaked(error))
            }
        }
    }
}

impl<B: Send + 'static> Upload<B> {
    /// The buffer that is being uploaded.
    ///
    /// # Panics
    /// If the transfer was polled to its end already.
    pub fn source(&self) -> &B {
        self.buffer.as_ref().expect(GIVEN_BACK)
    }
}

// The work uses memory that the buffer points to, not the buffer itself.
impl<B: Send + 'static, A> Unpin for Transfer<B, A> {}

impl<B: Send + 'static, A> Future for Transfer<B, A> {
    type Output = Result<B, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let Some(outcome) = this.event.poll() else {
            this.watch.arm(&this.event, context.waker());
            return Poll::Pending;
        };
        let result = this.conclude(outcome);
        if let Some(device) = this.event.device() {
            // Freeing device memory waits for running kernels, which an executor must not.
            device.release_elsewhere(mem::take(&mut this.kept));
        }
        Poll::Ready(result)
    }
}

impl<B: Send + 'static, A> Drop for Transfer<B, A> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            // An awaited event has no buffer to keep.
            if size_of::<B>() > 0 || mem::needs_drop::<B>() {
                (self.give_up)(&mut self.kept, buffer);
            }
            self.event.release_after(mem::take(&mut self.kept));
        }
        // Last, since it runs a waker's destructor, which may panic.
        self.watch.disarm(&self.event);
    }
}

/// The point in the stream at which the transfer ends.
impl<B: Send + 'static, A> AsRef<Event> for Transfer<B, A> {
    fn as_ref(&self) -> &Event {
        &self.event
    }
}

impl_debug!([B: Send + 'static, A] Transfer<B, A>, |this| Transfer { event: this.event, .. });

/// An awaited [`Event`]. It works under any executor, and ends as [`Event::wait`] does.
#[derive(Debug)]
#[must_use = "a future does nothing unless it is polled"]
pub struct EventFuture(Transfer<()>);

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll(context).map_err(Into::into)
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        let (event, kept) = (self, Kept::default());
        EventFuture(Transfer::new(InFlight { event, kept }, ()))
    }
}

fn part_of<T>(all: *const [T], range: impl RangeBounds<usize>) -> Result<*const [T]> {
    let range = within(range, all.len())?;
    let start = all.cast::<T>().wrapping_add(range.start);
    Ok(ptr::slice_from_raw_parts(start, range.len()))
}

impl Stream {
    /// Starts copying `source` to the device. It takes the buffer until the copy has ended.
    ///
    /// # Errors
    /// [`LengthMismatch`](crate::ErrorKind::LengthMismatch),
    /// [`WrongDevice`](crate::ErrorKind::WrongDevice) and
    /// [`Capturing`](crate::ErrorKind::Capturing) enqueue nothing. If CUDA itself fails, the call
    /// waits for the stream. The buffer comes back.
    pub fn upload<T: Copy, B: HostSource<T>>(
        &self,
        source: B,
        destination: impl DeviceDestination<T>,
    ) -> Result<Upload<B>, Failed<B>> {
        self.upload_range(source, .., destination)
    }

    /// As [`upload`](Self::upload), for a range of `source`. The whole buffer comes back.
    ///
    /// # Errors
    /// As [`upload`](Self::upload), and [`OutOfBounds`](crate::ErrorKind::OutOfBounds).
    pub fn upload_range<T: Copy, B: HostSource<T>>(
        &self,
        source: B,
        range: impl RangeBounds<usize>,
        destination: impl DeviceDestination<T>,
    ) -> Result<Upload<B>, Failed<B>> {
        Transfer::start(self, source, |submission, source| {
            let part = part_of(source.host_ptr(Token(())), range)?;
            // SAFETY: the transfer owns the source until the work ends, and only shares it.
            unsafe { submission.copy_slice(Direction::Up, part, destination) }
        })
    }

    /// Starts copying from the device into `destination`. It takes the buffer until the copy has
    /// ended.
    ///
    /// # Errors
    /// As [`upload`](Self::upload), and [`ReadOnly`](crate::ErrorKind::ReadOnly).
    pub fn download<T: Copy, B: HostDestination<T>>(
        &self,
        source: impl DeviceSource<T>,
        destination: B,
    ) -> Result<Transfer<B>, Failed<B>> {
        self.download_range(source, destination, ..)
    }

    /// As [`download`](Self::download), into a range of `destination`. The whole buffer comes
    /// back.
    ///
    /// # Errors
    /// As [`download`](Self::download), and [`OutOfBounds`](crate::ErrorKind::OutOfBounds).
    pub fn download_range<T: Copy, B: HostDestination<T>>(
        &self,
        source: impl DeviceSource<T>,
        destination: B,
        range: impl RangeBounds<usize>,
    ) -> Result<Transfer<B>, Failed<B>> {
        Transfer::start(self, destination, |submission, destination| {
            let part = part_of(destination.host_ptr_mut(Token(())), range)?;
            // SAFETY: the transfer owns the destination until the work ends, and shows none of
            // it. A `DeviceSource` holds valid elements.
            unsafe { submission.copy_slice(Direction::Down, part, source) }
        })
    }
}
