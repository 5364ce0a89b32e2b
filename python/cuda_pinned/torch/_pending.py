"""`Pending`, and what keeps a move that runs in the background from racing with the program."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from cuda_pinned import _frameworks, _native
from cuda_pinned._errors import CaptureError, Error, OffloadedError, UnavailableError
from cuda_pinned.torch import _cuda, _modules
from cuda_pinned.torch._nested import map_leaves
from cuda_pinned.torch._tensors import is_plain

T = TypeVar("T")


def refuse_capture() -> None:
    if _frameworks.is_capturing():
        raise CaptureError("a graph cannot hold a move with async_op=True; end the capture first")


class Upload:
    """A move that a stream can wait for, into `tensors` that were made on the current stream."""

    def __init__(self, gpu: int, move: _native.Move, tensors: Sequence[Tensor]) -> None:
        self.gpu, self._move = gpu, move
        self._tensors, self._made_on = tensors, _cuda.stream(gpu)
        # Every restore of a module orders its stream after the one that brought the module back.
        self._lock = threading.RLock()

    def order(self) -> None:
        """Puts the current stream behind it. PyTorch then reuses the tensors only after it."""
        stream = _cuda.stream(self.gpu)
        with self._lock:
            self._move.order(stream)
        if stream != self._made_on:
            record_streams(self._tensors)

    def end(self) -> None:
        """Lets go of the tensors, after `order`. A later `order` covers this stream's work too."""
        with self._lock:
            self._move.extend(_cuda.stream(self.gpu))
            self._move.release()
        self._tensors = ()


def record_streams(tensors: Iterable[Tensor]) -> None:
    """Keeps PyTorch from reusing these GPU tensors under the work of the current streams."""
    current = functools.cache(torch.cuda.current_stream)
    for tensor in tensors:
        tensor.record_stream(current(_cuda.gpu_of(tensor)))


def order_again(uploads: Sequence[Upload], result: Any) -> None:
    """Makes a result that has been handed out ready for the current streams too."""
    for upload in uploads:
        upload.order()
    gpus = {upload.gpu for upload in uploads}

    def record(leaf: Tensor | nn.Module) -> Any:
        # A module may have left again since.
        with contextlib.suppress(OffloadedError):
            tensors = [leaf] if isinstance(leaf, Tensor) else _modules.tensors_of(leaf)
            record_streams(one for one in tensors if is_plain(one) and _cuda.gpu_of(one) in gpus)
        return leaf

    if uploads:
        map_leaves((Tensor, nn.Module), record, result)


class Pending(Generic[T]):
    """A move that runs beside the current stream, after the work that was on it at the call.

    Its sources, and this handle, can be dropped at any time. Dropping it gives the move up.
    """

    def __init__(self, finish: Callable[[], T], uploads: Sequence[Upload] = ()) -> None:
        """`finish` runs behind `uploads`, and runs again if it is interrupted."""
        self._finish: Callable[[], T] | None = finish
        self._uploads = uploads
        self._result: T
        self._error: Error | None = None
        self._lock, self._process = threading.RLock(), os.getpid()

    def wait(self) -> T:
        """The result, ready for the stream that is current now. Modules change in place here.

        It can be called again, also after Ctrl-C, and then gives the same result or error. It
        raises `ChangedError`, and changes nothing, if a source was changed since the call.
        """
        if self._process != os.getpid():
            raise UnavailableError("a forked child cannot wait for a move of its parent")
        refuse_capture()
        with self._lock:
            if self._finish is not None:
                try:
                    self._complete(self._finish)
                except CaptureError:
                    raise  # It concerns this stream, and not the move.
                except Error as error:
                    self._error, self._finish, self._uploads = copy.copy(error), None, ()
            elif self._error is None:
                order_again(self._uploads, self._result)
            if self._error is None:
                return self._result
            # A raised error keeps its frames, and so the move's memory and the caller's tensors.
            raise copy.copy(self._error)

    def _complete(self, finish: Callable[[], T]) -> None:
        for upload in self._uploads:
            upload.order()
        self._result = finish()
        for upload in self._uploads:
            upload.end()
        self._finish = None
