//! How large a job's chunks are, how many threads it gets, and which kind of copy they use.
#![forbid(unsafe_code)]

use super::copy::{Copier, Stores, can_demote};
use crate::runtime::Direction;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// What the bus could have carried in the pause between two copy calls, on PCIe 5.
const GAP: usize = 128 * KIB;

/// A copy's worth is cut into this many tasks, so that all the threads finish it together. Twice
/// as many measured up to 5% slower.
const TASKS: usize = 16;

macro_rules! tuning {
    ($($(#[$doc:meta])* $name:ident = $default:expr;)*) => {
        /// The constants of the tuned path. `cuda-pinned bench staged-tuning` measures each.
        #[derive(Clone, Debug)]
        pub(super) struct Tuning {
            $($(#[$doc])* pub $name: usize,)*
        }

        impl Default for Tuning {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        impl Tuning {
            /// `None` if there is no such name.
            #[cfg(feature = "__tuning")]
            pub fn set(&mut self, name: &str, value: usize) -> Option<()> {
                match name {
                    $(stringify!($name) => self.$name = value,)*
                    _ => return None,
                }
                Some(())
            }
        }
    };
}

tuning! {
    /// Up to this size a copy is one block and one CUDA call, on the calling thread.
    small = 128 * KIB;
    /// From this size a job has workers: one for each four of the smallest tasks.
    least_shared = 512 * KIB;
    /// From this size a job gains from workers that have to share their CPUs.
    long_job = 128 * MIB;
    /// Copies are this small where the CPUs and the GPU wait for each other, at one end of a job.
    least_chunk = 256 * KIB;
    /// They grow to this, since each copy call leaves the bus idle for a few microseconds.
    most_chunk = 4 * MIB;
    /// The most bytes that a job has in hand.
    window = 24 * MIB;
    /// The fewest bytes in a task.
    least_task = 16 * KIB;
    /// A copy engine serves one stream for as long as that has work, so a job lets its stream run
    /// dry after this many bytes. Other streams' copies then get their turn.
    burst = 48 * MIB;
    /// The widest vectors to use. Zero is `memcpy`.
    vector_bits = 512;
    /// A job with this many workers demotes cache lines. That halves each thread's speed, and
    /// spares the GPU going to memory or to a core for them.
    demoting_workers = if can_demote() { 8 } else { usize::MAX };
    /// A download stops demoting once its threads have been behind the bus for this many chunks in
    /// a row, which is more than one stall lines up. Slow cores cannot afford to demote.
    lagging_chunks = 16;
    /// A long download keeps to this many workers while too few are free for it to demote. With 15
    /// that did not demote it ran at two thirds of the speed, and at half on busy CPUs.
    crowded_workers = 7;
}

impl Tuning {
    /// The most workers that a job of `bytes` has use for.
    pub fn workers(&self, bytes: usize) -> usize {
        if bytes < self.least_shared {
            return 0;
        }
        bytes / 4 / self.least_task.max(1)
    }

    /// The size for the next chunk, after `cut` bytes and with `left` to go.
    pub fn chunk(&self, direction: Direction, workers: usize, cut: usize, left: usize) -> usize {
        let (wish, least) = match (direction, workers >= 3) {
            // The bus should start early, as `early_copy` lets it, and the CPUs end soon after it.
            (Direction::Up, true) => (self.most_chunk, 0),
            (Direction::Down, true) => (left / 3, self.least_chunk),
            // Here the CPUs are several times slower than the bus, so it is the other way round.
            (Direction::Up, false) => (left / 4 * 3, self.least_chunk / 2),
            (Direction::Down, false) => (cut.saturating_mul(3), self.least_chunk / 2),
        };
        wish.max(least).min(self.most_chunk)
    }

    /// The fewest bytes that are worth a copy call while the rest of their chunk is being filled.
    /// The bus ends one such copy behind the CPUs, and loses the time of [`GAP`] between two.
    pub fn early_copy(&self, sent: usize, total: usize) -> usize {
        let best = total.saturating_mul(GAP).isqrt();
        (sent / 2).min(best).max(self.least_chunk)
    }

    /// The size of a task, in a chunk of a job of `total` bytes.
    pub fn task(&self, direction: Direction, chunk: usize, total: usize) -> usize {
        let copy = match direction {
            Direction::Up => self.early_copy(total, total).min(chunk),
            Direction::Down => chunk,
        };
        (copy / TASKS).max(self.least_task).max(1)
    }

    pub fn copier(&self, direction: Direction, workers: usize) -> Copier {
        let stores = match (direction, workers >= self.demoting_workers) {
            (Direction::Up, true) => Stores::DemotingDestination,
            (Direction::Down, true) => Stores::DemotingSource,
            (_, false) => Stores::Streaming,
        };
        Copier::widest(self.vector_bits, stores)
    }
}
