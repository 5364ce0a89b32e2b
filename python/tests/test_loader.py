"""`DataLoader`, with PyTorch's own as the reference."""

import collections
import copy
import gc
import itertools
import os
import pickle
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import pytest
import torch
from cuda_pinned.torch import _blocks
from cuda_pinned.torch._nested import map_tensors
from gpus import Gpu, same
from test_move import Clips, Record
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
            # If it dies while it hands over a descriptor, PyTorch raises twice, and once too late.
            time.sleep(1)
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


def both(dataset: Any, block_size: int | None = None, **options: Any) -> tuple[Any, Any]:
    options = {"batch_size": 4, "num_workers": 2, **options}
    seeded = [torch.Generator().manual_seed(1) for _ in range(2)]
    ours = cpt.DataLoader(dataset, block_size=block_size, generator=seeded[0], **options)
    options.pop("multiprocessing_context", None)
    return ours, data.DataLoader(dataset, generator=seeded[1], **options)


def check(gpu: Gpu, ours: Iterable[Any], theirs: Iterable[Any]) -> None:
    got, expected = list(ours), list(theirs)
    gpu.catch_up()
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
    with pytest.warns(RuntimeWarning, match="block_size"):
        check(gpu, *both(Samples(), block_size))


def shared_bytes(loader):
    blocks = (block for spare in loader._spare.values() for block in spare.slots.blocks)
    return [len(memoryview(block)) for block in blocks if block]


@pytest.mark.usefixtures("no_detour")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_blocks_grow_with_the_batches_and_serve_the_next_epoch(gpu, context):
    rows = [torch.full([length], length) for length in (9, 900, 5, 90_000, 1000, 100_000, 7) * 3]
    ours, theirs = both(rows, batch_size=None, num_workers=1, multiprocessing_context=context)
    for _ in range(2):
        check(gpu, ours, theirs)
        assert 800_000 <= max(shared_bytes(ours)) < 1_600_000


def test_small_batches_and_finished_iterators_pin_little(gpu):
    loader, finished = both(Samples(), num_workers=4)[0], []
    for _ in range(3):
        finished.append(iter(loader))
        assert len(list(finished[-1])) == 13
        assert finished[-1]._blocks is None and next(finished[-1], None) is None
    assert 0 < sum(shared_bytes(loader)) <= 16 * 20_000


def test_a_custom_collate_function(gpu: Gpu) -> None:
    check(gpu, *both(Samples(), collate_fn=ragged))


def test_an_iterable_dataset(gpu: Gpu) -> None:
    check(gpu, *both(Uneven()))


class Own:
    def __init__(self, samples):
        self.image, self.calls = samples[0]["image"], []

    def pin_memory(self):
        self.calls.append("pin_memory")
        return self

    def to(self, device):
        self.calls.append(str(device))
        return self


def assorted(samples):
    image = samples[0]["image"]
    return Clips([Record(image, []), collections.deque([image + 1]), Own(samples)], 16_000)


@pytest.mark.parametrize("workers", [0, 1])
def test_other_containers_arrive_and_objects_are_asked_to_move(gpu, workers):
    loader = both(Samples(), collate_fn=assorted, num_workers=workers, pin_memory=True)[0]
    batch = next(iter(loader))
    record, (image,), own = batch
    assert batch.rate == 16_000 and gpu.holds(record.x) and gpu.holds(image)
    assert own.calls == ["pin_memory", "cuda:0"]


@pytest.mark.parametrize("persistent", [False, True])
def test_a_used_loader_can_be_copied_and_pickled(gpu, persistent):
    ours = cpt.DataLoader(Samples(), 4, num_workers=1, persistent_workers=persistent)
    theirs = data.DataLoader(Samples(), 4)
    check(gpu, ours, theirs)
    for twin in (copy.copy(ours), copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        check(gpu, twin, theirs)


def test_no_worker_frees_its_parent_s_batch(gpu, tmp_path):
    training = both(Samples())[0]
    peeked = next(iter(both(Samples())[0]))["image"]
    weakref.finalize(peeked.untyped_storage(), lambda: (tmp_path / str(os.getpid())).touch())
    del peeked
    gc.collect()
    time.sleep(0.5)
    list(training)
    assert os.listdir(tmp_path) == [str(os.getpid())]


@pytest.mark.usefixtures("no_detour")
@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_epochs_early_loses_no_block(gpu: Gpu, persistent: bool) -> None:
    ours, theirs = both(Samples(), shuffle=True, persistent_workers=persistent)
    memories = []
    for count in (1, 2, 1, 3, 1, None):
        check(gpu, itertools.islice(ours, count), itertools.islice(theirs, count))
        memories.append(ours._iterator._blocks if persistent else next(iter(ours._spare.values())))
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


def test_the_current_stream_waits_for_a_batch(gpu):
    ours, theirs = both(Samples(), num_workers=1, persistent_workers=True)
    check(gpu, ours, theirs)
    batches = iter(ours)
    next(batches)
    with gpu.held_uploads(0.5):
        check(gpu, [next(batches)], list(theirs)[1:2])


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
