//! How many threads a job gets, and which kind of copy they use.
#![forbid(unsafe_code)]

use super::copy::{Copier, Stores};
use crate::runtime::Direction;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The kinds of job that are tuned apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Up,
    Down,
    /// What a download turns into when its threads cannot keep up with the link.
    DownLagging,
    /// Into pages that are not there yet. Their faults, and not the link, set the speed.
    DownFresh,
}

impl Work {
    pub fn direction(self) -> Direction {
        match self {
            Self::Up => Direction::Up,
            Self::Down | Self::DownLagging | Self::DownFresh => Direction::Down,
        }
    }
}

/// The constants of the tuned path. `cuda-pinned bench staged-tuning` measures each.
#[derive(Clone, Debug)]
pub(super) struct Tuning {
    pub slot_bytes: usize,
    /// The most slots that one job holds.
    pub depth: usize,
    /// A job is cut into this many chunks, unless they would be too small or too large.
    pub chunks: usize,
    pub least_chunk: usize,
    /// The most bytes in one task.
    pub grain: usize,
    /// A job gets one worker for each so many bytes.
    pub bytes_per_worker: usize,
    /// Up to this size, copying an upload once more costs no more than leasing its source.
    pub tiny_upload: usize,
    /// Up to this size the driver puts an upload's bytes into its command, and a slot gains nothing.
    pub plain_upload: usize,
    /// Above that and up to this, an upload goes through one slot, with no pipeline.
    pub small_upload: usize,
    /// So much of an upload is fetched while the call makes its checks.
    pub upload_head: usize,
    /// Up to this size a download goes through one slot, with no pipeline.
    pub small_download: usize,
    /// Above that and below this, the driver's own staging of a download is the faster.
    pub plain_download: usize,
    /// This many threads fill the link coming down while they demote. More only cost CPU time.
    pub download_threads: usize,
    /// With fewer than that, a download of this size is faster on threads that do not demote.
    pub large_download: usize,
    /// It then takes this many, which fill the link and are too few to demote.
    pub large_download_threads: usize,
    /// The widest vectors to use. Zero is `memcpy`.
    pub vector_bits: usize,
    /// An upload of this size goes round the ring often enough to push it out of the cores' caches.
    pub large_upload: usize,
    /// A large upload with this many threads uses ordinary stores. The CPU then runs a whole ring
    /// ahead, so the GPU reads from the shared cache, which beats reading from memory.
    pub cached_threads: usize,
    /// Its last bytes are streamed all the same, since nothing comes after to push them out.
    pub streaming_tail: usize,
    /// A download with this many threads demotes. That halves each thread's speed, and without it
    /// the link falls to half in some runs. Going back and forth is worse than either.
    pub demoting_threads: usize,
    /// It stops for good once its threads have been behind the link for this many chunks in a row,
    /// which is more than one stall lines up. Slow cores cannot afford to demote.
    pub lagging_chunks: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            slot_bytes: 4 * MIB,
            depth: 12,
            chunks: 8,
            least_chunk: 128 * KIB,
            grain: 256 * KIB,
            bytes_per_worker: 128 * KIB,
            tiny_upload: KIB,
            plain_upload: 24 * KIB,
            small_upload: 256 * KIB,
            upload_head: KIB,
            small_download: 64 * KIB,
            plain_download: 256 * KIB,
            download_threads: 12,
            large_download: 16 * MIB,
            large_download_threads: 6,
            vector_bits: 512,
            large_upload: 128 * MIB,
            cached_threads: 12,
            streaming_tail: 32 * MIB,
            demoting_threads: 8,
            lagging_chunks: 16,
        }
    }
}

impl Tuning {
    /// How many of the stager's `threads` a job of `bytes` may use.
    pub fn threads(&self, work: Work, bytes: usize, threads: usize) -> usize {
        match work {
            Work::Down if threads >= self.download_threads => self.download_threads,
            Work::Down if bytes >= self.large_download => threads.min(self.large_download_threads),
            _ => threads,
        }
    }

    /// For a copy that is followed by `left` more of a job's `bytes`.
    pub fn copier(&self, work: Work, (bytes, left): (usize, usize), threads: usize) -> Copier {
        let large = bytes >= self.large_upload;
        let stores = match work {
            Work::Up if large && threads >= self.cached_threads && left >= self.streaming_tail => {
                return Copier::PLAIN;
            }
            Work::Down if threads >= self.demoting_threads => Stores::StreamingAndDemoting,
            _ => Stores::Streaming,
        };
        Copier::widest(self.vector_bits, stores)
    }

    /// `None` if there is no such name.
    #[cfg(feature = "__tuning")]
    pub fn set(&mut self, name: &str, value: usize) -> Option<()> {
        match name {
            "slot_bytes" => self.slot_bytes = value,
            "depth" => self.depth = value.max(2),
            "chunks" => self.chunks = value.max(1),
            "least_chunk" => self.least_chunk = value,
            "grain" => self.grain = value,
            "bytes_per_worker" => self.bytes_per_worker = value.max(1),
            "tiny_upload" => self.tiny_upload = value,
            "plain_upload" => self.plain_upload = value,
            "small_upload" => self.small_upload = value,
            "small_download" => self.small_download = value,
            "plain_download" => self.plain_download = value,
            "download_threads" => self.download_threads = value.max(1),
            "large_download" => self.large_download = value,
            "large_download_threads" => self.large_download_threads = value.max(1),
            "upload_head" => self.upload_head = value,
            "vector_bits" => self.vector_bits = value,
            "large_upload" => self.large_upload = value,
            "streaming_tail" => self.streaming_tail = value,
            "demoting_threads" => self.demoting_threads = value,
            "lagging_chunks" => self.lagging_chunks = value,
            "cached_threads" => self.cached_threads = value,
            _ => return None,
        }
        Some(())
    }
}
