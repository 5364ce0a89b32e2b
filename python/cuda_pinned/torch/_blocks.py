"""The parent's side of a data loader's shared memory, which `_filling` describes."""

import collections
import itertools
import os
import weakref
from typing import Any

from cuda_pinned import _native
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._filling import Filled, Geometry, Placed
from cuda_pinned.torch._move import to_cuda
from cuda_pinned.torch._nested import map_leaves

_tokens = itertools.count()
_by_token: "weakref.WeakValueDictionary[int, Blocks]" = weakref.WeakValueDictionary()


class Lease:
    """A block that a worker has filled. It is free again once this is dropped.

    So the blocks of batches that PyTorch throws away, when an epoch is left early, come back too.
    """

    def __init__(self, token: int, block: int) -> None:
        self._token, self._block, self._process = token, block, os.getpid()

    def __del__(self) -> None:
        blocks = _by_token.get(self._token)
        # A forked worker has copies of its parent's leases.
        if blocks is not None and self._process == os.getpid():
            blocks.busy[self._block] = 0


class Blocks:
    """Shared pinned memory for one set of workers at a time, which `token` names."""

    def __init__(self, geometry: Geometry, gpu: int) -> None:
        self.geometry, self._gpu = geometry, gpu
        self.memory = _native.SharedMemory(geometry.size)
        self.busy = geometry.flags(self.memory)
        self._pin = self.memory.pin(gpu)
        self._in_flight: collections.deque[tuple[_native.Uploads, object]] = collections.deque()
        self.token = -1

    def restart(self) -> None:
        """Frees every block for new workers. The old ones must have ended."""
        self.settle(0)
        _by_token.pop(self.token, None)
        self.busy[:] = bytes(len(self.busy))
        self.token = next(_tokens)
        _by_token[self.token] = self

    def settle(self, keep: int) -> None:
        """Waits for all but the latest `keep` uploads, and frees their blocks."""
        while len(self._in_flight) > keep:
            self._in_flight[0][0].wait()
            self._in_flight.popleft()

    def upload(self, filled: Filled) -> Any:
        """The batch on the GPU. The current stream waits for its bytes; this thread does not."""
        gpu, batch = self._gpu, filled.outline
        if filled.placed:
            with _cuda.side_stream(gpu) as tensors:
                made = {placed: placed.layout.empty(gpu) for placed in filled.placed}
                tensors.extend(made.values())
                pieces = [(placed.offset, t.data_ptr(), t.nbytes) for placed, t in made.items()]
                uploads = self._pin.upload(_cuda.stream(gpu), tensors, pieces)
                self._in_flight.append((uploads, filled.lease))
            batch = map_leaves(Placed, made.__getitem__, batch)
        return batch if filled.is_whole else to_cuda([batch], gpu)[0]
