//! Python objects that the library may let go of on any thread.
#![forbid(unsafe_code)]

use std::sync::Mutex;
use std::{mem, process};

use pyo3::prelude::*;

use crate::gpu::lock;
use crate::soon;

/// Objects that were let go of without the GIL. The main thread releases them soon, or else the
/// next call does.
///
/// PyO3 has such a list too, and empties it in the module's next call. That can be in a forked
/// child, which would then free its parent's CUDA tensors.
#[derive(Debug)]
pub struct Dropped {
    objects: Mutex<Vec<Py<PyAny>>>,
    process: u32,
}

impl Dropped {
    pub fn new() -> Self {
        Self {
            objects: Mutex::default(),
            process: process::id(),
        }
    }

    /// A forked child leaves them alone, and their lock.
    pub fn release(&self, _: Python<'_>) {
        if self.process == process::id() {
            // Destructors run only once the lock is free.
            let objects = mem::take(&mut *lock(&self.objects));
            drop(objects);
        }
    }
}

/// What keeps arrays alive for the library's copies.
#[derive(Debug)]
pub struct Owners {
    object: Mutex<Option<Py<PyAny>>>,
    dropped: &'static Dropped,
}

impl Owners {
    pub fn new(object: Py<PyAny>, dropped: &'static Dropped) -> Self {
        let object = Mutex::new(Some(object));
        Self { object, dropped }
    }

    /// Lets go now, since the copies have ended. The library may see that only later.
    pub fn release(&self, _: Python<'_>) {
        let object = lock(&self.object).take();
        drop(object);
    }
}

impl Drop for Owners {
    fn drop(&mut self) {
        match lock(&self.object).take() {
            Some(object) if self.dropped.process == process::id() => {
                lock(&self.dropped.objects).push(object);
                soon::release_dropped();
            }
            object => mem::forget(object),
        }
    }
}
