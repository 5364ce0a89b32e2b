"""Changing a module's tensors in place, so that its ties and an optimizer's references hold."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cuda_pinned._errors import OffloadedError

_STILL_KNOWN = (Tensor.device, Tensor.dtype, Tensor.is_cuda, Tensor.requires_grad)


class Absent(Tensor):
    """The class of a module's tensor while it is offloaded. It has no elements meanwhile."""

    restore: Callable[[], object]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        asked = getattr(function, "__self__", None)
        if function.__name__ == "__get__" and any(asked is known for known in _STILL_KNOWN):
            with torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
                return function(*arguments)
        raise OffloadedError("this module is offloaded; call restore() on what offload returned")

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<an offloaded tensor>"


class AbsentParameter(Absent, nn.Parameter):
    """As `Absent`, for a parameter."""


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    """What `Module.to` would move: its parameters, their gradients, and its buffers."""
    for parameter in module.parameters():
        yield parameter
        if (gradient := parameter.grad) is not None:
            yield gradient
    yield from module.buffers()


def bring_back(module: nn.Module) -> None:
    """Restores it if it is offloaded, since the result of that call may have been dropped."""
    for tensor in (*module.parameters(), *module.buffers()):
        if isinstance(tensor, Absent):
            tensor.restore()


def replace_data(tensor: Tensor, make: Callable[[], Tensor]) -> None:
    """`tensor` stays the same object, and is an inference tensor only if it was one."""
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = make()
