//! What the cases of copies with no handle share.

use std::error::Error;
use std::thread;
use std::time::Duration;

use cuda_pinned::gather::{self, Piece};
use cuda_pinned::{HostView, Stream, alloc, register};
use cuda_pinned_rig::{Graph, Rig, data};

use crate::fixture::{Flag, LEN, Owner, eventually, foreign_view, values};
use crate::harness::Outcome;

type Made<T> = Result<T, Box<dyn Error>>;

/// Tells whether the two sides of a copy have been released.
#[derive(Default)]
pub struct Sides([Flag; 2]);

impl Sides {
    /// Enqueues a copy of [`values`] to the device and from there into `output`, and keeps no
    /// handle to its source or to the device memory.
    pub fn round_trip<'a>(
        &self,
        rig: &Rig,
        stream: &'a Stream,
        output: &'a HostView<u32>,
    ) -> Made<impl FnOnce() -> cuda_pinned_rig::Result + Clone + use<'a>> {
        let owner = register(rig.device(), Owner::new(self.0[0].on_drop()));
        let input = HostView::from(owner.map_err(cuda_pinned::Error::from)?);
        let dev = foreign_view(rig, self.0[1].on_drop())?;
        Ok(move || {
            stream.enqueue_upload(&input, &dev)?;
            Ok(stream.enqueue_download_pieces([dev], [output], [Piece::new(LEN)])?)
        })
    }

    pub fn are_alive(&self) -> bool {
        !self.0.iter().any(Flag::is_raised)
    }

    #[track_caller]
    pub fn expect_alive(&self, rig: &Rig) {
        // CUDA runs a user object's destructor a little later, on a thread of its own.
        if rig.as_sim().is_none() {
            thread::sleep(Duration::from_millis(200));
        }
        rig.device().reclaim();
        assert!(self.are_alive(), "released too early");
    }

    #[track_caller]
    pub fn expect_released(&self, rig: &Rig) {
        eventually(|| self.0.iter().all(Flag::is_raised));
        rig.device().reclaim();
    }
}

/// A stream and a view of `LEN` zeroes. The kernel is loaded, which a held stream would hold up.
pub fn start(rig: &Rig) -> Made<(Stream, HostView<u32>)> {
    let gpu = rig.device();
    gather::load_kernel(gpu)?;
    Ok((Stream::new(gpu)?, alloc(gpu, LEN)?.into()))
}

pub fn expect_replay(graph: &Graph, stream: &Stream, output: &HostView<u32>) -> Outcome {
    output.write(&[0; LEN])?;
    graph.launch(stream)?;
    stream.synchronize()?;
    Ok(data::compare(&output.to_vec(), &values())?)
}
