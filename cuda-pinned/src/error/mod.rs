//! What can go wrong, and how it is reported.
#![forbid(unsafe_code)]

mod code;
mod failed;

use std::sync::Arc;
use std::{fmt, io};

pub use code::CudaError;
pub use failed::Failed;

/// A result whose error is this crate's [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Makes a call whose failure would cost a leak or an abort, up to three times.
pub(crate) fn with_retries<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    (1..3).fold(call(), |last, _| match last {
        Err(error) if !error.ends_all_work() => call(),
        settled => settled,
    })
}

/// The cause of an [`Error`], for code that reacts to it.
///
/// Each kind has a number that never changes, for bindings to pass on. New kinds get new numbers.
/// Zero is a kind too, and does not mean success.
///
/// ```
/// assert_eq!(cuda_pinned::ErrorKind::OutOfMemory as u32, 2);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No usable libcudart was found. The message lists what was tried.
    NotInstalled = 0,
    /// A CUDA call failed for a reason with no kind of its own. See [`Error::cuda`].
    Cuda = 1,
    /// The host or the device has too little free memory.
    OutOfMemory = 2,
    /// A pool has no room under its limit. Freeing some of its buffers makes room.
    PoolFull = 3,
    /// The request could never be met: its size overflows or passes a fixed limit.
    TooLarge = 4,
    /// An argument makes no sense. The message names it.
    InvalidArgument = 5,
    /// The two sides of a copy differ in length.
    LengthMismatch = 6,
    /// A tensor's elements are not of the type that was asked for.
    TypeMismatch = 7,
    /// A tensor's elements do not follow one another in row-major order.
    NotContiguous = 8,
    /// A range does not lie within its buffer.
    OutOfBounds = 9,
    /// Two pieces of one call would write the same memory.
    Overlap = 10,
    /// An address or a size is not a multiple of what it must be.
    Misaligned = 11,
    /// The destination of a copy is read-only.
    ReadOnly = 12,
    /// The call needs memory that is pinned for its device.
    NotPinned = 13,
    /// A stream, an event or memory belongs to another device or context.
    WrongDevice = 14,
    /// The stream is capturing a graph, which would run the work later and unwatched.
    Capturing = 15,
    /// The stream handle means different streams on different threads.
    AmbiguousStream = 16,
    /// The process is a forked child, where CUDA does not work.
    Forked = 17,
    /// The device or this CUDA version cannot do it.
    Unsupported = 18,
    /// The deadline passed.
    TimedOut = 19,
    /// The caller stopped the job.
    Cancelled = 20,
    /// A call into the OS, a reader or a writer failed. See [`Error::io`].
    Io = 21,
    /// A checkpoint is damaged, incomplete or ambiguous, or lacks a tensor that was asked for.
    Checkpoint = 22,
}

/// A failure: what was tried, with which size, why it failed and what to do.
#[derive(Clone)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    cause: Cause,
    call: Option<&'static str>,
    bytes: Option<usize>,
    transferred: Option<u64>,
    /// Which part of a larger request failed.
    place: Option<String>,
}

#[derive(Clone)]
enum Cause {
    Refused(String),
    Cuda(CudaError),
    Io(Arc<io::Error>),
}

impl Error {
    /// One of the library's own refusals.
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::with_cause(kind, Cause::Refused(message.into()), None)
    }

    #[cold]
    pub(crate) fn from_cuda(call: &'static str, code: CudaError) -> Self {
        Self::from(code).in_call(call)
    }

    #[cold]
    pub(crate) fn from_io(call: &'static str, error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::OutOfMemory => ErrorKind::OutOfMemory,
            _ => ErrorKind::Io,
        };
        Self::with_cause(kind, Cause::Io(Arc::new(error)), Some(call))
    }

    fn with_cause(kind: ErrorKind, cause: Cause, call: Option<&'static str>) -> Self {
        Self(Box::new(Details {
            kind,
            cause,
            call,
            bytes: None,
            transferred: None,
            place: None,
        }))
    }

    pub(crate) fn in_call(mut self, call: &'static str) -> Self {
        self.0.call = Some(call);
        self
    }

    pub(crate) fn with_bytes(mut self, bytes: usize) -> Self {
        self.0.bytes = Some(bytes);
        self
    }

    pub(crate) fn after(mut self, transferred: u64) -> Self {
        self.0.transferred = Some(transferred);
        self
    }

    pub(crate) fn at(mut self, place: String) -> Self {
        self.0.place = Some(place);
        self
    }

    /// Whether the context that gave this error touches none of this process's memory any more.
    /// It proves nothing about other devices: their work goes on, and they still know its pins.
    pub(crate) fn ends_all_work(&self) -> bool {
        self.kind() == ErrorKind::Forked || self.cuda().is_some_and(CudaError::is_fatal)
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The code that CUDA returned, if a CUDA call failed.
    pub fn cuda(&self) -> Option<CudaError> {
        match self.0.cause {
            Cause::Cuda(code) => Some(code),
            _ => None,
        }
    }

    /// The error of the OS, the reader or the writer, if one of them failed.
    pub fn io(&self) -> Option<&io::Error> {
        match &self.0.cause {
            Cause::Io(error) => Some(error),
            _ => None,
        }
    }

    /// The name of the call that failed, such as `cudaHostRegister` or `mmap`.
    pub fn call(&self) -> Option<&'static str> {
        self.0.call
    }

    /// The size of the request that failed.
    pub fn bytes(&self) -> Option<usize> {
        self.0.bytes
    }

    /// How far a [`Stager`](crate::Stager) got: this many bytes, from the start, were moved.
    pub fn transferred(&self) -> Option<u64> {
        self.0.transferred
    }
}

fn advice(code: CudaError) -> Option<&'static str> {
    Some(match code {
        CudaError::MemoryAllocation => "free some memory or ask for less",
        CudaError::InsufficientDriver => {
            "this needs an NVIDIA GPU, and a driver as new as libcudart's major version"
        }
        CudaError::NoDevice => "check `nvidia-smi` and CUDA_VISIBLE_DEVICES",
        CudaError::InitializationError => "CUDA does not work in a child forked after its start",
        CudaError::HostMemoryAlreadyRegistered => "unregister the overlapping range, or use it",
        CudaError::HostMemoryNotRegistered => "pass the start of a live registration",
        _ if code.is_fatal() => "the GPU context is lost, so restart the process",
        _ => return None,
    })
}

/// Neither limit has a code of its own, or can be asked for.
fn advice_on_size(call: &str, bytes: usize, code: CudaError) -> Option<&'static str> {
    use CudaError::{InvalidValue, MemoryAllocation, OperatingSystem};

    if call != "cudaHostRegister"
        || !matches!(code, InvalidValue | MemoryAllocation | OperatingSystem)
    {
        return None;
    }
    match bytes as u64 {
        bytes if bytes >= 512 << 30 => Some(
            "the driver refuses one registration of 512 GiB or more, so use several smaller buffers",
        ),
        bytes if bytes > 2 << 30 => Some(
            "Linux 6.11 to 6.13 refuse one registration of more than 2 GiB, so on those use \
             several smaller buffers, `AllocOptions::driver_allocated` or another kernel",
        ),
        _ => None,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(place) = &self.0.place {
            write!(f, "{place}: ")?;
        }
        match (self.0.call, self.0.bytes) {
            (Some(call), Some(bytes)) => write!(f, "{call} of {bytes} bytes failed: ")?,
            (Some(call), None) => write!(f, "{call} failed: ")?,
            (None, _) => {}
        }
        match &self.0.cause {
            Cause::Refused(message) => f.write_str(message)?,
            Cause::Io(error) => error.fmt(f)?,
            Cause::Cuda(code) => {
                code.fmt(f)?;
                let request = self.0.call.zip(self.0.bytes);
                let on_size = request.and_then(|(call, bytes)| advice_on_size(call, bytes, *code));
                for advice in [advice(*code), on_size].into_iter().flatten() {
                    write!(f, "; {advice}")?;
                }
            }
        }
        match self.0.transferred {
            Some(bytes) => write!(f, " ({bytes} bytes were moved before that)"),
            None => Ok(()),
        }
    }
}

// `main` and `unwrap` print this form, so it carries the whole sentence.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for Error {}

impl From<CudaError> for Error {
    fn from(code: CudaError) -> Self {
        let kind = match code {
            CudaError::MemoryAllocation => ErrorKind::OutOfMemory,
            CudaError::NotSupported => ErrorKind::Unsupported,
            _ => ErrorKind::Cuda,
        };
        Self::with_cause(kind, Cause::Cuda(code), None)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (error.io(), error.kind()) {
            (Some(cause), _) => cause.kind(),
            (None, ErrorKind::OutOfMemory | ErrorKind::PoolFull) => io::ErrorKind::OutOfMemory,
            (None, ErrorKind::TimedOut) => io::ErrorKind::TimedOut,
            (None, ErrorKind::Unsupported) => io::ErrorKind::Unsupported,
            (None, _) => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use super::ErrorKind::*;

    #[test]
    fn kinds_keep_their_numbers() {
        let kinds = [
            NotInstalled,
            Cuda,
            OutOfMemory,
            PoolFull,
            TooLarge,
            InvalidArgument,
            LengthMismatch,
            TypeMismatch,
            NotContiguous,
            OutOfBounds,
            Overlap,
            Misaligned,
            ReadOnly,
            NotPinned,
            WrongDevice,
            Capturing,
            AmbiguousStream,
            Forked,
            Unsupported,
            TimedOut,
            Cancelled,
            Io,
            Checkpoint,
        ];
        for (kind, number) in kinds.into_iter().zip(0..) {
            assert_eq!(kind as u32, number, "{kind:?}");
        }
    }
}
