"""Tensors inside lists, tuples and dicts."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Containers of the same types as in `data`, with `function` applied to each tensor."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, dict):
        # A copy keeps the class and its attributes, such as a state dict's `_metadata`.
        result = copy.copy(data)
        for key, value in data.items():
            result[key] = map_tensors(function, value)
        return result
    if isinstance(data, list | tuple):
        items = [map_tensors(function, item) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    return data
