"""PyTorch as consumer and as producer."""

from typing import Any

import exchange
import numpy as np
import pytest
from exchange import Exported, capsule_of, is_pinned

pytestmark = exchange.needs_feature

VALUES = np.arange(64 * 1024, dtype=np.float32).reshape(64, 1024)


@pytest.mark.parametrize("legacy", [False, True])
def test_an_export_is_the_same_memory_until_the_tensor_goes(torch: Any, legacy: bool) -> None:
    exported = Exported(VALUES, legacy=legacy)
    tensor = torch.from_dlpack(exported)
    assert (tensor.data_ptr(), tensor.dtype) == (exported.address, torch.float32)
    assert tensor.tolist() == VALUES.tolist()
    assert is_pinned(exported.address)
    del tensor
    assert not is_pinned(exported.address)


@pytest.mark.parametrize("owner", ["buffer", "pool", "registered"])
def test_pytorch_sees_an_export_as_pinned(torch_cuda: Any, owner: str) -> None:
    exported = Exported(VALUES, owner=owner)
    tensor = torch_cuda.from_dlpack(exported)
    assert tensor.is_pinned()
    assert tensor.data_ptr() == tensor.pin_memory().data_ptr() == exported.address
    tensor.copy_(tensor.to("cuda", non_blocking=True) * 2, non_blocking=True)
    torch_cuda.cuda.synchronize()
    assert exchange.upload(capsule_of(tensor), "float32", VALUES.nbytes) == exchange.Seen(
        exported.address, VALUES.shape, (VALUES * 2).tobytes()
    )


def test_bfloat16_goes_both_ways(torch: Any) -> None:
    bits = np.array([0x3F80, 0xC000], np.uint16)
    tensor = torch.from_dlpack(Exported(bits, element="bfloat16"))
    assert (tensor.dtype, tensor.tolist()) == (torch.bfloat16, [1.0, -2.0])
    own = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    assert exchange.upload(capsule_of(own), "bfloat16", 4).data == bits.tobytes()


@pytest.mark.parametrize("legacy", [False, True])
def test_a_pageable_tensor_is_registered_for_the_import(torch: Any, legacy: bool) -> None:
    tensor = torch.zeros(65, 1024)[1:]
    seen = exchange.download(capsule_of(tensor, legacy=legacy), VALUES)
    assert (seen.address, seen.shape) == (tensor.data_ptr(), VALUES.shape)
    assert tensor.tolist() == VALUES.tolist()
    assert not is_pinned(seen.address)


def test_a_pinned_tensor_is_imported_as_it_is(torch_cuda: Any) -> None:
    tensor = torch_cuda.zeros(65, 1024).pin_memory()[1:]
    assert exchange.download(capsule_of(tensor), VALUES).address == tensor.data_ptr()
    assert tensor.tolist() == VALUES.tolist()
    assert exchange.upload(capsule_of(tensor), "float32", VALUES.nbytes).data == VALUES.tobytes()
    assert tensor.is_pinned()


def test_a_transposed_tensor_is_refused(torch: Any) -> None:
    with pytest.raises(BufferError, match="NotContiguous"):
        exchange.upload(capsule_of(torch.zeros(3, 4).T), "float32", 48)


def test_a_tensor_on_the_gpu_is_refused(torch_cuda: Any) -> None:
    with pytest.raises(BufferError, match="WrongDevice"):
        exchange.upload(capsule_of(torch_cuda.zeros(4, device="cuda")), "float32", 16)
