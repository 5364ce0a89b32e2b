"""`to_cuda` and `to_cpu`."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Meter, Progress
from cuda_pinned.torch import _cuda
from cuda_pinned.torch._nested import map_tensors
from cuda_pinned.torch._tensors import is_lazy, is_plain

T = TypeVar("T")

# The stager matches the driver up to 256 KiB, and at 512 KiB gains about what the Python around
# it costs. So one tensor under this size goes through PyTorch's own call.
_SMALL = 768 << 10

_ORDINARY = (Tensor, torch.nn.Parameter)


def to_cuda(data: T, device: _cuda.Device | None = None, *, progress: Progress | None = None) -> T:
    """`data` with each tensor in it on the GPU `device`, which is by default the current one.

    `data` is a tensor, or lists, tuples and dicts of them; other values are kept. The results
    equal those of `tensor.cuda(device)`, gradients included, and a tensor that occurs twice moves
    once. All move as one job on the current stream, which has ended when this returns.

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


def _move(data: Any, target: int, progress: Progress | None) -> Any:
    moved: dict[int, Tensor] = {}
    owners: list[Tensor] = []
    pieces_by_gpu: dict[int, list[tuple[int, int, int]]] = {}

    def prepare(tensor: Tensor) -> Tensor:
        if type(tensor) not in _ORDINARY or not is_plain(tensor):
            return tensor.to("cpu" if target == HOST else target)
        origin = _cuda.gpu_of(tensor)
        if origin == target:
            return tensor
        if HOST not in (origin, target):
            return tensor.to(target)
        source, result = tensor, _cuda.empty_like(tensor, target)
        if size := result.nbytes:
            if tensor.stride() != result.stride() or is_lazy(tensor):
                source = _cuda.empty_like(result, origin).copy_(tensor.detach())
            owners.extend((source, result))
            host, device = (result, source) if target == HOST else (source, result)
            pieces = pieces_by_gpu.setdefault(max(origin, target), [])
            pieces.append((host.data_ptr(), device.data_ptr(), size))
        if tensor.requires_grad and torch.is_grad_enabled():
            result = _Moved.apply(tensor, [result])  # type: ignore[no-untyped-call]
        return result

    def once(tensor: Tensor) -> Tensor:
        result = moved.get(id(tensor))
        if result is None:
            result = moved[id(tensor)] = prepare(tensor)
        return result

    results = map_tensors(once, data)
    sizes = [sum(piece[2] for piece in pieces) for pieces in pieces_by_gpu.values()]
    meter = Meter(progress, sum(sizes))
    for size, (gpu, pieces) in zip(sizes, pieces_by_gpu.items(), strict=True):
        job = (gpu, _cuda.stream(gpu), owners, meter.callback(size))
        if target == HOST:
            _native.download(job, pieces, True)
        else:
            _native.upload(job, pieces)
    meter.finish()
    return results
