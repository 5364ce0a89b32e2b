"""`to_cuda` and `to_cpu` with `async_op=True`."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from cuda_pinned import _memory, _native
from cuda_pinned._errors import OutOfMemoryError
from cuda_pinned._jobs import HOST
from cuda_pinned.torch import _cuda, _modules
from cuda_pinned.torch._nested import map_leaves
from cuda_pinned.torch._pending import Pending, Upload, record_streams, refuse_capture
from cuda_pinned.torch._plan import Plan, move
from cuda_pinned.torch._sources import Sources
from cuda_pinned.torch._tensors import Layout, is_plain


@dataclasses.dataclass(eq=False)
class _Left:
    """Stands for a tensor that PyTorch will move."""

    tensor: Tensor


class _Started(Plan):
    """A plan that leaves to `finish` all that would block, or change a module."""

    def __init__(self, data: Any, target: int) -> None:
        super().__init__(target)
        self._left: list[Tensor] = []
        # On a GPU and not copied, so the stream that waits is the next to use them.
        self._passed: list[Tensor] = []
        self._offloaded: list[nn.Module] = []
        self._restores: dict[object, Pending[Any]] = {}
        # The GPUs whose work so far the stream that waits must be behind.
        self._gpus = {target} - {HOST}
        self._modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._results = self.make_results(data)
        self._start()
        self._watched: Sources | None = Sources([*self.sources, *self._left], self.modules)

    def _start(self) -> None:
        self.uploads = [self._upload(gpu) for gpu in self._gpus]

    def _upload(self, gpu: int) -> Upload:
        """One without pieces only marks the point of the call in the current stream."""
        pieces = self.pieces_by_gpu.get(gpu, [])
        sources, made = (self.sources, self.destinations) if pieces else ([], [])
        started = _native.start_upload((gpu, _cuda.stream(gpu), made, None), pieces, sources)
        return Upload(gpu, started, made)

    def _add_module(self, module: nn.Module) -> None:
        if restorers := _modules.restorers(module):
            for restore in restorers:
                if restore not in self._restores:
                    self._restores[restore] = restore(async_op=True)
            self._offloaded.append(module)
        else:
            self._add_members(module)

    def _pass_over(self, tensor: Tensor) -> None:
        plain = is_plain(tensor)
        if (plain or tensor.is_cuda) and (gpu := _cuda.gpu_of(tensor)) != HOST:
            self._gpus.add(gpu)
            if plain:
                self._passed.append(tensor.detach())

    def _by_pytorch(self, tensor: Tensor) -> _Left:
        self._left.append(tensor)
        return _Left(tensor)

    def finish(self) -> Any:
        if self._watched:
            self._watched.require_unchanged()
        record_streams(self._passed)
        if self._left:
            by_pytorch = super()._by_pytorch
            with torch.inference_mode(self._modes[0]), torch.set_grad_enabled(self._modes[1]):
                self._results = map_leaves(_Left, lambda one: by_pytorch(one.tensor), self._results)
        # From here on the modules do change.
        self._watched = None
        self.change_modules()
        for restore in self._restores.values():
            restore.wait()
        if self._offloaded and self.target == HOST:
            start(self._offloaded, HOST).wait()
        elif self._offloaded:
            move(self._offloaded, self.target)
        return self._results


class _StartedDown(_Started):
    """Its results have their shapes from the start, and get their memory in `finish`."""

    def __init__(self, data: Any) -> None:
        self._pieces: dict[int, list[tuple[int, int]]] = {}
        # By `id`: each result and its layout, with the GPU and the number of its piece.
        self._hollow: dict[int, tuple[Tensor, Layout, int, int]] = {}
        super().__init__(data, HOST)

    def _add_piece(self, source: Tensor, address: int, origin: int, layout: Layout) -> Tensor:
        pieces = self._pieces.setdefault(origin, [])
        pieces.append((address, source.nbytes))
        return self._add_hollow(layout, origin, len(pieces) - 1)

    def _tie(self, layout: Layout, result: Tensor) -> Tensor:
        return self._add_hollow(layout, *self._hollow[id(result)][2:])

    def _add_hollow(self, layout: Layout, gpu: int, number: int) -> Tensor:
        strides = (0,) * len(layout.shape)
        result = torch.empty_strided(layout.shape, strides, dtype=layout.dtype, device="cpu")
        self._hollow[id(result)] = result, layout, gpu, number
        return result

    def _start(self) -> None:
        super()._start()
        self._downloads = {gpu: self._download(gpu) for gpu in self._pieces}
        self._guard_modules()

    def _guard_modules(self) -> None:
        """`finish` frees their memory, which kernels from after the call may still be reading."""
        if self.modules:
            record_streams(self.sources)

    def _download(self, gpu: int) -> _native.Move:
        job = (gpu, _cuda.stream(gpu), self.sources, None)
        return _native.start_download(job, self._pieces[gpu])

    def _storages(self, gpu: int) -> list[torch.UntypedStorage]:
        try:
            blocks = self._downloads[gpu].results()
        except OutOfMemoryError:
            # The steps cannot empty the quarantine when the pool is full, as `empty` does.
            _memory.drain()
            self._downloads[gpu] = self._download(gpu)
            blocks = self._downloads[gpu].results()
        return [torch.frombuffer(block, dtype=torch.uint8).untyped_storage() for block in blocks]

    def finish(self) -> Any:
        self._guard_modules()
        # Early, so that the steps that are still to come can use that memory.
        _memory.drain_at_limit()
        storages = {gpu: self._storages(gpu) for gpu in self._pieces}
        # This mode can change inference tensors and others alike, unseen by autograd.
        with torch.inference_mode():
            for result, layout, gpu, number in self._hollow.values():
                result.set_(storages[gpu][number], 0, layout.shape, layout.strides)
        for download in self._downloads.values():
            download.wait()
            download.release()
        return super().finish()


def start(data: Any, target: int) -> Pending[Any]:
    refuse_capture()
    started = _StartedDown(data) if target == HOST else _Started(data, target)
    return Pending(started.finish, started.uploads)
