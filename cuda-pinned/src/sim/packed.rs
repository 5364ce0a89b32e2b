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

/// Where some lines are: those at `data`, and those at `spare`.
fn room(args: &Tiles, lines: Range<usize>) -> [Range<usize>; 2] {
    let near = args.near_lines as usize;
    let at_data = |line: usize| args.data as usize + line.min(near) * LINE;
    let at_spare = |line: usize| args.spare as usize + line.saturating_sub(near) * LINE;
    [
        at_data(lines.start)..at_data(lines.end),
        at_spare(lines.start)..at_spare(lines.end),
    ]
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

    fn gather(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Vec<u8> {
        let runs = runs.into_iter().filter(|run| !run.is_empty());
        Vec::from_iter(runs.map(|run| self.read(run))).concat()
    }

    fn scatter(&self, runs: impl IntoIterator<Item = Range<usize>>, mut bytes: &[u8]) {
        for run in runs.into_iter().filter(|run| !run.is_empty()) {
            self.write(run.start, &bytes[..run.len()]);
            bytes = &bytes[run.len()..];
        }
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
    fn lines(&self, entry: u64) -> [Range<usize>; 2] {
        let (start, count) = (entry as u32 as usize, (entry >> 32 & 255) as usize);
        match start + count <= self.0.lines as usize {
            true => room(&self.0, start..start + count),
            false => room(&self.0, 0..0),
        }
    }

    fn pack(&self) {
        let args = &self.0;
        // The count in host memory stands in for the kernel's cursor.
        let mut used = if args.first_tile > args.part_start {
            self.entry(0)
        } else {
            0
        };
        // Backwards, since the kernel promises no order.
        for tile in (args.first_tile..args.end_tile).rev() {
            let (form, lines) = codec::pack(&self.gather(runs(args, tile)), 2 << args.is_f32);
            let entry = u64::from(form) << 32 | used;
            let at = self.entry_at(1 + tile - args.part_start);
            self.write(at, &entry.to_ne_bytes());
            self.scatter(self.lines(entry), &lines);
            used += (lines.len() / LINE) as u64;
        }
        self.write(self.entry_at(0), &used.to_ne_bytes());
    }

    fn unpack(&self) {
        let args = &self.0;
        for tile in (args.first_tile..args.end_tile).rev() {
            let entry = self.entry(1 + tile - args.part_start);
            let lines = self.gather(self.lines(entry));
            let bytes = codec::unpack((entry >> 32) as u32, &lines, 2 << args.is_f32);
            self.scatter(runs(args, tile), &bytes);
        }
    }
}

/// `None` if the kernel would not take this launch.
pub(super) fn effect(args: &Tiles, launch: Launch<'_>) -> Option<Effect> {
    let tiles = args.first_tile..args.end_tile;
    let fits = launch.blocks as usize <= tiles.len() && (args.cursor as usize) < CURSORS;
    let mut ranges = Vec::from_iter(tiles.flat_map(|tile| runs(args, tile)));
    let [near, spare] = room(args, 0..args.lines as usize);
    ranges.push(args.entries as usize..near.end);
    ranges.extend((!spare.is_empty()).then_some(spare));
    let (running, direction) = (Running(args.clone()), launch.direction);
    let body = Arc::new(move || match direction {
        Direction::Down => running.pack(),
        Direction::Up => running.unpack(),
    });
    fits.then_some(Effect { ranges, body })
}
