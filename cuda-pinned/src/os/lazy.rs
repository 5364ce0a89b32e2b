//! Statics that are made on first use, and that a `fork` cannot catch half made.

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::process::Generation;

/// A value, and the process that made it. No value is ever freed once it has been shared.
///
/// With a `OnceLock`, a child would wait for ever for a thread that was making the value in its
/// parent. Here nobody waits: threads that race each make one, and all but one drop theirs.
pub(crate) struct Lazy<T>(AtomicPtr<(Generation, T)>, PhantomData<T>);

impl<T: Send + Sync> Lazy<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    /// The value, which may have been made by a process that this one was forked from.
    pub fn inherited(&self, make: impl FnOnce() -> T) -> &(Generation, T) {
        self.get().unwrap_or_else(|| self.replace(None, make()))
    }

    /// This process's own value. A forked child starts afresh.
    pub fn own(&self, make: impl FnOnce() -> T) -> &T {
        match self.get() {
            Some((maker, value)) if !maker.has_forked() => value,
            stale => &self.replace(stale, make()).1,
        }
    }

    /// This process's own value, if it has made one. It allocates nothing.
    pub fn made_here(&self) -> Option<&T> {
        let (maker, value) = self.get()?;
        (!maker.has_forked()).then_some(value)
    }

    fn get(&self) -> Option<&(Generation, T)> {
        // SAFETY: the pointer is null, or a box that `replace` has leaked.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    /// Puts `value` in the place of `old`, unless another thread has replaced that already.
    #[cold]
    fn replace(&self, old: Option<&(Generation, T)>, value: T) -> &(Generation, T) {
        let old = old.map_or(ptr::null(), ptr::from_ref).cast_mut();
        let new = Box::into_raw(Box::new((Generation::current(), value)));
        if (self.0)
            .compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire)
            .is_err()
        {
            // SAFETY: the box was made above, and no other thread has seen it.
            drop(unsafe { Box::from_raw(new) });
        }
        self.get().expect("one of the threads has stored a value")
    }
}

#[cfg(test)]
mod tests {
    use super::Lazy;

    #[test]
    fn nobody_waits_for_a_value_that_is_being_made() {
        static VALUE: Lazy<u8> = Lazy::new();
        let slow = || {
            let quick = std::thread::spawn(|| *VALUE.own(|| 1));
            quick.join().unwrap() + 1
        };
        assert_eq!(*VALUE.own(slow), 1);
    }
}
