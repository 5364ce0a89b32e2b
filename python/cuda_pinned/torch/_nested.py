"""Tensors inside lists, tuples and dicts."""

import copy
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Containers of the same types as in `data`, with `function` applied to each tensor."""
    return map_leaves(torch.Tensor, function, data)


def map_leaves(kind: type, function: Callable[[Any], Any], data: Any) -> Any:
    """As `map_tensors`, for the values of the class `kind`."""
    if isinstance(data, kind):
        return function(data)
    if isinstance(data, dict | UserDict):
        # A copy keeps the class and its attributes, such as a state dict's `_metadata`.
        result = copy.copy(data)
        for key, value in data.items():
            result[key] = map_leaves(kind, function, value)
        return result
    if isinstance(data, PackedSequence):
        # Its `batch_sizes` must stay on the CPU.
        values, *orders = map_leaves(kind, function, [data.data, *data[2:]])
        return type(data)(values, data.batch_sizes, *orders)
    if isinstance(data, list | tuple):
        items = [map_leaves(kind, function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data
