"""One part of overlap.py. Each prepares, and returns what measures. Times are in seconds."""

import copy
import functools
import gc
import importlib
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from serving import explain, serve, timed
from torch import Tensor, nn

Figures = dict[str, Any]

GPU = "cuda"
LAYERS, WIDTH, INNER = 16, 4096, 14336
# The vocabulary is tiny, so that the layers are all that any of the rivals has to move.
VOCABULARY = 512
# For each prompt its tokens, and its timed turns.
PROMPTS = {"short": (64, 9), "long": (16384, 5)}


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="cpu", pin_memory=True)


def pinned_by_pytorch() -> int:
    """Its allocator rounds each block up. The counter's name depends on the release."""
    stats = torch.cuda.host_memory_stats()
    return int(max(stats.get(f"{name}_bytes.current", 0) for name in ("allocated", "reserved")))


def copies(to: Tensor, source: Tensor, count: int) -> list[float]:
    """The link's ceiling: `count` plain copies in a row."""

    def work() -> None:
        for _ in range(count):
            to.copy_(source, non_blocking=True)

    return [timed(work)[0] for _ in range(6)][1:]


class Llama:
    """The same model in every process, with what it gives while it is whole and on the GPU."""

    def __init__(self) -> None:
        transformers: Any = importlib.import_module("transformers")
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=INNER,
            num_hidden_layers=LAYERS,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=PROMPTS["long"][0],
        )
        torch.manual_seed(1)
        with torch.device(GPU):
            model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
            self.tokens = {k: torch.randint(VOCABULARY, (1, n)) for k, (n, _) in PROMPTS.items()}
        self.model = model.eval().requires_grad_(False)
        self.bytes = sum(weight.nbytes for weight in model.layers.parameters())
        outputs = {prompt: self.run(model, prompt) for prompt in PROMPTS}
        # Within larger blocks of the allocator, they would keep those reserved.
        torch.cuda.empty_cache()
        self.expected = {prompt: output.clone() for prompt, output in outputs.items()}
        if not all(one.isfinite().all() and one.any() for one in self.expected.values()):
            raise ValueError("the plain model's output is no use for a comparison")

    def run(self, model: nn.Module, prompt: str) -> Any:
        return model(self.tokens[prompt], use_cache=False).last_hidden_state

    def turns(self, model: nn.Module, prompt: str) -> list[float]:
        """Two turns come before the timed ones, since diffusers learns the order in its first."""
        times = []
        for _ in range(2 + PROMPTS[prompt][1]):
            seconds, output = timed(lambda: self.run(model, prompt))
            if not torch.equal(output, self.expected[prompt]):
                raise ValueError(f"the output for the {prompt} prompt is not the plain model's")
            times.append(seconds)
        return times[2:]

    def short(self, model: nn.Module) -> Figures:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        times = self.turns(model, "short")
        return {"short": times, "gpu": torch.cuda.max_memory_reserved(), "bytes": self.bytes}

    def both(self) -> Figures:
        return self.short(self.model) | {"long": self.turns(self.model, "long")}


def whole() -> Callable[[], Figures]:
    llama = Llama()
    host = torch.zeros(llama.bytes // LAYERS, dtype=torch.uint8, pin_memory=True)
    return lambda: llama.both() | {"copy": copies(torch.empty_like(host, device=GPU), host, LAYERS)}


def ours() -> Callable[[], Figures]:
    import cuda_pinned

    # In a bundle, and in the repository.
    here = Path(__file__).resolve().parent
    sys.path += [str(root / "python/examples") for root in (here, here.parent.parent)]
    llama = Llama()
    importlib.import_module("stream_layers").stream_layers(llama.model.layers)
    return lambda: llama.both() | {"pinned": cuda_pinned.memory_stats().pinned}


def hand() -> Callable[[], Figures]:
    """A flat pinned buffer for each layer, two on the GPU in turn, and no work but the copies."""
    llama = Llama()
    layers, hosts = llama.model.layers, []
    slots = torch.empty(2, llama.bytes // LAYERS // 2, dtype=torch.bfloat16, device=GPU)
    for number, layer in enumerate(layers):
        weights = list(layer.parameters())
        flat = torch.cat([weight.flatten() for weight in weights])
        hosts.append(pinned_like(flat).copy_(flat))
        parts = torch.split(slots[number % 2], [weight.numel() for weight in weights])
        for weight, part in zip(weights, parts, strict=True):
            weight.data = part.view(weight.shape)
    slots[0].copy_(hosts[0])
    side: Any = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    arrived = {0: side.record_event()}

    def before(number: int, *_: object) -> None:
        current, following = torch.cuda.current_stream(), (number + 1) % LAYERS
        side.wait_stream(current)
        with torch.cuda.stream(side):
            slots[following % 2].copy_(hosts[following], non_blocking=True)
        arrived[following] = side.record_event()
        current.wait_event(arrived[number])

    for number, layer in enumerate(layers):
        layer.register_forward_pre_hook(functools.partial(before, number))
    return lambda: llama.both() | {"pinned": pinned_by_pytorch()}


def diffusers() -> Callable[[], Figures]:
    """The fastest of its settings with a stream. `low_cpu_mem_usage` copies on the CPU as well."""
    apply = importlib.import_module("diffusers.hooks").apply_group_offloading
    llama = Llama()
    # It would pin them in the same way, and this lets the settings share them.
    for weight in llama.model.parameters():
        weight.data = pinned_like(weight).copy_(weight)

    def offloaded(level: str, record: bool) -> nn.Module:
        shared = {id(one): nn.Parameter(one.data, False) for one in llama.model.parameters()}
        model: nn.Module = copy.deepcopy(llama.model, shared)
        options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": record}
        apply(model, torch.device(GPU), offload_type=level, **options)
        return model

    def measure() -> Figures:
        found, notes = [], []
        for level in ("block_level", "leaf_level"):
            for record in (True, False):
                try:
                    figures = llama.short(offloaded(level, record))
                    median = statistics.median(figures["short"])
                    found.append((median, level, record, figures))
                    note = f"{median * 1e3:.1f} ms and {figures['gpu'] / 1e9:.2f} GB"
                except Exception as error:
                    note = explain(error)
                notes.append(f"{level}{' with record_stream' * record} {note}")
        if not found:
            return {"error": "; ".join(notes)}
        _, level, record, figures = min(found)
        long = llama.turns(offloaded(level, record), "long")
        settings = f"; the best of {', '.join(notes)}"
        return figures | {"long": long, "pinned": pinned_by_pytorch(), "settings": settings}

    return measure


def down() -> Callable[[], Figures]:
    import cuda_pinned
    import cuda_pinned.torch as cpt

    weights = Llama().model.layers.state_dict()
    ways: dict[str, Callable[[], dict[str, Tensor]]] = {
        "to_cpu": lambda: cpt.to_cpu(weights, async_op=True).wait(),
        "non_blocking": lambda: {k: t.to("cpu", non_blocking=True) for k, t in weights.items()},
    }

    def turn(way: str) -> float:
        # A turn may get the memory of an earlier one, and must not find the right bytes in it.
        for weight in weights.values():
            weight.view(torch.int16).add_(1)
        seconds, got = timed(ways[way])
        for name, weight in weights.items():
            back = got[name].to(GPU, non_blocking=True)
            if not (got[name].is_pinned() and torch.equal(back, weight)):
                raise ValueError(f"{name} is not pinned, or differs, after {way}")
        torch.cuda.synchronize()
        return seconds

    def measure() -> Figures:
        figures: Figures = {"first": {way: turn(way) for way in ways}}
        # Both may pin more in their second turn, and the pool in its third.
        figures |= {way: [turn(way) for _ in range(9)][2:] for way in ways}
        size = sum(weight.nbytes for weight in weights.values())
        layer = torch.zeros(size // LAYERS, dtype=torch.uint8, device=GPU)
        figures["copy"] = copies(pinned_like(layer), layer, LAYERS)
        return figures | {"bytes": size, "pinned": cuda_pinned.memory_stats().pinned}

    return measure


def prepare() -> Callable[[], Figures]:
    torch.set_grad_enabled(False)
    parts = {part.__name__: part for part in (whole, ours, hand, diffusers, down)}
    measure = parts[sys.argv[2]]()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return measure


if __name__ == "__main__":
    serve(prepare)
