"""`to_cuda` and `to_cpu`."""

from typing import Any, Literal, TypeVar, overload

from torch import Tensor

from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST, Progress
from cuda_pinned.torch import _cuda, _plan, _started
from cuda_pinned.torch._nested import require_open
from cuda_pinned.torch._pending import Pending

T = TypeVar("T")

# The stager matches the driver up to 256 KiB, and at 512 KiB gains about what the Python around
# it costs. So one tensor under this size goes through PyTorch's own call.
_SMALL = 768 << 10


@overload
def to_cuda(
    data: T,
    device: _cuda.Device | None = None,
    *,
    progress: Progress | None = None,
    async_op: Literal[False] = False,
) -> T: ...
@overload
def to_cuda(
    data: T, device: _cuda.Device | None = None, *, async_op: Literal[True]
) -> Pending[T]: ...
@overload
def to_cuda(
    data: T, device: _cuda.Device | None = None, *, progress: Progress | None = None, async_op: bool
) -> T | Pending[T]: ...
def to_cuda(
    data: T,
    device: _cuda.Device | None = None,
    *,
    progress: Progress | None = None,
    async_op: bool = False,
) -> Any:
    """`data` with each tensor in it on the GPU `device`, which is by default the current one.

    `data` is a tensor, a module, or sequences, mappings and dataclasses of them, in which other
    values are kept. The results equal those of `tensor.cuda(device)`, gradients included, and tied
    tensors move once and stay tied. A module moves in place, as with `Module.to`. All move as one
    job on the current stream, which has ended when this returns.

    `progress(done, total)` is called with bytes about ten times a second, and at the end.

    With `async_op=True` it returns a `Pending` at once. Its `wait()` blocks the host until the
    sources have been read, or not at all if they are all pinned.
    """
    one: Any = data
    if type(one) is Tensor and progress is None and not async_op:
        try:
            if one.nbytes < _SMALL:
                return one.cuda() if device is None else one.cuda(device)
        except (RuntimeError, AssertionError):
            pass  # A sparse tensor has no `nbytes`. Any other cause is met again and named below.
    gpu = _cuda.resolve(device)
    if gpu == HOST:
        raise ArgumentError("to_cuda needs a GPU as its device; use to_cpu")
    return _move(data, gpu, progress, async_op)


@overload
def to_cpu(data: T, *, progress: Progress | None = None, async_op: Literal[False] = False) -> T: ...
@overload
def to_cpu(data: T, *, async_op: Literal[True]) -> Pending[T]: ...
@overload
def to_cpu(data: T, *, progress: Progress | None = None, async_op: bool) -> T | Pending[T]: ...
def to_cpu(data: T, *, progress: Progress | None = None, async_op: bool = False) -> Any:
    """`data` with each tensor in it on the CPU, as `to_cuda` does it the other way.

    The results are ordinary tensors. They are not pinned, and large ones lie in huge pages.

    With `async_op=True` it returns a `Pending` at once. Its `wait()` blocks until the data has
    arrived, and gives pinned tensors, as from `empty`.
    """
    one: Any = data
    if type(one) is Tensor and progress is None and not async_op:
        try:
            small = one.nbytes < _SMALL
        except RuntimeError:  # A sparse tensor has no `nbytes`.
            small = False
        if small:
            return one.cpu()
    return _move(data, HOST, progress, async_op)


def _move(data: Any, target: int, progress: Progress | None, async_op: bool) -> Any:
    require_open(data, "to_cpu" if target == HOST else "to_cuda")
    if not async_op:
        return _plan.move(data, target, progress)
    if progress is not None:
        raise ArgumentError("progress cannot be reported with async_op=True; leave one of them out")
    return _started.start(data, target)
