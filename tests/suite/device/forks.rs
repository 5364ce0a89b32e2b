//! Children that are forked while their parent is in the middle of a call.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use cuda_pinned::sim::Sim;
use cuda_pinned::{Device, ErrorKind, Pool, SharedMemory, Stream};
use cuda_pinned_rig::Rig;

use super::process::fork;
use crate::fixture::{kind, sim, unwinds};
use crate::harness::Outcome;

cases![
    both(a_child_forked_during_the_first_call_makes_shared_memory).own_process(),
    both(a_child_is_not_charged_for_what_its_parent_is_pinning).own_process(),
    sim(a_child_forked_during_the_first_count_is_refused).own_process(),
    sim(a_child_never_waits_for_its_parents_simulator).own_process(),
    sim(a_child_can_have_a_simulator_and_a_pool_of_its_own).own_process(),
];

/// Enough to be faulted in by several threads.
const BYTES: usize = 4 << 20;

fn a_child_forked_during_the_first_call_makes_shared_memory(_: &Rig) -> Outcome {
    let round_trip = || {
        let (memory, mut back) = (SharedMemory::create(BYTES).unwrap(), [0u8]);
        memory.write(BYTES - 1, &[7u8]).unwrap();
        memory.read(BYTES - 1, &mut back).unwrap();
        assert_eq!(back, [7]);
    };
    // This process never makes that call, so it is the first in each of these children.
    for delay in 0..60 {
        fork(|| {
            let began = AtomicBool::new(false);
            thread::scope(|threads| {
                threads.spawn(|| {
                    began.store(true, Ordering::Release);
                    round_trip();
                });
                while !began.load(Ordering::Acquire) {
                    thread::yield_now();
                }
                (0..delay * 20).for_each(|_| std::hint::spin_loop());
                fork(round_trip);
            });
        });
    }
    Ok(())
}

fn a_child_is_not_charged_for_what_its_parent_is_pinning(rig: &Rig) -> Outcome {
    // Room for one claim of that size, and not for two.
    // SAFETY: the case has the process to itself, and no other thread reads the environment.
    unsafe { std::env::set_var("CUDA_PINNED_AVAILABLE_MEMORY", "14M") };
    let memory = SharedMemory::create(BYTES)?;
    // SAFETY: the range is the memory's own mapping, which nothing has pinned or borrowed.
    let punched = unsafe { libc::madvise(memory.as_ptr().cast(), BYTES, libc::MADV_REMOVE) };
    assert_eq!(punched, 0);
    let job = memory.pinning(rig.device()).on_progress(|_| {
        fork(|| assert_eq!(SharedMemory::create(BYTES).unwrap().len(), BYTES));
        ControlFlow::Continue(())
    });
    assert_eq!(job.run()?.len(), BYTES);
    Ok(())
}

fn a_child_forked_during_the_first_count_is_refused(_: &Rig) -> Outcome {
    let counted = AtomicBool::new(false);
    thread::scope(|threads| {
        threads.spawn(|| {
            _ = Device::count();
            counted.store(true, Ordering::Release);
        });
        // Forked too early, a child starts CUDA by itself. It must return either way.
        while !counted.load(Ordering::Acquire) {
            fork(|| _ = Device::count());
        }
    });
    fork(|| assert_eq!(kind(Device::count()), ErrorKind::Forked));
    Ok(())
}

fn a_child_never_waits_for_its_parents_simulator(rig: &Rig) -> Outcome {
    let (sim, stream) = (sim(rig), Stream::new(rig.device())?);
    let graph = sim.capture(&stream, || Ok(()))?;
    let _hold = sim.hold(&stream)?;
    fork(|| {
        for result in [
            sim.device(0).map(drop),
            sim.hold(&stream).map(drop),
            sim.launch(&stream, || {}),
            sim.launch_repeatable(&stream, &[], || {}),
            sim.capture(&stream, || Ok(())).map(drop),
            graph.launch(&stream),
        ] {
            assert_eq!(kind(result), ErrorKind::Forked);
        }
        assert!(unwinds(|| sim.settle()) && unwinds(|| sim.report()));
    });
    Ok(())
}

fn a_child_can_have_a_simulator_and_a_pool_of_its_own(rig: &Rig) -> Outcome {
    let _parents = Pool::builder(rig.device()).build()?;
    fork(|| {
        let gpu = Sim::new().device(0).unwrap();
        let pool = Pool::builder(&gpu).slab_size(1 << 20).build().unwrap();
        let freed = pool.alloc_from_slice(&[7u8; 64 << 10]).unwrap().as_ptr();
        // SAFETY: the pool keeps its slab mapped, and nothing else uses the block.
        fork(|| assert_eq!(unsafe { freed.add(32 << 10).read_volatile() }, 0));
    });
    Ok(())
}
