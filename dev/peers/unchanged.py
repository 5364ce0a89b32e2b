#!/usr/bin/env python3
"""Measures unchanged PyTorch programs with and without the preloaded library.

Each runs in a process of its own, which has started CUDA before it is timed. Loads are timed
once, with files in the page cache; other figures are the best of two or more turns.
Results are compared with their source. It needs transformers, accelerate, diffusers and
torch_memory_saver, and 9 GB of disk.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from package import Worker, verdict

LAUNCHERS = {"plain": [], "ours": [sys.executable, "-m", "cuda_pinned.run"]}
# For each part its processes, and each figure's target: of a pinned copy, or else of the plain run.
PARTS: dict[str, tuple[int, dict[str, float]]] = {
    "passed_on": (3, {"small": 0.97, "pinned, 1 MiB": 0.97, "pinned": 0.97}),
    "model": (
        1,
        {
            "from_pretrained": 0.45,
            "model.cuda()": 0.65,
            "torch.load": 0.65,
            "torch.load, new memory": 0.65,
            "model.cpu()": 0.45,
            "Accelerate": 3.5,
        },
    ),
    "diffusers": (1, {"diffusers": 7}),
    "saver": (1, {"pause": 4.5, "resume": 3}),
    "loop": (8, {"up": 1, "down": 1}),
    "busy": (1, {"up": 0.9, "down": 0.9}),
}
OF_PINNED = (
    "from_pretrained",
    "model.cuda()",
    "torch.load",
    "torch.load, new memory",
    "model.cpu()",
)


def together(workers: list[Worker], deadline: float) -> dict[str, Any]:
    """The sums of their figures."""
    for worker in workers:
        worker.begin()
    answers = [worker.answer(deadline) for worker in workers]
    for worker in workers:
        worker.stop()
    if failed := next((answer for answer in answers if "error" in answer), None):
        return failed
    return {name: [sum(one[name][i] for one in answers) for i in range(3)] for name in answers[0]}


def in_turns(crews: list[list[Worker]], deadline: float) -> list[dict[str, Any]]:
    """The best of each crew, whose processes run one at a time and alternate with the other's.

    A small copy's time can differ by a fifth from one process to the next.
    """
    rounds = [[together([one], deadline) for one in pair] for pair in zip(*crews, strict=True)]

    def best(answers: Sequence[dict[str, Any]]) -> dict[str, Any]:
        if failed := next((answer for answer in answers if "error" in answer), None):
            return failed
        turns = {name: [one[name] for one in answers] for name in answers[0]}
        return {name: [*max(its)[:2], min(one[2] for one in its)] for name, its in turns.items()}

    return [best(answers) for answers in zip(*rounds, strict=True)]


def describe(figures: list[float]) -> str:
    best, cpu, worst = figures
    return f"{best:.3g} GB/s (worst {worst:.3g}) and {cpu:.2f} CPU s"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=200, help="the limit for the whole run")
    parser.add_argument("--output", type=Path, help="a file for the figures, as JSON")
    arguments = parser.parse_args()
    deadline, failed = time.monotonic() + arguments.seconds, False
    results: dict[str, list[dict[str, Any]]] = {}
    with tempfile.TemporaryDirectory() as folder:

        def start(part: str, way: str) -> Worker:
            return Worker(part, folder, "unchanged_worker.py", LAUNCHERS[way])

        writer = start("write", "ours")
        crews = {
            part: [[start(part, way) for _ in range(count)] for way in LAUNCHERS]
            for part, (count, _) in PARTS.items()
        }
        everyone = [writer, *(one for pair in crews.values() for crew in pair for one in crew)]
        try:
            ready = [worker.answer(deadline) for worker in everyone]
            print(ready[0].get("about", "no GPU was opened"))
            together([writer], deadline)
            for part, (_, targets) in PARTS.items():
                plain, ours = results[part] = (
                    in_turns(crews[part], deadline)
                    if part == "passed_on"
                    else [together(crew, deadline) for crew in crews[part]]
                )
                if error := plain.get("error") or ours.get("error"):
                    print(f"{part}: FAILED: {error}", flush=True)
                    failed = True
                    continue
                for name, target in targets.items():
                    base = results["passed_on"][0]["pinned"] if name in OF_PINNED else plain[name]
                    print(
                        f"{part}, {name}: {describe(ours[name])}, plain {describe(plain[name])}; "
                        f"of {'pinned' if name in OF_PINNED else 'plain'} "
                        f"{verdict(ours[name][0] / base[0], target)}",
                        flush=True,
                    )
        finally:
            for worker in everyone:
                worker.stop()
    if arguments.output:
        arguments.output.write_text(json.dumps(results, indent=1))
    return failed


if __name__ == "__main__":
    sys.exit(main())
