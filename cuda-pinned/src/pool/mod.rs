//! Bounded reuse of pinned memory.
//!
//! A request tries its thread's [`cache`], then the [`arena`], then a new slab ([`resize`]), and
//! last the [`queue`].

mod arena;
#[cfg(all(test, not(loom)))]
mod arena_tests;
mod block;
mod builder;
mod cache;
mod core;
mod fork;
#[cfg(all(test, loom))]
mod loom;
mod queue;
mod report;
mod request;
mod reserve;
mod resize;
mod shared_pool;
mod sizing;
mod state;
mod unfilled;
mod waiting;
#[cfg(all(test, not(loom)))]
mod workload;

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use self::core::PoolCore;
#[cfg(feature = "packed")]
pub(crate) use arena::GRANULE;
pub use builder::PoolBuilder;
pub use report::PoolRegion;
pub use request::{PoolFuture, PoolRequest};
pub use shared_pool::SharedPool;
pub use state::PoolStats;
pub use unfilled::Unfilled;

use crate::device::Device;
#[cfg(doc)]
use crate::error::ErrorKind;
use crate::error::Result;
use crate::memory::PinnedBuf;
use crate::trace::impl_debug;

/// Hands out [`PinnedBuf`]s from a few large pinned allocations, its slabs, under a hard limit.
///
/// A buffer goes back when it is dropped, on any thread, and may outlive the pool's handles. Once
/// the pool is warm it neither pins nor releases, so it never waits for the GPU. Clones are handles
/// to the same pool; dropping the last releases each slab as soon as nothing uses it.
///
/// One live buffer keeps its whole slab pinned, so buffers under 2 MiB are kept together where
/// there is room. A `fork` skips free memory and copies live buffers. It also copies a slab that is
/// being pinned or released, and the shortest free ranges beyond 8,192 in the process. A bare
/// `clone` or `_Fork` copies whole slabs. In a child, requests fail with [`ErrorKind::Forked`].
///
/// ```
/// use cuda_pinned::{ErrorKind, PinnedBuf, Pool};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let pool = Pool::builder(&gpu).limit(1 << 20).build()?;
/// let batch: PinnedBuf<f32> = pool.alloc(200_000)?;
/// assert_eq!(pool.alloc::<f32>(200_000).unwrap_err().kind(), ErrorKind::PoolFull);
///
/// drop(batch);
/// let batch: PinnedBuf<f32> = pool.alloc_dirty(200_000)?;
/// assert_eq!(pool.stats().pin_calls, 1);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Handle>);

/// Counted apart from the blocks, which also keep the shared state alive.
struct Handle(Arc<PoolCore>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Pool {
    /// Starts to describe a pool for this device.
    pub fn builder(device: &Device) -> PoolBuilder {
        PoolBuilder::new(device)
    }

    /// `len` zeroed elements.
    ///
    /// # Errors
    /// [`ErrorKind::PoolFull`] if the limit leaves no room, or other requests are waiting for it.
    /// [`ErrorKind::TooLarge`] if the limit never could. [`ErrorKind::OutOfMemory`] if the system
    /// refuses even the smallest slab that would do.
    #[inline]
    pub fn alloc<T: Zeroable + Copy + 'static>(&self, len: usize) -> Result<PinnedBuf<T>> {
        Ok(self.request(len).now()?.zeroed())
    }

    /// `len` elements that hold whatever this pool's earlier buffers left there.
    ///
    /// Any bytes must be a valid `T`:
    ///
    /// ```compile_fail,E0277
    /// fn flags(pool: &cuda_pinned::Pool) {
    ///     let _ = pool.alloc_dirty::<bool>(8);
    /// }
    /// ```
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    #[inline]
    pub fn alloc_dirty<T: Pod>(&self, len: usize) -> Result<PinnedBuf<T>> {
        Ok(self.request(len).now()?.dirty())
    }

    /// A copy of `values`.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_from_slice<T: Copy + 'static>(&self, values: &[T]) -> Result<PinnedBuf<T>> {
        let room = self.request(values.len()).now()?;
        Ok(room.copied(self.device(), values))
    }

    /// `len` elements, of which element `i` is `value(i)`.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_from_fn<T: Copy + 'static>(
        &self,
        len: usize,
        value: impl FnMut(usize) -> T,
    ) -> Result<PinnedBuf<T>> {
        Ok(self.request(len).now()?.fill_with(value))
    }

    /// Starts a request for `len` elements that can be aligned, and can wait or be awaited.
    #[inline]
    pub fn request<T: Copy + 'static>(&self, len: usize) -> PoolRequest<'_, T> {
        PoolRequest::new(&self.0.0, len)
    }

    /// Fails every request that is waiting now with [`ErrorKind::Cancelled`]. Later ones wait as
    /// usual.
    pub fn cancel_waits(&self) {
        if let Ok(shared) = self.shared() {
            shared.cancel_waits();
        }
    }

    /// Pins memory until the pool has at least `bytes` in all, or its whole limit.
    ///
    /// What is missing is pinned as one slab, so that buffers of any size can fill it. To reserve
    /// the whole limit, idle slabs are released first and become part of it. If a
    /// [`slab_size`](PoolBuilder::slab_size) was set, or the system refuses one piece, it pins
    /// slabs of that size instead.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`] beyond the limit. [`ErrorKind::OutOfMemory`] if the system refuses;
    /// what this call pinned is then released, unless another thread is using it.
    pub fn reserve(&self, bytes: usize) -> Result<()> {
        let shared = self.shared()?;
        (shared.device).with_reclaiming(|| shared.reserve(bytes as u64))
    }

    /// Releases every slab that holds no buffer and has no [`PoolRegion`], and returns their bytes.
    /// Like any release, that stalls the process's CUDA calls until running kernels end.
    ///
    /// # Errors
    /// If CUDA refuses a slab, it stays in the pool and counts against the limit.
    pub fn trim(&self) -> Result<usize> {
        Ok(self.shared()?.trim()? as usize)
    }

    /// The pool's sizes and counters. In a forked child they are all zero.
    pub fn stats(&self) -> PoolStats {
        self.shared()
            .map(|shared| shared.stats())
            .unwrap_or_default()
    }

    /// The slabs as they are now, oldest first, for a network card or another library to register.
    /// Each stays for as long as its [`PoolRegion`] does.
    ///
    /// The pool may add slabs later. To rule that out, [`reserve`](Self::reserve) the whole limit
    /// first, and keep all the regions.
    ///
    /// # Errors
    /// [`ErrorKind::Forked`] in a forked child.
    pub fn regions(&self) -> Result<Vec<PoolRegion>> {
        Ok(self.shared()?.regions())
    }

    /// The device that the pool was built for.
    pub fn device(&self) -> &Device {
        &self.0.0.device
    }

    /// Takes back the blocks of dropped transfers that have ended.
    pub(crate) fn reclaim(&self) {
        self.0.0.reclaim();
    }

    fn shared(&self) -> Result<&Arc<PoolCore>> {
        self.device().refuse_if_forked().map(|()| &self.0.0)
    }
}

impl_debug!([] Pool, |this| Pool { device: this.device(), stats: this.stats() });
