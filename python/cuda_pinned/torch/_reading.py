"""Reading tensors in batches, so that PyTorch allocates one while the last is on its way."""

import collections
import contextlib
import dataclasses
import time
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Progress, require_function
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._stored import Stored

# Batches start small, since nothing moves until the earliest has its memory, and then double.
_FIRST_BATCH, _LARGEST_BATCH = 16 << 20, 256 << 20

_REPORT_EVERY = 0.1


class Request(NamedTuple):
    """A tensor to read: into `into`, which is packed and fits, or else into a new one on `gpu`."""

    stored: Stored
    gpu: int
    into: torch.Tensor | None = None

    @property
    def new_bytes(self) -> int:
        return self.stored.nbytes if self.into is None else 0


@dataclasses.dataclass
class _Batch:
    gpu: int
    requests: list[Request] = dataclasses.field(default_factory=list)
    nbytes: int = 0
    new_bytes: int = 0
    tensors: collections.deque[torch.Tensor] = dataclasses.field(default_factory=collections.deque)

    def allocate(self) -> tuple[list[torch.Tensor], list[tuple[_native.Stored, int]]]:
        """Gives each request its tensor. Lists their owners, and what is read to which address."""
        owners, pieces = [], []
        for stored, gpu, tensor in self.requests:
            if tensor is None:
                tensor = _cuda.empty(stored.shape, stored.dtype, gpu)
            else:
                # Anything may have been done to it since it was checked.
                require_fit(stored, tensor, gpu)
                _tensors.mark_written(tensor)
            self.tensors.append(tensor)
            if stored.nbytes:
                owner, address = _tensors.held(tensor)
                owners.append(owner)
                pieces.append((stored.native, address))
        return owners, pieces


def require_fit(stored: Stored, tensor: torch.Tensor, gpu: int | None = None) -> None:
    """Refuses a destination that cannot be filled as it is, or that is no longer on `gpu`."""
    _tensors.require_plain(tensor, f"the destination of {stored.name!r}")
    if (tensor.shape, tensor.dtype) != (stored.shape, stored.dtype):
        raise ArgumentError(
            f"{stored.name!r} is {stored.dtype} {list(stored.shape)} in the checkpoint, "
            f"and its destination is {tensor.dtype} {list(tensor.shape)}"
        )
    if not _tensors.is_packed(tensor):
        raise ArgumentError(f"the destination of {stored.name!r} is not contiguous")
    if gpu is not None and gpu != _cuda.gpu_of(tensor):
        raise ArgumentError(f"the destination of {stored.name!r} was moved during the load")


def _batches(requests: Iterable[Request], largest: float) -> Iterator[_Batch]:
    batch, size = _Batch(HOST), min(_FIRST_BATCH, largest)
    for request in requests:
        if batch.gpu != request.gpu or batch.nbytes + request.stored.nbytes > size:
            if batch.requests:
                yield batch
                size = min(2 * max(size, batch.nbytes), largest)
            batch = _Batch(request.gpu)
        batch.requests.append(request)
        batch.nbytes += request.stored.nbytes
        batch.new_bytes += request.new_bytes
    if batch.requests:
        yield batch


class Reading:
    """Iterate it once for each request's name and tensor, whose data has arrived.

    Tensors that it has made and not yet handed over take at most `max_bytes`, unless one is larger.
    """

    def __init__(
        self, requests: list[Request], max_bytes: float, direct_io: bool, progress: Progress | None
    ) -> None:
        require_function(progress)
        self._waiting = collections.deque(_batches(requests, min(_LARGEST_BATCH, max_bytes / 4)))
        self._started: collections.deque[_Batch] = collections.deque()
        self._loaders: dict[int, _native.Loader] = {}
        self._max_bytes, self._direct_io, self._progress = max_bytes, direct_io, progress
        self._ahead = self._done_on_host = 0
        self._total = sum(batch.nbytes for batch in self._waiting)
        self._reported = time.monotonic()

    def __iter__(self) -> Generator[tuple[str, torch.Tensor]]:
        with contextlib.ExitStack() as loaders:
            while self._waiting or self._started:
                self._start_more(loaders)
                batch = self._started.popleft()
                self._finish(batch)
                for request in batch.requests:
                    self._start_more(loaders)
                    self._ahead -= request.new_bytes
                    yield request.stored.name, batch.tensors.popleft()
        if self._progress is not None:
            self._progress(self._total, self._total)

    def _start_more(self, loaders: contextlib.ExitStack) -> None:
        while self._waiting and (
            not self._ahead or self._ahead + self._waiting[0].new_bytes <= self._max_bytes
        ):
            batch = self._waiting.popleft()
            self._started.append(batch)
            self._ahead += batch.new_bytes
            if batch.gpu != HOST:
                if batch.gpu not in self._loaders:
                    self._loaders[batch.gpu] = _native.Loader(batch.gpu, self._direct_io)
                    loaders.callback(self._loaders[batch.gpu].close)
                owners, pieces = batch.allocate()
                job = batch.gpu, _cuda.stream(batch.gpu), owners, None
                self._loaders[batch.gpu].add(job, pieces)
                self._report()

    def _finish(self, batch: _Batch) -> None:
        callback = self._report if self._progress else None
        if batch.gpu == HOST:
            _owners, pieces = batch.allocate()
            _native.load_to_host(pieces, callback)
            self._done_on_host += batch.nbytes
        else:
            self._loaders[batch.gpu].wait(callback)
        self._report()

    def _report(self, more: int = 0) -> None:
        if self._progress is not None and time.monotonic() - self._reported >= _REPORT_EVERY:
            done = self._done_on_host + sum(loader.done for loader in self._loaders.values())
            self._reported = time.monotonic()
            self._progress(done + more, self._total)
