//! The threads that do jobs' steps: for each device, one for uploads and one for downloads.
//!
//! One is enough to keep the link busy, since a step shares its copying out among the workers.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::job::Queued;
use crate::device::Device;
use crate::error::{Error, ErrorKind};
use crate::os::background;
use crate::os::process::unless_exiting;
use crate::os::team::Cpus;
use crate::runtime::Direction;
use crate::sync::unpoisoned;
use crate::transfer::Stream;

/// How long an idle runner waits for more before it ends.
const LINGER: Duration = Duration::from_millis(200);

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
                    job.take_turn(Err(Error::from_io("pthread_create", error)));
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
        let (mut stream, mut again) = (None, None);
        while let Some(job) = self.next(again.take()) {
            let turn = || match &mut stream {
                Some(stream) => job.take_turn(Ok(stream)),
                none => job.take_turn(Stream::new(device).map(|new| &*none.insert(new))),
            };
            let refusal = || Error::new(ErrorKind::Cancelled, "the process is exiting");
            if unless_exiting(turn).unwrap_or_else(|| job.take_turn(Err(refusal()))) {
                again = Some(job);
            }
        }
        if unless_exiting(|| drop(stream.take())).is_none() {
            std::mem::forget(stream);
        }
    }

    /// Puts `again` behind the others. `None` if none has come for a while, and the thread is to end.
    fn next(&self, again: Option<Arc<dyn Queued>>) -> Option<Arc<dyn Queued>> {
        let mut queue = unpoisoned(self.queue.lock());
        queue.jobs.extend(again);
        let is_empty = |queue: &mut Queue| queue.jobs.is_empty();
        let (mut queue, _) = unpoisoned(self.added.wait_timeout_while(queue, LINGER, is_empty));
        queue.has_thread = !queue.jobs.is_empty();
        queue.jobs.pop_front()
    }
}
