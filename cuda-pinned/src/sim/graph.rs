//! Recording graphs, replaying them, and the user objects that they keep.

use std::collections::HashMap;
use std::mem;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::calls::Simulator;
use super::machine::Class::Plain;
use super::machine::{Locked, State, new_handle};
use super::memory::Claim;
use super::queue::Work;
use super::report::ViolationKind;
use super::{LAUNCH, Sim};
use crate::Stream;
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::runtime::graph::{Destructor, GraphCalls, RawGraph, RawUserObject};
use crate::runtime::{RawContext, RawStream, Status};
use crate::trace::impl_debug;

/// Calls its destructor when it is dropped, which must not be under the machine's lock.
struct UserObject(Mutex<Option<Destructor>>);

impl Drop for UserObject {
    fn drop(&mut self) {
        if let Ok(Some(destructor)) = self.0.get_mut().map(Option::take) {
            destructor();
        }
    }
}

struct Node {
    /// `None` if it reaches memory that the device cannot.
    claims: Option<Vec<Claim>>,
    body: Arc<dyn Fn() + Send + Sync>,
}

/// A graph's contents. The nodes run in the order in which they were recorded.
#[derive(Default)]
pub(super) struct Recording {
    nodes: Vec<Node>,
    objects: Vec<Arc<UserObject>>,
}

#[derive(Default)]
pub(super) struct Graphs {
    /// By the stream that began the capture, which also serves as the graph's handle.
    recordings: HashMap<RawStream, Recording>,
    /// Those whose creator still has its reference.
    objects: HashMap<RawUserObject, Arc<UserObject>>,
}

impl State {
    /// Takes what was recorded by captures that have ended without giving a graph.
    pub fn abandoned_recordings(&mut self) -> Vec<Recording> {
        let (all, capturing) = (&mut self.graphs.recordings, &self.capturing);
        let ended = Vec::from_iter(all.keys().filter(|s| !capturing.contains(s)).copied());
        Vec::from_iter(ended.iter().filter_map(|origin| all.remove(origin)))
    }

    /// The stream that began the capture which a resolved stream is part of.
    pub fn capture_origin(&self, stream: RawStream) -> Status<Option<RawStream>> {
        match self.streams[&stream].capture {
            Some(capture) if capture.spoiled => Err(CudaError::StreamCaptureInvalidated),
            capture => Ok(capture.map(|capture| capture.origin)),
        }
    }

    fn record(&mut self, origin: RawStream, work: Work, body: impl Fn() + Send + Sync + 'static) {
        let claims = match work {
            Work::Touch(claims, _) => Some(claims),
            _ => None,
        };
        let body = Arc::new(body);
        let recording = self.graphs.recordings.entry(origin).or_default();
        recording.nodes.push(Node { claims, body });
    }
}

impl Locked<'_> {
    /// As [`enqueue`](Self::enqueue), for the library's work that a graph may hold. `again` does
    /// what the body of `work` does.
    pub fn enqueue_or_record(
        &mut self,
        stream: RawStream,
        work: Work,
        again: impl Fn() + Send + Sync + 'static,
    ) -> Status<bool> {
        // Until the graph keeps something alive, work in it is a violation.
        let keeps = |origin: &RawStream| {
            let recording = self.graphs.recordings.get(origin);
            recording.is_some_and(|recording| !recording.objects.is_empty())
        };
        match self.capture_origin(stream)?.filter(keeps) {
            Some(origin) => self.record(origin, work, again),
            None => return self.enqueue(stream, work),
        }
        Ok(false)
    }
}

impl GraphCalls for Simulator {
    unsafe fn capturing_graph(&self, stream: RawStream) -> Status<Option<RawGraph>> {
        self.call("cuStreamGetCaptureInfo", Plain, |state, context| {
            let stream = state.resolve(context, stream)?;
            let origin = state.capture_origin(stream)?;
            Ok(origin.map(|origin| RawGraph(origin.0)))
        })
    }

    fn user_object_create(&self, destructor: Destructor) -> Status<RawUserObject> {
        // Left out here, so that a call which fails drops it outside the lock.
        let mut destructor = Some(destructor);
        self.call("cuUserObjectCreate", Plain, |state, _| {
            let handle = RawUserObject(new_handle());
            let object = UserObject(destructor.take().into());
            state.graphs.objects.insert(handle, Arc::new(object));
            Ok(handle)
        })
    }

    unsafe fn graph_retain(&self, graph: RawGraph, object: RawUserObject) -> Status {
        self.call("cuGraphRetainUserObject", Plain, |state, _| {
            let origin = RawStream(graph.0);
            let object = state.graphs.objects.get(&object);
            let object = object.filter(|_| state.capturing.contains(&origin));
            let object = Arc::clone(object.ok_or(CudaError::InvalidValue)?);
            let recording = state.graphs.recordings.entry(origin).or_default();
            recording.objects.push(object);
            Ok(())
        })
    }

    unsafe fn user_object_release(&self, object: RawUserObject) -> Status {
        let object = self.call("cuUserObjectRelease", Plain, |state, _| {
            let object = state.graphs.objects.remove(&object);
            object.ok_or(CudaError::InvalidValue)
        });
        object.map(drop)
    }
}

/// Ends its capture when it is dropped, as by an error or a panic.
struct Capturing<'a>(&'a Sim, RawStream);

impl Drop for Capturing<'_> {
    fn drop(&mut self) {
        if !self.0.machine.is_forked() {
            self.0.machine.lock().leave_capture(self.1);
        }
    }
}

impl Sim {
    /// Captures what `work` enqueues on `stream`, in global mode, as `cudaStreamBeginCapture`,
    /// `cudaStreamEndCapture` and `cudaGraphInstantiate` would.
    ///
    /// [`Stream::enqueue_upload`] has an example. For kernels, use
    /// [`launch_repeatable`](Self::launch_repeatable).
    ///
    /// # Errors
    ///
    /// The error of `work`, or [`CudaError::StreamCaptureInvalidated`] if a call spoiled the
    /// capture; either way it has ended. Also for the legacy stream, and as [`hold`](Self::hold).
    pub fn capture(&self, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut state = self.machine.lock_or_refuse()?;
        let origin = self.admit(&mut state, stream)?;
        if stream.raw() == RawStream::LEGACY {
            let code = CudaError::StreamCaptureUnsupported;
            return Err(Error::from_cuda("cudaStreamBeginCapture", code));
        }
        let context = state.streams[&origin].context;
        _ = state.begin_capture(origin);
        drop(state);

        let capturing = Capturing(self, origin);
        work()?;
        mem::forget(capturing);

        let mut state = self.machine.lock_or_refuse()?;
        if state.leave_capture(origin) {
            let code = CudaError::StreamCaptureInvalidated;
            return Err(Error::from_cuda("cudaStreamEndCapture", code));
        }
        Ok(Graph {
            sim: self.clone(),
            context,
            recording: Arc::new(state.graphs.recordings.remove(&origin).unwrap_or_default()),
        })
    }

    /// Like [`launch_over`](Self::launch_over), for a kernel that can run many times. A capturing
    /// stream records it. As in CUDA, the graph does not keep the kernel's memory alive.
    ///
    /// # Errors
    ///
    /// The stream belongs to another machine, its capture is spoiled, or its device has faulted.
    pub fn launch_repeatable(
        &self,
        stream: &Stream,
        ranges: &[Range<usize>],
        kernel: impl Fn() + Send + Sync + 'static,
    ) -> Result<()> {
        let mut state = self.machine.lock_or_refuse()?;
        let context = self.context_of(&mut state, stream.device())?;
        let resolved = state.resolve(context, stream.raw());
        match resolved.and_then(|resolved| Ok((resolved, state.capture_origin(resolved)?))) {
            Ok((resolved, Some(origin))) => {
                let work = state.kernel(resolved, ranges, Box::new(|| {}));
                state.record(origin, work, kernel);
                Ok(())
            }
            Err(code @ CudaError::StreamCaptureInvalidated) => Err(Error::from_cuda(LAUNCH, code)),
            _ => {
                drop(state);
                self.launch_over(stream, ranges, kernel)
            }
        }
    }
}

/// An executable graph, from [`Sim::capture`]. The memory of its copies lives until it, its clones
/// and their launches are gone.
#[derive(Clone)]
pub struct Graph {
    sim: Sim,
    context: RawContext,
    recording: Arc<Recording>,
}

impl Graph {
    /// `cudaGraphLaunch`: queues one replay on any stream of the graph's device.
    ///
    /// A node whose memory has been released is skipped, and a [`Violation`](super::Violation) is
    /// reported.
    ///
    /// # Errors
    ///
    /// If the stream is another device's, or for the reasons that [`Sim::hold`] gives.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        let mut state = self.sim.machine.lock_or_refuse()?;
        let stream = self.sim.admit(&mut state, stream)?;
        if state.streams[&stream].context != self.context {
            let message = "the graph was captured on another device than the stream's";
            return Err(Error::new(ErrorKind::WrongDevice, message));
        }
        for Node { claims, body } in &self.recording.nodes {
            let body = Arc::clone(body);
            let body = Box::new(move || body());
            let Some(claims) = claims else {
                state.push(stream, Work::Stray(body));
                continue;
            };
            match claims.iter().find_map(|&claim| state.memory.gone(claim)) {
                Some(address) => state.violate(ViolationKind::ReleasedInFlight, address),
                None => state.push(stream, Work::Touch(claims.clone(), body)),
            }
        }
        let recording = Arc::clone(&self.recording);
        let let_go = Box::new(|| drop(recording));
        state.push(stream, Work::Touch(Vec::new(), let_go));
        Ok(())
    }
}

impl_debug!([] Graph, |this| Graph { nodes: this.recording.nodes.len(), .. });
