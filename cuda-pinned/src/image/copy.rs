//! Copies of rectangles between host and device.

use std::ptr;

use bytemuck::Pod;

use super::{Limits, Planes};
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::runtime::Direction;
use crate::runtime::image::{Copy2d, Rows};
use crate::transfer::sealed::{Bind, Token};
use crate::transfer::{
    DeviceDestination, DeviceSource, HostDestination, HostSource, Scope, Stream, Submission,
    Transfer, Upload,
};

/// Checks every plane, then enqueues a copy for each.
///
/// # Safety
/// `host` is valid, and stays as the direction needs until the work ends: unwritten going up, and
/// unused coming down.
unsafe fn copy<'a, T: Pod, D: Pod, L: Planes>(
    submission: &mut Submission<'a>,
    direction: Direction,
    (host, on_host): (*const [T], L),
    (device, on_device): (impl Bind<D> + 'a, L),
) -> Result<()> {
    let limit = Limits::of(submission.device()).max_copy_pitch;
    let pairs = on_host.shapes(Token(())).zip(on_device.shapes(Token(())));
    for (here, there) in pairs.clone() {
        if (here.width, here.height) != (there.width, there.height) {
            let message =
                format!("the host side is {here} and the device side {there}; crop them alike");
            return Err(Error::new(ErrorKind::LengthMismatch, message));
        }
        here.require_within("host memory", host.len() * size_of::<T>())?;
        there.require_within("device memory", device.elements(Token(())) * size_of::<D>())?;
        let pitch = here.pitch.max(there.pitch);
        if pitch > limit && !(here.is_packed() && there.is_packed()) {
            let message = format!("the device copies pitches of up to {limit} bytes, not {pitch}");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
    }
    let pairs = pairs.filter(|(here, _)| !here.is_empty());
    if pairs.clone().next().is_none() {
        return Ok(());
    }
    let host = host.expose_provenance();
    for (here, _) in pairs.clone() {
        submission.host(host + here.offset, direction)?;
    }
    let device = device.bind(submission)?;
    for (here, there) in pairs {
        let copy = Copy2d {
            host: Rows {
                address: host + here.offset,
                pitch: here.pitch,
            },
            device: Rows {
                address: device + there.offset,
                pitch: there.pitch,
            },
            row_bytes: here.row_bytes(),
            height: here.height,
        };
        let bytes = copy.row_bytes * copy.height;
        if here.is_packed() && there.is_packed() {
            // SAFETY: the bytes lie in the bound device memory and in the caller's host memory.
            unsafe { submission.copy(direction, copy.host.address, copy.device.address, bytes) }?;
        } else {
            // SAFETY: the rows lie in the bound device memory and in the caller's host memory.
            unsafe { submission.copy_2d(direction, copy) }?;
        }
    }
    Ok(())
}

impl Stream {
    /// Starts copying the pixels at `from` in `source` to `to` in `destination`. Each is a
    /// [`Layout`](super::Layout), perhaps cropped, or a tuple of them. Padding is left as it is.
    ///
    /// `source` is an [`Image`](super::Image), a [`Texture`](super::Texture) or any pinned buffer.
    /// See [`image`](super) for an example.
    ///
    /// # Errors
    /// [`ErrorKind::LengthMismatch`] if the rectangles differ in size, [`ErrorKind::OutOfBounds`]
    /// if one leaves its memory, and [`ErrorKind::TooLarge`] for a pitch beyond
    /// [`Limits::max_copy_pitch`]: these enqueue nothing. Otherwise as [`upload`](Self::upload).
    pub fn upload_2d<T: Pod, D: Pod, L: Planes, B: HostSource<T>>(
        &self,
        source: B,
        from: L,
        destination: impl DeviceDestination<D>,
        to: L,
    ) -> Result<Upload<B>, Failed<B>> {
        Transfer::start(self, source, |submission, source| {
            let host = source.host_ptr(Token(()));
            // SAFETY: the transfer owns the source until the work ends, and only shares it.
            unsafe { copy(submission, Direction::Up, (host, from), (destination, to)) }
        })
    }

    /// Starts copying the pixels at `from` in `source` to `to` in `destination`.
    ///
    /// # Errors
    /// As [`upload_2d`](Self::upload_2d), and [`ErrorKind::ReadOnly`].
    pub fn download_2d<T: Pod, D: Pod, L: Planes, B: HostDestination<T>>(
        &self,
        source: impl DeviceSource<D>,
        from: L,
        destination: B,
        to: L,
    ) -> Result<Transfer<B>, Failed<B>> {
        Transfer::start(self, destination, |submission, destination| {
            let host = destination.host_ptr_mut(Token(())).cast_const();
            // SAFETY: the transfer owns the destination until the work ends, and shows none of it.
            unsafe { copy(submission, Direction::Down, (host, to), (source, from)) }
        })
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Enqueues a copy of the pixels at `from` in `source`, such as
    /// [`Image::as_bytes`](super::Image::as_bytes), to `to` in `destination`.
    ///
    /// # Errors
    /// As [`Stream::upload_2d`].
    pub fn upload_2d<T: Pod, D: Pod, L: Planes>(
        &'scope self,
        source: &'scope [T],
        from: L,
        destination: impl DeviceDestination<D>,
        to: L,
    ) -> Result<()> {
        let host = ptr::from_ref(source);
        // SAFETY: the source is borrowed for the whole scope, which waits for the copy.
        self.submit(|submission| unsafe {
            copy(submission, Direction::Up, (host, from), (destination, to))
        })
    }

    /// Enqueues a copy of the pixels at `from` in `source` to `to` in `destination`.
    ///
    /// # Errors
    /// As [`Stream::download_2d`].
    pub fn download_2d<T: Pod, D: Pod, L: Planes>(
        &'scope self,
        source: impl DeviceSource<D>,
        from: L,
        destination: &'scope mut [T],
        to: L,
    ) -> Result<()> {
        let host = ptr::from_mut(destination).cast_const();
        // SAFETY: the destination is borrowed exclusively for the whole scope, which waits.
        self.submit(|submission| unsafe {
            copy(submission, Direction::Down, (host, to), (source, from))
        })
    }
}
