//! What a worker does with shared memory and with packing.

use std::sync::Arc;

use cuda_pinned::gather::Piece;
use cuda_pinned::packed::{Format, Packed};
use cuda_pinned::{Device, ErrorKind, HostView, Result, SharedMemory, SharedPool};
use cuda_pinned_rig::data;

use super::{BACKLOG, LONG, Worker, end};
use crate::harness::Outcome;

/// Half of a part, so that many blocks have a seam in them.
const LARGEST_BLOCK: usize = 32 << 10;

/// `None` where the system has no shared memory.
pub(super) fn shared_pool(gpu: &Device, threads: usize) -> Result<Option<SharedPool>> {
    // Twice what can be held, so that there is room however the blocks lie.
    let memory = match SharedMemory::create((threads + 1) * 2 * (BACKLOG + 2) * LARGEST_BLOCK) {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
        made => made?,
    };
    let view = memory.pinning(gpu).part_size(2 * LARGEST_BLOCK).run()?;
    Ok(Some(SharedPool::new(gpu, view)?))
}

impl Worker<'_> {
    /// A block that was handed out again too soon would spoil the device's bytes or the download's.
    pub(super) fn use_shared_blocks(&mut self) -> Outcome {
        let Some(pool) = &self.shared.shared_pool else {
            return Ok(());
        };
        let len = self.rng.usize(..=LARGEST_BLOCK);
        let (source, bytes) = (pool.alloc_timeout(len, LONG)?, self.noise(len));
        source.write(bytes)?;
        let (range, view) = self.place(len);
        self.model[range].copy_from_slice(bytes);
        let (way, stream, whole) = (self.rng.u8(..3), self.stream(), [Piece::new(len)]);
        match way {
            0 => drop(stream.upload(source.clone(), &view)?),
            1 => stream.enqueue_upload(&source, &view)?,
            _ => stream.enqueue_upload_pieces([&source], [&view], whole)?,
        }
        drop(source);
        let download = stream.download(view, pool.alloc_timeout(len, LONG)?)?;
        let expected = bytes.to_vec();
        let check = move |back: HostView<u8>| Ok(data::compare(&back.to_vec(), &expected)?);
        (self.backlog).push(Box::new(move |rng| end(rng, download, check)));
        Ok(())
    }

    /// The zeroes let the block shrink, while other threads take what it gives back.
    pub(super) fn pack_and_unpack(&mut self) -> Outcome {
        let (len, zeroes) = (self.len().min(64 << 10), self.rng.usize(..40 << 10));
        let bytes = [self.noise(len), &vec![0; zeroes]].concat();
        let (block, source) = (self.block(&bytes)?, self.target(&bytes));
        drop(self.stream().upload(block, &source)?);
        let format = [Format::Bf16, Format::F32][self.rng.usize(..2)];
        let pack = || self.streams[0].download_packed(&source, format, &self.shared.pool);
        let (spare, download) = match (pack(), pack()) {
            // The call does not wait for its turn.
            (Err(error), _) | (_, Err(error)) if error.kind() == ErrorKind::PoolFull => {
                return Ok(());
            }
            (spare, download) => (spare?, download?),
        };
        let len = bytes.len();
        let check = move |packed: Packed| {
            assert_eq!(packed.unpacked_bytes(), len);
            Ok(())
        };
        (self.backlog).push(Box::new(move |rng| end(rng, spare, check)));
        let packed = Arc::new(download.wait()?);
        for _ in 0..2 {
            let target = self.target(&bytes);
            drop(self.stream().upload_packed(packed.clone(), target)?);
        }
        Ok(())
    }
}
