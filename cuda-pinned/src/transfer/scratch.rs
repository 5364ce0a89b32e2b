//! The device memory that large kernel transfers pass through: bounded, reused, and given back
//! when idle.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{mem, thread};

use super::release::reclaim;
use super::{Event, Outcome, Stream};
use crate::device::Device;
use crate::error::{Result, with_retries};
use crate::memory::{Backing, DeviceBuf};
use crate::os::{background, process::unless_exiting};
use crate::sync::unpoisoned;

/// A lane is freed between one and two of these after its last work has ended. Getting
/// 128 MiB anew takes about 0.8 ms on an H200, which is a third of the job that needs it.
const LINGER: Duration = Duration::from_millis(250);

/// How transfers use scratch. `bench beside` compares other values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    limit: usize,
    /// A smaller job is over before the engines' few microseconds would pay.
    pub least_bytes: usize,
    /// How many chunks can be on their way.
    pub slots: usize,
    /// For a kernel that stays within the device, and so should be over at once.
    blocks: Option<u32>,
}

impl Settings {
    /// By default, `each` for every multiprocessor.
    pub fn blocks(&self, device: &Device, each: u32) -> u32 {
        (self.blocks).unwrap_or(each * device.properties().multiprocessors)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            limit: 256 << 20,
            least_bytes: 4 << 20,
            slots: 3,
            blocks: None,
        }
    }
}

/// Scratch, and a stream for the kernels that use it. One job at a time enqueues on it.
pub(super) struct Lane {
    pub stream: Stream,
    /// It exists in the order of `stream`.
    pub memory: DeviceBuf<u8>,
}

struct Resting {
    lane: Lane,
    /// Behind all of its work, on the stream of its last job.
    last: Event,
    is_stale: bool,
}

#[derive(Default)]
struct State {
    settings: Settings,
    resting: Vec<Resting>,
    has_thread: bool,
}

/// One device's.
#[derive(Default)]
pub(super) struct Scratch {
    state: Mutex<State>,
    /// Allocated, and not yet freed.
    bytes: Arc<AtomicUsize>,
}

/// A part of the limit.
struct Charge(Arc<AtomicUsize>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

/// Allocated in stream order, since `cudaFree` would wait for the user's kernels.
struct LaneMemory {
    stream: Stream,
    address: usize,
    _charge: Charge,
}

impl Backing for LaneMemory {
    fn release(&mut self, _: &Device) -> Result<()> {
        let cuda = with_retries(|| self.stream.enter())?;
        // SAFETY: the allocation was made on this stream, and all work that used it has ended.
        cuda.call("cudaFreeAsync", |rt| unsafe {
            rt.device_free_async(self.address, self.stream.raw())
        })?;
        // This is when the driver's pool lets other allocators have it.
        _ = self.stream.synchronize_in(&cuda);
        Ok(())
    }
}

impl Scratch {
    /// A lane for work on `stream`, with the largest of the rising `sizes` that can be had.
    pub fn take(&self, stream: &Stream, sizes: &[usize]) -> Option<Lane> {
        let (device, queue) = (stream.device(), stream.queue_id());
        let (limit, mut ours) = {
            let mut state = unpoisoned(self.state.lock());
            let is_ours = |one: &mut Resting| {
                one.last.place().0 == queue || matches!(one.last.poll(), Some(Outcome::Passed))
            };
            let ours = Vec::from_iter(state.resting.extract_if(.., is_ours));
            (state.settings.limit, ours)
        };
        ours.sort_unstable_by_key(|one| one.lane.memory.len());
        let lane = sizes.iter().rev().find_map(|&bytes| {
            match ours.iter().position(|one| one.lane.memory.len() >= bytes) {
                Some(at) => Some(ours.remove(at).lane),
                None => {
                    // Equal tensors pack to sizes that differ a little.
                    let lane = self.allocate(device, bytes + bytes / 32, limit);
                    let lane = lane.or_else(|| self.allocate(device, bytes, limit))?;
                    // The new one serves whatever these did.
                    ours.clear();
                    Some(lane)
                }
            }
        });
        ours.into_iter().for_each(|one| self.keep(device, one));
        lane
    }

    fn allocate(&self, device: &Device, bytes: usize, limit: usize) -> Option<Lane> {
        let within = |taken: usize| taken.checked_add(bytes).filter(|&all| all <= limit);
        self.bytes.fetch_update(Relaxed, Relaxed, within).ok()?;
        let _charge = Charge(Arc::clone(&self.bytes), bytes);
        let stream = Stream::urgent(device).ok()?;
        // SAFETY: `stream` keeps its handle live.
        let address = device.call("cudaMallocAsync", |rt| unsafe {
            rt.device_alloc_async(bytes, stream.raw())
        });
        let address = address.ok()?;
        let backing = Box::new(LaneMemory {
            stream: stream.clone(),
            address,
            _charge,
        });
        let memory = DeviceBuf::from_backing(device, (address, bytes), bytes, Some(backing));
        Some(Lane { stream, memory })
    }

    /// Keeps `lane` a while for the next job. Its work ends at `last`, and holds its memory.
    pub fn give_back(&self, device: &Device, lane: Lane, last: Event) {
        let resting = Resting {
            lane,
            last,
            is_stale: false,
        };
        self.keep(device, resting);
    }

    fn keep(&self, device: &Device, resting: Resting) {
        device.backend().extensions.set_reclaim(reclaim);
        let mut state = unpoisoned(self.state.lock());
        if !state.has_thread {
            let its_device = device.clone();
            let run = move || background::run(|| free_when_idle(&its_device));
            state.has_thread = background::spawn(device.runtime(), "cuda-pinned-idle", run).is_ok();
        }
        // The limit may have been lowered while it was out.
        if state.has_thread && self.bytes.load(Relaxed) <= state.settings.limit {
            state.resting.push(resting);
        }
    }
}

fn free_when_idle(device: &Device) {
    let scratch = device.extension::<Scratch>();
    let goes_on = || {
        let mut state = unpoisoned(scratch.state.lock());
        let is_idle =
            |one: &mut Resting| one.last.is_done() && mem::replace(&mut one.is_stale, true);
        let _idle = Vec::from_iter(state.resting.extract_if(.., is_idle));
        let goes_on = !state.resting.is_empty();
        state.has_thread = goes_on;
        drop(state);
        goes_on
    };
    thread::sleep(LINGER);
    while unless_exiting(goes_on) == Some(true) {
        thread::sleep(LINGER);
    }
}

/// Frees the lanes that are idle, and the others when their work has ended.
pub(super) fn release_scratch(device: &Device) {
    let scratch = device.extension::<Scratch>();
    let resting = mem::take(&mut unpoisoned(scratch.state.lock()).resting);
    drop(resting);
}

impl Device {
    /// Caps the device memory that this device's transfers borrow, all together, and returns the
    /// old cap. That is 256 MiB at first.
    ///
    /// Large packed transfers, and scattered pieces that are one run on the host, pass through
    /// this scratch so that the copy engines carry them. It is freed within 0.5 s of its last
    /// use, or by [`reclaim`](Self::reclaim). A transfer that finds none has its kernel reach host
    /// memory directly, which slows other kernels.
    ///
    /// # Errors
    /// [`Forked`](crate::ErrorKind::Forked) in a forked child.
    pub fn set_max_scratch(&self, bytes: usize) -> Result<usize> {
        self.refuse_if_forked()?;
        let scratch = self.extension::<Scratch>();
        let old = mem::replace(&mut unpoisoned(scratch.state.lock()).settings.limit, bytes);
        release_scratch(self);
        Ok(old)
    }

    /// Sets the least job, the slots and the blocks. `None` is the default.
    #[cfg(feature = "__tuning")]
    #[doc(hidden)]
    pub fn tune_scratch(&self, [least_bytes, slots, blocks]: [Option<usize>; 3]) {
        let (scratch, usual) = (self.extension::<Scratch>(), Settings::default());
        let settings = &mut unpoisoned(scratch.state.lock()).settings;
        settings.least_bytes = least_bytes.unwrap_or(usual.least_bytes);
        settings.slots = slots.unwrap_or(usual.slots).max(1);
        settings.blocks = blocks.map(|blocks| blocks.clamp(1, 1 << 16) as u32);
    }

    /// Not for a forked child.
    pub(crate) fn scratch_settings(&self) -> Settings {
        unpoisoned(self.extension::<Scratch>().state.lock()).settings
    }
}
