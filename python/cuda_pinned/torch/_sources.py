"""Noticing that the sources of a move have changed while it ran."""

import bisect
import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from cuda_pinned._errors import ChangedError, OffloadedError
from cuda_pinned.torch import _modules
from cuda_pinned.torch._tensors import is_plain

# By `id`.
_watching: "weakref.WeakValueDictionary[int, Sources]" = weakref.WeakValueDictionary()


def _state(tensor: Tensor) -> tuple[int, int]:
    """Its version and its address, where it has them."""
    version = 0
    try:
        version = 0 if tensor.is_inference() else tensor._version
        return version, tensor.data_ptr()
    except (RuntimeError, ValueError):
        return version, 0


class Sources:
    """Notices a change to some tensors, or to the tensors of some modules."""

    def __init__(self, tensors: Sequence[Tensor], modules: Sequence[nn.Module]) -> None:
        self._tensors, self._modules = tensors, modules
        self._before = self._states()
        self._is_stepped = False
        _watch_optimizers()
        _watching[id(self)] = self

    def _states(self) -> list[tuple[int, int]]:
        members = (tensor for module in self._modules for tensor in _modules.tensors_of(module))
        return [*map(_state, self._tensors), *map(_state, members)]

    def note_step(self, written: Sequence[torch.UntypedStorage]) -> None:
        addresses = sorted(address for _, address in self._before if address)
        before = functools.partial(bisect.bisect_left, addresses)
        if any(before(one.data_ptr()) < before(one.data_ptr() + one.nbytes()) for one in written):
            self._is_stepped = True

    def require_unchanged(self) -> None:
        with contextlib.suppress(OffloadedError):
            if not self._is_stepped and self._states() == self._before:
                return
        raise ChangedError(
            "a source was changed between the call and wait(), so the result could mix old and new "
            "values; change it after wait(), or move a clone of it"
        )


@functools.cache
def _watch_optimizers() -> None:
    """A fused step moves no version counter. The hook stays, since another thread may be in it."""
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling() or not (watching := _watching.valuerefs()):
        return
    written = [tensor.untyped_storage() for tensor in _fused(optimizer) if is_plain(tensor)]
    for reference in watching:
        if written and (sources := reference()):
            sources.note_step(written)


def _fused(optimizer: Optimizer) -> Iterator[Tensor]:
    """What its fused kernels write."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.grad is not None:
                yield parameter
                state = optimizer.state.get(parameter, {})
                yield from (value for value in state.values() if isinstance(value, Tensor))
