//! Memory that is pinned as several adjacent registrations, and the seams where those meet.
#![forbid(unsafe_code)]

use std::iter::StepBy;
use std::mem;
use std::ops::Range;

/// A range that is cut every `part` bytes from its start. Both are multiples of [`GRAIN`].
///
/// [`GRAIN`]: Self::GRAIN
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Parts {
    pub start: usize,
    pub bytes: usize,
    pub part: usize,
}

impl Parts {
    /// The largest page of any supported system, so that no two parts share a page.
    pub const GRAIN: usize = 64 << 10;

    pub fn holds(&self, address: usize, bytes: usize) -> bool {
        address >= self.start && address + bytes <= self.start + self.bytes
    }

    /// The bytes from `address` to where the next part starts, or would start.
    pub fn room_at(&self, address: usize) -> usize {
        self.part - (address - self.start) % self.part
    }

    pub fn seams(&self, address: usize, bytes: usize) -> Seams {
        match self.room_at(address) {
            first if first < bytes => Seams {
                first,
                end: bytes,
                step: self.part,
            },
            _ => Seams::default(),
        }
    }

    /// Cuts a range at its seams, if it lies in parts. The results count from `address`.
    pub fn split(
        parts: Option<Self>,
        address: usize,
        bytes: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let seams = parts.map_or_else(Seams::default, |parts| parts.seams(address, bytes));
        let mut start = 0;
        (seams.offsets().chain([bytes])).map(move |end| mem::replace(&mut start, end)..end)
    }
}

/// The seams within some range, in bytes from its start. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Seams {
    first: usize,
    end: usize,
    step: usize,
}

impl Seams {
    pub fn offsets(self) -> StepBy<Range<usize>> {
        (self.first..self.end).step_by(self.step.max(1))
    }
}
