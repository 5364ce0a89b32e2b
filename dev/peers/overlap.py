#!/usr/bin/env python3
"""Measures the Python package's async moves beside PyTorch and diffusers.

A Llama with 7 GB of random bf16 weights runs with its layers streamed from the host, on a short
prompt and on a long one, and its weights are copied into pinned memory. Every result is compared
with the plain model's, outside the timing. A time runs until the GPU has finished. Each figure is
a median, with the distance between the quartiles as a share of it.

Each part has a process of its own, and one is timed at a time. GPU memory is what PyTorch has
reserved at most with the short prompt; unpacking borrows up to 256 MiB more. It needs transformers,
accelerate and diffusers, 60 GB of memory and 60 GB on the GPU.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from package import Results, Worker, verdict

PARTS = {
    "whole": "the whole model on the GPU",
    "ours": "stream_layers.py",
    "hand": "a prefetch written by hand",
    "down": "7 GB into pinned memory",
    "diffusers": "diffusers' group offloading",
}
RIVALS = ("hand", "diffusers")


def summary(seconds: list[float]) -> dict[str, Any]:
    low, median, high = statistics.quantiles(seconds, method="inclusive")
    return {"median": median, "spread": (high - low) / median, "seconds": seconds}


def duration(one: dict[str, Any]) -> str:
    return f"{one['median'] * 1e3:.1f} ms (spread {one['spread']:.1%})"


def describe(r: dict[str, Any]) -> str:
    def speed(name: str) -> str:
        return f"{r['bytes'] / r[name]['median'] / 1e9:.1f} GB/s in {duration(r[name])}"

    if "first" in r:
        ways = ("to_cpu", "non_blocking")
        first = {way: r["bytes"] / r["first"][way] / 1e9 for way in ways}
        listed = "; ".join(f"{way} {speed(way)}, first {first[way]:.1f} GB/s" for way in ways)
        return f"{listed}; one pinned copy {speed('copy')}; the pool has {r['pinned'] / 1e9:.2f} GB"
    text = f"short {duration(r['short'])}, long {duration(r['long'])}; GPU {r['gpu'] / 1e9:.2f} GB"
    if "copy" in r:
        return f"{text}; a pinned copy of its layers {speed('copy')}"
    return f"{text}, pinned {r['pinned'] / 1e9:.2f} GB{r.get('settings', '')}"


def at_most(ratio: float, target: float) -> str:
    return f"{ratio:.3f}, target at most {target}: {'ok' if ratio <= target else 'MISSED'}"


def targets(good: Results) -> list[str]:
    """A line for each target whose parts have run."""
    lines, ours = [], good.get("ours")
    if ours and (rivals := [good[part] for part in RIVALS if part in good]):
        partial = "" if len(rivals) == len(RIVALS) else " (INCOMPLETE: not every rival ran)"
        fastest = min(rival["short"]["median"] for rival in rivals)
        least = min(rival["pinned"] for rival in rivals)
        lines += [
            f"short, of the best rival: {verdict(fastest / ours['short']['median'], 1.2)}{partial}",
            f"pinned bytes, of the rivals' least: {at_most(ours['pinned'] / least, 0.75)}; "
            f"of the layers' own size {ours['pinned'] / ours['bytes']:.3f}",
        ]
    if ours and (whole := good.get("whole")):
        ratio = ours["long"]["median"] / whole["long"]["median"]
        lines.append(f"long, of the whole model's time: {at_most(ratio, 1.12)}")
    if down := good.get("down"):
        warm = down["non_blocking"]["median"] / down["to_cpu"]["median"]
        first = down["first"]["non_blocking"] / down["first"]["to_cpu"]
        lines.append(f"to_cpu, of PyTorch's: warm {verdict(warm, 0.95)}; first {verdict(first, 5)}")
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default=",".join(PARTS), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=120, help="the limit for the whole run")
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    arguments = parser.parse_args()
    chosen = arguments.parts.split(",")
    if unknown := set(chosen) - set(PARTS):
        parser.error(f"no part is named {min(unknown)}")

    started = time.monotonic()
    deadline = started + arguments.seconds
    results: Results = {}

    def show(text: str) -> None:
        print(f"[{time.monotonic() - started:2.0f} s] {text}", flush=True)

    workers = {part: Worker(part, "", "overlap_worker.py") for part in PARTS if part in chosen}
    try:
        # One that never gets ready must leave the others time to be measured.
        ready = {
            part: one.answer(deadline - arguments.seconds / 3) for part, one in workers.items()
        }
        show(next((r["about"] for r in ready.values() if "about" in r), "no GPU was opened"))
        for part, worker in workers.items():
            if "error" in ready[part]:
                worker.stop()
        for part, worker in workers.items():
            limit = min(deadline, time.monotonic() + 30)
            found = ready[part] if "error" in ready[part] else worker.measure(limit)
            worker.stop()
            r = results[part] = {k: summary(v) if type(v) is list else v for k, v in found.items()}
            show(f"{PARTS[part]}: " + (f"FAILED: {r['error']}" if "error" in r else describe(r)))
            if arguments.output:
                arguments.output.write_text(json.dumps(results, indent=1))
    finally:
        for worker in workers.values():
            worker.stop()
    good = {part: r for part, r in results.items() if "error" not in r}
    for line in targets(good):
        show(line)
    return len(good) < len(results)


if __name__ == "__main__":
    sys.exit(main())
