//! Waiting for something that cannot notify.
#![forbid(unsafe_code)]

use std::sync::{TryLockError, TryLockResult};
use std::time::{Duration, Instant};

/// A sleep overshoots by about 50 us, so shorter waits are better spent awake.
const AWAKE: Duration = Duration::from_micros(200);
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// Polls hard at the start, then sleeps for a sixteenth of the time waited so far.
pub(crate) struct Backoff {
    since: Option<Instant>,
    spins: u32,
}

impl Backoff {
    pub fn new() -> Self {
        Self {
            since: None,
            spins: 0,
        }
    }

    pub fn waited(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }

    /// How long to sleep now. Zero while it is too early for that.
    pub fn next_sleep(&mut self) -> Duration {
        let waited = self.waited();
        if waited < AWAKE {
            Duration::ZERO
        } else {
            (waited / 16).min(LONGEST_SLEEP)
        }
    }

    /// Waits a moment without sleeping. It yields, since the awaited thread may want this CPU.
    fn spin(&mut self) {
        self.spins = self.spins.wrapping_add(1);
        if self.spins.is_multiple_of(32) {
            std::thread::yield_now();
        } else {
            std::hint::spin_loop();
        }
    }

    /// As [`wait`](Self::wait), without yielding. On a busy machine a yield costs a whole time
    /// slice, which is longer than most copies.
    pub fn wait_in_place(&mut self) {
        match self.next_sleep() {
            Duration::ZERO => std::hint::spin_loop(),
            sleep => std::thread::sleep(sleep),
        }
    }

    pub fn wait(&mut self) {
        match self.next_sleep() {
            Duration::ZERO => self.spin(),
            sleep => std::thread::sleep(sleep),
        }
    }
}

/// A `fork` from a signal handler may find a lock held by its own thread. After this long it goes
/// on without that lock, and copies more than it had to.
const PATIENCE: Duration = Duration::from_secs(1);

/// Takes a lock, unless that needs more than [`PATIENCE`].
pub(crate) fn patiently<G>(try_lock: impl Fn() -> TryLockResult<G>) -> Option<G> {
    let mut backoff = Backoff::new();
    loop {
        match try_lock() {
            Ok(guard) => return Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => return Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) if backoff.waited() > PATIENCE => return None,
            Err(TryLockError::WouldBlock) => backoff.wait(),
        }
    }
}
