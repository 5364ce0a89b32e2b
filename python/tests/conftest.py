"""Uses the GPU, or else the simulator. With CUDA_PINNED_REQUIRE_GPU=1 a skip is a failure."""

import importlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import cuda_pinned
import pytest
from cuda_pinned import testing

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
def has_gpu() -> bool:
    if cuda_pinned.is_available():
        return True
    assert os.environ.get("CUDA_PINNED_REQUIRE_GPU") != "1", "there is no GPU"
    testing.use_simulator()
    return False


@pytest.fixture(scope="session")
def real_gpu(has_gpu: bool) -> None:
    if not has_gpu:
        unavailable("there is no GPU")


@pytest.fixture(scope="session")
def torch() -> Any:
    return library("torch")


@pytest.fixture(scope="session")
def torch_cuda(real_gpu: None, torch: Any) -> Any:
    if not torch.cuda.is_available():
        unavailable("this PyTorch has no CUDA")
    # Until it has started CUDA, PyTorch says that nothing is pinned.
    torch.zeros(1, device="cuda")
    return torch


@pytest.fixture
def gpu(has_gpu: bool, request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Any:
    """PyTorch on the GPU, or on the simulator."""
    request.getfixturevalue("torch_cuda" if has_gpu else "torch")
    import gpus

    return gpus.RealGpu() if has_gpu else gpus.SimulatedGpu(monkeypatch)


@pytest.fixture(scope="session")
def cupy(real_gpu: None) -> Any:
    return library("cupy")


@pytest.fixture(scope="session")
def transformers() -> Any:
    return library("transformers")


@pytest.fixture(scope="session")
def accelerate() -> Any:
    return library("accelerate")


@pytest.fixture(scope="session")
def lightning() -> Any:
    return library("lightning")


@pytest.fixture(scope="session")
def jax() -> Any:
    return library("jax")


@pytest.fixture(scope="session")
def jax_gpu(real_gpu: None, jax: Any) -> Any:
    try:
        return jax.devices("cuda")[0]
    except RuntimeError as error:
        unavailable(f"this JAX has no CUDA: {error}")


@pytest.fixture
def run_script(has_gpu: bool) -> Callable[..., None]:
    """Runs code in a new interpreter, which must end well and in silence."""

    def run(script: str, *, hide_gpus: bool = False) -> None:
        path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        environment = {**os.environ, "PYTHONPATH": path}
        if hide_gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        elif not has_gpu:
            script = f"import cuda_pinned.testing; cuda_pinned.testing.use_simulator()\n{script}"
        # Python warns of any fork in a process with threads.
        command = [sys.executable, "-B", "-W", "ignore::DeprecationWarning", "-c", script]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert (ended.returncode, ended.stderr) == (0, "")

    return run
