//! The library's errors as the exceptions of `cuda_pinned._errors`.
#![forbid(unsafe_code)]

use cuda_pinned::{CudaError, Error, ErrorKind};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;

/// What a call can end in. It becomes an exception once the thread has the GIL again.
#[derive(Debug)]
pub enum Failure {
    Library(Error),
    Python(PyErr),
    /// The name of an exception class, and the message.
    Named(&'static str, String),
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl<T> From<cuda_pinned::Failed<T>> for Failure {
    fn from(failed: cuda_pinned::Failed<T>) -> Self {
        Self::Library(failed.into())
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::Python(os_error(&error, error.to_string()))
    }
}

/// Python picks the subclass, such as `FileNotFoundError`, from the number.
fn os_error(cause: &std::io::Error, message: String) -> PyErr {
    match cause.raw_os_error() {
        Some(number) if cfg!(unix) => PyOSError::new_err((number, message)),
        _ => std::io::Error::new(cause.kind(), message).into(),
    }
}

fn class_of(error: &Error) -> &'static str {
    use CudaError::{InsufficientDriver, InvalidDevice, NoDevice, StubLibrary};
    match (error.kind(), error.cuda()) {
        (ErrorKind::NotInstalled | ErrorKind::Forked, _)
        | (_, Some(InsufficientDriver | InvalidDevice | NoDevice | StubLibrary)) => {
            "UnavailableError"
        }
        (ErrorKind::OutOfMemory | ErrorKind::PoolFull | ErrorKind::TooLarge, _) => {
            "OutOfMemoryError"
        }
        (ErrorKind::Capturing, _) | (_, Some(CudaError::StreamCaptureUnsupported)) => {
            "CaptureError"
        }
        (ErrorKind::Checkpoint, _) => "CheckpointError",
        (_, Some(_)) => "CudaError",
        _ => "ArgumentError",
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let (class, message, code) = match failure {
            Failure::Python(error) => return error,
            Failure::Named(class, message) => (class, message, None),
            Failure::Library(error) => match error.io() {
                Some(cause) if error.kind() == ErrorKind::Io => {
                    return os_error(cause, error.to_string());
                }
                _ => {
                    let code = error.cuda().map(CudaError::code);
                    (class_of(&error), error.to_string(), code)
                }
            },
        };
        Python::attach(|py| {
            let errors = py.import("cuda_pinned._errors");
            let made = errors.and_then(|errors| errors.getattr(class)?.call1((message, code)));
            made.map_or_else(|error| error, PyErr::from_value)
        })
    }
}
