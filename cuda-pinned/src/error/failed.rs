use std::fmt;

use super::Error;

/// An [`Error`], with the value that the failed call had taken.
///
/// `?` converts it into [`Error`] and drops the value.
pub struct Failed<T> {
    error: Error,
    value: Option<T>,
}

impl<T> Failed<T> {
    pub(crate) fn returning(error: Error, value: T) -> Self {
        Self {
            error,
            value: Some(value),
        }
    }

    pub(crate) fn leaked(error: Error) -> Self {
        Self { error, value: None }
    }

    #[cfg(feature = "dlpack")]
    pub(crate) fn map<U>(self, convert: impl FnOnce(T) -> U) -> Failed<U> {
        Failed {
            error: self.error,
            value: self.value.map(convert),
        }
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value, or `None` if the GPU may still be using it and it had to be leaked.
    pub fn into_inner(self) -> Option<T> {
        self.value
    }

    /// The error, and the value as [`into_inner`](Self::into_inner) gives it.
    pub fn into_parts(self) -> (Error, Option<T>) {
        (self.error, self.value)
    }
}

impl<T> From<Failed<T>> for Error {
    fn from(failed: Failed<T>) -> Self {
        failed.error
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
