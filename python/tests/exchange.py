"""The Rust library's DLPack export and import, as a producer and a consumer for frameworks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest
from cuda_pinned import _native
from numpy.typing import NDArray

CPU = 1
CUDA_HOST = 3

needs_feature = pytest.mark.skipif(
    not hasattr(_native, "dlpack_export"), reason="built without the Cargo feature dlpack-tests"
)


def is_pinned(address: int) -> bool:
    return _native.is_pinned(0, address)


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
        shape = self.values.shape if self.shape is None else self.shape
        capsule, self.address = _native.dlpack_export(
            self.values.tobytes(),
            self.element or self.values.dtype.name,
            self.owner,
            None if self.owner == "image" else shape,
            self.strides,
            self.device_type == CUDA_HOST,
            not self.legacy and max_version is not None and max_version[0] >= 1,
        )
        return capsule


@dataclass
class Seen:
    """An imported tensor, as Rust saw it."""

    address: int
    shape: tuple[int, ...]
    data: bytes


def capsule_of(array: Any, *, legacy: bool = False) -> Any:
    if legacy:
        return array.__dlpack__()
    need_version_1(array)
    return array.__dlpack__(max_version=(1, 0))


def need_version_1(array):
    try:
        array.__dlpack__(max_version=(1, 0))
    except TypeError:
        pytest.skip("this version of the framework has no DLPack 1.0")


def upload(capsule: object, element: str, nbytes: int) -> Seen:
    """Imports a tensor, uploads it, and reports what reached the device."""
    address, shape, data = _native.dlpack_copy(capsule, element, bytes(nbytes), False)
    return Seen(address, tuple(shape), data)


def download(capsule: object, values: NDArray[Any]) -> Seen:
    """Imports a tensor, and downloads `values` into it from the device."""
    address, shape, data = _native.dlpack_copy(capsule, values.dtype.name, values.tobytes(), True)
    return Seen(address, tuple(shape), data)
