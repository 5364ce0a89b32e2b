//! Awaited copies that are dropped, or whose device memory is.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use cuda_pinned::__background::{Background, Steps};
use cuda_pinned::sim::{Hold, Sim};
use cuda_pinned::{DeviceBuf, Stream};
use cuda_pinned_rig::Rig;

use super::futures::Body;
use super::small;
use crate::fixture::{LEN, MOMENT, OnDrop, block_on, eventually, read, sim, values};
use crate::harness::Outcome;

cases![
    both(a_refused_copy_is_dropped_in_the_background_too),
    sim(stream_ordered_memory_goes_without_another_call_on_its_stream),
    sim(a_delayed_cancelled_upload_lands_before_the_next),
];

fn a_refused_copy_is_dropped_in_the_background_too(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN + 1)?);
    let (tell, dropper) = mpsc::channel();
    let on_drop = OnDrop::new(move || tell.send(thread::current().id()).unwrap());
    drop(stager.upload_async(&stream, Body(values(), on_drop), &dev));
    assert_ne!(dropper.recv()?, thread::current().id());
    Ok(())
}

fn stream_ordered_memory_goes_without_another_call_on_its_stream(rig: &Rig) -> Outcome {
    let (stager, stream) = small(rig)?;
    for is_cancelled in [false, true] {
        let (dev, hold) = (DeviceBuf::zeroed_on(&stream, LEN)?, rig.hold(&stream)?);
        let upload = stager.upload_async(&stream, values(), &dev);
        drop(dev);
        let upload = (!is_cancelled).then_some(upload);
        hold.release();
        upload.map(block_on).transpose()?;
        eventually(|| sim(rig).report().device_bytes == 0);
    }
    Ok(())
}

/// Holds the uploads' private stream, as another stream's copies do when they have the engine.
struct Delay(Sim, Option<Hold>);

impl Steps for Delay {
    fn step(&mut self, stream: &Stream) -> cuda_pinned::Result<bool> {
        self.1 = Some(self.0.hold(stream)?);
        Ok(false)
    }
}

fn a_delayed_cancelled_upload_lands_before_the_next(rig: &Rig) -> Outcome {
    let ((stager, stream), dev) = (small(rig)?, DeviceBuf::zeroed(rig.device(), LEN)?);
    let delay = Background::uploading(&stream, Delay(sim(rig).clone(), None));
    let (delay, _) = delay.wait().map_err(cuda_pinned::Error::from)?;
    let (stale, before) = (
        Arc::<[u32]>::from([1; LEN]),
        sim(rig).calls("cudaMemcpyAsync"),
    );
    let cancelled = stager.upload_async(&stream, Arc::clone(&stale), &dev);
    eventually(|| sim(rig).calls("cudaMemcpyAsync") > before);
    drop(cancelled);
    eventually(|| Arc::strong_count(&stale) == 1);
    // Longer than an idle thread stays.
    thread::sleep(Duration::from_millis(400));
    let next = stager.upload_async(&stream, values(), &dev);
    thread::sleep(MOMENT);
    drop(delay);
    block_on(next)?;
    sim(rig).settle();
    assert!(read(&stream, &dev)? == values());
    Ok(())
}
