//! Contexts, each thread's state, and graph capture.

#![forbid(unsafe_code)]

use std::cell::Cell;

use super::machine::{State, new_handle};
use super::report::ViolationKind;
use crate::error::CudaError;
use crate::runtime::{CaptureMode, RawContext, RawEvent, RawStream, Status};

const GLOBAL: CaptureMode = CaptureMode(0);

pub(super) struct Context {
    pub ordinal: usize,
    pub fault: Option<CudaError>,
    /// Copies and kernels that are touching memory at this moment.
    pub running: usize,
    /// Those of them that are inside a call, waiting to be told of a fault.
    pub draining: usize,
}

/// Unlike `ThreadId`, this can be had at any point of a thread's exit.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ThreadKey(usize);

impl ThreadKey {
    pub fn current() -> Self {
        thread_local!(static KEY: Cell<usize> = const { Cell::new(0) });
        if KEY.get() == 0 {
            KEY.set(new_handle());
        }
        Self(KEY.get())
    }
}

#[derive(PartialEq)]
pub(super) struct Thread {
    pub contexts: Vec<RawContext>,
    pub capture_mode: CaptureMode,
    pub last_error: Option<CudaError>,
}

impl Thread {
    const FRESH: Self = Self {
        contexts: Vec::new(),
        capture_mode: GLOBAL,
        last_error: None,
    };
}

#[derive(Clone, Copy)]
pub(super) struct Capture {
    /// The stream that began it. Others join by waiting for one of its events.
    pub origin: RawStream,
    pub thread: ThreadKey,
    pub spoiled: bool,
}

impl State {
    /// A thread with nothing to remember has no entry, so threads that come and go cost nothing.
    pub fn with_thread<T>(&mut self, action: impl FnOnce(&mut Thread) -> T) -> T {
        let key = ThreadKey::current();
        let thread = self.threads.entry(key).or_insert(Thread::FRESH);
        let result = action(thread);
        if *thread == Thread::FRESH {
            self.threads.remove(&key);
        }
        result
    }

    pub fn current_context(&self) -> Option<RawContext> {
        let thread = self.threads.get(&ThreadKey::current())?;
        thread.contexts.last().copied()
    }

    pub fn check_ordinal(&self, ordinal: usize) -> Status {
        match self.options.devices {
            0 => Err(CudaError::NoDevice),
            count if ordinal >= count => Err(CudaError::InvalidDevice),
            _ => Ok(()),
        }
    }

    pub fn create_context(&mut self, ordinal: usize) -> Status<RawContext> {
        self.check_ordinal(ordinal)?;
        let handle = RawContext(new_handle());
        let context = Context {
            ordinal,
            fault: None,
            running: 0,
            draining: 0,
        };
        self.contexts.insert(handle, context);
        Ok(handle)
    }

    pub fn primary_context(&mut self, ordinal: usize) -> Status<RawContext> {
        if let Some(&context) = self.primaries.get(&ordinal) {
            return Ok(context);
        }
        let context = self.create_context(ordinal)?;
        self.primaries.insert(ordinal, context);
        Ok(context)
    }

    /// The current context. With none, the runtime makes device 0's current, creating it.
    pub fn bind_context(&mut self) -> Status<RawContext> {
        if let Some(context) = self.current_context() {
            return Ok(context);
        }
        let context = self.primary_context(0)?;
        self.push_context(context)?;
        Ok(context)
    }

    pub fn push_context(&mut self, context: RawContext) -> Status {
        if !self.contexts.contains_key(&context) {
            self.violate(ViolationKind::UnknownHandle, context.0);
            return Err(CudaError::DeviceUninitialized);
        }
        self.with_thread(|thread| thread.contexts.push(context));
        Ok(())
    }

    pub fn pop_context(&mut self) -> Status {
        let popped = self.with_thread(|thread| thread.contexts.pop());
        popped.map(drop).ok_or(CudaError::DeviceUninitialized)
    }

    pub fn alive(&self, context: RawContext) -> Status {
        match self.contexts.get(&context) {
            Some(context) => context.fault.map_or(Ok(()), Err),
            None => Err(CudaError::DeviceUninitialized),
        }
    }

    /// The caller must wake the machine.
    pub fn kill(&mut self, context: RawContext, error: CudaError) {
        if let Some(context) = self.contexts.get_mut(&context) {
            context.fault.get_or_insert(error);
        }
    }

    pub fn begin_capture(&mut self, origin: RawStream) -> Status {
        let queue = self.open_stream(origin)?;
        if queue.capture.is_some() {
            return Err(CudaError::IllegalState);
        }
        queue.capture = Some(Capture {
            origin,
            thread: ThreadKey::current(),
            spoiled: false,
        });
        self.capturing.insert(origin);
        Ok(())
    }

    /// Draws `stream` into the capture that `event` was recorded in, if that is still going on.
    pub fn join_capture(&mut self, stream: RawStream, event: RawEvent) -> Status<bool> {
        let origin = self.event(event)?.captured;
        let Some(capture) = origin.and_then(|origin| self.streams.get(&origin)?.capture) else {
            return Ok(false);
        };
        let joined = self.open_stream(stream)?.capture.get_or_insert(capture);
        if joined.origin != capture.origin {
            return Err(CudaError::StreamCaptureMerge);
        }
        self.capturing.insert(stream);
        Ok(true)
    }

    /// Takes every stream out of the capture that `origin` began, and says whether it was spoiled.
    pub fn leave_capture(&mut self, origin: RawStream) -> bool {
        let mut spoiled = false;
        for (stream, queue) in &mut self.streams {
            if let Some(capture) = queue.capture.take_if(|capture| capture.origin == origin) {
                spoiled |= capture.spoiled;
                self.capturing.remove(stream);
            }
        }
        spoiled
    }

    /// Fails, and invalidates them, if there are captures that the thread's mode does not allow
    /// it to disturb.
    pub fn spoil_captures(&mut self) -> Status {
        let mode = self.with_thread(|thread| thread.capture_mode);
        let mut result = Ok(());
        if mode == CaptureMode::RELAXED {
            return result;
        }
        for stream in &self.capturing {
            let queue = self.streams.get_mut(stream);
            if let Some(capture) = queue.and_then(|queue| queue.capture.as_mut())
                && (mode == GLOBAL || capture.thread == ThreadKey::current())
            {
                capture.spoiled = true;
                result = Err(CudaError::StreamCaptureUnsupported);
            }
        }
        result
    }
}
