"""GPU memory for a whole checkpoint, in few calls of `cudaMalloc`.

PyTorch makes one such call for each large tensor and for each 2 MiB of small ones, and PCIe
would stand idle meanwhile.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TypeAlias

import torch

from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda

Wanted: TypeAlias = tuple[tuple[int, ...], torch.dtype, int]
"""A shape, a dtype, and the bytes that they make."""

# PyTorch's allocator keeps tensors up to this size apart, and aligns all as given here.
_SMALL, _ALIGNMENT = 1 << 20, 512

# From this many small tensors on, they are cut from shared blocks of about this size.
_MANY, _BLOCK = 1024, 64 << 20

# PyTorch can give memory back to CUDA only in the pieces in which it got it.
_SEGMENT = 1 << 30


class Allocation:
    """Memory for each of `wanted`. Its `addresses` are known before all the tensors exist."""

    def __init__(self, wanted: list[Wanted], gpu: int) -> None:
        self.addresses = [0] * len(wanted)
        self._wanted, self._gpu = wanted, gpu
        self._tensors: dict[int, torch.Tensor] = {}
        self._blocks: list[tuple[torch.Tensor, list[int]]] = []
        if gpu != HOST:
            self._place_large()
            self._place_small()
        self._make([i for i, address in enumerate(self.addresses) if not address])

    @property
    def has_blocks(self) -> bool:
        """Whether `tensors` has so many to make that it is worth running beside the load."""
        return bool(self._blocks)

    def tensors(self) -> list[torch.Tensor]:
        for block, run in self._blocks:
            start, itemsize = block.data_ptr(), block.itemsize
            for index in run:
                shape, offset = self._wanted[index][0], (self.addresses[index] - start) // itemsize
                # `data` makes it a tensor of its own to autograd, and no view of the block.
                self._tensors[index] = block.as_strided(shape, _row_major(shape), offset).data
        return [self._tensors[index] for index in range(len(self._wanted))]

    def _make(self, indexes: list[int]) -> None:
        for index in indexes:
            shape, dtype, _ = self._wanted[index]
            tensor = self._tensors[index] = _cuda.empty(shape, dtype, self._gpu)
            self.addresses[index] = tensor.data_ptr()

    def _place_large(self) -> None:
        large = [index for index, wanted in enumerate(self._wanted) if wanted[2] > _SMALL]
        for run, offsets in _runs(self._wanted, large, _SEGMENT):
            # Freed at once, it stays in PyTorch's cache, which cuts the next tensors from it.
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                _cuda.empty([offsets[-1]], torch.uint8, self._gpu)
            self._make(run)

    def _place_small(self) -> None:
        small = [index for index, wanted in enumerate(self._wanted) if 0 < wanted[2] <= _SMALL]
        if len(small) < _MANY:
            return
        by_dtype = collections.defaultdict(list)
        for index in small:
            by_dtype[self._wanted[index][1]].append(index)
        for dtype, alike in by_dtype.items():
            for run, offsets in _runs(self._wanted, alike, _BLOCK):
                block = _cuda.empty([offsets.pop() // dtype.itemsize], dtype, self._gpu)
                self._blocks.append((block, run))
                start = block.data_ptr()
                for index, offset in zip(run, offsets, strict=True):
                    self.addresses[index] = start + offset


def _runs(
    wanted: list[Wanted], indexes: list[int], limit: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Groups of `indexes` of about `limit` bytes, with each one's aligned offset and the end."""
    run, offsets = [], [0]
    for index in indexes:
        size = wanted[index][2]
        run.append(index)
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
        if offsets[-1] >= limit:
            yield run, offsets
            run, offsets = [], [0]
    if run:
        yield run, offsets


@functools.lru_cache
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
