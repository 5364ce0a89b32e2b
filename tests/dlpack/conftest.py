"""Opens the GPU, or else a simulator. With CUDA_PINNED_REQUIRE_GPU=1 a skip is a failure."""

import importlib
import os
from typing import Any, NoReturn

import bridge
import pytest

# JAX would take most of the GPU's memory as it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def unavailable(why: str) -> NoReturn:
    if os.environ.get("CUDA_PINNED_REQUIRE_GPU") == "1":
        pytest.fail(why)
    pytest.skip(why)


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        unavailable(f"{name} cannot be imported: {error}")


@pytest.fixture(scope="session", autouse=True)
def why_no_gpu() -> str | None:
    try:
        bridge.open_device(gpu=True)
    except BufferError as error:
        if os.environ.get("CUDA_PINNED_REQUIRE_GPU") == "1":
            raise
        bridge.open_device(gpu=False)
        return str(error)
    return None


@pytest.fixture(scope="session")
def gpu(why_no_gpu: str | None) -> None:
    if why_no_gpu is not None:
        unavailable(f"no GPU: {why_no_gpu}")


@pytest.fixture(scope="session")
def torch() -> Any:
    return library("torch")


@pytest.fixture(scope="session")
def torch_cuda(gpu: None, torch: Any) -> Any:
    if not torch.cuda.is_available():
        unavailable("this PyTorch has no CUDA")
    # Until it has started CUDA, PyTorch says that nothing is pinned.
    torch.zeros(1, device="cuda")
    return torch


@pytest.fixture(scope="session")
def jax() -> Any:
    return library("jax")


@pytest.fixture(scope="session")
def jax_gpu(gpu: None, jax: Any) -> Any:
    try:
        return jax.devices("cuda")[0]
    except RuntimeError as error:
        unavailable(f"this JAX has no CUDA: {error}")
