//! What is live on a machine, and what was done wrong.

#![forbid(unsafe_code)]

use std::collections::HashSet;
use std::fmt;

use super::machine::State;
use super::memory::Kind;
use crate::runtime::RawEvent;

/// The state of a simulated machine, from [`Sim::report`](super::Sim::report).
///
/// What belongs to a faulted context is left out, since CUDA refuses to release it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Bytes that are pinned, by allocation or registration.
    pub pinned_bytes: usize,
    /// Live blocks from `cudaHostAlloc`.
    pub host_allocations: usize,
    /// Live ranges from `cudaHostRegister`.
    pub registrations: usize,
    /// Bytes of device memory for which no free has been called.
    pub device_bytes: usize,
    /// Streams that were created and not destroyed.
    pub streams: usize,
    /// Events that are in use. Those that a device keeps for reuse are not counted.
    pub events: usize,
    /// Texture objects that were created and not destroyed.
    pub textures: usize,
    /// Every misuse so far, oldest first.
    pub violations: Vec<Violation>,
}

impl Report {
    /// Whether nothing is live and nothing was done wrong.
    pub fn is_clean(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} pinned bytes in {} allocations and {} registrations, {} device bytes, {} streams, \
             {} events, {} textures",
            self.pinned_bytes,
            self.host_allocations,
            self.registrations,
            self.device_bytes,
            self.streams,
            self.events,
            self.textures,
        )?;
        self.violations.iter().try_for_each(|v| write!(f, "; {v}"))
    }
}

/// A misuse that real CUDA may answer with wrong bytes or a crash instead of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// What was done wrong.
    pub kind: ViolationKind,
    /// The start of the allocation or registration, or the handle, that it was done to.
    pub address: usize,
}

/// The kinds of [`Violation`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ViolationKind {
    /// Memory was freed or unregistered while work on it was queued. That work is skipped.
    ReleasedInFlight,
    /// Memory was unmapped while it was registered. Work on it is skipped. Seen on Linux.
    UnmappedWhileRegistered,
    /// Work came to stream-ordered memory before its allocation did. That work is skipped.
    UsedBeforeAllocation,
    /// Work was queued on a capturing stream by a call that keeps nothing alive for a graph.
    /// It did not run.
    Captured,
    /// Memory was gone by the time that a texture object over it was destroyed.
    ReleasedUnderTexture,
    /// A stream, event or context was used that had been destroyed or is another machine's.
    UnknownHandle,
    /// A destructor that ran in the background freed memory on a stream that it had not created.
    /// The real driver crashes if another thread begins or ends a capture there just then.
    FreedInBackground,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.kind {
            ViolationKind::ReleasedInFlight => "was released in flight",
            ViolationKind::UnmappedWhileRegistered => "was unmapped while registered",
            ViolationKind::UsedBeforeAllocation => "was used before its allocation's turn",
            ViolationKind::ReleasedUnderTexture => "was released before its texture object",
            ViolationKind::Captured => "was given work while capturing",
            ViolationKind::FreedInBackground => "was given a free by a background thread",
            ViolationKind::UnknownHandle => "is not a live handle",
        };
        write!(f, "{:#x} {what}", self.address)
    }
}

impl State {
    pub(super) fn violate(&mut self, kind: ViolationKind, address: usize) {
        self.violations.push(Violation { kind, address });
    }

    pub(super) fn report(&self, spare_events: &HashSet<RawEvent>) -> Report {
        let alive = |context| self.alive(context).is_ok();
        let streams = self.streams.values();
        let events = self.events.iter();
        let mut report = Report {
            streams: streams
                .filter(|stream| stream.created && !stream.closed && alive(stream.context))
                .count(),
            events: events
                .filter(|(id, e)| alive(e.context) && !spare_events.contains(id))
                .count(),
            textures: self.textures.values().filter(|t| alive(t.context)).count(),
            violations: self.violations.clone(),
            ..Report::default()
        };
        for region in self.memory.regions() {
            if region.free_called || !self.is_reachable(region) {
                continue;
            }
            match region.kind {
                Kind::Device { .. } => report.device_bytes += region.bytes,
                Kind::Allocated => {
                    report.host_allocations += 1;
                    report.pinned_bytes += region.bytes;
                }
                Kind::Registered => {
                    report.registrations += 1;
                    report.pinned_bytes += region.bytes;
                }
            }
        }
        report
    }
}
