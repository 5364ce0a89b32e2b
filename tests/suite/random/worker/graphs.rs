//! What a worker does with views and graphs.

use cuda_pinned::gather::Piece;
use cuda_pinned::{HostView, Stream};
use cuda_pinned_rig::data;

use super::{Worker, end};
use crate::harness::Outcome;

impl Worker<'_> {
    /// Nothing but the stream keeps the source.
    pub(super) fn enqueue_views(&mut self) -> Outcome {
        let (source, back) = (self.any_block()?, HostView::from(self.any_block()?));
        let (target, whole) = (self.target(&source), [Piece::new(source.len())]);
        match (HostView::from(source), self.rng.bool()) {
            (view, true) => self.stream().enqueue_upload(&view, target),
            (view, false) => self
                .stream()
                .enqueue_upload_pieces([&view], [target], whole),
        }?;
        let (range, from) = self.place(back.len());
        let download = self.stream().download(from, back)?;
        let expected = self.model[range].to_vec();
        let check = move |back: HostView<u8>| Ok(data::compare(&back.to_vec(), &expected)?);
        (self.backlog).push(Box::new(move |rng| end(rng, download, check)));
        Ok(())
    }

    /// The last replay is left in flight, with nothing else to keep its memory.
    pub(super) fn replay_a_graph(&mut self) -> Outcome {
        let input = HostView::from(self.any_block()?);
        let mut bytes = self.noise(input.len());
        let output = HostView::from(self.block(bytes)?);
        let ((range, target), whole) = (self.place(input.len()), [Piece::new(input.len())]);
        // A stream of its own, since memory is freed on the others at any moment.
        let (rig, by_kernel) = (&self.shared.rig, self.rng.bool());
        let recorder = Stream::new(rig.device())?;
        let graph = rig.capture(&recorder, || {
            if by_kernel {
                recorder.enqueue_upload_pieces([&input], [&target], whole)?;
                return Ok(recorder.enqueue_download_pieces([&target], [&output], whole)?);
            }
            recorder.enqueue_upload(&input, &target)?;
            Ok(recorder.enqueue_download(&target, &output)?)
        })?;
        for _ in 0..self.rng.u8(1..4) {
            bytes = self.noise(input.len());
            input.write(bytes)?;
            graph.launch(self.stream())?;
            self.stream().synchronize()?;
            data::compare(&output.to_vec(), bytes)?;
        }
        self.model[range].copy_from_slice(bytes);
        Ok(graph.launch(self.stream())?)
    }
}
