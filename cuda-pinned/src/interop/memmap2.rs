//! Mappings as memory to pin.

use std::ptr::NonNull;

use memmap2::{Mmap, MmapMut};

use crate::memory::{Exclusive, Shared, StableMemory};

// SAFETY: the mapping stays until it is dropped or remapped. Whoever mapped a file has promised
// that nothing changes it.
unsafe impl StableMemory for Mmap {
    type Item = u8;
    type Access = Shared;

    fn memory(&mut self) -> NonNull<[u8]> {
        NonNull::from(&self[..])
    }
}

// SAFETY: the mapping stays until it is dropped or remapped, and gives out `&mut [u8]`, so nothing
// else may use its bytes.
unsafe impl StableMemory for MmapMut {
    type Item = u8;
    type Access = Exclusive;

    fn memory(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self[..])
    }
}
