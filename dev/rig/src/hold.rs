//! Keeping work in flight on purpose.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{ptr, slice, thread};

use cuda_pinned::Stream;

use crate::driver::{self, output};
use crate::{Backend, Error, Grid, Result, Rig, nanos};

const LIMIT: Duration = Duration::from_secs(10);
const SLOTS: usize = 1 << 17;
const PORTABLE_AND_MAPPED: u32 = 3;

/// "Released", set by the host, and "timed out", set by the kernel.
type Slot = [AtomicU32; 2];

/// Mapped memory for every hold of the process. It is never freed, since a free would wait for
/// the held kernels, and no slot is used twice, since its kernel may not have started yet.
#[derive(Debug)]
pub(crate) struct Flags {
    slots: &'static [Slot],
    device_address: u64,
    taken: AtomicUsize,
}

impl Flags {
    /// Needs a current context.
    pub fn new() -> Result<Self> {
        let mut host = ptr::null_mut();
        // SAFETY: the block has room for `SLOTS` slots, is zeroed before it is seen as them, and is
        // never freed.
        unsafe {
            driver::host_alloc(
                &raw mut host,
                SLOTS * size_of::<Slot>(),
                PORTABLE_AND_MAPPED,
            )?;
            host.cast::<Slot>().write_bytes(0, SLOTS);
            Ok(Self {
                slots: slice::from_raw_parts(host.cast(), SLOTS),
                device_address: output(|out| driver::host_address(out, host, 0))?,
                taken: AtomicUsize::new(0),
            })
        }
    }

    fn take(&self) -> Result<(&'static Slot, u64)> {
        let index = self.taken.fetch_add(1, SeqCst);
        let slot = self.slots.get(index);
        let slot = slot.ok_or(Error::Refused("this process has used up its holds"))?;
        Ok((
            slot,
            self.device_address + (index * size_of::<Slot>()) as u64,
        ))
    }
}

/// Blocks a stream until it is released or dropped, or its time runs out.
#[derive(Debug)]
#[must_use = "dropping a hold releases the stream"]
pub struct Hold(Gate);

#[derive(Debug)]
enum Gate {
    Gpu(&'static Slot),
    Sim {
        release: mpsc::Sender<()>,
        timed_out: Arc<AtomicBool>,
    },
}

impl Rig {
    /// Blocks the stream, for ten seconds at most. On a GPU, freeing or unregistering any memory
    /// meanwhile waits that long, and [`Hold::timed_out`] then says so.
    ///
    /// # Errors
    ///
    /// The launch failed.
    pub fn hold(&self, stream: &Stream) -> Result<Hold> {
        self.hold_at_most(stream, LIMIT)
    }

    /// Blocks the stream for `limit` at most.
    ///
    /// # Errors
    ///
    /// The launch failed.
    pub fn hold_at_most(&self, stream: &Stream, limit: Duration) -> Result<Hold> {
        match &self.backend {
            Backend::Gpu(gpu) => {
                let (slot, address) = gpu.flags.take()?;
                // SAFETY: the kernel takes a pointer to a slot, which is never freed, and a time.
                unsafe {
                    gpu.hold
                        .launch(stream, Grid::ONE, &[&address, &nanos(limit)])?
                };
                Ok(Hold(Gate::Gpu(slot)))
            }
            Backend::Sim(sim) => {
                let hold = sim.hold(stream)?;
                let (release, released) = mpsc::channel();
                let timed_out = Arc::new(AtomicBool::new(false));
                let flag = timed_out.clone();
                thread::spawn(move || {
                    let ending = released.recv_timeout(limit);
                    flag.store(ending == Err(RecvTimeoutError::Timeout), SeqCst);
                    hold.release();
                });
                Ok(Hold(Gate::Sim { release, timed_out }))
            }
        }
    }
}

impl Hold {
    /// Lets the stream go on. It makes no CUDA call, so it works while those are stalled.
    pub fn release(&self) {
        match &self.0 {
            Gate::Gpu([released, _]) => released.store(1, SeqCst),
            // Nobody listens once the hold has ended.
            Gate::Sim { release, .. } => _ = release.send(()),
        }
    }

    /// Whether the hold ended by itself, which shows that something waited for it.
    pub fn timed_out(&self) -> bool {
        match &self.0 {
            Gate::Gpu([_, timed_out]) => timed_out.load(SeqCst) != 0,
            Gate::Sim { timed_out, .. } => timed_out.load(SeqCst),
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.release();
    }
}
