use std::sync::{Mutex, PoisonError};
use std::{fmt, io};

use super::Error;

/// An [`Error`], with the value that the failed call had taken.
///
/// `?` converts it into [`Error`] or [`io::Error`] and drops the value. Boxed as a `dyn Error`, it
/// keeps the value, which may be a pool's block, for as long as the box lives. To box the
/// [`Error`] alone, which callers can downcast to, write `.map_err(Error::from)?`.
///
/// ```
/// use cuda_pinned::{DeviceBuf, ErrorKind, PinnedBuf, Stream};
/// # let gpu = cuda_pinned::sim::Sim::new().device(0)?;
/// let (stream, dev) = (Stream::new(&gpu)?, DeviceBuf::<u8>::zeroed(&gpu, 2)?);
/// let failed = stream.upload(PinnedBuf::from_slice(&gpu, &[1, 2, 3])?, &dev).unwrap_err();
/// assert_eq!(failed.error().kind(), ErrorKind::LengthMismatch);
/// assert_eq!(failed.into_inner().unwrap()[..], [1, 2, 3]);
/// # Ok::<(), cuda_pinned::Error>(())
/// ```
pub struct Failed<T> {
    error: Error,
    /// Never locked: it makes this `Sync` for any `T` that is `Send`, as boxed errors must be.
    value: Option<Mutex<T>>,
}

impl<T> Failed<T> {
    pub(crate) fn returning(error: Error, value: T) -> Self {
        Self {
            error,
            value: Some(Mutex::new(value)),
        }
    }

    pub(crate) fn leaked(error: Error) -> Self {
        Self { error, value: None }
    }

    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Failed<U> {
        let (error, value) = self.into_parts();
        Failed {
            error,
            value: value.map(convert).map(Mutex::new),
        }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value, or `None` if the GPU may still be using it and it had to be leaked.
    pub fn into_inner(self) -> Option<T> {
        self.into_parts().1
    }

    /// The error, and the value as [`into_inner`](Self::into_inner) gives it.
    pub fn into_parts(self) -> (Error, Option<T>) {
        let value = self
            .value
            .map(|value| value.into_inner().unwrap_or_else(PoisonError::into_inner));
        (self.error, value)
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
    }
}

impl<T> From<Failed<T>> for io::Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error.into()
    }
}

impl<T> fmt::Display for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Failed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Failed<T> {}
