//! Keeping memory alive until a graph is gone.
//!
//! Each call that records hands its owners to a CUDA user object, which the graph retains before
//! it gets the node. CUDA passes that reference on to clones, executables and launches, and calls
//! the object's destructor after the last of them. The releaser thread then drops the owners.

use super::Stream;
use super::lifecycle::Kept;
use crate::device::Cuda;
use crate::error::{CudaError, Error, ErrorKind, Result};
use crate::runtime::graph::RawGraph;
use crate::sync::contain;

/// A capture that a submission adds its work to.
pub(super) struct Recording {
    graph: RawGraph,
    /// How many of the submission's owners the graph has retained.
    retained: usize,
}

impl Recording {
    /// The capture that `stream` is part of. `None` if that has just ended.
    pub fn of(stream: &Stream, cuda: &Cuda<'_>) -> Result<Option<Self>> {
        // SAFETY: `stream` keeps its handle live.
        let graph = cuda.call("cuStreamGetCaptureInfo", |rt| unsafe {
            rt.capturing_graph(stream.raw())
        });
        let message = match graph.as_ref().err().and_then(Error::cuda) {
            Some(CudaError::StreamCaptureInvalidated) => {
                "an earlier call has invalidated the stream's capture; end it and begin another"
            }
            Some(CudaError::StreamCaptureImplicit) => {
                "the legacy stream cannot be used while a blocking stream captures a graph"
            }
            _ => return Ok(graph?.map(|graph| Self { graph, retained: 0 })),
        };
        Err(Error::new(ErrorKind::Capturing, message))
    }

    /// Has the graph keep every owner in `kept`, unless it does already.
    pub fn retain(&mut self, cuda: &Cuda<'_>, kept: &Kept) -> Result<()> {
        if self.retained == kept.owner_count() {
            return Ok(());
        }
        let (device, owners) = (cuda.device().clone(), kept.share_owners());
        let destructor = Box::new(move || contain(|| device.release_elsewhere(owners)));
        let object = cuda.call("cuUserObjectCreate", |rt| rt.user_object_create(destructor))?;
        // Not moved to the graph, since a failure would leave open who has the reference.
        // SAFETY: the graph lasts as long as its capture, and we have a reference to the object.
        let retained = cuda.call("cuGraphRetainUserObject", |rt| unsafe {
            rt.graph_retain(self.graph, object)
        });
        // Not tried again, since a second release could take the graph's reference.
        // SAFETY: this gives up the reference that the object was created with.
        let released = cuda.call("cuUserObjectRelease", |rt| unsafe {
            rt.user_object_release(object)
        });
        if let Err(error) = &released {
            cuda.device().report(kept.share_owners().leak(), error);
        }
        retained.and(released)?;
        self.retained = kept.owner_count();
        Ok(())
    }
}
