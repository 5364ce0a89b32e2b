"""One part of unchanged.py. No line of it knows of cuda-pinned."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

# For each kind of work, the GB/s and CPU seconds of its best turn, and the GB/s of its worst.
figures: dict[str, tuple[float, float, float]] = {}


def timed(name: str, size: int, work: Callable[[], Any]) -> Any:
    """Keeps the best and the worst of the turns that have this name."""
    torch.cuda.synchronize()
    start, cpu = time.perf_counter(), time.process_time()
    result = work()
    torch.cuda.synchronize()
    speed = size / (time.perf_counter() - start) / 1e9
    turn = speed, time.process_time() - cpu, speed
    before = figures.get(name, turn)
    figures[name] = *max(turn, before)[:2], min(speed, before[2])
    return result


def require_equal(ours: Iterable[torch.Tensor], theirs: Iterable[torch.Tensor]) -> None:
    if not all(torch.equal(a.cuda(), b) for a, b in zip(ours, theirs, strict=True)):
        raise ValueError("the values differ")


def llama(folder: Path | None = None, **options: Any) -> Any:
    """4.4 GB of bf16, in tensors of 2 to 200 MB. Without a folder it is made anew, always alike."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    if folder:
        return AutoModelForCausalLM.from_pretrained(folder, **options)
    shape: dict[str, Any] = {"hidden_size": 3072, "intermediate_size": 8192}
    shape |= {"num_hidden_layers": 20, "num_attention_heads": 24, "num_key_value_heads": 8}
    torch.manual_seed(1)
    with torch.device("cuda"):
        make: Any = AutoModelForCausalLM.from_config
        return make(LlamaConfig(**shape), dtype=torch.bfloat16)


def write(folder: Path) -> None:
    made = llama()
    made.save_pretrained(folder)
    torch.save(made.state_dict(), folder / "state.pt")


def model(folder: Path) -> None:
    import accelerate  # type: ignore[import-untyped]

    size = (folder / "model.safetensors").stat().st_size
    loaded = timed("from_pretrained", size, lambda: llama(folder, device_map="cuda"))
    original = llama().state_dict().values()
    require_equal(loaded.state_dict().values(), original)
    for _ in range(2):
        timed("model.cpu()", size, loaded.cpu)
        timed("model.cuda()", size, loaded.cuda)
    require_equal(loaded.state_dict().values(), original)
    # The second finds its GPU memory in PyTorch's allocator.
    for name in ("torch.load, new memory", "torch.load"):
        state = timed(name, size, lambda: torch.load(folder / "state.pt", "cuda", mmap=True))
        require_equal(state.values(), original)
        del state

    tokens = torch.arange(64, device="cuda")[None]
    with torch.no_grad():
        logits = loaded(tokens).logits
        accelerate.cpu_offload(loaded.cpu(), torch.device("cuda"))
        for _ in range(2):
            require_equal([timed("Accelerate", size, lambda: loaded(tokens).logits)], [logits])


def diffusers(folder: Path) -> None:
    from diffusers.hooks import apply_group_offloading  # type: ignore

    layers, tokens = llama(folder).model.requires_grad_(False), torch.arange(64).cuda()[None]
    size = sum(one.nbytes for one in layers.parameters())
    expected = llama(folder, device_map="cuda").model(tokens, use_cache=False)[0]
    offload: Any = apply_group_offloading
    offload(layers, "cuda", offload_type="block_level", num_blocks_per_group=1)
    for _ in range(2):
        result = timed("diffusers", size, lambda: layers(tokens, use_cache=False))
        require_equal([result[0]], [expected])


def saver(_: Path) -> None:
    from torch_memory_saver import torch_memory_saver  # type: ignore

    torch_memory_saver.hook_mode = "torch"
    with torch_memory_saver.region(enable_cpu_backup=True):
        weights = [torch.full((25 << 20,), n, dtype=torch.int16, device="cuda") for n in range(80)]
    size = sum(one.nbytes for one in weights)
    for _turn in range(2):
        timed("pause", size, torch_memory_saver.pause)
        timed("resume", size, torch_memory_saver.resume)
    require_equal(weights, (torch.full_like(one, n) for n, one in enumerate(weights)))


def passed_on(_: Path) -> None:
    # A small copy's time differs by a fifth from one CPU to another.
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-2]})
    sizes = {"small": 1 << 10, "pinned, 1 MiB": 1 << 20, "pinned": 1 << 30}
    for name, size in sizes.items():
        host = torch.ones(size, dtype=torch.uint8, pin_memory=name != "small")
        there, turns = host.cuda(), range(1 if name == "pinned" else 500)
        for _turn in range(15):
            timed(name, size * len(turns), lambda: [there.copy_(host) for _ in turns])  # noqa: B023


def loop(_: Path) -> None:
    """Copies of 16 MiB, for a second each way."""
    host = torch.rand(16, 4 << 20)
    there = host[0].cuda()
    for way in ("up", "down"):
        start, cpu, count = time.perf_counter(), time.process_time(), 0
        while (took := time.perf_counter() - start) < 1:
            row, count = host[count % 16], count + 1
            _copy = there.copy_(row) if way == "up" else row.copy_(there)
        require_equal([row], [there])
        speed = count * there.nbytes / took / 1e9
        figures[way] = speed, time.process_time() - cpu, speed


def busy(folder: Path) -> None:
    spinners = [subprocess.Popen(["timeout", "5", "sha256sum", "/dev/zero"]) for _ in range(16)]
    try:
        loop(folder)
    finally:
        for spinner in spinners:
            spinner.terminate()


def main() -> None:
    folder, part = sys.argv[1:3]
    # What a library prints must not get among the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if part in ("write", "model", "diffusers"):
        import transformers

        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        _imported = transformers.LlamaForCausalLM
    torch.zeros(1, device="cuda")
    about = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    print(json.dumps({"about": about}), file=answers, flush=True)
    sys.stdin.read()
    globals()[part](Path(folder))
    print(json.dumps(figures), file=answers, flush=True)


if __name__ == "__main__":
    main()
