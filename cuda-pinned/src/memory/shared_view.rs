//! What a view of shared memory knows about its place.

use bytemuck::Pod;

use super::{HostView, PinnedBuf, Release, forward_owner};

/// A pool's block of shared memory, which keeps that memory until it is back.
struct SharedBlock {
    block: PinnedBuf<u8>,
    _whole: HostView<u8>,
}

forward_owner!([] SharedBlock => block;);

impl HostView<u8> {
    /// A view of `bytes` at `address` within this one, whose last handle discards `block`.
    pub(crate) fn block(&self, address: usize, bytes: usize, block: Box<dyn Release>) -> Self {
        assert!(address >= self.address && address + bytes <= self.address + self.len());
        let owner = SharedBlock {
            block: PinnedBuf::keeping(Some(block)),
            _whole: self.clone(),
        };
        // SAFETY: the range lies in a view that the owner keeps.
        unsafe { Self::from_owner((address, bytes), Some(owner), self.memory.shared) }
    }
}

impl<T: Pod> HostView<T> {
    /// How many bytes into its [`SharedMemory`](super::SharedMemory) the view starts, or `None`
    /// if it is of other memory. Addresses differ between processes, so this is what they tell each
    /// other.
    pub fn shared_offset(&self) -> Option<usize> {
        Some(self.address - self.memory.shared?.start)
    }

    /// Where one registration ends and the next begins, in bytes from the start of the view. Only
    /// [`SharedMemory`](super::SharedMemory) has such seams.
    ///
    /// This library's calls work across them. CUDA refuses a copy call that crosses one, so split
    /// another library's copies here, or choose a [`part_size`](super::PinJob::part_size) that
    /// leaves none.
    pub fn seams(&self) -> impl ExactSizeIterator<Item = usize> + use<T> {
        let (parts, bytes) = (self.memory.shared, self.len() * size_of::<T>());
        let seams = parts.map(|parts| parts.seams(self.address, bytes));
        seams.unwrap_or_default().offsets()
    }
}
