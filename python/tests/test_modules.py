"""Modules that move, leave and come back in place."""

import copy
import gc
import itertools
import linecache
import sys
import weakref
from functools import partial

import cuda_pinned
import cuda_pinned.torch as cpt
import pytest
import torch
from cuda_pinned import OffloadedError, _native
from gpus import all_same, on, same
from torch import nn


def trained():
    """A model with ties, buffers and gradients."""
    model = nn.Sequential(nn.Embedding(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 64, bias=False))
    model[2].weight = model[0].weight
    model(torch.arange(9)).square().sum().backward()
    return model


def everything(model):
    gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters()}
    return model.state_dict() | gradients


def test_a_module_moves_in_place_as_one_job(gpu):
    model, reports = trained(), []
    optimizer, expected = torch.optim.SGD(model.parameters(), 1), copy.deepcopy(everything(model))
    parameters = list(model.parameters())
    for move in (cpt.to_cuda, cpt.to_cpu):
        assert move({"model": model}, progress=lambda *r: reports.append(r))["model"] is model
        assert all_same(everything(model), expected)
        assert {gpu.holds(t) for t in everything(model).values()} == {move is cpt.to_cuda}
        assert reports[-1][1] == sum(t.nbytes for k, t in expected.items() if k != "2.weight")
    assert all(a is b and a.is_leaf for a, b in zip(model.parameters(), parameters, strict=True))
    optimizer.step()
    assert same(model[2].weight, expected["0.weight"] - expected["0.weight.grad"])


def test_an_offloaded_module_frees_its_memory_raises_and_comes_back(gpu):
    model = cpt.to_cuda(trained())
    optimizer, expected = torch.optim.SGD(model.parameters(), 1), cpt.to_cpu(everything(model))
    tokens, weight = gpu.put(torch.arange(9)), model[0].weight
    memories = [weakref.ref(t.untyped_storage()) for t in everything(model).values()]
    away = cpt.offload(model)
    assert not any(memory() for memory in memories)
    for use in (
        lambda: model(tokens),
        model.state_dict,
        optimizer.step,
        lambda: cpt.offload(model),
    ):
        with pytest.raises(OffloadedError, match="restore"):
            use()
    assert weight.dtype is torch.float32 and "offloaded" in repr(weight)

    with torch.inference_mode():
        assert away.restore() is model
    assert model[2].weight is weight and type(weight) is nn.Parameter and vars(weight) == {}
    assert all_same(everything(model), expected) and all(map(gpu.holds, everything(model).values()))
    model(tokens).sum().backward()
    optimizer.step()
    stepped = weight.clone()
    assert away.pinned_bytes == 0 and same(away.restore()[0].weight, stepped)


def test_buffers_and_gradients_that_are_views_are_freed(gpu):
    model, values = cpt.to_cuda(nn.Sequential(nn.Linear(2, 2))), torch.randn(4)
    model.register_buffer("mask", gpu.put(values).view(1, 4))
    model[0].register_buffer("mask", model.mask)
    model[0].bias.grad = gpu.put(values)[2:]
    memories = [weakref.ref(t.untyped_storage()) for t in (model.mask, model[0].bias.grad)]
    away = cpt.offload(model)
    assert not any(memory() for memory in memories)
    assert away.restore().mask is model[0].mask
    assert same(model.mask[0], values) and same(model[0].bias.grad, values[2:])


def test_an_offload_between_forward_and_backward_keeps_the_gradients(gpu):
    model, twin = (on(gpu, nn.Linear(4, 4)) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    losses = [one(one(gpu.put(torch.ones(2, 4)))).sum() for one in (model, twin)]
    cpt.offload(model).restore()
    sum(losses).backward()
    assert same(model.weight.grad, twin.weight.grad)


@pytest.mark.parametrize("has_gradients", [False, True])
def test_an_earlier_graph_writes_no_gradient_while_the_module_is_away(gpu, has_gradients):
    model, inputs, seen = cpt.to_cuda(nn.Linear(4, 4)), gpu.put(torch.ones(1, 4)), []
    if has_gradients:
        model.weight.grad, model.bias.grad = (gpu.put(torch.zeros(*s)) for s in ([4, 4], [4]))
    model.bias.register_hook(seen.append)
    loss, away = model(inputs).sum(), cpt.offload(model)
    with pytest.raises(OffloadedError):
        loss.backward()
    away.restore()(inputs).sum().backward()
    assert len(seen) == 1 and all(p.grad.eq(1).all() for p in model.parameters())


def is_interrupted(line, call, files=("_offload.py", "_modules.py")):
    """Raises `KeyboardInterrupt` before that many lines of `files` have run."""
    lines = itertools.count()

    def trace(frame, event, _):
        file = frame.f_code.co_filename
        if not file.endswith(files):
            return None
        # No signal can come between a `with` block and its `__exit__`, but a trace can.
        is_with = linecache.getline(file, frame.f_lineno).lstrip().startswith("with ")
        if event == "line" and not is_with and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("stopped", ["offload", "restore"])
def test_ctrl_c_at_any_line_loses_nothing(gpu, stopped):
    values = torch.randn(2, 2)
    for line in itertools.count():
        model = nn.ParameterList([gpu.put(values)])
        model.register_buffer("tied", model[0].detach())
        call = cpt.offload(model).restore if stopped == "restore" else partial(cpt.offload, model)
        if not is_interrupted(line, call):
            break
        cpt.to_cuda(model)
        assert (type(model[0]), type(model.tied)) == (nn.Parameter, torch.Tensor)
        assert same(model[0], values) and model.tied.data_ptr() == model[0].data_ptr()
        assert vars(model[0]) == vars(model.tied) == {}
        model[0].sum().backward()
    assert line > 30


def test_a_module_is_not_lost_with_the_result_of_offload(gpu):
    model = cpt.to_cuda(trained())
    expected = cpt.to_cpu(everything(model))
    cpt.offload(model)
    gc.collect()
    assert all_same(everything(cpt.to_cuda(model)), expected)


def test_a_failure_leaves_a_module_as_it_was(gpu, monkeypatch):
    def fail(*_):
        raise cuda_pinned.OutOfMemoryError("on purpose")

    model = cpt.to_cuda(trained())
    before = {name: tensor.data_ptr() for name, tensor in everything(model).items()}
    for name, call in {"pack": cpt.offload, "download": cpt.to_cpu}.items():
        monkeypatch.setattr(_native, name, fail)
        with pytest.raises(MemoryError):
            call(model)
        assert {name: tensor.data_ptr() for name, tensor in everything(model).items()} == before


def test_a_recurrent_module_still_runs_without_a_warning(torch_cuda, recwarn):
    model, steps = cpt.to_cuda(nn.LSTM(8, 8, 2)), torch.ones(3, 1, 8, device="cuda")
    expected = model(steps)[0]
    assert same(cpt.offload(model).restore()(steps)[0], expected)
    assert not recwarn


def test_a_transformers_model_and_its_cache_leave_and_come_back(gpu, transformers):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model, tokens = cpt.to_cuda(model), gpu.put(torch.arange(9)[None])
    with torch.no_grad():
        output = model(tokens)
    away = cpt.offload(model)
    with pytest.raises(OffloadedError):
        model(tokens)
    assert same(away.restore()(tokens).logits, output.logits)
    assert type(cpt.to_cpu(output)) is type(output) and not gpu.holds(cpt.to_cpu(output).logits)

    cache = output.past_key_values
    with pytest.raises(TypeError, match=r"layer\.keys"):
        cpt.offload(cache)
    pairs = cpt.to_cuda([(layer.keys, layer.values) for layer in cache.layers])
    assert cpt.offload(pairs).nbytes == 4 * 9 * 32 * 4
