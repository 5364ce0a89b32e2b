//! Timing, and ordering one stream after another.

use cuda_pinned::sim::Sim;
use cuda_pinned::{ErrorKind, Stream, WaitMode, alloc};
use cuda_pinned_rig::Rig;

use crate::fixture::{LEN, MOMENT, kind, setup, sim, values};
use crate::harness::Outcome;

cases![
    both(an_event_passes_with_its_stream),
    both(events_bracket_a_kernel),
    both(the_event_of_a_transfer_keeps_no_time),
    both(a_stream_waits_for_a_transfer),
    both(a_wait_outlasts_the_reuse_of_its_event),
    sim(events_order_two_devices_and_time_neither).machine(|| Sim::builder().devices(2)),
    sim(an_event_of_another_machine_is_refused),
];

fn an_event_passes_with_its_stream(rig: &Rig) -> Outcome {
    for mode in [WaitMode::Spin, WaitMode::Sleep] {
        let stream = Stream::new(rig.device())?.with_wait_mode(mode);
        let hold = rig.hold(&stream)?;
        let event = stream.record()?;
        assert!(!event.is_done() && !event.wait_timeout(MOMENT));
        hold.release();
        stream.synchronize()?;
        assert!(event.is_done());
        event.wait()?;
    }
    Ok(())
}

fn events_bracket_a_kernel(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let start = stream.record()?;
    rig.busy(&stream, MOMENT)?;
    let end = stream.record()?;
    // A lower bound, which a slow machine cannot miss.
    assert!(end.elapsed_since(&start)? >= MOMENT / 2);
    assert!(start.elapsed_since(&end)?.is_zero());
    Ok(())
}

fn the_event_of_a_transfer_keeps_no_time(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (start, upload) = (stream.record()?, stream.upload(host, &dev)?);
    assert_eq!(
        kind(upload.as_ref().elapsed_since(&start)),
        ErrorKind::InvalidArgument
    );
    Ok(upload.wait().map(drop)?)
}

fn a_stream_waits_for_a_transfer(rig: &Rig) -> Outcome {
    let (up, host, dev) = setup(rig)?;
    let (down, back) = (Stream::new(rig.device())?, alloc(rig.device(), LEN)?);
    let hold = rig.hold(&up)?;
    let upload = up.upload(host, &dev)?;
    down.wait_for(&upload)?;
    let download = down.download(&dev, back)?;
    assert!(!download.wait_timeout(MOMENT));
    hold.release();
    assert_eq!(download.wait()?[..], values());
    Ok(upload.wait().map(drop)?)
}

fn a_wait_outlasts_the_reuse_of_its_event(rig: &Rig) -> Outcome {
    let new = || Stream::new(rig.device());
    let (held, waiting, idle) = (new()?, new()?, new()?);
    let hold = rig.hold(&held)?;
    waiting.wait_for(held.record()?)?;
    let (_reused, behind) = (idle.record()?, waiting.record()?);
    assert!(!behind.wait_timeout(MOMENT));
    hold.release();
    Ok(behind.wait()?)
}

fn events_order_two_devices_and_time_neither(rig: &Rig) -> Outcome {
    let (first, second) = (
        Stream::new(rig.device())?,
        Stream::new(&sim(rig).device(1)?)?,
    );
    let hold = rig.hold(&first)?;
    let start = first.record()?;
    second.wait_for(&start)?;
    let end = second.record()?;
    assert!(!end.wait_timeout(MOMENT));
    assert_eq!(kind(end.elapsed_since(&start)), ErrorKind::WrongDevice);
    hold.release();
    Ok(end.wait()?)
}

fn an_event_of_another_machine_is_refused(rig: &Rig) -> Outcome {
    let event = Stream::new(&Sim::new().device(0)?)?.record()?;
    assert_eq!(
        kind(Stream::new(rig.device())?.wait_for(event)),
        ErrorKind::WrongDevice
    );
    Ok(())
}
