//! Waiting for room in a pool, from threads and from tasks.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use cuda_pinned::sim::{Failure, Sim};
use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Pool, PoolFuture, Result, Stream};
use cuda_pinned_rig::Rig;

use crate::fixture::{OnDrop, unwind};
use crate::harness::Outcome;
use crate::pool::{PAGE, kind, limited};

cases![
    both(a_blocked_thread_gets_what_another_frees),
    both(a_wait_ends_at_its_deadline_and_leaves_the_queue),
    both(a_wait_that_could_never_end_fails_at_once),
    both(waiters_are_served_in_order_and_not_overtaken),
    both(idle_slabs_are_kept_for_the_waiter_that_needs_them_released),
    both(waiting_for_a_new_slab_turns_nobody_away),
    both(a_cancelled_waiter_passes_on_its_turn_and_its_block),
    both(cancel_waits_ends_threads_and_tasks),
    both(a_dropped_transfer_that_finishes_wakes_a_waiter),
    both(a_dropped_region_lets_a_larger_waiter_in),
    both(a_waker_may_use_the_pool),
    both(a_task_that_is_not_polled_holds_up_nobody),
    both(a_panic_whose_payload_panics_loses_no_other_wake_up),
    both(many_threads_share_a_small_pool),
    sim(a_stalled_release_blocks_no_task_or_deadline)
        .machine(|| Sim::builder().stalling_releases(true)),
    sim(a_task_hears_that_pinning_failed),
    sim(a_task_pins_by_itself_when_no_thread_starts),
];

struct OnWake(Box<dyn Fn() + Send + Sync>);

impl Wake for OnWake {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// An awaited request that is polled again only after it has been woken.
struct Task<'a> {
    future: PoolFuture<'a, u8>,
    waker: Waker,
    woken: mpsc::Receiver<()>,
}

impl<'a> Task<'a> {
    fn new(pool: &'a Pool, bytes: usize, on_wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (wake, woken) = mpsc::channel();
        let on_wake = OnWake(Box::new(move || {
            on_wake();
            _ = wake.send(());
        }));
        Self {
            future: pool.request(bytes).into_future(),
            waker: Arc::new(on_wake).into(),
            woken,
        }
    }

    fn waiting(pool: &'a Pool, bytes: usize) -> Self {
        let mut task = Self::new(pool, bytes, || ());
        assert!(task.poll().is_pending());
        task
    }

    fn poll(&mut self) -> Poll<Result<PinnedBuf<u8>>> {
        let polled = Pin::new(&mut self.future).poll(&mut Context::from_waker(&self.waker));
        polled.map_ok(|room| room.zeroed())
    }

    fn sleeps(&self) -> bool {
        self.woken.try_recv().is_err()
    }

    fn finish(mut self) -> Result<PinnedBuf<u8>> {
        loop {
            self.woken.recv().unwrap();
            if let Poll::Ready(result) = self.poll() {
                return result;
            }
        }
    }
}

fn wait(pool: &Pool, bytes: usize) -> Result<PinnedBuf<u8>> {
    Ok(pool.request(bytes).wait(Duration::MAX)?.dirty())
}

fn until_waiting(pool: &Pool, count: usize) {
    while pool.stats().waiting < count {
        thread::yield_now();
    }
}

fn a_blocked_thread_gets_what_another_frees(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    let held = pool.alloc_from_slice(&[6u8; PAGE])?;
    let got = thread::scope(|s| {
        let waiter = s.spawn(|| wait(&pool, PAGE));
        until_waiting(&pool, 1);
        drop(held);
        waiter.join().unwrap()
    })?;
    assert_eq!(got[..], [6; PAGE]);
    Ok(())
}

fn a_wait_ends_at_its_deadline_and_leaves_the_queue(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    let _held = pool.request::<u8>(PAGE).wait(Duration::ZERO)?;
    for timeout in [Duration::ZERO, Duration::from_millis(5)] {
        let late = pool.request::<u8>(2 * PAGE).wait(timeout);
        assert_eq!(kind(late), Some(ErrorKind::TimedOut));
        pool.alloc::<u8>(PAGE)?;
    }
    Ok(())
}

fn a_wait_that_could_never_end_fails_at_once(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    assert_eq!(kind(wait(&pool, PAGE + 1)), Some(ErrorKind::TooLarge));
    let polled = Task::new(&pool, PAGE + 1, || ()).poll();
    assert_eq!(polled.map(kind), Poll::Ready(Some(ErrorKind::TooLarge)));
    Ok(())
}

fn waiters_are_served_in_order_and_not_overtaken(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    let (cached, held) = (pool.alloc::<u8>(PAGE)?, pool.alloc::<u8>(PAGE)?);
    drop(cached);
    let large = Task::waiting(&pool, 2 * PAGE);
    let small = Task::waiting(&pool, PAGE);
    assert_eq!(kind(pool.alloc::<u8>(PAGE)), Some(ErrorKind::PoolFull));
    assert!(large.sleeps());
    drop(held);
    assert_eq!(kind(pool.alloc::<u8>(PAGE)), Some(ErrorKind::PoolFull));
    let large = large.finish()?;
    assert!(small.sleeps());
    drop(large);
    assert_eq!(small.finish()?.len(), pool.alloc::<u8>(PAGE)?.len());
    Ok(())
}

fn idle_slabs_are_kept_for_the_waiter_that_needs_them_released(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    pool.reserve(PAGE)?;
    let held = pool.alloc::<u8>(PAGE)?;
    let large = Task::waiting(&pool, 2 * PAGE);
    drop(held);
    assert_eq!(kind(pool.alloc::<u8>(1)), Some(ErrorKind::PoolFull));
    drop(large.finish()?);

    pool.trim()?;
    pool.reserve(PAGE)?;
    let large = Task::waiting(&pool, 2 * PAGE);
    assert_eq!(kind(pool.alloc::<u8>(1)), Some(ErrorKind::PoolFull));
    large.finish()?;
    Ok(())
}

fn waiting_for_a_new_slab_turns_nobody_away(rig: &Rig) -> Outcome {
    let pool = limited(rig, 1 << 30)?;
    let task = Task::waiting(&pool, 8 << 20);
    pool.alloc::<u8>(PAGE)?;
    let elsewhere = thread::scope(|s| s.spawn(|| task.finish()).join());
    assert_eq!(elsewhere.unwrap()?.len(), 8 << 20);
    Ok(())
}

fn a_cancelled_waiter_passes_on_its_turn_and_its_block(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    let _held = pool.alloc::<u8>(PAGE)?;
    let [large, second, third] = [2 * PAGE, PAGE, PAGE].map(|bytes| Task::waiting(&pool, bytes));
    drop(large);
    assert!(!second.sleeps() && third.sleeps());
    drop(second);
    assert_eq!(third.finish()?.len(), PAGE);
    Ok(())
}

fn cancel_waits_ends_threads_and_tasks(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    let held = pool.alloc::<u8>(PAGE)?;
    let task = Task::waiting(&pool, PAGE);
    thread::scope(|s| {
        let blocked = s.spawn(|| wait(&pool, PAGE));
        until_waiting(&pool, 2);
        pool.cancel_waits();
        assert_eq!(kind(blocked.join().unwrap()), Some(ErrorKind::Cancelled));
    });
    assert_eq!(kind(task.finish()), Some(ErrorKind::Cancelled));
    let later = Task::waiting(&pool, PAGE);
    drop(held);
    later.finish()?;
    Ok(())
}

fn a_dropped_transfer_that_finishes_wakes_a_waiter(rig: &Rig) -> Outcome {
    let (pool, stream) = (limited(rig, PAGE)?, Stream::new(rig.device())?);
    let dev = DeviceBuf::<u8>::zeroed(rig.device(), PAGE)?;
    let block = pool.alloc::<u8>(PAGE)?;
    let hold = rig.hold(&stream)?;
    drop(stream.upload(block, &dev)?);
    let task = Task::waiting(&pool, PAGE);
    assert!(task.sleeps());
    hold.release();
    assert_eq!(task.finish()?.len(), PAGE);
    Ok(())
}

fn a_dropped_region_lets_a_larger_waiter_in(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    pool.reserve(PAGE)?;
    let regions = pool.regions()?;
    let task = Task::waiting(&pool, 2 * PAGE);
    assert!(task.sleeps());
    drop(regions);
    assert_eq!(task.finish()?[..], [0; 2 * PAGE]);
    Ok(())
}

fn a_waker_may_use_the_pool(rig: &Rig) -> Outcome {
    let pool = limited(rig, PAGE)?;
    let (held, other) = (pool.alloc::<u8>(PAGE)?, pool.clone());
    let mut task = Task::new(&pool, PAGE, move || assert_eq!(other.trim().unwrap(), 0));
    assert!(task.poll().is_pending());
    drop(held);
    task.finish()?;
    Ok(())
}

fn a_task_that_is_not_polled_holds_up_nobody(rig: &Rig) -> Outcome {
    let pool = Pool::builder(rig.device())
        .limit(4 * PAGE)
        .slab_size(2 * PAGE)
        .build()?;
    let held = pool.alloc::<u8>(2 * PAGE)?;
    let _set_aside = Task::waiting(&pool, 3 * PAGE);
    let last = Task::waiting(&pool, PAGE);
    drop(held);
    assert_eq!(last.finish()?.len(), PAGE);
    Ok(())
}

fn a_panic_whose_payload_panics_loses_no_other_wake_up(rig: &Rig) -> Outcome {
    let pool = limited(rig, 2 * PAGE)?;
    let held = pool.alloc::<u8>(2 * PAGE)?;
    let mut first = Task::new(&pool, PAGE, || {
        std::panic::resume_unwind(Box::new(OnDrop::new(unwind)));
    });
    assert!(first.poll().is_pending());
    let second = Task::waiting(&pool, PAGE);
    drop(held);
    assert!(!second.sleeps());
    Ok(())
}

fn many_threads_share_a_small_pool(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(8 * PAGE);
    let pool = builder.slab_size(2 * PAGE).build()?;
    thread::scope(|s| {
        for id in 0..6 {
            let pool = &pool;
            s.spawn(move || {
                for size in cuda_pinned_rig::data::random::<u16>(100, id.into()) {
                    let bytes = usize::from(size) % (8 * PAGE) + 1;
                    let mut task = Task::new(pool, bytes, || ());
                    let mut block = match (size % 2 == 0).then(|| task.poll()) {
                        None => wait(pool, bytes),
                        Some(Poll::Ready(block)) => block,
                        Some(Poll::Pending) => task.finish(),
                    }
                    .unwrap();
                    block.fill(id);
                    thread::yield_now();
                    assert!(*block == vec![id; bytes]);
                }
            });
        }
    });
    let stats = pool.stats();
    assert_eq!((stats.used_bytes, stats.waiting), (0, 0));
    assert!(stats.peak_pinned_bytes <= 8 * PAGE);
    Ok(())
}

fn a_stalled_release_blocks_no_task_or_deadline(rig: &Rig) -> Outcome {
    let builder = Pool::builder(rig.device()).limit(4 * PAGE);
    let (pool, stream) = (builder.slab_size(PAGE).build()?, Stream::new(rig.device())?);
    pool.reserve(4 * PAGE)?;
    let _keeps_a_slab = pool.alloc::<u8>(256)?;
    let hold = rig.hold(&stream)?;
    let task = Task::waiting(&pool, 3 * PAGE);
    let late = pool.request::<u8>(PAGE).wait(Duration::from_millis(5));
    assert_eq!(kind(late), Some(ErrorKind::TimedOut));
    hold.release();
    assert!(!hold.timed_out());
    task.finish()?;
    Ok(())
}

fn a_task_hears_that_pinning_failed(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, PAGE)?);
    sim.inject(Failure::of("cudaHostRegister").for_good());
    let failed = Task::waiting(&pool, PAGE).finish();
    assert_eq!(kind(failed), Some(ErrorKind::OutOfMemory));
    sim.clear_failures();
    Task::waiting(&pool, PAGE).finish()?;
    Ok(())
}

fn a_task_pins_by_itself_when_no_thread_starts(rig: &Rig) -> Outcome {
    let (sim, pool) = (rig.as_sim().unwrap(), limited(rig, PAGE)?);
    sim.inject(Failure::of("pthread_create").for_good());
    let polled = Task::new(&pool, PAGE, || ()).poll();
    assert_eq!(polled.map(kind), Poll::Ready(None));
    Ok(())
}
