//! The memory of a buffer that was split, which goes back with its last part.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{PoolId, Release};
use crate::error::Error;
use crate::sync::unpoisoned;

struct Whole {
    /// Locked once at most, so a forked child never waits for it.
    memory: Mutex<Box<dyn Release>>,
    pool: Option<PoolId>,
    bytes: usize,
    /// The parts that are neither dropped nor parked.
    in_use: AtomicUsize,
}

/// One part's share in the memory.
pub(super) struct Share {
    whole: Arc<Whole>,
    in_use: bool,
}

impl Share {
    /// `count` shares, at least one, in memory of `bytes`.
    pub fn split(
        memory: Box<dyn Release>,
        bytes: usize,
        count: usize,
    ) -> impl Iterator<Item = Box<dyn Release>> {
        let whole = Arc::new(Whole {
            pool: memory.pool(),
            memory: Mutex::new(memory),
            bytes,
            in_use: AtomicUsize::new(count),
        });
        let in_use = true;
        std::iter::repeat_n(whole, count).map(move |whole| Box::new(Self { whole, in_use }) as _)
    }

    /// Gives the memory and its size, if this was the last share.
    fn leave(mut self) -> Option<(Box<dyn Release>, usize)> {
        if Arc::strong_count(&self.whole) > 1 {
            self.parked();
        }
        let whole = Arc::into_inner(self.whole)?;
        Some((unpoisoned(whole.memory.into_inner()), whole.bytes))
    }
}

impl Release for Share {
    fn release(self: Box<Self>) -> Result<(), (Box<dyn Release>, Error)> {
        let Some((memory, bytes)) = self.leave() else {
            return Ok(());
        };
        memory.release().map_err(|(memory, error)| {
            let again = Self::split(memory, bytes, 1).next();
            (again.expect("one share was asked for"), error)
        })
    }

    fn discard(self: Box<Self>) {
        if let Some((memory, _)) = self.leave() {
            memory.discard();
        }
    }

    fn pool(&self) -> Option<PoolId> {
        self.whole.pool
    }

    /// The whole is parked once nothing but streams holds it back.
    fn parked(&mut self) {
        if std::mem::take(&mut self.in_use) && self.whole.in_use.fetch_sub(1, Ordering::AcqRel) == 1
        {
            unpoisoned(self.whole.memory.lock()).parked();
        }
    }

    fn whole_bytes(&self) -> Option<usize> {
        Some(self.whole.bytes)
    }
}
