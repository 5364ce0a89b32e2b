"""The example, and the manual's way to save while training goes on."""

import copy
import re
import runpy
from pathlib import Path

import cuda_pinned.torch as cpt
import pytest
import torch
from cuda_pinned import _native
from cuda_pinned.torch import _cuda
from gpus import NewStream, all_same, same
from test_async import memory_of

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_streamed_layers_give_the_plain_models_output(gpu, transformers, monkeypatch, mode, count):
    stream_layers = runpy.run_path(ROOT / "python/examples/stream_layers.py")["stream_layers"]
    sizes = {"vocab_size": 99, "hidden_size": 256, "intermediate_size": 512}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_hidden_layers=count)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokens, plain = gpu.put(torch.arange(9)[None]), cpt.to_cuda(copy.deepcopy(model))
    stream_layers(model.model.layers)
    cpt.to_cuda(model)

    memories, on_gpu, empty = [], [], _cuda.empty

    def allocate(*arguments):
        tensor = empty(*arguments)
        memories.append(memory_of(tensor))
        on_gpu.append(sum(memory() is not None for memory in memories))
        return tensor

    monkeypatch.setattr(_cuda, "empty", allocate)
    for name in ("pack", "start_pack", "start_download"):
        monkeypatch.setattr(_native, name, lambda *_: pytest.fail("weights were sent down"))
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: gpu.catch_up())
    with mode():
        expected = plain(tokens).logits
        with gpu.held_stream():
            for _ in range(3):
                assert same(model(tokens).logits, expected)
    gpu.synchronize()
    assert max(on_gpu) == min(count, 2) and len(on_gpu) == 3 * count + (count > 1)


def test_the_manuals_checkpoint_has_the_weights_of_its_step(gpu, has_gpu, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (snippet,) = (block for block in blocks if "def save_in_background" in block)
    names = {"torch": torch, "cpt": cpt}
    exec(snippet, names)

    model, inputs = cpt.to_cuda(torch.nn.Linear(512, 512)), gpu.put(torch.ones(4, 512))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    step()
    if not has_gpu:
        # Only now, since the optimizer imports parts of PyTorch that look at the real class.
        monkeypatch.setattr(torch.cuda, "Stream", NewStream)
    with gpu.held_stream():
        step()
        expected = copy.deepcopy(model.state_dict())
        saved = names["save_in_background"](model, tmp_path / "step.safetensors")
        step()
        saved.result()
    gpu.synchronize()
    names["saver"].shutdown()
    assert all_same(cpt.load_file(tmp_path / "step.safetensors", "cpu"), expected)
    assert not all_same(model.state_dict(), expected)
