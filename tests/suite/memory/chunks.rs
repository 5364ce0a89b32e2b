//! Buffers that are split into owned parts.

use std::panic::catch_unwind;
use std::thread;

use cuda_pinned::sim::Failure;
use cuda_pinned::{ErrorKind, HostView, PinnedBuf, Pool, alloc};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{BYTES, LEN, eventually, is_pinned, read, refused, setup, sim, values};
use crate::harness::Outcome;

cases![
    both(parts_tile_the_buffer_and_travel_apart),
    both(the_memory_goes_with_the_last_part),
    both(a_block_returns_to_its_pool_with_its_last_part),
    both(a_block_is_parked_once_no_part_is_in_use),
    both(odd_sizes_split_as_slices_do),
    sim(splitting_makes_no_call),
    sim(a_last_part_that_cannot_be_freed_comes_back),
    sim(a_leaked_part_counts_as_the_whole).leaks(),
    sim(a_leaked_view_of_a_part_counts_as_the_whole).leaks(),
];

fn parts_tile_the_buffer_and_travel_apart(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let start = host.as_ptr();
    let parts = host.into_chunks(300);
    assert_eq!(
        Vec::from_iter(parts.iter().map(|part| part.len())),
        [300, 300, 300, 100]
    );
    assert_eq!(parts[3].as_ptr(), start.wrapping_add(900));
    thread::scope(|threads| {
        for (part, at) in parts.into_iter().zip((0..).step_by(300)) {
            let (stream, target) = (&stream, dev.slice(at..at + part.len()).unwrap());
            threads.spawn(move || drop(stream.upload(part, target).unwrap()));
        }
    });
    Ok(data::check(&read(&stream, &dev)?, 1)?)
}

fn the_memory_goes_with_the_last_part(rig: &Rig) -> Outcome {
    let mut parts = PinnedBuf::from_slice(rig.device(), &values())?.into_chunks(500);
    let mut quarters = parts.remove(1).into_chunks(250);
    let (last, start) = (quarters.remove(1), parts[0].as_ptr());
    parts.remove(0).free()?;
    drop(quarters);
    assert!(is_pinned(rig, start)?);
    assert_eq!(last[..], values()[750..]);
    last.free()?;
    assert!(!is_pinned(rig, start)?);
    Ok(())
}

fn a_block_returns_to_its_pool_with_its_last_part(rig: &Rig) -> Outcome {
    let pool = Pool::builder(rig.device()).limit(2 << 20).build()?;
    let mut parts = pool.alloc_from_slice(&values())?.into_chunks(10);
    let (last, used) = (parts.remove(50), pool.stats().used_bytes);
    drop(parts);
    let _other = pool.alloc::<u32>(LEN)?;
    assert_eq!(last[..], values()[500..510]);
    assert_eq!(pool.stats().used_bytes, 2 * used);
    drop(last);
    assert_eq!(pool.stats().used_bytes, used);
    Ok(())
}

fn a_block_is_parked_once_no_part_is_in_use(rig: &Rig) -> Outcome {
    let (stream, _host, dev) = setup(rig)?;
    let pool = Pool::builder(rig.device()).limit(2 << 20).build()?;
    let mut parts = pool.alloc_from_slice(&values())?.into_chunks(LEN / 2);
    let (used, hold) = (pool.stats().used_bytes, rig.hold(&stream)?);
    let counts = || (pool.stats().used_bytes, pool.stats().parked_bytes);
    drop(stream.upload(parts.remove(0), dev.slice(..LEN / 2)?)?);
    assert_eq!(counts(), (used, 0));
    drop(parts);
    assert_eq!(counts(), (0, used));
    hold.release();
    eventually(|| counts() == (0, 0));
    assert_eq!(read(&stream, &dev)?[..LEN / 2], values()[..LEN / 2]);
    Ok(())
}

fn odd_sizes_split_as_slices_do(rig: &Rig) -> Outcome {
    fn lengths<T>(buffer: PinnedBuf<T>, len: usize) -> Vec<usize> {
        Vec::from_iter(buffer.into_chunks(len).iter().map(|part| part.len()))
    }
    let gpu = rig.device();
    assert_eq!(lengths(alloc::<u8>(gpu, 0)?, 4), [0; 0]);
    assert_eq!(lengths(alloc::<u8>(gpu, 3)?, usize::MAX), [3]);
    assert_eq!(lengths(alloc::<()>(gpu, 5)?, 2), [2, 2, 1]);
    assert!(catch_unwind(|| PinnedBuf::<u8>::default().into_chunks(0).len()).is_err());
    Ok(())
}

fn splitting_makes_no_call(rig: &Rig) -> Outcome {
    let host = alloc::<u32>(rig.device(), LEN)?;
    let before = sim(rig).total_calls();
    let mut parts = host.into_chunks(1);
    parts.truncate(1);
    assert_eq!(sim(rig).total_calls(), before);
    Ok(())
}

fn a_last_part_that_cannot_be_freed_comes_back(rig: &Rig) -> Outcome {
    let last = PinnedBuf::from_slice(rig.device(), &values())?
        .into_chunks(10)
        .remove(1);
    sim(rig).inject(Failure::of("cudaHostUnregister"));
    let last = refused(last.free(), ErrorKind::OutOfMemory);
    assert_eq!(last[..], values()[10..20]);
    Ok(last.free()?)
}

fn a_leaked_part_counts_as_the_whole(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let upload = stream.upload(host.into_chunks(10).remove(0), dev.slice(..10)?)?;
    for call in ["cudaEventSynchronize", "cudaEventQuery"] {
        sim(rig).inject(Failure::of(call).for_good());
    }
    assert!(upload.wait().unwrap_err().into_inner().is_none());
    // The host's buffer and the device's.
    assert_eq!(rig.device().leaked_bytes(), 2 * BYTES);
    Ok(())
}

fn a_leaked_view_of_a_part_counts_as_the_whole(rig: &Rig) -> Outcome {
    let (stream, host, dev) = setup(rig)?;
    let (view, dev) = (
        HostView::from(host.into_chunks(10).remove(0)),
        dev.slice(..10)?,
    );
    for call in ["cudaEventSynchronize", "cudaEventQuery"] {
        sim(rig).inject(Failure::of(call).for_good());
    }
    assert!(stream.upload(view.clone(), &dev)?.wait().is_err());
    assert_eq!(rig.device().leaked_bytes(), 2 * BYTES);
    stream.enqueue_upload(&view, &dev)?;
    eventually(|| rig.device().leaked_bytes() == 4 * BYTES);
    Ok(())
}
