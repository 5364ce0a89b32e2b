//! What a forked child gets of pools and buffers.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, mpsc};
use std::{ptr, thread};

use cuda_pinned::{AllocOptions, DeviceBuf, ErrorKind, PinnedBuf, Pool, Ring, Stream};
use cuda_pinned_rig::Rig;

use crate::device::process::fork;
use crate::harness::Outcome;
use crate::pool::{PAGE, kind, limited};

cases![
    both(a_forked_child_is_refused_and_leaves_the_parent_whole).own_process(),
    // It takes about a minute under compute-sanitizer.
    both(free_memory_is_not_copied_and_live_blocks_are)
        .own_process()
        .seconds(180),
    both(a_block_that_is_taken_during_a_fork_is_copied).own_process(),
    both(forks_beside_busy_threads_lose_no_live_byte).own_process(),
    sim(many_fragmented_pools_leave_a_child_room_to_map).own_process(),
    both(shared_memory_is_the_parents_and_a_child_leaves_it_alone).own_process(),
    both(a_ring_is_copied_unless_it_is_shared).own_process(),
];

const MIB: usize = 1 << 20;

/// A byte of a slab, which need not be in a buffer.
fn peek(address: usize) -> u8 {
    // SAFETY: callers name slabs that are still pinned, and that nothing is writing.
    unsafe { ptr::with_exposed_provenance::<u8>(address).read_volatile() }
}

fn filled(pool: &Pool, bytes: usize, value: u8) -> PinnedBuf<u8> {
    let mut block = pool.alloc_dirty(bytes).unwrap();
    block.fill(value);
    block
}

fn middle(block: &[u8]) -> usize {
    block[block.len() / 2..].as_ptr().expose_provenance()
}

fn holds(block: &[u8], value: u8) -> bool {
    block == vec![value; block.len()]
}

fn a_forked_child_is_refused_and_leaves_the_parent_whole(rig: &Rig) -> Outcome {
    let pool = limited(rig, 4 * PAGE)?;
    let held = pool.alloc_from_slice(&[(4u8, 4u32); 8])?;
    drop(pool.alloc::<u8>(PAGE)?);
    let mut both = Some((pool, held));
    fork(|| {
        let (pool, held) = both.take().unwrap();
        let kinds = [
            kind(pool.alloc::<u8>(PAGE)),
            kind(pool.reserve(PAGE)),
            kind(pool.trim()),
            kind(pool.regions()),
            held.free().err().map(|failed| failed.error().kind()),
        ];
        assert_eq!(kinds, [Some(ErrorKind::Forked); 5]);
        assert_eq!(pool.stats().pinned_bytes, 0);
    });
    assert_eq!(both.unwrap().1[..], [(4, 4); 8]);
    Ok(())
}

fn free_memory_is_not_copied_and_live_blocks_are(rig: &Rig) -> Outcome {
    const PART: usize = 256 << 10;
    let (pool, stream) = (limited(rig, 32 * MIB)?, Stream::new(rig.device())?);
    let live = filled(&pool, 300, 1);
    // A slab of its own, and two neighbours of the live block: for this cache and for another.
    let [idle, ours, theirs] = [12 * MIB, PART, PART].map(|bytes| filled(&pool, bytes, 2));
    let freed = [middle(&idle), middle(&ours), middle(&theirs)];
    let (blocks, received) = mpsc::sync_channel::<PinnedBuf<u8>>(0);
    let living = thread::spawn(move || received.into_iter().for_each(drop));
    blocks.send(theirs)?;
    blocks.send(PinnedBuf::default())?;
    drop((idle, ours));
    assert_eq!(pool.stats().cached_bytes, 2 * PART);
    fork(|| assert!(freed.map(peek) == [0; 3] && holds(&live, 1)));
    assert_eq!(freed.map(peek), [2; 3]);

    // Handed out again, the same bytes are copied again, and are still the ones that the GPU sees.
    let again = [12 * MIB, PART, PART].map(|bytes| filled(&pool, bytes, 3));
    assert_eq!(freed.map(peek), [3; 3]);
    fork(|| assert!(again.iter().all(|block| holds(block, 3))));
    for mut block in again {
        let dev = DeviceBuf::<u8>::zeroed(rig.device(), block.len())?;
        block.fill(4);
        stream.upload(block, &dev)?.wait()?;
        let back = stream
            .download(&dev, pool.alloc::<u8>(dev.len())?)?
            .wait()?;
        assert!(holds(&back, 4));
    }
    drop(blocks);
    living.join().unwrap();
    Ok(())
}

fn a_block_that_is_taken_during_a_fork_is_copied(rig: &Rig) -> Outcome {
    static POOL: OnceLock<Pool> = OnceLock::new();
    static TAKEN: Mutex<Vec<PinnedBuf<u8>>> = Mutex::new(Vec::new());
    extern "C" fn take() {
        let blocks = [MIB, 300, 4 * MIB].map(|bytes| filled(POOL.get().unwrap(), bytes, 5));
        TAKEN.lock().unwrap().extend(blocks);
    }
    // SAFETY: the handler is a safe function. It is older than the pool's, so it runs after it.
    assert_eq!(unsafe { libc::pthread_atfork(Some(take), None, None) }, 0);
    let pool = POOL.get_or_init(|| limited(rig, 32 * MIB).unwrap());
    pool.reserve(32 * MIB)?;
    let (large, cached) = (filled(pool, 24 * MIB, 6), filled(pool, MIB, 6));
    let freed = middle(&large);
    drop((large, cached));
    fork(|| {
        let taken = TAKEN.lock().unwrap();
        assert!(taken.len() == 3 && taken.iter().all(|block| holds(block, 5)));
        assert_eq!(peek(freed), 0);
    });
    TAKEN.lock().unwrap().clear();
    pool.trim()?;
    Ok(())
}

fn forks_beside_busy_threads_lose_no_live_byte(rig: &Rig) -> Outcome {
    let (pool, stop) = (limited(rig, 16 * MIB)?, AtomicBool::new(false));
    let slots = [(); 6].map(|()| Mutex::new(filled(&pool, PAGE, 7)));
    let churn = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        while !stop.load(Ordering::Relaxed) {
            let block = filled(&pool, 300 << random.u8(..10), 7);
            *slots[random.usize(..slots.len())].lock().unwrap() = block;
        }
    };
    let check = || {
        let unlocked = slots.iter().filter_map(|slot| slot.try_lock().ok());
        let whole = unlocked.filter(|block| holds(block, 7)).count();
        let locked = slots.iter().filter(|slot| slot.try_lock().is_err()).count();
        assert_eq!(whole + locked, slots.len());
    };
    thread::scope(|s| {
        (0..2).for_each(|seed| _ = s.spawn(move || churn(seed)));
        let forking = [(); 2].map(|()| s.spawn(|| (0..25).for_each(|_| fork(check))));
        let ended = forking.map(|thread| thread.join().is_ok());
        stop.store(true, Ordering::Relaxed);
        assert_eq!(ended, [true; 2]);
    });
    Ok(())
}

fn many_fragmented_pools_leave_a_child_room_to_map(rig: &Rig) -> Outcome {
    const BLOCKS: usize = 16_400;
    let (mut pools, mut live) = (Vec::new(), Vec::new());
    for _ in 0..4 {
        let pool = limited(rig, BLOCKS * PAGE)?;
        pool.reserve(BLOCKS * PAGE)?;
        let blocks = Vec::from_iter((0..BLOCKS).map(|_| filled(&pool, PAGE, 1)));
        live.extend(blocks.into_iter().step_by(2));
        pools.push(pool);
    }
    // The pools before it must not use up its turn.
    let last = limited(rig, 4 * MIB)?;
    let freed = middle(&filled(&last, 4 * MIB, 2));
    fork(|| {
        let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(mappings.lines().count() < 20_000);
        assert!(peek(freed) == 0 && live.iter().all(|block| holds(block, 1)));
    });
    Ok(())
}

fn shared_memory_is_the_parents_and_a_child_leaves_it_alone(rig: &Rig) -> Outcome {
    let (gpu, options) = (rig.device(), AllocOptions::new().shared_across_fork(true));
    let pool = Pool::builder(gpu).options(options.clone()).build()?;
    // This one would be scrubbed when it is dropped.
    let mut padded = Some(pool.alloc_from_slice(&[(4u8, 4u32); 8])?);
    let mut buffers = vec![options.alloc::<u8>(gpu, 100)?, options.alloc(gpu, 5 * MIB)?];
    buffers.push(pool.alloc(3 * MIB)?);
    assert!(buffers.iter().all(|buffer| holds(buffer, 0)));
    fork(|| {
        buffers.iter_mut().for_each(|buffer| buffer.fill(8));
        drop((padded.take(), std::mem::take(&mut buffers)));
    });
    assert_eq!(padded.unwrap()[..], [(4, 4); 8]);
    let stream = Stream::new(gpu)?;
    for buffer in buffers {
        let dev = DeviceBuf::<u8>::zeroed(gpu, buffer.len())?;
        stream.upload(buffer, &dev)?.wait()?;
        let back = stream.download(&dev, options.alloc::<u8>(gpu, dev.len())?)?;
        assert!(holds(&back.wait()?, 8));
    }
    Ok(())
}

fn a_ring_is_copied_unless_it_is_shared(rig: &Rig) -> Outcome {
    for shared in [false, true] {
        let options = AllocOptions::new().shared_across_fork(shared);
        let mut slot = Ring::<u8>::with_options(rig.device(), 2, PAGE, &options)?.acquire()?;
        slot.fill(1);
        fork(|| {
            assert!(holds(&slot, 1));
            slot.fill(2);
        });
        assert!(holds(&slot, if shared { 2 } else { 1 }));
    }
    Ok(())
}
