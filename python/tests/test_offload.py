"""`offload` and `restore`."""

import weakref
from collections.abc import Callable
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import pytest
import torch
from gpus import DTYPES, Gpu, noise, same
from test_move import VIEWS
from torch import Tensor


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_every_bit_comes_back(gpu: Gpu, view: Callable[[Tensor], Tensor]) -> None:
    wholes = [noise(2, 3, 5, 301, dtype=dtype) for dtype in DTYPES[:-1]]
    wholes.append(torch.randn(2, 3, 5, 7, dtype=torch.complex64))
    restored = cpt.offload([view(gpu.put(whole)) for whole in wholes]).restore()
    for whole, back in zip(wholes, restored, strict=True):
        assert gpu.holds(back)
        assert same(back, view(whole))
        if view is VIEWS["expanded"]:
            assert back.stride() == view(whole).stride()
        else:
            assert back.stride() == view(whole).to("cpu", copy=True).stride()


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.bfloat16, 0.75), (torch.float32, 0.9)])
def test_floats_shrink_and_nothing_is_kept(gpu: Gpu, dtype: torch.dtype, ratio: float) -> None:
    values, used = torch.randn(1 << 17).to(dtype), cuda_pinned.memory_stats().used
    on_gpu = gpu.put(values)
    away, alive = cpt.offload(on_gpu), weakref.ref(on_gpu)
    del on_gpu
    assert alive() is None
    assert away.nbytes == values.nbytes
    assert 0 < away.pinned_bytes < ratio * away.nbytes
    assert all(same(away.restore(), values) for _ in range(2))
    del away
    assert cuda_pinned.memory_stats().used <= used


def test_containers_ties_and_other_values_are_kept(gpu: Gpu) -> None:
    many, host = [gpu.put(noise(size)) for size in range(70)], noise(3)
    data: Any = {"many": many, "rest": (many[5], host, "name")}
    back = cpt.offload(data).restore()
    assert all(map(same, back["many"], many))
    assert back["rest"][0] is back["many"][5]
    assert back["rest"][1] is host
    assert back["rest"][2] == "name"


def test_it_runs_behind_the_current_stream(gpu: Gpu) -> None:
    values, on_gpu = cpt.pinned(noise(5000)), gpu.put(torch.zeros(5000))
    cpt.offload(on_gpu)  # Loading the kernels would wait for the stream by itself.
    with gpu.held_stream():
        gpu.copy_later(on_gpu, values)
        back = cpt.offload(on_gpu).restore()
    assert same(back, values)


def test_shared_memory_is_packed_once(gpu):
    weight, mask = gpu.put(noise(40, 50)), gpu.put(noise(1, 30, 60))[:, :, ::2]
    data = [
        weight,
        weight.detach(),
        weight.T,
        mask.expand(128, -1, -1),
        weight.view(-1).unfold(0, 10, 1),
    ]
    away = cpt.offload(data)
    assert away.nbytes == weight.nbytes + mask.nbytes
    back = away.restore()
    assert all(map(same, back, data))
    assert len({tensor.data_ptr() for tensor in back}) == 2


def test_a_tensor_of_several_slices_comes_back(gpu: Gpu) -> None:
    values = torch.zeros(81 << 20, dtype=torch.bfloat16)
    values[:: 1 << 19] = torch.arange(1, 163)
    away = cpt.offload(gpu.put(values))
    assert 0 < away.pinned_bytes < away.nbytes / 50
    assert same(away.restore(), values)
