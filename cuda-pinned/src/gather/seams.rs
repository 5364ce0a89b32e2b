//! Pieces of memory that is pinned in parts.
//!
//! A batch may not cross a seam, and a device may see each part at an address of its own. So each
//! piece is cut at the seams, and translated through the pin of its part.
#![forbid(unsafe_code)]

use super::table::Located;
use crate::device::Parts;
use crate::error::Result;
use crate::memory::Pinned;
use crate::runtime::Direction;
use crate::transfer::Submission;

/// The pins that a run's pieces lie in, by address.
pub(super) struct PiecePins(Vec<Pinned>);

impl PiecePins {
    /// `None` unless every host range is pinned, and some of them in parts.
    pub fn find(
        submission: &mut Submission<'_>,
        ranges: impl Iterator<Item = (usize, usize)>,
        direction: Direction,
    ) -> Result<Option<Self>> {
        if !submission.device().backend().registry.has_had_seams() {
            return Ok(None);
        }
        let mut pins = Self(Vec::new());
        for (mut address, bytes) in ranges {
            let end = address + bytes;
            while address < end {
                let index = pins.index(address);
                if pins.0.get(index).is_none_or(|pin| address < pin.start) {
                    let Some(pin) = submission.pin_at(address, direction)? else {
                        return Ok(None);
                    };
                    pins.0.insert(index, pin);
                }
                let pin = &pins.0[index];
                if !pin.holds_across_seams(address, end - address) {
                    return Ok(None);
                }
                address = pin.start + pin.bytes;
            }
        }
        Ok(pins.0.iter().any(|pin| pin.parts.is_some()).then_some(pins))
    }

    /// Of the first pin that ends after `address`.
    fn index(&self, address: usize) -> usize {
        (self.0).partition_point(|pin| pin.start + pin.bytes <= address)
    }

    /// Takes the pieces that were found, at the host's addresses, and gives them at the device's.
    pub fn split(&self, pieces: impl Iterator<Item = Located>) -> Vec<Located> {
        let pin = |address| &self.0[self.index(address)];
        let mut split = Vec::with_capacity(pieces.size_hint().1.unwrap_or(0));
        for Located {
            host,
            device,
            bytes,
        } in pieces
        {
            split.extend(
                Parts::split(pin(host).parts, host, bytes).map(|part| Located {
                    host: pin(host + part.start).device_address(host + part.start),
                    device: device + part.start,
                    bytes: part.len(),
                }),
            );
        }
        split
    }
}
