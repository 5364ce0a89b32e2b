"""`to_cuda` and `to_cpu`."""

from collections.abc import Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned.torch import _cuda, _modules
from cuda_pinned.torch._nested import map_leaves, require_open
from cuda_pinned.torch._tensors import Layout, held, identity, is_lazy, is_plain

T = TypeVar("T")

# The stager matches the driver up to 256 KiB, and at 512 KiB gains about what the Python around
# it costs. So one tensor under this size goes through PyTorch's own call.
_SMALL = 768 << 10

_ORDINARY = (Tensor, torch.nn.Parameter)


def to_cuda(data: T, device: _cuda.Device | None = None, *, progress: Progress | None = None) -> T:
    """`data` with each tensor in it on the GPU `device`, which is by default the current one.

    `data` is a tensor, a module, or sequences, mappings and dataclasses of them, in which other
    values are kept. The results equal those of `tensor.cuda(device)`, gradients included, and tied
    tensors move once and stay tied. A module moves in place, as with `Module.to`. All move as one
    job on the current stream, which has ended when this returns.

    `progress(done, total)` is called with bytes about ten times a second, and at the end.
    """
    one: Any = data
    if type(one) is Tensor and progress is None:
        try:
            if one.nbytes < _SMALL:
                return one.cuda() if device is None else one.cuda(device)  # type: ignore[return-value]
        except (RuntimeError, AssertionError):
            pass  # A sparse tensor has no `nbytes`. Any other cause is met again and named below.
    gpu = _cuda.resolve(device)
    if gpu == HOST:
        raise ArgumentError("to_cuda needs a GPU as its device; use to_cpu")
    return _move(data, gpu, progress)  # type: ignore[no-any-return]


def to_cpu(data: T, *, progress: Progress | None = None) -> T:
    """`data` with each tensor in it on the CPU, as `to_cuda` does it the other way.

    The results are ordinary tensors. They are not pinned, and large ones lie in huge pages.
    """
    one: Any = data
    if type(one) is Tensor and progress is None:
        try:
            small = one.nbytes < _SMALL
        except RuntimeError:  # A sparse tensor has no `nbytes`.
            small = False
        if small:
            return one.cpu()  # type: ignore[return-value]
    return _move(data, HOST, progress)  # type: ignore[no-any-return]


class _Moved(torch.autograd.Function):
    """Links a result to its source, as `Tensor.to` does."""

    @staticmethod
    def forward(context: Any, source: Tensor, result: list[Tensor]) -> Tensor:
        context.device = source.device
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].to(context.device), None


class _Plan:
    """The results of a move, and the copies that will fill them."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.modules: list[tuple[nn.Module, dict[int, Tensor]]] = []
        self.owners: list[Tensor] = []
        self.pieces_by_gpu: dict[int, list[tuple[int, int, int]]] = {}
        # By `id`, with the tensor, so that no other can get that id.
        self._by_object: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_memory: dict[Hashable, Tensor] = {}

    def visit(self, leaf: Tensor | nn.Module) -> Any:
        if not isinstance(leaf, Tensor):
            _modules.bring_back(leaf)
            members = list(_modules.tensors_of(leaf))
            self.owners += members
            ours = {id(tensor): self._copy(tensor) for tensor in members if self._is_ours(tensor)}
            self.modules.append((leaf, ours))
            return leaf
        if id(leaf) not in self._by_object:
            self._by_object[id(leaf)] = leaf, self._result(leaf)
        return self._by_object[id(leaf)][1]

    def _is_ours(self, tensor: Tensor) -> bool:
        is_bytes = type(tensor) in _ORDINARY and is_plain(tensor)
        return is_bytes and (_cuda.gpu_of(tensor) == HOST) != (self.target == HOST)

    def _result(self, tensor: Tensor) -> Tensor:
        if not self._is_ours(tensor):
            is_there = is_plain(tensor) and _cuda.gpu_of(tensor) == self.target
            return tensor if is_there else tensor.to("cpu" if self.target == HOST else self.target)
        result = self._copy(tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            result = _Moved.apply(tensor, [result])  # type: ignore[no-untyped-call]
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        """A new tensor. It shares its memory with the copies of those that are tied to this."""
        origin, size = _cuda.gpu_of(tensor), tensor.nbytes
        if not size:
            return _cuda.empty_like(tensor, self.target)
        source, address = held(tensor)
        layout = Layout.like(source)
        is_dense = layout.strides == source.stride() and not is_lazy(source)
        key = (address, size) if is_dense else identity(source)
        self.owners.append(source)
        if key in self._by_memory:
            return layout.over(self._by_memory[key])
        result = _cuda.empty_like(source, self.target)
        if not is_dense:
            source, address = held(_cuda.empty_like(result, origin).copy_(source))
        self._by_memory[key], to = held(result)
        self.owners += source, self._by_memory[key]
        pieces = self.pieces_by_gpu.setdefault(max(origin, self.target), [])
        pieces.append((to, address, size) if self.target == HOST else (address, to, size))
        return result


def _move(data: Any, target: int, progress: Progress | None) -> Any:
    require_open(data, "to_cpu" if target == HOST else "to_cuda")
    plan = _Plan(target)
    results = map_leaves((Tensor, nn.Module), plan.visit, data)
    sizes = [sum(piece[2] for piece in pieces) for pieces in plan.pieces_by_gpu.values()]
    meter = Meter(progress, sum(sizes))
    for size, (gpu, pieces) in zip(sizes, plan.pieces_by_gpu.items(), strict=True):
        job = (gpu, _cuda.stream(gpu), plan.owners, meter.callback(size))
        if target == HOST:
            _native.download(job, pieces, True)
        else:
            _native.upload(job, pieces)
    meter.finish()
    for module, moved in plan.modules:
        module._apply(lambda tensor, moved=moved: moved.get(id(tensor), tensor))  # type: ignore[no-untyped-call]
        # For the tensors that were left to PyTorch, and a class that keeps track of its device.
        _cuda.place(module, target)
    return results
