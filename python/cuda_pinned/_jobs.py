"""What a call hands to the native module, and how it reports its progress."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes that are done and the bytes in all."""

Job: TypeAlias = tuple[int, int, object, Callable[[int], object] | None]
"""The GPU, the stream's handle, whatever keeps the memory alive, and `Meter.callback`."""

HOST = -1
"""Stands for the host where a GPU's ordinal is expected."""


def require_function(progress: Progress | None) -> None:
    if progress is not None and not callable(progress):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")


class Meter:
    """Adds up the progress of the jobs that one call is made of."""

    __slots__ = ("_done", "_progress", "_total")

    def __init__(self, progress: Progress | None, total: int) -> None:
        require_function(progress)
        self._progress, self._total, self._done = progress, total, 0

    def callback(self, size: int) -> Callable[[int], object] | None:
        """The callback for the next job, which moves `size` bytes."""
        progress, before = self._progress, self._done
        if progress is None:
            return None
        self._done += size
        return lambda done: progress(before + done, self._total)

    def finish(self) -> None:
        if self._progress is not None:
            self._progress(self._total, self._total)
