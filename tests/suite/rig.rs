//! The rig and the harness themselves, on which every other case relies.

use std::process;
use std::time::Duration;

use cuda_pinned::sim::Sim;
use cuda_pinned::{CudaError, DeviceBuf, PinnedBuf, Stream};
use cuda_pinned_rig::Rig;

use crate::harness::{Exit, Outcome, expect_clean};

cases![
    both(a_hold_keeps_a_copy_in_flight),
    both(a_hold_ends_by_itself),
    both(the_kernel_matches_the_cpu),
    both(a_foreign_context_is_current_until_dropped),
    both(an_undisturbed_capture_ends_well),
    both(a_fault_reaches_the_waiter).own_process(),
    gpu(a_missing_kernel_is_refused),
    sim(a_release_in_flight_fails_a_case).leaks(),
    sim(a_second_device_can_be_asked_for).machine(|| Sim::builder().devices(2)),
    sim(a_process_can_be_judged_by_its_end).exits(with_three),
    sim(a_quiet_process_counts_as_silent)
        .exits(Exit::silent)
        .seconds(30),
];

fn a_hold_keeps_a_copy_in_flight(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let host: PinnedBuf<u8> = cuda_pinned::alloc(rig.device(), 4096)?;
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), 4096)?;
    let hold = rig.hold(&stream)?;
    let upload = stream.upload(host, &dev)?;
    assert!(!upload.is_done());
    hold.release();
    upload.wait()?;
    assert!(!hold.timed_out());
    Ok(())
}

fn a_hold_ends_by_itself(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let hold = rig.hold_at_most(&stream, Duration::from_millis(10))?;
    rig.busy(&stream, Duration::from_millis(1))?;
    stream.synchronize()?;
    assert!(hold.timed_out());
    Ok(())
}

fn the_kernel_matches_the_cpu(rig: &Rig) -> Outcome {
    const LEN: usize = 1001;
    let stream = Stream::new(rig.device())?;
    let x = Vec::from_iter((0..LEN).map(|i| i as f64 / 7.0));
    let expected = Vec::from_iter(x.iter().map(|x| 0.3 * x + 0.1));
    let dev = DeviceBuf::<f64>::zeroed(rig.device(), LEN)?;
    let host = stream
        .upload(cuda_pinned::register(rig.device(), x)?, &dev)?
        .wait()?;
    // SAFETY: `dev` holds `LEN` values, and outlives the download that follows the kernel.
    unsafe {
        rig.axpb(
            &stream,
            0.3,
            dev.device_address(),
            0.1,
            dev.device_address(),
            LEN,
        )?
    };
    let host = stream.download(&dev, host)?.wait()?;
    Ok(cuda_pinned_rig::data::compare(&host, &expected)?)
}

fn a_foreign_context_is_current_until_dropped(rig: &Rig) -> Outcome {
    assert_eq!(rig.current_context()?, None);
    let context = rig.foreign_context()?;
    drop(rig.foreign_memory(64)?);
    context.with_stream(|stream| assert!(!stream.as_raw().is_null()))?;
    assert_eq!(rig.current_context()?, Some(context.handle()));
    assert_eq!(rig.take_last_error()?, None);
    drop(context);
    assert_eq!(rig.current_context()?, None);
    Ok(())
}

fn an_undisturbed_capture_ends_well(rig: &Rig) -> Outcome {
    let stream = rig.foreign_stream()?;
    stream.begin_capture()?.end()?;
    let stream = Stream::new(rig.device())?;
    Ok(rig.begin_capture(&stream)?.end()?)
}

fn a_fault_reaches_the_waiter(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    rig.fault(&stream)?;
    let error = stream.synchronize().unwrap_err();
    assert_eq!(error.cuda(), Some(CudaError::IllegalAddress));
    Ok(())
}

fn a_missing_kernel_is_refused(rig: &Rig) -> Outcome {
    let ptx = include_str!("../../dev/rig/kernels/rig.ptx");
    rig.kernel(ptx, "busy")?;
    let error = rig.kernel(ptx, "absent").unwrap_err();
    assert_eq!(error.cuda(), Some(CudaError::SymbolNotFound));
    Ok(())
}

fn a_release_in_flight_fails_a_case(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().ok_or("not a simulator")?;
    let stream = Stream::new(rig.device())?;
    let memory = rig.foreign_memory(8)?;
    let _hold = sim.hold(&stream)?;
    // SAFETY: the simulator skips a kernel whose memory has gone.
    unsafe { rig.axpb(&stream, 1.0, memory.address(), 0.0, memory.address(), 1)? };
    drop(memory);
    let error = expect_clean(sim).unwrap_err();
    assert!(error.to_string().contains("released in flight"), "{error}");
    Ok(())
}

fn a_second_device_can_be_asked_for(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().ok_or("not a simulator")?;
    assert_eq!(sim.device(1)?.ordinal(), 1);
    assert!(sim.device(2).is_err());
    Ok(())
}

fn a_process_can_be_judged_by_its_end(_: &Rig) -> Outcome {
    eprintln!("leaving");
    process::exit(3)
}

fn with_three(exit: &Exit) -> Outcome {
    assert_eq!(exit.status.code(), Some(3));
    assert_eq!(exit.stderr, "leaving\n");
    assert!(exit.success().is_err());
    Ok(())
}

fn a_quiet_process_counts_as_silent(rig: &Rig) -> Outcome {
    Ok(Stream::new(rig.device())?.synchronize()?)
}
