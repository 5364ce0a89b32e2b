"""`to_cuda` and `to_cpu`. A list makes them move a small tensor themselves."""

import collections
import dataclasses
import types
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import cuda_pinned.torch as cpt
import pytest
import torch
from gpus import DTYPES, Gpu, noise, same
from torch import Tensor

VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "whole": lambda t: t,
    "0-d": lambda t: t[1, 2, 3, 4],
    "empty": lambda t: t[:0],
    "offset": lambda t: t[1:],
    "permuted": lambda t: t.permute(0, 2, 3, 1),
    "gaps": lambda t: t[:, ::2].transpose(0, 3),
    "expanded": lambda t: t[:1].expand(3, -1, -1, -1),
    "conjugate": lambda t: t.conj(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_each_dtype_and_layout_gives_pytorchs_result(
    gpu: Gpu, view: Callable[[Tensor], Tensor]
) -> None:
    wholes = [noise(2, 3, 4, 5, dtype=dtype) for dtype in DTYPES[:-1]]
    wholes.append(torch.randn(2, 3, 4, 5, dtype=torch.complex128))
    values = [view(whole) for whole in wholes]
    ups, downs = cpt.to_cuda(values), cpt.to_cpu([view(gpu.put(whole)) for whole in wholes])
    for value, up, down in zip(values, ups, downs, strict=True):
        assert same(up, value)
        assert same(down, value)
        assert (gpu.holds(up), gpu.holds(down)) == (True, False)
        assert up.stride() == down.stride() == value.to("cpu", copy=True).stride()


@pytest.mark.parametrize("size", [4096, 1 << 20, (40 << 20) + 1])
def test_one_tensor_goes_there_and_back(gpu: Gpu, size: int) -> None:
    values = noise(size, dtype=torch.uint8)
    on_gpu = cpt.to_cuda(values)
    assert gpu.holds(on_gpu)
    assert cpt.to_cuda(on_gpu) is on_gpu
    assert cpt.to_cpu(values) is values
    assert same(cpt.to_cpu(on_gpu), values)


def test_a_result_on_the_host_is_an_ordinary_tensor(gpu: Gpu) -> None:
    result = cpt.to_cpu(gpu.put(noise(4 << 20)))
    assert not gpu.is_pinned(result)
    assert result.resize_(5 << 20).shape == (5 << 20,)


class Batch(NamedTuple):
    images: Tensor
    name: str


def test_containers_keep_their_types_and_ties(gpu: Gpu) -> None:
    state, tied = torch.nn.BatchNorm1d(3).state_dict(), noise(3)
    moved: Any = cpt.to_cuda({"state": state, "rest": [Batch(tied, "a"), (tied, None)]})
    assert type(moved["state"]) is type(state)
    assert moved["state"]._metadata == state._metadata  # type: ignore[attr-defined]
    assert all(gpu.holds(t) and same(t, state[name]) for name, t in moved["state"].items())
    batch, (again, nothing) = moved["rest"]
    assert (type(batch), batch.name, nothing) == (Batch, "a", None)
    assert batch.images is again
    assert not any(map(gpu.holds, state.values()))


def test_gradients_flow_back(gpu: Gpu) -> None:
    weight = torch.nn.Parameter(torch.arange(4.0))
    (back,) = cpt.to_cpu(cpt.to_cuda([weight]))
    (back * back).sum().backward()  # type: ignore[no-untyped-call]
    assert weight.grad is not None
    assert weight.grad.tolist() == [0, 2, 4, 6]
    with torch.no_grad():
        assert not cpt.to_cuda([weight])[0].requires_grad


def test_nothing_is_kept_after_the_call(gpu: Gpu) -> None:
    values = noise(2 << 20)
    on_gpu = cpt.to_cuda(values)
    alive = [weakref.ref(values), weakref.ref(on_gpu)]
    del values, on_gpu
    assert [tensor() for tensor in alive] == [None, None]


def test_other_layouts_are_left_to_pytorch(torch_cuda: Any) -> None:
    on_gpu = cpt.to_cuda(torch.eye(3).to_sparse())
    assert (on_gpu.is_cuda, on_gpu.is_sparse) == (True, True)
    assert same(cpt.to_cpu(on_gpu).to_dense(), torch.eye(3))


def test_tied_weights_of_a_state_dict_move_once(gpu):
    weight, reports = torch.nn.Parameter(noise(30, 20)), []
    data = [weight, weight.detach(), weight.detach().T]
    moved = cpt.to_cuda(data, progress=lambda *report: reports.append(report))
    assert reports[-1] == (weight.nbytes, weight.nbytes)
    for results in (moved, cpt.to_cpu(moved)):
        assert all(map(same, results, data))
        assert len({tensor.data_ptr() for tensor in results}) == 1
        assert [tensor.requires_grad for tensor in results] == [True, False, False]


class Clips(list):
    def __init__(self, items, rate):
        super().__init__(items)
        self.rate = rate


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: Tensor
    family: list


class Wrapper(MutableMapping):
    __slots__ = ("_items",)

    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Logged(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.latest = items

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.latest[key] = value


@dataclasses.dataclass
class Derived:
    x: Tensor

    def __post_init__(self):
        self.more = [self.x]


class Spread(tuple):
    def __new__(cls, *items):
        return super().__new__(cls, items)


class Rows(Sequence):
    def __init__(self, whole):
        self.whole = whole

    def __getitem__(self, index):
        return self.whole[index]

    def __len__(self):
        return len(self.whole)


CONTAINERS = {
    "list subclass": (lambda t: Clips([t], 16_000), lambda c: c[0] if c.rate == 16_000 else None),
    "dataclass": (lambda t: Record(t, []), lambda c: c.x),
    "deque": (lambda t: collections.deque([t, range(9)], 4), lambda c: c[0] if c.maxlen else None),
    "read-only mapping": (lambda t: types.MappingProxyType({"x": t}), lambda c: c["x"]),
    "own mapping": (lambda t: Wrapper({"x": t}), lambda c: c["x"]),
    "two wrappers": (lambda t: Wrapper(collections.UserDict(x=t)), lambda c: c["x"]),
    "own sequence": (lambda t: Rows([t]), lambda c: c.whole[0]),
    "attribute dict": (lambda t: AttrDict(x=t), lambda c: c.x if vars(c) is c else None),
    "dict with a log": (lambda t: Logged(x=t), lambda c: c.latest["x"]),
    "defaultdict": (lambda t: collections.defaultdict(int, x=t), lambda c: [c["x"]][c["y"]]),
    "no field": (Derived, lambda c: c.more[0]),
    "tuple subclass": (lambda t: Spread(1, t), lambda c: c[1]),
    "PyTorch's tuple": (lambda t: torch.return_types.max([t, t]), lambda c: c.values),
}


@pytest.mark.parametrize(("make", "get"), CONTAINERS.values(), ids=CONTAINERS)
def test_other_containers_are_looked_into_and_left_unchanged(gpu, make, get):
    values = noise(5)
    data = make(values)
    moved = cpt.to_cuda(data)
    for result in (moved, cpt.offload(moved).restore()):
        assert type(result) is type(data)
        assert gpu.holds(get(result)) and same(get(result), values)
    assert get(data) is values


def test_items_that_are_made_on_demand_come_in_a_plain_container(gpu):
    whole = noise(3, 2)
    rows = cpt.to_cuda(Rows(whole))
    assert type(rows) is list and all(map(gpu.holds, rows)) and same(torch.stack(rows), whole)


def test_a_module_that_is_a_dataclass_stays_itself(gpu):
    @dataclasses.dataclass(eq=False)
    class Net(torch.nn.Module):
        def __post_init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

    model = cpt.to_cuda(Net())
    assert cpt.offload(model).restore() is model


def test_a_container_may_refer_to_itself(gpu):
    record = Record(noise(5), [])
    record.family.append(record)
    assert gpu.holds(cpt.to_cuda(record).x)


@pytest.mark.parametrize("call", [cpt.to_cuda, cpt.to_cpu, cpt.offload])
def test_what_cannot_be_looked_into_is_refused(gpu, call):
    tensors = {"x": noise(3)}
    for data in (iter(tensors.values()), tensors.values(), types.SimpleNamespace(**tensors)):
        with pytest.raises(TypeError, match=f"{call.__name__} cannot look into.*list"):
            call(data)
        result = call([data])
        assert (result.restore() if call is cpt.offload else result)[0] is data
