"""Any framework's array, described by where its bytes are."""

import math
from collections.abc import Sequence
from typing import Any

from cuda_pinned import _native
from cuda_pinned._errors import ArgumentError
from cuda_pinned._jobs import HOST

_LEGACY_STREAM = 1
_DL_HOST_DEVICES = (1, 3)
_DL_GPU_DEVICES = (2, 13)
_DL_READ_ONLY, _DL_COPIED = 1, 2
_DL_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DL_BYTE_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class Array:
    """`address` and `nbytes` cover the elements only if it `is_packed` or has an `order`."""

    owner: Any
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    gpu: int
    is_packed: bool
    is_writable: bool

    def order(self) -> tuple[int, ...] | None:
        """As `dense_order`."""
        raise NotImplementedError

    def stream(self) -> int:
        """The handle of the stream that the framework would use for this array."""
        return _LEGACY_STREAM

    def packed(self, *, keep_values: bool) -> "Array":
        """A new row-major array of the same kind, in the same place."""
        raise ArgumentError(
            "an array that is not from NumPy, PyTorch or CuPy must be contiguous, and row-major "
            "or laid out as the other side is"
        )

    def assign(self, packed: "Array") -> None:
        self.owner[...] = packed.owner

    def mark_written(self) -> None:
        """Tells the framework that the elements change behind its back."""


def repeats_elements(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return any(length > 1 and stride == 0 for length, stride in zip(shape, strides, strict=True))


def dense_order(
    shape: Sequence[int], strides: Sequence[int], unit: int = 1
) -> tuple[int, ...] | None:
    """The axes from the innermost out, if the elements lie without gaps or repeats."""
    axes = sorted((a for a, length in enumerate(shape) if length > 1), key=strides.__getitem__)
    for axis in axes:
        if strides[axis] != unit:
            return None
        unit *= shape[axis]
    return tuple(axes)


class _NumPyLike(Array):
    def __init__(self, array: Any, module: Any) -> None:
        dtype = array.dtype
        if dtype.hasobject:
            raise ArgumentError(f"the dtype {dtype} is not plain data")
        self.owner, self._module = array, module
        self.nbytes, self.shape, self.dtype = array.nbytes, array.shape, str(dtype)
        self.is_packed = array.flags.c_contiguous
        self.is_writable = self.is_packed or not repeats_elements(array.shape, array.strides)

    def order(self) -> tuple[int, ...] | None:
        return dense_order(self.shape, self.owner.strides, self.owner.itemsize)

    def packed(self, *, keep_values: bool) -> Array:
        if keep_values:
            return type(self)(self.owner.copy(order="C"), self._module)
        return type(self)(self._module.empty(self.shape, self.owner.dtype), self._module)


class NumPyArray(_NumPyLike):
    def __init__(self, array: Any, numpy: Any) -> None:
        super().__init__(array, numpy)
        self.address, self.gpu = array.ctypes.data, HOST
        self.is_writable &= array.flags.writeable


class CuPyArray(_NumPyLike):
    def __init__(self, array: Any, cupy: Any) -> None:
        super().__init__(array, cupy)
        self.address, self.gpu = array.data.ptr, array.device.id

    def stream(self) -> int:
        return int(self._module.cuda.get_current_stream(self.gpu).ptr)

    def packed(self, *, keep_values: bool) -> Array:
        with self.owner.device:
            return super().packed(keep_values=keep_values)

    def assign(self, packed: Array) -> None:
        with self.owner.device:
            super().assign(packed)


class DLPackArray(Array):
    def __init__(self, array: Any) -> None:
        kind, index = array.__dlpack_device__()
        if kind not in _DL_HOST_DEVICES + _DL_GPU_DEVICES:
            raise ArgumentError(f"DLPack device type {kind} is neither the host nor a CUDA GPU")
        self.gpu = HOST if kind in _DL_HOST_DEVICES else index
        stream = None if self.gpu == HOST else _LEGACY_STREAM
        try:
            self.owner = array.__dlpack__(stream=stream, max_version=(1, 1))
        except TypeError:
            self.owner = array.__dlpack__(stream=stream)
        self.address, shape, strides, (code, bits, lanes), flags = _native.describe(self.owner)
        if bits % 8 or lanes != 1:
            raise ArgumentError(f"DLPack elements of {lanes} x {bits} bits are not supported")
        self.shape, self.nbytes = tuple(shape), math.prod(shape) * bits // 8
        self.dtype = _DL_BYTE_TYPES.get(code) or f"{_DL_KINDS.get(code, f'code{code}_')}{bits}"
        row_major = tuple(axis for axis, length in enumerate(shape) if length > 1)[::-1]
        self._order = row_major if strides is None else dense_order(shape, strides)
        self.is_packed = self.nbytes == 0 or self._order == row_major
        # The legacy struct has no flags, and JAX uses it for arrays that must not change.
        self.is_writable = flags is not None and not flags & (_DL_READ_ONLY | _DL_COPIED)
        self.is_writable |= getattr(array, "_cuda_pinned_is_writable", False)

    def order(self) -> tuple[int, ...] | None:
        return self._order
