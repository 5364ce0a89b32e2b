//! Staged copies that are awaited or cancelled.

use cuda_pinned_rig::data;

use super::Worker;
use crate::fixture::{Flag, block_on, is_pending};
use crate::harness::Outcome;

impl Worker<'_> {
    pub(super) fn await_a_staged_copy(&mut self) -> Outcome {
        let (stager, len) = (&self.shared.stager, self.len());
        let bytes = self.noise(len);
        if self.rng.bool() {
            let target = self.target(bytes);
            let back = block_on(stager.upload_async(self.stream(), bytes.to_vec(), target))?;
            return Ok(data::compare(&back, bytes)?);
        }
        let (range, source) = self.place(len);
        let back = block_on(stager.download_async(self.stream(), source, bytes.to_vec()))?;
        Ok(data::compare(&back, &self.model[range])?)
    }

    /// A download, since the model cannot tell how far a cancelled upload has got.
    pub(super) fn cancel_a_staged_copy(&mut self) -> Outcome {
        let len = self.len();
        let (_, source) = self.place(len);
        let mut copy = (self.shared.stager).download_async(self.stream(), source, vec![0; len]);
        if self.rng.bool() {
            is_pending(&mut copy, &Flag::default().waker());
        }
        Ok(())
    }
}
