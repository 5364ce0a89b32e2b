"""One interface to PyTorch on a GPU and to a stand-in for it, so that each test runs on both."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import cuda_pinned
import numpy as np
import pytest
import torch
from cuda_pinned import _frameworks, _native
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda
from torch import Tensor

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64, torch.complex64),
]


def noise(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Random bits."""
    count = torch.Size(shape).numel()
    top = 2 if dtype is torch.bool else 256
    bits = torch.randint(top, ((count + 1) * dtype.itemsize,), dtype=torch.uint8)
    return bits.view(dtype)[:count].reshape(shape)


def same(left: Tensor, right: Tensor) -> bool:
    """Whether shapes, dtypes and bits are equal, wherever the tensors are."""

    def bits(tensor: Tensor) -> Tensor:
        flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype)[1:]
        flat.view(tensor.shape).copy_(tensor.detach().cpu())
        return flat.view(torch.uint8)

    alike = (left.shape, left.dtype) == (right.shape, right.dtype)
    return alike and torch.equal(bits(left), bits(right))


def on(gpu: "Gpu", model: torch.nn.Module) -> torch.nn.Module:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = gpu.put(tensor.data)
    return model


def all_same(left: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> bool:
    return left.keys() == right.keys() and all(same(left[name], right[name]) for name in left)


class RealGpu:
    def put(self, tensor: Tensor) -> Tensor:
        return tensor.cuda()

    def holds(self, tensor: Tensor) -> bool:
        return tensor.is_cuda

    def catch_up(self) -> None:
        """Kernels follow the current stream by themselves."""

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.is_pinned()

    @contextlib.contextmanager
    def held_stream(self, seconds: float = 0.2) -> Iterator[None]:
        """Makes a new stream current, on which nothing starts for that long or a little longer."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            torch.cuda._sleep(int(seconds * 2e9))  # type: ignore[no-untyped-call]
            yield

    def new_stream(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]

    def cache_freed_memory(self) -> None:
        """PyTorch does."""

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    @contextlib.contextmanager
    def held_uploads(self, seconds: float) -> Iterator[None]:
        """Holds the stream on which a data loader uploads."""
        with torch.cuda.stream(_cuda._side(torch.cuda.current_device())):
            torch.cuda._sleep(int(seconds * 2e9))  # type: ignore[no-untyped-call]
        yield

    def copy_later(self, to: Tensor, source: Tensor) -> None:
        to.copy_(source, non_blocking=True)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        """Raises at its end if the capture was spoiled."""
        counter = torch.ones(1, device="cuda")
        counter += 1
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            counter += 1
            yield


class Current(NamedTuple):
    """What `torch.cuda.current_stream` gives on the simulator."""

    handle: int

    def wait_stream(self, other: _native.SimulatedStream) -> None:
        _native.order_streams(other.handle(), self.handle)


class NewStream:
    """Stands in for `torch.cuda.Stream` on the simulator."""

    def __init__(self) -> None:
        self._stream = _native.SimulatedStream()
        self.handle = self._stream.handle

    def wait_stream(self, other: Current) -> None:
        _native.order_streams(other.handle, self.handle())


class SimulatedGpu:
    """CPU tensors over the simulator's device memory pass for CUDA tensors."""

    def __init__(self, monkeypatch: pytest.MonkeyPatch) -> None:
        self._memory: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._stream: _native.SimulatedStream | None = None
        self._capturing, self._side = False, _native.SimulatedStream()
        self._cache: list[_native.SimulatedMemory] | None = None
        replacements = {
            "resolve": lambda device: HOST if str(device) == "cpu" else 0,
            "gpu_of": lambda tensor: 0 if self.holds(tensor) else HOST,
            "stream": lambda gpu: self._handle(),
            "_side": lambda gpu: self._side,
            "place": lambda module, gpu: None,
            "empty": self._empty,
            "empty_like": self._empty_like,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(_cuda, name, replacement)
        monkeypatch.setattr(_frameworks, "is_capturing", lambda: self._capturing)
        monkeypatch.setattr(torch.cuda, "stream", self._on)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu=0: Current(self._handle()))
        monkeypatch.setattr(Tensor, "record_stream", lambda tensor, stream: None)

    def _handle(self) -> int:
        return self._stream.handle() if self._stream else 0

    def catch_up(self) -> None:
        """The CPU plays the kernels, so before it does, it must wait for the current stream."""
        cuda_pinned.copy(torch.zeros(1), self.put(torch.zeros(1)))

    def _empty(self, shape: Sequence[int], dtype: torch.dtype, gpu: int) -> Tensor:
        return self._empty_like(torch.empty(shape, dtype=dtype), gpu)

    def _empty_like(self, tensor: Tensor, gpu: int) -> Tensor:
        like = torch.empty_like(tensor, device="cpu")
        if gpu == HOST:
            return like
        allocation = _native.SimulatedMemory(gpu, like.nbytes)
        if self._cache is not None:
            self._cache.append(allocation)
        memory = np.frombuffer(allocation, np.uint8)
        self._memory[memory.ctypes.data] = memory
        storage = torch.from_numpy(memory).untyped_storage()
        return like.set_(storage, 0, like.shape, like.stride())

    def put(self, tensor: Tensor) -> Tensor:
        return self._empty_like(tensor, 0).copy_(tensor)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._memory

    def is_pinned(self, tensor: Tensor) -> bool:
        return _native.is_pinned(0, tensor.data_ptr())

    @contextlib.contextmanager
    def _on(self, stream: _native.SimulatedStream) -> Iterator[_native.SimulatedStream]:
        before, self._stream = self._stream, stream
        try:
            yield stream
        finally:
            self._stream = before

    @contextlib.contextmanager
    def held_stream(self, seconds: float = 0.2) -> Iterator[None]:
        with self._on(_native.SimulatedStream()) as stream:
            stream.hold()
            threading.Timer(seconds, stream.release).start()
            yield

    def new_stream(self) -> contextlib.AbstractContextManager[Any]:
        return self._on(_native.SimulatedStream())

    def cache_freed_memory(self) -> None:
        """Lets a tensor be dropped while its own stream still uses it, as PyTorch does.

        Without this its memory is freed at once, and the simulator faults if that is in use.
        """
        self._cache = []

    def synchronize(self) -> None:
        _native.drain([])

    @contextlib.contextmanager
    def held_uploads(self, seconds: float) -> Iterator[None]:
        self._side.hold()
        threading.Timer(seconds, self._side.release).start()
        yield

    def copy_later(self, to: Tensor, source: Tensor) -> None:
        assert self._stream is not None
        self._stream.copy_later(to.data_ptr(), source.data_ptr(), source.nbytes)

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        with self._on(_native.SimulatedStream()) as stream:
            stream.begin_capture()
            self._capturing = True
            try:
                yield
            finally:
                self._capturing = False
                stream.end_capture()


Gpu: TypeAlias = RealGpu | SimulatedGpu
