#!/usr/bin/env python3
"""Writes real bf16 data for `cuda-pinned bench packed`: FOLDER/weights.bin and FOLDER/kv.bin.

    pip install numpy 'tokenizers==0.22.*' huggingface_hub
    dev/scripts/model_samples.py FOLDER

Both come from SmolLM2-135M-Instruct, and are made of blocks of 32 KiB. The weights are blocks at
even steps through the whole model. The KV cache is what all its layers keep for 256 tokens of
English, with keys and values apart, each laid out as [token, head, channel].
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 16384  # values
WEIGHT_BLOCKS = 256
TOKENS = 256


def widen(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(values: np.ndarray) -> np.ndarray:
    """The nearest bf16, with ties to even."""
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def read_model() -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """All the weights in the file's order, and each tensor by name, as bf16 bits."""
    file = np.memmap(hf_hub_download(MODEL, "model.safetensors"), np.uint8, "r")
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header = json.loads(file[8:start].tobytes())
    header.pop("__metadata__", None)
    everything, tensors = file[start:].view(np.uint16), {}
    for name, entry in header.items():
        if entry["dtype"] != "BF16":
            raise SystemExit(f"{name} is {entry['dtype']}, not BF16")
        begin, end = entry["data_offsets"]
        tensors[name] = everything[begin // 2 : end // 2].reshape(entry["shape"])
    return everything, tensors


def kv_cache(tensors: dict[str, np.ndarray], tokens: list[int]) -> np.ndarray:
    """Runs the model, which has Llama's architecture, over the tokens."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    heads, count = config["num_attention_heads"], len(tokens)
    width, group = config["hidden_size"] // heads, heads // config["num_key_value_heads"]
    angles = np.outer(np.arange(count), config["rope_theta"] ** (-np.arange(0, width, 2) / width))
    cos, sin = (f(angles)[:, None].astype(np.float32) for f in (np.cos, np.sin))
    mask = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def rotate(x: np.ndarray) -> np.ndarray:
        low, high = np.split(x, 2, -1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        scale = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / scale * widen(tensors[f"{name}.weight"])  # type: ignore[no-any-return]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return widen(narrow(x @ widen(tensors[f"{name}.weight"]).T))

    x, cache = widen(tensors["model.embed_tokens.weight"][tokens]), []
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{part}_proj").reshape(count, -1, width) for part in "qkv"
        )
        q, k = rotate(q), rotate(k)
        cache += [narrow(k), narrow(v)]
        k, v = k.repeat(group, 1), v.repeat(group, 1)
        scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / width**0.5 + mask
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
        x = x + linear(mixed.transpose(1, 0, 2).reshape(count, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")

    # A model that is run wrongly still fills a cache, but cannot predict its text.
    logits = linear(norm(x, "model.norm"), "model.embed_tokens")
    right = (logits.argmax(-1)[:-1] == tokens[1:]).mean()
    print(f"the model predicts {right:.0%} of the tokens")
    if right < 0.2:
        raise SystemExit("the forward pass is wrong")
    return np.stack(cache)


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes real bf16 data for `bench packed`.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    everything, tensors = read_model()
    starts = np.linspace(0, len(everything) // BLOCK - 1, WEIGHT_BLOCKS).astype(int) * BLOCK
    np.stack([everything[at : at + BLOCK] for at in starts]).tofile(folder / "weights.bin")

    text = " ".join((Path(__file__).parents[2] / "LICENSE-APACHE").read_text().split())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    kv_cache(tensors, tokenizer.encode(text).ids[:TOKENS]).tofile(folder / "kv.bin")


if __name__ == "__main__":
    main()
