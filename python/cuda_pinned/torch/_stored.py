"""A checkpoint's tensors, in PyTorch's shapes and dtypes."""

import math
import operator
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError, CheckpointError
from cuda_pinned.torch._dtypes import DTYPES, PAIRED
from cuda_pinned.torch._tensors import identity

Path: TypeAlias = str | os.PathLike[str]
Slices: TypeAlias = Mapping[str, tuple[int, int, int]]


class Stored(NamedTuple):
    """A tensor in a file, or a slice of one."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    native: _native.Stored


def open_checkpoint(path: Path) -> dict[str, _native.Stored]:
    return {native.name: native for native in _native.open_checkpoint(path)}


def select(
    path: Path,
    found: Mapping[str, _native.Stored],
    names: Iterable[str] | None,
    slices: Slices | None,
) -> list[Stored]:
    """Those of `found` that have `names`, or else all, in the order in which they lie."""
    if isinstance(names, str):
        raise TypeError("names must be a list of names, not one string")
    chosen, slices = found if names is None else dict.fromkeys(names), slices or {}
    if absent := [name for name in (*chosen, *slices) if name not in found]:
        raise CheckpointError(f"{path} has no tensor {absent[0]!r} ({len(absent)} are missing)")
    whole = (describe(native) for name, native in found.items() if name in chosen)
    return [_slice(one, slices[one.name]) if one.name in slices else one for one in whole]


def describe(native: _native.Stored) -> Stored:
    name, (dtype_name, shape, nbytes) = native.name, native.describe()
    dtype = DTYPES.get(dtype_name)
    if dtype is None:
        raise CheckpointError(f"{name!r}: this PyTorch lacks the dtype {dtype_name}")
    if dtype_name == PAIRED:
        if not shape or shape[-1] % 2:
            raise CheckpointError(f"{name!r}: 4-bit values are in rows of an odd length: {shape}")
        shape[-1] //= 2
    if not nbytes and math.prod(filter(None, shape)) * dtype.itemsize >= 1 << 63:
        raise CheckpointError(f"{name!r}: no tensor can have the shape {shape}")
    return Stored(name, tuple(shape), dtype, nbytes, native)


def repeats(loads: Iterable[tuple[Stored, torch.Tensor]]) -> dict[str, bool]:
    """The names whose destination is tied to an earlier one's, and whether the two are equal."""
    earliest: dict[object, Stored] = {}
    pairs = ((one, earliest.setdefault(identity(tensor), one)) for one, tensor in loads)
    return {one.name: one.native.equals(other.native) for one, other in pairs if one is not other}


def _slice(whole: Stored, part: tuple[int, int, int]) -> Stored:
    (dim, start, stop), rank = map(operator.index, part), len(whole.shape)
    if not (-rank <= dim < rank and 0 <= start <= stop <= whole.shape[dim]):
        raise ArgumentError(f"{whole.name!r} has the shape {whole.shape}, and so no slice {part}")
    each = 2 if dim % rank == rank - 1 and whole.dtype is DTYPES.get(PAIRED) else 1
    return describe(whole.native.slice(dim % rank, each * start, each * stop))
