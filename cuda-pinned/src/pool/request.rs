//! Asking a pool for room: at once, with a deadline, or from a task.
#![forbid(unsafe_code)]

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::arena::{Need, Span};
use super::block::Block;
use super::core::PoolCore;
use super::queue::Pinning;
use super::unfilled::Unfilled;
use super::waiting::QueueEntry;
use super::{cache, sizing};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::layout_of;
use crate::trace::impl_debug;

/// A request for room in a [`Pool`](super::Pool), from [`request`](super::Pool::request).
///
/// Get the room [`now`](Self::now), [`wait`](Self::wait) for it, or `.await` it. Then choose the
/// contents with [`Unfilled`]. Requests that wait are served in the order in which they came.
///
/// ```
/// use std::time::Duration;
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let pool = cuda_pinned::Pool::builder(&gpu).limit(1 << 20).build()?;
/// let room = pool.request::<f32>(1024).align(4096).wait(Duration::from_secs(1))?;
/// assert_eq!(room.zeroed().as_ptr().addr() % 4096, 0);
///
/// async fn block(pool: &cuda_pinned::Pool) -> cuda_pinned::Result<cuda_pinned::PinnedBuf<u8>> {
///     Ok(pool.request(32 << 10).await?.dirty())
/// }
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[must_use = "a request does nothing until it is made"]
pub struct PoolRequest<'a, T> {
    pool: &'a Arc<PoolCore>,
    len: usize,
    align: usize,
    is_lasting: bool,
    element: PhantomData<fn() -> T>,
}

/// How far a request gets without the pool's lock.
enum Start<T> {
    Served(Unfilled<T>),
    Missing(Need),
}

#[cold]
pub(super) fn bad_alignment(align: usize) -> Error {
    let message = format!("cannot align to {align}: use a power of two");
    Error::new(ErrorKind::InvalidArgument, message)
}

impl<'a, T> PoolRequest<'a, T> {
    #[inline]
    pub(super) fn new(pool: &'a Arc<PoolCore>, len: usize) -> Self {
        Self {
            pool,
            len,
            align: pool.options.align,
            is_lasting: false,
            element: PhantomData,
        }
    }

    /// Aligns the buffer to at least this many bytes, a power of two, instead of the pool's default.
    pub fn align(self, align: usize) -> Self {
        Self { align, ..self }
    }

    /// If the pool has to grow for this, it grows by little more.
    #[cfg(feature = "packed")]
    pub(crate) fn lasting(mut self) -> Self {
        self.is_lasting = true;
        self
    }

    /// Takes the room if there is any, pinning a slab if it must.
    ///
    /// # Errors
    /// As [`Pool::alloc`](super::Pool::alloc), and [`ErrorKind::InvalidArgument`] for a bad
    /// alignment.
    #[inline]
    pub fn now(self) -> Result<Unfilled<T>> {
        match self.start()? {
            Start::Served(room) => Ok(room),
            Start::Missing(need) => match self
                .pool
                .device
                .with_reclaiming(|| self.pool.take(need, true))?
            {
                Some(span) => Ok(self.room(span)),
                None => Err(self.pool.refuse(ErrorKind::PoolFull, need)),
            },
        }
    }

    /// Blocks until there is room. [`Duration::MAX`] means no timeout. If this call itself pins or
    /// releases a slab, the timeout does not cut that short.
    ///
    /// # Errors
    /// As [`now`](Self::now), but [`ErrorKind::TimedOut`] in place of a full pool.
    /// [`ErrorKind::Cancelled`] after [`Pool::cancel_waits`](super::Pool::cancel_waits).
    pub fn wait(self, timeout: Duration) -> Result<Unfilled<T>> {
        let need = match self.start()? {
            Start::Served(room) => return Ok(room),
            Start::Missing(need) => need,
        };
        let deadline = Instant::now().checked_add(timeout);
        let span = self.pool.device.with_reclaiming(|| {
            (self.pool.take(need, false).transpose())
                .or_else(|| QueueEntry::join(self.pool, need, Pinning::Here).block_until(deadline))
                .unwrap_or_else(|| Err(self.pool.refuse(ErrorKind::TimedOut, need)))
        })?;
        Ok(self.room(span))
    }

    #[inline]
    fn start(&self) -> Result<Start<T>> {
        if !self.align.is_power_of_two() {
            return Err(bad_alignment(self.align));
        }
        let layout = layout_of::<T>(self.len)?;
        if layout.size() == 0 {
            return Ok(Start::Served(Unfilled::new(None, self.len)));
        }
        self.pool.device.refuse_if_forked()?;
        let need = sizing::need(layout.size() as u64, layout.align().max(self.align) as u64);
        Ok(match cache::take(self.pool, need) {
            Some(block) => Start::Served(Unfilled::new(Some(block), self.len)),
            None => Start::Missing(Need {
                is_lasting: self.is_lasting,
                ..need
            }),
        })
    }

    fn room(&self, span: Span) -> Unfilled<T> {
        Unfilled::new(Some(Block::new(self.pool, span)), self.len)
    }
}

impl<'a, T> IntoFuture for PoolRequest<'a, T> {
    type Output = Result<Unfilled<T>>;
    type IntoFuture = PoolFuture<'a, T>;

    fn into_future(self) -> Self::IntoFuture {
        PoolFuture {
            request: self,
            place: None,
            retried: false,
        }
    }
}

/// An awaited [`PoolRequest`]. It works under any executor, and fails as
/// [`wait`](PoolRequest::wait) does, without the timeout.
///
/// It joins the queue when first polled, and dropping it passes its turn on. A slab that it needs
/// is pinned on another thread, unless the system refuses to start one.
/// While it is not polled it still gets its block in turn, and holds up nobody behind it.
#[must_use = "a future does nothing unless it is polled"]
pub struct PoolFuture<'a, T> {
    request: PoolRequest<'a, T>,
    place: Option<QueueEntry<'a>>,
    retried: bool,
}

impl<T> Future for PoolFuture<'_, T> {
    type Output = Result<Unfilled<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self {
            request,
            place,
            retried,
        } = self.get_mut();
        let queued = match place {
            Some(queued) => request.pool.device.refuse_if_forked().map(|()| queued)?,
            None => match request.start()? {
                Start::Served(room) => return Poll::Ready(Ok(room)),
                Start::Missing(need) => match request.pool.take(need, false)? {
                    Some(span) => return Poll::Ready(Ok(request.room(span))),
                    None => place.insert(QueueEntry::join(request.pool, need, Pinning::Elsewhere)),
                },
            },
        };
        let answer = ready!(queued.poll(context.waker()));
        *place = None;
        if let Err(error) = &answer
            && !std::mem::replace(retried, true)
            && request.pool.device.reclaim_after(error)
        {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(answer.map(|span| request.room(span)))
    }
}

impl_debug!([T] PoolRequest<'_, T>, |this| PoolRequest { len: this.len, align: this.align });

impl_debug!([T] PoolFuture<'_, T>, |this|
    PoolFuture { request: this.request, queued: this.place.is_some() });
