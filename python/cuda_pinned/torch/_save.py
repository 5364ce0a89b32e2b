"""`save_file`."""

import itertools
import os
from collections.abc import Mapping

import torch

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned._replace import replacing
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._dtypes import NAMES, PAIRED


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: str | os.PathLike[str],
    metadata: Mapping[str, str] | None = None,
    *,
    durable: bool | None = None,
    progress: Progress | None = None,
) -> None:
    """Saves tensors as a safetensors file, as `safetensors.torch.save_file` does.

    A file of that name is replaced only once the new one is whole. Tensors may be on any mix of
    devices, need not be contiguous, and are each written in full even if they share memory.

    Args:
        metadata: Text to keep in the header.
        durable: Whether to wait for the disk, so that the file survives a power cut. By default it
            waits if it replaces a file, since a crash could otherwise lose both.
        progress: Called as `progress(done, total)` with bytes, about ten times a second.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a dict, not {type(tensors).__name__}")
    described = {name: _describe(name, tensor) for name, tensor in tensors.items()}
    # Wide elements come first, so that every tensor is aligned in the file.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header = _native.encode_header([described[name] for name in names], dict(metadata or {}))
    filled = [tensors[name].detach() for name in names if tensors[name].nbytes]
    meter = Meter(progress, sum(tensor.nbytes for tensor in filled))

    with replacing(os.fspath(filename), header, durable) as path:
        for gpu, group in itertools.groupby(filled, _cuda.gpu_of):
            owners = [_tensors.held(_tensors.packed(tensor)) for tensor in group]
            pieces = [(address, owner.nbytes) for owner, address in owners]
            callback = meter.callback(sum(size for _, size in pieces))
            if gpu == HOST:
                _native.save_from_host(path, pieces, callback)
            else:
                _native.save_from_device((gpu, _cuda.stream(gpu), owners, callback), path, pieces)
        meter.finish()


def _describe(name: str, tensor: torch.Tensor) -> tuple[str, str, list[int]]:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    if name == "__metadata__":
        raise ArgumentError("the format keeps the name '__metadata__' for itself")
    _tensors.require_plain(tensor, repr(name))
    dtype, shape = NAMES.get(tensor.dtype), list(tensor.shape)
    if dtype is None or (dtype == PAIRED and not shape):
        raise ArgumentError(f"{name!r} is {tensor.dtype} {shape}, which safetensors cannot hold")
    if dtype == PAIRED:
        shape[-1] *= 2
    return name, dtype, shape
