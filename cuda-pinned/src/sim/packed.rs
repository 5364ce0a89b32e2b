//! The packing kernels, by way of the [`codec`].

use std::ops::Range;

use super::address::on_host;
use super::calls::{Simulator, move_bytes};
use super::codec;
use super::machine::Class::{Enqueues, SpoilsCapture};
use super::queue::Work;
use crate::error::CudaError;
use crate::runtime::packed::{CURSORS, ENTRY, Job, LINE, PackedCalls, RawKernels, TILE};
use crate::runtime::{Direction, RawStream, Status};

/// The device memory of a tile, in order.
fn runs(job: &Job, tile: u32) -> Vec<Range<usize>> {
    let mut offset = u64::from(tile) * TILE as u64;
    let (end, mut runs) = (job.bytes.min(offset + TILE as u64), Vec::new());
    while offset < end {
        let (piece, within) = (offset / job.piece_bytes, offset % job.piece_bytes);
        let place = u64::from(job.places[(piece - job.first_piece) as usize]);
        let start = job.device + place * job.piece_bytes + within;
        let bytes = (job.piece_bytes - within).min(end - offset);
        runs.push(start as usize..(start + bytes) as usize);
        offset += bytes;
    }
    runs
}

/// A launch that is running. Its memory is claimed for as long as this lives.
struct Running(Job);

impl Running {
    /// `range` is part of the job's memory.
    fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        let to = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the job's memory is claimed, and `bytes` is as long as the range.
        unsafe { move_bytes(on_host(range.start), to, range.len()) };
        bytes
    }

    /// The bytes from `address` are part of what the job writes.
    fn write(&self, address: usize, bytes: &[u8]) {
        let from = bytes.as_ptr().expose_provenance();
        // SAFETY: the job's memory is claimed.
        unsafe { move_bytes(from, on_host(address), bytes.len()) };
    }

    /// Number 0 is the count of lines.
    fn entry_at(&self, number: u32) -> usize {
        self.0.entries as usize + number as usize * ENTRY
    }

    fn entry(&self, number: u32) -> u64 {
        let at = self.entry_at(number);
        bytemuck::pod_read_unaligned(&self.read(at..at + ENTRY))
    }

    /// The lines of an entry, or none if they do not all lie in the job's room.
    fn lines(&self, entry: u64) -> Range<usize> {
        let (data, start, count) = (self.0.data, u64::from(entry as u32), entry >> 32 & 255);
        let address = |line| (data + line * LINE as u64) as usize;
        match start + count <= u64::from(self.0.lines) {
            true => address(start)..address(start + count),
            false => address(0)..address(0),
        }
    }

    fn pack(&self) {
        let job = &self.0;
        // The count in host memory stands in for the kernel's cursor.
        let mut used = if job.first_tile > 0 { self.entry(0) } else { 0 };
        // Backwards, since the kernel promises no order.
        for tile in (job.first_tile..job.end_tile).rev() {
            let source = Vec::from_iter(runs(job, tile).into_iter().map(|run| self.read(run)));
            let (form, lines) = codec::pack(&source.concat(), 2 << job.is_f32);
            let entry = u64::from(form) << 32 | used;
            self.write(self.entry_at(1 + tile), &entry.to_ne_bytes());
            let room = self.lines(entry);
            self.write(room.start, &lines[..room.len()]);
            used += (lines.len() / LINE) as u64;
        }
        self.write(self.entry_at(0), &used.to_ne_bytes());
    }

    fn unpack(&self) {
        let job = &self.0;
        for tile in (job.first_tile..job.end_tile).rev() {
            let entry = self.entry(1 + tile);
            let lines = self.read(self.lines(entry));
            let bytes = codec::unpack((entry >> 32) as u32, &lines, 2 << job.is_f32);
            let mut done = 0;
            for run in runs(job, tile) {
                self.write(run.start, &bytes[done..][..run.len()]);
                done += run.len();
            }
        }
    }
}

impl PackedCalls for Simulator {
    fn load_packing_kernels(&self) -> Status<RawKernels> {
        self.0
            .call("cuModuleLoadData", SpoilsCapture, |_, context| {
                // A function belongs to the context that loaded it.
                let (pack, unpack) = (context.0, context.0);
                Ok(RawKernels { pack, unpack })
            })
    }

    unsafe fn launch_packing(
        &self,
        kernels: RawKernels,
        direction: Direction,
        job: &Job,
        blocks: u32,
        stream: RawStream,
    ) -> Status {
        self.0.call("cuLaunchKernel", Enqueues, |state, context| {
            let (stream, tiles) = (
                state.resolve(context, stream)?,
                job.first_tile..job.end_tile,
            );
            if kernels.going(direction) != context.0 {
                return Err(CudaError::InvalidResourceHandle);
            }
            if !(1..=tiles.len()).contains(&(blocks as usize)) || job.cursor as usize >= CURSORS {
                return Err(CudaError::InvalidValue);
            }
            let mut ranges = Vec::from_iter(tiles.flat_map(|tile| runs(job, tile)));
            ranges.push(job.entries as usize..job.data as usize + job.lines as usize * LINE);
            let job = job.clone();
            let body = move || match direction {
                Direction::Down => Running(job).pack(),
                Direction::Up => Running(job).unpack(),
            };
            let mut work = state.kernel(stream, &ranges, Box::new(body));
            if let Work::Touch(claims, _) = &mut work {
                claims.sort_unstable();
                claims.dedup();
            }
            state.enqueue(stream, work).map(drop)
        })
    }
}
