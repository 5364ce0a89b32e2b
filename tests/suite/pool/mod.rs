//! The pool: contents, the limit, slabs, and failures. Waiting is in `waiting.rs`.

#[cfg(target_os = "linux")]
pub mod fork;
#[cfg(target_os = "linux")]
pub mod shared;
pub mod waiting;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::mpsc;
use std::time::Duration;
use std::{mem, thread};

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{
    AllocFlags, AllocOptions, CudaError, DeviceBuf, ErrorKind, MemoryKind, PinnedBuf, Pool, Stream,
};
use cuda_pinned_rig::{Rig, data};

use crate::harness::Outcome;

cases![
    both(blocks_carry_data_to_the_device_and_back),
    both(a_reused_block_is_dirty_or_zeroed_as_asked),
    both(padding_and_pointers_never_show_in_a_dirty_block),
    both(alignment_is_kept_on_every_kind_of_slab),
    both(bad_requests_fail_at_once_and_pin_nothing),
    both(a_full_pool_says_so_and_serves_again_after_a_free),
    both(another_threads_cache_is_emptied_before_refusing),
    both(a_thread_that_ends_returns_its_cache),
    both(threads_within_the_limit_are_never_refused_or_given_one_block),
    both(a_block_in_flight_is_not_reused_and_holds_up_no_other),
    both(idle_slabs_make_way_for_a_larger_one),
    both(reserve_pins_bounded_slabs_and_trim_releases_the_idle),
    both(reserving_the_limit_costs_no_capacity),
    both(a_reserved_slab_has_the_pools_alignment),
    both(a_limit_that_is_not_whole_pages_can_be_reserved),
    sim(a_failed_reserve_leaves_what_it_found).machine(|| Sim::builder().pinned_limit(16 * MIB)),
    sim(a_reserve_beyond_free_memory_pins_nothing),
    sim(a_reserve_that_is_refused_in_one_piece_takes_several),
    both(small_blocks_keep_no_large_one_out),
    both(small_blocks_share_large_slabs_at_the_limit),
    both(a_buffer_outlives_the_pool),
    both(a_region_keeps_its_slab_pinned),
    sim(a_warm_pool_makes_no_call),
    sim(a_forgotten_buffer_counts_against_the_limit).leaks(),
    sim(a_refused_slab_is_retried_smaller_after_releasing_the_idle)
        .machine(|| Sim::builder().pinned_limit(MIB)),
    sim(a_slab_that_cannot_be_released_stays_counted_and_usable),
    sim(any_one_failure_leaves_the_pool_whole),
];

pub const PAGE: usize = 4096;
const MIB: usize = 1 << 20;

pub fn limited(rig: &Rig, limit: usize) -> cuda_pinned::Result<Pool> {
    Pool::builder(rig.device()).limit(limit).build()
}

pub fn kind<T>(result: cuda_pinned::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn blocks_carry_data_to_the_device_and_back(rig: &Rig) -> Outcome {
    let (pool, stream) = (limited(rig, 16 * MIB)?, Stream::new(rig.device())?);
    for len in [1, 1000, 700_000] {
        let dev = DeviceBuf::<u32>::zeroed(rig.device(), len)?;
        let values = data::random::<u32>(len, 3);
        let sources = [
            pool.alloc_from_slice(&values)?,
            pool.alloc_from_fn(len, |i| values[i])?,
            pool.request(len).now()?.copy_from(&values)?,
        ];
        for source in sources {
            stream.upload(source, &dev)?.wait()?;
            let back = stream.download(&dev, pool.alloc::<u32>(len)?)?.wait()?;
            data::compare(&back, &values)?;
        }
    }
    Ok(())
}

fn a_reused_block_is_dirty_or_zeroed_as_asked(rig: &Rig) -> Outcome {
    for cache in [0, MIB] {
        let builder = Pool::builder(rig.device()).limit(PAGE);
        let pool = builder.thread_cache(cache).build()?;
        pool.alloc::<u8>(PAGE)?.fill(7);
        assert_eq!(pool.alloc_dirty::<u8>(PAGE)?[..], [7; PAGE]);
        // The same block, of which a shorter buffer zeroes only its own part.
        assert_eq!(pool.alloc::<u8>(PAGE - 9)?[..], [0; PAGE - 9]);
        assert_eq!(pool.alloc::<u8>(PAGE)?[..], [0; PAGE]);
        let stats = pool.stats();
        assert_eq!((stats.hits, stats.misses, stats.used_bytes), (3, 1, 0));
        assert_eq!(stats.cached_bytes, cache.min(PAGE));
        assert_eq!(stats.peak_used_bytes, PAGE);
    }
    Ok(())
}

fn padding_and_pointers_never_show_in_a_dirty_block(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    let scrubbed = || pool.alloc_dirty::<u8>(PAGE).unwrap()[..] == [0; PAGE];
    drop(pool.alloc_from_fn(PAGE / 8, |_| (1u8, 2u32))?);
    assert!(scrubbed());
    pool.alloc_from_slice(&["text"; 100])?.free()?;
    assert!(scrubbed());
    pool.alloc::<(u8, u32)>(PAGE / 8)?.fill((1, 2));
    assert!(scrubbed());
    let half = |i| match i {
        ..100 => (1u8, 2u32),
        _ => resume_unwind(Box::new(())),
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.alloc_from_fn(200, half))).is_err());
    assert!(scrubbed());
    Ok(())
}

fn alignment_is_kept_on_every_kind_of_slab(rig: &Rig) -> Outcome {
    let plain = AllocOptions::new().align(512);
    let combined = AllocFlags::PORTABLE | AllocFlags::WRITE_COMBINED;
    let driver = plain.clone().driver_allocated(true);
    for options in [plain.clone(), driver, plain.flags(combined)] {
        let builder = Pool::builder(rig.device()).limit(32 * MIB);
        let pool = builder.options(options).build()?;
        let mut held = Vec::new();
        for align in [4 * MIB, 1, PAGE, 1 << 16] {
            held.push(pool.alloc::<u8>(100)?);
            drop(pool.request::<u8>(PAGE).align(1).now()?);
            held.push(pool.request(PAGE).align(align).now()?.zeroed());
            assert_eq!(held[held.len() - 2].as_ptr().addr() % 512, 0);
            assert_eq!(held[held.len() - 1].as_ptr().addr() % align.max(256), 0);
        }
        if let Some(sim) = rig.as_sim() {
            assert_eq!(sim.report().pinned_bytes, pool.stats().pinned_bytes);
        }
    }
    Ok(())
}

fn bad_requests_fail_at_once_and_pin_nothing(rig: &Rig) -> Outcome {
    use ErrorKind::{InvalidArgument, LengthMismatch, TooLarge};
    let builder = || Pool::builder(rig.device());
    for bad in [
        builder().limit(PAGE - 1),
        builder().slab_size(0),
        builder().options(AllocOptions::new().align(3)),
    ] {
        assert_eq!(kind(bad.build()), Some(InvalidArgument));
    }
    let pool = limited(rig, MIB)?;
    for len in [MIB + 1, isize::MAX as usize, usize::MAX] {
        assert_eq!(kind(pool.alloc::<u8>(len)), Some(TooLarge));
        assert_eq!(kind(pool.reserve(len)), Some(TooLarge));
    }
    for align in [0, 48] {
        let request = pool.request::<u8>(1).align(align);
        assert_eq!(kind(request.now()), Some(InvalidArgument));
    }
    assert!(pool.alloc::<u64>(0)?.is_empty());
    assert_eq!(pool.alloc_from_slice(&[(); 9])?.len(), 9);
    assert_eq!(pool.stats().pin_calls, 0);
    let absurd = pool.request::<u8>(1).align(1 << (usize::BITS - 1));
    let error = absurd.now().unwrap_err();
    assert_eq!(error.kind(), TooLarge);
    assert!(error.to_string().contains("less alignment"), "{error}");

    let failed = pool.request::<u8>(2).now()?.copy_from(&[1]).unwrap_err();
    assert_eq!(failed.error().kind(), LengthMismatch);
    assert_eq!(failed.into_inner().unwrap().copy_from(&[1, 2])?[..], [1, 2]);
    Ok(())
}

fn a_full_pool_says_so_and_serves_again_after_a_free(rig: &Rig) -> Outcome {
    const BLOCK: usize = 96 << 10;
    let pool = limited(rig, 100 * BLOCK)?;
    let blocks: Result<Vec<_>, _> = (0..100).map(|_| pool.alloc::<u8>(BLOCK)).collect();
    let mut blocks = blocks?;
    assert_eq!(kind(pool.alloc::<u8>(1)), Some(ErrorKind::PoolFull));
    // Two neighbours merge.
    blocks.drain(..2);
    blocks.push(pool.alloc(2 * BLOCK)?);
    let stats = pool.stats();
    assert_eq!((stats.used_bytes, stats.refusals), (100 * BLOCK, 1));
    assert_eq!(stats.peak_pinned_bytes, stats.limit_bytes);
    Ok(())
}

fn another_threads_cache_is_emptied_before_refusing(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    drop(pool.alloc::<u8>(PAGE)?);
    assert_eq!(pool.stats().cached_bytes, PAGE);
    let theirs = thread::scope(|s| s.spawn(|| pool.alloc::<u8>(PAGE)).join());
    assert_eq!(theirs.unwrap()?.len(), PAGE);
    Ok(())
}

fn a_thread_that_ends_returns_its_cache(rig: &Rig) -> Outcome {
    let pool = limited(rig, MIB)?;
    let other = pool.clone();
    let work = move || (0..3).try_for_each(|_| other.alloc::<u8>(PAGE).map(drop));
    thread::spawn(work).join().unwrap()?;
    let stats = pool.stats();
    assert_eq!(
        (stats.cached_bytes, stats.used_bytes, stats.hits),
        (0, 0, 2)
    );
    Ok(())
}

fn threads_within_the_limit_are_never_refused_or_given_one_block(rig: &Rig) -> Outcome {
    let pool = limited(rig, 4 * PAGE)?;
    thread::scope(|s| {
        for id in 0..4 {
            let pool = &pool;
            s.spawn(move || {
                for round in 0..1000 {
                    let mut block = pool.alloc_dirty::<u8>(PAGE).unwrap();
                    block.fill(id);
                    thread::yield_now();
                    assert_eq!(block[..], [id; PAGE]);
                    drop(block);
                    if round % 250 == 0 {
                        pool.trim().unwrap();
                    }
                }
            });
        }
    });
    assert_eq!(pool.stats().peak_pinned_bytes, 4 * PAGE);
    Ok(())
}

fn a_block_in_flight_is_not_reused_and_holds_up_no_other(rig: &Rig) -> Outcome {
    let (gpu, pool) = (rig.device(), limited(rig, 2 * PAGE)?);
    let (slow, quick) = (Stream::new(gpu)?, Stream::new(gpu)?);
    let first = DeviceBuf::<u8>::zeroed(gpu, PAGE)?;
    let second = DeviceBuf::<u8>::zeroed(gpu, PAGE)?;
    let parked = pool.alloc_from_slice(&[1u8; PAGE])?;
    let address = parked.as_ptr();
    let hold = rig.hold(&slow)?;
    drop(slow.upload(parked, &first)?);
    assert_eq!(pool.stats().parked_bytes, PAGE);
    for _ in 0..20 {
        let other = pool.alloc_from_slice(&[2u8; PAGE])?;
        assert_ne!(other.as_ptr(), address);
        assert_eq!(kind(pool.alloc::<u8>(1)), Some(ErrorKind::PoolFull));
        drop(quick.upload(other, &second)?);
        quick.synchronize()?;
    }
    hold.release();
    assert!(!hold.timed_out());
    slow.synchronize()?;
    let mut both = pool.alloc::<u8>(2 * PAGE)?;
    slow.scope(|s| s.download(&first, &mut both[..PAGE]))?;
    assert_eq!(both[..PAGE], [1; PAGE]);
    assert_eq!(pool.stats().parked_bytes, 0);
    Ok(())
}

fn idle_slabs_make_way_for_a_larger_one(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(4 * MIB);
    let pool = builder.slab_size(MIB).build()?;
    pool.reserve(4 * MIB)?;
    let small = pool.alloc_from_slice(&[5u8])?;
    assert_eq!(kind(pool.alloc::<u8>(4 * MIB)), Some(ErrorKind::PoolFull));
    assert_eq!(pool.stats().release_calls, 0);
    let large = pool.alloc::<u8>(2 * MIB)?;
    let stats = pool.stats();
    assert_eq!((stats.release_calls, stats.peak_pinned_bytes), (2, 4 * MIB));
    assert_eq!((small[0], large[2 * MIB - 1]), (5, 0));
    Ok(())
}

fn reserve_pins_bounded_slabs_and_trim_releases_the_idle(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(16 * MIB);
    let pool = builder.slab_size(2 * MIB).build()?;
    pool.reserve(5 * MIB)?;
    pool.reserve(5 * MIB)?;
    let sizes: Vec<usize> = pool.regions()?.iter().map(|one| one.bytes()).collect();
    assert_eq!(sizes, [2 * MIB, 2 * MIB, MIB]);
    let held = pool.alloc::<u8>(2 * MIB)?;
    drop(pool.alloc::<u8>(PAGE)?);
    assert_eq!(pool.trim()?, 3 * MIB);
    let stats = pool.stats();
    assert_eq!((stats.pinned_bytes, stats.slabs), (held.len(), 1));
    assert_eq!((stats.pin_calls, stats.release_calls), (3, 2));
    Ok(())
}

fn reserving_the_limit_costs_no_capacity(rig: &Rig) -> Outcome {
    // Two fit in the limit, and one in a slab of the default size.
    const BLOCK: usize = 258 * MIB;
    let pool = limited(rig, 2 * BLOCK)?;
    // This leaves an idle slab that is too small for either.
    drop(pool.alloc::<u8>(1)?);
    pool.reserve(2 * BLOCK)?;
    let reserved = pool.stats();
    let _both = [pool.alloc_dirty::<u8>(BLOCK)?, pool.alloc_dirty(BLOCK)?];
    assert_eq!(pool.stats().pin_calls, reserved.pin_calls);
    Ok(())
}

fn a_reserved_slab_has_the_pools_alignment(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(MIB);
    let pool = builder
        .options(AllocOptions::new().align(64 * MIB))
        .build()?;
    pool.reserve(MIB)?;
    let _whole = pool.alloc::<u8>(MIB)?;
    assert_eq!(pool.stats().pin_calls, 1);
    Ok(())
}

fn a_limit_that_is_not_whole_pages_can_be_reserved(rig: &Rig) -> Outcome {
    let pool = limited(rig, 3 * PAGE + 100)?;
    assert_eq!(
        kind(pool.reserve(3 * PAGE + 101)),
        Some(ErrorKind::TooLarge)
    );
    pool.reserve(3 * PAGE + 100)?;
    let stats = pool.stats();
    assert_eq!(
        (stats.pinned_bytes, stats.limit_bytes),
        (3 * PAGE, 3 * PAGE)
    );
    Ok(())
}

fn a_failed_reserve_leaves_what_it_found(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(24 * MIB);
    for builder in [builder.clone(), builder.slab_size(2 * MIB)] {
        let pool = builder.build()?;
        let held = pool.alloc_from_slice(&[3u8])?;
        pool.reserve(5 * MIB)?;
        for bytes in [20 * MIB, 24 * MIB] {
            assert_eq!(kind(pool.reserve(bytes)), Some(ErrorKind::OutOfMemory));
            assert_eq!(pool.stats().pinned_bytes, 5 * MIB);
            assert_eq!(rig.as_sim().unwrap().report().pinned_bytes, 5 * MIB);
        }
        assert_eq!(held[..], [3]);
    }
    Ok(())
}

fn a_reserve_beyond_free_memory_pins_nothing(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, usize::MAX)?);
    // So that a failure of this case cannot fill the machine.
    sim.inject(
        Failure::of("mmap")
            .for_good()
            .error(CudaError::MemoryAllocation),
    );
    assert!(pool.reserve(1 << 60).is_err());
    let is_known = cuda_pinned::HostInfo::read().available_bytes.is_some();
    assert_eq!(pool.stats().pin_calls == 0, is_known);
    Ok(())
}

fn a_reserve_that_is_refused_in_one_piece_takes_several(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, 513 * MIB)?);
    sim.inject(Failure::of("cudaHostRegister").error(CudaError::InvalidValue));
    pool.reserve(513 * MIB)?;
    let sizes: Vec<usize> = pool.regions()?.iter().map(|one| one.bytes()).collect();
    assert_eq!(sizes, [512 * MIB, MIB]);
    Ok(())
}

fn small_blocks_keep_no_large_one_out(rig: &Rig) -> Outcome {
    let plain = Pool::builder(rig.device()).limit(32 * MIB);
    for (builder, reserved, small) in [
        (plain.clone(), 0, 256),
        (plain.clone(), 0, 100 << 10),
        (plain.clone(), 32 * MIB, 256),
        (plain.slab_size(4 * MIB), 32 * MIB, 256),
    ] {
        let pool = builder.build()?;
        pool.reserve(reserved)?;
        let mut kept = Vec::new();
        for mib in [15, 3, 5, 7, 10, 14, 19, 27] {
            let large = pool.alloc_dirty::<u8>(mib * MIB + 300)?;
            kept.push(pool.alloc_from_fn(small, |_| mib as u8)?);
            drop(large);
        }
        assert!(kept.iter().all(|block| block[0] == block[small - 1]));
    }
    Ok(())
}

fn small_blocks_share_large_slabs_at_the_limit(rig: &Rig) -> Outcome {
    let pool = limited(rig, 10 * MIB)?;
    let large = || Ok::<_, cuda_pinned::Error>([pool.alloc::<u8>(6 * MIB)?, pool.alloc(4 * MIB)?]);
    for _ in 0..3 {
        drop(large()?);
        let waited = pool.request::<u8>(256).wait(Duration::from_secs(10))?;
        let _small = [waited.zeroed(), pool.alloc(256)?];
        // They are together, in the smaller slab.
        drop(pool.alloc::<u8>(6 * MIB)?);
    }
    let stats = pool.stats();
    assert_eq!((stats.pin_calls, stats.release_calls), (2, 0));
    Ok(())
}

fn is_pinned(rig: &Rig, address: *const u8) -> bool {
    cuda_pinned::query(rig.device(), address).unwrap().kind == MemoryKind::Pinned
}

fn a_buffer_outlives_the_pool(rig: &Rig) -> Outcome {
    let pool = Pool::builder(rig.device()).slab_size(PAGE).build()?;
    let (kept, cached) = (pool.alloc_from_slice(&[9u8; PAGE])?, pool.alloc(PAGE)?);
    let (kept_at, cached_at) = (kept.as_ptr(), cached.as_ptr());
    let (blocks, received) = mpsc::sync_channel::<PinnedBuf<u8>>(0);
    let living = thread::spawn(move || received.into_iter().for_each(drop));
    blocks.send(cached)?;
    blocks.send(PinnedBuf::default())?;
    drop(pool);
    assert!(is_pinned(rig, kept_at) && !is_pinned(rig, cached_at));
    assert_eq!(kept[..], [9; PAGE]);
    kept.free()?;
    assert!(!is_pinned(rig, kept_at));
    drop(blocks);
    living.join().unwrap();
    Ok(())
}

fn a_region_keeps_its_slab_pinned(rig: &Rig) -> Outcome {
    let pool = limited(rig, MIB)?;
    let blocks = [pool.alloc::<u8>(PAGE)?, pool.alloc(PAGE)?];
    let region = pool.regions()?.remove(0);
    assert_eq!(region.offset_of(&blocks[1]), Some(PAGE));
    assert_eq!(region.offset_of(&[0u8; 4]), None);
    drop(blocks);
    assert_eq!(pool.trim()?, 0);
    drop(pool);
    let address = region.as_ptr();
    assert!(is_pinned(rig, address));
    drop(region);
    assert!(!is_pinned(rig, address));
    Ok(())
}

fn a_warm_pool_makes_no_call(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, 8 * MIB)?);
    pool.reserve(8 * MIB)?;
    let before = sim.total_calls();
    for round in 0..200 {
        let pair = (pool.alloc::<u8>(round * 999)?, pool.alloc_dirty::<u8>(MIB)?);
        pair.0.free()?;
    }
    assert_eq!(sim.total_calls(), before);
    Ok(())
}

fn a_forgotten_buffer_counts_against_the_limit(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    mem::forget(pool.alloc::<u8>(PAGE)?);
    assert_eq!(pool.trim()?, 0);
    assert_eq!(kind(pool.alloc::<u8>(1)), Some(ErrorKind::PoolFull));
    Ok(())
}

fn a_refused_slab_is_retried_smaller_after_releasing_the_idle(rig: &Rig) -> Outcome {
    let pool = limited(rig, 64 * MIB)?;
    pool.reserve(MIB / 2)?;
    let most = pool.alloc::<u8>(3 * MIB / 4)?;
    assert_eq!(pool.stats().release_calls, 1);
    let little = pool.alloc::<u8>(PAGE)?;
    assert_eq!(kind(pool.alloc::<u8>(MIB)), Some(ErrorKind::OutOfMemory));
    assert_eq!(kind(pool.reserve(8 * MIB)), Some(ErrorKind::OutOfMemory));
    assert_eq!(pool.stats().used_bytes, most.len() + little.len());
    Ok(())
}

fn a_slab_that_cannot_be_released_stays_counted_and_usable(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, PAGE)?);
    pool.alloc::<u8>(PAGE)?.fill(3);
    sim.inject(Failure::of("cudaHostUnregister").error(CudaError::InvalidValue));
    assert_eq!(
        pool.trim().unwrap_err().cuda(),
        Some(CudaError::InvalidValue)
    );
    assert_eq!(pool.stats().pinned_bytes, PAGE);
    assert_eq!(pool.alloc::<u8>(PAGE)?[..], [0; PAGE]);
    assert_eq!(pool.trim()?, PAGE);
    Ok(())
}

fn any_one_failure_leaves_the_pool_whole(rig: &Rig) -> Outcome {
    let sim = rig.as_sim().unwrap();
    for n in 1.. {
        let pool = limited(rig, 4 * PAGE)?;
        let injected = sim.inject(Failure::any().nth(n));
        let result = (pool.reserve(PAGE))
            .and_then(|()| pool.alloc::<u8>(4 * PAGE).map(drop))
            .and_then(|()| pool.trim());
        sim.clear_failures();
        assert_eq!(pool.stats().pinned_bytes, sim.report().pinned_bytes);
        assert_eq!(pool.alloc::<u8>(4 * PAGE)?[..], [0; 4 * PAGE]);
        if !injected.fired() {
            assert_eq!(result?, 4 * PAGE);
            break;
        }
    }
    Ok(())
}
