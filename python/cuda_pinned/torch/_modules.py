"""Changing a module's tensors in place, so that its ties and an optimizer's references hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from cuda_pinned._errors import OffloadedError

_STILL_KNOWN = (Tensor.device, Tensor.dtype, Tensor.is_cuda, Tensor.requires_grad)

# The attribute that holds what restores a tensor. It is set first and removed last.
_RESTORE = "_cuda_pinned_restore"


def _refuse(*_: object) -> NoReturn:
    raise OffloadedError("this module is offloaded; call restore() on what offload returned")


class Absent(Tensor):
    """The class of a module's tensor while it is offloaded. It has no elements meanwhile."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        asked = getattr(function, "__self__", None)
        if function.__name__ == "__get__" and any(asked is known for known in _STILL_KNOWN):
            with torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
                return function(*arguments)
        _refuse()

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


def replace_views(modules: list[nn.Module], aliases: dict[int, Tensor]) -> None:
    """Gives them, for each buffer and gradient whose `id` is a key, that value instead."""
    for part in (part for module in modules for part in module.modules()):
        for name, buffer in list(part._buffers.items()):
            if id(buffer) in aliases:
                part._buffers[name] = aliases[id(buffer)]
        for parameter in part.parameters(recurse=False):
            if id(parameter.grad) in aliases:
                parameter.grad = aliases[id(parameter.grad)]


def restorers(module: nn.Module) -> list[Callable[..., Any]]:
    """The `restore` of each `offload` that has some of it, whose result may have been dropped."""
    found = (vars(tensor).get(_RESTORE) for tensor in (*module.parameters(), *module.buffers()))
    return list(dict.fromkeys(filter(None, found)))


class Member:
    """A module's tensor. Wherever Ctrl-C stops `leave` or `come_back`, `come_back` mends it."""

    def __init__(self, tensor: Tensor, restore: Callable[[], object]) -> None:
        self._tensor, self._class, self._restore = tensor, type(tensor), restore
        self._hooks = tensor._backward_hooks
        self._gets_gradients = tensor.requires_grad and tensor.is_leaf

    def leave(self, make: Callable[[], Tensor]) -> None:
        tensor = self._tensor
        vars(tensor)[_RESTORE] = self._restore
        tensor.__class__ = AbsentParameter if isinstance(tensor, nn.Parameter) else Absent
        # A graph that was built earlier does not go through the class.
        self._replace(make, OrderedDict({0: _refuse}))

    def come_back(self, make: Callable[[], Tensor]) -> None:
        if vars(self._tensor).get(_RESTORE) is self._restore:
            self._replace(make, self._hooks)
            self._tensor.__class__ = self._class
            del vars(self._tensor)[_RESTORE]

    def _replace(self, make: Callable[[], Tensor], hooks: Any) -> None:
        """The tensor stays the same object, and is an inference tensor only if it was one."""
        with torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
            if self._gets_gradients:
                self._tensor._backward_hooks = hooks
            with torch.inference_mode(self._tensor.is_inference()):
                self._tensor.data = make()
