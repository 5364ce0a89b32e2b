"""Finding the files of a checkpoint, and the tensors in them."""

import json
import os
from pathlib import Path, PurePath
from typing import TypeAlias

from cuda_pinned._errors import CheckpointError
from cuda_pinned._native import Shard

Entry: TypeAlias = tuple[Shard, str, list[int], int]
"""A tensor's file, its dtype as the format spells it, its shape, and its offset."""

_INDEX_LIMIT = 100_000_000


def read_entries(path: str | os.PathLike[str]) -> dict[str, Entry]:
    """The tensors of a file, an index or a folder, in the order in which they lie."""
    path = Path(path)
    if not path.is_dir():
        return _of_index(path) if path.suffix == ".json" else _of_file(path)
    indexes = sorted(path.glob("*.safetensors.index.json"))
    if len(indexes) > 1:
        raise CheckpointError(f"{path} has several indexes; name one of {list(map(str, indexes))}")
    return _of_index(indexes[0]) if indexes else _of_folder(path)


def _of_file(path: Path) -> dict[str, Entry]:
    shard = Shard(str(path))
    return {name: (shard, dtype, shape, offset) for name, dtype, shape, offset in shard.entries()}


def _of_folder(folder: Path) -> dict[str, Entry]:
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise CheckpointError(f"{folder} has no .safetensors file")
    entries: dict[str, Entry] = {}
    for file in files:
        _require_siblings(file)
        more = _of_file(file)
        if twice := entries.keys() & more.keys():
            raise CheckpointError(f"{min(twice)!r} is in {file} and in another file of its folder")
        entries |= more
    return entries


def _require_siblings(file: Path) -> None:
    """Without an index, a name like `model-00001-of-00003` is all that tells of other shards."""
    first, of, count = file.stem.rpartition("-of-")
    stem, dash, number = first.rpartition("-")
    if not (of and dash and count.isdecimal() and number.isdecimal()):
        return

    def sibling(index: int) -> Path:
        return file.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{file.suffix}")

    # Some models count from 0, and then may or may not reach `count`.
    for index in range(1, int(count) + (not sibling(0).exists())):
        if not sibling(index).exists():
            raise CheckpointError(f"the shard {sibling(index)} is missing")


def _of_index(index: Path) -> dict[str, Entry]:
    files = _weight_map(index)
    entries: dict[str, Entry] = {}
    for file in sorted(set(files.values())):
        # Links are followed, since a hub's cache is made of them.
        if PurePath(file).anchor or ".." in PurePath(file).parts or "\0" in file:
            raise CheckpointError(f"{index}: the shard name {file!r} leaves its folder")
        try:
            found = _of_file(index.parent / file)
        except FileNotFoundError:
            raise CheckpointError(f"{index}: the shard {file!r} is missing") from None
        entries |= {name: entry for name, entry in found.items() if files.get(name) == file}
    if absent := files.keys() - entries.keys():
        name = min(absent)
        raise CheckpointError(f"{index}: {name!r} is not in its shard {files[name]!r}")
    return entries


def _weight_map(index: Path) -> dict[str, str]:
    if index.stat().st_size > _INDEX_LIMIT or not index.is_file():
        raise CheckpointError(f"{index}: an index is a file of at most {_INDEX_LIMIT} bytes")
    text = index.read_bytes()
    if text.startswith(b"version "):
        raise CheckpointError(
            f"{index}: it is a Git LFS pointer; run `git lfs pull` to get the file"
        )
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{index}: it is not valid JSON: {error}") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise CheckpointError(f"{index}: it has no weight_map from tensors to file names")
    return files
