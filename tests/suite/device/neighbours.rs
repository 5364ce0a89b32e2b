//! Living beside other libraries: their streams, memory, contexts and graph captures.

use std::sync::mpsc;
use std::{ptr, thread};

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    AllocOptions, CudaError, DeviceBuf, DeviceView, Error, ErrorKind, Result, Stream, raw,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    BYTES, Flag, LEN, OnDrop, Owner, block_on, foreign_view, kind, read, refused, setup, sim,
    values,
};
use crate::harness::Outcome;

cases![
    both(a_foreign_stream_and_foreign_memory_make_a_round_trip),
    both(the_legacy_stream_makes_a_round_trip),
    both(handles_that_depend_on_the_thread_are_refused),
    both(a_stream_of_another_context_is_refused),
    sim(a_stream_of_a_green_context_is_refused),
    sim(a_stream_and_memory_of_another_device_are_refused).machine(|| Sim::builder().devices(2)),
    both(bad_device_pointers_are_refused),
    both(a_capturing_stream_is_not_wrapped),
    both(nothing_is_enqueued_on_a_capturing_stream),
    both(another_threads_capture_is_not_spoiled),
    both(a_foreign_context_stays_current),
    both(a_thread_without_a_context_is_left_without),
    both(a_borrower_runs_in_the_callers_context),
    both(a_failure_leaves_no_last_error),
    sim(no_context_is_made_on_another_device),
    both(owners_of_raw_handles_are_dropped_in_their_context),
    both(a_registered_owner_is_dropped_in_its_context),
    sim(a_context_that_an_owners_destructor_binds_does_not_stay),
];

/// Makes every kind of call that a capture forbids, or that could bind a context.
fn use_the_library(gpu: &cuda_pinned::Device) -> Result<()> {
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, LEN)?);
    let source = cuda_pinned::register(gpu, values())?;
    let back = AllocOptions::new().driver_allocated(true).alloc(gpu, LEN)?;
    let source = block_on(stream.upload(source, &dev)?)?;
    assert_eq!(stream.download(&dev, back)?.wait()?[..], source[..]);
    drop(stream.upload(source, &dev)?);
    stream.synchronize()?;
    gpu.reclaim();
    Ok(dev.free()?)
}

fn a_foreign_stream_and_foreign_memory_make_a_round_trip(rig: &Rig) -> Outcome {
    let ((_, host, _), theirs, gone) = (setup(rig)?, rig.foreign_stream()?, Flag::default());
    let (handle, dev) = (theirs.as_raw(), foreign_view(rig, ())?);
    // SAFETY: the owner keeps the stream alive.
    let stream = unsafe { Stream::from_raw(rig.device(), handle, (theirs, gone.on_drop())) }?;
    assert_eq!(stream.as_raw(), handle);
    assert_eq!(stream.upload(host, &dev)?.wait()?[..], read(&stream, &dev)?);
    let clone = stream.clone();
    drop(stream);
    assert!(!gone.is_raised());
    drop(clone);
    assert!(gone.is_raised());
    Ok(())
}

fn the_legacy_stream_makes_a_round_trip(rig: &Rig) -> Outcome {
    let ((_, host, dev), stream) = (setup(rig)?, Stream::legacy(rig.device()));
    assert_eq!(stream.upload(host, &dev)?.wait()?[..], read(&stream, &dev)?);
    Ok(())
}

fn handles_that_depend_on_the_thread_are_refused(rig: &Rig) -> Outcome {
    for handle in 0..=2 {
        // SAFETY: these handles are always live.
        let result =
            unsafe { Stream::from_raw(rig.device(), ptr::without_provenance_mut(handle), 7) };
        assert_eq!(refused(result, ErrorKind::AmbiguousStream), 7);
    }
    Ok(())
}

fn a_stream_of_another_context_is_refused(rig: &Rig) -> Outcome {
    let context = rig.foreign_context()?;
    // SAFETY: the stream is live during the call, which wraps nothing.
    let result = context
        .with_stream(|theirs| unsafe { Stream::from_raw(rig.device(), theirs.as_raw(), 7) })?;
    assert_eq!(refused(result, ErrorKind::WrongDevice), 7);
    Ok(())
}

fn a_stream_of_a_green_context_is_refused(rig: &Rig) -> Outcome {
    let theirs = rig.foreign_stream()?;
    sim(rig).inject(Failure::of("cuStreamGetCtx").error(CudaError::NotSupported));
    // SAFETY: the stream is live during the call, which wraps nothing.
    let result = unsafe { Stream::from_raw(rig.device(), theirs.as_raw(), 7) };
    assert_eq!(refused(result, ErrorKind::WrongDevice), 7);
    Ok(())
}

fn a_stream_and_memory_of_another_device_are_refused(rig: &Rig) -> Outcome {
    let (other, (stream, _, dev)) = (sim(rig).device(1)?, setup(rig)?);
    // SAFETY: both are live during the calls, which wrap nothing.
    unsafe {
        assert_eq!(
            kind(Stream::from_raw(&other, stream.as_raw(), ())),
            ErrorKind::WrongDevice
        );
        let view = DeviceView::<u32>::from_raw(&other, dev.device_address(), LEN, ());
        assert_eq!(kind(view), ErrorKind::WrongDevice);
    }
    Ok(())
}

fn bad_device_pointers_are_refused(rig: &Rig) -> Outcome {
    let (memory, host) = (rig.foreign_memory(BYTES)?, values());
    for (address, len, expected) in [
        (memory.address() + 1, 1, ErrorKind::Misaligned),
        (memory.address(), usize::MAX, ErrorKind::TooLarge),
        (memory.address(), 1 << 50, ErrorKind::WrongDevice),
        (host.as_ptr().addr() as u64, LEN, ErrorKind::WrongDevice),
        (0, 1, ErrorKind::WrongDevice),
    ] {
        // SAFETY: no view comes of it.
        let result = unsafe { DeviceView::<u32>::from_raw(rig.device(), address, len, 7) };
        assert_eq!(refused(result, expected), 7);
    }
    Ok(())
}

fn a_capturing_stream_is_not_wrapped(rig: &Rig) -> Outcome {
    let theirs = rig.foreign_stream()?;
    let capture = theirs.begin_capture()?;
    // SAFETY: the stream is live during the call, which wraps nothing.
    let result = unsafe { Stream::from_raw(rig.device(), theirs.as_raw(), ()) };
    assert_eq!(kind(result), ErrorKind::Capturing);
    Ok(capture.end()?)
}

fn nothing_is_enqueued_on_a_capturing_stream(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let event = stream.record()?;
    let capture = rig.begin_capture(&stream)?;
    let host = refused(stream.upload(host, &dev), ErrorKind::Capturing);
    let host = refused(stream.download(&dev, host), ErrorKind::Capturing);
    let host = refused(
        stream.lend(host, |_| panic!("it was lent")),
        ErrorKind::Capturing,
    );
    for result in [
        stream.scope(|s| s.upload(&host, &dev)),
        stream.record().map(drop),
        stream.wait_for(&event),
        stream.synchronize(),
        DeviceBuf::<u8>::zeroed_on(&stream, 1).map(drop),
    ] {
        assert_eq!(kind(result), ErrorKind::Capturing);
    }
    capture.end()?;
    assert_eq!(read(&stream, &dev)?, [0; LEN]);
    Ok(())
}

fn another_threads_capture_is_not_spoiled(rig: &Rig) -> Outcome {
    let theirs = rig.foreign_stream()?;
    let capture = theirs.begin_capture()?;
    thread::scope(|threads| threads.spawn(|| use_the_library(rig.device())).join()).unwrap()?;
    Ok(capture.end()?)
}

fn a_foreign_context_stays_current(rig: &Rig) -> Outcome {
    let context = rig.foreign_context()?;
    use_the_library(rig.device())?;
    assert_eq!(rig.current_context()?, Some(context.handle()));
    Ok(())
}

fn a_thread_without_a_context_is_left_without(rig: &Rig) -> Outcome {
    use_the_library(rig.device())?;
    assert_eq!(rig.current_context()?, None);
    Ok(())
}

fn a_borrower_runs_in_the_callers_context(rig: &Rig) -> Outcome {
    let (stream, host, _dev) = setup(rig)?;
    let context = stream.scope(|s| s.lend(&host[..], |_| rig.current_context()))??;
    assert_eq!(context, None);
    Ok(())
}

fn a_failure_leaves_no_last_error(rig: &Rig) -> Outcome {
    let (gpu, stream) = (rig.device(), Stream::new(rig.device())?);
    // SAFETY: null starts no registration.
    let error: Error = unsafe { raw::unregister(gpu, ptr::null_mut()) }.unwrap_err();
    assert!(error.cuda().is_some() && DeviceBuf::<u8>::zeroed(gpu, 1 << 50).is_err());
    let hold = rig.hold(&stream)?;
    assert!(!stream.record()?.is_done());
    hold.release();
    assert_eq!(rig.current_context()?, None);
    assert_eq!(rig.take_last_error()?, None);
    Ok(())
}

fn no_context_is_made_on_another_device(_: &Rig) -> Outcome {
    let sim = Sim::builder().devices(2).build();
    use_the_library(&sim.device(1)?)?;
    assert!(!sim.foreign().has_context(0));
    assert_eq!(sim.foreign().capture_mode(), 0);
    Ok(())
}

/// An owner, and a check that it was dropped in the primary context.
pub fn witness(rig: &Rig) -> (OnDrop<'static>, impl FnOnce() -> Outcome + use<>) {
    let ((tell, told), rig) = (mpsc::channel(), rig.clone());
    let owner = OnDrop::new({
        let rig = rig.clone();
        move || _ = tell.send(rig.current_context())
    });
    (owner, move || {
        assert_eq!(told.recv()??, Some(rig.primary_context()?));
        Ok(())
    })
}

fn owners_of_raw_handles_are_dropped_in_their_context(rig: &Rig) -> Outcome {
    let ((stream, host, _), (owner, check)) = (setup(rig)?, witness(rig));
    let dev = foreign_view(rig, owner)?;
    let hold = rig.hold(&stream)?;
    drop(stream.upload(host, dev)?);
    hold.release();
    check()?;

    let (theirs, (owner, check)) = (rig.foreign_stream()?, witness(rig));
    // SAFETY: the owner keeps the stream alive.
    let wrapped = unsafe { Stream::from_raw(rig.device(), theirs.as_raw(), (theirs, owner)) }?;
    let other = rig.foreign_context()?;
    drop(wrapped);
    assert_eq!(rig.current_context()?, Some(other.handle()));
    check()
}

fn a_registered_owner_is_dropped_in_its_context(rig: &Rig) -> Outcome {
    let (owner, check) = witness(rig);
    drop(cuda_pinned::register(rig.device(), Owner::new(owner))?);
    assert_eq!(rig.current_context()?, None);
    check()
}

fn a_context_that_an_owners_destructor_binds_does_not_stay(rig: &Rig) -> Outcome {
    let (foreign, machine) = (sim(rig).foreign(), sim(rig).clone());
    let (ours, other) = (rig.primary_context()?, foreign.create_context(0)?);
    let binds = OnDrop::new(move || {
        machine.foreign().pop_context().unwrap();
        machine.foreign().push_context(other).unwrap();
    });
    let dev = foreign_view(rig, binds)?;
    foreign.push_context(ours)?;
    drop(dev);
    assert_eq!(foreign.current_context(), Some(ours));
    Ok(foreign.pop_context()?)
}
