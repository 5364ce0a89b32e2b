"""`load_model`.

Most modules load by a copy into each of their tensors, and those are filled straight from the file.
A *custom* module has hooks or methods that see its entries first, so it gets them on the CPU.
Either way `load_state_dict` runs last, for those modules and for every hook that follows a load.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cuda_pinned._errors import MismatchError
from cuda_pinned._jobs import HOST, Progress
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._load import require_backend
from cuda_pinned.torch._reading import Reading, Request
from cuda_pinned.torch._stored import Path, Stored, describe, open_checkpoint

# Tensors that need converting wait on the GPU, and may take this much between them.
_CONVERTING = 256 << 20

_LOADING_METHODS = ("_load_from_state_dict", "set_extra_state", "load_state_dict")


class _Slot(NamedTuple):
    """Where a module keeps a parameter or a persistent buffer."""

    table: dict[str, Tensor]
    key: str
    is_custom: bool

    @property
    def tensor(self) -> Tensor:
        return self.table[self.key]


def load_model(
    model: nn.Module,
    filename: Path,
    strict: bool = True,
    device: _cuda.Device = "cpu",
    *,
    backend: str = "mmap",
    direct_io: bool = False,
    progress: Progress | None = None,
) -> tuple[list[str], list[str]]:
    """Loads a checkpoint into `model`, as `safetensors.torch.load_model` does.

    Each parameter and buffer is filled where it is, and keeps its dtype. Tied ones stay tied, and
    the checkpoint need have only one of them. Those on the meta device are made on `device`.
    The other arguments are as for `load_file`.

    Returns:
        The model's names that were not loaded, and the checkpoint's names that were not used.

    Raises:
        MismatchError: A shape differs, or either list has a name and `strict` is set.
    """
    require_backend(backend)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    found, (slots, custom) = open_checkpoint(filename), _survey(model)
    straight = {n: describe(found[n]) for n in found if n in slots and not slots[n].is_custom}
    handed = {n: describe(found[n]) for n in found if _is_under(n, custom)}
    unexpected = [name for name in found if name not in straight and name not in handed]
    for name, stored in straight.items():
        if stored.shape != slots[name].tensor.shape:
            raise MismatchError(
                f"{name!r} has the shape {list(stored.shape)} in {filename}, "
                f"and {list(slots[name].tensor.shape)} in the model"
            )

    wanted = [slot for name, slot in slots.items() if name in straight or slot.is_custom]
    with _off_meta(slots, wanted, device) as loaded:
        is_filled = _tensors.within_any(slot.tensor for slot in wanted)
        absent = [name for name, slot in slots.items() if not is_filled(slot.tensor)]
        _require_match(strict, filename, absent, unexpected)
        state, differing = _read(slots, straight, handed, direct_io, progress)
        result = model.load_state_dict(state, strict=False)
        loaded += (slots[name].tensor for name in slots.keys() - set(result.missing_keys))
        is_loaded = _tensors.within_any(loaded)
        missing = [
            n for n in result.missing_keys if n not in slots or not is_loaded(slots[n].tensor)
        ]
    unexpected += differing + list(result.unexpected_keys)
    _require_match(strict, filename, missing, unexpected)
    return missing, unexpected


def _survey(model: nn.Module) -> tuple[dict[str, _Slot], set[str]]:
    """The model's slots by name, and the prefixes of its custom modules."""
    slots, custom = {}, set()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, kind = path and path + ".", type(module)
        if module._load_state_dict_pre_hooks or any(
            getattr(kind, method) is not getattr(nn.Module, method) for method in _LOADING_METHODS
        ):
            custom.add(prefix)
        is_custom = _is_under(prefix, custom)
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    slots[prefix + key] = _Slot(table, key, is_custom)
    return slots, custom


def _is_under(name: str, prefixes: set[str]) -> bool:
    ends = (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")) if prefixes else ()
    return any(name[:end] in prefixes for end in ends)


@contextlib.contextmanager
def _off_meta(
    slots: dict[str, _Slot], wanted: list[_Slot], device: _cuda.Device
) -> Iterator[list[Tensor]]:
    """Makes the meta tensors of `wanted` on `device`. Only those that are put in the list stay."""
    made: dict[int, Tensor] = {}
    for slot in wanted:
        old = slot.tensor
        if old.is_meta and id(old) not in made:
            new = _cuda.empty_like(old, _cuda.resolve(device))
            if slot.is_custom:
                new.zero_()  # BatchNorm, for one, keeps its counter if the file has none.
            if isinstance(old, nn.Parameter):
                new = Tensor._make_subclass(type(old), new, old.requires_grad)
            vars(new).update(vars(old))
            made[id(old)] = new
    before = [(slot, slot.tensor) for slot in slots.values() if id(slot.tensor) in made]
    loaded: list[Tensor] = []
    try:
        for slot, old in before:
            slot.table[slot.key] = made[id(old)]
        yield loaded
    finally:
        stays = set(map(id, loaded))
        for slot, old in before:
            if id(slot.tensor) not in stays:
                slot.table[slot.key] = old


def _read(
    slots: dict[str, _Slot],
    straight: dict[str, Stored],
    handed: dict[str, Stored],
    direct_io: bool,
    progress: Progress | None,
) -> tuple[dict[str, Tensor], list[str]]:
    """Fills the slots of `straight`.

    It gives the entries for `load_state_dict`, and the names that were left unused because a
    tensor that is tied to theirs has other values in the checkpoint.
    """
    state = {name: slots[name].tensor for name in straight}
    first: dict[object, str] = {}
    requests = []
    for name, stored in straight.items():
        target = state[name]
        gpu = _cuda.gpu_of(target) if target.is_cuda or target.is_cpu else HOST
        fits = target.dtype is stored.dtype and _tensors.is_plain(target)
        fits &= first.setdefault(_tensors.identity(target), name) == name
        requests.append(
            Request(stored, gpu, target if fits and _tensors.is_packed(target) else None)
        )
    requests += (Request(stored, HOST) for stored in handed.values())

    differing = []
    with torch.no_grad():
        for name, tensor in Reading(requests, _CONVERTING, direct_io, progress):
            target = state.setdefault(name, tensor)
            if target is tensor:
                continue
            if first[_tensors.identity(target)] == name:
                target.copy_(tensor)
            elif not _same_bits(target, tensor.to(target.dtype)):
                differing.append(name)
    return state, differing


def _same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (one, other)))


def _require_match(strict: bool, path: Path, missing: list[str], unexpected: list[str]) -> None:
    if strict and (missing or unexpected):
        raise MismatchError(
            f"{path} does not match the model. Missing keys: {missing}. Unexpected keys: "
            f"{unexpected}. Pass strict=False to load the rest"
        )
