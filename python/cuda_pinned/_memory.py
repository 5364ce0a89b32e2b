"""Pinned arrays, and when their memory is used again."""

import importlib
import math
import operator
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from cuda_pinned import _frameworks, _native
from cuda_pinned._errors import ArgumentError, CaptureError, OutOfMemoryError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

_quarantine_limit = 1 << 30


class MemoryStats(NamedTuple):
    """The pool behind `empty`, in bytes. `used` includes `quarantined`."""

    pinned: int
    used: int
    quarantined: int


def checked_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape if hasattr(shape, "__len__") else [shape]))  # type: ignore[arg-type]
    if any(length < 0 for length in lengths):
        raise ArgumentError(f"the shape {lengths} has a negative length")
    return lengths


def drain() -> bool:
    """Empties the quarantine, unless waiting for the GPUs would spoil the caller's capture."""
    if _native.quarantined_bytes() == 0 or _frameworks.is_capturing():
        return False
    _native.drain(_frameworks.gpus_in_use())
    return True


def drain_at_limit() -> None:
    if _native.quarantined_bytes() >= _quarantine_limit:
        drain()


def allocate(size: int, device: int | None) -> _native.Block:
    """A block that goes into the quarantine when it is dropped."""
    if size > sys.maxsize:
        raise OutOfMemoryError(f"cannot pin {size} bytes: no address space is that large")
    ordinal = _frameworks.gpu_ordinal(device)
    drain_at_limit()
    try:
        return _native.Block(ordinal, size, True)
    except OutOfMemoryError:
        if not drain():
            raise
    return _native.Block(ordinal, size, True)


def empty(
    shape: int | Sequence[int], dtype: "DTypeLike" = "float64", *, device: int | None = None
) -> "NDArray[Any]":
    """A NumPy array in pinned memory, whose contents are arbitrary.

    It is pinned for every GPU and placed near `device`, which is by default the current GPU of
    PyTorch or CuPy. A forked child shares its memory with the parent.

    When the quarantine of dropped arrays is at its limit, this waits for the GPU; see `trim`.
    """
    import numpy as np

    lengths, element = checked_shape(shape), np.dtype(dtype)
    if element.hasobject or element.itemsize == 0:
        raise ArgumentError(f"the dtype {element} is not plain data of a fixed size")
    return np.ndarray(lengths, element, allocate(math.prod(lengths) * element.itemsize, device))


def pinned(array: "ArrayLike", *, device: int | None = None) -> "NDArray[Any]":
    """A C-contiguous copy of `array` in pinned memory, as from `empty`."""
    import numpy as np

    values = np.asarray(array)
    result = empty(values.shape, values.dtype, device=device)
    result[...] = values
    return result


def trim() -> int:
    """Waits for the GPUs, empties the quarantine and unpins idle memory. Returns the bytes freed.

    A dropped array waits in the quarantine, because a `non_blocking` copy may still be using it.
    Raises `CaptureError`, and does nothing, if the current stream is capturing a graph.
    """
    if _frameworks.is_capturing():
        raise CaptureError("trim() waits for the GPU, which would spoil the capture; end it first")
    drain()
    return _native.trim()


def set_quarantine_limit(size: int) -> None:
    """Sets the bytes of dropped arrays at which `empty` waits for the GPUs: 1 GiB by default."""
    global _quarantine_limit
    if operator.index(size) < 0:
        raise ArgumentError(f"the quarantine's limit cannot be {size}")
    _quarantine_limit = size


def memory_stats() -> MemoryStats:
    """How much the pool has pinned, handed out and quarantined, over all GPUs."""
    return MemoryStats(*_native.pool_bytes(), _native.quarantined_bytes())


def set_cupy_allocator() -> None:
    """Makes CuPy take its pinned memory from this package's pool.

    CuPy keeps that memory alive for its own copies, so it does not go through the quarantine.
    """
    cuda = importlib.import_module("cupy").cuda

    def allocator(size: int) -> Any:
        return cuda.PinnedMemoryPointer(_native.Block(cuda.runtime.getDevice(), size, False), 0)

    cuda.set_pinned_memory_allocator(allocator)
