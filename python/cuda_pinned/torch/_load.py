"""`load_file`."""

import collections
import contextlib
import functools
import gc
import math
import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError, CheckpointError
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned._shards import Entry, read_entries
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._allocate import Allocation, Wanted
from cuda_pinned.torch._dtypes import DTYPES, PAIRED

# A file, the offset of the first row, the bytes in a row, the rows, and the step between them.
_Rows = tuple[_native.Shard, int, int, int, int]
# For each GPU, and for the host: rows with the address at which they are to be packed.
_Pieces = dict[int, list[tuple[_native.Shard, int, int, int, int, int]]]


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
    with _without_collections():
        plans = _plan_all(filename, into if names is None else names, slices or {})
        given = {name: into[name] for name in plans if name in into} if into else {}
        for name, tensor in given.items():
            _require_fit(name, tensor, plans[name][0])
        meter = Meter(progress, sum(wanted[2] for wanted, _ in plans.values()))

        new = [name for name in plans if name not in given]
        gpu = _cuda.resolve(device) if new else HOST
        memory = Allocation([plans[name][0] for name in new], gpu)
        pieces: _Pieces = collections.defaultdict(list)
        for name, address in zip(new, memory.addresses, strict=True):
            _add(pieces, gpu, plans[name][1], address)
        for name, tensor in given.items():
            _add(pieces, _cuda.gpu_of(tensor), plans[name][1], tensor.data_ptr())
            _tensors.mark_written(tensor)

    # Its thread starts only if it is given work.
    with ThreadPoolExecutor(1, "cuda-pinned-tensors") as beside:
        made = beside.submit(memory.tensors).result if memory.has_blocks else memory.tensors
        _load(pieces, (memory, given), direct_io, meter)
    return dict(zip(new, made(), strict=True)) | given


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Planning 20,000 tensors would set off collections that take as long as loading them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _add(pieces: _Pieces, gpu: int, rows: _Rows, address: int) -> None:
    if rows[2] and rows[3]:
        pieces[gpu].append((*rows, address))


def _load(pieces: _Pieces, owners: object, direct_io: bool, meter: Meter) -> None:
    for gpu, some in pieces.items():
        callback = meter.callback(sum(piece[2] * piece[3] for piece in some))
        if gpu == HOST:
            _native.load_to_host(some, callback)
        else:
            _native.load_to_device((gpu, _cuda.stream(gpu), owners, callback), some, direct_io)
    meter.finish()


def _plan_all(
    filename: str | os.PathLike[str],
    names: Iterable[str] | None,
    slices: Mapping[str, tuple[int, int, int]],
) -> dict[str, tuple[Wanted, _Rows]]:
    if isinstance(names, str):
        raise TypeError("names must be a list of names, not one string")
    entries = read_entries(filename)
    chosen = None if names is None else dict.fromkeys(names)
    if absent := [name for name in (*(chosen or ()), *slices) if name not in entries]:
        raise CheckpointError(f"{filename} has no tensor {absent[0]!r} ({len(absent)} are missing)")
    return {
        name: _plan(name, entry, slices.get(name))
        for name, entry in entries.items()
        if chosen is None or name in chosen
    }


@functools.lru_cache
def _whole(dtype_name: str, shape: tuple[int, ...]) -> Wanted:
    dtype = DTYPES.get(dtype_name)
    if dtype is None:
        raise CheckpointError(f"this PyTorch lacks the dtype {dtype_name}")
    if dtype_name == PAIRED:
        if not shape or shape[-1] % 2:
            raise CheckpointError(f"4-bit values cannot be in rows of an odd length: {shape}")
        shape = (*shape[:-1], shape[-1] // 2)
    if math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise CheckpointError(f"no tensor can have the shape {shape}")
    return shape, dtype, math.prod(shape) * dtype.itemsize


def _plan(name: str, entry: Entry, part: tuple[int, int, int] | None) -> tuple[Wanted, _Rows]:
    shard, dtype_name, stored_shape, offset = entry
    try:
        shape, dtype, size = whole = _whole(dtype_name, tuple(stored_shape))
    except CheckpointError as error:
        raise CheckpointError(f"{name!r}: {error}") from None
    if part is None:
        return whole, (shard, offset, size, 1, size)

    dim, start, stop = map(operator.index, part)
    if not (-len(shape) <= dim < len(shape) and 0 <= start <= stop <= shape[dim]):
        raise ArgumentError(f"{name!r} has the shape {shape}, and so no slice {part}")
    dim %= len(shape)
    step, height = math.prod(shape[dim + 1 :]) * dtype.itemsize, math.prod(shape[:dim])
    width, pitch = (stop - start) * step, shape[dim] * step
    sliced = (*shape[:dim], stop - start, *shape[dim + 1 :])
    if width == pitch:
        return whole, (shard, offset, size, 1, size)
    return (sliced, dtype, width * height), (shard, offset + start * step, width, height, pitch)


def _require_fit(name: str, tensor: torch.Tensor, wanted: Wanted) -> None:
    _tensors.require_plain(tensor, f"into[{name!r}]")
    shape, dtype, _ = wanted
    if (tensor.shape, tensor.dtype) != (shape, dtype):
        raise ArgumentError(
            f"{name!r} is {dtype} {list(shape)} in the checkpoint, "
            f"and its destination is {tensor.dtype} {list(tensor.shape)}"
        )
    if not _tensors.is_packed(tensor):
        raise ArgumentError(f"into[{name!r}] is not contiguous")
