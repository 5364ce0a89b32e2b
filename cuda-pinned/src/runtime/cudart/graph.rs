//! Captures and user objects, through the driver.

use std::ffi::{c_uint, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut as pointer};

use cuda_pinned_sys::v13::cudaStreamCaptureStatus as Capture;

use super::{Cudart, check, output, output_address};
use crate::error::CudaError;
use crate::runtime::graph::{Destructor, GraphCalls, RawGraph, RawUserObject};
use crate::runtime::{RawStream, Status};

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, which CUDA requires.
const NO_DESTRUCTOR_SYNC: c_uint = 1;

impl GraphCalls for Cudart {
    unsafe fn capturing_graph(&self, stream: RawStream) -> Status<Option<RawGraph>> {
        let (call, mut graph) = (self.driver()?.cuStreamGetCaptureInfo_v2, null_mut());
        let (stream, id, nodes, count) = (pointer(stream.0), null_mut(), null_mut(), null_mut());
        // SAFETY: `state` and `graph` are places for results, the other results are optional, and
        // the caller's stream is live.
        let state =
            output(|state| unsafe { call(stream, state, id, &raw mut graph, nodes, count) });
        match Capture(state?) {
            Capture::cudaStreamCaptureStatusNone => Ok(None),
            Capture::cudaStreamCaptureStatusActive => Ok(Some(RawGraph(graph.expose_provenance()))),
            _ => Err(CudaError::StreamCaptureInvalidated),
        }
    }

    fn user_object_create(&self, destructor: Destructor) -> Status<RawUserObject> {
        unsafe extern "system" fn destroy(data: *mut c_void) {
            // SAFETY: CUDA calls this once, with the box that was made below.
            let destructor = unsafe { Box::from_raw(data.cast::<Destructor>()) };
            destructor();
        }
        let create = self.driver()?.cuUserObjectCreate;
        let data = Box::into_raw(Box::new(destructor));
        // SAFETY: `object` is a place for the result, and `destroy` takes `data` on any thread.
        output_address(|object| unsafe {
            create(object, data.cast(), destroy, 1, NO_DESTRUCTOR_SYNC)
        })
        .map(RawUserObject)
        // SAFETY: there is no object whose release could call `destroy`, so the box is ours.
        .inspect_err(|_| drop(unsafe { Box::from_raw(data) }))
    }

    unsafe fn graph_retain(&self, graph: RawGraph, object: RawUserObject) -> Status {
        let retain = self.driver()?.cuGraphRetainUserObject;
        // SAFETY: the caller's handles are live.
        check(unsafe { retain(pointer(graph.0), pointer(object.0), 1, 0) })
    }

    unsafe fn user_object_release(&self, object: RawUserObject) -> Status {
        // SAFETY: the caller has a reference to give up.
        check(unsafe { (self.driver()?.cuUserObjectRelease)(pointer(object.0), 1) })
    }
}
