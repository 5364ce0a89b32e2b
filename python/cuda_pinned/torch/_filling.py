"""A worker's side of a data loader: it collates each batch into a block of shared memory.

Each worker has blocks of its own, and each block a flag. The worker sets the flag as it takes the
block, and the parent clears it when the upload has ended. A worker never waits for a block: what
finds no room travels in PyTorch's own way.
"""

import dataclasses
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate

from cuda_pinned import _native
from cuda_pinned.torch._nested import map_tensors
from cuda_pinned.torch._tensors import Layout, is_plain

ALIGNMENT = 256


class Geometry(NamedTuple):
    """The blocks lie one after another, followed by a byte for each one's flag."""

    workers: int
    blocks_each: int
    block_size: int

    @property
    def size(self) -> int:
        return self.workers * self.blocks_each * (self.block_size + 1)

    def flags(self, memory: _native.SharedMemory) -> memoryview:
        return memoryview(memory)[-self.workers * self.blocks_each :]


@dataclasses.dataclass(eq=False)
class Placed:
    """Stands for a tensor at `offset` in the shared memory."""

    offset: int
    layout: Layout


class Filled(NamedTuple):
    """What a worker sends. Unless it `is_whole`, some tensors are still in the outline."""

    lease: object
    outline: Any
    placed: list[Placed]
    is_whole: bool


@dataclasses.dataclass
class _Claim:
    """It arrives in the parent as a `Lease`."""

    token: int
    block: int

    def __reduce__(self) -> tuple[Any, ...]:
        from cuda_pinned.torch._blocks import Lease

        return Lease, (self.token, self.block)


def _is_bytes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.requires_grad and is_plain(tensor)


class _Room:
    """One batch's part of the shared memory."""

    def __init__(self, memory: _native.SharedMemory, start: int, size: int) -> None:
        self._memory, self._next, self._end = memory, start, start + size
        # By `id`, with the tensor, so that no other can get that id.
        self.known: dict[int, tuple[Tensor, Placed]] = {}
        self.is_whole = True

    def _take(self, layout: Layout) -> tuple[Tensor, Placed] | None:
        offset, size = self._next, layout.nbytes
        if not 0 < size <= self._end - offset:
            return None
        self._next += size + -size % ALIGNMENT
        raw = torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)
        tensor = raw.view(layout.dtype).as_strided(layout.shape, layout.strides)
        return tensor, Placed(offset, layout)

    def stack(self, samples: Any, *, collate_fn_map: Any = None) -> Any:
        first = samples[0]
        if all(
            isinstance(t, Tensor)
            and _is_bytes(t)
            and (t.shape, t.dtype, t.is_cpu) == (first.shape, first.dtype, True)
            for t in samples
        ):
            like = torch.empty((len(samples), *first.shape), dtype=first.dtype, device="meta")
            if taken := self._take(Layout.of(like)):
                self.known[id(taken[0])] = taken
                torch.stack(samples, out=taken[0])
                return taken[0]
        return collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)

    def place(self, tensor: Tensor) -> Tensor | Placed:
        if id(tensor) not in self.known:
            taken = self._take(Layout.like(tensor)) if _is_bytes(tensor) else None
            if taken is None:
                self.is_whole = False
                return tensor
            taken[0].copy_(tensor)
            self.known[id(tensor)] = tensor, taken[1]
        return self.known[id(tensor)][1]


@dataclasses.dataclass
class Filler:
    """The `collate_fn` that the workers run, around the user's."""

    memory: _native.SharedMemory
    geometry: Geometry
    token: int
    collate_fn: Callable[[Any], Any]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "memory": reduction.DupFd(self.memory.fileno())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, memory=_native.SharedMemory.open(state["memory"].detach()))

    def __call__(self, samples: Any) -> Filled:
        worker = get_worker_info()
        assert worker is not None
        (_, each, size), busy = self.geometry, self.geometry.flags(self.memory)
        mine = range(worker.id * each, (worker.id + 1) * each)
        block = next((block for block in mine if not busy[block]), None)
        if block is None:
            return Filled(None, self.collate_fn(samples), [], False)
        room = _Room(self.memory, block * size, size)
        outline = map_tensors(room.place, self._collate(samples, room))
        # Not before, so that an exception above leaves the block free.
        busy[block] = 1
        placed = [placed for _, placed in room.known.values()]
        return Filled(_Claim(self.token, block), outline, placed, room.is_whole)

    def _collate(self, samples: Any, room: _Room) -> Any:
        rules = collate.default_collate_fn_map
        if self.collate_fn is default_collate and rules[Tensor] is collate.collate_tensor_fn:
            return collate.collate(samples, collate_fn_map={**rules, Tensor: room.stack})
        return self.collate_fn(samples)
