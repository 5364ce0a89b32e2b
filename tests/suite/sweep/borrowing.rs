//! Operations that give the GPU borrowed memory.

use cuda_pinned::gather::Method;
use cuda_pinned::{
    DeviceView, RegisterFlags, Result, Stream, alloc, with_registered, with_registered_mut,
};

use super::Run;
use super::owning::{LEN, STAGED, fill_later, fresh, pinned, planes, setup, stage, swap};
pub use super::servers::scope_across_threads;

pub fn register_a_borrow(run: &Run) -> Result<()> {
    let (gpu, flags) = (&run.gpu, RegisterFlags::default());
    run.attempt(|| {
        let mut bytes = fresh(LEN);
        with_registered_mut(gpu, &mut bytes, flags, |bytes| bytes.fill(1))?;
        with_registered(gpu, &bytes, flags, |bytes| assert_eq!(bytes, [1; LEN]))
    })
}

/// Has `copy` move one pinned buffer into another, through `dev`.
fn borrowed_round_trip(
    run: &Run,
    copy: impl Fn(&Stream, &[u8], &DeviceView<u8>, &mut [u8]) -> Result<()>,
) -> Result<()> {
    let (stream, dev) = setup(run, 2 * LEN)?;
    run.attempt(|| {
        let (source, mut back) = (pinned(run)?, pinned(run)?);
        run.delay(&stream)?;
        copy(&stream, &source, &dev, &mut back)?;
        assert_eq!(back[..], source[..]);
        Ok(())
    })
}

pub fn scope(run: &Run) -> Result<()> {
    borrowed_round_trip(run, |stream, source, dev, back| {
        stream.scope(|s| {
            s.upload(source, dev.slice(..LEN)?)?;
            s.download(dev.slice(..LEN)?, back)
        })
    })
}

pub fn gather_in_a_scope(run: &Run) -> Result<()> {
    borrowed_round_trip(run, |stream, source, dev, back| {
        stream.scope(|s| {
            s.upload_pieces([source], [dev], swap(Method::Kernel))?;
            s.download_pieces([dev], [back], swap(Method::Batch))
        })
    })
}

pub fn copy_images_in_a_scope(run: &Run) -> Result<()> {
    let (packed, padded) = planes()?;
    borrowed_round_trip(run, |stream, source, dev, back| {
        stream.scope(|s| {
            s.upload_2d(source, packed, dev, padded)?;
            s.download_2d(dev, padded, back, packed)
        })
    })
}

pub fn gather_through_scratch_in_a_scope(run: &Run) -> Result<()> {
    run.gpu.tune_scratch([Some(1), None, None]);
    gather_in_a_scope(run)
}

pub fn lend_in_a_scope(run: &Run) -> Result<()> {
    let stream = Stream::new(&run.gpu)?;
    run.attempt(|| {
        let mut host = pinned(run)?;
        stream.scope(|s| {
            s.lend(&mut host[..], |loan| {
                fill_later(run, &stream, loan.device_address)
            })?
        })?;
        assert_eq!(host[..], [7; LEN]);
        Ok(())
    })
}

pub fn stage_pinned_slices(run: &Run) -> Result<()> {
    stage(run, alloc(&run.gpu, STAGED)?, alloc(&run.gpu, STAGED)?)
}
