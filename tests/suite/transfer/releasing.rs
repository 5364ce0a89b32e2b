//! Memory that goes back once a stream has passed: `free_after`, and the copies with no handle.

use std::cell::Cell;
use std::sync::{Arc, mpsc};
use std::thread;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{DeviceBuf, DeviceView, ErrorKind, HostView, PinnedBuf, Pool, Stream, alloc};
use cuda_pinned_rig::{Rig, data};

use crate::fixture::{LEN, OnDrop, elsewhere, eventually, foreign_view, kind, read, sim, values};
use crate::harness::Outcome;

cases![
    both(a_block_is_out_of_reach_until_the_stream_has_passed),
    both(a_graph_keeps_a_block_that_was_freed_in_its_capture).own_process(),
    both(a_block_waits_for_the_thread_that_freed_it).ends_a_held_stream(),
    both(a_pool_has_its_block_as_soon_as_a_copy_with_no_handle_has_ended),
    both(a_thread_frees_as_it_ends),
    both(a_thread_that_freed_in_a_capture_settles_as_it_ends).own_process(),
    sim(a_block_is_leaked_if_the_stream_cannot_be_asked).leaks(),
    sim(a_pool_that_finds_a_loss_runs_no_hook).leaks(),
    sim(a_dropped_loan_of_an_empty_view_does_not_block)
        .machine(|| Sim::builder().stalling_releases(true)),
    sim(threads_do_not_outrun_a_stalled_releaser),
    #[cfg(target_os = "linux")]
    both(a_forked_child_is_refused).own_process(),
];

const ALL: usize = 2 << 20;

/// A pool, and its one block with `values` at the start.
fn one_block(rig: &Rig) -> cuda_pinned::Result<(Pool, PinnedBuf<u32>, DeviceBuf<u32>)> {
    let pool = Pool::builder(rig.device()).limit(ALL).build()?;
    let mut block = everything(&pool)?;
    block[..LEN].copy_from_slice(&values());
    Ok((pool, block, DeviceBuf::zeroed(rig.device(), LEN)?))
}

fn everything(pool: &Pool) -> cuda_pinned::Result<PinnedBuf<u32>> {
    Ok(pool.request(ALL / 4).now()?.zeroed())
}

/// A copy that, like another library's, keeps nothing of `block` alive.
fn their_upload(
    stream: &Stream,
    block: &mut [u32],
    to: &DeviceView<u32>,
) -> cuda_pinned::Result<()> {
    // SAFETY: each case frees the block only behind this copy, and leaves it alone until then.
    let from = unsafe { HostView::from_raw(stream.device(), block.as_mut_ptr(), LEN, ()) }?;
    stream.enqueue_upload(&from, to)
}

fn a_block_is_out_of_reach_until_the_stream_has_passed(rig: &Rig) -> Outcome {
    let ((pool, mut block, dev), stream) = (one_block(rig)?, Stream::new(rig.device())?);
    let hold = rig.hold(&stream)?;
    their_upload(&stream, &mut block, &dev)?;
    block.free_after(&stream)?;
    assert_eq!(kind(everything(&pool)), ErrorKind::PoolFull);
    assert_eq!(pool.stats().parked_bytes, ALL);
    hold.release();
    stream.synchronize()?;
    drop(everything(&pool)?);
    assert!(!hold.timed_out());
    Ok(data::compare(&read(&stream, &dev)?, &values())?)
}

fn a_graph_keeps_a_block_that_was_freed_in_its_capture(rig: &Rig) -> Outcome {
    let ((pool, mut block, dev), stream) = (one_block(rig)?, Stream::new(rig.device())?);
    let graph = rig.capture(&stream, || {
        their_upload(&stream, &mut block, &dev)?;
        Ok(block.free_after(&stream)?)
    })?;
    graph.launch(&stream)?;
    data::compare(&read(&stream, &dev)?, &values())?;
    rig.device().reclaim();
    assert_eq!(kind(everything(&pool)), ErrorKind::PoolFull);
    drop(graph);
    eventually(|| everything(&pool).is_ok());
    Ok(())
}

fn a_block_waits_for_the_thread_that_freed_it(rig: &Rig) -> Outcome {
    let ((pool, block, _dev), stream) = (one_block(rig)?, Stream::per_thread(rig.device()));
    let hold = elsewhere(|| {
        let hold = rig.hold(&stream).unwrap();
        block.free_after(&stream).unwrap();
        hold
    });
    stream.record()?.wait()?;
    assert_eq!(kind(everything(&pool)), ErrorKind::PoolFull);
    hold.release();
    eventually(|| everything(&pool).is_ok());
    Ok(())
}

fn a_pool_has_its_block_as_soon_as_a_copy_with_no_handle_has_ended(rig: &Rig) -> Outcome {
    let ((pool, _, dev), stream) = (one_block(rig)?, Stream::new(rig.device())?);
    for _ in 0..200 {
        let block = HostView::from(pool.request::<u32>(ALL / 4).now()?.dirty());
        stream.enqueue_upload(&block.slice(..LEN)?, &dev)?;
        drop(block);
        stream.synchronize()?;
    }
    Ok(())
}

fn a_thread_frees_as_it_ends(rig: &Rig) -> Outcome {
    thread_local!(static AT_END: Cell<Option<OnDrop<'static>>> = const { Cell::new(None) });
    let ((pool, block, _dev), stream) = (one_block(rig)?, Stream::per_thread(rig.device()));
    let theirs = stream.clone();
    elsewhere(|| {
        // Made before the library's own, and so destroyed after them.
        AT_END.set(Some(OnDrop::new(move || {
            block.free_after(&theirs).unwrap()
        })));
        stream.record().map(drop)
    })?;
    eventually(|| everything(&pool).is_ok());
    Ok(())
}

fn a_thread_that_freed_in_a_capture_settles_as_it_ends(rig: &Rig) -> Outcome {
    let ((pool, block, _dev), stream) = (one_block(rig)?, Stream::per_thread(rig.device()));
    elsewhere(|| {
        rig.capture(&stream, || Ok(block.free_after(&stream)?))
            .map(drop)
    })?;
    eventually(|| everything(&pool).is_ok());
    Ok(())
}

fn a_block_is_leaked_if_the_stream_cannot_be_asked(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    for (lost, call) in [(ALL, "cudaEventRecord"), (2 * ALL, "cudaStreamIsCapturing")] {
        let (pool, block, _dev) = one_block(rig)?;
        sim(rig).inject(Failure::of(call).for_good());
        assert_eq!(block.free_after(&stream).unwrap_err().call(), Some(call));
        sim(rig).clear_failures();
        stream.synchronize()?;
        assert_eq!(kind(everything(&pool)), ErrorKind::PoolFull);
        assert_eq!(rig.device().leaked_bytes(), lost);
    }
    Ok(())
}

fn a_pool_that_finds_a_loss_runs_no_hook(rig: &Rig) -> Outcome {
    let ((pool, block, _dev), stream) = (one_block(rig)?, Stream::new(rig.device())?);
    let (sender, heard) = mpsc::channel();
    (rig.device()).on_drop_error(move |_| _ = sender.send(thread::current().id()));
    let _hold = rig.hold(&stream)?;
    block.free_after(&stream)?;
    sim(rig).inject(Failure::of("cudaEventQuery").for_good());
    assert_eq!(kind(everything(&pool)), ErrorKind::PoolFull);
    assert_ne!(heard.recv()?, thread::current().id());
    Ok(())
}

fn a_dropped_loan_of_an_empty_view_does_not_block(rig: &Rig) -> Outcome {
    let stream = Stream::new(rig.device())?;
    let view = DeviceBuf::<u8>::zeroed(rig.device(), LEN)?.slice(..0)?;
    let hold = rig.hold(&stream)?;
    drop(stream.lend(view, |_| ())?);
    assert!(!hold.timed_out());
    Ok(())
}

fn threads_do_not_outrun_a_stalled_releaser(rig: &Rig) -> Outcome {
    const THREADS: usize = 4;
    const TURNS: usize = 100;
    const IN_FLIGHT: usize = 40;
    let (gpu, gate) = (rig.device(), Arc::new(std::sync::Barrier::new(2)));
    let (host, theirs) = (HostView::from(alloc::<u32>(gpu, LEN)?), gate.clone());
    let stall = OnDrop::new(move || (0..2).for_each(|_| _ = theirs.wait()));
    Stream::new(gpu)?.enqueue_upload(&host, foreign_view(rig, stall)?)?;
    gate.wait();
    let copy = || {
        let (stream, dev) = (Stream::new(gpu)?, DeviceBuf::zeroed(gpu, LEN)?);
        for _ in 0..TURNS {
            (0..IN_FLIGHT).try_for_each(|_| stream.enqueue_upload(&host, &dev))?;
            stream.synchronize()?;
        }
        Ok::<_, cuda_pinned::Error>(())
    };
    let ends = thread::scope(|s| [(); THREADS].map(|()| s.spawn(copy)).map(|one| one.join()));
    let calls = |name| sim(rig).calls(name) as usize;
    let events = calls("cudaEventCreateWithFlags") - calls("cudaEventDestroy");
    gate.wait();
    assert!(events < THREADS * TURNS * IN_FLIGHT / 8, "{events} events");
    Ok(ends.into_iter().try_for_each(Result::unwrap)?)
}

#[cfg(target_os = "linux")]
fn a_forked_child_is_refused(rig: &Rig) -> Outcome {
    let ((_pool, block, _dev), stream) = (one_block(rig)?, Stream::new(rig.device())?);
    let mut block = Some(block);
    crate::device::process::fork(|| {
        let freed = block.take().unwrap().free_after(&stream);
        assert_eq!(kind(freed), ErrorKind::Forked);
        assert_eq!(rig.device().leaked_bytes(), ALL);
    });
    Ok(())
}
