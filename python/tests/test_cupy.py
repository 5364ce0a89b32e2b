"""CuPy's arrays, streams and pinned allocator. They need a GPU."""

from typing import Any

import cuda_pinned
import numpy as np
import pytest
from cuda_pinned import _native


def test_arrays_go_both_ways_on_the_current_stream(cupy: Any, torch_cuda: Any) -> None:
    values = np.arange(1 << 21, dtype=np.float32).reshape(2048, 1024)
    host, back = cuda_pinned.pinned(-values), np.zeros_like(values)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_gpu = cupy.empty(values.shape, np.float32)
        cuda_pinned.copy(on_gpu, values)
        np.testing.assert_array_equal(on_gpu.get(), values)
        with torch_cuda.cuda.stream(torch_cuda.cuda.ExternalStream(stream.ptr)):
            torch_cuda.cuda._sleep(200_000_000)
        on_gpu.data.copy_from_host_async(host.ctypes.data, host.nbytes, stream)
        cuda_pinned.copy(back, on_gpu)
    np.testing.assert_array_equal(back, -values)


def test_strided_arrays_work(cupy: Any) -> None:
    values, back = np.arange(12.0).reshape(3, 4), np.zeros((3, 4))
    on_gpu = cupy.empty((4, 3))
    cuda_pinned.copy(on_gpu.T, values)
    cuda_pinned.copy(back, on_gpu.T)
    np.testing.assert_array_equal(on_gpu.get(), values.T)
    np.testing.assert_array_equal(back, values)


def test_the_pool_becomes_cupys_pinned_allocator(cupy: Any) -> None:
    cuda_pinned.set_cupy_allocator()
    try:
        before = cuda_pinned.memory_stats()
        memory = cupy.cuda.alloc_pinned_memory(1 << 20)
        assert _native.is_pinned(0, memory.ptr)
        assert cuda_pinned.memory_stats().used == before.used + (1 << 20)
        values = np.arange(1 << 18)
        np.testing.assert_array_equal(cupy.asarray(values).get(), values)
        del memory
        assert cuda_pinned.memory_stats().quarantined == before.quarantined
    finally:
        cupy.cuda.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
        cupy.cuda.alloc_pinned_memory(1)  # CuPy lets go of finished copies' memory in this call.


def test_trim_is_refused_inside_a_capture(cupy: Any) -> None:
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(cuda_pinned.CaptureError):
            cuda_pinned.trim()
        stream.end_capture()
