//! Pinned memory as [`Bytes`], which is also the way into Arrow, and `Bytes` as memory to pin.

use std::ops::Deref;
use std::ptr::NonNull;

use bytemuck::NoUninit;
use bytes::Bytes;

use crate::memory::{PinnedBuf, Registered, Shared, StableMemory};

struct AsBytes<B>(B);

impl<T: NoUninit, B: Deref<Target = [T]>> AsRef<[u8]> for AsBytes<B> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// The same memory, still pinned. The last clone releases it, or returns it to its pool.
///
/// ```
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let host = cuda_pinned::PinnedBuf::from_slice(&gpu, b"pinned")?;
/// assert_eq!(bytes::Bytes::from(host).slice(..3), "pin");
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
impl<T: NoUninit + Send> From<PinnedBuf<T>> for Bytes {
    fn from(buffer: PinnedBuf<T>) -> Self {
        Self::from_owner(AsBytes(buffer))
    }
}

/// The same memory, still pinned. The last clone unregisters it and drops the owner.
impl<O: StableMemory<Item: NoUninit + Send> + Send + 'static> From<Registered<O>> for Bytes {
    fn from(registered: Registered<O>) -> Self {
        Self::from_owner(AsBytes(registered))
    }
}

// SAFETY: a handle keeps its bytes alive and in place, and no other can make them mutable while
// this one exists.
unsafe impl StableMemory for Bytes {
    type Item = u8;
    type Access = Shared;

    fn memory(&mut self) -> NonNull<[u8]> {
        NonNull::from(&self[..])
    }
}
