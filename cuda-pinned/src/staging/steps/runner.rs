//! The threads that do jobs' steps: for each device, one for uploads and one for downloads.
//!
//! One is enough to keep the link busy, since a step shares its copying out among the workers.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::STEP;
use super::job::{Queued, Turn};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::os::background;
use crate::os::process::unless_exiting;
use crate::os::team::Cpus;
use crate::runtime::Direction;
use crate::staging::owned::OwnedCopy;
use crate::staging::pipeline::MANY_PIECES;
use crate::sync::unpoisoned;
use crate::transfer::Stream;

/// How long an idle runner waits for more before it ends.
const LINGER: Duration = Duration::from_millis(200);

/// The most jobs in one round, so that the earliest does not wait long for the others. More would
/// go by the gather kernel, and loading that can wait for every kernel that is running.
const MOST_JOBS: usize = MANY_PIECES - 1;

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Arc<dyn Queued>>,
    has_thread: bool,
}

#[derive(Default)]
pub(super) struct Runner {
    queue: Mutex<Queue>,
    added: Condvar,
}

#[derive(Default)]
struct Runners {
    up: Arc<Runner>,
    down: Arc<Runner>,
}

impl Runner {
    /// Queues `job`, or ends it if the system refuses a thread.
    pub fn add(device: &Device, direction: Direction, job: Arc<dyn Queued>) {
        let runners = device.extension::<Runners>();
        let runner = match direction {
            Direction::Up => &runners.up,
            Direction::Down => &runners.down,
        };
        let mut queue = unpoisoned(runner.queue.lock());
        if !queue.has_thread {
            let (runner, its_device) = (Arc::clone(runner), device.clone());
            let run = move || background::run(|| runner.run(&its_device));
            match background::spawn(device.runtime(), "cuda-pinned-copy", run) {
                // It serves every thread, whichever one core this one may be bound to.
                Ok(thread) => Cpus::for_threads(usize::MAX).bind(&thread),
                Err(error) => {
                    drop(queue);
                    let error = Error::from_io("pthread_create", error);
                    job.begin_turn().map(|turn| turn.finish(Err(error), false));
                    return;
                }
            }
            queue.has_thread = true;
        }
        queue.jobs.push_back(job);
        drop(queue);
        runner.added.notify_one();
    }

    fn run(&self, device: &Device) {
        let (mut stream, mut again) = (None, Vec::new());
        while let Some(mut turns) = self.next_round(again, stream.as_ref()) {
            let round = || match &mut stream {
                Some(stream) => finish(&mut turns, Ok(stream)),
                none => finish(
                    &mut turns,
                    Stream::new(device).map(|new| &*none.insert(new)),
                ),
            };
            let refusal = || Error::new(ErrorKind::Cancelled, "the process is exiting");
            again = unless_exiting(round).unwrap_or_else(|| finish(&mut turns, Err(refusal())));
        }
        if unless_exiting(|| drop(stream.take())).is_none() {
            std::mem::forget(stream);
        }
    }

    /// Puts `again` behind the others, and takes about a step's worth of jobs. `None` if none has
    /// come for a while, and the thread is to end.
    fn next_round(
        &self,
        again: Vec<Arc<dyn Queued>>,
        stream: Option<&Stream>,
    ) -> Option<Vec<Box<dyn Turn>>> {
        let mut queue = unpoisoned(self.queue.lock());
        queue.jobs.extend(again);
        let is_empty = |queue: &mut Queue| queue.jobs.is_empty();
        let (mut queue, _) = unpoisoned(self.added.wait_timeout_while(queue, LINGER, is_empty));
        if let Some(stream) = stream.filter(|_| queue.jobs.is_empty()) {
            // The next thread has another stream, which could overtake a cancelled job's copies.
            drop(queue);
            unless_exiting(|| stream.drain());
            queue = unpoisoned(self.queue.lock());
        }
        if queue.jobs.is_empty() {
            queue.has_thread = false;
            return None;
        }
        drop(queue);
        let (mut turns, mut bytes) = (Vec::new(), 0);
        let pop = || unpoisoned(self.queue.lock()).jobs.pop_front();
        while bytes < STEP
            && turns.len() < MOST_JOBS
            && let Some(job) = pop()
        {
            if let Some(turn) = job.begin_turn() {
                bytes += turn.short_copy().map_or(STEP, OwnedCopy::bytes);
                turns.push(turn);
            }
        }
        Some(turns)
    }
}

/// Gives the jobs that want another turn.
///
/// Short copies go as one job of the stager: one after another, those of 16 MiB reached 0.7 to 0.8
/// of that speed. If it fails, each tries by itself, and so gets an error of its own.
fn finish(turns: &mut Vec<Box<dyn Turn>>, stream: Result<&Stream>) -> Vec<Arc<dyn Queued>> {
    let copies = Vec::from_iter(turns.iter().map_while(|turn| turn.short_copy()));
    let made = (stream.as_ref()).map_or(0, |stream| OwnedCopy::make_together(&copies, stream));
    let finish = |(index, turn): (_, Box<dyn Turn>)| turn.finish(stream.clone(), index < made);
    turns.drain(..).enumerate().filter_map(finish).collect()
}
