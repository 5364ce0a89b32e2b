"""Pinned arrays, and the quarantine."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import numpy as np
import pytest
import torch
from cuda_pinned import _native
from gpus import DTYPES, Gpu, noise, same

MIB = 1 << 20


@pytest.fixture(autouse=True)
def empty_quarantine() -> Iterator[None]:
    cuda_pinned.trim()
    yield
    cuda_pinned.set_quarantine_limit(1 << 30)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1024, 3)])
@pytest.mark.parametrize("dtype", ["bool", "float32", "i4,f8", "datetime64[s]"])
def test_empty_gives_a_pinned_array(shape: tuple[int, ...], dtype: str) -> None:
    array = cuda_pinned.empty(shape, dtype)
    assert (type(array), array.shape, array.dtype) == (np.ndarray, shape, np.dtype(dtype))
    assert array.flags.writeable
    assert _native.is_pinned(0, array.ctypes.data)


def test_pinned_copies_and_a_view_keeps_the_memory() -> None:
    values = np.arange(12).reshape(3, 4).T
    view = cuda_pinned.pinned(values)[1:]
    assert cuda_pinned.memory_stats().quarantined == 0
    np.testing.assert_array_equal(view, values[1:], strict=True)
    del view
    assert cuda_pinned.memory_stats().quarantined > 0


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pytorch_sees_a_tensor_as_pinned(gpu: Gpu, dtype: torch.dtype) -> None:
    values = noise(5, 7, dtype=dtype).T
    tensor = cpt.pinned(values)
    assert same(tensor, values)
    assert gpu.is_pinned(tensor)
    assert (cpt.empty((), dtype).shape, cpt.empty((0, 3), dtype).shape) == ((), (0, 3))


@pytest.mark.parametrize(
    ("shape", "dtype", "error"),
    [
        (-1, "u1", cuda_pinned.ArgumentError),
        (3, object, cuda_pinned.ArgumentError),
        (1.5, "u1", TypeError),
        (1 << 50, "u1", cuda_pinned.OutOfMemoryError),
        ((1 << 40, 1 << 40), "f8", cuda_pinned.OutOfMemoryError),
    ],
)
def test_a_bad_request_raises(shape: Any, dtype: Any, error: type[Exception]) -> None:
    with pytest.raises(error):
        cuda_pinned.empty(shape, dtype)


def test_an_unknown_gpu_raises_with_cudas_code() -> None:
    with pytest.raises(cuda_pinned.UnavailableError) as raised:
        cuda_pinned.empty(1, device=99)
    assert raised.value.code == 101


@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_a_dropped_tensor_is_not_reused_under_its_copy(gpu: Gpu, limit: int) -> None:
    cuda_pinned.set_quarantine_limit(limit)
    values, on_gpu = noise(MIB), gpu.put(torch.zeros(MIB))
    host = cpt.pinned(values)
    address = host.data_ptr()
    with gpu.held_stream():
        gpu.copy_later(on_gpu, host)
    del host
    reused = cpt.empty(MIB).zero_().data_ptr() == address
    cuda_pinned.trim()
    assert reused == (limit == 0)
    assert same(on_gpu, values)


def test_the_quarantine_is_bounded_and_trim_unpins() -> None:
    gc.collect()
    cuda_pinned.trim()
    cuda_pinned.set_quarantine_limit(4 * MIB)
    for _ in range(40):
        cuda_pinned.empty(MIB, "u1")
        assert 0 < cuda_pinned.memory_stats().quarantined <= 4 * MIB
    pinned = cuda_pinned.memory_stats().pinned
    assert pinned < 16 * MIB
    assert cuda_pinned.trim() == pinned
    assert cuda_pinned.memory_stats() == (0, 0, 0)


def test_nothing_waits_inside_a_capture(gpu: Gpu) -> None:
    cuda_pinned.set_quarantine_limit(0)
    dropped = cpt.empty(MIB, torch.uint8)
    with gpu.capture():
        del dropped
        gc.collect()
        cpt.empty(8 * MIB, torch.uint8)
        with pytest.raises(cuda_pinned.CaptureError):
            cuda_pinned.trim()
        assert cuda_pinned.memory_stats().quarantined == 9 * MIB
    kept = cpt.empty(1)
    assert cuda_pinned.memory_stats().quarantined == 0
    assert gpu.is_pinned(kept)


def test_a_forked_child_shares_arrays_and_cannot_make_more(run_script: Callable[..., None]) -> None:
    run_script("""
import os, cuda_pinned
array = cuda_pinned.pinned([1, 2])
if os.fork() == 0:
    array[0] = 7
    del array
    try:
        cuda_pinned.empty(1)
    except cuda_pinned.UnavailableError:
        raise SystemExit(0)
    raise SystemExit(1)
assert os.wait()[1] == 0 and array.tolist() == [7, 2]
""")


def test_with_no_gpu_importing_works_and_calls_say_why(run_script: Callable[..., None]) -> None:
    script = """
import sys, cuda_pinned
assert not {"numpy", "torch", "cupy"} & sys.modules.keys()
assert not cuda_pinned.is_available()
try:
    cuda_pinned.empty(1)
except cuda_pinned.UnavailableError as error:
    assert any(word in str(error).lower() for word in ("libcudart", "driver", "device")), error
else:
    raise SystemExit(1)
"""
    run_script(script, hide_gpus=True)
