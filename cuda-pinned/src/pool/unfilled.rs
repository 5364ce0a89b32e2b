//! How a block becomes a buffer, and how it comes back.
//!
//! Every byte of a free block is initialised and is no part of a pointer. Slabs start as zeroes,
//! and a block that may have held anything but plain numbers is zeroed on its way back.

use std::any::TypeId;
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};

use bytemuck::{Pod, Zeroable};

use super::block::Block;
use super::cache;
use crate::trace::impl_debug;

use crate::device::Device;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{Owner, PinnedBuf, PoolId, Release, Token};
use crate::os;

impl Block {
    fn zero(&mut self, bytes: usize) {
        assert!(bytes as u64 <= self.span.bytes);
        // SAFETY: the span is this block's alone, its slab is not released while it is taken, and
        // a buffer gives up its block only once no transfer has it.
        unsafe { os::zero(self.pool.device.runtime(), self.span.start as usize, bytes) };
    }
}

impl Release for Block {
    fn release(self: Box<Self>) -> Result<(), (Box<dyn Release>, Error)> {
        if let Err(error) = self.pool.device.refuse_if_forked() {
            return Err((self, error));
        }
        self.discard();
        Ok(())
    }

    fn discard(mut self: Box<Self>) {
        if self.pool.device.refuse_if_forked().is_err() {
            self.pool.device.count_leak(self.span.bytes as usize);
            return mem::forget(self);
        }
        if self.needs_scrub {
            self.zero(self.span.bytes as usize);
            (self.needs_scrub, self.span.zeroed) = (false, true);
        }
        if self.parked || os::background::is_on() {
            // The thread that ends dropped transfers never asks for a block.
            self.give_back();
        } else {
            cache::put(self);
        }
    }

    #[cfg(feature = "packed")]
    fn shrink(&mut self, bytes: usize) {
        let kept = super::sizing::need(bytes as u64, self.pool.options.align as u64).bytes;
        if kept < self.span.bytes
            && !(self.needs_scrub || self.parked)
            && let Some(mut state) = self.pool.lock_unless_forked()
        {
            state.arena.shrink(&mut self.span, kept);
            self.pool.settle(state);
        }
    }
}

impl Owner for Block {
    /// All of its slab stays pinned, which is counted with the earliest block to be lost there.
    fn leak(&self, _: Token) -> usize {
        let Some(mut state) = self.pool.lock_unless_forked() else {
            return self.span.bytes as usize;
        };
        state.lost_blocks += 1;
        let is_news = state.lost_slabs.insert(self.span.slab);
        usize::from(is_news) * state.arena.memory(self.span.slab).bytes()
    }

    fn pool(&self, _: Token) -> Option<PoolId> {
        Some(self.pool.id())
    }

    fn park(&mut self, _: Token) {
        if !self.parked
            && let Some(mut state) = self.pool.lock_unless_forked()
        {
            self.parked = true;
            state.parked += self.span.bytes;
        }
    }
}

/// Whether `T` is known, without a bound that says so, to hold neither padding nor pointers.
#[inline]
fn is_primitive<T: 'static>() -> bool {
    macro_rules! among {
        ($($number:ty)*) => { $(TypeId::of::<T>() == TypeId::of::<$number>())||* };
    }
    among!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64 bool char)
}

/// Room in a pool for some elements, as a [`PoolRequest`](super::PoolRequest) gives it. Choose
/// its contents to get the buffer. Dropping it returns the room.
#[must_use = "dropping it returns the room to the pool"]
pub struct Unfilled<T> {
    /// `None` if the elements take no bytes. Otherwise it is large enough and aligned for them.
    block: Option<Box<Block>>,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T> Unfilled<T> {
    #[inline]
    pub(super) fn new(block: Option<Box<Block>>, len: usize) -> Self {
        Self {
            block,
            len,
            element: PhantomData,
        }
    }

    /// For a block that never becomes a buffer. The caller discards it.
    pub(super) fn into_block(mut self) -> Option<Box<Block>> {
        self.block.take()
    }
}

impl<T: Copy + 'static> Unfilled<T> {
    /// Zeroes. Memory that is known to be zero is not written again.
    #[inline]
    pub fn zeroed(mut self) -> PinnedBuf<T>
    where
        T: Zeroable,
    {
        if let Some(block) = self.block.as_mut().filter(|block| !block.span.zeroed) {
            block.zero(self.len * size_of::<T>());
        }
        // SAFETY: every byte of the elements is zero, and zeroes are a valid `T`.
        unsafe { self.into_buffer(is_primitive::<T>()).assume_init() }
    }

    /// Whatever the pool's earlier buffers left there.
    #[inline]
    pub fn dirty(self) -> PinnedBuf<T>
    where
        T: Pod,
    {
        // SAFETY: a free block holds initialised bytes alone, and any such bytes are a valid `T`.
        unsafe { self.into_buffer(true).assume_init() }
    }

    /// Element `i` is `value(i)`.
    pub fn fill_with(self, value: impl FnMut(usize) -> T) -> PinnedBuf<T> {
        self.into_buffer(is_primitive::<T>()).init_from_fn(value)
    }

    /// A copy of `values`.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] unless there are as many as were asked for. The room comes
    /// back.
    pub fn copy_from(self, values: &[T]) -> Result<PinnedBuf<T>, Failed<Self>> {
        if values.len() != self.len {
            let message = format!("{} values cannot fill room for {}", values.len(), self.len);
            let error = Error::new(ErrorKind::LengthMismatch, message);
            return Err(Failed::returning(error, self));
        }
        let device = self.block.as_ref().map(|block| block.pool.device.clone());
        Ok(match device {
            Some(device) => self.copied(&device, values),
            None => self.fill_with(|index| values[index]),
        })
    }

    /// For a pool whose blocks nobody ever reads as values, and which so need no scrubbing.
    pub(crate) fn unscrubbed(self) -> PinnedBuf<MaybeUninit<T>> {
        self.into_buffer(true)
    }

    pub(super) fn copied(self, device: &Device, values: &[T]) -> PinnedBuf<T> {
        self.into_buffer(is_primitive::<T>())
            .init_from_slice(device, values)
    }

    /// `plain` says that a `T` holds neither padding nor pointers.
    #[inline]
    fn into_buffer(mut self, plain: bool) -> PinnedBuf<MaybeUninit<T>> {
        let Some(mut block) = self.block.take() else {
            return PinnedBuf::without_memory(self.len);
        };
        // Written only when it changes: two threads' boxes can share a cache line.
        if block.span.zeroed || !plain {
            (block.span.zeroed, block.needs_scrub) = (false, !plain);
        }
        // SAFETY: the block was taken for `len` elements of `T`, and the buffer now owns it.
        unsafe { PinnedBuf::from_memory(block.span.start as usize, self.len, block) }
    }
}

impl<T> Drop for Unfilled<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(block) = self.block.take() {
            block.discard();
        }
    }
}

impl_debug!([T] Unfilled<T>, |this| Unfilled { len: this.len });
