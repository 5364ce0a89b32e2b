"""`offload`: tensors that wait in pinned memory, packed without loss."""

import collections
import dataclasses
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from cuda_pinned import _native
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._nested import map_leaves, map_tensors
from cuda_pinned.torch._tensors import Layout, is_lazy, require_plain

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class _Away:
    """Stands for a tensor that has left its GPU. An empty one has nothing packed."""

    gpu: int
    layout: Layout
    packed: _native.Packed | None = None


class Offloaded(Generic[T]):
    """What `offload` returns. Dropping it gives its pinned memory back to the pool."""

    def __init__(self, outline: Any, tensors: list[_Away]) -> None:
        self._outline, self._tensors = outline, tensors

    @property
    def nbytes(self) -> int:
        """The size of the tensors on the GPU."""
        return sum(away.layout.nbytes for away in self._tensors)

    @property
    def pinned_bytes(self) -> int:
        """Their size as they are packed."""
        return sum(away.packed.pinned_bytes for away in self._tensors if away.packed)

    def restore(self) -> T:
        """New tensors with the same bits, on the same GPUs and in the same containers.

        It runs on the current stream, has ended when it returns, and can be called again.
        """
        made = {away: away.layout.empty(away.gpu) for away in self._tensors}
        pieces = collections.defaultdict(list)
        for away, tensor in made.items():
            if away.packed:
                pieces[away.gpu].append((away.packed, tensor.data_ptr()))
        for gpu, its_pieces in pieces.items():
            _native.unpack((gpu, _cuda.stream(gpu), made, None), its_pieces)
        return map_leaves(_Away, made.__getitem__, self._outline)  # type: ignore[no-any-return]


def offload(tensors: T) -> Offloaded[T]:
    """Packs the GPU tensors in `tensors` into pinned memory, from which `restore()` gets them.

    `tensors` is a dense tensor, or lists, tuples and dicts of them; CPU tensors and other values
    are kept as they are. Every dtype comes back bit for bit, detached from autograd. bf16 takes
    about 0.7 of its size meanwhile, and float32 about 0.85.

    It runs on the current stream, and has ended when it returns. The result does not refer to the
    GPU tensors, so drop them to free their memory.
    """
    seen: dict[int, _Away] = {}
    sources: dict[int, dict[_Away, Tensor]] = collections.defaultdict(dict)

    def prepare(tensor: Tensor) -> Tensor | _Away:
        gpu = _cuda.gpu_of(tensor)
        if gpu == HOST:
            return tensor
        if id(tensor) not in seen:
            require_plain(tensor, "each tensor to offload")
            layout = Layout.like(tensor)
            away = seen[id(tensor)] = _Away(gpu, layout)
            if layout.nbytes:
                ready = tensor.stride() == layout.strides and not is_lazy(tensor)
                sources[gpu][away] = tensor if ready else layout.empty(gpu).copy_(tensor.detach())
        return seen[id(tensor)]

    outline = map_tensors(prepare, tensors)
    for gpu, group in sources.items():
        wide = (torch.float32, torch.complex64)
        pieces = [(t.data_ptr(), t.nbytes, t.dtype in wide) for t in group.values()]
        results = _native.pack((gpu, _cuda.stream(gpu), group, None), pieces)
        for away, packed in zip(group, results, strict=True):
            away.packed = packed
    return Offloaded(outline, list(seen.values()))
