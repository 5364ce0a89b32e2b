"""`DataLoader`, with PyTorch's own as the reference."""

import collections
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import pytest
import torch
from cuda_pinned.torch import _blocks
from cuda_pinned.torch._nested import map_tensors
from gpus import Gpu, same
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")


class Samples(data.Dataset[Any]):
    def __init__(self, raises: int = -1, dies: int = -1) -> None:
        self.raises, self.dies = raises, dies

    def __len__(self) -> int:
        return 50

    def __getitem__(self, index: int) -> Any:
        if index == self.raises:
            raise KeyError("no such sample")
        if index == self.dies:
            os._exit(3)
        image = torch.arange(600.0).reshape(20, 30) + index
        rest = (image.numpy()[0].copy(), image.bfloat16().t(), index, str(index))
        return {"image": image, "rest": rest}


class Uneven(data.IterableDataset[Any]):
    """Workers end at different times, with values from their own generators."""

    def __iter__(self) -> Iterator[Any]:
        worker = data.get_worker_info()
        return (torch.rand(5) for _ in range(7 + 20 * (worker.id if worker else 0)))


def ragged(samples: list[Any]) -> Any:
    rows = [sample["image"][: index + 1] for index, sample in enumerate(samples)]
    odd = collections.UserDict(tied=rows[0], turned=rows[-1].t(), empty=rows[0][:0])
    return rows, odd, pack_sequence(rows, enforce_sorted=False)


def both(dataset: Any, block_size: int = 1 << 16, **options: Any) -> tuple[Any, Any]:
    options = {"batch_size": 4, "num_workers": 2, **options}
    seeded = [torch.Generator().manual_seed(1) for _ in range(2)]
    ours = cpt.DataLoader(dataset, block_size=block_size, generator=seeded[0], **options)
    options.pop("multiprocessing_context", None)
    return ours, data.DataLoader(dataset, generator=seeded[1], **options)


def check(gpu: Gpu, ours: Iterable[Any], theirs: Iterable[Any]) -> None:
    got, expected = list(ours), list(theirs)
    cpt.to_cpu([gpu.put(torch.zeros(1))])  # The simulator's tensors do not wait for the stream.
    left: list[torch.Tensor] = []
    right: list[torch.Tensor] = []
    assert repr(map_tensors(left.append, got)) == repr(map_tensors(right.append, expected))
    assert left
    assert all(gpu.holds(a) and same(a, b) for a, b in zip(left, right, strict=True))


@pytest.fixture
def no_detour(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_blocks, "to_cuda", lambda *_: pytest.fail("a batch missed its block"))


OPTIONS: dict[str, dict[str, Any]] = {
    "forked": {"shuffle": True, "multiprocessing_context": "fork"},
    "spawned": {"multiprocessing_context": "spawn", "persistent_workers": True, "num_workers": 1},
    "no workers": {"num_workers": 0, "shuffle": True, "drop_last": True},
    "no batching": {"batch_size": None, "prefetch_factor": 1},
}


@pytest.mark.usefixtures("no_detour")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_the_batches_are_pytorchs(gpu: Gpu, options: dict[str, Any]) -> None:
    ours, theirs = both(Samples(), **options)
    assert len(ours) == len(theirs)
    for _ in range(2):
        check(gpu, ours, theirs)


@pytest.mark.parametrize("block_size", [1, 10_000])
def test_what_does_not_fit_still_arrives(gpu: Gpu, block_size: int) -> None:
    check(gpu, *both(Samples(), block_size))


def test_a_custom_collate_function(gpu: Gpu) -> None:
    check(gpu, *both(Samples(), collate_fn=ragged))


def test_an_iterable_dataset(gpu: Gpu) -> None:
    check(gpu, *both(Uneven()))


def test_other_containers_keep_their_tensors_on_the_cpu(gpu: Gpu) -> None:
    ours, theirs = both([collections.deque([torch.full((9,), n)]) for n in range(80)])
    assert all(same(a[0], b[0]) for a, b in zip(list(ours), theirs, strict=True))


@pytest.mark.usefixtures("no_detour")
@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_epochs_early_loses_no_block(gpu: Gpu, persistent: bool) -> None:
    ours, theirs = both(Samples(), shuffle=True, persistent_workers=persistent)
    memories = []
    for count in (1, 2, 1, 3, 1, None):
        check(gpu, itertools.islice(ours, count), itertools.islice(theirs, count))
        memories.append(ours._blocks.memory)
    assert all(memory is memories[0] for memory in memories)


def test_two_iterators_at_once(gpu: Gpu) -> None:
    ours, theirs = both(Samples(), shuffle=True)
    check(gpu, zip(ours, ours, strict=True), zip(theirs, theirs, strict=True))


def test_a_block_is_not_rewritten_under_its_upload(gpu: Gpu) -> None:
    ours, theirs = both(Samples(), num_workers=1, persistent_workers=True)
    check(gpu, ours, theirs)
    batches = iter(ours)
    with gpu.held_uploads(1.0):
        got = [next(batches), next(batches)]
        time.sleep(0.3)  # The worker goes on, and would take these two blocks if they were free.
        got.extend(batches)
    check(gpu, got, theirs)


def test_a_workers_exception_raises_and_the_epoch_can_go_on(gpu: Gpu) -> None:
    batches = iter(both(Samples(raises=1))[0])
    with pytest.raises(KeyError, match="no such sample"):
        next(batches)
    check(gpu, batches, list(both(Samples())[1])[1:])


def test_a_workers_death_raises(gpu: Gpu) -> None:
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(both(Samples(dies=9), num_workers=1)[0])


@pytest.mark.parametrize("options", [{"device": "cpu"}, {"block_size": 0}])
def test_bad_arguments_are_refused(gpu: Gpu, options: dict[str, Any]) -> None:
    with pytest.raises(cuda_pinned.ArgumentError, match=next(iter(options))):
        cpt.DataLoader(Samples(), **options)
