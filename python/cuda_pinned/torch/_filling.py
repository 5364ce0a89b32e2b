"""A worker's side of a data loader: it collates each batch into a block of shared memory.

Each worker has slots of its own, and each slot a flag. The worker sets the flag as it takes the
slot, and the parent clears it when the upload has ended. A worker makes a slot's block when a batch
needs one, or a larger one, and sends it along with that batch. It never waits for a slot: what
finds no room travels in PyTorch's own way.
"""

import dataclasses
import mmap
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils import collate

from cuda_pinned import _native
from cuda_pinned._errors import Error
from cuda_pinned.torch._leases import Claim, Slots
from cuda_pinned.torch._nested import map_tensors
from cuda_pinned.torch._tensors import Layout, is_plain

_ALIGNMENT = 256

LARGEST_BLOCK = 1 << 30


@dataclasses.dataclass(eq=False)
class Placed:
    """Stands for a tensor at `offset` in the batch's block."""

    offset: int
    layout: Layout


class Filled(NamedTuple):
    """What a worker sends. Unless it `is_whole`, some tensors are still in the outline."""

    lease: Any
    outline: Any
    placed: list[Placed]
    is_whole: bool
    lacked_room: bool = False


def _is_bytes(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.requires_grad and is_plain(tensor)


class _Room:
    """One batch's use of a block."""

    def __init__(self, block: _native.SharedMemory | None) -> None:
        self._block, self._next = block, 0
        self.size = len(memoryview(block)) if block else 0
        # By `id`, with the tensor, so that no other can get that id.
        self.known: dict[int, tuple[Tensor, Placed]] = {}
        self.is_whole, self.lacked_room = True, False

    def _take(self, layout: Layout) -> tuple[Tensor, Placed] | None:
        offset, size = self._next, layout.nbytes
        if self._block is None or not 0 < size <= self.size - offset:
            return None
        self._next += size + -size % _ALIGNMENT
        raw = torch.frombuffer(self._block, dtype=torch.uint8, count=size, offset=offset)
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
            if not (taken := self._take(Layout.of(like))):
                # PyTorch's own would use its shared memory, which may be small.
                return torch.stack(samples)
            self.known[id(taken[0])] = taken
            torch.stack(samples, out=taken[0])
            return taken[0]
        return collate.collate_tensor_fn(samples, collate_fn_map=collate_fn_map)

    def place(self, tensor: Tensor) -> Tensor | Placed:
        if id(tensor) not in self.known:
            taken = self._take(Layout.like(tensor)) if _is_bytes(tensor) else None
            if taken is None:
                self.is_whole = False
                self.lacked_room |= _is_bytes(tensor) and tensor.nbytes > 0
                return tensor
            taken[0].copy_(tensor)
            self.known[id(tensor)] = tensor, taken[1]
        return self.known[id(tensor)][1]


@dataclasses.dataclass
class Filler:
    """The `collate_fn` that the workers run, around the user's."""

    slots: Slots
    slots_each: int
    block_size: int | None
    collate_fn: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Filled:
        worker = get_worker_info()
        assert worker is not None
        blocks, busy = self.slots.blocks, memoryview(self.slots.flags)
        mine = range(worker.id * self.slots_each, (worker.id + 1) * self.slots_each)
        slot = next((slot for slot in mine if not busy[slot]), None)
        if slot is None:
            return Filled(None, self.collate_fn(samples), [], False)

        block = blocks[slot]
        room = _Room(block)
        batch = self._collate(samples, room)
        if (size := self._size_for(batch, room.size)) > room.size:
            try:
                block = _native.SharedMemory(size)
                room = _Room(block)
            except (Error, OSError):
                pass  # The parent warns of what did not fit.
        outline = map_tensors(room.place, batch)
        # Not before, so that an exception above leaves the slot as it was.
        sent = reduction.DupFd(block.fileno()) if block and block is not blocks[slot] else None
        blocks[slot], busy[slot] = block, 1
        placed = [placed for _, placed in room.known.values()]
        claim = Claim(self.slots.token, slot, sent)
        return Filled(claim, outline, placed, room.is_whole, room.lacked_room)

    def _size_for(self, batch: Any, present: int) -> int:
        tensors: dict[int, Tensor] = {}
        map_tensors(lambda tensor: tensors.setdefault(id(tensor), tensor), batch)
        needed = sum(t.nbytes + -t.nbytes % _ALIGNMENT for t in tensors.values() if _is_bytes(t))
        if needed <= present:
            return present
        # Replacing a block stalls the GPU's other calls, so batches that vary get room to spare.
        wish = needed + present // 2
        return self.block_size or min(wish + -wish % mmap.PAGESIZE, LARGEST_BLOCK)

    def _collate(self, samples: Any, room: _Room) -> Any:
        rules = collate.default_collate_fn_map
        if self.collate_fn is default_collate and rules[Tensor] is collate.collate_tensor_fn:
            return collate.collate(samples, collate_fn_map={**rules, Tensor: room.stack})
        return self.collate_fn(samples)
