//! Copies of views that give no handle, and that a capturing stream records.

use bytemuck::Pod;

use super::sealed::{Bind, Token};
use super::{DeviceDestination, DeviceSource, InFlight, Stream, Submission, SubmitError};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::HostView;
use crate::runtime::Direction;

impl Stream {
    /// Enqueues a copy of `source` to the device, or records it if the stream is capturing a graph.
    ///
    /// There is no handle. Both sides stay alive until the stream has passed the copy, or until
    /// the graph, its clones, its executables and their launches are all gone. The copy reads what
    /// the view holds when its turn comes, so wait for the stream before you write the view again.
    ///
    /// For several small copies, [`enqueue_upload_pieces`](Self::enqueue_upload_pieces) is faster.
    ///
    /// ```
    /// use cuda_pinned::{DeviceBuf, HostView, Stream};
    /// let sim = cuda_pinned::sim::Sim::new();
    /// let gpu = sim.device(0)?;
    /// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u32>::zeroed(&gpu, 1)?);
    /// let input = HostView::from(cuda_pinned::alloc(&gpu, 1)?);
    /// let output = HostView::from(cuda_pinned::alloc(&gpu, 1)?);
    ///
    /// // On a GPU, begin and end the capture with any CUDA binding.
    /// let graph = sim.capture(&stream, || {
    ///     stream.enqueue_upload(&input, &dev)?;
    ///     stream.enqueue_download(&dev, &output)
    /// })?;
    /// for token in [7, 8] {
    ///     input.write(&[token])?;
    ///     graph.launch(&stream)?;
    ///     stream.synchronize()?;
    ///     assert_eq!(output.to_vec(), [token]);
    /// }
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] and [`ErrorKind::WrongDevice`]. [`ErrorKind::Capturing`] if
    /// the capture is invalid already, or if the device memory is borrowed from another library
    /// and so cannot be kept for a graph. These enqueue nothing, and leave a capture as it was.
    pub fn enqueue_upload<T: Pod>(
        &self,
        source: &HostView<T>,
        destination: impl DeviceDestination<T>,
    ) -> Result<()> {
        self.enqueue_copy(Direction::Up, source, destination)
    }

    /// As [`enqueue_upload`](Self::enqueue_upload), from the device into `destination`. Wait for
    /// the stream before you read the view.
    ///
    /// # Errors
    /// As [`enqueue_upload`](Self::enqueue_upload), and [`ErrorKind::ReadOnly`].
    pub fn enqueue_download<T: Pod>(
        &self,
        source: impl DeviceSource<T>,
        destination: &HostView<T>,
    ) -> Result<()> {
        self.enqueue_copy(Direction::Down, destination, source)
    }

    fn enqueue_copy<T: Pod>(
        &self,
        direction: Direction,
        host: &HostView<T>,
        device: impl Bind<T>,
    ) -> Result<()> {
        let can_be_kept = device.as_view(Token(())).is_some();
        self.submit_views(&[host], can_be_kept, |submission| {
            // SAFETY: the submission keeps the view, and any bytes are valid elements.
            unsafe { submission.copy_slice(direction, host.as_raw_slice(), device) }
        })
    }

    /// Has `enqueue` start or record work on `hosts`, and keeps them for as long as that needs.
    /// `can_be_kept` says whether all of the device memory can be kept as well.
    pub(crate) fn submit_views<'a, T: Pod>(
        &'a self,
        hosts: &[&HostView<T>],
        can_be_kept: bool,
        enqueue: impl FnOnce(&mut Submission<'a>) -> Result<()>,
    ) -> Result<()> {
        let mut submission = Submission::joining_any_capture(self)?;
        if submission.is_recording() && !can_be_kept {
            let message = "a graph could outlive device memory that is only borrowed; pass a \
                           `DeviceBuf`, or give the memory to `DeviceView::from_raw` as its owner";
            return Err(Error::new(ErrorKind::Capturing, message));
        }
        // Usually each view has device memory of its own.
        submission.reserve(2 * hosts.len());
        for host in hosts {
            submission.keep(host.memory.clone());
        }
        let enqueued = enqueue(&mut submission);
        let work = submission.finish(enqueued);
        work.map(InFlight::detach).map_err(SubmitError::into_error)
    }
}
