//! Operations on shared memory. The views own it, so none may abort.

use std::time::Duration;

use cuda_pinned::gather::Piece;
use cuda_pinned::image::Layout;
use cuda_pinned::{ErrorKind, Result, SharedMemory, SharedPool};

use super::Run;
use super::owning::{LEN, expect, fresh, setup};
use crate::fixture::PAGE;

const PART: usize = 64 << 10;

pub fn pin_shared_memory(run: &Run) -> Result<()> {
    let (memory, bytes) = (SharedMemory::create(3 * PART)?, fresh(3 * PART));
    memory.write(0, &bytes)?;
    run.attempt(|| {
        let view = memory.pinning(&run.gpu).part_size(PART).run()?;
        assert!(view.to_vec() == bytes, "wrong bytes");
        Ok(())
    })
}

pub fn cross_seams(run: &Run) -> Result<()> {
    let (memory, (stream, dev)) = (SharedMemory::create(2 * PART)?, setup(run, LEN)?);
    let view = memory.pinning(&run.gpu).part_size(PART).run()?;
    let view = view.slice(PART - 100..)?;
    let (rows, packed) = (
        Layout::<u8>::new(16, 16, 32)?,
        Layout::<u8>::packed(16, 16)?,
    );
    let halves = [
        Piece::new(LEN / 2),
        Piece::new(LEN / 2).host(0, LEN / 2).device(0, LEN / 2),
    ];
    run.attempt(|| {
        let bytes = fresh(2 * LEN);
        view.slice(..2 * LEN)?.write(&bytes)?;
        run.delay(&stream)?;
        run.back(
            run.back(stream.upload(view.slice(LEN / 4..LEN / 4 + LEN)?, &dev))?
                .wait(),
        )?;
        expect(run, &stream, &dev, &bytes[LEN / 4..][..LEN])?;
        run.back(
            run.back(stream.upload_pieces(vec![view.clone()], [&dev], &halves[..]))?
                .wait(),
        )?;
        expect(run, &stream, &dev, &bytes[..LEN])?;
        run.back(
            run.back(stream.upload_2d(view.clone(), rows, &dev, packed))?
                .wait(),
        )?;
        let expected = Vec::from_iter(bytes.chunks(32).flat_map(|row| row[..16].to_vec()));
        expect(run, &stream, &dev, &expected)?;
        let (lent, ()) = run.back(stream.lend(view.clone(), |_| ()))?;
        run.back(lent.wait()).map(drop)
    })
}

pub fn shared_pool(run: &Run) -> Result<()> {
    let (memory, (stream, dev)) = (SharedMemory::create(PAGE)?, setup(run, PAGE)?);
    run.attempt(|| {
        let pool = run.back(SharedPool::new(&run.gpu, memory.pin(&run.gpu)?))?;
        let (block, bytes) = (pool.alloc(PAGE)?, fresh(PAGE));
        memory.write(block.shared_offset().unwrap(), &bytes)?;
        run.delay(&stream)?;
        drop(run.back(stream.upload(block, &dev))?);
        match pool.alloc_timeout(PAGE, Duration::from_millis(10)) {
            Ok(block) => block.write(&[0; PAGE])?,
            // The one block may be leaked, or the stream may just be slow.
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error),
        }
        expect(run, &stream, &dev, &bytes)
    })
}
