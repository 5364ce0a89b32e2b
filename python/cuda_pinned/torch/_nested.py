"""Tensors inside containers: those that PyTorch's `pin_memory` looks into, and dataclasses."""

import array
import copy
import dataclasses
import numbers
from collections import UserString, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

# They hold no tensor, though some are sequences.
_ATOMS = (
    str,
    numbers.Number,
    type(None),
    bytes,
    bytearray,
    memoryview,
    range,
    array.array,
    UserString,
)


def require_open(data: object, call: str) -> None:
    """Refuses an argument that may hold tensors where `map_leaves` would not find them."""
    if not (
        isinstance(data, (torch.Tensor, torch.nn.Module, Mapping, Sequence, *_ATOMS))
        or _is_record(data)
    ):
        raise TypeError(
            f"{call} cannot look into a {type(data).__name__}. Pass a tensor, a module, or a list, "
            "tuple, mapping or dataclass of them, such as `list(values)` or, for a transformers "
            "cache, `[(layer.keys, layer.values) for layer in cache.layers]`"
        )


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Containers of the same types as in `data`, with `function` applied to each tensor."""
    return map_leaves(torch.Tensor, function, data)


def map_leaves(
    kind: type | tuple[type, ...],
    function: Callable[[Any], Any],
    data: Any,
    other: Callable[[Any], Any] | None = None,
) -> Any:
    """As `map_tensors`, for values of the class `kind`. `other` gets what cannot be looked into."""
    return _Walk(kind, function, other)(data)


class _Walk:
    """Not a closure, whose reference to itself would keep tensors alive until a collection."""

    def __init__(
        self,
        kind: type | tuple[type, ...],
        function: Callable[[Any], Any],
        other: Callable[[Any], Any] | None,
    ) -> None:
        self._kind, self._function, self._other = kind, function, other
        self._within: set[int] = set()

    def __call__(self, data: Any) -> Any:
        if isinstance(data, self._kind):
            return self._function(data)
        if isinstance(data, _ATOMS) or id(data) in self._within:
            return data
        self._within.add(id(data))
        result = self._rebuild(data)
        self._within.remove(id(data))
        return result

    def _rebuild(self, data: Any) -> Any:
        if isinstance(data, Mapping):
            values = {key: self(value) for key, value in data.items()}
            return _like(data, values, values, isinstance(data, MutableMapping))
        if isinstance(data, PackedSequence):
            # Its `batch_sizes` must stay on the CPU.
            return type(data)(self(data.data), data.batch_sizes, *map(self, data[2:]))
        if isinstance(data, tuple) and hasattr(data, "_fields"):
            return type(data)(*map(self, data))
        if isinstance(data, Sequence):
            items = list(map(self, data))
            return _like(data, items, dict(enumerate(items)), isinstance(data, MutableSequence))
        if _is_record(data):
            result = copy.copy(data)
            for field in dataclasses.fields(data):
                if hasattr(data, field.name):
                    object.__setattr__(result, field.name, self(getattr(data, field.name)))
            return result
        return data if self._other is None else self._other(data)


def _is_record(data: object) -> bool:
    return dataclasses.is_dataclass(data) and not isinstance(data, type)


def _like(data: Any, plain: Any, by_key: dict[Any, Any], is_mutable: bool) -> Any:
    """The items of `plain` in the class of `data`, with its attributes, if it can be made so."""
    if type(data) is type(plain):
        return plain
    try:
        if not is_mutable:
            result = type(data)(plain)
            for name, value in getattr(data, "__dict__", {}).items():
                vars(result).setdefault(name, value)
            return result
        result = copy.copy(data)
        if not isinstance(data, dict | list | deque):
            # A class that wraps a container would share it with its copy.
            for name, value in getattr(result, "__dict__", {}).items():
                if isinstance(value, dict | list | deque):
                    vars(result)[name] = copy.copy(value)
        for key, value in by_key.items():
            result[key] = value
        return result
    except TypeError:
        return plain
