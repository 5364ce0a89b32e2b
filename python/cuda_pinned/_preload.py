"""The library that speeds up libcudart's own calls in programs that were not written for us."""

import ctypes
import sys
from pathlib import Path

from cuda_pinned._errors import Error, UnavailableError

_NAME = "libcuda_pinned_preload.so"


def library() -> Path:
    """Where the wheel has put it."""
    path = Path(__file__).resolve().with_name(_NAME)
    if sys.platform != "linux":
        raise UnavailableError("preloading works on Linux alone")
    if not path.exists():
        raise UnavailableError(f"{path} is missing; install the package with pip")
    return path


def preload() -> None:
    """Speeds up the large copies and pinned allocations of the frameworks that are imported later.

    Call it before anything loads libcudart, as `import torch` does. It raises `Error` if that has
    happened, and does nothing if the library is there already. It does not reach programs that this
    one starts; `python -m cuda_pinned.run` does.
    """
    path = library()
    mapped = {
        line.rpartition(b"/")[2] for line in Path("/proc/self/maps").read_bytes().splitlines()
    }
    if any(name.startswith(_NAME.encode()) for name in mapped):
        return
    if any(name.startswith((b"libcudart.so", b"libcudart-")) for name in mapped):
        raise Error(
            "preload() comes too late: libcudart is loaded already. Call it before you import "
            "PyTorch or CuPy, which in a notebook means restarting the kernel"
        )
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
