//! Files that a job only adds to. Those can be written out of order, and so by many threads,
//! because whatever lies beyond the point at which the job stops can be cut off again.
#![forbid(unsafe_code)]

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

use super::{Mapping, Shortfall, identify, is_mappable, write_at};
use crate::runtime::Runtime;

/// For less than this, a mapping costs more than it saves.
const LEAST_MAPPED: u64 = 8 << 20;

/// Room for alignment between two pieces. A wider gap may be another writer's, not ours to cut off.
const WIDEST_GAP: u64 = 4096;

/// One file, and the range of it that the job writes.
pub struct GrowingFile<'a> {
    file: &'a File,
    start: u64,
    end: u64,
    /// The bytes of its pieces, which is less than the range if they leave gaps.
    bytes: u64,
    /// How long it must be by now, unless somebody has truncated it.
    reached: AtomicU64,
    mapping: OnceLock<Option<Mapping>>,
}

/// All the files of a job. When it is dropped, they are cut back to the bytes that `done` counts.
pub struct Growing<'a> {
    pub files: Vec<GrowingFile<'a>>,
    /// For each piece: its file, its offset and its length.
    pieces: Vec<(usize, u64, u64)>,
    done: &'a Cell<u64>,
    process: u32,
}

impl<'a> Growing<'a> {
    /// `None` unless every piece is for a regular file, and starts at or just beyond the end that
    /// the file has by then. Pieces are given by file, offset and length.
    pub fn schedule(
        pieces: impl Iterator<Item = Option<(&'a File, u64, usize)>>,
        done: &'a Cell<u64>,
    ) -> Option<Self> {
        let (mut files, mut placed) = (Vec::<GrowingFile<'a>>::new(), Vec::new());
        let (mut by_handle, mut by_inode) = (HashMap::new(), HashMap::new());
        for piece in pieces {
            let (file, start, bytes) = piece?;
            let index = *by_handle.entry(ptr::from_ref(file)).or_insert(files.len());
            if index == files.len() {
                let (inode, end) = identify(file)?;
                if by_inode.insert(inode, index).is_some() {
                    return None;
                }
                files.push(GrowingFile {
                    file,
                    start,
                    end,
                    bytes: 0,
                    reached: AtomicU64::new(0),
                    mapping: OnceLock::new(),
                });
            }
            let grown = &mut files[index];
            if start < grown.end || (grown.bytes > 0 && start - grown.end > WIDEST_GAP) {
                return None;
            }
            (grown.end, grown.bytes) = (start + bytes as u64, grown.bytes + bytes as u64);
            placed.push((index, start, bytes as u64));
        }
        Some(Self {
            files,
            pieces: placed,
            done,
            process: std::process::id(),
        })
    }

    /// The pieces of each file.
    pub fn lanes(&self) -> Vec<VecDeque<usize>> {
        let mut lanes = vec![VecDeque::new(); self.files.len()];
        for (piece, &(file, ..)) in self.pieces.iter().enumerate() {
            lanes[file].push_back(piece);
        }
        lanes
    }

    /// How many threads can write at once. A file takes one `pwrite` at a time.
    pub fn threads(&self) -> usize {
        let threads = |file: &GrowingFile<'_>| if file.is_for_mapping() { usize::MAX } else { 1 };
        self.files
            .iter()
            .map(threads)
            .fold(0, usize::saturating_add)
    }

    /// The file of a piece, and the offset at which the piece starts.
    pub fn place(&self, piece: usize) -> (&GrowingFile<'a>, u64) {
        let (file, start, _) = self.pieces[piece];
        (&self.files[file], start)
    }
}

impl Drop for Growing<'_> {
    fn drop(&mut self) {
        let (mut counted, mut keep) = (self.done.get(), vec![None; self.files.len()]);
        for &(file, start, bytes) in &self.pieces {
            if counted < bytes {
                keep[file].get_or_insert(start + counted);
            }
            counted = counted.saturating_sub(bytes);
        }
        for (grown, keep) in self.files.iter().zip(keep) {
            // A file that is longer still has another writer. A forked child is one too.
            if let Some((keep, (_, len))) =
                keep.and_then(|keep| Some((keep, identify(grown.file)?)))
                && (keep + 1..=grown.end).contains(&len)
                && self.process == std::process::id()
            {
                _ = grown.file.set_len(keep);
            }
        }
    }
}

impl GrowingFile<'_> {
    fn is_for_mapping(&self) -> bool {
        self.bytes >= LEAST_MAPPED && is_mappable(self.file)
    }

    /// Writes part of the job's range, beside other threads that write other parts.
    pub fn write(&self, runtime: &dyn Runtime, offset: u64, bytes: &[u8]) -> Result<(), Shortfall> {
        let map = || Mapping::to_write(runtime, self.file, self.start, self.end);
        let mapping = self
            .mapping
            .get_or_init(|| self.is_for_mapping().then(map)?);
        if let Some(mapping) = mapping {
            let written = mapping.write(runtime, offset, bytes);
            self.require_length(self.end)?;
            if written {
                return Ok(());
            }
        }
        // `pwrite` would make a truncated file long again, with a hole where the data was.
        self.require_length(self.reached.load(Ordering::Acquire))?;
        // After a failure in the mapping, this says what the cause is.
        write_at(runtime, (self.file, offset), bytes)?;
        let end = offset + bytes.len() as u64;
        self.reached.fetch_max(end, Ordering::Release);
        Ok(())
    }

    fn require_length(&self, least: u64) -> Result<(), Shortfall> {
        if least > 0 && identify(self.file).is_some_and(|(_, len)| len < least) {
            return Err((0, io::Error::other("the file was truncated meanwhile")));
        }
        Ok(())
    }
}
