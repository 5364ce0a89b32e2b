//! The per-thread stream, split buffers, foreign events and staged copies that are awaited.

use cuda_pinned::{DeviceBuf, Event, Result, Stager, Stream};

use super::Run;
use super::owning::{LEN, expect, fresh, pinned, setup};
use crate::fixture::{PAGE, block_on, elsewhere};

pub fn cross_threads(run: &Run) -> Result<()> {
    let stream = Stream::per_thread(&run.gpu);
    run.attempt(|| {
        let (dev, upload) = elsewhere(|| {
            let source = pinned(run)?;
            run.delay(&stream)?;
            let dev = DeviceBuf::zeroed_on(&stream, LEN)?;
            let upload = run.back(stream.upload(source, &dev))?;
            Result::<_>::Ok((dev, upload))
        })?;
        stream.wait_for(&upload)?;
        expect(run, &stream, &dev, upload.source())?;
        run.back(block_on(upload)).map(drop)
    })
}

pub fn split_a_buffer(run: &Run) -> Result<()> {
    let (stream, dev) = setup(run, LEN / 2)?;
    run.attempt(|| {
        let mut parts = pinned(run)?.into_chunks(LEN / 2);
        run.delay(&stream)?;
        drop(run.back(stream.upload(parts.remove(0), &dev))?);
        let upload = run.back(stream.upload(parts.remove(0), &dev))?;
        expect(run, &stream, &dev, upload.source())?;
        run.back(run.back(upload.wait())?.free())
    })
}

pub fn follow_a_raw_event(run: &Run) -> Result<()> {
    let ((up, dev), down) = (setup(run, LEN)?, Stream::new(&run.gpu)?);
    run.attempt(|| {
        let source = pinned(run)?;
        run.delay(&up)?;
        let upload = run.back(up.upload(source, &dev))?;
        // SAFETY: the transfer keeps its event live.
        down.wait_for(unsafe { Event::from_raw(&run.gpu, upload.as_ref().as_raw()) }?)?;
        expect(run, &down, &dev, upload.source())
    })
}

pub fn scope_across_threads(run: &Run) -> Result<()> {
    let ((other, dev), stream) = (setup(run, LEN)?, Stream::per_thread(&run.gpu));
    run.attempt(|| {
        let (source, mut back) = (pinned(run)?, pinned(run)?);
        other.scope(|s| s.upload(&source, &dev))?;
        let (front, rest) = back.split_at_mut(1);
        stream.scope(|s| {
            elsewhere(|| {
                run.delay(&stream)?;
                s.download(dev.slice(1..)?, rest)
            })?;
            s.download(dev.slice(..1)?, front)
        })?;
        assert_eq!(back[..], source[..]);
        Ok(())
    })
}

/// With bytes for two of its steps.
fn stepping_stager(run: &Run) -> Result<(Stager, usize)> {
    let builder = Stager::builder(&run.gpu).pinned_bytes(4 * PAGE);
    Ok((builder.build()?, 8 * PAGE + LEN))
}

pub fn await_staged_copies(run: &Run) -> Result<()> {
    let (stager, len) = stepping_stager(run)?;
    let (stream, dev) = setup(run, len)?;
    run.attempt(|| {
        run.delay(&stream)?;
        let source = run.back(block_on(stager.upload_async(&stream, fresh(len), &dev)))?;
        let back = run.back(block_on(stager.download_async(&stream, &dev, vec![0; len])))?;
        assert!(back == source, "wrong bytes");
        // Short ones, which the runner may find together.
        run.delay(&stream)?;
        let part = dev.slice(..LEN)?;
        let parts = [0; 3].map(|_| stager.download_async(&stream, &part, vec![0; LEN]));
        parts.into_iter().try_for_each(|part| {
            assert_eq!(run.back(block_on(part))?, source[..LEN]);
            Ok(())
        })
    })
}

pub fn cancel_staged_copies(run: &Run) -> Result<()> {
    let (stager, len) = stepping_stager(run)?;
    let (stream, dev) = setup(run, len)?;
    run.attempt(|| {
        drop(stager.download_async(&stream, &dev, fresh(len)));
        run.delay(&stream)?;
        drop(stager.upload_async(&stream, fresh(len), &dev));
        stream.synchronize()
    })
}
