//! A staged copy whose two sides its job owns, made a step at a time or along with others.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use super::Stager;
use super::steps::STEP;
use crate::error::Result;
use crate::memory::DeviceView;
use crate::runtime::Direction;
use crate::transfer::Stream;

type Byte = MaybeUninit<u8>;

#[derive(Debug)]
pub struct OwnedCopy {
    stager: Stager,
    direction: Direction,
    host: usize,
    device: DeviceView<Byte>,
    done: usize,
    /// The bytes of a step, which are whole elements.
    step: usize,
}

impl OwnedCopy {
    /// # Safety
    /// `host` is as long as `device`. Whenever a method copies, it may be borrowed: shared going
    /// up, and mutably coming down, when `device` also holds valid elements.
    pub(super) unsafe fn new<T: Copy>(
        stager: &Stager,
        direction: Direction,
        host: *mut [T],
        device: &DeviceView<T>,
    ) -> Self {
        // A small stager is a slow one, and its steps are as much shorter.
        let step = STEP.min(stager.0.blocks.capacity().saturating_mul(2));
        Self {
            stager: stager.clone(),
            direction,
            host: host.expose_provenance(),
            device: device.bytes_for_work(),
            done: 0,
            step: step.next_multiple_of(size_of::<T>().max(1)),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.device.len()
    }

    pub(super) fn is_short(&self) -> bool {
        self.bytes() <= self.step
    }

    fn host(&self, start: usize, bytes: usize) -> *mut [Byte] {
        ptr::slice_from_raw_parts_mut(ptr::with_exposed_provenance_mut(self.host + start), bytes)
    }

    /// Copies the next part, and says whether there is more.
    pub(super) fn step(&mut self, stream: &Stream) -> Result<bool> {
        let (done, bytes) = (self.done, self.step.min(self.bytes() - self.done));
        let (host, part) = (
            self.host(done, bytes),
            self.device.slice(done..done + bytes)?,
        );
        // SAFETY: both are the same part of what `new` was promised.
        let copied = unsafe {
            match self.direction {
                Direction::Up => self.stager.upload(stream, &*host, part),
                Direction::Down => (self.stager).download(stream, part.assume_valid(), &mut *host),
            }
        };
        copied.map_err(|error| {
            let transferred = done as u64 + error.transferred().unwrap_or(0);
            error.after(transferred)
        })?;
        self.done += bytes;
        Ok(self.done < self.bytes())
    }

    /// Makes the leading copies that share a stager as one job of it, if there are several, and
    /// says how many it has made. They are different copies, of one direction.
    pub(super) fn make_together(copies: &[&Self], stream: &Stream) -> usize {
        let Some(first) = copies.first() else {
            return 0;
        };
        let is_alike = |copy: &&&Self| Arc::ptr_eq(&copy.stager.0, &first.stager.0);
        let copies = &copies[..copies.iter().take_while(is_alike).count()];
        if copies.len() < 2 {
            return 0;
        }
        let (mut up, mut down) = (first.stager.uploads(stream), first.stager.downloads(stream));
        for copy in copies {
            let (host, device) = (copy.host(0, copy.bytes()), &copy.device);
            // SAFETY: what `new` was promised. The job ends within this call, and only one runs.
            unsafe {
                match copy.direction {
                    Direction::Up => _ = up.slice(&*host, device),
                    Direction::Down => _ = down.slice(device.assume_valid(), &mut *host),
                }
            }
        }
        let made = match first.direction {
            Direction::Up => up.run(),
            Direction::Down => down.run(),
        };
        made.map_or(0, |()| copies.len())
    }
}
