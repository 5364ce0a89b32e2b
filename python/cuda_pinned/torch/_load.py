"""`load_file`."""

import math
import operator
import os
from collections.abc import Iterable, Mapping

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError, CheckpointError
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned._shards import Entry, read_entries
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._allocate import Wanted, allocate
from cuda_pinned.torch._dtypes import DTYPES, PAIRED

# A file, the offset of the first row, the bytes in a row, the rows, and the step between them.
_Rows = tuple[_native.Shard, int, int, int, int]


def load_file(
    filename: str | os.PathLike[str],
    device: _cuda.Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Mapping[str, tuple[int, int, int]] | None = None,
    into: Mapping[str, torch.Tensor] | None = None,
    direct_io: bool = False,
    progress: Progress | None = None,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors checkpoint, as `safetensors.torch.load_file` does.

    Args:
        filename: A file, a `.json` index of shards, or a folder with an index or with files.
        device: Where new tensors go.
        names: The tensors to load. By default, those of `into`, or else all.
        slices: For some names, `(dim, start, stop)`: only that range of that dimension is loaded.
        into: Contiguous tensors to fill in place, on any device, such as a `state_dict()`.
        direct_io: Whether a load to a GPU reads around the page cache.
        progress: Called as `progress(done, total)` with bytes, about ten times a second.

    Raises:
        CheckpointError: A file is damaged or a shard or tensor is missing. Nothing has moved.
        ArgumentError: A slice or a tensor of `into` does not fit. Nothing has moved.
    """
    entries = read_entries(filename)
    slices = slices or {}
    if isinstance(names, str):
        raise TypeError("names must be a list of names, not one string")
    if names is None:
        names = entries if into is None else into
    chosen = set(names)
    if absent := [name for name in (*chosen, *slices) if name not in entries]:
        raise CheckpointError(f"{filename} has no tensor {absent[0]!r} ({len(absent)} are missing)")

    plans = {
        name: _plan(name, entry, slices.get(name))
        for name, entry in entries.items()
        if name in chosen
    }
    given = {name: into[name] for name in plans if name in into} if into else {}
    for name, tensor in given.items():
        _require_fit(name, tensor, plans[name][0])
    meter = Meter(progress, sum(wanted[2] for wanted, _ in plans.values()))

    new = [name for name in plans if name not in given]
    made = allocate([plans[name][0] for name in new], _cuda.resolve(device)) if new else []
    tensors = given | dict(zip(new, made, strict=True))
    pieces_by_gpu: dict[int, list[tuple[_native.Shard, int, int, int, int, int]]] = {}
    for name, (wanted, rows) in plans.items():
        if wanted[2]:
            tensor = tensors[name]
            pieces_by_gpu.setdefault(_cuda.gpu_of(tensor), []).append((*rows, tensor.data_ptr()))

    for tensor in given.values():
        _tensors.mark_written(tensor)
    for gpu, pieces in pieces_by_gpu.items():
        callback = meter.callback(sum(piece[2] * piece[3] for piece in pieces))
        if gpu == HOST:
            _native.load_to_host(pieces, callback)
        else:
            _native.load_to_device((gpu, _cuda.stream(gpu), tensors, callback), pieces, direct_io)
    meter.finish()
    return tensors


def _plan(name: str, entry: Entry, part: tuple[int, int, int] | None) -> tuple[Wanted, _Rows]:
    shard, dtype_name, shape, offset = entry
    dtype = DTYPES.get(dtype_name)
    if dtype is None:
        raise CheckpointError(f"{name!r} has the dtype {dtype_name}, which this PyTorch lacks")
    if dtype_name == PAIRED:
        if not shape or shape[-1] % 2:
            raise CheckpointError(f"{name!r} has 4-bit values in rows of an odd length: {shape}")
        shape = [*shape[:-1], shape[-1] // 2]
    size = math.prod(shape) * dtype.itemsize
    if size == 0 and math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise CheckpointError(f"{name!r} has the shape {shape}, which no tensor can have")
    if part is None:
        return (shape, dtype, size), (shard, offset, size, 1, size)

    dim, start, stop = map(operator.index, part)
    if not (-len(shape) <= dim < len(shape) and 0 <= start <= stop <= shape[dim]):
        raise ArgumentError(f"{name!r} has the shape {shape}, and so no slice {part}")
    dim %= len(shape)
    step, height = math.prod(shape[dim + 1 :]) * dtype.itemsize, math.prod(shape[:dim])
    width, pitch = (stop - start) * step, shape[dim] * step
    sliced = [*shape[:dim], stop - start, *shape[dim + 1 :]]
    if width == pitch:
        return (sliced, dtype, size), (shard, offset, size, 1, size)
    return (sliced, dtype, width * height), (shard, offset + start * step, width, height, pitch)


def _require_fit(name: str, tensor: torch.Tensor, wanted: Wanted) -> None:
    _tensors.require_plain(tensor, f"into[{name!r}]")
    shape, dtype, _ = wanted
    if (list(tensor.shape), tensor.dtype) != (shape, dtype):
        raise ArgumentError(
            f"{name!r} is {dtype} {shape} in the checkpoint, "
            f"and its destination is {tensor.dtype} {list(tensor.shape)}"
        )
    if not _tensors.is_packed(tensor):
        raise ArgumentError(f"into[{name!r}] is not contiguous")
