"""What `to_cuda` and `to_cpu` copy, and their blocking form."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from cuda_pinned import _native
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned.torch import _cuda, _modules
from cuda_pinned.torch._nested import map_leaves
from cuda_pinned.torch._tensors import Layout, held, identity, is_lazy, is_plain

_ORDINARY = (Tensor, torch.nn.Parameter)


class _Moved(torch.autograd.Function):
    """Links a result to its source, as `Tensor.to` does."""

    @staticmethod
    def forward(context: Any, source: Tensor, result: list[Tensor]) -> Tensor:
        context.device = source.device
        return result[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0].to(context.device), None


class Plan:
    """The results of a move, and the copies that will fill them."""

    def __init__(self, target: int) -> None:
        self.target = target
        # What keeps the memory of each side alive. A source with gaps is followed by its copy.
        self.sources: list[Tensor] = []
        self.destinations: list[Tensor] = []
        self.pieces_by_gpu: dict[int, list[tuple[int, int, int]]] = {}
        self.modules: list[nn.Module] = []
        # By `id`, with the tensor, so that no other can get that id.
        self._members: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_memory: dict[Hashable, Tensor] = {}

    def make_results(self, data: Any) -> Any:
        return map_leaves((Tensor, nn.Module), self._visit, data)

    def change_modules(self) -> None:
        """Gives the modules their results, once those are filled."""

        def result(tensor: Tensor) -> Tensor:
            return self._members.get(id(tensor), (tensor, tensor))[1]

        for module in self.modules:
            module._apply(result)  # type: ignore[no-untyped-call]
            # For the tensors that were left to PyTorch, and a class that keeps track of its device.
            _cuda.place(module, self.target)

    def _visit(self, leaf: Tensor | nn.Module) -> Any:
        if not isinstance(leaf, Tensor):
            self._add_module(leaf)
            return leaf
        if not self._is_ours(leaf):
            self._pass_over(leaf)
            is_there = is_plain(leaf) and _cuda.gpu_of(leaf) == self.target
            return leaf if is_there else self._by_pytorch(leaf)
        result = self._copy(leaf)
        if leaf.requires_grad and torch.is_grad_enabled():
            result = _Moved.apply(leaf, [result])  # type: ignore[no-untyped-call]
        return result

    def _add_module(self, module: nn.Module) -> None:
        for restore in _modules.restorers(module):
            restore()
        self._add_members(module)

    def _add_members(self, module: nn.Module) -> None:
        self.modules.append(module)
        for tensor in _modules.tensors_of(module):
            if not self._is_ours(tensor):
                self._pass_over(tensor)
            elif id(tensor) not in self._members:
                self._members[id(tensor)] = tensor, self._copy(tensor)

    def _is_ours(self, tensor: Tensor) -> bool:
        is_bytes = type(tensor) in _ORDINARY and is_plain(tensor)
        return is_bytes and (_cuda.gpu_of(tensor) == HOST) != (self.target == HOST)

    def _pass_over(self, tensor: Tensor) -> None:
        """Notes a tensor that none of the pieces copies."""

    def _by_pytorch(self, tensor: Tensor) -> Any:
        return tensor.to("cpu" if self.target == HOST else self.target)

    def _copy(self, tensor: Tensor) -> Tensor:
        """A new tensor. It shares its memory with the copies of those that are tied to this."""
        origin, size = _cuda.gpu_of(tensor), tensor.nbytes
        if not size:
            return _cuda.empty_like(tensor, self.target)
        source, address = held(tensor)
        layout = Layout.like(source)
        is_dense = layout.strides == source.stride() and not is_lazy(source)
        key = (address, size) if is_dense else identity(source)
        self.sources.append(source)
        if key in self._by_memory:
            return self._tie(layout, self._by_memory[key])
        if not is_dense:
            source, address = held(_cuda.empty_like(source, origin).copy_(source))
            self.sources.append(source)
        result = self._by_memory[key] = self._add_piece(source, address, origin, layout)
        return result

    def _add_piece(self, source: Tensor, address: int, origin: int, layout: Layout) -> Tensor:
        result = _cuda.empty_like(source, self.target)
        owner, to = held(result)
        self.destinations.append(owner)
        ends = (to, address) if self.target == HOST else (address, to)
        self.pieces_by_gpu.setdefault(max(origin, self.target), []).append((*ends, source.nbytes))
        return result

    def _tie(self, layout: Layout, result: Tensor) -> Tensor:
        return layout.over(result)


def move(data: Any, target: int, progress: Progress | None = None) -> Any:
    plan = Plan(target)
    results = plan.make_results(data)
    sizes = [sum(piece[2] for piece in pieces) for pieces in plan.pieces_by_gpu.values()]
    meter = Meter(progress, sum(sizes))
    for size, (gpu, pieces) in zip(sizes, plan.pieces_by_gpu.items(), strict=True):
        job = (gpu, _cuda.stream(gpu), (plan.sources, plan.destinations), meter.callback(size))
        if target == HOST:
            _native.download(job, pieces, True)
        else:
            _native.upload(job, pieces)
    meter.finish()
    plan.change_modules()
    return results
