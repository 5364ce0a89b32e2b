//! The simulator at the level of the runtime trait.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use super::calls::Simulator;
use super::machine::Machine;
use super::queue::{Marker, Work};
use super::{Failure, Foreign, Hold, Sim, SimBuilder, ViolationKind};
use crate::error::CudaError;
use crate::runtime::{CaptureMode, Direction, EventOptions, Location, RawStream, Runtime, Status};

const EVENT: EventOptions = EventOptions {
    timed: false,
    sleeps: false,
};

fn start(builder: SimBuilder) -> Simulator {
    Simulator(Machine::new(builder))
}

fn queue(sim: &Simulator, stream: RawStream, work: Work) {
    assert_eq!(sim.0.lock().enqueue(stream, work), Ok(true));
}

fn hold(sim: &Simulator, stream: RawStream) -> Hold {
    let gate = Arc::new(Marker::default());
    queue(sim, stream, Work::Wait(gate.clone()));
    let machine = sim.0.clone();
    Hold { machine, gate }
}

fn violations(sim: &Simulator) -> Vec<ViolationKind> {
    let report = sim.0.lock().report(&Default::default());
    report.violations.iter().map(|v| v.kind).collect()
}

fn address(bytes: &mut [u8]) -> usize {
    bytes.as_mut_ptr().expose_provenance()
}

#[test]
fn registrations_count_in_bytes_and_copies_stay_within_one() -> Status {
    let sim = start(Sim::builder());
    let mut host = [0u8; 400];
    let base = address(&mut host);
    let device = sim.device_alloc(400)?;
    // SAFETY: `host` outlives the registrations, and no copy is queued.
    unsafe {
        sim.host_register(base + 100, 100, 0)?;
        sim.host_register(base + 200, 100, 0)?;
        let again = sim.host_register(base, 400, 0);
        assert_eq!(again, Err(CudaError::HostMemoryAlreadyRegistered));
        let across = sim.copy_async(Direction::Up, base + 150, device, 100, RawStream::LEGACY);
        assert_eq!(across, Err(CudaError::InvalidValue));
        assert_eq!(
            sim.host_unregister(base + 101),
            Err(CudaError::InvalidValue)
        );
        sim.host_unregister(base + 100)?;
        assert_eq!(
            sim.host_unregister(base + 100),
            Err(CudaError::HostMemoryNotRegistered)
        );
    }
    assert_eq!(sim.0.lock().report(&Default::default()).pinned_bytes, 100);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_read_only_mapping_needs_the_read_only_flag() {
    static CONSTANT: [u8; 64] = [1; 64];
    let sim = start(Sim::builder());
    let base = CONSTANT.as_ptr().expose_provenance();
    // SAFETY: a static is never unmapped.
    let results = unsafe {
        [
            sim.host_register(base, 64, 0),
            sim.host_register(base, 64, 8),
        ]
    };
    assert_eq!(results, [Err(CudaError::InvalidValue), Ok(())]);
}

#[test]
fn a_copy_whose_memory_was_released_is_skipped_and_reported() -> Status {
    let sim = start(Sim::builder());
    let (stream, device) = (sim.stream_create()?, sim.device_alloc(8)?);
    let mut host = [0u8; 8];
    let base = address(&mut host);
    let hold = hold(&sim, stream);
    // SAFETY: `host` outlives the stream's work.
    unsafe {
        sim.host_register(base, 8, 0)?;
        sim.copy_async(Direction::Down, base, device, 8, stream)?;
        sim.host_unregister(base)?;
        hold.release();
        sim.stream_synchronize(stream)?;
    }
    assert_eq!(host, [0; 8]);
    assert_eq!(violations(&sim), [ViolationKind::ReleasedInFlight]);
    Ok(())
}

#[test]
fn a_stalling_release_waits_for_the_stream() -> Status {
    let sim = start(Sim::builder().stalling_releases(true));
    let (stream, device) = (sim.stream_create()?, sim.device_alloc(8)?);
    let hold = hold(&sim, stream);
    // SAFETY: the handles are live.
    unsafe { sim.zero_async(device, 8, stream)? };
    thread::scope(|scope| {
        scope.spawn(|| {
            while sim.0.lock().stalls == 0 {
                thread::yield_now();
            }
            hold.release();
        });
        // SAFETY: this machine waits before it frees.
        unsafe { sim.device_free(device) }
    })?;
    assert_eq!(violations(&sim), []);
    Ok(())
}

#[test]
fn a_small_pageable_upload_reads_its_source_before_it_returns() -> Status {
    let sim = start(Sim::builder());
    let (stream, device) = (sim.stream_create()?, sim.device_alloc(8)?);
    let mut host = [7u8; 4];
    let mut back = [0u8; 8];
    let hold = hold(&sim, stream);
    // SAFETY: pageable copies are done with the host when they return.
    unsafe {
        sim.copy_async(Direction::Up, address(&mut host), device, 4, stream)?;
        host.fill(9);
        hold.release();
        sim.copy_async(Direction::Down, address(&mut back), device, 8, stream)?;
    }
    assert_eq!(back[..4], [7; 4]);
    assert!(!back.contains(&0), "fresh device memory is garbage");
    Ok(())
}

#[test]
fn stream_ordered_memory_is_not_there_before_its_turn() -> Status {
    let sim = start(Sim::builder());
    let (slow, fast) = (sim.stream_create()?, sim.stream_create()?);
    let _hold = hold(&sim, slow);
    // SAFETY: the handles are live.
    unsafe {
        sim.zero_async(sim.device_alloc_async(8, slow)?, 8, fast)?;
        sim.stream_synchronize(fast)?;
    }
    assert_eq!(violations(&sim), [ViolationKind::UsedBeforeAllocation]);
    Ok(())
}

#[test]
fn a_fault_is_reported_only_after_running_work_has_ended() -> Status {
    let sim = start(Sim::builder());
    let (running, held) = (sim.stream_create()?, sim.stream_create()?);
    let _hold = hold(&sim, held);
    let ended = Arc::new(AtomicBool::new(false));
    let (started, has_started) = mpsc::channel();
    let (machine, flag, context) = (sim.0.clone(), ended.clone(), sim.current_context()?);
    let kernel = move || {
        started.send(()).unwrap();
        while machine.lock().alive(context).is_ok() {
            thread::yield_now();
        }
        flag.store(true, Ordering::SeqCst);
    };
    queue(&sim, running, Work::Touch(Vec::new(), Box::new(kernel)));
    has_started.recv().unwrap();
    sim.0
        .lock()
        .script
        .arm(Failure::any().error(CudaError::IllegalAddress));
    assert_eq!(sim.event_create(EVENT), Err(CudaError::IllegalAddress));
    assert!(ended.load(Ordering::SeqCst));
    assert_eq!(sim.host_alloc(8, 0), Err(CudaError::IllegalAddress));
    Ok(())
}

#[test]
fn only_a_relaxed_thread_leaves_a_capture_alone() -> Status {
    let sim = start(Sim::builder());
    let other = Foreign { machine: &sim.0 };
    let stream = std::ptr::without_provenance_mut(sim.stream_create()?.0);
    for (mode, survives) in [(CaptureMode::RELAXED, true), (CaptureMode(0), false)] {
        other.begin_capture(stream).unwrap();
        let call = || {
            sim.exchange_capture_mode(mode)
                .and_then(|_| sim.host_alloc(8, 0))
        };
        let result = thread::scope(|scope| scope.spawn(call).join().unwrap());
        assert_eq!(result.is_ok(), survives);
        assert_eq!(other.end_capture(stream).is_ok(), survives);
    }
    Ok(())
}

#[test]
fn only_portable_memory_is_pinned_for_another_device() -> Status {
    let sim = start(Sim::builder().devices(2));
    let (own, portable) = (sim.host_alloc(8, 0)?, sim.host_alloc(8, 1)?);
    let stream = sim.stream_create()?;
    // SAFETY: the handles are live.
    unsafe {
        sim.push_context(sim.retain_primary_context(1)?)?;
        let crossed = sim.event_record(sim.event_create(EVENT)?, stream);
        assert_eq!(crossed, Err(CudaError::InvalidResourceHandle));
    }
    assert_eq!(sim.locate(own)?, Location::Pageable);
    assert_ne!(sim.locate(portable)?, Location::Pageable);
    Ok(())
}

#[test]
fn an_injected_failure_can_leave_work_in_flight_and_sets_the_last_error() -> Status {
    let sim = start(Sim::builder());
    let (stream, event) = (sim.stream_create()?, sim.event_create(EVENT)?);
    let _hold = hold(&sim, stream);
    let injected = sim
        .0
        .lock()
        .script
        .arm(Failure::any().nth(2).after_effect());
    // SAFETY: the handles are live.
    unsafe {
        assert_eq!(sim.event_query(event), Ok(true));
        sim.clear_last_error();
        assert!(!injected.fired());
        assert_eq!(
            sim.event_record(event, stream),
            Err(CudaError::MemoryAllocation)
        );
        assert_eq!(sim.event_query(event), Ok(false));
    }
    let other = Foreign { machine: &sim.0 };
    assert_eq!(other.take_last_error(), Some(CudaError::MemoryAllocation));
    assert_eq!(other.take_last_error(), None);
    assert_eq!(sim.0.lock().script.calls("cudaEventQuery"), 2);
    Ok(())
}

#[test]
fn a_background_free_on_somebody_else_s_stream_is_reported() -> Status {
    let sim = start(Sim::builder());
    // SAFETY: the streams are live, and nothing uses the memory.
    let free_on = |stream| unsafe { sim.device_free_async(sim.device_alloc(8)?, stream) };
    let theirs = sim.stream_create()?;
    free_on(theirs)?;
    crate::os::background::run(|| sim.stream_create().and_then(free_on).unwrap());
    assert_eq!(violations(&sim), []);
    crate::os::background::run(|| free_on(theirs).unwrap());
    assert_eq!(violations(&sim), [ViolationKind::FreedInBackground]);
    Ok(())
}
