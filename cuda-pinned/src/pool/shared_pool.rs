//! A pool whose one slab is shared memory.
//!
//! Its books are kept in this process, and it never reads or writes the bytes that it divides.
#![forbid(unsafe_code)]

use std::time::Duration;

use super::sizing::PAGE;
use super::{Pool, PoolStats, Unfilled};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Allocation, HostView};
use crate::trace::impl_debug;

/// Divides pinned [`SharedMemory`](crate::SharedMemory) into blocks, for other processes to fill
/// or read.
///
/// A block is a [`HostView`]. Tell a peer its [`shared_offset`](HostView::shared_offset), and keep
/// the block until that peer has finished with it or has died. It goes back to the pool when its
/// last view, transfer and graph is gone, so one that is in flight is never handed out again.
///
/// A block holds whatever was last written there. It starts at a multiple of 256 bytes, and may
/// have [seams](HostView::seams). The pool belongs to one process, and keeps nothing of its own in
/// the shared bytes. Clones are handles to the same pool.
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use cuda_pinned::{DeviceBuf, SharedMemory, SharedPool, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let memory = SharedMemory::create(1 << 20)?;
/// let pool = SharedPool::new(&gpu, memory.pin(&gpu)?)?;
///
/// let block = pool.alloc(5)?;
/// memory.write(block.shared_offset().unwrap(), b"batch")?; // in any process
///
/// let dev = DeviceBuf::<u8>::zeroed(&gpu, 5)?;
/// Stream::new(&gpu)?.upload(block, &dev)?.wait()?;
/// assert_eq!(pool.stats().used_bytes, 0);
/// # }
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[derive(Clone)]
pub struct SharedPool {
    pool: Pool,
    memory: HostView<u8>,
}

impl SharedPool {
    /// A pool of the whole 4 KiB pages in `memory`, which is all or a slice of what
    /// [`SharedMemory::pin`](crate::SharedMemory::pin) gave. Those pages are its limit. Give each
    /// pool a slice of its own.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] if the view is of other memory, or holds no whole page.
    pub fn new(device: &Device, memory: HostView<u8>) -> Result<Self, Failed<HostView<u8>>> {
        match over(device, &memory) {
            Ok(pool) => Ok(Self { pool, memory }),
            Err(error) => Err(Failed::returning(error, memory)),
        }
    }

    /// A block of `bytes`, if there is room now.
    ///
    /// # Errors
    /// [`ErrorKind::PoolFull`] if there is none in one piece, or other requests are waiting.
    /// [`ErrorKind::TooLarge`] if there never could be.
    pub fn alloc(&self, bytes: usize) -> Result<HostView<u8>> {
        self.view(self.pool.request(bytes).now()?, bytes)
    }

    /// Blocks until there is room. Requests that wait are served in the order in which they came.
    /// [`Duration::MAX`] means no timeout.
    ///
    /// # Errors
    /// [`ErrorKind::TooLarge`], [`ErrorKind::TimedOut`], and [`ErrorKind::Cancelled`] after
    /// [`cancel_waits`](Self::cancel_waits).
    pub fn alloc_timeout(&self, bytes: usize, timeout: Duration) -> Result<HostView<u8>> {
        self.view(self.pool.request(bytes).wait(timeout)?, bytes)
    }

    /// Waits for room, under any executor. Dropping the future passes its turn on.
    ///
    /// # Errors
    /// As [`alloc_timeout`](Self::alloc_timeout), without the timeout.
    pub async fn alloc_async(&self, bytes: usize) -> Result<HostView<u8>> {
        self.view(self.pool.request(bytes).await?, bytes)
    }

    /// As [`Pool::cancel_waits`].
    pub fn cancel_waits(&self) {
        self.pool.cancel_waits();
    }

    /// As [`Pool::stats`]. The whole limit counts as pinned, in one slab.
    pub fn stats(&self) -> PoolStats {
        self.pool.stats()
    }

    fn view(&self, room: Unfilled<u8>, bytes: usize) -> Result<HostView<u8>> {
        match room.into_block() {
            Some(block) => Ok(self.memory.block(block.span.start as usize, bytes, block)),
            None => self.memory.slice(..0),
        }
    }
}

fn over(device: &Device, memory: &HostView<u8>) -> Result<Pool> {
    device.refuse_if_forked()?;
    let refuse = |message: String| Err(Error::new(ErrorKind::InvalidArgument, message));
    if memory.shared_offset().is_none() {
        return refuse(
            "a `SharedPool` needs a view from `SharedMemory::pin`; otherwise use `Pool`".into(),
        );
    }
    let (address, len) = (memory.as_ptr().addr() as u64, memory.len() as u64);
    let start = address.next_multiple_of(PAGE);
    let bytes = (address + len).saturating_sub(start) / PAGE * PAGE;
    if bytes == 0 {
        return refuse(format!(
            "a pool needs a whole page of {PAGE} bytes, and these {len} hold none"
        ));
    }
    let slab = Allocation::kept_elsewhere(start as usize, bytes as usize);
    Ok(Pool::over(device, slab))
}

impl_debug!([] SharedPool, |this| SharedPool { memory: this.memory, stats: this.stats() });
