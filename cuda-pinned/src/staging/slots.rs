//! Equal slots of one pinned allocation, each free, leased, or cooling until a stream has passed.
#![forbid(unsafe_code)]

use std::alloc::Layout;
use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AllocOptions, Allocation};
use crate::sync::unpoisoned;
use crate::transfer::{Event, Outcome, Stopped};

pub(super) struct Slots {
    device: Device,
    memory: Arc<Allocation>,
    stride: usize,
    /// Whether a slot may hold padding, and so must be zeroed before it is shown as bytes.
    tainted: Box<[AtomicBool]>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used on top, where it may still be in the cache.
    free: Vec<usize>,
    cooling: Vec<Ticket>,
    issued: u64,
    /// Slots whose work cannot be shown to have ended, and why.
    lost: usize,
    why_lost: Option<Error>,
}

/// A cooling slot.
#[derive(Clone)]
pub(super) struct Ticket {
    pub event: Event,
    index: usize,
    serial: u64,
}

impl Slots {
    /// `count` zeroed slots, each with the layout of `slot`, which is not empty.
    pub fn new(
        device: &Device,
        count: usize,
        slot: Layout,
        options: &AllocOptions,
    ) -> Result<Arc<Self>> {
        let stride = slot.pad_to_align().size();
        let layout = stride
            .checked_mul(count)
            .and_then(|bytes| Layout::from_size_align(bytes, slot.align()).ok())
            .ok_or_else(|| {
                let message = format!("{count} slots of {stride} bytes overflow a size");
                Error::new(ErrorKind::TooLarge, message)
            })?;
        Ok(Arc::new(Self {
            device: device.clone(),
            memory: Arc::new(device.with_reclaiming(|| Allocation::new(device, layout, options))?),
            stride,
            tainted: (0..count).map(|_| AtomicBool::new(false)).collect(),
            state: Mutex::new(State {
                free: (0..count).rev().collect(),
                ..State::default()
            }),
        }))
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn count(&self) -> usize {
        self.tainted.len()
    }

    pub fn slot_bytes(&self) -> usize {
        self.stride
    }

    /// A slot for a stream that may be busy, where it would stay. Half of the slots are kept for
    /// streams that have been seen to move.
    pub fn take_spare(self: &Arc<Self>) -> Result<Option<Lease>> {
        self.take(self.count() / 2)
    }

    /// A slot, if more than `reserve` are free. It fails once every slot is lost.
    pub fn take(self: &Arc<Self>, reserve: usize) -> Result<Option<Lease>> {
        self.device.refuse_if_forked()?;
        let mut state = unpoisoned(self.state.lock());
        if state.free.len() <= reserve {
            // A poll can stall behind another thread's release, so not under the lock.
            let cooling = state.cooling.clone();
            drop(state);
            for ticket in &cooling {
                self.recall(ticket);
            }
            state = unpoisoned(self.state.lock());
        }
        // Lost slots never come back, so the reserve must not wait for them.
        if state.free.len() > reserve.min((self.count() - state.lost).saturating_sub(1)) {
            return Ok(state.free.pop().map(|index| Lease {
                slots: Arc::clone(self),
                index,
                spent: false,
            }));
        }
        match &state.why_lost {
            Some(error) if state.lost == self.count() => Err(error.clone()),
            _ => Ok(None),
        }
    }

    /// Frees the ticket's slot if its stream has passed, unless another thread has done so.
    pub fn recall(&self, ticket: &Ticket) -> Option<Outcome> {
        let outcome = ticket.event.poll()?;
        let mut state = unpoisoned(self.state.lock());
        if let Some(at) = state
            .cooling
            .iter()
            .position(|other| other.serial == ticket.serial)
        {
            state.cooling.remove(at);
            match &outcome {
                Outcome::Unknown(error) => state.lose(error),
                Outcome::Passed | Outcome::Dead(_) => state.free.push(ticket.index),
            }
        }
        Some(outcome)
    }
}

impl State {
    fn lose(&mut self, error: &Error) {
        self.lost += 1;
        self.why_lost = Some(error.clone());
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        if self.device.has_forked() {
            return;
        }
        let bytes = self.memory.bytes();
        let state = unpoisoned(self.state.get_mut());
        let mut pending = Vec::new();
        for ticket in mem::take(&mut state.cooling) {
            match ticket.event.poll() {
                None => pending.push(ticket.event),
                Some(Outcome::Unknown(error)) => state.lose(&error),
                Some(_) => {}
            }
        }
        if let Some(error) = &state.why_lost {
            mem::forget(Arc::clone(&self.memory));
            return self.device.report(bytes, error);
        }
        for event in pending {
            event.park(Arc::clone(&self.memory), bytes, None);
        }
    }
}

/// The sole right to a slot. Dropping it frees the slot, so no work may be using it.
pub(super) struct Lease {
    slots: Arc<Slots>,
    index: usize,
    spent: bool,
}

impl Lease {
    pub fn address(&self) -> usize {
        self.slots.memory.address() + self.index * self.slots.stride
    }

    pub fn bytes(&self) -> usize {
        self.slots.stride
    }

    pub fn taint(&self) {
        self.slots.tainted[self.index].store(true, Ordering::Relaxed);
    }

    /// Whether the slot was tainted. The caller zeroes it if so.
    pub fn untaint(&self) -> bool {
        self.slots.tainted[self.index].swap(false, Ordering::Relaxed)
    }

    /// Gives the slot back for use once `event` has passed.
    pub fn cool(mut self, event: Event) -> Ticket {
        self.spent = true;
        let mut ticket = Ticket {
            event,
            index: self.index,
            serial: 0,
        };
        if !self.slots.device.has_forked() {
            let mut state = unpoisoned(self.slots.state.lock());
            state.issued += 1;
            ticket.serial = state.issued;
            state.cooling.push(ticket.clone());
        }
        ticket
    }

    /// Takes the end of a submission that used the slot. After a failure the slot comes back,
    /// unless work may still be using it.
    pub fn submitted<R>(
        mut self,
        end: Result<R, Stopped>,
    ) -> Result<(Self, R), (Option<Self>, Error)> {
        match end {
            Ok(result) => Ok((self, result)),
            Err(Stopped {
                error,
                settled: true,
            }) => Err((Some(self), error)),
            Err(Stopped {
                error,
                settled: false,
            }) => {
                self.spent = true;
                unpoisoned(self.slots.state.lock()).lose(&error);
                Err((None, error))
            }
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !self.spent && !self.slots.device.has_forked() {
            unpoisoned(self.slots.state.lock()).free.push(self.index);
        }
    }
}
