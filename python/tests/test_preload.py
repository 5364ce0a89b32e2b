"""`python -m cuda_pinned.run` and `preload()`. The library itself is tested in preload/tests."""

import ctypes
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda_pinned
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="preloading works on Linux alone")

LIBRARY = Path(cuda_pinned.__file__).resolve().with_name("libcuda_pinned_preload.so")
PYTHON = [sys.executable, "-B"]
RUN = [*PYTHON, "-m", "cuda_pinned.run"]


def environment(**variables: str) -> dict[str, str]:
    """These tests may themselves be running under the library."""
    ours = ("LD_PRELOAD", "CUDA_PINNED_PRELOAD")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    return {**kept, "PYTHONPATH": os.pathsep.join(sys.path), **variables}


def run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=90
    )


def output(*command: str | Path, **variables: str) -> str:
    ended = run(*command, **variables)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def test_the_command_and_its_children_get_the_library() -> None:
    script = "cat /proc/$$/maps; echo CHILD; sh -c 'cat /proc/self/maps'; true"
    command, child = output(*RUN, "sh", "-c", script).split("CHILD")
    assert str(LIBRARY) in command and str(LIBRARY) in child
    assert "libcudart" not in command + child


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_arguments_and_the_exit_status_are_the_commands(separator: list[str]) -> None:
    script = 'printf "[%s]" "$@"; exit 42'
    ended = run(*RUN, *separator, "sh", "-c", script, "sh", "--help", "a b", "")
    assert (ended.returncode, ended.stdout, ended.stderr) == (42, "[--help][a b][]", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_ends_the_command(number: int) -> None:
    command = [*RUN, "sh", "-c", "echo ready; exec sleep 30"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.send_signal(number)
        assert process.wait() == -number


def test_a_command_that_cannot_run_gives_a_shells_status(tmp_path: Path) -> None:
    (tmp_path / "text").touch()
    for name, status in [("missing", 127), ("text", 126)]:
        ended = run(*RUN, tmp_path / name)
        assert ended.returncode == status
        assert ended.stderr.startswith(f"cuda_pinned.run: cannot run '{tmp_path / name}'")


def test_usage() -> None:
    ended = run(*RUN)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert ended.stderr.startswith("usage:") and ended.stderr == output(*RUN, "--help")


def test_another_preloaded_library_is_kept() -> None:
    script = 'echo "$LD_PRELOAD"; cat /proc/self/maps'
    variable, _, maps = output(*RUN, "sh", "-c", script, LD_PRELOAD="libm.so.6").partition("\n")
    assert variable.endswith(f"{LIBRARY.name}:libm.so.6")
    assert str(LIBRARY) in maps and re.search(r"/libm[.-]", maps)


def test_a_package_in_a_folder_with_a_space(tmp_path: Path) -> None:
    copy = shutil.copytree(LIBRARY.parent, tmp_path / "a b" / "cuda_pinned")
    path = os.pathsep.join([str(copy.parent), *sys.path])
    command = [*PYTHON, "-P", "-m", "cuda_pinned.run", "cat", "/proc/self/maps"]
    assert str(copy.resolve() / LIBRARY.name) in output(*command, PYTHONPATH=path)


@pytest.fixture
def load_libcudart(tmp_path: Path) -> str:
    """Code that loads a library of that name, which is all that `preload()` goes by."""
    ctypes.CDLL("libdl.so.2")
    mapped = re.search(r"/.*/libdl[.-].*", Path("/proc/self/maps").read_text())
    return f"ctypes.CDLL({str(shutil.copy(mapped[0], tmp_path / 'libcudart.so.13'))!r})"


def test_preload_works_early_and_twice(load_libcudart: str) -> None:
    script = f"""
import ctypes, cuda_pinned
def is_there():
    return hasattr(ctypes.CDLL(None), "cudaMemcpyAsync")
print(is_there())
cuda_pinned.preload()
cuda_pinned.preload()
print(is_there())
{load_libcudart}
cuda_pinned.preload()
"""
    assert output(*PYTHON, "-c", script) == "False\nTrue\n"


def test_preload_raises_when_late_unless_the_library_is_there(load_libcudart: str) -> None:
    script = f"""
import ctypes, cuda_pinned
{load_libcudart}
try:
    cuda_pinned.preload()
except cuda_pinned.Error as error:
    print(error)
print(hasattr(ctypes.CDLL(None), "cudaMemcpyAsync"))
"""
    message, is_there = output(*PYTHON, "-c", script).splitlines()
    assert "too late" in message and is_there == "False"
    assert output(*RUN, *PYTHON, "-c", script) == "True\n"


# Each batch is 12 MiB. The second epoch's workers are forked after the library has started.
TRAINING = """
import sys
if "preload" in sys.argv:
    import cuda_pinned
    cuda_pinned.preload()
import torch

torch.manual_seed(0)
rows, width = 3072, 1024
data = [(torch.randn(rows, width), torch.randn(rows, 1)) for _ in range(4)]
loader = torch.utils.data.DataLoader(
    data, batch_size=None, num_workers=2, pin_memory=True, multiprocessing_context="fork"
)
model = torch.nn.Sequential(
    torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)
).cuda()
inputs, targets = (tensor.cuda() for tensor in data[0])

def step():
    loss = (model(inputs) - targets).square().mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(model.parameters(), gradients):
            parameter -= 0.001 * gradient
    return loss.detach()

side = torch.cuda.Stream()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        step()
torch.cuda.current_stream().wait_stream(side)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, stream=side):
    loss = step()

for epoch in range(2):
    for batch, wanted in loader:
        assert batch.is_pinned()
        inputs.copy_(batch, non_blocking=True)
        targets.copy_(wanted, non_blocking=True)
        graph.replay()
        print(loss.item().hex())
    # Through ordinary memory and back, so that later losses depend on those copies.
    with torch.no_grad():
        model[0].weight.copy_(model[0].weight.cpu())
"""


@pytest.mark.usefixtures("torch_cuda")
def test_training_gives_identical_losses() -> None:
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "CUDA_PINNED_PRELOAD_REPORT": "1"}
    script = [*PYTHON, "-c", TRAINING]
    with ThreadPoolExecutor() as pool:
        commands = [script, [*RUN, *script], [*script, "preload"]]
        plain, *preloaded = pool.map(lambda command: run(*command, **variables), commands)
    assert plain.returncode == 0, plain.stderr
    assert "took over" not in plain.stderr
    losses = [float.fromhex(line) for line in plain.stdout.split()]
    assert len(set(losses)) == 8 and all(map(math.isfinite, losses))
    for ended in preloaded:
        assert (ended.returncode, ended.stdout) == (0, plain.stdout), ended.stderr
        for calls in ("uploads", "downloads", "pinned allocations"):
            assert f"took over: {calls}" in ended.stderr
