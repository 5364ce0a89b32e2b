//! Equal slots of one pinned allocation, each free, taken, or in flight.
#![forbid(unsafe_code)]

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{AllocOptions, Allocation};
use crate::sync::unpoisoned;
use crate::transfer::{Event, Outcome, SubmitError};

pub(super) struct Slots {
    device: Device,
    memory: Arc<Allocation>,
    stride: usize,
    count: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The most recently used on top, where it may still be in the cache.
    free: Vec<usize>,
    /// By the event's stream, its place in that stream, and the slot.
    in_flight: BTreeMap<(u64, u64, usize), Event>,
    /// Slots whose work cannot be shown to have ended, and why.
    lost: usize,
    why_lost: Option<Error>,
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
            count,
            state: Mutex::new(State {
                free: (0..count).rev().collect(),
                ..State::default()
            }),
        }))
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// A slot, if one is free. It fails once every slot is lost.
    pub fn take(self: &Arc<Self>) -> Result<Option<TakenSlot>> {
        self.device.refuse_if_forked()?;
        let mut state = unpoisoned(self.state.lock());
        // Only the oldest slot of each stream is asked about, since the others end after it.
        let mut next_stream = 0;
        while state.free.is_empty()
            && let Some((&key, event)) = state.in_flight.range((next_stream, 0, 0)..).next()
        {
            // A poll can stall behind another thread's release, so not under the lock.
            let event = event.clone();
            drop(state);
            let outcome = event.poll();
            state = unpoisoned(self.state.lock());
            match outcome {
                None => next_stream = key.0 + 1,
                Some(_) if state.in_flight.remove(&key).is_none() => {}
                Some(Outcome::Unknown(error)) => state.lose(&error),
                Some(Outcome::Passed | Outcome::Dead(_)) => state.free.push(key.2),
            }
        }
        if let Some(error) = state.why_lost.as_ref().filter(|_| state.lost == self.count) {
            return Err(error.clone());
        }
        Ok(state.free.pop().map(|index| TakenSlot {
            slots: Arc::clone(self),
            index,
            spent: false,
        }))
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
        let Some(state) = self
            .device
            .unless_forked(|| unpoisoned(self.state.get_mut()))
        else {
            return;
        };
        let bytes = self.memory.bytes();
        let mut pending = Vec::new();
        for event in mem::take(&mut state.in_flight).into_values() {
            match event.poll() {
                None => pending.push(event),
                Some(Outcome::Unknown(error)) => state.lose(&error),
                Some(_) => {}
            }
        }
        if let Some(error) = &state.why_lost {
            mem::forget(Arc::clone(&self.memory));
            return self.device.report(bytes, error);
        }
        for event in pending {
            event.park(Arc::clone(&self.memory), bytes);
        }
    }
}

/// The sole right to a slot. Dropping it frees the slot, so no work may be using it.
pub(super) struct TakenSlot {
    slots: Arc<Slots>,
    index: usize,
    spent: bool,
}

impl TakenSlot {
    pub fn address(&self) -> usize {
        self.slots.memory.address() + self.index * self.slots.stride
    }

    /// Gives the slot back for use once `event` has passed.
    pub fn free_after(mut self, event: Event) {
        self.spent = true;
        if let Some(mut state) = self.slots.device.lock_unless_forked(&self.slots.state) {
            let (stream, number) = event.place();
            state.in_flight.insert((stream, number, self.index), event);
        }
    }

    /// Takes the end of a submission that used the slot. After a failure the slot comes back,
    /// unless work may still be using it.
    pub fn submitted<R>(
        mut self,
        end: Result<R, SubmitError>,
    ) -> Result<(Self, R), (Option<Self>, Error)> {
        match end {
            Ok(result) => Ok((self, result)),
            Err(SubmitError::Settled(error)) => Err((Some(self), error)),
            Err(SubmitError::Unsettled(error)) => {
                self.spent = true;
                unpoisoned(self.slots.state.lock()).lose(&error);
                Err((None, error))
            }
        }
    }
}

impl Drop for TakenSlot {
    fn drop(&mut self) {
        let Slots { device, state, .. } = &*self.slots;
        if !self.spent
            && let Some(mut state) = device.lock_unless_forked(state)
        {
            state.free.push(self.index);
        }
    }
}
