//! Events that cross to and from other libraries.

use std::ptr;

use cuda_pinned::{DeviceBuf, ErrorKind, Event, PinnedBuf, Stream};
use cuda_pinned_rig::{ForeignEvent, Rig};

use crate::fixture::{MOMENT, block_on, kind, setup};
use crate::harness::Outcome;

cases![
    both(the_handle_of_a_transfer_passes_with_it).ends_a_held_stream(),
    both(a_transfer_of_nothing_has_a_null_handle_which_is_refused),
    both(a_foreign_event_orders_streams_and_is_awaited).ends_a_held_stream(),
    both(recording_a_foreign_event_again_changes_nothing).ends_a_held_stream(),
    both(an_unrecorded_event_passes_and_ends_no_transfer),
    both(a_captured_event_is_refused_and_its_capture_survives),
];

fn follow(rig: &Rig, theirs: &ForeignEvent) -> cuda_pinned::Result<Event> {
    // SAFETY: the event is borrowed for the call.
    unsafe { Event::from_raw(rig.device(), theirs.as_raw()) }
}

fn the_handle_of_a_transfer_passes_with_it(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let hold = rig.hold(&stream)?;
    let upload = stream.upload(host, &dev)?;
    // SAFETY: the transfer keeps its event live.
    let same = unsafe { Event::from_raw(rig.device(), upload.as_ref().as_raw()) }?;
    assert!(!same.wait_timeout(MOMENT));
    hold.release();
    same.wait()?;
    assert!(upload.is_done());
    Ok(upload.wait().map(drop)?)
}

fn a_transfer_of_nothing_has_a_null_handle_which_is_refused(rig: &Rig) -> Outcome {
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::zeroed(rig.device(), 0)?,
    );
    let upload = stream.upload(PinnedBuf::<u8>::default(), &dev)?;
    assert!(upload.as_ref().as_raw().is_null());
    // SAFETY: null is allowed.
    let event = unsafe { Event::from_raw(rig.device(), ptr::null_mut()) };
    assert_eq!(kind(event), ErrorKind::InvalidArgument);
    Ok(())
}

fn a_foreign_event_orders_streams_and_is_awaited(rig: &Rig) -> Outcome {
    let (held, waiting) = (Stream::new(rig.device())?, Stream::new(rig.device())?);
    let (theirs, hold) = (rig.foreign_event()?, rig.hold(&held)?);
    theirs.record(&held)?;
    let event = follow(rig, &theirs)?;
    drop(theirs);
    waiting.wait_for(&event)?;
    let behind = waiting.record()?;
    assert!(!behind.wait_timeout(MOMENT) && !event.is_done());
    assert_eq!(
        kind(behind.elapsed_since(&event)),
        ErrorKind::InvalidArgument
    );
    hold.release();
    block_on(event)?;
    Ok(behind.wait()?)
}

fn recording_a_foreign_event_again_changes_nothing(rig: &Rig) -> Outcome {
    let (held, idle) = (Stream::new(rig.device())?, Stream::new(rig.device())?);
    let (theirs, hold) = (rig.foreign_event()?, rig.hold(&held)?);
    theirs.record(&held)?;
    let event = follow(rig, &theirs)?;
    theirs.record(&idle)?;
    assert!(!event.wait_timeout(MOMENT));
    hold.release();
    Ok(event.wait()?)
}

fn an_unrecorded_event_passes_and_ends_no_transfer(rig: &Rig) -> Outcome {
    let ((stream, host, dev), theirs) = (setup(rig)?, rig.foreign_event()?);
    let hold = rig.hold(&stream)?;
    let upload = stream.upload(host, &dev)?;
    block_on(follow(rig, &theirs)?)?;
    assert!(!upload.is_done() || hold.timed_out());
    hold.release();
    Ok(upload.wait().map(drop)?)
}

fn a_captured_event_is_refused_and_its_capture_survives(rig: &Rig) -> Outcome {
    let (stream, theirs) = (Stream::new(rig.device())?, rig.foreign_event()?);
    let capture = rig.begin_capture(&stream)?;
    theirs.record(&stream)?;
    for _ in 0..2 {
        assert_eq!(kind(follow(rig, &theirs)), ErrorKind::Capturing);
    }
    capture.end()?;
    theirs.record(&stream)?;
    Ok(follow(rig, &theirs)?.wait()?)
}
