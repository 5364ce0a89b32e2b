"""The exceptions. Failures of the operating system are plain `OSError`s."""


class Error(Exception):
    """The base of this package's exceptions. `code` is CUDA's error number, if CUDA gave one."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class ArgumentError(Error, ValueError):
    """An argument cannot be used, such as arrays whose shapes differ."""


class CheckpointError(Error, ValueError):
    """A checkpoint is damaged or incomplete, or lacks a tensor that was asked for."""


class MismatchError(CheckpointError, RuntimeError):
    """A checkpoint's names or shapes are not those of the model that it is to be loaded into."""


class OffloadedError(Error, RuntimeError):
    """A module was used while it is offloaded."""


class ChangedError(Error, RuntimeError):
    """A source of a move with `async_op=True` changed before `wait()`."""


class CudaError(Error, RuntimeError):
    """A CUDA call failed."""


class UnavailableError(CudaError):
    """There is no CUDA runtime, no driver or no such GPU, or this process is a forked child."""


class CaptureError(CudaError):
    """The call cannot be made while a stream captures a graph."""


class OutOfMemoryError(Error, MemoryError):
    """No more memory can be pinned."""
