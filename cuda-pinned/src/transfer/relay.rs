//! Having the copy engines carry a kernel's bytes across the link.
//!
//! A kernel that reaches host memory itself slows every other kernel for as long as the link takes,
//! and the engines cost them next to nothing. So the kernel works between the user's memory and
//! scratch, on a stream of its own, while the user's stream copies another chunk.

use super::scratch::Scratch;
use super::{Event, Submission, SubmitError};
use crate::error::Result;
use crate::runtime::Direction;

/// A chunk lies as far past a multiple of this in scratch as on the host.
const ALIGN: usize = 256;

/// Where each of `count` slots starts, and then where the last ends. They take the chunks in turn.
fn slots(chunks: &[(usize, usize)], count: usize) -> Vec<usize> {
    let mut bounds = vec![0];
    for slot in 0..count {
        let its_chunks = chunks[slot..].iter().step_by(count);
        let longest = its_chunks.map(|(host, bytes)| host % ALIGN + bytes).max();
        bounds.push(bounds[slot] + longest.unwrap_or(0).next_multiple_of(ALIGN));
    }
    bounds
}

impl Submission<'_> {
    /// Moves `chunks`, each a host address and a size, by way of scratch. `kernel` gets a chunk's
    /// number and its address there, and launches what writes it, or going up what reads it.
    ///
    /// Returns `false`, with nothing enqueued, in a capture or if there is no scratch to be had.
    ///
    /// # Safety
    /// Each chunk is as [`copy`](Self::copy) needs its host range. Whatever else the kernels use is
    /// bound to this submission, or otherwise lives until its work has ended.
    pub(crate) unsafe fn relay(
        &mut self,
        direction: Direction,
        chunks: &[(usize, usize)],
        mut kernel: impl FnMut(&mut Submission<'_>, usize, usize) -> Result<()>,
    ) -> Result<bool> {
        let (stream, device) = (self.stream(), self.device());
        if self.is_recording() || !device.properties().has_memory_pools {
            return Ok(false);
        }
        // Before the kernels' submission enters, since it leaves sooner.
        self.cuda()?;
        let counts = 1..=chunks.len().min(device.scratch_settings().slots);
        let sizes = Vec::from_iter(counts.map(|count| slots(chunks, count)[count]));
        let scratch = device.extension::<Scratch>();
        let Some(lane) = scratch.take(stream, &sizes) else {
            return Ok(false);
        };
        let count = sizes.iter().rposition(|&size| size <= lane.memory.len());
        let count = count.expect("the lane has one of the sizes") + 1;
        let (start, bounds) = (self.view(&lane.memory)?, slots(chunks, count));
        self.start();

        let mut kernels = Submission::new(&lane.stream);
        let mut enqueue = || {
            // The scratch exists in the order of one stream, and the data in that of the other.
            stream.wait_for(kernels.record()?)?;
            lane.stream.wait_for(self.record()?)?;
            let mut vacated = vec![Event::NONE; count];
            for (number, &(host, bytes)) in chunks.iter().enumerate() {
                let vacated = &mut vacated[number % count];
                let address = start + bounds[number % count] + host % ALIGN;
                if direction == Direction::Down {
                    lane.stream.wait_for(&*vacated)?;
                    kernel(&mut kernels, number, address)?;
                    stream.wait_for(kernels.record()?)?;
                } else {
                    stream.wait_for(&*vacated)?;
                }
                // SAFETY: the chunk fits its slot, which is bound. The caller vouches for the rest.
                unsafe { self.copy(direction, host, address, bytes) }?;
                *vacated = self.record()?;
                if direction == Direction::Up {
                    lane.stream.wait_for(&*vacated)?;
                    kernel(&mut kernels, number, address)?;
                    *vacated = kernels.record()?;
                }
            }
            stream.wait_for(&vacated[(chunks.len() - 1) % count])?;
            self.record()
        };
        match enqueue() {
            Ok(last) => {
                kernels.ended();
                // The user may keep a finished transfer for as long as they like.
                last.release_after(self.kept.split_last());
                scratch.give_back(device, lane, last);
                Ok(true)
            }
            Err(error) => match kernels.finish(Err(error.clone())) {
                Err(SubmitError::Unsettled(doubt)) => Err(self.may_never_end(doubt)),
                _ => Err(error),
            },
        }
    }
}

#[test]
fn a_slot_is_as_long_as_its_longest_chunk() {
    let chunks = [(0, 1000), (1000, 24), (1024, 2000), (3024, 8)];
    assert_eq!(slots(&chunks, 1), [0, 2048]);
    assert_eq!(slots(&chunks, 3), [0, 1024, 1280, 3328]);
}
