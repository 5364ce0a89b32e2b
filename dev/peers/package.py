#!/usr/bin/env python3
"""Measures the Python package beside PyTorch, safetensors, InstantTensor and KvikIO.

It prints one line for each kind of work, with its ratio and the target. The model is 7 GB of random
bits in the shapes of Llama's layers, or the same amount in 20,000 tensors. Every result is compared
with its source, outside the timing. A time runs until the GPU has finished.

Each part has a process of its own, which has imported its library and started CUDA before it is
timed, and one runs at a time. So each load is the first in its process. Files are in the page
cache. It needs 14 GB of disk, 40 GB of memory and 40 GB on the GPU.
"""

import argparse
import json
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from package_worker import ITERATED, LOADERS, MODELS, OURS, SIZES

Results = dict[str, dict[str, Any]]


class Worker:
    """A process that answers twice, in JSON: when it is ready, and when it has measured."""

    def __init__(
        self,
        part: str,
        folder: str,
        script: str = "package_worker.py",
        launcher: Sequence[str] = (),
    ) -> None:
        path = Path(__file__).with_name(script)
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-B", str(path), folder, *part.split("/")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def answer(self, deadline: float) -> dict[str, Any]:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
            return {"error": "out of time"}
        return dict(json.loads(self.process.stdout.readline() or '{"error": "it crashed"}'))

    def begin(self) -> None:
        assert self.process.stdin
        self.process.stdin.close()

    def measure(self, deadline: float) -> dict[str, Any]:
        self.begin()
        return self.answer(deadline)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x, target {target}x: {'ok' if ratio >= target else 'MISSED'}"


def to_cuda(r: dict[str, Any]) -> str:
    return (
        f"{r['to_cuda']:.1f} GB/s, a pinned copy {r['pinned']:.1f}, .cuda() {r['cuda']:.1f}; "
        f"of pinned {verdict(r['to_cuda'] / r['pinned'], 0.8)}"
    )


def to_cpu(r: dict[str, Any], when: str) -> str:
    ours, theirs, pinned = (r[f"{way} {when}"] for way in ("to_cpu", "cpu", "non_blocking"))
    return (
        f"{ours:.1f} GB/s, .cpu() {theirs:.1f}, PyTorch's pinned route {pinned:.1f}; "
        f"of .cpu() {verdict(ours / theirs, 15)}"
    )


def one_tensor(r: dict[str, Any], way: str) -> str:
    ratios = dict(zip(SIZES, r[way], strict=True))
    met = all(ratio > 1 if size >= 1 << 20 else ratio >= 0.8 for size, ratio in ratios.items())
    listed = " ".join(f"{size >> 10}K {ratio:.2f}x" for size, ratio in ratios.items())
    return f"{listed}; target 0.8x, and 1x from 1024K: {'ok' if met else 'MISSED'}"


def module(r: dict[str, Any], way: str) -> str:
    ours, loose = r[f"module {way}"], r[f"tensors {way}"]
    return f"{ours:.1f} GB/s, its tensors {loose:.1f}; {verdict(ours / loose, 0.9)}"


def large_batches(r: dict[str, Any]) -> str:
    return f"{r['large']:.1f} GB/s; of 39 MB ones {verdict(r['large'] / r['samples'][OURS], 0.7)}"


def save(r: dict[str, Any]) -> str:
    ours, theirs = r["ours"], r["safetensors"]
    return f"{ours:.1f} GB/s, safetensors {r['version']} {theirs:.1f}; {verdict(ours / theirs, 6)}"


def load(results: Results, model: str) -> str:
    found = {way: results[f"load/{model}/{way}"] for way in LOADERS}
    listed = ", ".join(
        f"{way} {r['speed']:.1f}" if "speed" in r else f"{way} {r['error']}"
        for way, r in found.items()
    )
    own = OURS, ITERATED
    peers = [r["speed"] for way, r in found.items() if way not in own and "speed" in r]
    if any("speed" not in found[way] for way in own) or not peers:
        return f"FAILED: {listed}"
    partial = "" if len(peers) == len(found) - 2 else " (INCOMPLETE: not every peer ran)"
    ours, iterated = (found[way]["speed"] for way in own)
    return (
        f"{listed} GB/s; {verdict(ours / max(peers), 1.1)}{partial}; "
        f"iter_tensors of load_file {verdict(iterated / ours, 0.85)}"
    )


def loader(r: dict[str, Any]) -> str:
    best = max(r["pin_memory"], r["pin_memory, prefetch 4"])
    listed = ", ".join(f"{way} {speed:.1f}" for way, speed in r.items())
    return f"{listed} GB/s; of the best pin_memory {verdict(r[OURS] / best, 4)}"


ROWS: dict[str, dict[str, Callable[[dict[str, Any]], str]]] = {
    "sizes": {
        "one tensor up": lambda r: one_tensor(r, "up"),
        "one tensor down": lambda r: one_tensor(r, "down"),
    },
    "up": {"to_cuda": to_cuda},
    "module": {
        "a 3 GB module down": lambda r: module(r, "down"),
        "and up": lambda r: module(r, "up"),
    },
    "save": {"save_file": save},
    "candle": {"the candle example": lambda r: r["text"]},
    "loader": {
        "DataLoader, 64 samples stacked": lambda r: loader(r["samples"]),
        "DataLoader, whole batches cloned": lambda r: loader(r["batches"]),
        "DataLoader, batches of 154 MB": large_batches,
    },
    "down": {
        "to_cpu, first": lambda r: to_cpu(r, "first"),
        "to_cpu, later": lambda r: to_cpu(r, "later"),
    },
}
ORDER = ["sizes", "up", "save", "load", "down", "module", "loader"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join(ORDER), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=240, help="the limit for the whole run")
    parser.add_argument("--folder", help="where the checkpoints are written")
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    arguments = parser.parse_args()
    chosen = arguments.parts.split(",")
    if unknown := set(chosen) - set(ORDER):
        parser.error(f"no part is named {min(unknown)}")
    loads = ["write", *(f"load/{model}/{way}" for model in MODELS for way in LOADERS), "candle"]
    parts = [p for name in ORDER if name in chosen for p in (loads if name == "load" else [name])]

    started = time.monotonic()
    deadline = started + arguments.seconds
    results: Results = {}
    lines = []

    def show(title: str, text: str) -> None:
        lines.append(text)
        print(f"[{time.monotonic() - started:2.0f} s] {title}: {text}", flush=True)

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        workers = {part: Worker(part, folder) for part in parts}
        try:
            ready = {part: worker.answer(deadline) for part, worker in workers.items()}
            print(next((r["about"] for r in ready.values() if "about" in r), "no GPU was opened"))
            for part, worker in workers.items():
                limit = min(deadline, time.monotonic() + (10 if "/" in part else 40))
                result = results[part] = (
                    ready[part] if "error" in ready[part] else worker.measure(limit)
                )
                worker.stop()
                if part == "write" and "error" in result:
                    show("writing the checkpoints", f"FAILED: {result['error']}")
                for title, row in ROWS.get(part, {}).items():
                    show(title, f"FAILED: {result['error']}" if "error" in result else row(result))
                for model, title in MODELS.items():
                    if part == f"load/{model}/{list(LOADERS)[-1]}":
                        show(f"load_file, {title}", load(results, model))
        finally:
            for worker in workers.values():
                worker.stop()
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1))
    return any("FAILED" in line for line in lines)


if __name__ == "__main__":
    sys.exit(main())
