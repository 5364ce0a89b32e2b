//! The process's worker threads, which last, and sleep when idle.
//!
//! A job is a function that does one small step if there is one. The thread that owns the job
//! takes steps too, so it finishes even if no worker ever comes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::Duration;

use super::backoff::Backoff;
use super::process::Generation;
use crate::runtime::Runtime;
use crate::sync::unpoisoned;

/// How long an idle worker stays awake. Waking one takes about as long.
const PATIENCE: Duration = Duration::from_micros(100);

/// Returns whether there was anything to do. It runs no user's code and does not panic.
pub(crate) type Step<'a> = dyn Fn() -> bool + Sync + 'a;

struct Job {
    step: *const Step<'static>,
    seats: usize,
    seated: AtomicUsize,
    /// Cleared by a worker that found nothing to do.
    wanted: AtomicBool,
    closed: AtomicBool,
}

// SAFETY: `step` points to a `Sync` closure, and is followed only while it lives; see `Crew::drop`.
unsafe impl Send for Job {}
// SAFETY: as for `Send`.
unsafe impl Sync for Job {}

#[derive(Default)]
struct Board {
    jobs: Vec<Arc<Job>>,
    workers: usize,
    asleep: usize,
}

struct Team {
    board: Mutex<Board>,
    wake: Condvar,
    /// Counts calls for help, so that awake workers see them without the lock.
    calls: AtomicUsize,
    generation: Generation,
}

static TEAM: LazyLock<Team> = LazyLock::new(|| Team {
    board: Mutex::default(),
    wake: Condvar::new(),
    calls: AtomicUsize::new(0),
    generation: Generation::current(),
});

impl Team {
    fn serve(&self) {
        loop {
            let board = unpoisoned(self.board.lock());
            let calls = self.calls.load(Ordering::Relaxed);
            let seated = |job: &&Arc<Job>| job.seated.load(Ordering::Relaxed);
            let open =
                |job: &&Arc<Job>| job.wanted.load(Ordering::Relaxed) && seated(job) < job.seats;
            if let Some(job) = board.jobs.iter().filter(open).min_by_key(seated).cloned() {
                job.seated.fetch_add(1, Ordering::Relaxed);
                drop(board);
                self.work(&job, calls);
                job.seated.fetch_sub(1, Ordering::Release);
            } else {
                drop(board);
                self.idle(calls);
            }
        }
    }

    /// Takes steps until the job ends or runs dry, or a new call may deserve this worker more.
    fn work(&self, job: &Job, calls: usize) {
        let mut backoff = Backoff::new();
        while !job.closed.load(Ordering::Relaxed) && self.calls.load(Ordering::Relaxed) == calls {
            // SAFETY: this worker is seated, and the job's owner waits for every seat to empty.
            if unsafe { (*job.step)() } {
                backoff = Backoff::new();
            } else if backoff.waited() > PATIENCE {
                return job.wanted.store(false, Ordering::Relaxed);
            } else {
                backoff.spin();
            }
        }
    }

    fn idle(&self, calls: usize) {
        let quiet = || self.calls.load(Ordering::Relaxed) == calls;
        let mut backoff = Backoff::new();
        while backoff.waited() < PATIENCE {
            if !quiet() {
                return;
            }
            backoff.spin();
        }
        let mut board = unpoisoned(self.board.lock());
        if quiet() {
            board.asleep += 1;
            unpoisoned(self.wake.wait(board)).asleep -= 1;
        }
    }
}

/// The workers that help with one job.
pub(crate) struct Crew<'a> {
    runtime: &'a dyn Runtime,
    job: Option<Arc<Job>>,
}

impl Crew<'_> {
    /// Says that there are steps to take. Cheap while the workers are there already.
    pub fn call(&self) {
        let Some(job) = &self.job else { return };
        if job.wanted.load(Ordering::Relaxed) {
            return;
        }
        let mut board = unpoisoned(TEAM.board.lock());
        job.wanted.store(true, Ordering::Relaxed);
        TEAM.calls.fetch_add(1, Ordering::Relaxed);
        let seats: usize = board.jobs.iter().map(|job| job.seats).sum();
        let (asleep, missing) = (
            board.asleep,
            seats.saturating_sub(board.workers - board.asleep),
        );
        let new = job.seats.saturating_sub(board.workers);
        board.workers += new;
        drop(board);
        if missing < asleep {
            (0..missing).for_each(|_| TEAM.wake.notify_one());
        } else if asleep > 0 {
            TEAM.wake.notify_all();
        }
        for _ in 0..new {
            let thread = std::thread::Builder::new().name("cuda-pinned-work".into());
            let allowed = self.runtime.before_os_call("pthread_create");
            if allowed
                .and_then(|()| thread.spawn(|| TEAM.serve()))
                .is_err()
            {
                unpoisoned(TEAM.board.lock()).workers -= 1;
            }
        }
    }
}

impl Drop for Crew<'_> {
    fn drop(&mut self) {
        let Some(job) = self.job.take().filter(|_| !TEAM.generation.has_forked()) else {
            return;
        };
        // Seats are taken under this lock, so none is taken after it.
        unpoisoned(TEAM.board.lock())
            .jobs
            .retain(|other| !Arc::ptr_eq(other, &job));
        job.closed.store(true, Ordering::Relaxed);
        let mut backoff = Backoff::new();
        while job.seated.load(Ordering::Acquire) > 0 {
            backoff.wait();
        }
    }
}

/// Runs `lead` on this thread, with up to `helpers` workers taking `step`s whenever it calls them.
/// Returns once every step that was begun has ended.
pub(crate) fn with_crew<R>(
    runtime: &dyn Runtime,
    helpers: usize,
    step: &Step<'_>,
    lead: impl FnOnce(&Crew<'_>) -> R,
) -> R {
    let job = (helpers > 0 && !TEAM.generation.has_forked()).then(|| {
        // SAFETY: only the lifetime changes. The crew below is dropped before `step` is, on
        // unwinding too, and `lead` cannot take it away.
        let step = unsafe { std::mem::transmute::<&Step<'_>, *const Step<'static>>(step) };
        let job = Arc::new(Job {
            step,
            seats: helpers,
            seated: AtomicUsize::new(0),
            wanted: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        unpoisoned(TEAM.board.lock()).jobs.push(Arc::clone(&job));
        job
    });
    lead(&Crew { runtime, job })
}

/// Calls `work` once for each index below `count`, on up to `threads` threads.
pub(crate) fn for_each(
    runtime: &dyn Runtime,
    count: usize,
    threads: usize,
    work: impl Fn(usize) + Sync,
) {
    let next = AtomicUsize::new(0);
    let step = || {
        let claim = |index: usize| (index < count).then_some(index + 1);
        next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim)
            .map(&work)
            .is_ok()
    };
    with_crew(
        runtime,
        threads.min(count).saturating_sub(1),
        &step,
        |crew| {
            crew.call();
            while step() {}
        },
    );
}
