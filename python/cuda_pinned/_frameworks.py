"""The state of the frameworks that the program has imported. None is imported here."""

import operator
import sys
from typing import Any

from cuda_pinned._errors import ArgumentError


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def gpu_ordinal(device: int | None) -> int:
    """`device` itself, or else the framework's current GPU, or else GPU 0."""
    if device is not None:
        if operator.index(device) < 0:
            raise ArgumentError(f"there is no GPU {device}")
        return device
    if torch := _torch_with_cuda():
        return int(torch.cuda.current_device())
    if cupy := sys.modules.get("cupy"):
        return int(cupy.cuda.runtime.getDevice())
    return 0


def is_capturing() -> bool:
    """Whether the calling thread's current stream is capturing a graph."""
    torch, cupy = _torch_with_cuda(), sys.modules.get("cupy")
    if torch and torch.cuda.is_current_stream_capturing():
        return True
    stream = cupy.cuda.get_current_stream() if cupy else None
    return stream is not None and stream.ptr != 0 and bool(stream.is_capturing())


def gpus_in_use() -> list[int]:
    """The GPUs on which PyTorch may have copies in flight."""
    torch = _torch_with_cuda()
    count = torch.cuda.device_count() if torch else 0
    return [gpu for gpu in range(count) if torch._C._cuda_hasPrimaryContext(gpu)]
