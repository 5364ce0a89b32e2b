"""`load_file` and `iter_tensors`."""

import math
import operator
from collections.abc import Generator, Iterable, Mapping

import torch

from cuda_pinned._errors import ArgumentError, CheckpointError
from cuda_pinned._jobs import HOST, Progress
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._reading import Reading, Request, require_fit
from cuda_pinned.torch._stored import Path, Slices, open_checkpoint, repeats, select


def load_file(
    filename: Path,
    device: _cuda.Device = "cpu",
    *,
    backend: str = "mmap",
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    into: Mapping[str, torch.Tensor] | None = None,
    direct_io: bool = False,
    progress: Progress | None = None,
) -> dict[str, torch.Tensor]:
    """Loads a safetensors checkpoint, as `safetensors.torch.load_file` does.

    Args:
        filename: A file, a `.json` index of shards, or a model's folder.
        device: Where new tensors go.
        backend: "mmap" or "pread", as in safetensors. Both read in this library's own way.
        names: The tensors to load. By default, those of `into`, or else all.
        slices: For some names, `(dim, start, stop)`: only that range of that dimension is loaded.
        into: Contiguous tensors to fill in place, on any device, such as a `state_dict()`. Of
            tensors that share memory, the checkpoint need have only one.
        direct_io: Whether a load to a GPU reads around the page cache.
        progress: Called as `progress(done, total)` with bytes, about ten times a second.

    Raises:
        CheckpointError: A file is damaged or a shard or tensor is missing. Nothing has moved.
        ArgumentError: A slice or a tensor of `into` does not fit. Nothing has moved.
    """
    require_backend(backend)
    found, given = open_checkpoint(filename), into or {}
    present = None if into is None else [name for name in into if name in found]
    chosen = select(filename, found, present if names is None else names, slices)
    loads = [(one, given[one.name]) for one in chosen if one.name in given]
    for load in loads:
        require_fit(*load)
    again = repeats(loads)
    if differing := [name for name, is_equal in again.items() if not is_equal]:
        raise ArgumentError(
            f"into[{differing[0]!r}] is tied to another tensor, and the two differ in {filename}"
        )
    chosen = [one for one in chosen if one.name not in again]
    filled = {one.name: tensor for one, tensor in loads if one.name not in again}
    others = {name: tensor for name, tensor in given.items() if name not in filled}
    is_filled = _tensors.within_any(filled.values() if others else ())
    tied = {name: tensor for name, tensor in others.items() if is_filled(tensor)}
    left = [name for name in others if name not in tied]
    new = [one.name for one in chosen if one.name not in given]
    if left and names is None:
        raise CheckpointError(
            f"{filename} has no tensor {left[0]!r} ({len(left)} are missing); "
            f"its names are like {next(iter(found), None)!r}"
        )
    if left and (new or not filled):
        raise ArgumentError(
            f"names and into disagree: into[{left[0]!r}] would not be filled ({len(left)} in all)"
            + (f", and {new[0]!r} is not in into" if new else "")
        )

    gpu = _cuda.resolve(device) if new else HOST
    requests = [
        Request(one, _cuda.gpu_of(filled[one.name]), filled[one.name])
        if one.name in filled
        else Request(one, gpu)
        for one in chosen
    ]
    return dict(Reading(requests, math.inf, direct_io, progress)) | tied


def iter_tensors(
    filename: Path,
    device: _cuda.Device = "cpu",
    *,
    max_bytes: int = 1 << 30,
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    direct_io: bool = False,
    progress: Progress | None = None,
) -> Generator[tuple[str, torch.Tensor]]:
    """Each tensor's name and data, in the order in which they lie in the checkpoint.

    While you use one, the next are loaded to the GPU. Those take at most `max_bytes` between them,
    and a larger tensor comes alone. Each is an ordinary tensor, ready for any stream, that you may
    keep or drop. Closing or dropping the iterator stops the load.

    The other arguments and the errors are as for `load_file`, and are checked by this call.
    """
    if operator.index(max_bytes) < 0:
        raise ArgumentError(f"max_bytes cannot be negative, and is {max_bytes}")
    chosen = select(filename, open_checkpoint(filename), names, slices)
    gpu = _cuda.resolve(device)
    return iter(Reading([Request(one, gpu) for one in chosen], max_bytes, direct_io, progress))


def require_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise ArgumentError(f"backend must be 'mmap' or 'pread', not {backend!r}")
