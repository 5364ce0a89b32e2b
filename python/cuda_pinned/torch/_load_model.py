"""`load_model`.

Most modules load by a copy into each of their tensors, and those are filled straight from the file.
A *custom* module has hooks or methods that see its entries first, so it gets them on the CPU.
Either way `load_state_dict` runs last, for those modules and for every hook that follows a load.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cuda_pinned._errors import ArgumentError, MismatchError
from cuda_pinned._jobs import HOST, Progress
from cuda_pinned.torch import _cuda, _tensors
from cuda_pinned.torch._load import require_backend
from cuda_pinned.torch._reading import Reading, Request
from cuda_pinned.torch._stored import Path, Stored, describe, open_checkpoint, repeats

# Tensors that need converting wait on the GPU, and may take this much between them.
_CONVERTING = 256 << 20

# Each byte of a new tensor, until a custom module writes it.
_UNWRITTEN = 0xA5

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
    usable = {n: describe(found[n]) for n in found if n in slots or _is_under(n, custom)}
    again = repeats(
        (stored, slots[name].tensor) for name, stored in usable.items() if name in slots
    )
    unexpected = [name for name in found if name not in usable or not again.get(name, True)]
    usable = {name: stored for name, stored in usable.items() if again.get(name, True)}
    straight = {n: stored for n, stored in usable.items() if not _is_under(n, custom)}
    for name, stored in straight.items():
        if stored.shape != slots[name].tensor.shape:
            raise MismatchError(
                f"{name!r} has the shape {list(stored.shape)} in {filename}, "
                f"and {list(slots[name].tensor.shape)} in the model"
            )

    wanted = [slot for name, slot in slots.items() if name in straight or slot.is_custom]
    with _off_meta(slots, wanted, device) as unwritten:
        # So that a wrong checkpoint changes nothing. A hook after the load may excuse names.
        if not any(module._load_state_dict_post_hooks for module in model.modules()):
            is_filled = _tensors.within_any(slot.tensor for slot in wanted)
            absent = [name for name, slot in slots.items() if not is_filled(slot.tensor)]
            _require_match(strict, filename, absent, unexpected)
        state = {name: slots[name].tensor for name in straight}
        _read(
            [one for one in usable.values() if one.name not in again or one.name not in state],
            state,
            direct_io,
            progress,
        )
        # Only the names of the others count, so any tensor will do.
        ignored = {name: torch.empty(0) for name in unexpected if name not in slots}
        result = model.load_state_dict(state | ignored, strict=False)
        absent = list(dict.fromkeys([*result.missing_keys, *unwritten()]))
    loaded = slots.keys() - set(absent)
    is_loaded = _tensors.within_any(
        slots[name].tensor for name in loaded if name in usable or slots[name].is_custom
    )
    missing = [name for name in absent if name not in slots or not is_loaded(slots[name].tensor)]
    unexpected = [name for name in unexpected if name in slots] + list(result.unexpected_keys)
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
                    if tensor.is_meta and hasattr(module, "_hf_hook"):
                        raise ArgumentError(
                            f"Accelerate has offloaded {prefix + key!r}; load the model before that"
                        )
                    slots[prefix + key] = _Slot(table, key, is_custom)
    return slots, custom


def _is_under(name: str, prefixes: set[str]) -> bool:
    ends = (0, *(at + 1 for at, letter in enumerate(name) if letter == ".")) if prefixes else ()
    return any(name[:end] in prefixes for end in ends)


@contextlib.contextmanager
def _off_meta(
    slots: dict[str, _Slot], wanted: list[_Slot], device: _cuda.Device
) -> Iterator[Callable[[], list[str]]]:
    """Makes the meta tensors of `wanted` on `device`.

    It gives a function that lists those which a custom module has not written. They go back to
    the meta device, and after a failure all do.
    """
    made: dict[int, Tensor] = {}
    marked: set[int] = set()
    for slot in wanted:
        old = slot.tensor
        if old.is_meta and id(old) not in made:
            new = _cuda.empty_like(old, _cuda.resolve(device))
            if slot.key == "num_batches_tracked":
                new.zero_()  # BatchNorm keeps this if the file has none, as older ones do not.
            elif slot.is_custom and new.nbytes:
                _bytes_of(new).fill_(_UNWRITTEN)
                marked.add(id(old))
            if isinstance(old, nn.Parameter):
                new = Tensor._make_subclass(type(old), new, old.requires_grad)
            vars(new).update(vars(old))
            made[id(old)] = new
    before = {name: slot.tensor for name, slot in slots.items() if id(slot.tensor) in made}
    back = list(before)

    def unwritten() -> list[str]:
        doubtful = (name for name, old in before.items() if id(old) in marked)
        back[:] = [n for n in doubtful if _bytes_of(slots[n].tensor).eq(_UNWRITTEN).all()]
        return back

    try:
        for name, old in before.items():
            slots[name].table[slots[name].key] = made[id(old)]
        yield unwritten
    finally:
        for name in back:
            slots[name].table[slots[name].key] = before[name]


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _read(
    tensors: list[Stored], state: dict[str, Tensor], direct_io: bool, progress: Progress | None
) -> None:
    """Fills those of `tensors` that `state` has, and adds the others to it, on the CPU."""

    def request(stored: Stored) -> Request:
        target = state.get(stored.name)
        if target is None or not _tensors.is_plain(target):
            return Request(stored, HOST)
        fits = target.dtype is stored.dtype and _tensors.is_packed(target)
        return Request(stored, _cuda.gpu_of(target), target if fits else None)

    with torch.no_grad():
        for name, tensor in Reading(list(map(request, tensors)), _CONVERTING, direct_io, progress):
            if (target := state.setdefault(name, tensor)) is not tensor:
                target.copy_(tensor)


def _require_match(strict: bool, path: Path, missing: list[str], unexpected: list[str]) -> None:
    if strict and (missing or unexpected):
        raise MismatchError(
            f"{path} does not match the model. Missing keys: {missing}. Unexpected keys: "
            f"{unexpected}. If weights should be tied, tie them first; strict=False loads the rest"
        )
