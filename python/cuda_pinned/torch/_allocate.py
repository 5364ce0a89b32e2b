"""GPU memory for a whole checkpoint, in few calls of `cudaMalloc`.

PyTorch makes one such call for each large tensor and for each 2 MiB of small ones, and the link
would stand idle meanwhile.
"""

import contextlib
from typing import TypeAlias

import torch

from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda

Wanted: TypeAlias = tuple[list[int], torch.dtype, int]
"""A shape, a dtype, and the bytes that they make."""

# PyTorch's allocator keeps tensors up to this size apart, and aligns all as given here.
_SMALL, _ALIGNMENT = 1 << 20, 512

# From this many small tensors on, they are cut from shared blocks of about this size.
_MANY, _BLOCK = 1024, 64 << 20

# PyTorch can give memory back to CUDA only in the pieces in which it got it.
_SEGMENT = 1 << 30


def allocate(wanted: list[Wanted], gpu: int) -> list[torch.Tensor]:
    if gpu == HOST:
        return [_cuda.empty(shape, dtype, HOST) for shape, dtype, _ in wanted]
    small = [index for index, (_, _, size) in enumerate(wanted) if 0 < size <= _SMALL]
    large = [index for index, (_, _, size) in enumerate(wanted) if size > _SMALL]
    made: dict[int, torch.Tensor] = {}
    for run, size in _runs(wanted, large, _SEGMENT):
        # Freed at once, it stays in PyTorch's cache, which cuts the next tensors from it.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            _cuda.empty([size], torch.uint8, gpu)
        made |= {index: _cuda.empty(*wanted[index][:2], gpu) for index in run}
    if len(small) >= _MANY:
        for dtype in {wanted[index][1] for index in small}:
            alike = [index for index in small if wanted[index][1] is dtype]
            for run, size in _runs(wanted, alike, _BLOCK):
                made |= _cut(_cuda.empty([size // dtype.itemsize], dtype, gpu), wanted, run)
    return [
        made[index] if index in made else _cuda.empty(shape, dtype, gpu)
        for index, (shape, dtype, _) in enumerate(wanted)
    ]


def _runs(wanted: list[Wanted], indexes: list[int], limit: int) -> list[tuple[list[int], int]]:
    """Groups of `indexes`, each ending once it has `limit` bytes, with their aligned sizes."""
    runs, run, total = [], [], 0
    for index in indexes:
        run.append(index)
        size = wanted[index][2]
        total += size + -size % _ALIGNMENT
        if total >= limit:
            runs.append((run, total))
            run, total = [], 0
    return [*runs, (run, total)] if run else runs


def _cut(block: torch.Tensor, wanted: list[Wanted], run: list[int]) -> dict[int, torch.Tensor]:
    parts, offset, itemsize = {}, 0, block.itemsize
    for index in run:
        shape, _, size = wanted[index]
        strides, step = [], 1
        for length in reversed(shape):
            strides.append(step)
            step *= length
        # `data` makes it a tensor of its own to autograd, and no view of the block.
        parts[index] = block.as_strided(shape, strides[::-1], offset // itemsize).data
        offset += size + -size % _ALIGNMENT
    return parts
