//! Pinning shared memory in parts.

use std::ops::ControlFlow;
use std::time::Instant;
use std::{mem, thread};

use super::pin::Pin;
use super::{HostView, Owner, SharedMemory, Token};
use crate::device::{Device, Parts};
use crate::error::{Error, ErrorKind, Result};
use crate::os::{self, Claim, Pages};
use crate::progress::Progress;
use crate::trace::impl_debug;

/// Registering took 22 to 60 ms a GiB (H200, driver 580), and other threads' CUDA calls wait for it.
const DEFAULT_PART: usize = 256 << 20;

/// A pause of this share of each call lets a waiting thread take the driver's lock before we do.
const PAUSE_DIVISOR: u32 = 32;

impl SharedMemory {
    /// Pins the memory for every GPU of this process, and gives a view of all of it.
    ///
    /// Any number of processes may do so, each as often as it likes. The view has a mapping of its
    /// own, so it can outlive `self`, and the pin ends with its last handle. More than 256 MiB is
    /// pinned in parts: see [`HostView::seams`].
    ///
    /// # Errors
    /// As [`PinJob::run`].
    pub fn pin(&self, device: &Device) -> Result<HostView<u8>> {
        self.pinning(device).run()
    }

    /// As [`pin`](Self::pin), with a choice of part size, progress and cancelling.
    pub fn pinning<'a>(&'a self, device: &'a Device) -> PinJob<'a> {
        PinJob {
            memory: self,
            device,
            part: DEFAULT_PART,
            watcher: Box::new(|_| ControlFlow::Continue(())),
        }
    }
}

/// How [`SharedMemory`] is to be pinned, from [`SharedMemory::pinning`].
///
/// ```
/// # #[cfg(target_os = "linux")] {
/// use std::ops::ControlFlow;
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let memory = cuda_pinned::SharedMemory::create(3 << 20)?;
/// let job = memory.pinning(&gpu).part_size(2 << 20).on_progress(|progress| {
///     println!("{} of {} bytes", progress.done, progress.total);
///     ControlFlow::Continue(())
/// });
/// assert!(job.run()?.seams().eq([2 << 20]));
/// # }
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
#[must_use = "nothing is pinned until it is run"]
pub struct PinJob<'a> {
    memory: &'a SharedMemory,
    device: &'a Device,
    part: usize,
    watcher: Box<dyn FnMut(Progress) -> ControlFlow<()> + 'a>,
}

impl<'a> PinJob<'a> {
    /// The bytes in each registration: a multiple of 64 KiB, or else no less than the memory's
    /// size, which leaves no seam. The default is 256 MiB.
    ///
    /// Other threads' CUDA calls wait while a part is registered. The driver refuses a part of
    /// 512 GiB, and Linux 6.11 to 6.13 refuse one over 2 GiB.
    pub fn part_size(self, bytes: usize) -> Self {
        Self {
            part: bytes,
            ..self
        }
    }

    /// Calls `watcher` on the calling thread after each part. [`ControlFlow::Break`] cancels.
    pub fn on_progress(self, watcher: impl FnMut(Progress) -> ControlFlow<()> + 'a) -> Self {
        let watcher = Box::new(watcher);
        Self { watcher, ..self }
    }

    /// Pins the memory. After a failure the parts that were pinned are released, and the contents
    /// are as they were.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidArgument`] for a bad part size, and [`ErrorKind::Cancelled`].
    /// [`ErrorKind::Unsupported`] if the device cannot register memory. [`ErrorKind::OutOfMemory`]
    /// if the driver refuses, or if the memory has holes and there is no room to fill them.
    pub fn run(mut self) -> Result<HostView<u8>> {
        let (device, file, bytes) = (self.device, &self.memory.file, self.memory.len());
        self.check()?;
        let _claim = match file.absent_bytes() {
            0 => None,
            absent => Some(device.with_reclaiming(|| Claim::new(absent))?),
        };
        let pages = file.map(device.runtime())?;
        let parts = Parts {
            start: pages.address(),
            bytes,
            part: self.part.min(bytes.next_multiple_of(Parts::GRAIN)),
        };
        let mut pinned = PinnedMapping {
            pins: Vec::new(),
            pages: Some(pages),
            bytes,
        };
        for offset in (0..bytes).step_by(parts.part) {
            let range = (parts.start + offset, parts.part.min(bytes - offset));
            // The driver would map the pages on one thread, and stall all others meanwhile.
            os::populate_shared(device.runtime(), range, None)?;
            // SAFETY: `pinned` unmaps the pages only after every pin is released.
            let register = || unsafe { Pin::register_part(device, range, parts) };
            let done = offset + range.1;
            let pin = giving_way(done < bytes, || device.with_reclaiming(register))?;
            pinned.pins.push(pin);
            let progress = Progress {
                done: done as u64,
                total: bytes as u64,
            };
            if (self.watcher)(progress).is_break() {
                let message = format!("pinning was cancelled after {done} of {bytes} bytes");
                return Err(Error::new(ErrorKind::Cancelled, message).with_bytes(bytes));
            }
        }
        // SAFETY: the owner keeps the mapping, whose file cannot shrink, and lends no reference.
        Ok(unsafe { HostView::from_owner((parts.start, bytes), Some(pinned), Some(parts)) })
    }

    fn check(&self) -> Result<()> {
        let (device, part) = (self.device, self.part);
        device.refuse_if_forked()?;
        if part < self.memory.len() && (part == 0 || !part.is_multiple_of(Parts::GRAIN)) {
            let message = format!("cannot pin in parts of {part} bytes: use a multiple of 64 KiB");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        if !device.properties().can_register {
            let message =
                format!("{device:?} cannot register memory, so it cannot pin shared memory");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(())
    }
}

impl_debug!([] PinJob<'_>, |this| PinJob { memory: this.memory, part_size: this.part, .. });

/// Makes a call that stalls other threads, and lets them in before the next if `more` follow.
fn giving_way<R>(more: bool, call: impl FnOnce() -> Result<R>) -> Result<R> {
    let began = Instant::now();
    call().inspect(|_| {
        if more {
            thread::sleep(began.elapsed() / PAUSE_DIVISOR);
        }
    })
}

/// A mapping of shared memory, and the pins on it so far.
struct PinnedMapping {
    pins: Vec<Pin>,
    /// `None` once leaked.
    pages: Option<Pages>,
    bytes: usize,
}

impl Drop for PinnedMapping {
    fn drop(&mut self) {
        while let Some(pin) = self.pins.pop() {
            // SAFETY: work in flight keeps the view that owns this, and the pin is dropped next.
            let released = giving_way(!self.pins.is_empty(), || unsafe { pin.release() });
            if let Err(error) = released
                && let Some(pages) = self.pages.take()
            {
                // Unmapped while registered, the addresses would deliver stale bytes when reused.
                mem::forget(pages);
                pin.device().report(self.bytes, &error);
            }
        }
    }
}

impl Owner for PinnedMapping {
    fn leak(&self, _: Token) -> usize {
        self.bytes
    }
}
