"""A simulated GPU, for testing programs that use this package on machines without one."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cuda_pinned import _native

__all__ = ["DeviceArray", "use_simulator"]

_DL_CUDA = 2


def use_simulator(devices: int = 1) -> None:
    """Uses simulated GPUs for the rest of the process. Call it before anything opens a real one.

    PyTorch and CuPy cannot see them, so `DeviceArray` stands in for their arrays.
    """
    _native.use_simulator(devices)


class DeviceArray:
    """A copy of `values` on a simulated GPU, which `cuda_pinned.copy` takes on either side."""

    # The capsules of NumPy 1.26 cannot say so.
    _cuda_pinned_is_writable = True

    def __init__(self, values: ArrayLike, device: int = 0) -> None:
        values = np.asarray(values)
        memory = _native.SimulatedMemory(device, values.nbytes)
        self._array: NDArray[Any] = np.ndarray(values.shape, values.dtype, memory)
        self._array[...] = values
        self._device = device

    def numpy(self) -> NDArray[Any]:
        """A copy of what it holds now."""
        return self._array.copy()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DL_CUDA, self._device)

    def __dlpack__(self, *, stream: object = None, **options: Any) -> object:
        capsule = self._array.__dlpack__(**options)
        _native.mark_as_cuda(capsule, self._device)
        return capsule
