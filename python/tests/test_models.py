"""Loading into modules: `into=` and `load_model`, held against safetensors' own."""

import copy
import os
import warnings
from pathlib import Path

import cuda_pinned.torch as cpt
import pytest
import safetensors.torch as reference
import torch
from cuda_pinned import ArgumentError, CheckpointError, MismatchError
from gpus import all_same, on, same
from torch import nn
from torch._subclasses import FakeTensorMode


def tied():
    model = nn.Sequential(nn.Embedding(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 64, bias=False))
    model[2].weight = model[0].weight
    model[1].running_mean.normal_()
    return model


@pytest.fixture
def saved(tmp_path):
    model = tied()
    reference.save_model(model, str(tmp_path / "model.safetensors"))
    return model.state_dict()


def test_a_file_that_has_tied_weights_once_fills_a_state_dict(gpu, tmp_path, saved):
    state = on(gpu, tied()).state_dict()
    state["rows"] = state["0.weight"][3:5]
    loaded = cpt.load_file(tmp_path, into=state)
    assert all_same(loaded, saved | {"rows": saved["0.weight"][3:5]})


def test_into_never_stays_unfilled_in_silence(tmp_path):
    reference.save_file({"m.a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "model.safetensors")
    into = {"a": torch.zeros(2), "b": torch.zeros(2)}
    with pytest.raises(CheckpointError, match="no tensor 'a'"):
        cpt.load_file(tmp_path, into=into)
    for names in (["m.a"], ["m.a", "b"], []):
        with pytest.raises(ArgumentError, match=r"into\['a'\] would not be filled"):
            cpt.load_file(tmp_path, into=into, names=names)
    assert not into["b"].any()
    assert list(cpt.load_file(tmp_path, into=into, names=["b"])) == ["b"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_is_filled_in_place_and_stays_tied(gpu, tmp_path, saved, dtype):
    model, expected = on(gpu, tied().to(dtype)), tied().to(dtype)
    before = [(p, p.data_ptr()) for p in model.parameters()]
    assert cpt.load_model(model, tmp_path) == ([], [])
    expected.load_state_dict(saved)
    assert all_same(model.state_dict(), expected.state_dict())
    for now, (then, address) in zip(model.parameters(), before, strict=True):
        assert now is then and now.data_ptr() == address


def test_meta_parameters_are_made_on_the_device(gpu, tmp_path, saved):
    with torch.device("meta"):
        model = tied().append(nn.Linear(2, 2)).append(nn.BatchNorm1d(2))
    model[0].weight.requires_grad_(False).marker = "kept"
    with pytest.raises(MismatchError, match=r"3\.weight"):
        cpt.load_model(model, tmp_path, device="cuda")
    assert all(tensor.is_meta for tensor in model.state_dict().values())

    missing, _ = cpt.load_model(model, tmp_path, strict=False, device="cuda")
    assert all_same(model[:3].state_dict(), saved)
    assert all(gpu.holds(tensor) for tensor in model[:3].state_dict().values())
    assert model[2].weight is model[0].weight and isinstance(model[0].weight, nn.Parameter)
    assert (model[0].weight.requires_grad, model[0].weight.marker) == (False, "kept")
    assert {name for name, t in model.state_dict().items() if t.is_meta} == set(missing)
    assert {"3.weight", "4.running_var"} < set(missing)


def test_missing_and_unexpected_names_are_those_of_safetensors(tmp_path):
    path = tmp_path / "model.safetensors"
    reference.save_file(
        {"0.weight": torch.ones(64, 8), "1.odd": torch.ones(1), "x": torch.ones(1)}, path
    )
    model = tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="Unexpected keys"):
        cpt.load_model(model, path)
    assert all_same(model.state_dict(), before)
    ours, theirs = cpt.load_model(model, path, False), reference.load_model(tied(), path, False)
    assert list(map(sorted, ours)) == list(map(sorted, theirs))
    assert model[2].weight.eq(1).all()
    with pytest.raises(MismatchError, match=r"\[64, 8\] in .*\[9, 8\] in the model"):
        cpt.load_model(nn.Sequential(nn.Embedding(9, 8)), path, strict=False)


def test_tied_weights_that_are_stored_twice_must_agree(gpu, tmp_path):
    state = tied().state_dict()
    cpt.save_file(state, tmp_path / "model.safetensors")
    assert cpt.load_model(on(gpu, tied()), tmp_path) == ([], [])
    cpt.save_file(state | {"2.weight": state["0.weight"] + 1}, tmp_path / "model.safetensors")
    hooked = tied()
    hooked[2]._register_load_state_dict_pre_hook(lambda *_: None)
    for model in (on(gpu, tied()), hooked):
        assert cpt.load_model(model, tmp_path, strict=False) == ([], ["2.weight"])
        assert same(model[2].weight, state["0.weight"])
    with pytest.raises(ArgumentError, match="tied to another"):
        cpt.load_file(tmp_path, into=tied().state_dict())


def test_hooks_and_strided_parameters_load_as_with_load_state_dict(gpu, tmp_path):
    def build():
        normed = nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
        return nn.Sequential(normed, nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last))

    # PyTorch's hook renames what its older weight norm saved.
    state = {
        "0.weight_g": torch.rand(4, 1),
        "0.weight_v": torch.rand(4, 3),
        "0.bias": torch.rand(4),
    }
    state |= {"1.weight": torch.rand(4, 3, 2, 2), "1.bias": torch.rand(4)}
    reference.save_file(state, tmp_path / "model.safetensors")
    model, expected, seen = on(gpu, build()), build(), []
    model[1].register_load_state_dict_post_hook(lambda conv, _: seen.append(conv.bias.clone()))
    expected.load_state_dict(state)
    assert cpt.load_model(model, tmp_path) == ([], [])
    assert all_same(model.state_dict(), expected.state_dict()) and same(seen[0], state["1.bias"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_needs_no_second_copy_on_the_gpu(torch_cuda, tmp_path, dtype):
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, "cuda") for _ in range(64)))
    cpt.save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.to(dtype)
    torch.cuda.reset_peak_memory_stats()
    cpt.load_model(model, tmp_path)
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert extra <= (0 if dtype is torch.float32 else 288 << 20)


def expect_as_safetensors(gpu, folder, build):
    """`build` makes an untrained model that has the checkpoint's names, or some of them."""
    files = sorted(Path(folder).glob("model*.safetensors"))
    stored = {name: t for file in files for name, t in reference.load_file(file).items()}
    assert all_same(cpt.load_file(folder, "cuda"), stored)
    assert all_same(dict(cpt.iter_tensors(folder, "cuda", max_bytes=1 << 20)), stored)

    expected, filled, loaded = build(), on(gpu, build()), on(gpu, build())
    unexpected = expected.load_state_dict(stored, strict=False).unexpected_keys
    cpt.load_file(folder, into=filled.state_dict())
    assert list(map(sorted, cpt.load_model(loaded, folder, False))) == [[], sorted(unexpected)]
    with torch.device("meta"):
        made = build()
    cpt.load_model(made, folder, False, "cuda")
    for model in (filled, loaded, made):
        assert all_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_what_transformers_saves_loads(gpu, transformers, tmp_path, kind, shard_size):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(tmp_path, max_shard_size=shard_size)
    expect_as_safetensors(gpu, tmp_path, lambda: auto.from_config(config))


@pytest.mark.parametrize("folder", os.environ.get("CUDA_PINNED_TEST_MODEL", "").split(os.pathsep))
def test_a_real_model_loads(gpu, transformers, folder):
    if not folder:
        pytest.skip("CUDA_PINNED_TEST_MODEL names no folder with a model")
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    expect_as_safetensors(gpu, folder, lambda: kind._from_config(config))


class Scaled(nn.Module):
    """It keeps its own scale if the checkpoint has none."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(2))

    def _load_from_state_dict(self, state, prefix, *others):
        state.setdefault(prefix + "scale", self.scale)
        super()._load_from_state_dict(state, prefix, *others)


def test_a_meta_tensor_that_a_module_keeps_counts_as_missing(tmp_path):
    cpt.save_file({}, tmp_path / "model.safetensors")
    assert cpt.load_model(Scaled(), tmp_path) == ([], [])
    model = Scaled().to("meta")
    assert cpt.load_model(model, tmp_path, strict=False) == (["scale"], [])
    assert model.scale.is_meta


def test_a_hook_may_excuse_names(tmp_path):
    cpt.save_file(
        {"weight": torch.ones(1, 1), "old": torch.ones(1)}, tmp_path / "model.safetensors"
    )
    model = nn.Linear(1, 1)
    model.register_load_state_dict_post_hook(lambda _, keys: keys[0].clear() or keys[1].clear())
    assert cpt.load_model(model, tmp_path) == ([], [])
    assert model.weight == 1


def test_a_model_that_accelerate_has_offloaded_is_refused(accelerate, tmp_path, saved):
    with pytest.raises(ArgumentError, match="offloaded"):
        cpt.load_model(accelerate.cpu_offload(tied(), torch.device("cpu")), tmp_path)


def test_a_destination_that_is_replaced_meanwhile_is_not_freed_under_the_load(gpu, tmp_path):
    cpt.save_file({"weight": torch.ones(500, 500)}, tmp_path / "model.safetensors")
    model, others = on(gpu, nn.Linear(500, 500, False)), []

    def replace(done, total):
        model.weight.data = torch.zeros(1, device=model.weight.device)
        others.append(gpu.put(torch.zeros(500, 500)))

    with gpu.held_stream(0.3):
        cpt.load_model(model, tmp_path, progress=replace)
    assert len(others) > 1 and not any(other.any() for other in others)


def test_a_tensor_without_memory_is_refused(tmp_path, saved):
    with (
        FakeTensorMode(),
        warnings.catch_warnings(action="ignore"),
        pytest.raises((RuntimeError, ArgumentError)),
    ):
        cpt.load_file(tmp_path)
