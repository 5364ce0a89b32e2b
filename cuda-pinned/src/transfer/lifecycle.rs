//! The life of an operation, and who owns its memory in each state.
//!
//! `docs/architecture.md` draws the states, under "The life of an operation".
//!
//! Work on a lost context has ended too: it gives an error, and the memory comes back. A scope
//! cannot be dropped early. Nor can it leak what it borrows, so it aborts the process instead.
#![forbid(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Event;
use crate::device::Lease;
use crate::error::{Error, Result};
use crate::memory::{GivenUp, Hold, Owner, PoolId, Token};
use crate::os;

/// A submission that failed.
pub(crate) enum SubmitError {
    /// Nothing is in flight.
    Settled(Error),
    /// Work may be in flight for good, so the host memory must never be used again.
    Unsettled(Error),
}

impl SubmitError {
    /// `error`, after a wait for the stream that came to `outcome`.
    pub(super) fn after(outcome: &Outcome, error: Error) -> Self {
        if outcome.is_settled() {
            Self::Settled(error)
        } else {
            Self::Unsettled(error)
        }
    }

    /// For work whose memory the submission keeps, and so has leaked if it had to.
    pub fn into_error(self) -> Error {
        let (Self::Settled(error) | Self::Unsettled(error)) = self;
        error
    }

    /// For host memory that is borrowed, and so cannot be leaked.
    pub fn or_abort(self) -> Error {
        let why = "work on borrowed memory cannot be shown to have ended";
        match self {
            Self::Settled(error) => error,
            Self::Unsettled(error) => os::process::abort(why, &error),
        }
    }
}

/// Work on its way: whoever has this keeps the host memory until `event`.
pub(crate) struct InFlight {
    pub event: Event,
    pub kept: Kept,
}

impl Default for InFlight {
    fn default() -> Self {
        Self {
            event: Event::NONE,
            kept: Kept::default(),
        }
    }
}

impl InFlight {
    /// Takes on more work of the same stream, in whatever order it comes.
    pub fn follow(&mut self, more: InFlight) {
        self.kept.append(more.kept);
        if more.event.place().1 > self.event.place().1 {
            self.event = more.event;
        }
    }
}

/// What work in flight keeps alive besides its host buffer.
#[derive(Default)]
pub(crate) struct Kept {
    pub(super) leases: Vec<Lease>,
    owners: Vec<Arc<dyn Hold>>,
}

impl Kept {
    pub fn of(owner: impl Owner + Send + 'static) -> Self {
        let mut kept = Self::default();
        kept.take_over(owner);
        kept
    }

    pub fn reserve(&mut self, owners: usize) {
        self.owners.reserve(owners);
    }

    pub fn add(&mut self, owner: Arc<dyn Hold>) {
        if !(self.owners.last()).is_some_and(|last| Arc::ptr_eq(last, &owner)) {
            self.owners.push(owner);
        }
    }

    /// For an owner that its user has let go of.
    pub fn take_over(&mut self, owner: impl Owner + Send + 'static) {
        GivenUp::collect(owner, &mut self.owners);
    }

    pub fn append(&mut self, other: Kept) {
        if !other.leases.is_empty() && self.leases.len() == self.leases.capacity() {
            // Each holds an event. Room for as many again keeps this at a constant cost for each.
            self.leases.retain(|lease| !lease.has_finished());
            self.leases.reserve(self.leases.len());
        }
        self.leases.extend(other.leases);
        other.owners.into_iter().for_each(|owner| self.add(owner));
    }

    /// Gives up the owner that was added last.
    pub fn split_last(&mut self) -> Self {
        Self {
            leases: Vec::new(),
            owners: Vec::from_iter(self.owners.pop()),
        }
    }

    pub fn pools(&self) -> impl Iterator<Item = PoolId> {
        self.owners.iter().filter_map(|one| one.pool(Token(())))
    }

    pub fn owner_count(&self) -> usize {
        self.owners.len()
    }

    /// Another hold on the owners, without the leases.
    pub fn share_owners(&self) -> Self {
        Self {
            leases: Vec::new(),
            owners: self.owners.clone(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.owners.is_empty() && self.leases.is_empty()
    }

    /// Gives up the owners, and yields those that nobody else has. It runs no destructor.
    pub fn let_go(&mut self) -> impl Iterator<Item = Box<dyn Owner + Send>> {
        self.owners.drain(..).filter_map(Hold::let_go)
    }

    /// Keeps it all for good, and gives the bytes that are lost by that.
    pub fn leak(self) -> usize {
        let kept = ManuallyDrop::new(self);
        (kept.owners.iter()).fold(0, |sum, one| sum.saturating_add(one.leak(Token(()))))
    }
}

/// What became of work on a stream.
#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Passed,
    /// The context is lost. The work may be half done, and will touch nothing more.
    Dead(Error),
    /// The driver would not say. The memory must be taken to be in use for good.
    Unknown(Error),
}

impl Outcome {
    pub fn of(waited: Result<()>) -> Self {
        match waited {
            Ok(()) => Self::Passed,
            Err(error) if error.ends_all_work() => Self::Dead(error),
            Err(error) => Self::Unknown(error),
        }
    }

    /// Whether the GPU is known to have let go of the memory.
    pub fn is_settled(&self) -> bool {
        !matches!(self, Self::Unknown(_))
    }

    pub fn into_result(self) -> Result<()> {
        match self {
            Self::Passed => Ok(()),
            Self::Dead(error) | Self::Unknown(error) => Err(error),
        }
    }
}
