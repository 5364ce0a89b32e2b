"""The worker of peers.py for PyTorch and CuPy: peers_worker.py LIBRARY PART FILE."""

import importlib
import json
import mmap
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

MIB = 1 << 20
PIECE = PIECES = 4096
# The file is a safetensors file with one tensor, which starts here.
HEADER = 4096
FEWEST_TURNS, MOST_TURNS, SECONDS_PER_WAY = 3, 25, 0.3
# What one thread clears or compares.
SHARE = 128 * MIB
REGISTER = "numpy.empty, cudaHostRegister"
THROUGH = "through a kept pinned buffer"

Ways = dict[str, Callable[[], Any]]
Record = dict[str, Any]


def mapped(path: Path) -> Any:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), "u1", -1, HEADER)


def read_into(path: Path, host: Any) -> Any:
    with path.open("rb") as file:
        file.seek(HEADER)
        file.readinto(host)
    return host


class Torch:
    """PyTorch, with a device buffer and a pinned one of the same size."""

    def __init__(self, size: int) -> None:
        self.torch = torch = importlib.import_module("torch")
        self.about = str(torch.__version__)
        self.sync = torch.cuda.synchronize
        self.device = torch.zeros(size, dtype=torch.uint8, device="cuda")
        self.staging = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        self.pinned = self.staging.numpy()
        self.put, self.get = "copy_", "copy_"

    def allocs(self, size: int) -> Ways:
        way = f"empty(pin_memory=True) {os.environ.get('PYTORCH_CUDA_ALLOC_CONF', '')}".strip()
        return {way: partial(self.torch.empty, size, dtype=self.torch.uint8, pin_memory=True)}

    def register(self, host: Any) -> Callable[[], object]:
        cuda = self.torch.cuda
        cuda.check_error(cuda.cudart().cudaHostRegister(host.ctypes.data, host.nbytes, 0))
        return lambda: cuda.cudart().cudaHostUnregister(host.ctypes.data)

    def upload(self, host: Any) -> None:
        self.device.copy_(self.torch.from_numpy(host))

    def download(self, host: Any) -> Any:
        self.torch.from_numpy(host).copy_(self.device)
        return host

    def copy(self, to: Any, source: Any) -> Any:
        self.torch.from_numpy(to).copy_(self.torch.from_numpy(source))
        return to

    def more_up(self, host: Any) -> Ways:
        source = self.torch.from_numpy(host)
        return {"pin_memory(), copy_": lambda: self.device.copy_(source.pin_memory(), True)}

    def down_new(self) -> Ways:
        return {
            "cpu()": self.device.cpu,
            f"numpy.empty, {THROUGH}": lambda: self.copy(
                np.empty_like(self.pinned), self.download(self.pinned)
            ),
        }

    def more_file(self, path: Path) -> Ways:
        def load() -> None:
            tensors = importlib.import_module("safetensors.torch").load_file(path, device="cuda:0")
            self.device = tensors["data"]

        return {
            f"mmap, {THROUGH}": lambda: self.upload(self.copy(self.pinned, mapped(path))),
            "safetensors load_file": load,
        }

    def pieces(self, sources: Any, slots: Any) -> Ways:
        torch = self.torch
        host, device = (t.view(torch.int64).view(PIECES, -1) for t in (self.staging, self.device))
        pairs = [(device[int(to)], host[int(at)]) for at, to in zip(sources, slots, strict=True)]
        packed = torch.empty(host.shape, dtype=torch.int64, pin_memory=True)
        sources, slots = torch.from_numpy(sources), torch.from_numpy(slots).cuda()

        def loop() -> None:
            for to, source in pairs:
                to.copy_(source, True)

        def pack() -> None:
            torch.index_select(host, 0, sources, out=packed)
            device.index_copy_(0, slots, packed.cuda(non_blocking=True))

        return {"a loop of copy_": loop, "index_select, one copy, index_copy_": pack}


class CuPy:
    """CuPy, likewise."""

    def __init__(self, size: int) -> None:
        self.cupy = cupy = importlib.import_module("cupy")
        self.cupyx = importlib.import_module("cupyx")
        self.about = str(cupy.__version__)
        self.sync = cupy.cuda.runtime.deviceSynchronize
        self.device = cupy.zeros(size, "u1")
        self.pinned = self.cupyx.empty_pinned(size, "u1")
        self.put, self.get = "set", "get(out=)"

    def allocs(self, size: int) -> Ways:
        return {"alloc_pinned_memory": partial(self.cupy.cuda.alloc_pinned_memory, size)}

    def register(self, host: Any) -> Callable[[], object]:
        self.cupy.cuda.runtime.hostRegister(host.ctypes.data, host.nbytes, 0)
        return lambda: self.cupy.cuda.runtime.hostUnregister(host.ctypes.data)

    def upload(self, host: Any) -> None:
        self.device.set(host)

    def download(self, host: Any) -> Any:
        self.device.get(out=host)
        return host

    def copy(self, to: Any, source: Any) -> Any:
        np.copyto(to, source)
        return to

    def more_up(self, host: Any) -> Ways:
        def convert() -> None:
            self.device = self.cupy.asarray(host)

        return {"asarray": convert}

    def down_new(self) -> Ways:
        return {"get": self.device.get}

    def more_file(self, path: Path) -> Ways:
        return {}

    def pieces(self, sources: Any, slots: Any) -> Ways:
        cupy, cuda = self.cupy, self.cupy.cuda
        start, device = self.pinned.ctypes.data, self.device.view("u8").reshape(PIECES, -1)
        pairs = [
            (device.data.ptr + int(to) * PIECE, start + int(at) * PIECE)
            for at, to in zip(sources, slots, strict=True)
        ]
        sources, slots = cupy.asarray(sources), cupy.asarray(slots)

        def loop() -> None:
            copy, up = cuda.runtime.memcpyAsync, cuda.runtime.memcpyHostToDevice
            for to, source in pairs:
                copy(to, source, PIECE, up, 0)

        def index() -> None:
            memory = cuda.UnownedMemory(start, self.pinned.nbytes, self.pinned, 0)
            host = cupy.ndarray(device.shape, "u8", cuda.MemoryPointer(memory, 0))
            device[slots] = host[sources]

        return {"a loop of memcpyAsync": loop, "indexing pinned memory as UnownedMemory": index}


Peer = Torch | CuPy
THREADS = ThreadPoolExecutor(8)


def for_shares(size: int, each: Callable[[slice], Any]) -> list[Any]:
    shares = [slice(start, start + SHARE) for start in range(0, size, SHARE)]
    return list(THREADS.map(each, shares) if len(shares) > 1 else map(each, shares))


def clear(host: Any) -> None:
    for_shares(host.size, lambda share: host[share].fill(0))


def check(got: Any, expected: Any) -> None:
    def same(share: slice) -> bool:
        return np.array_equal(got[share].view("u8"), expected[share].view("u8"))

    if got.size != expected.size or not all(for_shares(got.size, same)):
        raise ValueError("the bytes are wrong")


def report(job: str, way: str, measure: Callable[[], list[float]]) -> None:
    record: Record = {"job": job, "way": way}
    try:
        record["samples"] = measure()
    except Exception as error:
        record["error"] = f"{type(error).__name__}: {error}"[:300]
    print(json.dumps(record), flush=True)


def timed(peer: Peer, work: Callable[[], Any]) -> tuple[float, Any]:
    peer.sync()
    start = time.perf_counter()
    result = work()
    peer.sync()
    return time.perf_counter() - start, result


def turns(turn: Callable[[], float]) -> list[float]:
    """The times of the turns after one to warm up."""
    turn()
    end = time.monotonic() + SECONDS_PER_WAY
    samples = [turn() for _ in range(FEWEST_TURNS)]
    while len(samples) < MOST_TURNS and time.monotonic() < end:
        samples.append(turn())
    return samples


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def get_memory(peer: Peer, job: str, size: int) -> None:
    """Every buffer is held until the job ends, so that none is recycled."""
    held: list[Any] = []
    unregisters: list[Callable[[], object]] = []

    def register() -> Any:
        host = np.empty(size, "u1")
        unregisters.append(peer.register(host))
        return host

    def measure(get: Callable[[], Any]) -> list[float]:
        if job == "cold":
            held.extend(timed(peer, get) for _ in range(FEWEST_TURNS))
            return [seconds for seconds, _ in held[-FEWEST_TURNS:]]
        before = resident_bytes()
        held.append(memory := get())
        host = memory.numpy() if hasattr(memory, "numpy") else np.frombuffer(memory, "u1", size)
        host[:: mmap.PAGESIZE] = 1
        return [resident_bytes() - before]

    ways = peer.allocs(size)
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        ways = {REGISTER: register, **ways}
    for way, get in ways.items():
        report(job, way, partial(measure, get))
    for unregister in unregisters:
        unregister()


def warm(peer: Peer) -> None:
    def turn(get: Callable[[], Any], repeats: int = 100) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            get()
        return (time.perf_counter() - start) / repeats

    for way, get in peer.allocs(MIB).items():
        report("warm", way, partial(turns, partial(turn, get)))


def uploads(peer: Peer, job: str, ways: Ways, expected: Any, source: Any = None) -> None:
    """`source` is what the pinned buffer holds when the work starts, if it is read."""

    def turn(work: Callable[[], Any]) -> float:
        clear(peer.pinned)
        peer.upload(peer.pinned)
        peer.sync()
        if source is not None:
            np.copyto(peer.pinned, source)
        seconds, _ = timed(peer, work)
        clear(peer.pinned)
        check(peer.download(peer.pinned), expected)
        return seconds

    for way, work in ways.items():
        report(job, way, partial(turns, partial(turn, work)))


def downloads(peer: Peer, job: str, ways: Ways, data: Any, host: Any = None) -> None:
    """Each way gives back its destination, which is `host` if that is ordinary memory to reuse."""

    def turn(work: Callable[[], Any]) -> float:
        clear(peer.pinned)
        if host is not None:
            clear(host)
        seconds, got = timed(peer, work)
        check(np.asarray(got), data)
        return seconds

    peer.upload(peer.copy(peer.pinned, data))
    peer.sync()
    for way, work in ways.items():
        report(job, way, partial(turns, partial(turn, work)))


def ordinary(peer: Peer, size: str, data: Any) -> None:
    ways: Ways = {
        peer.put: lambda: peer.upload(data),
        THROUGH: lambda: peer.upload(peer.copy(peer.pinned, data)),
    }
    uploads(peer, f"{size}_up", ways | peer.more_up(data), data)
    host = np.empty_like(data)
    ways = {
        peer.get: lambda: peer.download(host),
        THROUGH: lambda: peer.copy(host, peer.download(peer.pinned)),
    }
    downloads(peer, f"{size}_down", ways, data, host)


def pieces(peer: Peer, data: Any) -> None:
    # The data's first words give the order, so that every library has the same one.
    sources, slots = data.view("u8")[: 2 * PIECES].reshape(2, -1).argsort()
    expected = np.empty_like(data)
    expected.reshape(PIECES, -1)[slots] = data.reshape(PIECES, -1)[sources]
    uploads(peer, "pieces", peer.pieces(sources, slots), expected, data)


def large(peer: Peer, data: Any, path: Path) -> None:
    uploads(peer, "pinned_up", {peer.put: lambda: peer.upload(peer.pinned)}, data, data)
    downloads(peer, "pinned_down", {peer.get: lambda: peer.download(peer.pinned)}, data)
    ordinary(peer, "large", data)
    downloads(peer, "new_down", peer.down_new(), data)
    ways: Ways = {
        f"mmap, {peer.put}": lambda: peer.upload(mapped(path)),
        "read into a kept pinned buffer": lambda: peer.upload(read_into(path, peer.pinned)),
    }
    uploads(peer, "file", ways | peer.more_file(path), data)


def work(library: str, part: str, path: Path) -> None:
    kind: Callable[[int], Peer] = Torch if library == "PyTorch" else CuPy
    peer, size = kind(PIECE), path.stat().st_size - HEADER
    data = read_into(path, np.empty(size if part == "timed" else 0, "u1"))
    print(json.dumps({"about": peer.about}), flush=True)
    sys.stdin.readline()
    if part == "resident":
        get_memory(peer, "resident", 4 * size + MIB)
        return
    get_memory(peer, "cold", size)
    if part == "cold":
        return
    steps: list[Callable[[], None]] = [
        lambda: warm(peer),
        lambda: ordinary(kind(4 * MIB), "small", data[: 4 * MIB]),
        lambda: pieces(kind(PIECES * PIECE), data[: PIECES * PIECE]),
        lambda: large(kind(size), data, path),
    ]
    for step in steps:
        try:
            step()
        except Exception as error:
            print(f"{library}: {error!r}", file=sys.stderr)


if __name__ == "__main__":
    work(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
