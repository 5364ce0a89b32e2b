"""Tensors inside containers: those that PyTorch's `pin_memory` looks into, and dataclasses."""

import array
import copy
import dataclasses
import numbers
import operator
from collections import OrderedDict, UserString, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

# They are never looked into, though some are sequences, and a module may be a dataclass.
_ATOMS = (
    torch.nn.Module,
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
    if not (isinstance(data, (torch.Tensor, Mapping, Sequence, *_ATOMS)) or _is_record(data)):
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
        # By `id`, with the value, so that no other can get that id.
        self._results: dict[int, tuple[Any, Any]] = {}

    def __call__(self, data: Any) -> Any:
        if known := self._results.get(id(data)):
            return known[1]
        if isinstance(data, self._kind):
            result = self._function(data)
        elif isinstance(data, _ATOMS):
            return data
        else:
            self._results[id(data)] = data, data  # For a container that refers to itself.
            result = self._rebuild(data)
        self._results[id(data)] = data, result
        return result

    def _rebuild(self, data: Any) -> Any:
        if type(data) is dict:
            return {key: self(value) for key, value in data.items()}
        if type(data) in (list, tuple):
            return type(data)(map(self, data))
        if isinstance(data, PackedSequence):
            # Its `batch_sizes` must stay on the CPU.
            return type(data)(self(data.data), data.batch_sizes, *map(self, data[2:]))
        if isinstance(data, Mapping | Sequence):
            return self._like(data)
        if _is_record(data):
            result = self._with_attributes(data, self._bare(data, lambda: copy.copy(data)))
            for field in dataclasses.fields(data):
                # A default that `__init__` does not set stays in the class.
                value = getattr(type(data), field.name, None)
                if isinstance(value, self._kind) and getattr(result, field.name) is value:
                    object.__setattr__(result, field.name, self(value))
            return result
        return data if self._other is None else self._other(data)

    def _like(self, data: Any) -> Any:
        """The new items in the class of `data` if that then gives them, or in a dict or list."""
        items = dict(data.items()) if isinstance(data, Mapping) else list(data)
        plain = self(items)
        # Items that are made on demand, such as a tensor's rows, are in no attribute.
        if _gives(data, items):
            result = self._with_attributes(data, self._bare(data, lambda: _make(data, plain)))
            if _gives(result, plain):
                return result
        return data if _gives(items, plain) else plain

    def _bare(self, data: Any, otherwise: Callable[[], Any]) -> Any:
        """A new object of the class of `data`, with what its built-in base holds.

        It runs none of the class's code, which could write to something that `data` shares.
        """
        bases = (OrderedDict, dict, list, deque, tuple, object)
        base: Any = next(base for base in bases if isinstance(data, base))
        stored = [list(map(self, tuple.__iter__(data)))] if base is tuple else []
        try:
            result = base.__new__(type(data), *stored)
        except TypeError:  # The class is not written in Python.
            return otherwise()
        if isinstance(data, defaultdict):
            defaultdict.__init__(result, data.default_factory)
        if isinstance(data, dict):
            for key, value in base.items(data):
                base.__setitem__(result, key, self(value))
        elif base in (list, deque):
            limit = [data.maxlen] if base is deque else []
            base.__init__(result, map(self, base.__iter__(data)), *limit)
        return result

    def _with_attributes(self, data: Any, result: Any) -> Any:
        if result is data or type(result) is not type(data):
            return result
        state: Any = object.__getstate__(data)
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if isinstance(data, dict) and type(data).__dictoffset__ and vars(data) is data:
            object.__setattr__(result, "__dict__", result)
        elif attributes:
            vars(result).update({name: self(value) for name, value in attributes.items()})
        for name, value in slots.items():
            object.__setattr__(result, name, self(value))
        return result


def _is_record(data: object) -> bool:
    return dataclasses.is_dataclass(data) and not isinstance(data, type)


def _make(data: Any, plain: Any) -> Any:
    try:
        return type(data)(plain)
    except TypeError:
        return plain


def _gives(container: Any, plain: Any) -> bool:
    """Whether it has the very items of the dict or list `plain`."""
    try:
        if isinstance(plain, dict):
            items = dict(container.items())
            return items.keys() == plain.keys() and all(items[k] is plain[k] for k in plain)
        return len(container) == len(plain) and all(map(operator.is_, container, plain))
    except Exception:  # Its code may be meeting what stands for a tensor.
        return False
