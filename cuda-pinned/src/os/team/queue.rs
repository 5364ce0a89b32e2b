//! The tasks that a job's leader posts, and that it and its workers take without a lock.
//!
//! A thread holds nothing of a job but the one task that it is running. So a worker that sleeps,
//! yields or is preempted between tasks makes nobody wait.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};

use crate::sync::{contain, unpoisoned};

/// The most tasks that can be unfinished at a time.
pub(super) const CAPACITY: usize = 1024;

pub(super) type Panic = Box<dyn Any + Send>;

/// Tasks that differ only in their number.
pub(super) struct TaskGroup<'a> {
    /// The queue's number for task 0.
    pub first: usize,
    left: AtomicUsize,
    work: Box<dyn Fn(usize) + Send + Sync + 'a>,
    panic: Mutex<Option<Panic>>,
}

impl<'a> TaskGroup<'a> {
    pub fn new(first: usize, count: usize, work: impl Fn(usize) + Send + Sync + 'a) -> Self {
        Self {
            first,
            left: AtomicUsize::new(count),
            work: Box::new(work),
            panic: Mutex::new(None),
        }
    }

    pub fn is_done(&self) -> bool {
        self.left.load(Ordering::Acquire) == 0
    }

    /// The earliest panic of a task.
    pub fn take_panic(&self) -> Option<Panic> {
        unpoisoned(self.panic.lock()).take()
    }

    fn run(&self, number: usize) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| (self.work)(number - self.first))) {
            let mut kept = unpoisoned(self.panic.lock());
            if kept.is_none() {
                *kept = Some(panic);
            } else {
                drop(kept);
                contain(|| drop(panic));
            }
        }
    }
}

/// Keeps a counter that many threads write off the cache lines of its neighbours.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// The counters run on from job to job, so a late worker cannot mistake one job for another.
pub(super) struct TaskQueue {
    posted: Counter,
    taken: Counter,
    batches: Box<[AtomicPtr<TaskGroup<'static>>]>,
}

impl TaskQueue {
    pub fn new() -> Self {
        Self {
            posted: Counter::default(),
            taken: Counter::default(),
            batches: (0..CAPACITY).map(|_| AtomicPtr::default()).collect(),
        }
    }

    pub fn posted(&self) -> usize {
        self.posted.0.load(Ordering::Acquire)
    }

    pub fn taken(&self) -> usize {
        self.taken.0.load(Ordering::Relaxed)
    }

    /// # Safety
    /// One thread posts. `batch` is new, its `first` is [`posted`](Self::posted), and it stays
    /// where it is, with all that it borrows, until it is done. No more than [`CAPACITY`] tasks
    /// then lie between the oldest unfinished one and the newest.
    pub unsafe fn post(&self, batch: &TaskGroup<'_>) {
        let end = batch.first + batch.left.load(Ordering::Relaxed);
        for number in batch.first..end {
            let erased = ptr::from_ref(batch).cast_mut().cast();
            self.batches[number % CAPACITY].store(erased, Ordering::Relaxed);
        }
        self.posted.0.store(end, Ordering::Release);
    }

    /// Runs the oldest task, if there is one and `may_take` agrees, which is asked once that task
    /// has been seen.
    pub fn run_one(&self, may_take: impl Fn() -> bool) -> bool {
        self.take(may_take, |batch, number| batch.run(number))
    }

    /// Counts every task that nobody has begun as done.
    pub fn cancel(&self) {
        while self.take(|| true, |_, _| {}) {}
    }

    fn take(&self, may_take: impl Fn() -> bool, run: impl FnOnce(&TaskGroup<'_>, usize)) -> bool {
        let claim = |taken| (taken < self.posted() && may_take()).then_some(taken + 1);
        let taken = &self.taken.0;
        let Ok(number) = taken.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim) else {
            return false;
        };
        let batch = self.batches[number % CAPACITY].load(Ordering::Relaxed);
        // SAFETY: the task is posted, and is this thread's alone. So its batch is not done, and by
        // the promise of `post` is alive and still in its place, until the count below falls.
        unsafe {
            run(&*batch, number);
            (*batch).left.fetch_sub(1, Ordering::Release);
        }
        true
    }
}
