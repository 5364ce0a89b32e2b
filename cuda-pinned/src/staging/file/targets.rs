//! The files that a download writes.
//!
//! Nothing here shortens a file or writes outside a piece. A file grows only over data that is in
//! hand, and its last chunk follows all the others, so it has its full length only once it is whole.
#![forbid(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::{io, ptr};

use super::{FileSystem, Mapping, Shortfall, identify, is_erased, length, lengthen, write_at};
use crate::os::SMALL_PAGE;
use crate::runtime::Runtime;
use crate::sync::unpoisoned;

/// For less than this, a mapping costs more than it saves.
const LEAST_MAPPED: u64 = 8 << 20;

/// One file of a job, through however many handles.
pub struct Target<'a> {
    file: &'a File,
    system: FileSystem,
    /// Its length when the job began. `None` unless it is a regular file.
    found: Option<u64>,
    /// Where its pieces end, and their bytes.
    end: u64,
    bytes: u64,
    /// How long it must be by now, unless somebody has truncated it.
    reached: AtomicU64,
    /// The end of the furthest byte that is known to be written and not zero, or 0. A write can
    /// make a truncated file long again before anybody sees its length, but that byte stays lost.
    witness: AtomicU64,
    truncated: AtomicBool,
    /// For writes in order: the bytes that are still to come, and the file's last byte if it has
    /// come before them, with its place in the job.
    in_order: Mutex<(u64, Option<(u8, u64)>)>,
    may_map: AtomicBool,
    mapping: OnceLock<Option<Mapping>>,
}

/// All the files of a job.
pub struct Targets<'a> {
    files: Vec<Target<'a>>,
    /// For each piece that goes to a file, the index of that.
    of_piece: Vec<Option<usize>>,
    /// The pieces of each file by rising offset, if all of the job's only add to their files. The
    /// order among those overwrites nothing, so workers may write them.
    pub lanes: Option<Vec<VecDeque<usize>>>,
}

impl<'a> Targets<'a> {
    /// Pieces for files are given by file, offset and length.
    pub fn new(pieces: impl Iterator<Item = Option<(&'a File, u64, usize)>>) -> Self {
        let (mut files, mut ranges, mut of_piece) = (Vec::new(), Vec::new(), Vec::new());
        let (mut by_handle, mut by_inode, mut only_adds) = (HashMap::new(), HashMap::new(), true);
        for (number, piece) in pieces.enumerate() {
            let Some((file, start, bytes)) = piece else {
                only_adds = false;
                of_piece.push(None);
                continue;
            };
            let index = *by_handle.entry(ptr::from_ref(file)).or_insert_with(|| {
                let new = files.len();
                let known = identify(file).map(|inode| *by_inode.entry(inode).or_insert(new));
                only_adds &= known == Some(new);
                known.unwrap_or(new)
            });
            if index == files.len() {
                files.push(Target::new(file));
                ranges.push(Vec::new());
            }
            let (target, end) = (&mut files[index], start + bytes as u64);
            (target.end, target.bytes) = (target.end.max(end), target.bytes + bytes as u64);
            only_adds &= target.found.is_some_and(|found| found <= start);
            ranges[index].push((start, end, number));
            of_piece.push(Some(index));
        }
        let lane = |mut ranges: Vec<(u64, u64, usize)>| {
            ranges.sort_unstable();
            let are_apart = ranges
                .windows(2)
                .all(|pair| matches!(pair, [(_, end, _), (start, ..)] if end <= start));
            (only_adds && are_apart).then(|| ranges.iter().map(|&(.., number)| number).collect())
        };
        let lanes: Option<Vec<_>> = ranges.into_iter().map(lane).collect();
        for target in &mut files {
            target.in_order = Mutex::new((target.bytes, None));
            *target.may_map.get_mut() =
                target.bytes >= LEAST_MAPPED && target.system.gains_by_mapping(target.file);
        }
        Self {
            files,
            of_piece,
            lanes: lanes.filter(|_| only_adds),
        }
    }

    /// How many threads the lanes have work for. A file takes one `pwrite` at a time, and where
    /// there are several, the leader must be free to hand each its next.
    pub fn threads(&self) -> usize {
        match self.files.len() {
            _ if (self.files.iter()).any(|file| file.may_map.load(Ordering::Relaxed)) => usize::MAX,
            1 => 1,
            files => files + 1,
        }
    }

    pub fn of(&self, piece: usize) -> &Target<'a> {
        &self.files[self.of_piece[piece].expect("the piece is for a file")]
    }

    pub fn share_a_file(&self, one: usize, other: usize) -> bool {
        self.of_piece[one] == self.of_piece[other]
    }

    /// The place in the job of the earliest byte that is being held back.
    pub fn earliest_held(&self) -> Option<u64> {
        let held = |file: &Target<'_>| unpoisoned(file.in_order.lock()).1;
        self.files
            .iter()
            .filter_map(held)
            .map(|(_, place)| place)
            .min()
    }

    /// For the end of a job, since some of its files may have been finished long before.
    pub fn require_whole(&self) -> io::Result<()> {
        self.files.iter().try_for_each(Target::require_whole)
    }
}

impl<'a> Target<'a> {
    fn new(file: &'a File) -> Self {
        let facts = file.metadata().ok().filter(|facts| facts.is_file());
        let found = facts.map(|facts| facts.len());
        Self {
            file,
            system: FileSystem::of(file),
            found,
            end: 0,
            bytes: 0,
            reached: AtomicU64::new(found.unwrap_or(0)),
            witness: AtomicU64::new(0),
            truncated: AtomicBool::new(false),
            in_order: Mutex::default(),
            may_map: AtomicBool::new(false),
            mapping: OnceLock::new(),
        }
    }

    /// Lengthens the file over its next chunk, which can then be written beside earlier ones and
    /// must be, even if the job stops. With `false`, the chunk has to wait until those are written.
    pub fn make_room(&self, runtime: &dyn Runtime, offset: u64, bytes: usize) -> bool {
        let end = offset + bytes as u64;
        let map = || Mapping::to_write(runtime, self.file, self.end);
        let made = end < self.end
            && self.may_map.load(Ordering::Relaxed)
            && self.mapping.get_or_init(map).is_some()
            && self.require_length().is_ok()
            && lengthen(runtime, self.file, offset, bytes);
        if made {
            self.reached.fetch_max(end, Ordering::AcqRel);
        } else {
            self.may_map.store(false, Ordering::Relaxed);
        }
        made
    }

    /// Writes through `file`, which is a handle of this one. `has_room` is what
    /// [`make_room`](Self::make_room) said.
    pub fn write(
        &self,
        runtime: &dyn Runtime,
        (file, offset): (&File, u64),
        bytes: &[u8],
        has_room: bool,
    ) -> Result<(), Shortfall> {
        let end = offset + bytes.len() as u64;
        if (offset + 1..=end).contains(&self.witness.load(Ordering::Acquire)) {
            // This piece overlaps an earlier one, and may put a zero there.
            self.require_whole().map_err(|error| (0, error))?;
            self.witness.store(0, Ordering::Release);
        }
        let mapping = self.mapping.get().and_then(Option::as_ref);
        if !(has_room && mapping.is_some_and(|mapping| mapping.write(runtime, offset, bytes))) {
            self.require_length().map_err(|error| (0, error))?;
            // After a failure in the mapping, this says what the cause is.
            write_at(runtime, (file, offset), bytes)?;
        }
        // Some files, such as those in /proc, keep their length whatever is written.
        if self.found.is_some() && (self.system.is_local() || length(file) != self.found) {
            self.reached.fetch_max(end, Ordering::AcqRel);
        }
        self.require_whole().map_err(|error| (0, error))?;
        let mut last_page = bytes.iter().rev().take(SMALL_PAGE);
        if let Some(zeroes) = last_page.position(|&byte| byte != 0) {
            (self.witness).fetch_max(end - zeroes as u64, Ordering::AcqRel);
        }
        Ok(())
    }

    /// As [`write`](Self::write), for pieces in the user's order. The byte that would give the file
    /// its full length is held back until all the others are written. `place` is that of `bytes`
    /// in the job.
    pub fn write_in_order(
        &self,
        runtime: &dyn Runtime,
        (file, offset): (&File, u64),
        (mut bytes, place): (&[u8], u64),
    ) -> Result<(), Shortfall> {
        let (to_come, held) = &mut *unpoisoned(self.in_order.lock());
        *to_come -= bytes.len() as u64;
        let (all, grows) = (
            bytes.len(),
            self.found.is_some_and(|found| found < self.end),
        );
        if grows
            && offset + all as u64 == self.end
            && (*to_come > 0 || held.is_some())
            && let Some((&last, rest)) = bytes.split_last()
        {
            let earliest = held.map_or(place + rest.len() as u64, |(_, place)| place);
            (*held, bytes) = (Some((last, earliest)), rest);
        }
        if !bytes.is_empty() {
            self.write(runtime, (file, offset), bytes, false)?;
        }
        if let (0, Some((last, _))) = (*to_come, *held) {
            (self.write(runtime, (file, self.end - 1), &[last], false))
                .map_err(|(_, error)| (bytes.len(), error))?;
            *held = None;
        }
        Ok(())
    }

    fn require_length(&self) -> io::Result<()> {
        let least = self.reached.load(Ordering::Acquire);
        self.refuse_if(least > 0 && length(self.file).is_some_and(|len| len < least))
    }

    fn require_whole(&self) -> io::Result<()> {
        self.require_length()?;
        let witness = self.witness.load(Ordering::Acquire);
        let can_tell = witness > 0 && self.found.is_some() && self.system.is_local();
        self.refuse_if(can_tell && is_erased(self.file, witness - 1))
    }

    /// A truncation that one thread has seen stops them all.
    fn refuse_if(&self, is_truncated: bool) -> io::Result<()> {
        if self.truncated.fetch_or(is_truncated, Ordering::AcqRel) || is_truncated {
            return Err(io::Error::other("the file was truncated meanwhile"));
        }
        Ok(())
    }
}
