"""The parent's side of a data loader's shared memory, which `_filling` describes."""

import collections
import warnings
from typing import Any

from cuda_pinned import _native
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._filling import LARGEST_BLOCK, Filled, Placed
from cuda_pinned.torch._leases import Slots
from cuda_pinned.torch._move import to_cuda
from cuda_pinned.torch._nested import map_leaves


class Blocks:
    """Shared pinned memory for one set of workers at a time."""

    def __init__(self, count: int, gpu: int) -> None:
        self.slots, self._gpu = Slots(count), gpu
        self._pins: dict[int, tuple[_native.SharedMemory, _native.SharedPin]] = {}
        self._in_flight: collections.deque[tuple[_native.Uploads, object]] = collections.deque()

    def settle(self, keep: int) -> None:
        """Waits for all but the latest `keep` uploads, and frees their slots."""
        while len(self._in_flight) > keep:
            self._in_flight[0][0].wait()
            self._in_flight.popleft()

    def upload(self, filled: Filled) -> Any:
        """The batch on the GPU. The current stream waits for its bytes; this thread does not."""
        gpu, batch = self._gpu, filled.outline
        if filled.lacked_room:
            warnings.warn(
                "a batch does not fit its block of pinned memory, and takes a much slower way. "
                f"Raise block_size, which is at most {LARGEST_BLOCK >> 20} MiB unless you set it, "
                "or free some memory",
                RuntimeWarning,
                stacklevel=3,
            )
        if filled.placed:
            pin = self._pin(filled.lease.slot)
            with _cuda.side_stream(gpu) as tensors:
                made = {placed: placed.layout.empty(gpu) for placed in filled.placed}
                tensors.extend(made.values())
                pieces = [(placed.offset, t.data_ptr(), t.nbytes) for placed, t in made.items()]
                job = gpu, _cuda.stream(gpu), [t.detach() for t in tensors], None
                self._in_flight.append((pin.upload(job, pieces), filled.lease))
            batch = map_leaves(Placed, made.__getitem__, batch)
        return batch if filled.is_whole else to_cuda([batch], gpu)[0]

    def _pin(self, slot: int) -> _native.SharedPin:
        block = self.slots.blocks[slot]
        assert block is not None
        if slot not in self._pins or self._pins[slot][0] is not block:
            self._pins[slot] = block, block.pin(self._gpu)
        return self._pins[slot][1]
