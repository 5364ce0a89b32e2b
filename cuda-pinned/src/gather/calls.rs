//! The calls that run a plan, owned and scoped.

use std::ptr;

use super::plan::Sealed;
use super::run::HostBuffers;
use super::{Method, Pieces, Plan};
use crate::error::{Failed, Result};
use crate::runtime::Direction;
use crate::transfer::sealed::Token;
use crate::transfer::{
    DeviceDestination, DeviceSource, HostDestination, HostSource, Scope, Stream, Submission,
    Transfer, Upload,
};

fn shared<'a, T: 'a, H>(buffers: impl IntoIterator<Item = &'a H>) -> HostBuffers
where
    H: AsRef<[T]> + ?Sized + 'a,
{
    HostBuffers::new(buffers.into_iter().map(|one| ptr::from_ref(one.as_ref())))
}

impl Stream {
    /// Starts copying pieces of `sources` into `destinations`. It takes the buffers until the last
    /// piece has moved. See [`gather`](crate::gather) for an example.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if a piece does not lie within its buffers,
    /// and [`Overlap`](crate::ErrorKind::Overlap) if two would write the same byte; neither moves
    /// any piece. Otherwise as [`upload`](Self::upload). The buffers come back.
    pub fn upload_pieces<T: Copy, B: HostSource<T>>(
        &self,
        sources: Vec<B>,
        destinations: impl IntoIterator<Item: DeviceDestination<T>>,
        pieces: impl Pieces,
    ) -> Result<Upload<Vec<B>>, Failed<Vec<B>>> {
        let devices = Vec::from_iter(destinations);
        Transfer::start(self, sources, |submission, sources| {
            let hosts = HostBuffers::new(sources.iter().map(|one| one.host_ptr(Token(()))));
            // SAFETY: the transfer owns the sources until the work ends, and only shares them.
            pieces.with_plan(Token(()), |plan| unsafe {
                plan.run(submission, Direction::Up, &hosts, devices)
            })
        })
    }

    /// Starts copying pieces of `sources` into `destinations`. It takes the buffers until the last
    /// piece has moved. What no piece covers stays as it was.
    ///
    /// # Errors
    /// As [`upload_pieces`](Self::upload_pieces), and [`ReadOnly`](crate::ErrorKind::ReadOnly).
    pub fn download_pieces<T: Copy, B: HostDestination<T>>(
        &self,
        sources: impl IntoIterator<Item: DeviceSource<T>>,
        destinations: Vec<B>,
        pieces: impl Pieces,
    ) -> Result<Transfer<Vec<B>>, Failed<Vec<B>>> {
        let devices = Vec::from_iter(sources);
        Transfer::start(self, destinations, |submission, destinations| {
            let are_views = destinations.iter().any(|one| one.is_view(Token(())));
            let slices = destinations.iter_mut();
            let mut hosts =
                HostBuffers::new(slices.map(|one| one.host_ptr_mut(Token(())).cast_const()));
            hosts.may_overlap = are_views;
            // SAFETY: the transfer owns the destinations until the work ends, and shows none of
            // them; each is a view or the only way to its elements. A `DeviceSource` holds valid elements.
            pieces.with_plan(Token(()), |plan| unsafe {
                plan.run(submission, Direction::Down, &hosts, devices)
            })
        })
    }
}

fn exclusive<'a, T: 'a, H>(buffers: impl IntoIterator<Item = &'a mut H>) -> HostBuffers
where
    H: AsMut<[T]> + ?Sized + 'a,
{
    let slices = buffers.into_iter().map(|one| ptr::from_mut(one.as_mut()));
    HostBuffers::new(slices.map(<*mut [T]>::cast_const))
}

impl<'scope> Scope<'scope, '_> {
    /// Enqueues copies of pieces of `sources` into `destinations`.
    ///
    /// If any source in use is not pinned, the pieces move by [`Method::Loop`]. Buffers in an `Arc`,
    /// or of several types, go in as slices: `buffers.iter().map(|one| &one[..])`.
    ///
    /// # Errors
    /// As [`Stream::upload_pieces`].
    pub fn upload_pieces<T: Copy + 'scope, H: AsRef<[T]> + ?Sized + 'scope>(
        &'scope self,
        sources: impl IntoIterator<Item = &'scope H>,
        destinations: impl IntoIterator<Item: DeviceDestination<T>>,
        pieces: impl Pieces,
    ) -> Result<()> {
        let (hosts, devices) = (shared(sources), Vec::from_iter(destinations));
        self.submit(|submission| {
            // SAFETY: the sources are borrowed for the whole scope, which waits for the work.
            pieces.with_plan(Token(()), |plan| unsafe {
                plan.run(submission, Direction::Up, &hosts, devices)
            })
        })
    }

    /// Enqueues copies of pieces of `sources` into `destinations`.
    ///
    /// ```
    /// use cuda_pinned::gather::Piece;
    /// use cuda_pinned::{DeviceBuf, PinnedBuf, Stream};
    /// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
    /// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u32>::zeroed(&gpu, 100)?);
    /// let mut host = PinnedBuf::from_slice(&gpu, &[1; 5])?;
    /// let pieces = [Piece::new(1).device(0, 50), Piece::new(2).host(0, 3)];
    /// stream.scope(|s| s.download_pieces([&dev], [&mut host], pieces))?;
    /// assert_eq!(host[..], [0, 1, 1, 0, 0]);
    /// # Ok::<(), cuda_pinned::Error>(())
    /// ```
    ///
    /// # Errors
    /// As [`Stream::download_pieces`].
    pub fn download_pieces<T: Copy + 'scope, H: AsMut<[T]> + ?Sized + 'scope>(
        &'scope self,
        sources: impl IntoIterator<Item: DeviceSource<T>>,
        destinations: impl IntoIterator<Item = &'scope mut H>,
        pieces: impl Pieces,
    ) -> Result<()> {
        let devices = Vec::from_iter(sources);
        let hosts = exclusive(destinations);
        self.submit(|submission| {
            // SAFETY: each destination is borrowed exclusively for the whole scope, which waits for
            // the work. A `DeviceSource` holds valid elements.
            pieces.with_plan(Token(()), |plan| unsafe {
                plan.run(submission, Direction::Down, &hosts, devices)
            })
        })
    }
}

impl Plan {
    /// The method that a run on `stream` with these host buffers would use. It moves nothing, and
    /// loads the kernel if that run would.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) for the host side,
    /// [`Capturing`](crate::ErrorKind::Capturing), or if the context is lost.
    pub fn method<'a, T: 'a, H: AsRef<[T]> + ?Sized + 'a>(
        &self,
        stream: &Stream,
        hosts: impl IntoIterator<Item = &'a H>,
    ) -> Result<Method> {
        let hosts = shared(hosts);
        self.with_plan(Token(()), |plan| {
            plan.choose(&mut Submission::new(stream), &hosts)
        })
    }
}
