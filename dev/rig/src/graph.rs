//! Capturing graphs and launching them, on either backend.

use std::ffi::c_int;
use std::ptr;

use cuda_pinned::{Stream, sim};

use crate::driver::{self, Handle, output, within};
use crate::{Backend, Error, Result, Rig};

const RELAXED_MODE: c_int = 2;

/// As [`within`], in the capture mode in which making or destroying a graph spoils no capture.
fn relaxed<T>(context: Handle, action: impl FnOnce() -> Result<T>) -> Result<T> {
    within(context, || {
        let mut mode = RELAXED_MODE;
        // SAFETY: the call reads and writes only `mode`.
        let mut exchange = || unsafe { driver::exchange_capture_mode(&raw mut mode) };
        exchange()?;
        let result = action();
        exchange().and(result)
    })
}

impl Rig {
    /// Captures what `work` enqueues on `stream`, in global mode. Only the executable is kept.
    ///
    /// # Errors
    ///
    /// The error of `work`, or the driver's if the capture was spoiled. The capture has ended.
    pub fn capture(&self, stream: &Stream, work: impl FnOnce() -> Result) -> Result<Graph> {
        let Backend::Sim(sim) = &self.backend else {
            return self.capture_template(stream, work)?.instantiate();
        };
        let mut worked = Ok(());
        let graph = sim.capture(stream, || {
            worked = work();
            Ok(())
        });
        worked?;
        Ok(Graph(Executable::Sim(graph?)))
    }

    /// Invalidates the capture that `stream` is in, as a careless library does: it waits for it.
    ///
    /// # Panics
    ///
    /// If the stream is not capturing.
    pub fn spoil_capture(&self, stream: &Stream) {
        let waited = match &self.backend {
            // SAFETY: the stream is live.
            Backend::Gpu(gpu) => within(gpu.context, || unsafe {
                driver::stream_synchronize(stream.as_raw().expose_provenance())
            }),
            Backend::Sim(sim) => sim
                .foreign()
                .synchronize(stream.as_raw())
                .map_err(Error::from),
        };
        assert!(waited.is_err(), "the stream was not capturing");
    }

    /// As [`capture`](Self::capture), and gives the `CUgraph` itself.
    ///
    /// # Errors
    ///
    /// As [`capture`](Self::capture), and on the simulator.
    pub fn capture_template(
        &self,
        stream: &Stream,
        work: impl FnOnce() -> Result,
    ) -> Result<Template> {
        let Backend::Gpu(gpu) = &self.backend else {
            return Err(Error::Refused("the simulator has only executable graphs"));
        };
        let capture = self.begin_capture(stream)?;
        work()?;
        // Ended below, with the graph kept.
        std::mem::forget(capture);
        let stream = stream.as_raw().expose_provenance();
        // SAFETY: the stream is live, and the call writes only its output.
        Template::new(gpu.context, |out| unsafe {
            driver::capture_end(stream, out)
        })
    }
}

/// A `CUgraph`, destroyed when dropped.
#[derive(Debug)]
pub struct Template {
    context: Handle,
    handle: Handle,
}

impl Template {
    fn new(context: Handle, make: impl FnOnce(*mut Handle) -> Result) -> Result<Self> {
        let handle = relaxed(context, || output(make))?;
        Ok(Self { context, handle })
    }

    /// `cudaGraphInstantiate`.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn instantiate(&self) -> Result<Graph> {
        let context = self.context;
        // SAFETY: the graph is live, and the call writes only its output.
        let make = |out| unsafe { driver::graph_instantiate(out, self.handle, 0) };
        let handle = relaxed(context, || output(make))?;
        Ok(Graph(Executable::Gpu { context, handle }))
    }

    /// `cudaGraphClone`.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn try_clone(&self) -> Result<Self> {
        // SAFETY: the graph is live, and the call writes only its output.
        Self::new(self.context, |out| unsafe {
            driver::graph_clone(out, self.handle)
        })
    }

    /// A new graph whose one node is a child graph, which is a copy of this.
    ///
    /// # Errors
    ///
    /// The driver refuses.
    pub fn nested(&self) -> Result<Self> {
        // SAFETY: the call writes only its output.
        let parent = Self::new(self.context, |out| unsafe { driver::graph_create(out, 0) })?;
        // SAFETY: both graphs are live, and the node has no dependencies.
        let add = |node| unsafe {
            driver::graph_add_child(node, parent.handle, ptr::null(), 0, self.handle)
        };
        relaxed(self.context, || output(add))?;
        Ok(parent)
    }
}

impl Drop for Template {
    fn drop(&mut self) {
        // SAFETY: the graph is live, and this is its one owner.
        drop(relaxed(self.context, || unsafe {
            driver::graph_destroy(self.handle)
        }));
    }
}

#[derive(Debug)]
enum Executable {
    Gpu { context: Handle, handle: Handle },
    Sim(sim::Graph),
}

/// An executable graph, destroyed when dropped.
#[derive(Debug)]
pub struct Graph(Executable);

impl Graph {
    /// Queues one replay.
    ///
    /// # Errors
    ///
    /// The launch failed.
    pub fn launch(&self, stream: &Stream) -> Result {
        match &self.0 {
            // SAFETY: both handles are live. Whoever recorded a kernel vouched for its memory.
            Executable::Gpu { context, handle } => within(*context, || unsafe {
                driver::graph_launch(*handle, stream.as_raw().expose_provenance())
            }),
            Executable::Sim(graph) => Ok(graph.launch(stream)?),
        }
    }

    /// `cudaGraphExecUpdate`.
    ///
    /// # Errors
    ///
    /// The graphs differ in shape, or this one is simulated.
    pub fn update(&mut self, to: &Template) -> Result {
        let Executable::Gpu { context, handle } = self.0 else {
            return Err(Error::Refused("the simulator cannot update a graph"));
        };
        // SAFETY: both handles are live, and the output has the size of the C struct.
        let update = |info| unsafe { driver::executable_update(handle, to.handle, info) };
        relaxed(context, || output(update)).map(drop)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if let Executable::Gpu { context, handle } = self.0 {
            // SAFETY: the executable is live, and this is its one owner.
            drop(relaxed(context, || unsafe {
                driver::executable_destroy(handle)
            }));
        }
    }
}
