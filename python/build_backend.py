"""maturin's build, with the preloaded library added to the sdist, and to wheels on Linux."""

import argparse
import copy
import io
import json
import re
import shutil
import subprocess
import sys
import tarfile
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


def build_sdist(folder: str, settings: dict[str, Any] | None = None) -> Any:
    """maturin packs only the crates that the module depends on, and leaves this file behind when it
    moves pyproject.toml to the top."""
    name = maturin.build_sdist(folder, settings)
    path, top = Path(folder, name), name.removesuffix(".tar.gz")
    with tarfile.open(path) as archive:
        entries = {entry.name: entry for entry in archive}
        readers = {file: archive.extractfile(entry) for file, entry in entries.items()}
        contents = {file: reader.read() for file, reader in readers.items() if reader}

    workspace = f"{top}/Cargo.toml"
    contents[workspace], count = re.subn(
        rb"(?m)^members = \[", rb'\g<0>"preload", ', contents[workspace]
    )
    if count != 1:
        raise RuntimeError(f"cannot add preload/ to {name}: {workspace} has no list of members")
    contents[f"{top}/build_backend.py"] = Path(__file__).read_bytes()
    # In an unpacked sdist, this file is at the top already.
    root = _HERE if (_HERE / "preload").is_dir() else _HERE.parent
    crate = root / "preload"
    for source in (crate / "Cargo.toml", crate / "build.rs", *sorted(crate.glob("src/**/*.rs"))):
        contents[f"{top}/{source.relative_to(root).as_posix()}"] = source.read_bytes()

    with tarfile.open(path, "w:gz") as archive:
        for file, content in contents.items():
            entry = copy.copy(entries.get(file, entries[workspace]))
            entry.name, entry.size = file, len(content)
            archive.addfile(entry, io.BytesIO(content))
    return name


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
