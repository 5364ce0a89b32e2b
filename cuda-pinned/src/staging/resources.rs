//! What the clones of a stager and their jobs share.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::blocks::Blocks;
use super::tuning::Tuning;
use crate::device::Device;
use crate::error::Result;
use crate::os::team::Cpus;
use crate::transfer::{Stream, Submission};

pub(super) struct Resources {
    pub blocks: Blocks,
    pub threads: usize,
    pub cpus: Cpus,
    pub tuning: Tuning,
}

impl Resources {
    pub fn submission<'a>(&self, stream: &'a Stream) -> Result<Submission<'a>> {
        // The blocks are portable, but a simulator's are not pinned for another or for a real GPU.
        if !Arc::ptr_eq(self.device().backend(), stream.device().backend()) {
            self.device().require_own("the stream", stream.device())?;
        }
        Ok(Submission::new(stream))
    }

    pub fn device(&self) -> &Device {
        self.blocks.device()
    }
}
