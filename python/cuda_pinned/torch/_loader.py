"""`DataLoader`."""

import copy
import operator
import os
import sys
from typing import Any, TypeVar

import torch.utils.data

from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._blocks import Blocks
from cuda_pinned.torch._filling import Filler
from cuda_pinned.torch._move import to_cuda
from cuda_pinned.torch._nested import map_leaves

T_co = TypeVar("T_co", covariant=True)

# For each number of slots and size of block, the blocks that no workers have.
_Spare = dict[tuple[int, int | None], Blocks]


class DataLoader(torch.utils.data.DataLoader[T_co]):
    """PyTorch's `DataLoader`, whose batches arrive on the GPU `device`, by default the current one.

    The other arguments, the batches and their order are PyTorch's. A batch is ready for the stream
    that was current when it was fetched.

    Each worker writes into at most `prefetch_factor + 2` blocks of shared pinned memory. They grow
    with the batches, to 1 GiB at most, unless `block_size` gives their size in bytes. Tensors that
    do not fit in their batch's block still arrive, more slowly and with a warning.
    """

    def __init__(
        self,
        dataset: torch.utils.data.Dataset[T_co],
        *arguments: Any,
        device: _cuda.Device | None = None,
        block_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(dataset, *arguments, **options)
        if block_size is not None and not 0 < operator.index(block_size) < 1 << 40:
            raise ArgumentError(f"block_size must be from 1 byte to 1 TiB, not {block_size}")
        self._gpu = _cuda.resolve(device)
        if self._gpu == HOST:
            raise ArgumentError("this DataLoader needs a GPU as its device; use PyTorch's")
        # Trainers build another loader from the attributes, so each is what the user gave.
        self.device, self.block_size = device, block_size
        self._spare: _Spare = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_spare": {}, "_iterator": None}

    def _get_iterator(self) -> Any:
        return _Epoch(self)


class _Epoch:
    """PyTorch's iterator, and the uploads. With persistent workers it serves every epoch.

    It is not a generator, because PyTorch's iterator can go on after a worker's exception.
    """

    _blocks: Blocks | None = None

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._gpu, self._pins_others = loader._gpu, loader.pin_memory
        self._spare, self._is_persistent = loader._spare, loader.persistent_workers
        self._process = os.getpid()
        plain, blocks = copy.copy(loader), None
        # Not by assignment, which Lightning may record and repeat on another loader.
        vars(plain)["pin_memory"] = False
        if loader.num_workers > 0 and sys.platform == "linux":
            # Beside the batches that a worker prefetches, two can be on their way to the GPU.
            each = (loader.prefetch_factor or 0) + 2
            self._kind = loader.num_workers * each, loader.block_size
            blocks = self._spare.pop(self._kind, None) or Blocks(self._kind[0], self._gpu)
            self._spare.clear()
            blocks.settle(0)
            blocks.slots.restart()
            vars(plain)["collate_fn"] = Filler(
                blocks.slots, each, loader.block_size, loader.collate_fn
            )
        self._batches: Any = torch.utils.data.DataLoader._get_iterator(plain)
        self._blocks = blocks

    def _reset(self, loader: DataLoader[Any]) -> None:
        self._batches._reset(loader)

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Any:
        if self._blocks is None:
            batch = to_cuda([next(self._batches)], self._gpu)[0]
        else:
            self._blocks.settle(1)
            try:
                filled = next(self._batches)
            except StopIteration:
                self._blocks.settle(0)
                if not self._is_persistent:
                    self._hand_back()
                raise
            batch = self._blocks.upload(filled)
        return map_leaves(torch.Tensor, lambda tensor: tensor, batch, self._move_other)

    def _move_other(self, value: Any) -> Any:
        """For an object that PyTorch's loader would have left to its own `pin_memory`."""
        if isinstance(value, type) or not hasattr(value, "pin_memory"):
            return value
        if self._pins_others:
            value = value.pin_memory()
        moved = value.to(torch.device("cuda", self._gpu)) if hasattr(value, "to") else None
        return value if moved is None else moved

    def _hand_back(self) -> None:
        """Ends the workers, and leaves their blocks to the next ones, since pinning is slow."""
        blocks, self._blocks = self._blocks, None
        if blocks is not None and self._process == os.getpid():
            self._batches._shutdown_workers()
            if not any(worker.is_alive() for worker in self._batches._workers):
                self._spare[self._kind] = blocks

    def __del__(self) -> None:
        self._hand_back()
