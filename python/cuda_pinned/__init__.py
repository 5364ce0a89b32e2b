"""Pinned memory, and copies between host and GPU at full PCIe bandwidth.

This module serves NumPy, CuPy and any other DLPack arrays. `cuda_pinned.torch` adds PyTorch
tensors and checkpoints. Importing it opens no GPU and imports no framework.
"""

import atexit
import os

from cuda_pinned import _native
from cuda_pinned._copy import copy
from cuda_pinned._errors import (
    ArgumentError,
    CaptureError,
    ChangedError,
    CheckpointError,
    CudaError,
    Error,
    MismatchError,
    OffloadedError,
    OutOfMemoryError,
    UnavailableError,
)
from cuda_pinned._memory import (
    MemoryStats,
    empty,
    memory_stats,
    pinned,
    set_cupy_allocator,
    set_quarantine_limit,
    trim,
)
from cuda_pinned._preload import preload

atexit.register(_native.at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_native.before_fork,
        after_in_parent=lambda: _native.after_fork(False),
        after_in_child=lambda: _native.after_fork(True),
    )

__version__ = _native.VERSION
__all__ = [
    "ArgumentError",
    "CaptureError",
    "ChangedError",
    "CheckpointError",
    "CudaError",
    "Error",
    "MemoryStats",
    "MismatchError",
    "OffloadedError",
    "OutOfMemoryError",
    "UnavailableError",
    "copy",
    "empty",
    "is_available",
    "memory_stats",
    "pinned",
    "preload",
    "set_cupy_allocator",
    "set_quarantine_limit",
    "trim",
]


def is_available() -> bool:
    """Whether there is a GPU to use. It creates no CUDA context."""
    try:
        return _native.device_count() > 0
    except Error:
        return False
