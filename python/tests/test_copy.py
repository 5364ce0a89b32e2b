"""`cuda_pinned.copy`, and how a job behaves in a Python program."""

import itertools
import os
import signal
import threading
import time
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import numpy as np
import pytest
import torch
from cuda_pinned import ArgumentError, copy, testing
from cuda_pinned.torch._tensors import TensorArray
from exchange import need_version_1
from gpus import DTYPES, Gpu, noise, same


class Foreign:
    """An array that is known through DLPack alone."""

    def __init__(self, array: Any) -> None:
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("count", [0, 1, 1000, 300_001, 3_000_001])
@pytest.mark.parametrize("pin", [False, True])
def test_numpy_goes_up_and_comes_down(gpu: Gpu, count: int, pin: bool) -> None:
    values = np.arange(count, dtype=np.int32)
    on_gpu = gpu.put(torch.zeros(count, dtype=torch.int32))
    back = cuda_pinned.empty(count, "int32") if pin else np.empty(count, np.int32)
    back[:] = -1
    copy(on_gpu, cuda_pinned.pinned(values) if pin else values)
    assert same(on_gpu, torch.from_numpy(values))
    copy(back, on_gpu)
    np.testing.assert_array_equal(back, values)


def test_a_list_has_any_dtypes_and_directions(gpu: Gpu) -> None:
    values = [noise(*shape, dtype=dtype) for dtype in DTYPES for shape in [(), (0, 2), (33, 5)]]
    sources = [gpu.put(value) if i % 4 == 0 else value for i, value in enumerate(values)]
    targets = [noise(*value.shape, dtype=value.dtype) for value in values]
    targets = [gpu.put(target) if i % 4 > 1 else target for i, target in enumerate(targets)]
    copy(targets, sources)
    assert all(map(same, targets, values))


def test_strided_arrays_work_on_both_sides(gpu: Gpu) -> None:
    values = np.arange(48, dtype=np.float32).reshape(6, 8)
    on_gpu, back = gpu.put(torch.zeros(6, 8)), np.zeros_like(values)
    copy(on_gpu[:, ::2], values[::-1, :4])
    copy(back[:, 4:], on_gpu[:, ::2])
    np.testing.assert_array_equal(back[:, 4:], values[::-1, :4])
    assert not back[:, :4].any()
    assert not on_gpu.cpu()[:, 1::2].any()


def test_any_dlpack_array_works(gpu: Gpu, has_gpu: bool) -> None:
    values, back = np.arange(24.0).reshape(4, 6), np.zeros((4, 6))
    on_gpu = Foreign(gpu.put(torch.from_numpy(back))) if has_gpu else testing.DeviceArray(back)
    copy(on_gpu, Foreign(values))
    need_version_1(back)
    copy(Foreign(back), on_gpu)
    np.testing.assert_array_equal(back, values)
    with pytest.raises(ArgumentError, match="contiguous"):
        copy(on_gpu, Foreign(np.zeros((6, 4)).T))
    back.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        copy(Foreign(back), on_gpu)


def freed() -> torch.Tensor:
    tensor = torch.zeros(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: np.zeros(5, np.float32), ArgumentError, "shape"),
        (lambda: np.zeros(4, np.int32), ArgumentError, "dtype"),
        (lambda: np.zeros(4, ">f4"), ArgumentError, "dtype"),
        (lambda: np.zeros(4, object), ArgumentError, "plain data"),
        (lambda: np.frombuffer(bytes(16), np.float32), ArgumentError, "read-only"),
        (lambda: torch.zeros(1).expand(4), ArgumentError, "share their memory"),
        (lambda: torch.zeros(4, device="meta"), ArgumentError, "dense"),
        (lambda: torch.zeros(4).to_sparse(), ArgumentError, "dense"),
        (freed, ArgumentError, "memory of its own"),
        (lambda: "text", TypeError, "DLPack"),
    ],
)
def test_a_mismatch_raises_before_anything_moves(
    gpu: Gpu, make: Any, error: type[Exception], cause: str
) -> None:
    good, source = np.zeros(4, np.float32), gpu.put(torch.ones(4))
    with pytest.raises(error, match=cause):
        copy([good, make()], [source, source])
    assert not good.any()


def test_lists_must_pair_up_and_not_overlap(gpu: Gpu) -> None:
    host, on_gpu = np.zeros(6, np.float32), gpu.put(torch.ones(4))
    with pytest.raises(ArgumentError, match="1 destinations for 2"):
        copy([host], [on_gpu, on_gpu])
    with pytest.raises(ArgumentError, match="overlap"):
        copy([host[:4], host[2:]], [on_gpu, on_gpu])
    with pytest.raises(ArgumentError, match="both arrays are on a GPU"):
        copy(on_gpu, on_gpu)
    assert not host.any()


def test_autograd_notices_a_copy(gpu: Gpu) -> None:
    weight = torch.ones(4, requires_grad=True)
    loss = (weight * weight).sum()
    copy(weight, gpu.put(torch.zeros(4)))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()  # type: ignore[no-untyped-call]


def test_a_copy_waits_for_the_current_stream_while_threads_run(gpu: Gpu) -> None:
    values = noise(2 << 20)
    host, on_gpu, back = cpt.pinned(values), gpu.put(torch.zeros(2 << 20)), torch.zeros(2 << 20)
    reports: list[tuple[int, int]] = []
    seen: list[bool] = []
    with gpu.held_stream(0.5):
        gpu.copy_later(on_gpu, host)
        timer = threading.Timer(0.02, lambda: seen.append(not reports))
        timer.start()
        copy(back, on_gpu, progress=lambda *report: reports.append(report))
    assert same(back, values)
    assert seen == [True]
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, back.nbytes), (back.nbytes, back.nbytes))


@pytest.mark.parametrize("up", [False, True])
def test_ctrl_c_stops_a_job(gpu: Gpu, up: bool) -> None:
    # A shell starts a background job with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    host, on_gpu = noise(2 << 20), gpu.put(noise(2 << 20))
    pair = (on_gpu, host) if up else (host, on_gpu)
    copy(*pair)
    with gpu.held_stream(1):
        started = time.monotonic()
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            copy(*pair)
        assert time.monotonic() - started < 0.9, "it waited for the stream"
        pair[1].zero_()
        copy(*pair)
    assert not pair[0].cpu().any()


def test_an_exception_in_the_callback_stops_the_job(gpu: Gpu) -> None:
    host, on_gpu = torch.zeros(2 << 20), gpu.put(torch.ones(2 << 20))
    with gpu.held_stream(0.4), pytest.raises(ZeroDivisionError):
        copy(host, on_gpu, progress=lambda done, total: total / done)
    assert not host.any()


def test_a_capturing_stream_is_refused_and_not_spoiled(gpu: Gpu) -> None:
    on_gpu = gpu.put(torch.zeros(4))
    with gpu.capture(), pytest.raises(cuda_pinned.CaptureError):
        copy(on_gpu, torch.ones(4))
    assert not on_gpu.cpu().any()


def test_the_per_thread_default_stream_works(gpu: Gpu, monkeypatch: pytest.MonkeyPatch) -> None:
    values, on_gpu, back = noise(2 << 20), gpu.put(torch.zeros(2 << 20)), torch.zeros(2 << 20)
    monkeypatch.setattr("cuda_pinned.torch._cuda.stream", lambda gpu: 2)
    copy(on_gpu, values)
    copy(back, on_gpu)
    assert same(back, values)


def test_arrays_of_one_dense_layout_need_no_temporary(gpu, monkeypatch):
    monkeypatch.setattr(TensorArray, "packed", lambda *_, **__: pytest.fail("it made one"))
    values = noise(3, 4, 1, 6).to(memory_format=torch.channels_last)
    there, back = gpu.put(torch.zeros_like(values)), torch.zeros_like(values).numpy()
    cuda_pinned.copy(there, values.numpy())
    cuda_pinned.copy(back, there)
    assert same(there, values) and same(torch.from_numpy(back), values)


def test_dense_layouts_that_differ_are_converted(gpu):
    values = noise(4, 4, 4)
    for order in itertools.permutations(range(3)):
        there = gpu.put(torch.zeros(4, 4, 4)).permute(order)
        cuda_pinned.copy(there, values.permute(1, 0, 2))
        assert same(there, values.permute(1, 0, 2))


def test_a_daemon_thread_may_be_in_a_copy_at_exit(run_script):
    # Behind the held stream it takes the GIL ten times a second. The C library's `exit` is made to
    # last long enough for that to happen after Python has been finalized.
    run_script("""
import ctypes, threading, time
from cuda_pinned import _native

_native.use_simulator(1)
stream, there = _native.SimulatedStream(), _native.SimulatedMemory(0, 8 << 20)
host = ctypes.create_string_buffer(8 << 20)
piece = ctypes.addressof(host), ctypes.addressof(ctypes.c_char.from_buffer(there)), 8 << 20
stream.hold()
job = 0, stream.handle(), (stream, host, there), None
threading.Thread(target=_native.download, args=(job, [piece], False), daemon=True).start()
time.sleep(0.21)
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(400_000), None)
""")


IN_A_CALLBACK = """
import atexit, ctypes, os, threading, time
from cuda_pinned import _native

_native.use_simulator(1)
stream, there = _native.SimulatedStream(), _native.SimulatedMemory(0, 8 << 20)
host = ctypes.create_string_buffer(8 << 20)
piece = ctypes.addressof(host), ctypes.addressof(ctypes.c_char.from_buffer(there)), 8 << 20
stream.hold()
entered, left = threading.Event(), threading.Event()

def callback(done):
    entered.set()
    {inside}
    left.set()

job = 0, stream.handle(), (stream, host, there), callback
threading.Thread(target=_native.download, args=(job, [piece], False), daemon=True).start()
entered.wait()
"""


def test_the_exit_waits_for_a_callback_that_has_released_the_gil(run_script):
    script = IN_A_CALLBACK.format(inside="time.sleep(0.3)")
    run_script(f"{script}atexit._run_exitfuncs(); assert left.is_set()")


def test_the_exit_waits_neither_for_its_own_thread_nor_for_a_parents(run_script):
    run_script(IN_A_CALLBACK.format(inside="_native.at_exit()") + "assert left.wait(5)")
    run_script(f"""{IN_A_CALLBACK.format(inside="left.wait()")}
if os.fork() == 0:
    start = time.monotonic()
    _native.at_exit()
    os._exit(time.monotonic() - start > 5)
left.set()
assert os.wait()[1] == 0
""")
