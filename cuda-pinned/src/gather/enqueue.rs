//! The calls that run a plan on views, with no handle, and in a capture too.

use bytemuck::Pod;

use super::Pieces;
use super::run::HostBuffers;
use crate::error::Result;
use crate::memory::HostView;
use crate::runtime::Direction;
use crate::transfer::sealed::{Bind, Token};
use crate::transfer::{DeviceDestination, DeviceSource, Stream};

impl Stream {
    /// As [`enqueue_upload`](Self::enqueue_upload), for pieces of `sources` and `destinations`.
    ///
    /// Small pieces are moved by one kernel, even if there is only one of them: between other
    /// kernels that costs less than a copy call. Large pieces go to the copy engines, and a capture
    /// gets a node for each of those.
    ///
    /// ```
    /// use cuda_pinned::gather::{Piece, Plan};
    /// use cuda_pinned::{DeviceBuf, HostView, PinnedBuf, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// # let stream = Stream::new(&gpu)?;
    /// let inputs = HostView::from(PinnedBuf::from_slice(&gpu, &[10u32, 11, 0, 1])?);
    /// let (tokens, positions) = (DeviceBuf::zeroed(&gpu, 2)?, DeviceBuf::zeroed(&gpu, 2)?);
    /// let plan = Plan::new([Piece::new(2), Piece::new(2).host(0, 2).device(1, 0)]);
    /// stream.enqueue_upload_pieces([&inputs], [&tokens, &positions], &plan)?;
    ///
    /// stream.enqueue_download_pieces([&positions], [&inputs], [Piece::new(2)])?;
    /// stream.synchronize()?;
    /// assert_eq!(inputs.to_vec(), [0, 1, 0, 1]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`enqueue_upload`](Self::enqueue_upload) and [`upload_pieces`](Self::upload_pieces).
    pub fn enqueue_upload_pieces<'v, T: Pod>(
        &self,
        sources: impl IntoIterator<Item = &'v HostView<T>>,
        destinations: impl IntoIterator<Item: DeviceDestination<T>>,
        pieces: impl Pieces,
    ) -> Result<()> {
        let (hosts, devices) = (Vec::from_iter(sources), Vec::from_iter(destinations));
        self.enqueue_pieces(Direction::Up, &hosts, devices, pieces)
    }

    /// As [`enqueue_upload_pieces`](Self::enqueue_upload_pieces), from the device. What no piece
    /// covers stays as it was.
    ///
    /// # Errors
    /// As [`enqueue_download`](Self::enqueue_download) and
    /// [`download_pieces`](Self::download_pieces).
    pub fn enqueue_download_pieces<'v, T: Pod>(
        &self,
        sources: impl IntoIterator<Item: DeviceSource<T>>,
        destinations: impl IntoIterator<Item = &'v HostView<T>>,
        pieces: impl Pieces,
    ) -> Result<()> {
        let (hosts, devices) = (Vec::from_iter(destinations), Vec::from_iter(sources));
        self.enqueue_pieces(Direction::Down, &hosts, devices, pieces)
    }

    fn enqueue_pieces<T: Pod>(
        &self,
        direction: Direction,
        views: &[&HostView<T>],
        devices: Vec<impl Bind<T>>,
        pieces: impl Pieces,
    ) -> Result<()> {
        let mut hosts = HostBuffers::new(views.iter().map(|one| one.as_raw_slice().cast_const()));
        hosts.may_overlap = true;
        let can_be_kept = devices.iter().all(|one| one.as_view(Token(())).is_some());
        self.submit_views(views, can_be_kept, |submission| {
            pieces.with_plan(Token(()), |plan| {
                let plan = plan.for_a_step(size_of::<T>());
                // SAFETY: the submission keeps the views, and any bytes are valid elements.
                unsafe { plan.run(submission, direction, &hosts, devices) }
            })
        })
    }
}
