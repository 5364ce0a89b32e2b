//! The memory of a buffer that was split, which goes back with its last part.
#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::{Owner, PoolId, Release, Token};
use crate::error::Error;
use crate::os::backoff::patiently;
use crate::sync::unpoisoned;

struct Whole {
    /// Never waited for long, since a forked child may find it locked for good.
    memory: Mutex<Box<dyn Release>>,
    pool: Option<PoolId>,
    /// The parts that are neither dropped nor parked.
    in_use: AtomicUsize,
}

/// One part's share in the memory.
pub(super) struct Share {
    whole: Arc<Whole>,
    in_use: bool,
}

impl Share {
    /// `count` shares, at least one.
    pub fn split(memory: Box<dyn Release>, count: usize) -> impl Iterator<Item = Box<dyn Release>> {
        let whole = Arc::new(Whole {
            pool: memory.pool(Token(())),
            memory: Mutex::new(memory),
            in_use: AtomicUsize::new(count),
        });
        let in_use = true;
        std::iter::repeat_n(whole, count).map(move |whole| Box::new(Self { whole, in_use }) as _)
    }

    /// Gives the memory, if this was the last share.
    fn leave(mut self) -> Option<Box<dyn Release>> {
        if Arc::strong_count(&self.whole) > 1 {
            self.park(Token(()));
        }
        let whole = Arc::into_inner(self.whole)?;
        Some(unpoisoned(whole.memory.into_inner()))
    }
}

impl Release for Share {
    fn release(self: Box<Self>) -> Result<(), (Box<dyn Release>, Error)> {
        let Some(memory) = self.leave() else {
            return Ok(());
        };
        memory.release().map_err(|(memory, error)| {
            let again = Self::split(memory, 1).next();
            (again.expect("one share was asked for"), error)
        })
    }

    fn discard(self: Box<Self>) {
        if let Some(memory) = self.leave() {
            memory.discard();
        }
    }
}

impl Owner for Share {
    fn leak(&self, token: Token) -> usize {
        patiently(|| self.whole.memory.try_lock()).map_or(0, |memory| memory.leak(token))
    }

    fn pool(&self, _: Token) -> Option<PoolId> {
        self.whole.pool
    }

    /// The whole is parked once nothing but streams holds it back.
    fn park(&mut self, token: Token) {
        if std::mem::take(&mut self.in_use)
            && self.whole.in_use.fetch_sub(1, Ordering::AcqRel) == 1
            && let Some(mut memory) = patiently(|| self.whole.memory.try_lock())
        {
            memory.park(token);
        }
    }
}
