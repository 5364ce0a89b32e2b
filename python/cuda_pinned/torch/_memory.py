"""Tensors in pinned memory."""

import math
from collections.abc import Sequence

import torch

from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST
from cuda_pinned._memory import allocate, checked_shape
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._tensors import require_plain


def empty(
    shape: int | Sequence[int],
    dtype: torch.dtype | None = None,
    *,
    device: _cuda.Device | None = None,
) -> torch.Tensor:
    """A CPU tensor in pinned memory, whose contents are arbitrary.

    It is placed near the GPU `device`, and is otherwise as from `cuda_pinned.empty`. It may be
    dropped while a `non_blocking` copy uses it. It cannot grow with `resize_`.
    """
    lengths, result = checked_shape(shape), torch.empty(0, dtype=dtype, device="cpu")
    gpu = _cuda.resolve(device)
    if gpu == HOST:
        raise ArgumentError("device names the GPU that the memory is for, and cannot be the CPU")
    block = allocate(math.prod(lengths) * result.itemsize, gpu)
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    return result.set_(storage, 0, lengths)  # type: ignore[call-overload,no-any-return]


def pinned(tensor: torch.Tensor, *, device: _cuda.Device | None = None) -> torch.Tensor:
    """A contiguous copy of `tensor` in pinned memory, detached from autograd."""
    require_plain(tensor, "tensor")
    if device is None and tensor.is_cuda:
        device = tensor.device
    return empty(tensor.shape, tensor.dtype, device=device).copy_(tensor.detach())
