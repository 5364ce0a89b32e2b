"""Pinned tensors, fast moves between host and GPU, checkpoints and a data loader for PyTorch."""

from cuda_pinned.torch._load import iter_tensors, load_file
from cuda_pinned.torch._load_model import load_model
from cuda_pinned.torch._loader import DataLoader
from cuda_pinned.torch._memory import empty, pinned
from cuda_pinned.torch._move import to_cpu, to_cuda
from cuda_pinned.torch._offload import Offloaded, offload
from cuda_pinned.torch._pending import Pending
from cuda_pinned.torch._save import save_file

__all__ = [
    "DataLoader",
    "Offloaded",
    "Pending",
    "empty",
    "iter_tensors",
    "load_file",
    "load_model",
    "offload",
    "pinned",
    "save_file",
    "to_cpu",
    "to_cuda",
]
