//! Worker threads.
//!
//! The thread that owns a job, its leader, borrows a [`Crew`] for it and posts tasks to that
//! crew's [`TaskQueue`](queue::TaskQueue). It can run every task itself, so the job ends even if no
//! worker ever comes. Crews are kept between jobs, and their workers sleep.

mod crew;
mod placement;
mod queue;

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem;
use std::panic::resume_unwind;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crew::Crew;
pub(crate) use placement::Cpus;
use placement::MemoryPolicy;
use queue::{CAPACITY, TaskGroup};

use super::Lazy;
use super::backoff::Backoff;
use super::process::Generation;
use crate::runtime::OsCalls;
use crate::sync::{contain, unpoisoned};

/// The most tasks in one batch.
pub(crate) const MOST_TASKS: usize = CAPACITY / 4;

/// A job that has posted within this many microseconds has a claim to a share of the CPUs.
const ACTIVE: u64 = 2000;

/// With this many workers present the leader takes no tasks, unless they have taken none for
/// [`STUCK`] microseconds.
const ENOUGH: usize = 6;
const STUCK: u64 = 100;

/// Microseconds since some moment in the past.
fn micros() -> u64 {
    crews().began.elapsed().as_micros() as u64
}

struct Listed {
    crew: Arc<Crew>,
    /// Whether a job has it.
    lent: bool,
}

struct Crews {
    all: Mutex<Vec<Listed>>,
    began: Instant,
}

fn crews() -> &'static Crews {
    let (_, crews) = inherited_crews();
    crews
}

/// The crews, and the process that their workers are in.
fn inherited_crews() -> &'static (Generation, Crews) {
    static CREWS: Lazy<Crews> = Lazy::new();
    CREWS.inherited(|| Crews {
        all: Mutex::default(),
        began: Instant::now(),
    })
}

/// A child has none of the workers, and their locks may be held there for ever.
fn is_forked() -> bool {
    let (process, _) = inherited_crews();
    process.has_forked()
}

impl Crews {
    fn borrow(&self, help: &Help) -> Arc<Crew> {
        let placement = (help.cpus, MemoryPolicy::of_this_thread());
        let mut all = unpoisoned(self.all.lock());
        let suits = |one: &Listed| one.crew.placement == placement;
        let found = all.iter().position(|one| !one.lent && suits(one));
        let index = found.unwrap_or_else(|| {
            // Only this list still knows a crew whose workers have all ended.
            all.retain(|one| Arc::strong_count(&one.crew) > 1);
            // Those that are idle are in other places, and would pile up as jobs move on.
            let idle = all.iter().filter(|one| !one.lent);
            idle.for_each(|one| one.crew.let_go());
            let crew = Arc::new(Crew::new(placement));
            all.push(Listed { crew, lent: false });
            all.len() - 1
        });
        if !all[..index].iter().any(suits) {
            all[index].crew.keep();
        }
        all[index].lent = true;
        Arc::clone(&all[index].crew)
    }

    fn give_back(&self, crew: &Arc<Crew>) {
        let mut all = unpoisoned(self.all.lock());
        for one in all.iter_mut().filter(|one| Arc::ptr_eq(&one.crew, crew)) {
            one.lent = false;
        }
    }

    /// How many jobs besides that of `crew` are at work. One that is blocked posts nothing.
    fn others_active(&self, crew: &Arc<Crew>, now: u64) -> usize {
        let all = unpoisoned(self.all.lock());
        let others = all
            .iter()
            .filter(|one| one.lent && !Arc::ptr_eq(&one.crew, crew));
        let active = others.filter(|one| now < one.crew.last_post.load(Relaxed) + ACTIVE);
        active.count()
    }
}

/// The help that a job asks for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Help {
    /// The most workers, the leader not counted.
    pub workers: usize,
    pub cpus: Cpus,
    /// Whether the job is long enough to gain from workers that have to share their CPUs.
    pub long: bool,
    /// A long job keeps to this many workers, unless more than that have CPUs to themselves.
    pub crowded_workers: usize,
}

/// The place of a batch among those of its job.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct TaskGroupId(usize);

/// A job's tasks, as its leader sees them. They may borrow for `'env`.
pub(crate) struct Team<'env> {
    runtime: &'env dyn OsCalls,
    help: Help,
    /// `None` if the leader is alone, and runs each task as it posts it.
    crew: Option<Arc<Crew>>,
    /// Shared only so that they stay where they are while workers point at them.
    open: VecDeque<Arc<TaskGroup<'env>>>,
    retired: usize,
    /// When to work out the job's share of the CPUs again.
    next_share: u64,
    may_start: bool,
    /// How many tasks had been taken when the leader last looked, and since when.
    seen_taken: usize,
    seen_since: u64,
    invariant: PhantomData<&'env mut &'env ()>,
}

/// Runs `lead` with a team. Tasks that nobody has begun when it ends are dropped, and the others
/// are waited for.
pub(crate) fn with_team<'env, R>(
    runtime: &'env dyn OsCalls,
    help: Help,
    lead: impl FnOnce(&mut Team<'env>) -> R,
) -> R {
    let helped = help.workers > 0 && !is_forked();
    let mut team = Team {
        runtime,
        help,
        crew: helped.then(|| crews().borrow(&help)),
        open: VecDeque::new(),
        retired: 0,
        next_share: 0,
        may_start: true,
        seen_taken: usize::MAX,
        seen_since: 0,
        invariant: PhantomData,
    };
    team.claim_share();
    lead(&mut team)
}

impl<'env> Team<'env> {
    /// Jobs at the same time divide the CPUs among them.
    fn claim_share(&mut self) {
        let Some(crew) = &self.crew else { return };
        let now = micros();
        crew.last_post.store(now, Relaxed);
        if now >= self.next_share && !is_forked() {
            let workers = self.help.workers;
            let threads = self.help.cpus.count().max(workers + 1);
            let share = threads / (crews().others_active(crew, now) + 1);
            crew.call(workers.min(share.saturating_sub(1)), &self.help);
            self.next_share = now + ACTIVE / 2;
        }
    }

    /// How many workers the job can count on now.
    pub fn workers(&self) -> usize {
        self.crew.as_deref().map_or(0, Crew::count_on_call)
    }

    /// How many of those seem to have a CPU to themselves.
    pub fn free_workers(&self) -> usize {
        self.crew.as_deref().map_or(0, Crew::count_rested)
    }

    /// Gets the workers ready for tasks that are about to come.
    pub fn wake(&mut self) {
        if let Some(crew) = &self.crew
            && !is_forked()
        {
            crew.wake();
            self.may_start = self.may_start && crew.start(self.runtime);
        }
    }

    /// Has `work` called for each number below `count`, which is at most [`MOST_TASKS`].
    ///
    /// # Panics
    /// Here or in a later call, if a task does.
    pub fn post(&mut self, count: usize, work: impl Fn(usize) + Send + Sync + 'env) -> TaskGroupId {
        assert!(count <= MOST_TASKS);
        let Some(first) = self.crew.as_ref().map(|crew| crew.queue.posted()) else {
            (0..count).for_each(work);
            return TaskGroupId::default();
        };
        while (self.open.front()).is_some_and(|oldest| first + count - oldest.first > CAPACITY) {
            self.finish(TaskGroupId(self.retired + 1));
        }
        self.claim_share();
        let batch = Arc::new(TaskGroup::new(first, count, work));
        self.open.push_back(Arc::clone(&batch));
        if let Some(crew) = &self.crew {
            // SAFETY: only this team has the crew, and the loop above has made room. The batch
            // leaves `open` only once it is done: `with_team` owns the team, whose drop waits.
            unsafe { crew.queue.post(&batch) };
        }
        self.wake();
        TaskGroupId(self.retired + self.open.len())
    }

    /// Whether that group is done. Earlier ones need not be.
    pub fn is_done(&mut self, id: TaskGroupId) -> bool {
        let is_done = |group: &TaskGroup<'_>| {
            let is_done = group.is_done();
            if is_done && let Some(panic) = group.take_panic() {
                resume_unwind(panic);
            }
            is_done
        };
        while self.retired < id.0 && is_done(&self.open[0]) {
            self.retired += 1;
            self.open.pop_front();
        }
        self.retired >= id.0 || is_done(&self.open[id.0 - self.retired - 1])
    }

    /// Runs tasks, and then waits, until that group and all before it are done.
    fn finish(&mut self, id: TaskGroupId) {
        let mut backoff = Backoff::new();
        while !self.is_done(id) || self.retired < id.0 {
            if !(self.crew.as_ref()).is_some_and(|crew| crew.queue.run_one(|| true)) {
                backoff.wait_in_place();
            }
        }
    }

    /// Runs one task, unless workers are seeing to them: a leader that is free to feed the GPU
    /// at once gains more than one more thread would.
    pub fn lend_a_hand(&mut self) -> bool {
        let Some(crew) = &self.crew else { return false };
        if crew.present.load(Relaxed) >= ENOUGH {
            let (taken, now) = (crew.queue.taken(), micros());
            if taken != self.seen_taken {
                (self.seen_taken, self.seen_since) = (taken, now);
            }
            if now - self.seen_since < STUCK {
                return false;
            }
        }
        crew.queue.run_one(|| true)
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        let Some(crew) = &self.crew else { return };
        if is_forked() {
            // The workers are gone, perhaps in the middle of a task.
            return mem::forget(mem::take(&mut self.open));
        }
        crew.queue.cancel();
        let mut backoff = Backoff::new();
        while !self.open.iter().all(|batch| batch.is_done()) {
            backoff.wait_in_place();
        }
        crews().give_back(crew);
        // A panic that nobody came to hear of has a user's destructor.
        self.open
            .drain(..)
            .for_each(|batch| contain(|| drop(batch)));
    }
}

/// Calls `work` once for each index below `count`, on up to `threads` threads.
pub(crate) fn for_each(
    runtime: &dyn OsCalls,
    count: usize,
    threads: usize,
    work: impl Fn(usize) + Sync,
) {
    let threads = threads.min(count);
    if threads <= 1 {
        return (0..count).for_each(work);
    }
    let help = Help {
        workers: threads - 1,
        cpus: Cpus::for_threads(threads),
        long: count >= 8 * threads,
        crowded_workers: usize::MAX,
    };
    let work = &work;
    with_team(runtime, help, |team| {
        let mut last = TaskGroupId::default();
        for first in (0..count).step_by(MOST_TASKS) {
            last = team.post(MOST_TASKS.min(count - first), move |n| work(first + n));
        }
        team.finish(last);
    });
}
