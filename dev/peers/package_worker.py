"""One part of package.py's comparison. Speeds are in GB/s."""

import contextlib
import functools
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from serving import serve, timed

Tensors = dict[str, Any]
Loader = Callable[[str], Tensors]

OURS, ITERATED = "cuda_pinned", "iter_tensors"
MODELS = {"llama": "first load", "many": "20,000 tensors"}
SIZES = [size << 10 for size in (4, 64, 512, 1024, 4096, 16384, 65536)]
BATCHES = 96

# A worker imports these as it starts; package.py needs neither.
torch: Any = None
cpt: Any = None


def model(name: str) -> Tensors:
    """The same bits in every process."""
    layer = {
        **{"q": (4096, 4096), "k": (1024, 4096), "v": (1024, 4096), "o": (4096, 4096)},
        **{"gate": (14336, 4096), "up": (14336, 4096), "down": (4096, 14336)},
        **{"n1": (4096,), "n2": (4096,)},
    }
    torch.manual_seed(1)

    def noise(*shape: int) -> Any:
        bits = torch.empty(shape, dtype=torch.int16, device="cuda").random_(-32768, 32768)
        return bits.view(torch.bfloat16)

    if name == "llama":
        return {f"{i}.{key}": noise(*shape) for i in range(16) for key, shape in layer.items()}
    experts = [tensor for _ in range(20) for tensor in noise(1000, 170, 1024).unbind()]
    return {f"experts.{i}.weight": tensor for i, tensor in enumerate(experts)}


def check(got: Tensors, expected: Tensors) -> None:
    if got.keys() != expected.keys():
        raise ValueError("the names differ")
    for name, tensor in expected.items():
        bits = cpt.to_cuda(got[name]).view(torch.int16)
        if got[name].dtype != tensor.dtype or not torch.equal(bits, tensor.view(torch.int16)):
            raise ValueError(f"the bytes of {name} differ")


def gigabytes(tensors: Tensors) -> float:
    return float(sum(tensor.nbytes for tensor in tensors.values()) / 1e9)


def speed(work: Callable[[], Tensors], expected: Tensors) -> float:
    seconds, got = timed(work)
    check(got, expected)
    # The next turn may get the same memory, and must not find the right bytes in it.
    for tensor in got.values():
        tensor.zero_()
    return gigabytes(expected) / seconds


def sizes(_: Path) -> dict[str, Any]:
    def ratio(ours: Any, theirs: Any, source: Any) -> float:
        repeats = max(3, min(200, (32 << 20) // source.nbytes))

        def turn(move: Any) -> float:
            def repeat() -> Any:
                for _ in range(repeats):
                    result = move(source)
                return result

            seconds, result = timed(repeat)
            # On the GPU, since PyTorch's CPU threads would go on spinning into the next turn.
            if not torch.equal(result.cuda(), source.cuda()):
                raise ValueError(f"the {source.nbytes} bytes differ")
            source.copy_(torch.empty_like(source, device="cuda").random_())
            return seconds

        turns = [(turn(theirs), turn(ours)) for _ in range(6)][1:]
        return statistics.median(plain / fast for plain, fast in turns)

    hosts = [torch.empty(size // 8, dtype=torch.int64).random_() for size in SIZES]
    return {
        "up": [ratio(cpt.to_cuda, torch.Tensor.cuda, host) for host in hosts],
        "down": [ratio(cpt.to_cpu, torch.Tensor.cpu, host.cuda()) for host in hosts],
    }


def up(_: Path) -> dict[str, Any]:
    weights = model("llama")
    host = cpt.to_cpu(weights)
    pinned = torch.zeros(1 << 30, dtype=torch.uint8, pin_memory=True)
    target = pinned.cuda()
    copies = [timed(lambda: target.copy_(pinned, non_blocking=True))[0] for _ in range(5)]
    return {
        "pinned": pinned.nbytes / 1e9 / statistics.median(copies),
        "to_cuda": statistics.median(speed(lambda: cpt.to_cuda(host), weights) for _ in range(3)),
        "cuda": speed(lambda: {name: tensor.cuda() for name, tensor in host.items()}, weights),
    }


def down(_: Path) -> dict[str, Any]:
    weights = model("llama")
    ways = {
        "to_cpu": lambda: cpt.to_cpu(weights),
        "cpu": lambda: {name: tensor.cpu() for name, tensor in weights.items()},
        "non_blocking": lambda: {k: t.to("cpu", non_blocking=True) for k, t in weights.items()},
    }
    return {
        f"{way} {when}": speed(work, weights)
        for way, work in ways.items()
        for when in ("first", "later")
    }


def module(_: Path) -> dict[str, Any]:
    """Down and up again, as a module of 3 GB and as a dict of its tensors."""
    weights = dict(list(model("llama").items())[:63])
    holder = torch.nn.ParameterList(torch.nn.Parameter(one.clone()) for one in weights.values())
    found: dict[str, list[float]] = {}
    for _turn in range(5):
        tensors = {name: tensor.clone() for name, tensor in weights.items()}
        for way, move in {"down": cpt.to_cpu, "up": cpt.to_cuda}.items():
            seconds, _module = timed(functools.partial(move, holder))
            found.setdefault(f"module {way}", []).append(gigabytes(weights) / seconds)
            # A module lets go of its old tensors within the call, so this does too.
            box = [tensors]
            del tensors
            seconds, tensors = timed(lambda move=move, box=box: move(box.pop()))  # type: ignore[misc]
            found.setdefault(f"tensors {way}", []).append(gigabytes(weights) / seconds)
        check(tensors, weights)
        check(dict(zip(weights, (one.detach() for one in holder), strict=True)), weights)
    return {way: statistics.median(speeds) for way, speeds in found.items()}


def save(folder: Path) -> dict[str, Any]:
    reference = importlib.import_module("safetensors.torch")
    weights, path = model("llama"), str(folder / "saved")
    found: dict[str, Any] = {"version": importlib.import_module("safetensors").__version__}
    for way, saver, loader in [("ours", cpt, reference), ("safetensors", reference, cpt)]:
        seconds, _ = timed(functools.partial(saver.save_file, weights, path))
        found[way] = gigabytes(weights) / seconds
        check(loader.load_file(path, device="cuda:0"), weights)
        os.unlink(path)
    return found


class Images:
    """Batches of `count` images of 0.6 MB, by the sample or whole. Any 61 in a row differ."""

    def __init__(self, whole: bool, count: int = 64) -> None:
        self.whole, self.count, self.images = whole, count, torch.randn(count + 61, 3, 224, 224)

    def __getitem__(self, index: int) -> Any:
        if self.whole:
            return self.batch(self.images, index).clone()
        return self.images[index // self.count % 61 + index % self.count]

    def batch(self, images: Any, number: int) -> Any:
        return images[number % 61 :][: self.count]


def loader_speed(data: Images, way: str, **options: Any) -> float:
    """The second epoch of 8 persistent workers, whose batches are kept and then compared."""
    indexes: list[int] = []
    kind = torch.utils.data.DataLoader if way == "torch" else cpt.DataLoader
    options.update(
        batch_size=None if data.whole else data.count, num_workers=8, persistent_workers=True
    )
    batches, images = kind(data, sampler=indexes, **options), data.images.cuda()

    def epoch() -> list[Any]:
        if way == "no upload":
            # PyTorch's iterator under ours gives the workers' messages. Each frees its block.
            return [filled.is_whole for filled in iter(batches)._batches]
        return [batch.cuda(non_blocking=True) for batch in batches]

    for numbers in (range(1, 33), range(BATCHES)):
        step = 1 if data.whole else data.count
        indexes[:] = range(numbers.start * step, numbers.stop * step)
        # So that no way calls cudaMalloc while it is timed, or finds the right bytes in place.
        with cpt._cuda.side_stream(0) if way == OURS else contextlib.nullcontext():
            spare = [torch.zeros_like(images[: data.count]) for _ in numbers]
        del spare
        seconds, got = timed(epoch)
        for number in numbers:
            batch = got.pop(0)
            if not (batch if way == "no upload" else batch.equal(data.batch(images, number))):
                raise ValueError(f"batch {number} of {way} is wrong")
    return float(BATCHES * images[: data.count].nbytes / 1e9 / seconds)


def loader(_: Path) -> dict[str, Any]:
    def row(data: Images) -> dict[str, float]:
        theirs = functools.partial(loader_speed, data, "torch", pin_memory=True)
        return {
            OURS: loader_speed(data, OURS),
            "workers alone": loader_speed(data, "no upload"),
            "pin_memory": theirs(),
            "pin_memory, prefetch 4": theirs(prefetch_factor=4),
        }

    found = {"samples": row(Images(whole=False)), "batches": row(Images(whole=True))}
    return found | {"large": loader_speed(Images(whole=False, count=256), OURS)}


def write(folder: Path) -> dict[str, Any]:
    """The files reach the disk here, so that no writing goes on beside the loads."""
    for name in MODELS:
        cpt.save_file(model(name), folder / f"{name}.safetensors", durable=True)
    return {}


def ours() -> Loader:
    return lambda path: dict(cpt.load_file(path, "cuda:0"))


def iterated() -> Loader:
    return lambda path: dict(cpt.iter_tensors(path, "cuda:0", max_bytes=1 << 30))


def candle(folder: Path) -> dict[str, Any]:
    """The bundle has examples/candle's own comparison beside this file."""
    program = Path(__file__).with_name("candle-compare")
    ended = subprocess.run([program, folder / "llama.safetensors"], capture_output=True, text=True)
    if ended.returncode:
        raise RuntimeError(ended.stderr)
    return {"text": "; ".join(ended.stdout.splitlines())}


def safetensors() -> Loader:
    safe_open = importlib.import_module("safetensors").safe_open
    if not hasattr(safe_open, "prefetch"):
        raise ImportError("version 0.9 is needed")

    def load(path: str) -> Tensors:
        with safe_open(path, framework="pt", device="cuda:0") as file:
            return dict(file.prefetch(threads=16))

    return load


def instanttensor() -> Loader:
    """For a cached file its manual advises the MMAP backend, which also measures fastest."""
    library = importlib.import_module("instanttensor")
    backend = library.Backend.MMAP

    def load(path: str) -> Tensors:
        with library.safe_open(path, framework="pt", device=0, backend=backend) as file:
            return dict(file.tensors())

    return load


def kvikio(one_read: bool) -> Loader:
    """It knows no format, so it reads each tensor, or all into one buffer that is then cut up."""
    library = importlib.import_module("kvikio")
    importlib.import_module("kvikio.defaults").set(
        {"compat_mode": library.CompatMode.ON, "num_threads": 16, "auto_direct_io_read": False}
    )

    def load(path: str) -> Tensors:
        with open(path, "rb") as file:
            start = 8 + int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(start - 8))
        new = functools.partial(torch.empty, dtype=torch.bfloat16, device="cuda")
        tensors, reads = {}, []
        with library.CuFile(path, "r") as source:
            if one_read:
                whole = new((os.path.getsize(path) - start) // 2)
                reads.append(source.pread(whole.view(torch.uint8), file_offset=start))
            for name, entry in header.items():
                shape, offset = entry["shape"], entry["data_offsets"][0]
                if one_read:
                    tensors[name] = whole.narrow(0, offset // 2, math.prod(shape)).view(shape)
                else:
                    tensor = tensors[name] = new(shape)
                    reads.append(source.pread(tensor.view(torch.uint8), file_offset=start + offset))
            for read in reads:
                read.get()
        return tensors

    return load


LOADERS: dict[str, Callable[[], Loader]] = {
    OURS: ours,
    ITERATED: iterated,
    "InstantTensor": instanttensor,
    "KvikIO(each)": lambda: kvikio(one_read=False),
    "KvikIO(whole)": lambda: kvikio(one_read=True),
    "safetensors(prefetch)": safetensors,
}


def prepare(folder: Path, part: str, name: str = "", way: str = "") -> Callable[[], dict[str, Any]]:
    global torch, cpt
    torch, cpt = map(importlib.import_module, ("torch", "cuda_pinned.torch"))
    torch.zeros(1, device="cuda")
    if part != "load":
        parts = {"sizes": sizes, "up": up, "down": down, "save": save, "write": write}
        return lambda: {**parts, "loader": loader, "candle": candle, "module": module}[part](folder)
    load_file = LOADERS[way]()

    def load() -> dict[str, Any]:
        seconds, tensors = timed(lambda: load_file(str(folder / f"{name}.safetensors")))
        check(tensors, model(name))
        return {"speed": gigabytes(tensors) / seconds}

    return load


if __name__ == "__main__":
    serve(lambda: prepare(Path(sys.argv[1]), *sys.argv[2:]))
