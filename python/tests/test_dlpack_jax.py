"""JAX as consumer and as producer. It speaks the legacy struct alone."""

import gc
import time
from typing import Any

import exchange
import numpy as np
import pytest
from exchange import CUDA_HOST, Exported, capsule_of, is_pinned

pytestmark = exchange.needs_feature

VALUES = np.arange(64 * 1024, dtype=np.float32).reshape(64, 1024)


def is_released(address: int) -> bool:
    """JAX may delete a tensor later, on a thread of its own."""
    deadline = time.monotonic() + 10
    while is_pinned(address) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return not is_pinned(address)


def test_an_export_is_the_same_memory_until_the_array_goes(jax: Any) -> None:
    exported = Exported(VALUES)
    array = jax.dlpack.from_dlpack(exported, copy=False)
    assert array.unsafe_buffer_pointer() == exported.address
    assert array.tolist() == VALUES.tolist()
    assert is_pinned(exported.address)
    del array
    assert is_released(exported.address)


def test_a_cuda_host_export_is_pinned_host_memory(jax: Any, jax_gpu: Any) -> None:
    exported = Exported(VALUES, device_type=CUDA_HOST)
    array = jax.dlpack.from_dlpack(exported)
    assert array.sharding.memory_kind == "pinned_host"
    assert array.unsafe_buffer_pointer() == exported.address
    on_gpu = jax.device_put(array, jax.sharding.SingleDeviceSharding(jax_gpu, memory_kind="device"))
    assert on_gpu.tolist() == VALUES.tolist()
    del array, on_gpu
    assert is_released(exported.address)


def test_an_array_on_the_cpu_is_registered_for_the_import(jax: Any) -> None:
    array = jax.device_put(VALUES, jax.devices("cpu")[0]).block_until_ready()
    seen = exchange.upload(capsule_of(array), "float32", VALUES.nbytes)
    assert seen == exchange.Seen(array.unsafe_buffer_pointer(), VALUES.shape, VALUES.tobytes())
    assert not is_pinned(seen.address)


def test_a_pinned_host_array_is_imported_as_it_is(jax: Any, jax_gpu: Any) -> None:
    pinned = jax.sharding.SingleDeviceSharding(jax_gpu, memory_kind="pinned_host")
    array = jax.device_put(VALUES, pinned).block_until_ready()
    assert array.__dlpack_device__()[0] == CUDA_HOST
    seen = exchange.upload(capsule_of(array), "float32", VALUES.nbytes)
    assert (seen.shape, seen.data) == (VALUES.shape, VALUES.tobytes())
    assert is_pinned(seen.address)


def test_an_array_on_the_gpu_is_refused(jax: Any, jax_gpu: Any) -> None:
    array = jax.device_put(VALUES, jax_gpu).block_until_ready()
    with pytest.raises(BufferError, match="WrongDevice"):
        exchange.upload(capsule_of(array), "float32", VALUES.nbytes)
