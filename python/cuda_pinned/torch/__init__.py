"""Pinned tensors, fast moves between host and GPU, and safetensors checkpoints for PyTorch."""

from cuda_pinned.torch._load import load_file
from cuda_pinned.torch._memory import empty, pinned
from cuda_pinned.torch._move import to_cpu, to_cuda
from cuda_pinned.torch._save import save_file

__all__ = ["empty", "load_file", "pinned", "save_file", "to_cpu", "to_cuda"]
