"""NumPy as consumer and as producer."""

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import exchange
import numpy as np
import pytest
from exchange import CPU, CUDA_HOST, Exported, capsule_of, is_pinned
from numpy.typing import NDArray

pytestmark = exchange.needs_feature

ELEMENTS = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
]


def counting(element: str = "float32") -> NDArray[Any]:
    return np.arange(120).astype(element).reshape(4, 5, 6).copy()


@pytest.mark.parametrize("owner", ["buffer", "pool", "registered"])
@pytest.mark.parametrize("device_type", [CPU, CUDA_HOST])
@pytest.mark.parametrize("legacy", [False, True])
def test_an_export_is_the_same_memory_until_its_last_view_goes(
    owner: str, device_type: int, legacy: bool
) -> None:
    if not legacy:
        exchange.need_version_1(counting())
    exported = Exported(counting(), owner=owner, device_type=device_type, legacy=legacy)
    array = np.from_dlpack(exported)
    assert array.ctypes.data == exported.address
    assert array.__dlpack_device__() == (device_type, 0)
    assert legacy or array.flags.writeable
    view = array[1:]
    del array
    assert is_pinned(exported.address)
    np.testing.assert_array_equal(view, counting()[1:], strict=True)
    del view
    assert not is_pinned(exported.address)


@pytest.mark.parametrize("element", [*ELEMENTS, "bool"])
def test_each_element_is_exported_under_its_name(element: str) -> None:
    values = counting(element)
    np.testing.assert_array_equal(np.from_dlpack(Exported(values)), values, strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)])
def test_scalars_and_empty_arrays_go_both_ways(shape: tuple[int, ...]) -> None:
    values = np.full(shape, 7, np.int32)
    np.testing.assert_array_equal(np.from_dlpack(Exported(values)), values, strict=True)
    seen = exchange.upload(capsule_of(values), "int32", values.nbytes)
    assert (seen.shape, seen.data) == (shape, values.tobytes())


def test_strides_count_elements() -> None:
    array = np.from_dlpack(Exported(counting(), shape=(6, 4), strides=(1, 30)))
    np.testing.assert_array_equal(array, counting()[:, 0, :].T, strict=True)


def test_an_image_keeps_its_padding() -> None:
    pixels = counting().reshape(8, 5, 3)
    exported = Exported(pixels, owner="image")
    array = np.from_dlpack(exported)
    np.testing.assert_array_equal(array, pixels, strict=True)
    assert array.ctypes.data == exported.address
    assert array.strides[0] > pixels.strides[0]


def test_a_shape_past_the_buffer_is_refused() -> None:
    with pytest.raises(BufferError, match="OutOfBounds"):
        np.from_dlpack(Exported(counting(), shape=(121,)))


@pytest.mark.parametrize("legacy", [False, True])
def test_a_capsule_that_nobody_takes_releases_its_memory(legacy: bool) -> None:
    exported = Exported(counting())
    capsule = capsule_of(exported, legacy=legacy)
    assert is_pinned(exported.address)
    del capsule
    assert not is_pinned(exported.address)


def test_another_thread_may_delete_an_export() -> None:
    exported = Exported(counting())
    arrays = [np.from_dlpack(exported)]
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()
    assert not is_pinned(exported.address)


def test_a_fork_and_an_exit_with_live_exports_are_silent(run_script: Callable[[str], None]) -> None:
    run_script("""
import os, exchange, numpy as np
array = np.from_dlpack(exchange.Exported(np.arange(1000)))
if os.fork() == 0:
    del array
    os._exit(0)
assert os.wait()[1] == 0 and array.sum() == 499500
""")


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("legacy", [False, True])
def test_an_import_is_uploaded_from_where_it_lies(element: str, legacy: bool) -> None:
    array = counting(element)[1:]
    seen = exchange.upload(capsule_of(array, legacy=legacy), element, array.nbytes)
    assert seen == exchange.Seen(array.ctypes.data, (3, 5, 6), array.tobytes())
    assert not is_pinned(seen.address)


def test_a_download_lands_in_the_array() -> None:
    array = np.zeros((4, 5, 6), np.float32)
    exchange.download(capsule_of(array), counting())
    np.testing.assert_array_equal(array, counting())


@pytest.mark.parametrize("device_type", [CPU, CUDA_HOST])
def test_an_export_comes_back_through_numpy_and_stays_pinned(device_type: int) -> None:
    exported = Exported(counting(), device_type=device_type)
    array = np.from_dlpack(exported)
    assert exchange.download(capsule_of(array), -counting()).address == exported.address
    np.testing.assert_array_equal(array, -counting())
    assert is_pinned(exported.address)


def test_a_read_only_array_is_only_read() -> None:
    array = counting()
    array.flags.writeable = False
    with pytest.raises(BufferError, match="ReadOnly"):
        exchange.download(capsule_of(array), -counting())
    assert exchange.upload(capsule_of(array), "float32", array.nbytes).data == counting().tobytes()


def test_an_import_lets_go_of_the_array_once() -> None:
    array = counting()
    references, alive = sys.getrefcount(array), weakref.ref(array)
    capsule = capsule_of(array)
    exchange.upload(capsule, "float32", array.nbytes)
    assert sys.getrefcount(array) == references
    with pytest.raises(BufferError, match="holds no tensor"):
        exchange.upload(capsule, "float32", array.nbytes)
    del array, capsule
    assert alive() is None


@pytest.mark.parametrize(
    ("array", "kind"),
    [
        (counting("int32"), "TypeMismatch"),
        (counting().T, "NotContiguous"),
        (counting()[::-1], "NotContiguous"),
        (counting()[:, :, :3], "NotContiguous"),
        (np.zeros(41, np.uint8)[1:].view(np.float32), "Misaligned"),
    ],
)
def test_a_refused_import_lets_go_of_the_array_once(array: NDArray[Any], kind: str) -> None:
    references = sys.getrefcount(array)
    with pytest.raises(BufferError, match=kind):
        exchange.upload(capsule_of(array), "float32", array.nbytes)
    assert sys.getrefcount(array) == references
