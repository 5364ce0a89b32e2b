//! Who owns memory that the GPU may be using, and where it goes when the GPU is done.

use std::any::Any;
use std::sync::{Arc, Mutex};

use crate::device::Device;
use crate::error::Error;
use crate::sync::unpoisoned;

/// Keeps a method from being called from outside the crate.
#[derive(Clone, Copy, Debug)]
pub struct Token(pub(crate) ());

/// Tells one pool from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolId(pub(crate) usize);

/// Whatever keeps memory alive for the GPU's work. Dropping it releases the memory.
pub trait Owner {
    /// Hears that it will never be dropped, and gives the bytes that are lost by that.
    fn leak(&self, _: Token) -> usize {
        0
    }

    /// The pool that all of its memory goes back to, with no call that could stall.
    fn pool(&self, _: Token) -> Option<PoolId> {
        None
    }

    /// Hears that its user has let go of it, and that only streams hold it back now.
    fn park(&mut self, _: Token) {}

    /// Hears that its work has `passed`, or else has died, just before its user gets it back.
    fn arrive(&mut self, _passed: bool, _: Token) {}

    /// Gives up a share that others have too. `None` if that leaves nothing to release.
    fn into_last(self, _: Token) -> Option<Self>
    where
        Self: Sized,
    {
        Some(self)
    }

    /// Parks it, as one hold for each buffer that it has. It adds nothing but its own parts.
    fn give_up(self, holds: &mut GivenUp<'_>)
    where
        Self: Sized + 'static,
    {
        holds.add(self);
    }
}

/// `Owner` for types that leave it all to one field.
macro_rules! forward_owner {
    ($([$($generics:tt)*] $type:ty => $($field:tt).+;)*) => {$(
        impl<$($generics)*> $crate::memory::Owner for $type {
            fn leak(&self, token: $crate::memory::Token) -> usize {
                self.$($field).+.leak(token)
            }

            fn pool(&self, token: $crate::memory::Token) -> Option<$crate::memory::PoolId> {
                self.$($field).+.pool(token)
            }

            fn park(&mut self, token: $crate::memory::Token) {
                self.$($field).+.park(token)
            }
        }
    )*};
}
pub(crate) use forward_owner;

/// The memory behind a [`PinnedBuf`](super::PinnedBuf), and the way that it goes back.
pub(crate) trait Release: Owner + Send + Sync {
    /// Gives the memory back, or hands it back unchanged.
    fn release(self: Box<Self>) -> Result<(), (Box<dyn Release>, Error)>;

    /// Gives the memory back where no caller can hear of a failure.
    fn discard(self: Box<Self>) {}

    /// May give back what lies beyond the first `bytes`, which are more than none.
    #[cfg(feature = "packed")]
    fn shrink(&mut self, _bytes: usize) {}
}

/// An owner that work in flight shares with others, or has to itself.
pub(crate) trait Hold: Owner + Send + Sync {
    /// Runs no destructor and takes no lock. It gives the owner if this was the last hold on it.
    fn let_go(self: Arc<Self>) -> Option<Box<dyn Owner + Send>>;
}

impl<O: Owner + Send + Sync + 'static> Hold for O {
    fn let_go(self: Arc<Self>) -> Option<Box<dyn Owner + Send>> {
        Some(Box::new(Arc::into_inner(self)?.into_last(Token(()))?))
    }
}

/// Collects the parts of an owner that is `Send`.
#[expect(missing_debug_implementations, reason = "no other crate can name it")]
pub struct GivenUp<'a>(&'a mut Vec<Arc<dyn Hold>>);

impl GivenUp<'_> {
    pub(crate) fn collect(owner: impl Owner + Send + 'static, holds: &mut Vec<Arc<dyn Hold>>) {
        owner.give_up(&mut GivenUp(holds));
    }

    pub(crate) fn add(&mut self, mut part: impl Owner + 'static) {
        part.park(Token(()));
        self.0.push(Arc::new(Part(Mutex::new(part))));
    }

    pub(super) fn share(&mut self, mut hold: Arc<impl Hold + 'static>) {
        hold.park(Token(()));
        self.0.push(hold);
    }
}

struct Part<O>(Mutex<O>);

// SAFETY: `GivenUp` makes these from the parts of a value that is `Send`, though generic code cannot
// show that of a tuple's or a vector's.
unsafe impl<O> Send for Part<O> {}
// SAFETY: as above, and the mutex lets one thread at a time reach it.
unsafe impl<O> Sync for Part<O> {}

impl<O: Owner> Owner for Part<O> {
    fn leak(&self, token: Token) -> usize {
        unpoisoned(self.0.lock()).leak(token)
    }

    fn pool(&self, token: Token) -> Option<PoolId> {
        unpoisoned(self.0.lock()).pool(token)
    }

    fn into_last(self, token: Token) -> Option<Self> {
        let last = unpoisoned(self.0.into_inner()).into_last(token);
        last.map(|last| Self(Mutex::new(last)))
    }
}

/// Another library's owner, whose destructor may free in whichever context is current.
pub(crate) struct Foreign<O> {
    pub device: Device,
    pub bytes: usize,
    /// `None` once it has been given back.
    pub value: Option<O>,
}

impl<O> Owner for Foreign<O> {
    fn leak(&self, _: Token) -> usize {
        self.bytes
    }
}

impl<O> Drop for Foreign<O> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take()
            && let Some(value) = self.device.leak_if_forked(value, self.bytes)
        {
            self.device.drop_owner(value);
        }
    }
}

/// An owner that a view can give back to its user.
pub(crate) trait Returnable: Owner + Send {
    /// An `Option` of what the user gave.
    fn slot(&mut self) -> &mut dyn Any;
}

impl<O: Send + 'static> Returnable for Foreign<O> {
    fn slot(&mut self) -> &mut dyn Any {
        &mut self.value
    }
}

impl<O: Owner + Send + 'static> Returnable for Option<O> {
    fn slot(&mut self) -> &mut dyn Any {
        self
    }
}

// No impl for every reference: a method call would find it before that of the value behind it.
impl Owner for () {}

/// `Owner` for something that may have an owner, from the ways to look at that and to change it.
macro_rules! forward_if_any {
    (|$this:ident| $look:expr, $change:expr) => {
        fn leak(&self, token: Token) -> usize {
            let $this = self;
            $look.map_or(0, |owner| Owner::leak(owner, token))
        }

        fn pool(&self, token: Token) -> Option<PoolId> {
            let $this = self;
            Owner::pool($look?, token)
        }

        fn park(&mut self, token: Token) {
            let $this = self;
            if let Some(owner) = $change {
                Owner::park(owner, token);
            }
        }
    };
}

impl<O: Owner> Owner for Option<O> {
    forward_if_any!(|this| this.as_ref(), this.as_mut());
}

impl Owner for Box<dyn Release> {
    forward_if_any!(|this| Some(&**this), Some(&mut **this));
}

/// With another handle alive, the memory is still in use and is not parked.
impl<O: Owner> Owner for Arc<O> {
    forward_if_any!(|this| Some(&**this), Arc::get_mut(this));

    fn into_last(self, _: Token) -> Option<Self> {
        Arc::into_inner(self).map(Arc::new)
    }
}

impl<O: Owner> Owner for Vec<O> {
    fn leak(&self, token: Token) -> usize {
        (self.iter()).fold(0, |sum, one| sum.saturating_add(one.leak(token)))
    }

    fn arrive(&mut self, passed: bool, token: Token) {
        self.iter_mut().for_each(|one| one.arrive(passed, token));
    }

    fn give_up(self, holds: &mut GivenUp<'_>)
    where
        Self: 'static,
    {
        self.into_iter().for_each(|one| one.give_up(holds));
    }
}

macro_rules! tuples {
    ($(($($name:ident $index:tt),*))*) => {$(
        impl<$($name: Owner),*> Owner for ($($name,)*) {
            fn leak(&self, token: Token) -> usize {
                0usize $(.saturating_add(self.$index.leak(token)))*
            }

            fn arrive(&mut self, passed: bool, token: Token) {
                $(self.$index.arrive(passed, token);)*
            }

            fn give_up(self, holds: &mut GivenUp<'_>)
            where
                Self: 'static,
            {
                $(self.$index.give_up(holds);)*
            }
        }
    )*};
}

tuples!((A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3));

#[test]
fn every_part_of_a_batch_hears_that_it_has_arrived() {
    struct Counts(usize);
    impl Owner for Counts {
        fn arrive(&mut self, passed: bool, _: Token) {
            self.0 += usize::from(passed);
        }
    }
    let mut batch = (Counts(0), vec![Counts(0), Counts(0)]);
    batch.arrive(true, Token(()));
    assert_eq!([batch.0.0, batch.1[0].0, batch.1[1].0], [1; 3]);
}
