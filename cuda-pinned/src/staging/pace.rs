//! Whether a job's stream is moving, and when to let it run dry.
#![forbid(unsafe_code)]

use crate::error::Result;
use crate::transfer::{Event, Stream};

pub(super) struct Pace {
    /// The job's earliest event. Until that passes, the stream is busy with the caller's work.
    gate: Option<Event>,
    /// As last seen by [`stream_moves`](Self::stream_moves).
    pub gate_passed: bool,
    latest: Event,
    /// The bytes enqueued since the stream last ran dry, and how many of them make a burst.
    sent: usize,
    burst: usize,
}

impl Pace {
    pub fn new(burst: usize) -> Self {
        Self {
            gate: None,
            gate_passed: false,
            latest: Event::NONE,
            sent: 0,
            burst,
        }
    }

    pub fn has_gate(&self) -> bool {
        self.gate.is_some()
    }

    /// Makes sure that the job has an event on its stream, and says whether that has passed.
    pub fn place_gate(&mut self, stream: &Stream) -> Result<bool> {
        if self.gate.is_none() {
            self.gate = Some(stream.mark(&stream.enter()?, false)?);
        }
        Ok(self.stream_moves())
    }

    pub fn stream_moves(&mut self) -> bool {
        self.gate_passed = self.gate_passed || self.gate.as_ref().is_some_and(Event::is_done);
        self.gate_passed
    }

    /// Whether to enqueue more now, or else to let the stream run dry first.
    pub fn may_send(&mut self) -> bool {
        if self.sent >= self.burst && self.stream_moves() {
            if !self.latest.is_done() {
                return false;
            }
            self.sent = 0;
        }
        true
    }

    pub fn note_bytes(&mut self, bytes: usize) {
        self.sent = self.sent.saturating_add(bytes);
    }

    pub fn note_event(&mut self, event: &Event) {
        self.gate.get_or_insert_with(|| event.clone());
        self.latest = event.clone();
    }
}
