//! The calls that tie memory to the life of a CUDA graph.

use super::{RawStream, Status};

/// A `CUgraph`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawGraph(pub usize);

/// A `CUuserObject`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RawUserObject(pub usize);

/// Runs on a thread of CUDA's, so it may make no CUDA call, and must neither block nor panic.
pub(crate) type Destructor = Box<dyn FnOnce() + Send>;

/// Part of [`Runtime`](super::Runtime), under the same terms.
pub(crate) trait GraphCalls {
    /// `cuStreamGetCaptureInfo`: the graph that the stream is capturing, if any. An invalidated
    /// capture gives `StreamCaptureInvalidated`.
    unsafe fn capturing_graph(&self, stream: RawStream) -> Status<Option<RawGraph>>;
    /// `cuUserObjectCreate`, with one reference. If it fails, `destructor` is dropped unused.
    fn user_object_create(&self, destructor: Destructor) -> Status<RawUserObject>;
    /// `cuGraphRetainUserObject`. The graph gets a new reference, and the caller keeps its own.
    unsafe fn graph_retain(&self, graph: RawGraph, object: RawUserObject) -> Status;
    /// `cuUserObjectRelease`, of one reference.
    unsafe fn user_object_release(&self, object: RawUserObject) -> Status;
}
