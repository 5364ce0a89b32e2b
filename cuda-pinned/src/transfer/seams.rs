//! Work on memory that is pinned in parts. CUDA refuses a copy that runs from one into the next.

use super::Submission;
use crate::device::{Parts, Seams};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pinned;
use crate::runtime::Direction;
use crate::runtime::image::{Copy2d, Rows};

impl Submission<'_> {
    /// The parts that a host range lies in, if it crosses a seam.
    #[inline]
    pub(super) fn parts_across(&self, address: usize, bytes: usize) -> Result<Option<Parts>> {
        let registry = &self.device().backend().registry;
        if address % Parts::GRAIN + bytes <= Parts::GRAIN || !registry.has_had_seams() {
            return Ok(None);
        }
        self.device().refuse_if_forked()?;
        let parts = registry.find(address).and_then(|region| region.parts);
        Ok(parts.filter(|parts| parts.room_at(address) < bytes))
    }

    /// One copy for each part.
    ///
    /// # Safety
    /// As [`copy`](Self::copy).
    pub(super) unsafe fn copy_in_parts(
        &mut self,
        parts: Parts,
        direction: Direction,
        (host, device): (usize, usize),
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: each is a part of the caller's ranges.
        Parts::split(Some(parts), host, bytes).try_for_each(|part| unsafe {
            self.copy(
                direction,
                host + part.start,
                device + part.start,
                part.len(),
            )
        })
    }

    /// Enqueues a copy of rows, of which there is at least one.
    ///
    /// # Safety
    /// As [`copy`](Self::copy), for each row.
    pub(crate) unsafe fn copy_2d(&mut self, direction: Direction, mut rest: Copy2d) -> Result<()> {
        let span = (rest.height - 1) * rest.host.pitch + rest.row_bytes;
        let parts = self.parts_across(rest.host.address, span)?;
        while rest.height > 0 {
            let Copy2d { host, device, .. } = rest;
            let fit = parts.map_or(rest.height, |parts| {
                parts.room_at(host.address) / host.pitch
            });
            let height = fit.clamp(1, rest.height);
            if fit == 0 {
                // SAFETY: this is one of the caller's rows, which has a seam in it or just after.
                unsafe { self.copy(direction, host.address, device.address, rest.row_bytes) }?;
            } else {
                let (copy, bytes) = (Copy2d { height, ..rest }, height * rest.row_bytes);
                // SAFETY: these are some of the caller's rows, and `self` keeps the stream live.
                self.enqueue("cudaMemcpy2DAsync", bytes, |rt, stream| unsafe {
                    rt.copy_2d_async(direction, copy, stream)
                })?;
            }
            let skip = |rows: Rows| Rows {
                address: rows.address.wrapping_add(height.wrapping_mul(rows.pitch)),
                ..rows
            };
            (rest.host, rest.device, rest.height) =
                (skip(host), skip(device), rest.height - height);
        }
        Ok(())
    }

    /// As [`require_pinned`](Self::require_pinned), and the range may cross seams if a kernel can.
    /// The pin is that of its first byte.
    pub(super) fn require_reachable(
        &mut self,
        address: usize,
        bytes: usize,
    ) -> Result<(Pinned, Seams)> {
        let Some(parts) = self.parts_across(address, bytes)? else {
            return Ok((
                self.require_pinned((address, bytes), Direction::Up)?,
                Seams::default(),
            ));
        };
        let first = parts.room_at(address);
        for part in Parts::split(Some(parts), address, bytes) {
            let pin = self.require_pinned((address + part.start, 1), Direction::Up)?;
            if pin.device_start != pin.start {
                let message = format!(
                    "the memory has a seam {first} bytes in, and {:?} gives each part addresses of \
                     its own; lend the parts separately, or pin with a larger `part_size`",
                    self.device()
                );
                return Err(Error::new(ErrorKind::NotPinned, message).with_bytes(bytes));
            }
        }
        let pin = self.require_pinned((address, first), Direction::Up)?;
        Ok((pin, parts.seams(address, bytes)))
    }
}
