//! Transfers that borrow their buffer.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{CudaError, ErrorKind, Result, Scope, Stream, alloc, register};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    Flag, LEN, MOMENT, OnDrop, Owner, eventually, foreign_view, kind, read, setup, sim, unwind,
    unwinds, values,
};
use crate::harness::{Exit, Outcome};

cases![
    both(a_scope_waits_when_it_returns),
    both(a_scope_waits_when_it_fails),
    both(a_scope_waits_when_it_panics),
    both(parts_of_one_buffer_go_both_ways),
    both(threads_share_a_scope),
    both(a_refused_copy_leaves_the_scope_usable),
    both(a_scope_keeps_device_memory_that_was_dropped),
    both(a_scope_waits_for_what_a_lent_owner_enqueues_when_dropped),
    sim(pageable_memory_that_the_device_reaches_is_waited_for)
        .machine(|| Sim::builder().pageable_access(true)),
    sim(a_scope_drains_the_stream_when_events_fail),
    sim(a_scope_aborts_when_nothing_will_say_that_it_is_done).exits(aborts),
    sim(a_borrow_that_cannot_be_unregistered_aborts).exits(aborts),
    sim(a_borrow_that_another_device_keeps_after_a_fault_aborts)
        .machine(|| Sim::builder().devices(2))
        .exits(aborts),
    sim(a_scope_inside_a_kernel_outlasts_its_work_after_a_fault)
        .machine(|| Sim::builder().devices(2))
        .leaks(),
    sim(kernels_that_hear_of_their_own_fault_do_not_wait_for_each_other),
];

/// Leaves a scope through `exit`, with a download held in flight.
fn leave(
    rig: &Rig,
    exit: fn() -> Result<()>,
    judge: fn(&mut dyn FnMut() -> Result<()>) -> bool,
) -> Outcome {
    let (stream, mut host, dev) = setup(rig)?;
    let hold = rig.hold_at_most(&stream, MOMENT)?;
    assert!(judge(
        &mut || stream.scope(|s| s.download(&dev, &mut host).and_then(|()| exit()))
    ));
    assert!(hold.timed_out());
    assert_eq!(host[..], [0; LEN]);
    Ok(())
}

fn a_scope_waits_when_it_returns(rig: &Rig) -> Outcome {
    leave(rig, || Ok(()), |scope| scope().is_ok())
}

fn a_scope_waits_when_it_fails(rig: &Rig) -> Outcome {
    leave(
        rig,
        || Err(CudaError::NotSupported.into()),
        |scope| kind(scope()) == ErrorKind::Unsupported,
    )
}

fn a_scope_waits_when_it_panics(rig: &Rig) -> Outcome {
    leave(rig, unwind, |scope| unwinds(scope))
}

fn parts_of_one_buffer_go_both_ways(rig: &Rig) -> Outcome {
    let (stream, mut host, dev) = setup(rig)?;
    let (half, (front, back)) = (dev.slice(..LEN / 2)?, host.split_at_mut(LEN / 2));
    stream.scope(|s| {
        s.upload(front, &half)
            .and_then(|()| s.download(&half, back))
    })?;
    assert_eq!(host[..], values()[..LEN / 2].repeat(2));
    Ok(())
}

fn threads_share_a_scope(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let mut back = alloc::<u32>(rig.device(), LEN)?;
    rig.busy(&stream, MOMENT)?;
    stream.scope(|s| {
        let parts = host.chunks(LEN / 4).zip(back.chunks_mut(LEN / 4));
        thread::scope(|threads| {
            for (index, (from, to)) in parts.enumerate() {
                let part = dev.slice(index * from.len()..)?.slice(..from.len())?;
                threads.spawn(move || {
                    s.upload(from, &part)
                        .and_then(|()| s.download(&part, to))
                        .unwrap()
                });
            }
            Ok(())
        })
    })?;
    assert_eq!(back[..], values());
    Ok(())
}

fn a_refused_copy_leaves_the_scope_usable(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    stream.scope(|s| {
        assert_eq!(kind(s.upload(&host[1..], &dev)), ErrorKind::LengthMismatch);
        s.upload(&host, &dev)
    })?;
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn a_scope_keeps_device_memory_that_was_dropped(rig: &Rig) -> Outcome {
    let (stream, host, _) = setup(rig)?;
    let gone = Flag::default();
    let dev = foreign_view(rig, gone.on_drop())?;
    rig.busy(&stream, MOMENT)?;
    assert!(!stream.scope(|s| s.upload(&host, dev).map(|()| gone.is_raised()))?);
    assert!(gone.is_raised());
    Ok(())
}

fn a_scope_waits_for_what_a_lent_owner_enqueues_when_dropped(rig: &Rig) -> Outcome {
    for panics in [false, true] {
        let (stream, mut host, dev) = setup(rig)?;
        let (stream, destination, dev) = (&stream, &mut host[..], &dev);
        let unwound = unwinds(|| {
            stream.scope(move |s: &Scope<'_, '_>| {
                let owner = Owner::new(OnDrop::new(move || {
                    rig.busy(stream, MOMENT).unwrap();
                    s.download(dev, destination).unwrap();
                    if panics {
                        unwind::<()>();
                    }
                }));
                s.lend(register(rig.device(), owner)?, drop)
            })
        });
        assert_eq!((unwound, &host[..]), (panics, &[0; LEN][..]));
    }
    Ok(())
}

fn pageable_memory_that_the_device_reaches_is_waited_for(rig: &Rig) -> Outcome {
    let ((stream, _host, dev), mut ordinary) = (setup(rig)?, values());
    rig.busy(&stream, MOMENT)?;
    stream.scope(|s| s.upload(&ordinary, &dev))?;
    ordinary.fill(0);
    assert_eq!(read(&stream, &dev)?, values());
    Ok(())
}

fn download_while_failing(rig: &Rig, calls: &[&'static str]) -> Outcome {
    let (stream, mut host, dev) = setup(rig)?;
    rig.busy(&stream, MOMENT)?;
    for call in calls {
        sim(rig).inject(Failure::of(call).for_good());
    }
    stream.scope(|s| s.download(&dev, &mut host))?;
    assert_eq!(host[..], [0; LEN]);
    Ok(())
}

fn a_scope_drains_the_stream_when_events_fail(rig: &Rig) -> Outcome {
    download_while_failing(rig, &["cudaEventSynchronize", "cudaEventQuery"])
}

fn a_scope_aborts_when_nothing_will_say_that_it_is_done(rig: &Rig) -> Outcome {
    download_while_failing(
        rig,
        &[
            "cudaEventSynchronize",
            "cudaEventQuery",
            "cudaStreamSynchronize",
        ],
    )
}

fn a_borrow_that_cannot_be_unregistered_aborts(rig: &Rig) -> Outcome {
    sim(rig).inject(Failure::of("cudaHostUnregister").for_good());
    Ok(cuda_pinned::with_registered(
        rig.device(),
        &values(),
        Default::default(),
        |_| (),
    )?)
}

fn a_borrow_that_another_device_keeps_after_a_fault_aborts(rig: &Rig) -> Outcome {
    let (gpu, _live) = (rig.device(), sim(rig).device(1)?);
    sim(rig).inject(Failure::of("cudaHostUnregister").for_good());
    let fault = |_: &[u32]| sim(rig).fault(gpu);
    _ = cuda_pinned::with_registered(gpu, &values(), Default::default(), fault);
    Ok(())
}

fn a_scope_inside_a_kernel_outlasts_its_work_after_a_fault(rig: &Rig) -> Outcome {
    // The kernel that runs the scope is on another device, and then on the one that faults.
    let machine = Sim::new();
    for (machine, ordinal) in [(sim(rig), 1), (&machine, 0)] {
        let (inner, outer) = (machine.device(0)?, machine.device(ordinal)?);
        let (inner, outer) = (Stream::new(&inner)?, Stream::new(&outer)?);
        let (host, sim) = (alloc::<u32>(inner.device(), LEN)?, machine.clone());
        let (tell, told) = mpsc::channel();
        machine.launch(&outer, move || {
            let (began, ended) = (Flag::default(), Flag::default());
            let flags = (began.clone(), ended.clone());
            let work = move || {
                flags.0.raise();
                thread::sleep(5 * MOMENT);
                flags.1.raise();
            };
            let result = inner.scope(|s| {
                s.lend(&host[..], |_| sim.launch(&inner, work))??;
                eventually(|| began.is_raised());
                sim.fault(inner.device());
                Ok(())
            });
            let ended = ended.is_raised();
            drop((host, inner));
            _ = tell.send((result.map_err(|error| error.cuda()), ended));
        })?;
        assert_eq!(told.recv()?, (Err(Some(CudaError::IllegalAddress)), true));
    }
    Ok(())
}

fn kernels_that_hear_of_their_own_fault_do_not_wait_for_each_other(rig: &Rig) -> Outcome {
    let (running, (tell, told)) = (Arc::new(Barrier::new(2)), mpsc::channel());
    let streams = [Stream::new(rig.device())?, Stream::new(rig.device())?];
    for stream in &streams {
        let (rig, running, tell) = (rig.clone(), running.clone(), tell.clone());
        sim(&rig.clone()).launch(stream, move || {
            running.wait();
            sim(&rig).fault(rig.device());
            _ = tell.send(kind(Stream::new(rig.device())));
        })?;
    }
    assert_eq!([told.recv()?, told.recv()?], [ErrorKind::Cuda; 2]);
    Ok(())
}

fn aborts(exit: &Exit) -> Outcome {
    if exit.status.success() || !exit.stderr.starts_with("cuda-pinned: aborting, because") {
        return Err("the process was to abort with a message".into());
    }
    Ok(())
}
