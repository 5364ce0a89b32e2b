"""All that the package asks of PyTorch's CUDA side. Without a GPU, its tests replace these."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError, UnavailableError
from cuda_pinned._jobs import HOST

if torch.__version__ < (2, 4):  # type: ignore[operator]
    raise ImportError(
        f"cuda_pinned.torch needs PyTorch 2.4 or later, and found {torch.__version__}"
    )

Device: TypeAlias = torch.device | str | int


def start() -> None:
    """Starts PyTorch's CUDA. Until then it calls no memory pinned."""
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return
    _native.device_count()  # It raises with the reason if there is no driver or no GPU.
    if not torch.cuda.is_available():
        raise UnavailableError("this build of PyTorch cannot use CUDA")
    torch.cuda.init()  # type: ignore[no-untyped-call]


def resolve(device: Device | None) -> int:
    """The ordinal of `device`, or `HOST`. `None` is the current GPU."""
    index = device
    if not isinstance(index, int | None):
        named = torch.device(index)
        if named.type == "cpu":
            return HOST
        if named.type != "cuda":
            raise ArgumentError(f"the device {named} is neither the CPU nor a CUDA GPU")
        index = named.index
    start()
    if index is None:
        return torch.cuda.current_device()
    if not 0 <= index < torch.cuda.device_count():
        raise UnavailableError(f"there is no GPU {index}")
    return index


def gpu_of(tensor: torch.Tensor) -> int:
    """The ordinal of a CUDA tensor's GPU, or `HOST` for a CPU tensor."""
    return tensor.get_device()


def stream(gpu: int) -> int:
    """The handle of the current stream. The public call builds an object, which takes 4 us."""
    return torch._C._cuda_getCurrentRawStream(gpu)


@functools.cache
def _side(gpu: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def side_stream(gpu: int) -> Iterator[list[torch.Tensor]]:
    """Makes a stream current that does not wait for the caller's, which then waits for it.

    Tensors that are made meanwhile go in the list, so that the allocator learns of both streams.
    """
    current, side = torch.cuda.current_stream(gpu), _side(gpu)
    made: list[torch.Tensor] = []
    with torch.cuda.stream(side):
        yield made
    current.wait_stream(side)
    for tensor in made:
        tensor.record_stream(current)


def place(module: torch.nn.Module, gpu: int) -> None:
    module.to("cpu" if gpu == HOST else torch.device("cuda", gpu))


def empty(shape: Sequence[int], dtype: torch.dtype, gpu: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu" if gpu == HOST else gpu)


def empty_like(tensor: torch.Tensor, gpu: int) -> torch.Tensor:
    """It has no gaps, and the strides that `tensor.to` would give it."""
    return torch.empty_like(tensor, device="cpu" if gpu == HOST else gpu)
