"""`offload`: tensors that wait in pinned memory, packed without loss."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from cuda_pinned import _native
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda, _modules, _pending, _tensors
from cuda_pinned.torch._nested import map_leaves, require_open
from cuda_pinned.torch._pending import Pending
from cuda_pinned.torch._sources import Sources
from cuda_pinned.torch._tensors import Layout

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class _Bytes:
    """Memory that has left its GPU. If there is none, nothing is packed."""

    gpu: int
    nbytes: int
    packed: _native.Packed | None = None


@dataclasses.dataclass(eq=False)
class _Away:
    """Stands for a tensor over such memory, which others may share."""

    memory: _Bytes
    layout: Layout


class Offloaded(Generic[T]):
    """What `offload` returns. Dropping it gives its pinned memory back to the pool."""

    def __init__(self, outline: Any, loose: list[_Away]) -> None:
        self._outline, self._loose = outline, loose
        # The modules that are away, and their tensors.
        self._modules: list[nn.Module] = []
        self._absent: list[tuple[_modules.Member, _Away]] = []
        # The memory that some of those are back in, so that ties outlast an interruption.
        self._back: dict[_Bytes, Tensor] = {}
        # The moves that have brought some of them back, and that may still be running.
        self._uploads: list[_pending.Upload] = []
        self._is_taken = False
        self._lock = threading.RLock()

    def _memories(self) -> list[_Bytes]:
        aways = (*self._loose, *(away for _, away in self._absent))
        return list(dict.fromkeys(away.memory for away in aways))

    @property
    def nbytes(self) -> int:
        """The GPU memory that `restore()` would take."""
        return sum(memory.nbytes for memory in self._memories())

    @property
    def pinned_bytes(self) -> int:
        """The size of that as it is packed."""
        return sum(memory.packed.pinned_bytes for memory in self._memories() if memory.packed)

    @overload
    def restore(self, *, async_op: Literal[False] = False) -> T: ...
    @overload
    def restore(self, *, async_op: Literal[True]) -> Pending[T]: ...
    @overload
    def restore(self, *, async_op: bool) -> T | Pending[T]: ...
    def restore(self, *, async_op: bool = False) -> T | Pending[T]:
        """New tensors with the same bits, on the same GPUs and in the same containers.

        It runs on the current stream, has ended when it returns, and can be called again. A module
        comes back in place, once: a later call leaves it as it is.

        With `async_op=True` it returns a `Pending` at once, whose `wait()` does not block the host.
        """
        if async_op:
            _pending.refuse_capture()
        made = {one: _cuda.empty([one.nbytes], torch.uint8, one.gpu) for one in self._memories()}
        loose = {away: away.layout.over(made[away.memory]) for away in self._loose}
        result: T = map_leaves(_Away, loose.__getitem__, self._outline)
        pieces, owners = collections.defaultdict(list), collections.defaultdict(list)
        for memory, tensor in made.items():
            if memory.packed:
                owner, address = _tensors.held(tensor)
                pieces[memory.gpu].append((memory.packed, address))
                owners[memory.gpu].append(owner)
        uploads = []
        for gpu, its_pieces in pieces.items():
            job = (gpu, _cuda.stream(gpu), owners[gpu], None)
            if async_op:
                move = _native.start_unpack(job, its_pieces)
                uploads.append(_pending.Upload(gpu, move, owners[gpu]))
            else:
                _native.unpack(job, its_pieces)

        def finish() -> T:
            with self._lock:
                if self._uploads:
                    _pending.order_again(self._uploads, result)
                if self._absent:
                    self._uploads += uploads
                self._bring_modules_back(made)
            return result

        return Pending(finish, uploads) if async_op else finish()

    def _bring_modules_back(self, made: dict[_Bytes, Tensor]) -> None:
        # Each step can be repeated, and its record goes last, since Ctrl-C can come anywhere.
        while self._absent:
            member, away = self._absent[-1]
            back = self._back.setdefault(away.memory, made[away.memory])
            member.come_back(functools.partial(away.layout.over, back))
            self._absent.pop()
        self._back.clear()
        while self._modules:
            # A recurrent module then lays its weights out for cuDNN again.
            self._modules[-1]._apply(lambda tensor: tensor)  # type: ignore[no-untyped-call]
            self._modules.pop()

    def _take(self, modules: list[nn.Module], members: list[tuple[Tensor, _Away]]) -> None:
        """If it is interrupted, the modules are as they were, and it can be called again."""
        self._modules = modules
        self._absent = [(_modules.Member(tensor, self.restore), away) for tensor, away in members]
        before = [tensor.detach() for tensor, _ in members]
        try:
            for (member, away), data in zip(self._absent, before, strict=True):
                member.leave(functools.partial(_cuda.empty, [0], data.dtype, away.memory.gpu))
            self._is_taken = True
        except BaseException:
            self._is_taken = False
            for (member, _), data in zip(self._absent, before, strict=True):
                member.come_back(data.detach)
            raise


class _Survey:
    """What there is to pack, with each range of memory once."""

    def __init__(self) -> None:
        self.loose: dict[int, tuple[Tensor, _Away]] = {}
        self.members: dict[int, tuple[Tensor, _Away]] = {}
        self.modules: list[nn.Module] = []
        self.sources: dict[Hashable, tuple[Tensor, _Bytes]] = {}
        self._aliases: dict[int, Tensor] = {}

    def visit(self, leaf: Tensor | nn.Module) -> Any:
        if isinstance(leaf, Tensor):
            return self._note(leaf, self.loose)
        self.modules.append(leaf)
        for tensor in _modules.tensors_of(leaf):
            self._note(tensor, self.members)
        return leaf

    def _note(self, tensor: Tensor, known: dict[int, tuple[Tensor, _Away]]) -> Tensor | _Away:
        gpu = _cuda.gpu_of(tensor)
        if gpu == HOST:
            return tensor
        if id(tensor) not in known:
            _tensors.require_plain(tensor, "each tensor to offload")
            source, layout = _tensors.compact(tensor)
            key = (source.data_ptr(), source.nbytes) if source.nbytes else id(source)
            _, memory = self.sources.setdefault(key, (source, _Bytes(gpu, source.nbytes)))
            known[id(tensor)] = tensor, _Away(memory, layout)
        return known[id(tensor)][1]

    def members_without_views(self) -> list[tuple[Tensor, _Away]]:
        """Gives the modules aliases for their views, which would keep their bases alive."""
        for key, (tensor, _) in self.members.items():
            if key not in self._aliases and tensor._is_view() and not tensor.requires_grad:
                self._aliases[key] = tensor.detach()
        if self._aliases:
            _modules.replace_views(self.modules, self._aliases)
        return [(self._aliases.get(key, one), away) for key, (one, away) in self.members.items()]


@overload
def offload(tensors: T, *, async_op: Literal[False] = False) -> Offloaded[T]: ...
@overload
def offload(tensors: T, *, async_op: Literal[True]) -> Pending[Offloaded[T]]: ...
@overload
def offload(tensors: T, *, async_op: bool) -> Offloaded[T] | Pending[Offloaded[T]]: ...
def offload(tensors: T, *, async_op: bool = False) -> Offloaded[T] | Pending[Offloaded[T]]:
    """Packs the GPU tensors in `tensors` into pinned memory, from which `restore()` gets them.

    `tensors` is a dense tensor, a module, or containers of them as for `to_cuda`; CPU tensors and
    other values are kept as they are. Every dtype comes back bit for bit, detached from autograd.
    bf16 takes about 0.7 of its size meanwhile, and float32 about 0.85.

    It runs on the current stream, and has ended when it returns. The result does not refer to the
    GPU tensors, so drop them to free their memory. A module's memory is freed in place, and using
    that module raises `OffloadedError` until it is restored. A failed call changes nothing.

    With `async_op=True` it returns a `Pending` at once. Its `wait()` blocks until all is packed,
    and modules leave only then.
    """
    require_open(tensors, "offload")
    if async_op:
        _pending.refuse_capture()
    survey = _Survey()
    outline = map_leaves((Tensor, nn.Module), survey.visit, tensors)
    result = Offloaded[T](outline, [away for _, away in survey.loose.values()])
    by_gpu = collections.defaultdict(list)
    for source, memory in survey.sources.values():
        if memory.nbytes:
            by_gpu[memory.gpu].append((source, memory))
    moves = {}
    for gpu, group in by_gpu.items():
        wide = (torch.float32, torch.complex64)
        pieces = [(t.data_ptr(), t.nbytes, t.dtype in wide) for t, _ in group]
        job = (gpu, _cuda.stream(gpu), group, None)
        if async_op:
            moves[gpu] = _native.start_pack(job, pieces)
        else:
            _keep(group, _native.pack(job, pieces))
    if not async_op:
        result._take(survey.modules, survey.members_without_views())
        return result
    sources = Sources([one.detach() for one, _ in survey.loose.values()], survey.modules)
    # Autograd keeps what a saved-tensor hook returns, in a cycle that no collection would find.
    survey.loose.clear()
    # `finish` frees this memory, which kernels from after the call may still be reading.
    members = [one.detach() for one, _ in survey.members.values()]
    _pending.record_streams(members)

    def finish() -> Offloaded[T]:
        _pending.record_streams(members)
        for gpu, move in moves.items():
            _keep(by_gpu[gpu], move.results())
            move.release()
        if not result._is_taken:
            sources.require_unchanged()
            result._take(survey.modules, survey.members_without_views())
        return result

    return Pending(finish)


def _keep(group: list[tuple[Tensor, _Bytes]], results: list[_native.Packed]) -> None:
    for (_, memory), packed in zip(group, results, strict=True):
        memory.packed = packed
