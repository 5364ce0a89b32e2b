"""Which tensors are plain bytes at an address."""

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch

from cuda_pinned._arrays import Array, dense_order, repeats_elements
from cuda_pinned._errors import ArgumentError
from cuda_pinned.torch import _cuda

_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether `data_ptr` and the strides lead to its elements, on the host or a CUDA GPU."""
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and type(tensor).__torch_dispatch__ is _PLAIN_DISPATCH
        and _is_backed(tensor)
    )


def _is_backed(tensor: torch.Tensor) -> bool:
    """FSDP, for one, shrinks the storage under tensors that keep their shape."""
    try:
        room = tensor.untyped_storage().nbytes()
    except (NotImplementedError, ValueError):  # `torch.func`'s wrappers and lazy weights have none.
        return False
    size = _span(tensor)
    end = tensor.storage_offset() * tensor.itemsize + size
    return size == 0 or (end <= room and tensor.data_ptr() != 0)


def _span(tensor: torch.Tensor) -> int:
    """The bytes from the start of its earliest element to the end of its last."""
    if not tensor.nbytes or tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements in the same memory, as tied weights are."""
    if not is_plain(tensor) or not tensor.nbytes:
        return id(tensor)
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs


def within_any(tensors: Iterable[torch.Tensor]) -> Callable[[object], bool]:
    """Tells whether a tensor is one of `tensors`, or a view of the memory of one without gaps."""
    tensors = list(tensors)
    known = set(map(identity, tensors))
    # Host and device addresses are one space, so no range needs its device.
    ranges = sorted(
        (one.data_ptr(), one.data_ptr() + one.nbytes)
        for one in tensors
        if is_plain(one) and _span(one) == one.nbytes
    )
    reach = list(itertools.accumulate((end for _, end in ranges), max))

    def is_within(tensor: object) -> bool:
        if not isinstance(tensor, torch.Tensor):
            return False
        if identity(tensor) in known:
            return True
        if not is_plain(tensor) or not tensor.nbytes:
            return False
        before = bisect.bisect(ranges, (tensor.data_ptr(), math.inf))
        return before > 0 and reach[before - 1] >= tensor.data_ptr() + _span(tensor)

    return is_within


def require_plain(tensor: object, what: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    if not is_plain(tensor):
        raise ArgumentError(
            f"{what} must be a dense tensor with memory of its own on the CPU or a CUDA GPU, "
            f"and is a {type(tensor).__name__} with the layout {tensor.layout} on {tensor.device}"
        )


def held(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """What keeps the memory of a tensor that is not empty alive, and its address.

    The tensor itself would not: `tensor.data = other`, as in `Module.to`, frees its memory.
    """
    owner = tensor.detach()
    if not (address := owner.data_ptr()):
        raise ArgumentError("a tensor has no memory; this cannot run while PyTorch traces or fakes")
    return owner, address


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are its bytes with a sign still to be changed."""
    return tensor.is_conj() or tensor.is_neg()


def is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or else a row-major copy of its values in the same place."""
    if is_packed(tensor):
        return tensor
    return _cuda.empty(tensor.shape, tensor.dtype, _cuda.gpu_of(tensor)).copy_(tensor.detach())


def mark_written(tensor: torch.Tensor) -> None:
    """Lets autograd notice that a tensor which it saved has changed."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


class Layout(NamedTuple):
    """How the elements of a tensor lie in its bytes. `nbytes` and `empty` are for dense ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @staticmethod
    def like(tensor: torch.Tensor) -> "Layout":
        """That of the copy which `tensor.to` would make."""
        dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        return Layout.of(dense)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self, gpu: int) -> torch.Tensor:
        return _cuda.empty(self.shape, self.dtype, gpu).as_strided_(self.shape, self.strides)

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        """A tensor that starts with the storage of `memory`, and is no view of it to autograd."""
        tensor = memory.new_empty(0, dtype=self.dtype)
        return tensor.set_(memory.untyped_storage(), 0, self.shape, self.strides)


def compact(tensor: torch.Tensor) -> tuple[torch.Tensor, Layout]:
    """A dense tensor with the values of `tensor`, and how those lie in its bytes.

    It is a copy only if there are gaps. Elements that share their memory, as in an expanded tensor,
    go on sharing it.
    """
    tensor = tensor.detach()
    if not tensor.nbytes:
        return tensor, Layout.like(tensor)
    if _span(tensor) <= tensor.nbytes and not is_lazy(tensor) and 0 not in tensor.stride():
        return tensor.as_strided([_span(tensor) // tensor.itemsize], [1]), Layout.of(tensor)
    lengths = [
        length if step else 1 for length, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    once = tensor.as_strided(lengths, tensor.stride())
    if is_lazy(once) or dense_order(lengths, once.stride()) is None:
        once = Layout.like(once).empty(_cuda.gpu_of(tensor)).copy_(once)
    return once, Layout.of(once.expand(tensor.shape))


class TensorArray(Array):
    """A tensor as one side of `cuda_pinned.copy`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        require_plain(tensor, "each array")
        self.owner, self.address, self.nbytes = tensor.detach(), tensor.data_ptr(), tensor.nbytes
        self.shape, self.dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        self.gpu, self.is_packed = _cuda.gpu_of(tensor), is_packed(tensor)
        self.is_writable = self.is_packed or not repeats_elements(self.shape, tensor.stride())

    def order(self) -> tuple[int, ...] | None:
        return None if is_lazy(self.owner) else dense_order(self.shape, self.owner.stride())

    def stream(self) -> int:
        return super().stream() if self.gpu < 0 else _cuda.stream(self.gpu)

    def packed(self, *, keep_values: bool) -> Array:
        if keep_values:
            return TensorArray(packed(self.owner))
        return TensorArray(_cuda.empty(self.shape, self.owner.dtype, self.gpu))

    def assign(self, packed: Array) -> None:
        self.owner.copy_(packed.owner)

    def mark_written(self) -> None:
        mark_written(self.owner)
