"""Runs a transformers model with two of its layers on the GPU. The others wait packed on the host.

python stream_layers.py MODEL_FOLDER "A prompt"
"""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import cuda_pinned
import cuda_pinned.torch as cpt
import torch
from torch import Tensor, nn


class PackedLayer:
    """A layer's weights as one buffer, since each packed tensor costs the link a pause."""

    def __init__(self, layer: nn.Module) -> None:
        self.weights = list(layer.requires_grad_(False).parameters())
        self.shapes = [weight.shape for weight in self.weights]
        if len({weight.dtype for weight in self.weights}) != 1:
            raise ValueError("a layer's weights must have one dtype")
        flat = torch.cat([weight.flatten() for weight in self.weights])
        self.packed = cpt.offload(cpt.to_cuda(flat))
        self.coming: cpt.Pending[Tensor] | None = None
        self.drop()

    def fetch(self) -> cpt.Pending[Tensor]:
        self.coming = self.coming or self.packed.restore(async_op=True)
        return self.coming

    def use(self) -> None:
        flat, self.coming = self.fetch().wait(), None  # The stream waits, and the host goes on.
        parts = flat.split([shape.numel() for shape in self.shapes])  # type: ignore[no-untyped-call]
        for weight, part, shape in zip(self.weights, parts, self.shapes, strict=True):
            weight.data = part.view(shape)

    def drop(self) -> None:
        """Inference changes no weight, so the packed copy stays good and nothing is sent down."""
        for weight in self.weights:
            weight.data = weight.new_empty(0)


def stream_layers(layers: Iterable[nn.Module]) -> None:
    """Takes the weights out of `layers`, which run in order, and fetches each for its turn."""
    modules = list(layers)
    packed = [PackedLayer(module) for module in modules]
    cuda_pinned.trim()  # Packing needed more room than its result does.

    def before(number: int, *_: object) -> None:
        packed[number - 1].drop()
        packed[number].fetch()  # It is on its way already, except in the very first turn.
        packed[(number + 1) % len(packed)].fetch()  # Before the wait, so the link never idles.
        packed[number].use()

    for number, module in enumerate(modules):
        module.register_forward_pre_hook(functools.partial(before, number))


def main(folder: str, prompt: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    stream_layers(model.model.layers)
    cpt.to_cuda(model)  # What is left: the embeddings, the last norm and the head.
    inputs = cpt.to_cuda(tokenizer(prompt, return_tensors="pt"))
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))


if __name__ == "__main__":
    main(*sys.argv[1:])
