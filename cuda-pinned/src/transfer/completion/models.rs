//! loom's models of [`Completion`]. A duty that is lost shows as a deadlock.
//!
//! Under loom an idle thread ends at once, so every model also races new work against that.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::atomic::{AtomicU64, Ordering::SeqCst};
use loom::sync::mpsc::{Receiver, Sender, channel};
use loom::thread;

use super::{Completion, Deferred, Fence};

const FAULTED: u64 = u64::MAX;
const WATCHER: &str = "cuda-pinned-watch";

std::thread_local! {
    /// The code under test contains a probe's panics. loom runs a model's threads on one.
    static MISTAKE: Cell<Option<&'static str>> = const { Cell::new(None) };
}

fn model(body: impl Fn(&Arc<Completion<Point>>) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(move || body(&Arc::default()));
    assert_eq!(MISTAKE.get(), None);
}

/// A fence in a stream that the model moves by hand.
#[derive(Clone)]
struct Point {
    stream: u64,
    number: u64,
    reached: Arc<AtomicU64>,
    may_spawn: bool,
}

impl Point {
    fn first_of(stream: u64) -> Self {
        let reached = Arc::new(AtomicU64::new(0));
        Self {
            stream,
            number: 1,
            reached,
            may_spawn: true,
        }
    }

    fn next(&self) -> Self {
        Self {
            number: self.number + 1,
            ..self.clone()
        }
    }

    // A swap, since loom lets a load keep missing a plain store.
    fn reach(&self, number: u64) {
        self.reached.swap(number, SeqCst);
    }

    fn pass(&self) {
        self.reach(self.number);
    }
}

impl Fence for Point {
    type Load = Option<Deferred>;

    fn unload(&self, load: &mut Self::Load, release: impl FnMut(Deferred)) {
        load.take().into_iter().for_each(release);
    }

    fn place(&self) -> (u64, u64) {
        (self.stream, self.number)
    }

    fn has_passed(&self) -> Option<bool> {
        let reached = self.reached.fetch_add(0, SeqCst);
        (reached >= self.number).then_some(reached != FAULTED)
    }

    fn may_spawn(&self) -> bool {
        self.may_spawn
    }
}

/// A task or parked memory. It must not be finished early, nor dropped by the watcher.
struct Probe {
    fence: Point,
    done: Sender<()>,
    is_memory: bool,
}

impl Probe {
    fn new(fence: &Point, is_memory: bool) -> (Self, Receiver<()>) {
        let ((done, heard), fence) = (channel(), fence.clone());
        (
            Self {
                fence,
                done,
                is_memory,
            },
            heard,
        )
    }

    fn finish(&self) {
        if self.fence.has_passed().is_none() {
            MISTAKE.set(Some("finished before its fence"));
        }
        self.done.send(()).unwrap();
    }
}

impl Wake for Probe {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if thread::current().name() != Some(WATCHER) {
            MISTAKE.set(Some("woken by another thread"));
        }
        self.finish();
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if thread::current().name() == Some(WATCHER) {
            MISTAKE.set(Some("dropped by the watcher"));
        }
        if self.is_memory {
            self.finish();
        }
    }
}

fn task(fence: &Point) -> (Waker, Receiver<()>) {
    let (probe, woken) = Probe::new(fence, false);
    (Arc::new(probe).into(), woken)
}

fn park(completion: &Arc<Completion<Point>>, fence: &Point, group: Option<usize>) -> Receiver<()> {
    let (probe, dropped) = Probe::new(fence, true);
    let value = Box::new(probe);
    completion.release_at(fence, Some(Deferred { group, value }));
    dropped
}

#[test]
fn memory_is_dropped_after_its_fence_while_threads_come_and_go() {
    model(|completion| {
        let first = Point::first_of(0);
        first.pass();
        let dropped = [&first, &first.next()].map(|fence| park(completion, fence, None));
        first.next().pass();
        dropped.iter().for_each(|dropped| dropped.recv().unwrap());
    });
}

#[test]
fn a_waker_that_is_replaced_loses_no_wake_up() {
    model(|completion| {
        let fence = Point::first_of(0);
        let waiter = completion.wake_at(&fence, Waker::noop().clone()).unwrap();
        fence.pass();
        let (probe, woken) = Probe::new(&fence, false);
        let probe = Arc::new(probe);
        if waiter.set_waker(Some(Arc::clone(&probe).into())) {
            woken.recv().unwrap();
        } else {
            // Kept, it would go with the waiter, of which the watcher may hold the last.
            assert_eq!(Arc::strong_count(&probe), 1);
        }
    });
}

#[test]
fn a_fault_ends_every_duty() {
    model(|completion| {
        let fence = Point::first_of(0);
        let dropped = park(completion, &fence, None);
        let (waker, woken) = task(&fence.next());
        let _waiter = completion.wake_at(&fence.next(), waker);
        fence.reach(FAULTED);
        woken.recv().unwrap();
        dropped.recv().unwrap();
    });
}

#[test]
fn a_stuck_stream_delays_no_other() {
    model(|completion| {
        let (stuck, quick) = (Point::first_of(0), Point::first_of(1));
        let dropped = park(completion, &stuck, None);
        let (waker, woken) = task(&quick);
        quick.pass();
        let _waiter = completion.wake_at(&quick, waker);
        woken.recv().unwrap();
        stuck.pass();
        dropped.recv().unwrap();
    });
}

#[test]
fn reclaiming_returns_only_once_finished_memory_is_gone() {
    for group in [None, Some(1)] {
        model(move |completion| {
            let fence = Point::first_of(0);
            let dropped = park(completion, &fence, group);
            fence.pass();
            completion.reclaim(group);
            dropped.try_recv().unwrap();
        });
    }
}

#[test]
fn without_threads_a_pool_reclaims_its_own_memory_alone() {
    model(|completion| {
        let fence = Point {
            may_spawn: false,
            ..Point::first_of(0)
        };
        assert!(completion.wake_at(&fence, Waker::noop().clone()).is_none());
        let [ours, theirs] = [1, 2].map(|group| park(completion, &fence, Some(group)));
        fence.pass();
        completion.reclaim(Some(1));
        assert!(ours.try_recv().is_ok() && theirs.try_recv().is_err());
        completion.reclaim(None);
        theirs.try_recv().unwrap();
    });
}

#[test]
fn a_cancelled_wait_is_forgotten_and_costs_no_other_its_wake_up() {
    model(|completion| {
        let (stuck, quick) = (Point::first_of(0), Point::first_of(1));
        let (waker, woken) = task(&quick);
        let _waiter = completion.wake_at(&quick, waker);
        let cancelled =
            [&stuck, &quick].map(|fence| completion.wake_at(fence, Waker::noop().clone()).unwrap());
        quick.pass();
        // The stuck stream never passes, so the watcher ends only if its duty is gone.
        cancelled
            .into_iter()
            .for_each(|waiter| completion.cancel(waiter));
        woken.recv().unwrap();
    });
}

/// Runs a closure when it is dropped.
struct Call<F: Fn()>(F);

impl<F: Fn()> Drop for Call<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

struct Alarm(Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.send(()).unwrap();
    }
}

#[test]
fn a_dependant_starts_the_releaser_that_failed_to() {
    model(|completion| {
        let fence = Point::first_of(0);
        fence.pass();
        let (probe, dropped) = Probe::new(&fence, true);
        let (theirs, (alarm, woken)) = (Arc::clone(completion), channel());
        let parker = thread::spawn(move || {
            let (group, value) = (None, Box::new(probe));
            theirs.release_unfenced(Deferred { group, value }, &|| false);
        });
        assert!(completion.depend(0, Arc::new(Alarm(alarm)).into(), &|| true));
        parker.join().unwrap();
        if woken.try_recv().is_ok() {
            assert!(completion.depend(0, Waker::noop().clone(), &|| true));
        }
        dropped.recv().unwrap();
    });
}

#[test]
fn a_dependant_hears_that_the_watcher_failed_to_start() {
    model(|completion| {
        let fence = Point {
            may_spawn: false,
            ..Point::first_of(0)
        };
        let (alarm, woken) = channel();
        assert!(completion.depend(0, Arc::new(Alarm(alarm)).into(), &|| false));
        let dropped = park(completion, &fence, Some(1));
        woken.try_recv().unwrap();
        assert!(!completion.depend(0, Waker::noop().clone(), &|| false));
        fence.pass();
        completion.reclaim(None);
        dropped.try_recv().unwrap();
    });
}

#[test]
fn a_destructor_that_depends_on_a_later_load_is_served() {
    model(|completion| {
        let fence = Point::first_of(0);
        fence.pass();
        let ((probe, dropped), (done, served)) = (Probe::new(&fence, true), channel());
        let theirs = Arc::clone(completion);
        let waits = Call(move || {
            assert!(theirs.depend(0, Waker::noop().clone(), &|| true));
            dropped.recv().unwrap();
            done.send(()).unwrap();
        });
        for value in [
            Box::new(waits) as Box<dyn std::any::Any + Send>,
            Box::new(probe),
        ] {
            completion.release_unfenced(Deferred { group: None, value }, &|| true);
        }
        served.recv().unwrap();
    });
}
