//! A range of a slab that is on loan from its pool.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::arena::Span;
use super::core::PoolCore;

/// It has no `Drop`. Whoever has one discards it, or its range stays taken.
pub(super) struct Block {
    pub pool: Arc<PoolCore>,
    pub span: Span,
    /// Its elements may leave padding or pointers behind.
    pub needs_scrub: bool,
    pub parked: bool,
}

impl Block {
    pub fn new(pool: &Arc<PoolCore>, span: Span) -> Box<Self> {
        Box::new(Self {
            pool: Arc::clone(pool),
            span,
            needs_scrub: false,
            parked: false,
        })
    }

    pub fn give_back(&self) {
        let mut state = self.pool.lock();
        if self.parked {
            state.parked -= self.span.bytes;
        }
        state.arena.give_back(self.span);
        self.pool.settle(state);
    }
}
