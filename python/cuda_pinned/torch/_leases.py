"""What a data loader shares with its workers, and how a filled slot is handed over."""

import dataclasses
import itertools
import os
import weakref
from multiprocessing import reduction
from typing import Any

from cuda_pinned import _native

_tokens = itertools.count()
_by_token: "weakref.WeakValueDictionary[int, Slots]" = weakref.WeakValueDictionary()


class Slots:
    """A flag and perhaps a block for each slot. `token` names them for one set of workers."""

    def __init__(self, count: int) -> None:
        self.flags = _native.SharedMemory(count)
        self.blocks: list[_native.SharedMemory | None] = [None] * count
        self.token = -1

    def restart(self) -> None:
        """Frees every slot for new workers. The old ones must have ended."""
        _by_token.pop(self.token, None)
        memoryview(self.flags)[:] = bytes(len(self.blocks))
        self.token = next(_tokens)
        _by_token[self.token] = self

    def __getstate__(self) -> tuple[int, list[Any]]:
        memories = (self.flags, *self.blocks)
        return self.token, [one and reduction.DupFd(one.fileno()) for one in memories]

    def __setstate__(self, state: tuple[int, list[Any]]) -> None:
        self.token, sent = state
        self.flags, *self.blocks = (one and _native.SharedMemory.open(one.detach()) for one in sent)


@dataclasses.dataclass
class Claim:
    """It arrives in the parent as a `Lease`. `sent` is the slot's new block, if it has one."""

    token: int
    slot: int
    sent: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self.token, self.slot, self.sent)


class Lease:
    """A slot that a worker has filled. It is free again once this is dropped.

    So the slots of batches that PyTorch throws away, when an epoch is left early, come back too.
    """

    def __init__(self, token: int, slot: int, sent: Any) -> None:
        # Set last: if the block does not arrive, the worker must never use the slot again.
        self._process = 0
        self._token, self.slot = token, slot
        block = sent and _native.SharedMemory.open(sent.detach())
        if block and (slots := _by_token.get(token)):
            slots.blocks[slot] = block
        self._process = os.getpid()

    def __del__(self) -> None:
        # A forked worker has copies of its parent's leases.
        if self._process == os.getpid() and (slots := _by_token.get(self._token)):
            memoryview(slots.flags)[self.slot] = 0
