//! Staged copies that own their ordinary memory, and are awaited.

use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll, ready};

use super::Stager;
use super::owned::OwnedCopy;
use super::steps::{Background, Steps};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::DeviceView;
use crate::runtime::Direction;
use crate::trace::impl_debug;
use crate::transfer::sealed::{Bind, Token};
use crate::transfer::{
    DeviceDestination, DeviceSource, Event, EventFuture, Stream, SubmitError, require_equal_lengths,
};

struct Copying<B> {
    /// `None` if the call was refused.
    copy: Option<OwnedCopy>,
    /// One owner, which stays where it is however this is moved. Its slice may lie within it.
    owner: Vec<B>,
}

impl<B: Send + 'static> Steps for Copying<B> {
    fn step(&mut self, stream: &Stream) -> Result<bool> {
        (self.copy.as_mut()).map_or(Ok(false), |copy| copy.step(stream))
    }

    fn short_copy(&self) -> Option<&OwnedCopy> {
        self.copy.as_ref().filter(|copy| copy.is_short())
    }
}

impl<B> Copying<B> {
    fn into_owner(mut self, device: &Device) -> B {
        // It may have the last hold on device memory or on the stager, and freeing those stalls.
        device.drop_elsewhere(self.copy);
        self.owner.pop().expect("it has one owner")
    }
}

/// A copy from [`Stager::upload_async`] or [`Stager::download_async`]. It runs whether or not it is
/// polled, and gives its owner `B` back when it is awaited, under any executor.
///
/// Dropping it cancels it, and never blocks. A copy that has begun goes on for a few milliseconds,
/// and may leave its destination partly written. Both sides stay alive until it has stopped, and a
/// background thread then drops them.
///
/// So a cancelled upload can still write over what later work on your streams puts in its
/// destination. A later [`upload_async`](Stager::upload_async) to that memory lands after it.
#[must_use = "dropping it cancels the copy"]
pub struct Staging<B: Send + 'static> {
    device: Device,
    job: Background<Copying<B>>,
    /// The owner once the job has let go of it, and the end of the copies that were then in flight.
    tail: Option<(B, EventFuture)>,
}

impl<B: Send + 'static> Unpin for Staging<B> {}

impl<B: Send + 'static> Future for Staging<B> {
    type Output = Result<B, Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { device, job, tail } = self.get_mut();
        let (_, end) = match tail {
            Some(tail) => tail,
            None => {
                let (copying, end) = ready!(Pin::new(job).poll(context))
                    .map_err(|failed| failed.map(|copying| copying.into_owner(device)))?;
                tail.insert((copying.into_owner(device), end.into_future()))
            }
        };
        let arrived = ready!(Pin::new(end).poll(context));
        let (owner, _) = tail.take().expect("it was just polled");
        Poll::Ready(match arrived {
            Ok(()) => Ok(owner),
            Err(error) => Err(Failed::returning(error, owner)),
        })
    }
}

impl<B: Send + 'static> Drop for Staging<B> {
    fn drop(&mut self) {
        if let Some((owner, _end)) = self.tail.take() {
            self.device.drop_elsewhere(owner);
        }
    }
}

impl_debug!([B: Send + 'static] Staging<B>, |this| Staging { device: this.device, .. });

impl Stager {
    /// Starts copying `source` to the device, and returns at once. It takes any owner of a slice,
    /// such as a `Vec`, a `Box`, an `Arc` or `Bytes`, and gives it back when the data has arrived.
    ///
    /// The copy starts after the work that is on `stream` now, and holds no thread and no pinned
    /// memory until then. It runs on a stream of its own, so later work on `stream`, and other such
    /// copies, are in no order with it: await it before you start those that need it.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, Result, Stager, Stream};
    ///
    /// async fn round_trip(stager: &Stager, stream: &Stream, body: Vec<u8>) -> Result<Vec<u8>> {
    ///     let dev = DeviceBuf::zeroed_on(stream, body.len())?;
    ///     let body = stager.upload_async(stream, body, &dev).await?;
    ///     Ok(stager.download_async(stream, &dev, body).await?)
    /// }
    /// ```
    ///
    /// # Errors
    /// They come from the future, with the owner: those of [`upload`](Self::upload), and
    /// the system's if it refuses a thread. Device memory that is borrowed from another
    /// library is an [`ErrorKind::InvalidArgument`], since the copy could outlive it.
    /// In a forked child, a copy that the parent started gives [`ErrorKind::Forked`], and may
    /// leak its owner.
    ///
    /// # Aborts
    /// As [`upload`](Self::upload), if the source is pinned.
    pub fn upload_async<T: Copy, B: AsRef<[T]> + Send + 'static>(
        &self,
        stream: &Stream,
        source: B,
        destination: impl DeviceDestination<T>,
    ) -> Staging<B> {
        let owner = vec![source];
        let host = ptr::from_ref(owner[0].as_ref()).cast_mut();
        // SAFETY: the slice is borrowed from the owner.
        unsafe { self.start(stream, Direction::Up, (owner, host), destination) }
    }

    /// As [`upload_async`](Self::upload_async), from the device into `destination`.
    ///
    /// # Errors
    /// As [`upload_async`](Self::upload_async), and [`ErrorKind::ReadOnly`].
    ///
    /// # Aborts
    /// As [`download`](Self::download), if the destination is pinned.
    pub fn download_async<T: Copy, B: AsMut<[T]> + Send + 'static>(
        &self,
        stream: &Stream,
        source: impl DeviceSource<T>,
        destination: B,
    ) -> Staging<B> {
        let mut owner = vec![destination];
        let host = ptr::from_mut(owner[0].as_mut());
        // SAFETY: the slice is borrowed mutably from the owner, and the source is a `DeviceSource`.
        unsafe { self.start(stream, Direction::Down, (owner, host), source) }
    }

    /// # Safety
    /// `host` is a borrow of the one owner. Coming down it is a mutable one, and `memory` holds
    /// valid elements.
    unsafe fn start<T: Copy, B: Send + 'static>(
        &self,
        stream: &Stream,
        direction: Direction,
        (owner, host): (Vec<B>, *mut [T]),
        memory: impl Bind<T>,
    ) -> Staging<B> {
        let job = match self.record_gate(stream, host.len(), &memory) {
            Err(error) => Background::refused(stream, error, Copying { copy: None, owner }),
            Ok((gate, view)) => {
                // SAFETY: the caller's promise. The owner is left alone until the copy is given up.
                let copy = Some(unsafe { OwnedCopy::new(self, direction, host, view) });
                Background::behind(stream.device(), gate, direction, Copying { copy, owner })
            }
        };
        let (device, tail) = (stream.device().clone(), None);
        Staging { device, job, tail }
    }

    /// Checks the call, and gives an event behind the work on `stream`, by which the device memory
    /// exists. That memory is kept until then, so that cancelling frees none behind running kernels.
    fn record_gate<'a, T>(
        &self,
        stream: &Stream,
        len: usize,
        memory: &'a impl Bind<T>,
    ) -> Result<(Event, &'a DeviceView<T>)> {
        require_equal_lengths(len, memory.elements(Token(())))?;
        let view = memory.as_view(Token(())).ok_or_else(|| {
            let message = "the copy could outlive device memory that is only borrowed; pass a \
                           `DeviceBuf`, or give the memory to `DeviceView::from_raw` as its owner";
            Error::new(ErrorKind::InvalidArgument, message)
        })?;
        let mut submission = self.0.submission(stream)?;
        let bound = submission.view(view).and_then(|_| submission.hand_over());
        let work = submission.finish(bound).map_err(SubmitError::into_error)?;
        let gate = work.event.clone();
        work.detach();
        Ok((gate, view))
    }
}
