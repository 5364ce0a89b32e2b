//! The workers of one queue: starting, waking and resting them.
#![forbid(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

use super::placement::{Cpus, MemoryPolicy};
use super::queue::TaskQueue;
use super::{Help, is_forked, micros};
use crate::os::{THREAD_LIMIT, background};
use crate::runtime::OsCalls;
use crate::sync::unpoisoned;

/// How long workers sleep before they end: those of a crew that is kept, and those of any other.
const LINGER_KEPT: Duration = Duration::from_secs(60);
const LINGER: Duration = Duration::from_millis(200);

// Other times are in microseconds.

/// How long an idle worker stays awake, to bridge the end of one copy and the start of the next.
/// It takes the longer time after a short sleep. PyTorch moves a model with such pauses between its
/// tensors, and waking the workers for each took a fifth of the time.
const PATIENCE: Range<u64> = 200..1000;

/// A worker yields after this long, with no task in hand. Otherwise the scheduler would take a
/// busy CPU away at the end of a time slice, and the leader would wait for the task that it holds.
const TURN: u64 = 1000;

/// It yields sooner while it has nothing to do, in case it is on the leader's CPU.
const IDLE_TURN: u64 = 50;

/// A yield that takes this long shows that another thread wants the CPU.
const CROWDED: u64 = 700;

/// The worker is then left out of short jobs, and for longer each time that it happens again.
const REST: Range<u64> = 2_000..1_000_000;

const ABSENT: u8 = 0;
const ASLEEP: u8 = 1;
const AWAKE: u8 = 2;

#[derive(Default)]
struct Worker {
    state: AtomicU8,
    thread: Mutex<Option<Thread>>,
    /// Until then its CPU is taken to be somebody else's, in [`micros`].
    rests_until: AtomicU64,
}

/// It serves one job at a time, so a job that blocks its workers blocks nobody else's.
pub(super) struct Crew {
    pub queue: TaskQueue,
    pub placement: (Cpus, MemoryPolicy),
    /// Enough for any job. Only those that a job has wanted have threads.
    workers: Box<[Worker]>,
    /// Whether the next job is likely to get this crew, so that its workers should stay.
    kept: AtomicBool,
    /// Workers from this index on take no tasks.
    wanted: AtomicUsize,
    /// Whether resting workers are wanted too, as they are for a long job.
    urgent: AtomicBool,
    /// Workers that are looking for tasks or running them.
    pub present: AtomicUsize,
    /// When a task was last posted, in [`micros`].
    pub last_post: AtomicU64,
}

impl Crew {
    pub fn new(placement: (Cpus, MemoryPolicy)) -> Self {
        Self {
            queue: TaskQueue::new(),
            placement,
            workers: (1..THREAD_LIMIT).map(|_| Worker::default()).collect(),
            kept: AtomicBool::new(false),
            wanted: AtomicUsize::new(0),
            urgent: AtomicBool::new(false),
            present: AtomicUsize::new(0),
            last_post: AtomicU64::new(0),
        }
    }

    pub fn keep(&self) {
        self.kept.store(true, Ordering::Relaxed);
    }

    /// Undoes [`keep`](Self::keep), also for workers that are asleep.
    pub fn let_go(&self) {
        if self.kept.swap(false, Ordering::Relaxed) {
            self.workers.iter().for_each(Worker::unpark);
        }
    }

    /// Sets which workers are wanted, for a job whose share of the CPUs allows it `most`.
    pub fn call(&self, mut most: usize, help: &Help) {
        let now = micros();
        let rested = self.workers[..most].iter().filter(|w| w.is_rested(now));
        if help.long && rested.count() <= help.crowded_workers {
            most = most.min(help.crowded_workers);
        }
        self.wanted.store(most, Ordering::Relaxed);
        self.urgent.store(help.long, Ordering::Relaxed);
    }

    /// The workers that are wanted and not resting.
    fn on_call(&self) -> impl Iterator<Item = (usize, &Worker)> {
        let (now, urgent) = (micros(), self.urgent.load(Ordering::Relaxed));
        let wanted = self.workers[..self.wanted.load(Ordering::Relaxed)].iter();
        wanted
            .enumerate()
            .filter(move |(_, worker)| urgent || worker.is_rested(now))
    }

    pub fn count_on_call(&self) -> usize {
        self.on_call().count()
    }

    pub fn count_rested(&self) -> usize {
        let now = micros();
        self.on_call().filter(|(_, w)| w.is_rested(now)).count()
    }

    /// Starts the workers that are on call and do not exist. Only a leader does this, since they
    /// take on its NUMA policy. Returns `false` if the system refuses one.
    pub fn start(self: &Arc<Self>, runtime: &dyn OsCalls) -> bool {
        let (cpus, _) = &self.placement;
        self.on_call().all(|(index, worker)| {
            if !worker.change(ABSENT, AWAKE) {
                return true;
            }
            let crew = Arc::clone(self);
            match background::spawn(runtime, "cuda-pinned-work", move || crew.serve(index)) {
                Ok(thread) => cpus.bind(&thread),
                Err(_) => worker.state.store(ABSENT, Ordering::SeqCst),
            }
            worker.state.load(Ordering::SeqCst) != ABSENT
        })
    }

    /// Having the workers wake each other measured no faster.
    pub fn wake(&self) {
        for (_, worker) in self.on_call().filter(|(_, w)| w.change(ASLEEP, AWAKE)) {
            worker.unpark();
        }
    }

    fn serve(&self, index: usize) {
        let worker = &self.workers[index];
        *unpoisoned(worker.thread.lock()) = Some(thread::current());
        let (mut rest, mut patience) = (0, PATIENCE.start);
        loop {
            let last_task = self.work(index, patience, &mut rest);
            if is_forked() || !worker.sleep(&self.kept) {
                return;
            }
            patience = patience_after(micros() - last_task);
        }
    }

    /// Takes tasks until none has come for a while, and says when the last ended. `rest` is how
    /// long it last rested.
    fn work(&self, index: usize, patience: u64, rest: &mut u64) -> u64 {
        // A task may have forked, and the other tasks are the parent's to run.
        let is_wanted = || index < self.wanted.load(Ordering::Relaxed) && !is_forked();
        let mut last_task = micros();
        loop {
            self.present.fetch_add(1, Ordering::Relaxed);
            let began = micros();
            let mut now = began;
            while now - began < TURN && now - last_task.max(began) < IDLE_TURN {
                let worked = self.queue.run_one(is_wanted);
                now = micros();
                if worked {
                    last_task = now;
                } else {
                    (0..8).for_each(|_| std::hint::spin_loop());
                }
            }
            self.present.fetch_sub(1, Ordering::Relaxed);
            if now - last_task > patience {
                return last_task;
            }
            thread::yield_now();
            let back = micros();
            if back - now > CROWDED {
                let rests_until = &self.workers[index].rests_until;
                let is_again = now < rests_until.load(Ordering::Relaxed) + REST.end / 4;
                *rest = if is_again { *rest * 8 } else { 0 }.clamp(REST.start, REST.end);
                rests_until.store(back + *rest, Ordering::Relaxed);
                if !self.urgent.load(Ordering::Relaxed) {
                    return last_task;
                }
                last_task = back;
            }
        }
    }
}

/// A pause that is a little too long does not end the patience, since the next may be shorter.
fn patience_after(pause: u64) -> u64 {
    match pause < 2 * PATIENCE.end {
        true => PATIENCE.end,
        false => PATIENCE.start,
    }
}

impl Worker {
    fn is_rested(&self, now: u64) -> bool {
        self.rests_until.load(Ordering::Relaxed) <= now
    }

    fn unpark(&self) {
        let thread = unpoisoned(self.thread.lock()).clone();
        thread.inspect(Thread::unpark);
    }

    fn change(&self, from: u8, to: u8) -> bool {
        let exchange =
            || (self.state).compare_exchange(from, to, Ordering::SeqCst, Ordering::SeqCst);
        self.state.load(Ordering::Relaxed) == from && exchange().is_ok()
    }

    /// Returns `false` if nobody has woken it in time, and it is to end. A task that is
    /// posted just before this is left to the leader, or to the next wake-up.
    fn sleep(&self, kept: &AtomicBool) -> bool {
        let since = micros();
        self.state.store(ASLEEP, Ordering::SeqCst);
        while self.state.load(Ordering::SeqCst) == ASLEEP {
            let linger = if kept.load(Ordering::Relaxed) {
                LINGER_KEPT
            } else {
                LINGER
            };
            match linger.checked_sub(Duration::from_micros(micros() - since)) {
                Some(left) => thread::park_timeout(left),
                None if self.change(ASLEEP, ABSENT) => return false,
                None => {}
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 15 workers a job gets while the first `resting` of them rest.
    fn called(resting: usize, long: bool, crowded_workers: usize) -> usize {
        let crew = Crew::new(Default::default());
        for worker in &crew.workers[..resting] {
            worker.rests_until.store(u64::MAX, Ordering::Relaxed);
        }
        let help = Help {
            workers: 15,
            cpus: Cpus::default(),
            long,
            crowded_workers,
        };
        crew.call(15, &help);
        crew.count_on_call()
    }

    #[test]
    fn a_long_job_keeps_to_its_crowded_limit_once_few_workers_are_rested() {
        assert_eq!([0, 7, 8, 15].map(|n| called(n, true, 7)), [15, 15, 7, 7]);
        assert_eq!(called(15, true, usize::MAX), 15);
    }

    #[test]
    fn a_short_job_gets_every_rested_worker_and_no_other() {
        assert_eq!([0, 8, 15].map(|n| called(n, false, 7)), [15, 7, 0]);
    }
}
