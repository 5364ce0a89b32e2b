//! The packing kernels, by way of the [`codec`].

use std::ops::Range;
use std::sync::Arc;

use super::address::on_host;
use super::calls::move_bytes;
use super::codec;
use super::kernels::Effect;
use crate::runtime::Direction;
use crate::runtime::kernels::Launch;
use crate::runtime::packed::{CURSORS, ENTRY, LINE, TILE, Tiles};

/// The device memory of a tile, in order.
fn runs(args: &Tiles, tile: u32) -> Vec<Range<usize>> {
    let mut offset = u64::from(tile) * TILE as u64;
    let (end, mut runs) = (args.bytes.min(offset + TILE as u64), Vec::new());
    while offset < end {
        let (piece, within) = (offset / args.piece_bytes, offset % args.piece_bytes);
        let place = u64::from(args.places[(piece - args.first_piece) as usize]);
        let start = args.device + place * args.piece_bytes + within;
        let bytes = (args.piece_bytes - within).min(end - offset);
        runs.push(start as usize..(start + bytes) as usize);
        offset += bytes;
    }
    runs
}

/// A launch. Its methods are called only while its memory is claimed.
struct Running(Tiles);

impl Running {
    /// `range` is part of the launch's memory.
    fn read(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        let to = bytes.as_mut_ptr().expose_provenance();
        // SAFETY: the launch's memory is claimed, and `bytes` is as long as the range.
        unsafe { move_bytes(on_host(range.start), to, range.len()) };
        bytes
    }

    /// The bytes from `address` are part of what the launch writes.
    fn write(&self, address: usize, bytes: &[u8]) {
        let from = bytes.as_ptr().expose_provenance();
        // SAFETY: the launch's memory is claimed.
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

    /// The lines of an entry, or none if they do not all lie in the launch's room.
    fn lines(&self, entry: u64) -> Range<usize> {
        let (data, start, count) = (self.0.data, u64::from(entry as u32), entry >> 32 & 255);
        let address = |line| (data + line * LINE as u64) as usize;
        match start + count <= u64::from(self.0.lines) {
            true => address(start)..address(start + count),
            false => address(0)..address(0),
        }
    }

    fn pack(&self) {
        let args = &self.0;
        // The count in host memory stands in for the kernel's cursor.
        let mut used = if args.first_tile > 0 {
            self.entry(0)
        } else {
            0
        };
        // Backwards, since the kernel promises no order.
        for tile in (args.first_tile..args.end_tile).rev() {
            let source = Vec::from_iter(runs(args, tile).into_iter().map(|run| self.read(run)));
            let (form, lines) = codec::pack(&source.concat(), 2 << args.is_f32);
            let entry = u64::from(form) << 32 | used;
            self.write(self.entry_at(1 + tile), &entry.to_ne_bytes());
            let room = self.lines(entry);
            self.write(room.start, &lines[..room.len()]);
            used += (lines.len() / LINE) as u64;
        }
        self.write(self.entry_at(0), &used.to_ne_bytes());
    }

    fn unpack(&self) {
        let args = &self.0;
        for tile in (args.first_tile..args.end_tile).rev() {
            let entry = self.entry(1 + tile);
            let lines = self.read(self.lines(entry));
            let bytes = codec::unpack((entry >> 32) as u32, &lines, 2 << args.is_f32);
            let mut done = 0;
            for run in runs(args, tile) {
                self.write(run.start, &bytes[done..][..run.len()]);
                done += run.len();
            }
        }
    }
}

/// `None` if the kernel would not take this launch.
pub(super) fn effect(args: &Tiles, launch: Launch<'_>) -> Option<Effect> {
    let tiles = args.first_tile..args.end_tile;
    let fits = launch.blocks as usize <= tiles.len() && (args.cursor as usize) < CURSORS;
    let mut ranges = Vec::from_iter(tiles.flat_map(|tile| runs(args, tile)));
    ranges.push(args.entries as usize..args.data as usize + args.lines as usize * LINE);
    let (running, direction) = (Running(args.clone()), launch.direction);
    let body = Arc::new(move || match direction {
        Direction::Down => running.pack(),
        Direction::Up => running.unpack(),
    });
    fits.then_some(Effect { ranges, body })
}
