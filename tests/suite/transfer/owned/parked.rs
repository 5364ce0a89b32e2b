//! Those who need the memory of dropped transfers: allocations, and a pool's waiters.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use cuda_pinned::sim::{Failure, Sim, SimBuilder};
use cuda_pinned::{
    DeviceBuf, ErrorKind, Pool, Result, Ring, Stager, Stream, alloc, register, with_registered,
};
use cuda_pinned_rig::Rig;

use crate::fixture::{
    BYTES, Flag, MOMENT, OnDrop, Owner, PAGE, block_on, eventually, is_pending, kind, setup, sim,
};
use crate::harness::Outcome;

const SIZE: usize = 4 << 20;
const PATIENCE: Duration = Duration::from_secs(10);

pub fn with_room_for_one() -> SimBuilder {
    Sim::builder().pinned_limit(SIZE * 3 / 2)
}

/// With no threads, so that nothing else releases the memory first.
pub fn finished_transfers_make_room_for_every_way_of_pinning(rig: &Rig) -> Outcome {
    let gpu = rig.device();
    let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, SIZE)?);
    let pool = || Pool::builder(gpu).limit(SIZE).build();
    let ways: [&dyn Fn() -> Result<()>; 9] = [
        &|| alloc::<u8>(gpu, SIZE).map(drop),
        &|| Ok(register(gpu, vec![1u8; SIZE]).map(drop)?),
        &|| with_registered(gpu, &vec![1u8; SIZE], Default::default(), |_| ()),
        &|| Ring::<u8>::new(gpu, 2, SIZE / 2).map(drop),
        &|| Stager::builder(gpu).pinned_bytes(SIZE).build().map(drop),
        &|| pool()?.reserve(SIZE),
        &|| pool()?.request::<u8>(SIZE).now().map(drop),
        &|| pool()?.request::<u8>(SIZE).wait(PATIENCE).map(drop),
        &|| block_on(pool()?.request::<u8>(SIZE)).map(drop),
    ];
    sim(rig).inject(Failure::of("pthread_create").for_good());
    for way in ways {
        let (host, hold) = (alloc::<u8>(gpu, SIZE)?, rig.hold(&stream)?);
        drop(stream.upload(host, &dev)?);
        assert_eq!(kind(way()), ErrorKind::OutOfMemory);
        hold.release();
        stream.synchronize()?;
        way()?;
    }
    Ok(())
}

pub fn a_pool_that_makes_room_survives_a_destructor_that_uses_it(rig: &Rig) -> Outcome {
    let (gpu, (stream, _host, dev)) = (rig.device(), setup(rig)?);
    let (pool, used) = (Pool::builder(gpu).limit(SIZE).build()?, Flag::default());
    let (same, flag, room) = (pool.clone(), used.clone(), alloc::<u8>(gpu, SIZE)?);
    let owner = Owner::new(OnDrop::new(move || {
        drop(room);
        drop(same.request::<u8>(PAGE).wait(PATIENCE).unwrap());
        same.trim().unwrap();
        flag.raise();
    }));
    sim(rig).inject(Failure::of("pthread_create").for_good());
    drop(stream.upload(register(gpu, owner)?, &dev)?);
    stream.synchronize()?;
    drop(pool.request::<u8>(SIZE).wait(PATIENCE)?);
    assert!(used.is_raised());
    Ok(())
}

/// A pool's one block is dropped in flight, before or after a request has begun to wait for it.
fn is_served_despite(failure: Failure, waits_first: bool, awaits: bool) -> Outcome {
    let sim = Sim::new();
    let gpu = sim.device(0)?;
    let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::zeroed(&gpu, PAGE)?);
    let pool = Pool::builder(&gpu).limit(PAGE).build()?;
    let (block, hold) = (pool.alloc::<u8>(PAGE)?, sim.hold(&stream)?);
    let mut upload = Some(stream.upload(block, &dev)?);
    let injected = sim.inject(failure);
    if !waits_first {
        upload = None;
    }
    let (same, (tell, served)) = (pool.clone(), mpsc::channel());
    thread::spawn(move || {
        let request = same.request::<u8>(PAGE);
        let room = match awaits {
            true => block_on(request),
            false => request.wait(Duration::MAX),
        };
        tell.send(room.map(drop))
    });
    eventually(|| pool.stats().waiting == 1);
    thread::sleep(MOMENT);
    drop(upload);
    thread::sleep(MOMENT);
    hold.release();
    served.recv_timeout(PATIENCE)??;
    assert!(injected.fired());
    Ok(())
}

pub fn a_waiter_is_served_though_threads_fail_to_start(_: &Rig) -> Outcome {
    // The watcher is the first thread to start, and the releaser the second.
    let [watcher, releaser] = [1, 2].map(|nth| Failure::of("pthread_create").nth(nth));
    for failure in [watcher, releaser, watcher.for_good(), releaser.for_good()] {
        for (waits_first, awaits) in [(false, false), (false, true), (true, false), (true, true)] {
            is_served_despite(failure, waits_first, awaits)?;
        }
    }
    Ok(())
}

pub fn a_waiter_that_has_to_poll_still_times_out(rig: &Rig) -> Outcome {
    let (stream, dev) = (
        Stream::new(rig.device())?,
        DeviceBuf::zeroed(rig.device(), PAGE)?,
    );
    let pool = Pool::builder(rig.device()).limit(PAGE).build()?;
    let (block, hold) = (pool.alloc::<u8>(PAGE)?, rig.hold(&stream)?);
    sim(rig).inject(Failure::of("pthread_create").for_good());
    drop(stream.upload(block, &dev)?);
    assert_eq!(
        kind(pool.request::<u8>(PAGE).wait(MOMENT)),
        ErrorKind::TimedOut
    );
    assert!(!hold.timed_out());
    Ok(())
}

pub fn a_destructor_may_wait_for_a_block_that_is_parked(rig: &Rig) -> Outcome {
    let (gpu, (stream, _host, dev)) = (rig.device(), setup(rig)?);
    let pool = Pool::builder(gpu).limit(PAGE).build()?;
    for awaits in [false, true] {
        let (same, (tell, served)) = (pool.clone(), mpsc::channel());
        let owner = Owner::new(OnDrop::new(move || {
            let request = same.request::<u8>(PAGE);
            let room = match awaits {
                true => block_on(request),
                false => request.wait(PATIENCE),
            };
            tell.send(room.map(drop)).unwrap();
        }));
        // In an `Arc` the pool cannot take it back by itself.
        let block = Arc::new(pool.alloc::<u32>(BYTES / 4)?);
        drop(stream.upload(register(gpu, owner)?, &dev)?);
        eventually(|| pool.stats().waiting == 1);
        thread::sleep(MOMENT);
        // Nor does this wait for the destructor, which waits for our block.
        gpu.reclaim();
        drop(stream.upload(block, &dev)?);
        served.recv_timeout(PATIENCE)??;
    }
    Ok(())
}

/// The simulator shows what is kept: an event that is let go is recorded again.
pub fn cancelled_waits_leave_nothing_behind(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let (hold, woken) = (rig.hold(&stream)?, Flag::default());
    let mut kept = stream.record()?.into_future();
    assert!(is_pending(&mut kept, &woken.waker()));
    for round in 0..1000 {
        let mut passed = stream.record()?.into_future();
        assert!(round % 2 == 0 || is_pending(&mut passed, std::task::Waker::noop()));
    }
    assert!(sim(rig).calls("cudaEventCreateWithFlags") < 50);
    hold.release();
    eventually(|| woken.is_raised());
    Ok(())
}
