"""`DataLoader`."""

import operator
import sys
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch.utils.data

from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._blocks import Blocks
from cuda_pinned.torch._filling import ALIGNMENT, Filler, Geometry
from cuda_pinned.torch._move import to_cuda

T_co = TypeVar("T_co", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """PyTorch's `DataLoader`, whose batches arrive on the GPU `device`, by default the current one.

    The other arguments, the batches and their order are PyTorch's. `pin_memory` has no effect.
    A batch is ready for the stream that was current when it was fetched.

    Each worker writes into `prefetch_factor + 2` blocks of shared pinned memory, of `block_size`
    bytes each. Tensors that do not fit in their batch's block still arrive, but more slowly.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        *arguments: Any,
        device: _cuda.Device | None = None,
        block_size: int = 64 << 20,
        **options: Any,
    ) -> None:
        super().__init__(dataset, *arguments, **options)
        if not 0 < operator.index(block_size) < 1 << 40:
            raise ArgumentError(f"block_size must be from 1 byte to 1 TiB, not {block_size}")
        self._gpu = _cuda.resolve(device)
        if self._gpu == HOST:
            raise ArgumentError("this DataLoader needs a GPU as its device; use PyTorch's")
        self.pin_memory = False
        self.block_size = block_size
        self._blocks: Blocks | None = None
        # PyTorch's iterator that has the blocks, and its processes.
        self._user: weakref.ref[Any] | None = None
        self._processes: list[Any] = []

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.num_workers == 0 or sys.platform != "linux":
            return _Epoch(super().__iter__(), None, self._gpu)
        if self._iterator is not None:  # Persistent workers keep their blocks.
            return _Epoch(super().__iter__(), self._blocks, self._gpu)
        blocks, collate_fn = self._free_blocks(), self.collate_fn
        self.collate_fn = Filler(blocks.memory, blocks.geometry, blocks.token, collate_fn)
        try:
            batches: Any = super().__iter__()
        finally:
            self.collate_fn = collate_fn
        self._blocks, self._user, self._processes = blocks, weakref.ref(batches), batches._workers
        return _Epoch(batches, blocks, self._gpu)

    def _free_blocks(self) -> Blocks:
        """The last epoch's, since pinning is slow, unless anything can still use them."""
        # Beside the batches that a worker prefetches, two can be on their way to the GPU.
        each = (self.prefetch_factor or 0) + 2
        geometry = Geometry(self.num_workers, each, self.block_size + -self.block_size % ALIGNMENT)
        blocks, self._blocks = self._blocks, None
        in_use = self._user is not None and self._user() is not None
        in_use = in_use or any(process.is_alive() for process in self._processes)
        if blocks is None or in_use or blocks.geometry != geometry:
            blocks = Blocks(geometry, self._gpu)
        blocks.restart()
        return blocks


class _Epoch:
    """Not a generator, because PyTorch's iterator can go on after a worker's exception."""

    def __init__(self, batches: Any, blocks: Blocks | None, gpu: int) -> None:
        self._batches, self._blocks, self._gpu = batches, blocks, gpu

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self._blocks is None:
            return to_cuda([next(self._batches)], self._gpu)[0]
        self._blocks.settle(1)
        try:
            filled = next(self._batches)
        except StopIteration:
            self._blocks.settle(0)
            raise
        return self._blocks.upload(filled)
