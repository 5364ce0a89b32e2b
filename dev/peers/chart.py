#!/usr/bin/env python3
"""Draws the results of dev/peers/peers.py as an SVG bar chart, and prints them as Markdown."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

Record = dict[str, Any]

COLUMNS, PANEL_WIDTH, MARGIN = 3, 290, 16
LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 84, 136, 20
# The chart brings its own ground, since a page's theme need not be the browser's.
STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-weight: 600; font-size: 13px }
.note { font-size: 11px; fill: #59636e }
.ground { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #0969da }
.peer { fill: #9aa4af }
line { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .note { fill: #9198a1 }
  .ground { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 }
  .peer { fill: #656c76 }
  line { stroke: #e6edf3 }
}
"""


def number(value: float) -> str:
    """Three significant digits, with no exponent."""
    value = float(f"{value:.3g}") if abs(value) < 1000 else value
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:.{max(decimals, 0)}f}"


def best(job: Record, library: str) -> Record | None:
    """The ways are listed best first."""
    return next((w for w in job["ways"] if w["library"] == library and "median" in w), None)


def text(x: float, y: float, words: str, style: str = "label") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" class="{style}">{escape(words)}</text>'


def panel(job: Record, libraries: list[str], x: int, y: int) -> list[str]:
    better = "more" if job["higher_is_better"] else "less"
    parts = [text(x, y + 14, job["title"], "title")]
    parts.append(text(x, y + 29, f"{job['unit']}, {better} is better", "note"))
    ways = [best(job, library) for library in libraries]
    scale = BAR_WIDTH / (max((way["high"] for way in ways if way), default=0) or 1)
    left = x + LABEL_WIDTH
    for row, (library, way) in enumerate(zip(libraries, ways, strict=True)):
        top = y + 37 + row * ROW_HEIGHT
        parts.append(text(x, top + 11, library))
        if way is None:
            parts.append(text(left, top + 11, "no figure", "note"))
            continue
        style = "ours" if library == "cuda-pinned" else "peer"
        width = max(way["median"] * scale, 1)
        low, high = (left + way[end] * scale for end in ("low", "high"))
        parts += [
            f'<rect x="{left}" y="{top}" width="{width:.1f}" height="14" class="{style}"/>',
            f'<line x1="{low:.1f}" x2="{high:.1f}" y1="{top + 7}" y2="{top + 7}"/>',
            text(high + 6, top + 11, number(way["median"])),
        ]
    return parts


def chart(results: Record) -> str:
    jobs, libraries = results["jobs"], list(results["libraries"])
    panel_height = 52 + len(libraries) * ROW_HEIGHT
    width = 2 * MARGIN + COLUMNS * PANEL_WIDTH
    height = 2 * MARGIN + math.ceil(len(jobs) / COLUMNS) * panel_height + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" role="img">',
        f"<title>{escape(', '.join(libraries))} on the same work</title>",
        f"<style>{STYLE}</style>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" class="ground"/>',
    ]
    for index, job in enumerate(jobs):
        row, column = divmod(index, COLUMNS)
        parts += panel(job, libraries, MARGIN + column * PANEL_WIDTH, MARGIN + row * panel_height)
    key = "A bar is the median of a library's best way. Its line spans all the turns."
    return "\n".join([*parts, text(MARGIN, height - MARGIN, key, "note"), "</svg>\n"])


def table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def figure(way: Record | None) -> str:
    if way is None or "median" not in way:
        return "failed" if way and "error" in way else "no figure"
    if way["turns"] == 1:
        return number(way["median"])
    return f"{number(way['median'])} ({number(way['low'])}-{number(way['high'])})"


def lead(job: Record) -> list[str]:
    """How many times better cuda-pinned is than the best of the others, and what that one is."""
    ours = best(job, "cuda-pinned")
    peers = [way for way in job["ways"] if way["library"] != "cuda-pinned" and "median" in way]
    if not ours or not peers:
        return ["", ""]
    power = 1 if job["higher_is_better"] else -1
    rival = max(peers, key=lambda way: power * way["median"])
    ratio = (ours["median"] / rival["median"]) ** power
    return [f"{number(ratio)}x", f"{rival['library']}: {rival['way']}"]


def markdown(results: Record) -> str:
    jobs, libraries = results["jobs"], list(results["libraries"])
    summary, every = [], []
    for job in jobs:
        figures = [figure(best(job, library)) for library in libraries]
        summary.append([job["title"], job["unit"], *figures, *lead(job)])
        for way in sorted(job["ways"], key=lambda way: libraries.index(way["library"])):
            mark = "**" if way is best(job, way["library"]) else ""
            name = mark + way["way"] + mark
            every.append([job["title"], way["library"], name, figure(way), job["unit"]])
    versions = "; ".join(f"{library} {about}" for library, about in results["libraries"].items())
    return "\n\n".join(
        [
            f"{versions}; {results['cpus']} CPUs.",
            table(["Work", "Unit", *libraries, "Lead", "The best rival"], summary),
            "Each figure is the median of a library's best way, with its lowest and highest turn.\n"
            "PyTorch's and CuPy's include Python's calls, which show in the warm get and in loops.",
            "<details><summary>Every way that was tried, with the best in bold</summary>",
            table(["Work", "Library", "Way", "Figure", "Unit"], every),
            "</details>",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to read")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    options = parser.parse_args()
    results = json.loads(options.results.read_text(encoding="utf-8"))
    options.chart.write_text(chart(results), encoding="utf-8")
    print(markdown(results))


if __name__ == "__main__":
    main()
