"""maturin's build, with the preloaded library added to the package on Linux."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin  # type: ignore[import-not-found, import-untyped, unused-ignore]

_HERE = Path(__file__).parent


def __getattr__(hook: str) -> Any:
    return getattr(maturin, hook)


def _add_preload(settings: dict[str, Any] | None) -> None:
    if sys.platform != "linux":
        return
    # The options that must hold for both builds.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--profile", default="release")
    parser.add_argument("--target")
    parser.add_argument("--locked", action="store_true")
    options, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))
    command = ["cargo", "build", "--package", "cuda-pinned-preload", "--profile", options.profile]
    command += ["--message-format=json-render-diagnostics"]
    command += ["--target", options.target] if options.target else []
    command += ["--locked"] if options.locked else []
    built = subprocess.run(command, cwd=_HERE, check=True, stdout=subprocess.PIPE)
    for message in map(json.loads, built.stdout.splitlines()):
        if message.get("target", {}).get("name") == "cuda_pinned_preload":
            shutil.copy(message["filenames"][0], _HERE / "cuda_pinned")


def build_wheel(
    folder: str, settings: dict[str, Any] | None = None, metadata: str | None = None
) -> Any:
    _add_preload(settings)
    return maturin.build_wheel(folder, settings, metadata)


def build_editable(
    folder: str, settings: dict[str, Any] | None = None, metadata: str | None = None
) -> Any:
    _add_preload(settings)
    return maturin.build_editable(folder, settings, metadata)
