"""cuda-pinned as Python sees it, through the shared library that is built from src/."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

CPU = 1
CUDA_HOST = 3

_library = ctypes.PyDLL(
    os.environ.get("CUDA_PINNED_DLPACK_BRIDGE")
    or str(Path(__file__).with_name("libdlpack_bridge.so"))
)
_library.bridge_open.restype = None
_library.bridge_is_pinned.restype = ctypes.c_bool
_library.bridge_export.restype = ctypes.py_object
_library.bridge_copy.restype = None


class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("len", ctypes.c_size_t))


class _Request(ctypes.Structure):
    _fields_ = (
        ("element", ctypes.c_char_p),
        ("owner", ctypes.c_char_p),
        ("bytes", _Span),
        ("shape", _Span),
        ("strides", _Span),
        ("cuda_host", ctypes.c_bool),
        ("versioned", ctypes.c_bool),
        ("address", ctypes.c_size_t),
    )


class _Seen(ctypes.Structure):
    _fields_ = (
        ("address", ctypes.c_size_t),
        ("ndim", ctypes.c_size_t),
        ("shape", ctypes.c_size_t * 64),
    )


def _span(array: NDArray[Any] | None) -> _Span:
    return _Span() if array is None else _Span(array.ctypes.data, array.size)


def _bytes_of(values: NDArray[Any]) -> NDArray[np.uint8]:
    return np.frombuffer(values.tobytes(), np.uint8).copy()


def open_device(*, gpu: bool) -> None:
    _library.bridge_open(ctypes.c_bool(gpu))


def is_pinned(address: int) -> bool:
    return bool(_library.bridge_is_pinned(ctypes.c_void_p(address)))


@dataclass
class Exported:
    """Gives each consumer a pinned copy of `values`, and notes where the last one lies."""

    values: NDArray[Any]
    element: str | None = None
    owner: str = "buffer"
    shape: Sequence[int] | None = None
    strides: Sequence[int] | None = None
    device_type: int = CPU
    legacy: bool = False
    address: int = 0

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self.device_type, 0)

    def __dlpack__(self, *, max_version: tuple[int, int] | None = None, **_: object) -> Any:
        data = _bytes_of(self.values)
        shape = np.array(self.values.shape if self.shape is None else self.shape, np.uintp)
        strides = None if self.strides is None else np.array(self.strides, np.uintp)
        request = _Request(
            (self.element or self.values.dtype.name).encode(),
            self.owner.encode(),
            _span(data),
            _span(None if self.owner == "image" else shape),
            _span(strides),
            self.device_type == CUDA_HOST,
            not self.legacy and max_version is not None and max_version[0] >= 1,
        )
        capsule = _library.bridge_export(ctypes.byref(request))
        self.address = request.address
        return capsule


@dataclass
class Seen:
    """An imported tensor, as Rust saw it."""

    address: int
    shape: tuple[int, ...]
    data: bytes


def capsule_of(array: Any, *, legacy: bool = False) -> Any:
    return array.__dlpack__() if legacy else array.__dlpack__(max_version=(1, 0))


def _copy(capsule: object, element: str, data: NDArray[np.uint8], *, write: bool) -> Seen:
    seen = _Seen()
    _library.bridge_copy(
        ctypes.py_object(capsule),
        element.encode(),
        ctypes.byref(_span(data)),
        ctypes.c_bool(write),
        ctypes.byref(seen),
    )
    return Seen(seen.address, tuple(seen.shape[: seen.ndim]), data.tobytes())


def upload(capsule: object, element: str, nbytes: int) -> Seen:
    """Imports a tensor, uploads it, and reports what reached the device."""
    return _copy(capsule, element, np.zeros(nbytes, np.uint8), write=False)


def download(capsule: object, values: NDArray[Any]) -> Seen:
    """Imports a tensor, and downloads `values` into it from the device."""
    return _copy(capsule, values.dtype.name, _bytes_of(values), write=True)
