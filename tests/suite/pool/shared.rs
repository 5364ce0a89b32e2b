//! The pool over shared memory.

use std::thread;
use std::time::Duration;

use cuda_pinned::{DeviceBuf, ErrorKind, HostView, Result, SharedMemory, SharedPool, Stream};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{PAGE, block_on, eventually, is_pinned, kind, read, refused, sim};
use crate::harness::Outcome;

cases![
    both(blocks_know_their_offsets),
    sim(it_keeps_to_its_slice),
    sim(other_memory_is_refused),
    sim(a_full_pool_refuses_waits_and_counts),
    sim(a_block_returns_with_its_last_handle),
    both(a_block_in_flight_is_not_handed_out),
    both(a_block_in_a_graph_is_not_handed_out).own_process(),
    sim(what_a_peer_writes_does_not_reach_the_allocator),
    both(a_block_outlives_its_pool_and_is_never_a_buffer),
];

const PART: usize = 64 << 10;
const BYTES: usize = 4 * PART;
const LONG: Duration = Duration::from_secs(30);

fn setup(rig: &Rig) -> Result<(SharedMemory, SharedPool)> {
    let memory = SharedMemory::create(BYTES)?;
    let view = memory.pinning(rig.device()).part_size(PART).run()?;
    Ok((memory, SharedPool::new(rig.device(), view)?))
}

fn blocks_know_their_offsets(rig: &Rig) -> Outcome {
    let ((memory, pool), stream) = (setup(rig)?, Stream::new(rig.device())?);
    let blocks = [pool.alloc(1)?, pool.alloc(2 * PART + 3)?, pool.alloc(1000)?];
    for (seed, block) in (1..).zip(&blocks) {
        let offset = block.shared_offset().unwrap();
        assert_eq!(offset % 256, 0);
        assert_eq!(block.slice(1..)?.shared_offset(), Some(offset + 1));
        memory.write(offset, &data::random::<u8>(block.len(), seed))?;
    }
    for (seed, block) in (1..).zip(blocks) {
        let dev = DeviceBuf::zeroed(rig.device(), block.len())?;
        stream.upload(block, &dev)?.wait()?;
        data::check(&read(&stream, &dev)?, seed)?;
    }
    assert_eq!(pool.alloc(0)?.shared_offset(), Some(0));
    Ok(())
}

fn it_keeps_to_its_slice(rig: &Rig) -> Outcome {
    let view = SharedMemory::create(BYTES)?.pin(rig.device())?;
    let pool = SharedPool::new(rig.device(), view.slice(1..4 * PAGE - 1)?)?;
    assert_eq!(pool.stats().limit_bytes, 2 * PAGE);
    assert_eq!(pool.alloc(2 * PAGE)?.shared_offset(), Some(PAGE));
    assert_eq!(kind(pool.alloc(2 * PAGE + 1)), ErrorKind::TooLarge);
    assert_eq!(
        kind(pool.alloc_timeout(usize::MAX, LONG)),
        ErrorKind::TooLarge
    );
    let small = SharedPool::new(rig.device(), view.slice(1..2 * PAGE - 1)?);
    refused(small, ErrorKind::InvalidArgument);
    Ok(())
}

fn other_memory_is_refused(rig: &Rig) -> Outcome {
    let private = HostView::from(cuda_pinned::alloc::<u8>(rig.device(), BYTES)?);
    let private = refused(
        SharedPool::new(rig.device(), private),
        ErrorKind::InvalidArgument,
    );
    assert_eq!(
        (private.shared_offset(), private.seams().count()),
        (None, 0)
    );
    Ok(())
}

fn a_full_pool_refuses_waits_and_counts(rig: &Rig) -> Outcome {
    let (_, pool) = setup(rig)?;
    let all = pool.alloc(BYTES)?;
    assert_eq!(kind(pool.alloc(1)), ErrorKind::PoolFull);
    assert_eq!(
        kind(pool.alloc_timeout(1, Duration::from_millis(1))),
        ErrorKind::TimedOut
    );
    let stats = pool.stats();
    assert_eq!(
        [stats.limit_bytes, stats.pinned_bytes, stats.used_bytes],
        [BYTES; 3]
    );
    assert_eq!((stats.hits, stats.refusals), (1, 2));
    thread::scope(|threads| {
        let cancelled = threads.spawn(|| pool.alloc_timeout(1, LONG));
        eventually(|| pool.stats().waiting == 1);
        pool.cancel_waits();
        assert_eq!(kind(cancelled.join().unwrap()), ErrorKind::Cancelled);

        let blocked = threads.spawn(|| pool.alloc_timeout(PART, LONG));
        let task = threads.spawn(|| block_on(pool.alloc_async(PART)));
        eventually(|| pool.stats().waiting == 2);
        drop(all);
        let served = [blocked, task].map(|thread| thread.join().unwrap().unwrap());
        assert_ne!(served[0].shared_offset(), served[1].shared_offset());
    });
    assert_eq!(sim(rig).calls("cudaHostRegister"), 4);
    Ok(())
}

fn a_block_returns_with_its_last_handle(rig: &Rig) -> Outcome {
    let (_, pool) = setup(rig)?;
    let part = pool.alloc(BYTES)?.slice(8..16)?.cast::<u64>()?;
    assert_eq!(kind(pool.alloc(1)), ErrorKind::PoolFull);
    drop(part);
    assert_eq!(pool.alloc(BYTES)?.len(), BYTES);
    Ok(())
}

fn a_block_in_flight_is_not_handed_out(rig: &Rig) -> Outcome {
    let ((_, pool), stream) = (setup(rig)?, Stream::new(rig.device())?);
    let dev = DeviceBuf::zeroed(rig.device(), BYTES)?;
    let block = pool.alloc(BYTES)?;
    block.write(&data::random::<u8>(BYTES, 1))?;
    let hold = rig.hold(&stream)?;
    drop(stream.upload(block, &dev)?);
    assert_eq!(kind(pool.alloc(1)), ErrorKind::PoolFull);
    assert_eq!(pool.stats().parked_bytes, BYTES);
    hold.release();
    stream.synchronize()?;
    pool.alloc(BYTES)?.write(&vec![0; BYTES])?;
    assert_eq!(pool.stats().parked_bytes, 0);
    Ok(data::check(&read(&stream, &dev)?, 1)?)
}

fn a_block_in_a_graph_is_not_handed_out(rig: &Rig) -> Outcome {
    let ((memory, pool), stream) = (setup(rig)?, Stream::new(rig.device())?);
    let (block, dev) = (pool.alloc(BYTES)?, DeviceBuf::zeroed(rig.device(), BYTES)?);
    let graph = rig.capture(&stream, || Ok(stream.enqueue_upload(&block, &dev)?))?;
    drop(block);
    for seed in [1, 2] {
        memory.write(0, &data::random::<u8>(BYTES, seed))?;
        graph.launch(&stream)?;
        data::check(&read(&stream, &dev)?, seed)?;
        assert_eq!(kind(pool.alloc(1)), ErrorKind::PoolFull);
    }
    drop(graph);
    assert_eq!(pool.alloc_timeout(BYTES, LONG)?.len(), BYTES);
    Ok(())
}

fn what_a_peer_writes_does_not_reach_the_allocator(rig: &Rig) -> Outcome {
    let ((memory, pool), mut live) = (setup(rig)?, Vec::<HostView<u8>>::new());
    let place = |block: &HostView<u8>| {
        block
            .shared_offset()
            .map(|at| at..at + block.len())
            .unwrap()
    };
    for (seed, size) in (0..).zip(data::random::<u16>(200, 1)) {
        memory.write(0, &data::random::<u8>(BYTES, seed))?;
        match pool.alloc(usize::from(size) + 1) {
            Ok(block) => {
                let new = place(&block);
                assert!(new.end <= BYTES);
                assert!(
                    live.iter()
                        .map(place)
                        .all(|old| old.end <= new.start || new.end <= old.start)
                );
                live.push(block);
            }
            Err(_) => drop(live.swap_remove(usize::from(size) % live.len())),
        }
    }
    drop(live);
    assert_eq!(pool.alloc(BYTES)?.shared_offset(), Some(0));
    Ok(())
}

fn a_block_outlives_its_pool_and_is_never_a_buffer(rig: &Rig) -> Outcome {
    let block = setup(rig)?.1.alloc(BYTES)?;
    // A buffer would deref to bytes that a peer can write.
    let block = refused(
        block.into_owner::<cuda_pinned::PinnedBuf<u8>>(),
        ErrorKind::InvalidArgument,
    );
    let start = block.as_ptr();
    assert!(is_pinned(rig, start)?);
    drop(block);
    assert!(!is_pinned(rig, start)?);
    Ok(())
}
