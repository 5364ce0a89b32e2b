#!/usr/bin/env python3
"""Measures cuda-pinned, cudarc, PyTorch and CuPy on the same work, and writes one JSON file.

    cargo build --release --package cuda-pinned-peers --examples
    dev/peers/peers.py --rust target/release/examples/peers-rust --output peers.json
    dev/peers/chart.py peers.json peers.svg

Each library runs in processes of its own, one timed process at a time, and tries each sensible way
to do each job. The data is random. Before every turn the destination is cleared, and after it every
byte is compared. A time runs until the GPU has finished, and for PyTorch and CuPy it includes
Python's calls. Ordinary memory is a Vec in Rust and a NumPy array in Python.

A worker prints {"about"} when it is ready, waits for a line, and then prints {"job", "way"} with
"samples" or "error" for each way. The workers are src/ for Rust and peers_worker.py for Python.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import peers_worker
from peers_worker import HEADER, MIB, PIECE, PIECES, Record

LIBRARIES = ["cuda-pinned", "cudarc", "PyTorch", "CuPy"]
# PyTorch reads this once, so it has a process of its own.
TORCH_COLD = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"


class Worker:
    """A process that measures one part of one library. What it printed outlives a crash."""

    def __init__(self, library: str, part: str, command: list[str], file: Path, conf: str) -> None:
        self.library, self.part = library, part
        self.log = file.with_name(f"{library}-{part}-{bool(conf)}")
        environment = {k: v for k, v in os.environ.items() if not k.endswith("_ALLOC_CONF")}
        if conf:
            environment["PYTORCH_CUDA_ALLOC_CONF"] = conf
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, part, str(file)], stdin=subprocess.PIPE, stdout=log, env=environment
            )

    def start(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def wait_until_ready(self, deadline: float) -> None:
        while self.process.poll() is None and not self.records() and time.monotonic() < deadline:
            time.sleep(0.05)

    def records(self) -> list[Record]:
        lines = self.log.read_text().splitlines()
        return [json.loads(line) for line in lines if line[:1] + line[-1:] == "{}"]

    def finish(self, deadline: float) -> list[Record]:
        try:
            status = self.process.wait(max(deadline - time.monotonic(), 0))
            failure = f"it ended with status {status}" if status else ""
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            failure = "it ran out of time"
        ended = [{"job": self.part, "way": "the process", "error": failure}] if failure else []
        return [{"library": self.library, **record} for record in self.records() + ended]


def write_data(path: Path, size: int) -> None:
    tensor = {"data": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}
    with path.open("wb") as file:
        file.write((HEADER - 8).to_bytes(8, "little"))
        file.write(json.dumps(tensor).ljust(HEADER - 8).encode())
        file.write(np.random.PCG64(8).random_raw(size // 8).data)


def measure(options: argparse.Namespace, file: Path, deadline: float) -> list[Record]:
    def spawn(library: str, part: str, conf: str = "") -> Worker:
        command = [sys.executable, "-B", peers_worker.__file__, library]
        if library in LIBRARIES[:2]:
            command = [str(options.rust.resolve()), "simulator" if options.sim else library]
        return Worker(library, part, command, file, conf)

    # All start at once, since imports take seconds. Resident memory is not timed, so it shares too.
    untimed = [spawn(library, "resident") for library in options.libraries]
    queue = [spawn(library, "timed") for library in options.libraries]
    if "PyTorch" in options.libraries:
        queue.append(spawn("PyTorch", "cold", TORCH_COLD))
    for worker in untimed:
        worker.start()
    limit = time.monotonic() + options.seconds / 3
    records = [record for worker in untimed for record in worker.finish(limit)]
    for worker in queue:
        worker.wait_until_ready(limit)
    queue.sort(key=lambda worker: worker.part)
    while queue:
        worker, start = queue.pop(0), time.monotonic()
        worker.start()
        # One that hangs leaves some time for each of the rest.
        records += worker.finish(deadline - len(queue) * options.seconds / 12)
        print(f"{worker.library}, {worker.part}: {time.monotonic() - start:.1f} s", flush=True)
    return records


def jobs(size: int) -> list[Record]:
    """A sample times `scale` is a figure, but for speeds it is `scale` over the sample."""
    big = f"{size >> 30} GiB" if size % (1 << 30) == 0 else f"{size >> 20} MiB"
    table = [
        ("cold", f"Get {big} pinned, cold", "ms", 1e3),
        ("warm", "Get and return 1 MiB, warm", "µs", 1e6),
        ("resident", f"Resident memory for {4 * size / 2**30:g} GiB + 1 MiB", "GiB", 2**-30),
        ("pinned_up", f"Pinned memory up, {big}", "GB/s", size / 1e9),
        ("pinned_down", f"Pinned memory down, {big}", "GB/s", size / 1e9),
        ("large_up", f"Ordinary memory up, {big}", "GB/s", size / 1e9),
        ("large_down", f"Ordinary memory down, {big}", "GB/s", size / 1e9),
        ("small_up", "Ordinary memory up, 4 MiB", "GB/s", 4 * MIB / 1e9),
        ("small_down", "Ordinary memory down, 4 MiB", "GB/s", 4 * MIB / 1e9),
        ("new_down", f"Down into new memory, {big}", "GB/s", size / 1e9),
        ("file", f"Cached file up, {big}", "GB/s", size / 1e9),
        ("pieces", "4096 scattered 4 KiB pieces up", "GB/s", PIECES * PIECE / 1e9),
    ]
    return [dict(zip(("job", "title", "unit", "scale"), row, strict=True)) for row in table]


def summarise(job: Record, records: list[Record], simulated: bool) -> Record:
    """The job with each library's ways, the best first and the failed last."""
    speed, scale = job["unit"] == "GB/s", job["scale"]
    ways = []
    for record in records:
        if record.get("job") != job["job"]:
            continue
        way = {key: value for key, value in record.items() if key not in ("job", "samples")}
        if "samples" in record and not simulated:
            figures = [scale / one if speed else scale * one for one in record["samples"]]
            way |= {"median": statistics.median(figures), "low": min(figures)}
            way |= {"high": max(figures), "turns": len(figures)}
        ways.append(way)
    ways.sort(key=lambda way: ("error" in way, way.get("median", 0) * (-1 if speed else 1)))
    return {"title": job["title"], "unit": job["unit"], "higher_is_better": speed, "ways": ways}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rust", type=Path, required=True, help="the peers-rust program")
    parser.add_argument("--output", type=Path, default=Path("peers.json"))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large jobs")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for the whole run")
    parser.add_argument("--sim", action="store_true", help="cuda-pinned alone, with no figures")
    options = parser.parse_args()
    if not 16 <= options.mib <= 1024:
        parser.error("--mib must be from 16 to 1024")
    if not os.access(options.rust, os.X_OK):
        parser.error(f"{options.rust} is not a program; build the example peers-rust")
    if options.sim:
        options.libraries = LIBRARIES[:1]

    deadline = time.monotonic() + options.seconds
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data.safetensors")
        write_data(file, options.mib * MIB)
        records = measure(options, file, deadline)
    about = {record["library"]: record["about"] for record in records if "about" in record}
    results = {
        "cpus": len(os.sched_getaffinity(0)),
        "libraries": {library: about.get(library, "failed") for library in options.libraries},
        "jobs": (done := [summarise(job, records, options.sim) for job in jobs(options.mib * MIB)]),
        "failures": [record for record in records if "error" in record],
    }
    missing = False
    for job in done:
        print(job["title"])
        for library in options.libraries:
            ways = [way for way in job["ways"] if way["library"] == library]
            if not ways:
                ways = [{"library": library, "way": "any", "error": "its process gave no result"}]
                job["ways"] += ways
            best = ways[0]
            missing |= "error" in best
            figure = f"{best['median']:.4g} {job['unit']}" if "median" in best else "checked"
            print(f"  {library:12} {'FAILED' if 'error' in best else figure:12} {best['way']}")
    for record in records:
        if "error" in record:
            print("Failed: {library}, {job}, {way}: {error}".format(**record))
    options.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(missing)


if __name__ == "__main__":
    sys.exit(main())
