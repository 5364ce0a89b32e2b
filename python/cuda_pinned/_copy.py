"""Copies between arrays that exist already."""

import ctypes
import itertools
import sys
from typing import Any

from cuda_pinned import _native
from cuda_pinned._arrays import Array, CuPyArray, DLPackArray, NumPyArray
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Meter, Progress


def copy(dst: Any, src: Any, *, progress: Progress | None = None) -> None:
    """Copies `src` into `dst`, after the work on the framework's current stream, and waits.

    Each is a NumPy, PyTorch, CuPy or other DLPack array, or both are lists of arrays, which move
    as one job. Each pair has one shape and dtype, and at least one side on the host. The host side
    need not be pinned. Other threads run meanwhile, and must leave these arrays alone.

    `progress(done, total)` is called with bytes about ten times a second, and at the end.

    Raises `ArgumentError` for a pair that does not match, before anything is copied.
    """
    if isinstance(dst, list | tuple) != isinstance(src, list | tuple):
        raise TypeError("dst and src must be two arrays or two lists")
    if not isinstance(dst, list | tuple):
        dst, src = [dst], [src]
    if len(dst) != len(src):
        raise ArgumentError(f"there are {len(dst)} destinations for {len(src)} sources")

    pairs, unpack = [], []
    for index, (to, source) in enumerate(
        zip(map(_describe, dst), map(_describe, src), strict=True)
    ):
        if problem := _problem(to, source):
            raise ArgumentError(f"pair {index}: {problem}" if len(dst) > 1 else problem)
        if to.nbytes == 0:
            continue
        if to.is_packed or to.order() is None or to.order() != source.order():
            if not to.is_packed:
                unpack.append((to, to := to.packed(keep_values=False)))
            if not source.is_packed:
                source = source.packed(keep_values=True)
        pairs.append((to, source))

    meter = Meter(progress, sum(to.nbytes for to, _ in pairs))
    for route, group in itertools.groupby(pairs, _route):
        _move(*route, list(group), meter)
    for to, packed in unpack:
        to.assign(packed)
    meter.finish()


def _describe(array: Any) -> Array:
    modules = sys.modules
    if (numpy := modules.get("numpy")) and isinstance(array, numpy.ndarray):
        return NumPyArray(array, numpy)
    if (torch := modules.get("torch")) and isinstance(array, torch.Tensor):
        from cuda_pinned.torch._tensors import TensorArray

        return TensorArray(array)
    if (cupy := modules.get("cupy")) and isinstance(array, cupy.ndarray):
        return CuPyArray(array, cupy)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"expected an array that supports DLPack, not {type(array).__name__}")
    return DLPackArray(array)


def _problem(to: Array, source: Array) -> str | None:
    if to.shape != source.shape:
        return f"the destination has the shape {to.shape}, and the source {source.shape}"
    if to.dtype != source.dtype:
        return f"the destination has the dtype {to.dtype}, and the source {source.dtype}"
    if not to.is_writable:
        return "the destination is read-only, or several of its elements share their memory"
    if to.gpu != HOST and source.gpu != HOST:
        return "both arrays are on a GPU; use the framework's own copy"
    return None


def _route(pair: tuple[Array, Array]) -> tuple[int, int, int]:
    to, source = pair
    return to.gpu, source.gpu, (source if to.gpu == HOST else to).stream()


def _move(
    to_gpu: int, from_gpu: int, stream: int, pairs: list[tuple[Array, Array]], meter: Meter
) -> None:
    callback = meter.callback(sum(to.nbytes for to, _ in pairs))
    for to, _ in pairs:
        to.mark_written()
    if to_gpu != HOST:
        pieces = [(source.address, to.address, to.nbytes) for to, source in pairs]
        _native.upload((to_gpu, stream, pairs, callback), pieces)
    elif from_gpu != HOST:
        pieces = [(to.address, source.address, to.nbytes) for to, source in pairs]
        _native.download((from_gpu, stream, pairs, callback), pieces, False)
    else:
        for to, source in pairs:
            ctypes.memmove(to.address, source.address, to.nbytes)
