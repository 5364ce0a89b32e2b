"""`load_file` and `save_file`, held against safetensors' own."""

import json
import os
import resource
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cuda_pinned.torch as cpt
import pytest
import safetensors.torch as reference
import torch
from cuda_pinned import ArgumentError, CheckpointError
from gpus import DTYPES, Gpu, noise, same
from safetensors import safe_open
from torch import Tensor

either_side = pytest.mark.parametrize("device", ["cpu", "cuda:0"])

MODEL = {
    **{str(dtype): noise(7, 3, dtype=dtype) for dtype in DTYPES},
    "scalar": noise(),
    "empty": noise(0, 3),
    "cube": noise(6, 10, 14, dtype=torch.bfloat16),
    "large": noise(1500, 2001),
}


def all_same(left: Mapping[str, Tensor], right: Mapping[str, Tensor]) -> bool:
    return left.keys() == right.keys() and all(same(left[name], right[name]) for name in left)


@pytest.fixture(scope="module")
def file(tmp_path_factory: pytest.TempPathFactory) -> Path:
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    reference.save_file(MODEL, path)
    return path


def shard(folder: Path, **weight_map: str) -> Path:
    """Two shards with `a` and `b`, and an index if there is a `weight_map`."""
    for number, name in enumerate("ab", 1):
        reference.save_file(
            {name: torch.full([3], number)}, folder / f"m-{number}-of-2.safetensors"
        )
    index = folder / "m.safetensors.index.json"
    if weight_map:
        index.write_text(json.dumps({"weight_map": weight_map}))
    return index


@either_side
@pytest.mark.parametrize("direct_io", [False, True])
def test_a_file_loads_whole(gpu: Gpu, file: Path, device: str, direct_io: bool) -> None:
    reports: list[tuple[int, int]] = []
    loaded = cpt.load_file(file, device, direct_io=direct_io, progress=lambda *r: reports.append(r))
    assert all_same(loaded, MODEL)
    assert {gpu.holds(tensor) for tensor in loaded.values()} == {device != "cpu"}
    assert reports[-1] == (sum(tensor.nbytes for tensor in MODEL.values()),) * 2


def test_a_real_model_loads_as_safetensors_loads_it(gpu: Gpu) -> None:
    folder = os.environ.get("CUDA_PINNED_TEST_MODEL")
    if not folder:
        pytest.skip("CUDA_PINNED_TEST_MODEL names no folder with a model")
    files = Path(folder).glob("*.safetensors")
    expected = {name: t for file in files for name, t in reference.load_file(file).items()}
    assert all_same(cpt.load_file(folder, "cuda"), expected)


def test_thousands_of_small_tensors_load(gpu: Gpu, tmp_path: Path) -> None:
    tensors = {str(i): noise(i % 5 + 1, 3, dtype=DTYPES[i % len(DTYPES)]) for i in range(1100)}
    cpt.save_file(tensors, tmp_path / "many")
    loaded = cpt.load_file(tmp_path / "many", "cuda")
    assert all_same(loaded, tensors)
    assert all(tensor.is_contiguous() and tensor._base is None for tensor in loaded.values())


@either_side
@pytest.mark.parametrize("part", [(0, 2, 5), (1, 3, 4), (2, 7, 14), (-1, 0, 14), (1, 4, 4)])
def test_a_slice_of_a_chosen_tensor_loads(
    gpu: Gpu, file: Path, device: str, part: tuple[int, int, int]
) -> None:
    loaded = cpt.load_file(file, device, names=["cube", "scalar"], slices={"cube": part})
    dim, start, stop = part
    cube = MODEL["cube"].narrow(dim, start, stop - start)
    assert all_same(loaded, {"cube": cube, "scalar": MODEL["scalar"]})


def test_tensors_are_filled_in_place(gpu: Gpu, file: Path, has_gpu: bool) -> None:
    into = {"large": gpu.put(torch.zeros(1500, 1000)), "scalar": torch.zeros(())}
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    loaded = cpt.load_file(file, into=into, slices={"large": (1, 1001, 2001)})
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert all(loaded[name] is into[name] for name in into)
    assert all_same(into, {"large": MODEL["large"][:, 1001:], "scalar": MODEL["scalar"]})


@pytest.mark.parametrize(
    ("into", "slices", "error", "cause"),
    [
        ({"nothing": torch.zeros(1)}, {}, CheckpointError, "no tensor 'nothing'"),
        ({"large": torch.zeros(1)}, {}, ArgumentError, r"\[1500, 2001\]"),
        ({"torch.int32": torch.zeros(7, 3)}, {}, ArgumentError, "destination is torch.float32"),
        ({"torch.float32": torch.zeros(3, 7).T}, {}, ArgumentError, "not contiguous"),
        ({}, {"scalar": (0, 0, 1)}, ArgumentError, "no slice"),
        ({"empty": torch.zeros(0, 3)}, {"empty": (1, 2, 4)}, ArgumentError, "no slice"),
    ],
)
def test_a_bad_request_fills_nothing(
    file: Path, into: Any, slices: Any, error: type[Exception], cause: str
) -> None:
    scalar = torch.zeros(())
    with pytest.raises(error, match=cause):
        cpt.load_file(file, into={"scalar": scalar, **into}, slices=slices)
    assert scalar.view(torch.int32) == 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:20], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data + b"??", "2 bytes after"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: (10**8 + 1).to_bytes(8, "little") + data[8:], "limit of 100000000"),
        (lambda data: data.replace(b'"shape":[4]', b'"shape":[5]'), "header is not valid"),
    ],
)
def test_a_damaged_file_is_named(
    tmp_path: Path, damage: Callable[[bytes], bytes], cause: str
) -> None:
    (tmp_path / "bad").write_bytes(damage(reference.save({"a": torch.ones(4)})))
    with pytest.raises(CheckpointError, match=f"bad: .*{cause}"):
        cpt.load_file(tmp_path / "bad")


def test_a_missing_file_is_an_os_error(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="absent"):
        cpt.load_file(tmp_path / "absent")


def test_shards_load_from_a_folder_or_an_index(gpu: Gpu, tmp_path: Path) -> None:
    expected = {"a": torch.full([3], 1), "b": torch.full([3], 2)}
    shard(tmp_path)
    assert all_same(cpt.load_file(tmp_path, "cuda"), expected)
    index = shard(tmp_path, a="m-1-of-2.safetensors", b="m-2-of-2.safetensors")
    reference.save_file({"stray": torch.ones(1)}, tmp_path / "other.safetensors")
    assert all_same(cpt.load_file(tmp_path, "cuda"), expected)
    assert all_same(cpt.load_file(index, "cuda"), expected)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("m-3-of-2.safetensors", "is missing"),
        ("m-1-of-2.safetensors", "'b' is not in its shard"),
        ("../m-2-of-2.safetensors", "leaves its folder"),
        ("{folder}/m-2-of-2.safetensors", "leaves its folder"),
    ],
)
def test_a_bad_index_is_named(tmp_path: Path, name: str, cause: str) -> None:
    shard(tmp_path, a="m-1-of-2.safetensors", b=name.format(folder=tmp_path))
    with pytest.raises(CheckpointError, match=cause):
        cpt.load_file(tmp_path)


def test_a_missing_shard_is_noticed_without_an_index(tmp_path: Path) -> None:
    shard(tmp_path)
    (tmp_path / "m-2-of-2.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"m-2-of-2\.safetensors is missing"):
        cpt.load_file(tmp_path)


@pytest.mark.parametrize("on_gpu", [range(0), range(0, 99, 2), range(99)], ids=str)
def test_safetensors_reads_what_is_saved(gpu: Gpu, tmp_path: Path, on_gpu: range) -> None:
    tensors = {k: gpu.put(t) if i in on_gpu else t for i, (k, t) in enumerate(MODEL.items())}
    tensors |= {"tied": tensors["cube"], "strided": tensors["cube"][:, ::3].transpose(0, 2)}
    cpt.save_file(tensors, tmp_path / "saved", {"step": "7"}, durable=not on_gpu)
    assert all_same(reference.load_file(tmp_path / "saved"), tensors)
    with safe_open(tmp_path / "saved", "pt") as saved:
        assert saved.metadata() == {"step": "7"}
    assert os.listdir(tmp_path) == ["saved"]


def test_nothing_and_four_bit_values_are_saved(tmp_path: Path) -> None:
    cpt.save_file({}, tmp_path / "saved", {})
    assert reference.load_file(tmp_path / "saved") == cpt.load_file(tmp_path / "saved") == {}
    bits = noise(3, 4, dtype=torch.uint8)
    cpt.save_file({"a": bits.view(torch.float4_e2m1fn_x2)}, tmp_path / "saved")
    for load in (reference.load_file, cpt.load_file):
        assert same(load(tmp_path / "saved")["a"].view(torch.uint8), bits)


@either_side
def test_a_failed_save_keeps_the_old_file(gpu: Gpu, tmp_path: Path, device: str) -> None:
    path = tmp_path / "saved"
    path.write_bytes(b"old")
    path.chmod(0o640)
    tensors = {"a": MODEL["large"] if device == "cpu" else gpu.put(MODEL["large"])}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            cpt.save_file(tensors, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ArgumentError, match="cannot hold"):
        cpt.save_file({"a": torch.zeros(1, dtype=torch.complex128)}, path)
    assert (os.listdir(tmp_path), path.read_bytes()) == (["saved"], b"old")
    cpt.save_file(tensors, path)
    assert path.stat().st_mode & 0o777 == 0o640
