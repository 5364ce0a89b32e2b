//! One run of a plan: the checks that need its buffers, and then the work.

use std::borrow::Cow;
use std::ops::Range;

use super::check::Side;
use super::plan::PlanRef;
use super::relay::relay;
use super::route::Route;
use super::seams::PiecePins;
use super::table::{Located, for_each_launch};
use super::{Method, Piece};
use crate::error::Result;
use crate::memory::Pinned;
use crate::runtime::Direction;
use crate::transfer::Submission;
use crate::transfer::sealed::{Bind, Token};

/// A run's host buffers.
pub(super) struct HostBuffers {
    addresses: Vec<usize>,
    lengths: Vec<usize>,
    /// Of an element.
    size: usize,
    /// Whether two of them can share bytes, as views can.
    pub may_overlap: bool,
}

impl HostBuffers {
    pub fn new<T>(slices: impl Iterator<Item = *const [T]>) -> Self {
        let (addresses, lengths) = slices
            .map(|slice| (slice.expose_provenance(), slice.len()))
            .unzip();
        Self {
            addresses,
            lengths,
            size: size_of::<T>(),
            may_overlap: false,
        }
    }

    /// The address and size of each piece.
    fn ranges(&self, plan: &PlanRef<'_>) -> impl Iterator<Item = (usize, usize)> {
        plan.pieces.numbered().map(|(_, Piece { host, len, .. })| {
            (
                self.addresses[host.index] + host.offset * self.size,
                len * self.size,
            )
        })
    }

    /// Where kernels reach each buffer, or `None` if the span of one does not lie in a single pin.
    fn mapped(
        &self,
        submission: &mut Submission<'_>,
        spans: &[Range<usize>],
        direction: Direction,
    ) -> Result<Option<Cow<'_, [usize]>>> {
        /// Buffers from a pool come from a few pins, in any order.
        const REMEMBERED: usize = 8;
        let mut recent = Vec::<Pinned>::with_capacity(REMEMBERED);
        // Usually a kernel reaches host memory at the host's own addresses.
        let mut mapped = Cow::from(&self.addresses);
        for (index, (span, &address)) in spans.iter().zip(&self.addresses).enumerate() {
            let (skipped, bytes) = (span.start * self.size, span.len() * self.size);
            if bytes == 0 {
                continue;
            }
            let start = address + skipped;
            let pin = match recent.iter().find(|pin| pin.holds(start, bytes)) {
                Some(&pin) => pin,
                None => match submission.pin_at(start, direction)? {
                    Some(pin) if pin.holds(start, bytes) => {
                        recent.truncate(REMEMBERED - 1);
                        recent.insert(0, pin);
                        pin
                    }
                    _ => return Ok(None),
                },
            };
            let reached = pin.device_address(start);
            if reached != start {
                mapped.to_mut()[index] = reached.wrapping_sub(skipped);
            }
        }
        Ok(Some(mapped))
    }
}

impl PlanRef<'_> {
    /// The pieces, in buffers that start at these addresses.
    fn located<'a>(
        &'a self,
        hosts: &'a [usize],
        devices: &'a [usize],
        size: usize,
    ) -> impl Iterator<Item = Located> + Clone + 'a {
        self.pieces.numbered().map(move |(_, piece)| Located {
            host: hosts[piece.host.index].wrapping_add(piece.host.offset * size),
            device: devices[piece.device.index] + piece.device.offset * size,
            bytes: piece.len * size,
        })
    }

    pub(super) fn choose(
        &self,
        submission: &mut Submission<'_>,
        hosts: &HostBuffers,
    ) -> Result<Method> {
        submission.device().refuse_if_forked()?;
        let spans = self.pieces.fit(Side::Host, &hosts.lengths)?;
        Ok(match hosts.mapped(submission, spans, Direction::Up)? {
            None if PiecePins::find(submission, hosts.ranges(self), Direction::Up)?.is_none() => {
                Method::Loop
            }
            _ => Route::choose(submission, *self, hosts.size)?.method(),
        })
    }

    /// Checks, binds and enqueues.
    ///
    /// # Safety
    /// `hosts` are slices of `T` that stay as the direction needs until the work ends: unwritten
    /// going up; unused, and apart from each other, coming down. Views need only stay alive. Coming
    /// down, `devices` hold valid elements.
    pub(super) unsafe fn run<'a, T>(
        &self,
        submission: &mut Submission<'a>,
        direction: Direction,
        hosts: &HostBuffers,
        devices: Vec<impl Bind<T> + 'a>,
    ) -> Result<()> {
        // First, since a plan's memory of its checks is behind locks.
        submission.device().refuse_if_forked()?;
        let (pieces, size) = (self.pieces, size_of::<T>());
        let host_spans = pieces.fit(Side::Host, &hosts.lengths)?;
        let lengths = Vec::from_iter(devices.iter().map(|device| device.elements(Token(()))));
        let device_spans = pieces.fit(Side::Device, &lengths)?;
        pieces.require_disjoint(match direction {
            Direction::Up => Side::Device,
            Direction::Down => Side::Host,
        })?;
        if pieces.count == 0 || size == 0 {
            return Ok(());
        }
        if direction == Direction::Down && hosts.may_overlap && host_spans.len() > 1 {
            pieces.require_disjoint_views(Side::Host, host_spans, &hosts.addresses, size)?;
        }
        let mapped = hosts.mapped(submission, host_spans, direction)?;
        let pins = match mapped {
            Some(_) => None,
            None => PiecePins::find(submission, hosts.ranges(self), direction)?,
        };
        let route = if mapped.is_some() || pins.is_some() {
            Route::choose(submission, *self, size)?
        } else {
            // A buffer that is not one pin may hold several, each with its own terms.
            for (address, _) in hosts.ranges(self) {
                submission.host(address, direction)?;
            }
            Route::Loop
        };

        let mut bound = Vec::with_capacity(devices.len());
        for device in devices {
            bound.push(device.bind(submission)?);
        }
        if direction == Direction::Up && device_spans.len() > 1 {
            pieces.require_disjoint_views(Side::Device, device_spans, &bound, size)?;
        }

        let by_loop = matches!(route, Route::Loop);
        let addresses = mapped
            .as_deref()
            .filter(|_| !by_loop)
            .unwrap_or(&hosts.addresses);
        let located = self.located(addresses, &bound, size);
        let total = pieces.elements.saturating_mul(size);
        if let Route::Kernel(kernel) = route {
            let pieces = self.located(&hosts.addresses, &bound, size);
            // SAFETY: as below. A kernel is chosen for pinned memory alone.
            if unsafe {
                relay(
                    submission,
                    (kernel, direction),
                    &self.options,
                    pieces,
                    (self.pieces.count, total),
                )
            }? {
                return Ok(());
            }
        }
        // SAFETY: the pieces were checked and bound above, and the caller vouches for `hosts`.
        unsafe {
            match pins.filter(|_| !by_loop) {
                Some(pins) => self.enqueue(
                    submission,
                    direction,
                    route,
                    pins.split(located).into_iter(),
                    total,
                ),
                None => self.enqueue(submission, direction, route, located, total),
            }
        }
    }

    /// # Safety
    /// Each piece lies in bound device memory and in host memory that stays as for
    /// [`run`](Self::run). A loop has the host's addresses. The others have the device's, within
    /// one pin for each piece.
    unsafe fn enqueue(
        &self,
        submission: &mut Submission<'_>,
        direction: Direction,
        route: Route,
        mut pieces: impl Iterator<Item = Located>,
        total: usize,
    ) -> Result<()> {
        match route {
            Route::Kernel(kernel) => {
                for_each_launch(pieces, direction, &self.options, |launch, bytes| {
                    // SAFETY: each piece lies in bound device memory and in a pin that the device
                    // reaches, for which the caller vouches. No two write the same byte.
                    unsafe { submission.launch(kernel, launch, bytes) }
                })
            }
            // Unlike a plain copy, a batch takes the addresses at which the device sees the memory.
            Route::Batch => {
                let (mut host, mut device, mut bytes): (Vec<_>, Vec<_>, Vec<_>) = pieces
                    .map(|copy| (copy.host as u64, copy.device as u64, copy.bytes))
                    .collect();
                let (to, from) = match direction {
                    Direction::Up => (&mut device, &mut host),
                    Direction::Down => (&mut host, &mut device),
                };
                // SAFETY: each piece lies in bound device memory and in one of `hosts`, for which
                // the caller vouches. No two write the same byte, and none reads what one writes.
                submission.enqueue("cuMemcpyBatchAsync", total, |rt, stream| unsafe {
                    rt.copy_batch(to, from, &mut bytes, stream)
                })
            }
            Route::Loop => {
                // SAFETY: each piece lies in bound device memory and in one of `hosts`, for which
                // the caller vouches.
                pieces.try_for_each(|copy| unsafe {
                    submission.copy(direction, copy.host, copy.device, copy.bytes)
                })
            }
        }
    }
}
