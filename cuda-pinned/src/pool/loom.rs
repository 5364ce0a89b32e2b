//! The pool's real locking under loom, over slabs from the simulator.

use std::pin::pin;
use std::task::{Context, Waker};
use std::time::Duration;

use loom::thread::{self, JoinHandle};

use crate::sim::Sim;
use crate::{ErrorKind, PinnedBuf, Pool};

const PAGE: usize = 4096;

fn spawn<R: Send + 'static>(body: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    let builder = thread::Builder::new().stack_size(1 << 16);
    builder.spawn(body).unwrap()
}

/// Runs `body` on a pool of that many pages, and checks that everything is released afterwards.
fn model(pages: usize, body: fn(Pool)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(move || {
        let whole = spawn(move || {
            let sim = Sim::new();
            let builder = Pool::builder(&sim.device(0).unwrap());
            body(builder.limit(pages * PAGE).build().unwrap());
            assert!(sim.report().is_clean(), "{}", sim.report());
        });
        whole.join().unwrap();
    });
}

fn page(pool: &Pool) -> PinnedBuf<u8> {
    pool.alloc_dirty(PAGE).unwrap()
}

fn wait(pool: &Pool, pages: usize) -> PinnedBuf<u8> {
    let room = pool.request(pages * PAGE).wait(Duration::MAX);
    room.unwrap().dirty()
}

#[test]
fn a_free_on_a_living_thread_reaches_a_waiter() {
    model(1, |pool| {
        let (held, other) = (page(&pool), pool.clone());
        let waiter = spawn(move || drop(wait(&other, 1)));
        drop(held);
        waiter.join().unwrap();
    });
}

#[test]
fn threads_that_miss_together_pin_one_slab_and_get_different_blocks() {
    model(2, |pool| {
        let other = pool.clone();
        let theirs = spawn(move || page(&other));
        let (ours, theirs) = (page(&pool), theirs.join().unwrap());
        assert_ne!(ours.as_ptr(), theirs.as_ptr());
        assert_eq!(pool.stats().pin_calls, 1);
    });
}

#[test]
fn a_cancelled_waiter_passes_its_turn_on() {
    model(1, |pool| {
        let (held, other) = (page(&pool), pool.clone());
        let mut first = Box::pin(pool.request::<u8>(PAGE).into_future());
        let context = &mut Context::from_waker(Waker::noop());
        assert!(first.as_mut().poll(context).is_pending());
        let second = spawn(move || drop(wait(&other, 1)));
        let freeing = spawn(move || drop(held));
        drop(first);
        freeing.join().unwrap();
        second.join().unwrap();
    });
}

#[test]
fn a_freed_block_cannot_be_taken_past_a_waiter() {
    model(1, |pool| {
        let (held, other) = (page(&pool), pool.clone());
        let mut waiter = pin!(pool.request::<u8>(PAGE).into_future());
        let context = &mut Context::from_waker(Waker::noop());
        assert!(waiter.as_mut().poll(context).is_pending());
        let late = spawn(move || other.alloc_dirty::<u8>(PAGE).unwrap_err().kind());
        drop(held);
        assert_eq!(late.join().unwrap(), ErrorKind::PoolFull);
        assert!(waiter.poll(context).is_ready());
    });
}

#[test]
fn idle_slabs_make_way_for_a_larger_waiter() {
    model(2, |pool| {
        pool.reserve(PAGE).unwrap();
        let (held, other) = (page(&pool), pool.clone());
        let waiter = spawn(move || drop(wait(&other, 2)));
        drop(held);
        waiter.join().unwrap();
        assert_eq!(pool.stats().peak_pinned_bytes, 2 * PAGE);
    });
}

#[test]
fn a_trim_never_makes_an_empty_pool_look_full() {
    model(1, |pool| {
        drop(page(&pool));
        let other = pool.clone();
        let trimming = spawn(move || other.trim().unwrap());
        page(&pool).fill(1);
        trimming.join().unwrap();
    });
}

#[test]
fn a_free_that_races_the_last_handle_still_releases_the_slab() {
    model(1, |pool| {
        let held = page(&pool);
        let closing = spawn(move || drop(pool));
        drop(held);
        closing.join().unwrap();
    });
}
