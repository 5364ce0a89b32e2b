"""`load_file` and `save_file`, held against safetensors' own."""

import errno
import json
import os
import resource
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cuda_pinned.torch as cpt
import pytest
import safetensors.torch as reference
import torch
from cuda_pinned import ArgumentError, CheckpointError
from cuda_pinned.torch import _cuda
from gpus import DTYPES, Gpu, all_same, noise, same
from safetensors import safe_open

either_side = pytest.mark.parametrize("device", ["cpu", "cuda:0"])

MODEL = {
    **{str(dtype): noise(7, 3, dtype=dtype) for dtype in DTYPES},
    "scalar": noise(),
    "empty": noise(0, 3),
    "cube": noise(6, 10, 14, dtype=torch.bfloat16),
    "large": noise(1500, 2001),
}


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


def test_thousands_of_small_tensors_load(gpu: Gpu, tmp_path: Path) -> None:
    tensors = {str(i): noise(i % 5 + 1, 3, dtype=DTYPES[i % len(DTYPES)]) for i in range(1100)}
    cpt.save_file(tensors, tmp_path / "many")
    loaded = cpt.load_file(tmp_path / "many", "cuda")
    assert all_same(loaded, tensors)
    assert all(tensor.is_contiguous() and tensor._base is None for tensor in loaded.values())
    # Accelerate takes tensors that share a storage for tied weights.
    assert len({tensor.untyped_storage().data_ptr() for tensor in loaded.values()}) == len(tensors)


def test_a_kept_tensor_holds_no_other_s_memory(torch_cuda, tmp_path):
    cpt.save_file(
        {str(i): torch.ones(16 << 20, dtype=torch.uint8) for i in range(32)}, tmp_path / "m"
    )
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    kept = cpt.load_file(tmp_path / "m", "cuda")["7"]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 2 * kept.nbytes


def test_the_arguments_of_safetensors_are_taken(file):
    assert all_same(cpt.load_file(filename=file, device="cpu", backend="pread"), MODEL)
    with pytest.raises(ArgumentError, match="backend"):
        cpt.load_file(file, backend="magic")


@either_side
@pytest.mark.parametrize("max_bytes", [0, 4000, 1 << 30])
def test_tensors_come_in_file_order_within_a_bound(gpu, tmp_path, monkeypatch, device, max_bytes):
    tensors = {f"{i:02}": noise(5000 if i == 9 else 100 + i) for i in range(40)}
    cpt.save_file(tensors, tmp_path / "m")
    ahead, peaks, empty = [], [], _cuda.empty

    def counted(*arguments):
        tensor = empty(*arguments)
        ahead.append(tensor.nbytes)
        peaks.append(sum(ahead) if len(ahead) > 1 else 0)
        return tensor

    monkeypatch.setattr(_cuda, "empty", counted)
    got = {}
    for name, tensor in cpt.iter_tensors(tmp_path / "m", device, max_bytes=max_bytes):
        assert ahead.pop(0) == tensor.nbytes and same(tensor, tensors[name])
        got[name] = tensor
    assert list(got) == list(tensors) and all_same(got, tensors)
    assert max(peaks) <= max_bytes
    assert device == "cpu" or max(peaks) >= min(max_bytes // 2, 30_000)


def test_an_iterator_checks_at_once_and_lets_go_when_dropped(gpu, file):
    with pytest.raises(CheckpointError, match="no tensor 'nothing'"):
        cpt.iter_tensors(file, "cuda", names=["nothing"])
    part = dict(cpt.iter_tensors(file, "cuda", names=["cube"], slices={"cube": (1, 2, 5)}))
    assert all_same(part, {"cube": MODEL["cube"][:, 2:5]})
    tensors = cpt.iter_tensors(file, "cuda")
    next(tensors)
    assert "cuda-pinned-loa" in thread_names()
    del tensors
    assert "cuda-pinned-loa" not in thread_names()


def thread_names():
    time.sleep(0.05)  # A thread that has been joined is listed a moment longer.
    return subprocess.getoutput(f"cat /proc/{os.getpid()}/task/*/comm").split()


def test_a_load_follows_the_current_stream_and_can_stop_behind_it(gpu, file):
    target, zeroes = gpu.put(torch.ones(1500, 2001)), gpu.put(torch.zeros(1500, 2001))
    with gpu.held_stream(0.3):
        gpu.copy_later(target, zeroes)
        cpt.load_file(file, into={"large": target})
    assert same(target, MODEL["large"])

    def stop(done, total):
        raise KeyboardInterrupt

    with gpu.held_stream(1), pytest.raises(KeyboardInterrupt):
        cpt.load_file(file, into={"large": zeroes}, progress=stop)
    time.sleep(1.2)
    assert not zeroes.any()


def test_a_forked_child_is_refused_an_iterator_and_leaves_it_whole(gpu, file):
    tensors = cpt.iter_tensors(file, "cuda", max_bytes=0)
    got = dict([next(tensors)])
    if (child := os.fork()) == 0:
        try:
            list(tensors)
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert all_same(got | dict(tensors), MODEL)


def test_a_file_that_shrinks_names_its_tensor(gpu, tmp_path):
    cpt.save_file({"a": noise(9), "b": noise(9)}, tmp_path / "m")
    for device in ("cpu", "cuda"):
        tensors = cpt.iter_tensors(shutil.copy(tmp_path / "m", tmp_path / "cut"), device)
        os.truncate(tmp_path / "cut", os.path.getsize(tmp_path / "cut") - 1)
        with pytest.raises(OSError, match='"b"'):
            list(tensors)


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
        ("m-1-of-2.safetensors", '"b" is not in its shard'),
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


def test_nothing_is_saved(tmp_path: Path) -> None:
    cpt.save_file({}, tmp_path / "saved", {})
    assert reference.load_file(tmp_path / "saved") == cpt.load_file(tmp_path / "saved") == {}


@pytest.mark.skipif(
    not hasattr(torch, "float4_e2m1fn_x2"), reason="this PyTorch has no 4-bit dtype"
)
def test_four_bit_values_are_saved(tmp_path):
    bits = noise(3, 4, dtype=torch.uint8)
    cpt.save_file({"a": bits.view(torch.float4_e2m1fn_x2)}, tmp_path / "saved")
    for load in (reference.load_file, cpt.load_file):
        assert same(load(tmp_path / "saved")["a"].view(torch.uint8), bits)
    part = cpt.load_file(tmp_path / "saved", slices={"a": (-1, 1, 2)})["a"]
    assert same(part.view(torch.uint8), bits[:, 1:2])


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


def test_the_same_tensors_and_metadata_give_the_same_bytes(gpu, tmp_path):
    text, files = {key: key * 2 for key in "abcdefgh"}, set()
    for turn in range(4):
        order = list if turn % 2 else reversed
        tensors = {k: gpu.put(t) if (len(k) + turn) % 3 else t for k, t in order(MODEL.items())}
        cpt.save_file(tensors, tmp_path / "m", dict(order(text.items())))
        files.add((tmp_path / "m").read_bytes())
    assert len(files) == 1


def test_a_save_waits_for_the_disk_before_it_replaces_a_file(tmp_path, monkeypatch):
    calls, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("sync"))
    monkeypatch.setattr(os, "replace", lambda *paths: calls.append("rename") or replace(*paths))
    durable = ["sync", "rename", "sync"]
    for name, options, expected in [
        ("m", {}, ["rename"]),
        ("m", {}, durable),
        ("m", {"durable": False}, ["rename"]),
        ("new", {"durable": True}, durable),
    ]:
        cpt.save_file({"a": noise(1)}, tmp_path / name, **options)
        assert calls == expected
        calls.clear()


def test_a_private_file_stays_private_even_where_chmod_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "refused")

    def look(done, total):
        modes.extend(file.stat().st_mode & 0o777 for file in tmp_path.iterdir())

    path, modes = tmp_path / "m", []
    path.touch(0o600)
    monkeypatch.setattr(os, "chmod", refuse)
    cpt.save_file({"a": MODEL["cube"]}, path, progress=look)
    assert modes == [0o600] * 2 and path.stat().st_mode & 0o777 == 0o600
    assert same(reference.load_file(path)["a"], MODEL["cube"])
