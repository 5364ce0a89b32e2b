//! What is kept for each device: the cap on the kernels' blocks, and their cursors.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::Format;
use super::part::PART_BYTES;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::kernels::Module;
use crate::runtime::packed::{CURSORS, TILE};
use crate::sync::unpoisoned;

/// As for the gather kernel. `bench packed --set blocks=...` compares others.
const DEFAULT_BLOCKS: u32 = 64;

pub(super) struct Kernels {
    max_blocks: AtomicU32,
    pub part_bytes: AtomicUsize,
    /// For each format, the thousandths that its last two downloads shrank to.
    shares: Mutex<[[u64; 2]; 2]>,
    free_cursors: Mutex<Vec<u16>>,
}

impl Default for Kernels {
    fn default() -> Self {
        Self {
            max_blocks: AtomicU32::new(DEFAULT_BLOCKS),
            part_bytes: AtomicUsize::new(PART_BYTES),
            shares: Mutex::default(),
            free_cursors: Mutex::new((0..CURSORS as u16).collect()),
        }
    }
}

impl Kernels {
    pub fn of(device: &Device) -> Result<Arc<Self>> {
        device.refuse_if_forked()?;
        Ok(device.extension())
    }

    /// The thousandths that the next download will probably shrink to.
    pub fn expected_share(&self, format: Format) -> u64 {
        // Just over what real data needs: 0.686 to 0.692 for bf16, and 0.84 for f32.
        let usual = match format {
            Format::Bf16 => 695,
            Format::F32 => 850,
        };
        // One odd tensor among others changes nothing.
        let [older, newer] = unpoisoned(self.shares.lock())[format as usize];
        (older.min(newer) + 3).clamp(usual, 950)
    }

    pub fn max_blocks(&self) -> u32 {
        self.max_blocks.load(Relaxed)
    }
}

/// One of the counters in the kernels' module, with which a download's blocks share out its room.
/// It is zero while it is free, since a download's last tile leaves it so.
pub(super) struct Cursor {
    device: Device,
    kernels: Arc<Kernels>,
    /// `None` once it is retired.
    index: Option<u16>,
}

impl Cursor {
    pub fn take(device: &Device) -> Result<Self> {
        let kernels = Kernels::of(device)?;
        let Some(index) = unpoisoned(kernels.free_cursors.lock()).pop() else {
            let message = format!(
                "{device:?} has its limit of {CURSORS} packed downloads that are in flight, or \
                 that a failed launch cut short; wait for some"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        };
        Ok(Self {
            device: device.clone(),
            kernels,
            index: Some(index),
        })
    }

    pub fn index(&self) -> u32 {
        self.index.expect("a retired cursor is not used").into()
    }

    /// Tells later downloads what its own has made of `bytes`, if those are enough to go by.
    pub fn note(&self, format: Format, bytes: usize, packed: usize) {
        if bytes >= 4 * TILE
            && let Some(mut shares) = self.device.lock_unless_forked(&self.kernels.shares)
        {
            let [_, newer] = shares[format as usize];
            shares[format as usize] = [newer, packed as u64 * 1000 / bytes as u64];
        }
    }

    /// Keeps it from other downloads for good, because its last tile may never come.
    pub fn retire(&mut self) {
        self.index = None;
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        let free = &self.kernels.free_cursors;
        (self.device).unless_forked(|| unpoisoned(free.lock()).extend(self.index));
    }
}

/// Loads the kernels for `device` now, unless they are loaded.
///
/// Otherwise the first packed transfer loads them. That compiles them, and can wait for every
/// kernel that is running on the device, so a server calls this as it starts.
///
/// # Errors
/// Why the driver refuses them. They need a driver for CUDA 12.1, and compute capability 7.5.
pub fn load_kernels(device: &Device) -> Result<()> {
    device.enter()?.load(Module::Packed, true).map(drop)
}

/// Sets how many bytes a part of a later download has at most. `None` is the default.
#[cfg(feature = "__tuning")]
pub fn set_part_bytes(device: &Device, bytes: Option<usize>) -> Result<()> {
    let bytes = bytes.unwrap_or(PART_BYTES).max(1);
    Kernels::of(device)?.part_bytes.store(bytes, Relaxed);
    Ok(())
}

/// Caps the thread blocks of each later packed transfer on `device` whose kernel reaches host
/// memory itself: one under 4 MiB, or one that finds no [scratch](Device::set_max_scratch).
///
/// It returns the old cap, which is 64 at first. Fewer leave more of the GPU to other kernels, and
/// too few are slow.
///
/// # Errors
/// [`InvalidArgument`](ErrorKind::InvalidArgument) for zero.
pub fn set_max_blocks(device: &Device, blocks: u32) -> Result<u32> {
    if blocks == 0 {
        let message = "the packing kernels need at least one block";
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    Ok(Kernels::of(device)?.max_blocks.swap(blocks, Relaxed))
}
