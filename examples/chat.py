"""Stream an answer from SmolLM2, a small Llama, from one source on every backend.

python examples/chat.py --device torch:cpu "Why is the sky blue?"

In float32, one seed samples the same text on every backend.
"""

import argparse
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import portarr as pa

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
END = "<|im_end|>"
GROUP = 32

Array = Any


@dataclass
class Quantised:
    """A matrix as small integers, each of which stands for itself times a scale.

    With 8 bits, `codes` are int8 and each row has a scale. With 4, they are uint8 of the shape
    `(rows, groups, GROUP / 2)`, each holds two numbers from -8 to 7, and each group has a scale.
    """

    codes: Array
    scales: Array


@dataclass
class Layer:
    attention_norm: Array
    query: Array
    key: Array
    value: Array
    merge: Array
    mlp_norm: Array
    gate: Array
    expand: Array
    contract: Array


@dataclass
class Model:
    words: Array
    """The embeddings, which also turn the last states into logits."""
    layers: list[Layer]
    norm: Array
    head_width: int
    eps: float
    theta: float


@dataclass
class Cache:
    """What a text's earlier tokens leave for later ones. No array ever changes its shape."""

    layers: list[tuple[Array, Array]]
    """Keys and values, each `(heads, capacity, head_width)`."""
    turns: Array
    """The cosines and sines of the rotary embedding, `(2, capacity, head_width / 2)`."""
    length: Array
    """How many tokens it holds. As an int, each new value would be a new capture."""


def file_of(name: str, file: str) -> Path:
    """A file of the model that has this folder, or this name on the Hub."""
    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))


def load_model(name: str = MODEL) -> Model:
    """The weights, on NumPy and in the file's dtype. The first call downloads them (270 MB)."""
    config = json.loads(file_of(name, "config.json").read_text())
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rotary.get("rope_type", rotary.get("type", "default")) == "default"
    plain &= not (config.get("attention_bias") or config.get("mlp_bias"))
    if config.get("model_type") != "llama" or not (plain and config.get("tie_word_embeddings")):
        raise ValueError(f"{name} is no Llama with tied embeddings, plain rotary ones and no bias")
    file = pa.load(file_of(name, "model.safetensors"))

    def layer(name: str) -> Layer:
        return Layer(
            attention_norm=file[f"{name}.input_layernorm.weight"],
            query=file[f"{name}.self_attn.q_proj.weight"],
            key=file[f"{name}.self_attn.k_proj.weight"],
            value=file[f"{name}.self_attn.v_proj.weight"],
            merge=file[f"{name}.self_attn.o_proj.weight"],
            mlp_norm=file[f"{name}.post_attention_layernorm.weight"],
            gate=file[f"{name}.mlp.gate_proj.weight"],
            expand=file[f"{name}.mlp.up_proj.weight"],
            contract=file[f"{name}.mlp.down_proj.weight"],
        )

    layers = [layer(f"model.layers.{i}") for i in range(config["num_hidden_layers"])]
    return Model(
        words=file["model.embed_tokens.weight"],
        layers=layers,
        norm=file["model.norm.weight"],
        head_width=layers[0].query.shape[0] // config["num_attention_heads"],
        eps=config["rms_norm_eps"],
        theta=(config | rotary)["rope_theta"],
    )


def quantised(weight: Array, bits: int) -> Quantised:
    """The nearest matrix of 8 or 4 bits to one on NumPy."""
    rows = np.asarray(weight, np.float32)
    if bits == 8:
        scales = np.abs(rows).max(axis=1, keepdims=True) / 127
        return Quantised(np.rint(rows / np.where(scales, scales, 1)).astype(np.int8), scales)
    groups = rows.reshape(len(rows), -1, math.gcd(GROUP, rows.shape[1]))
    scales = np.take_along_axis(groups, np.abs(groups).argmax(axis=2, keepdims=True), axis=2) / -8
    codes = (np.rint(groups / np.where(scales, scales, 1)).clip(-8, 7) + 8).astype(np.uint8)
    low, high = np.split(codes, 2, axis=2)
    return Quantised(low | high << 4, scales)


def in_bits(model: Model, bits: int) -> Model:
    """The model with quantised matrices. The embeddings keep 8 bits, as 4 would cost most there."""
    layers = pa.fmap(lambda x: quantised(x, bits) if x.ndim == 2 else x, model.layers)
    return replace(model, words=quantised(model.words, 8), layers=layers)


def unpacked(weight: Array | Quantised) -> Array:
    """The matrix as floats. Under `compile`, a product computes them as it reads the codes."""
    if not isinstance(weight, Quantised):
        return weight
    codes, scales, xp = weight.codes, weight.scales, pa.namespace(weight.scales)
    if codes.ndim == 3:
        pairs = xp.astype(codes, xp.int32)
        codes = xp.concat([pairs & 15, pairs >> 4], axis=2) - 8
    return xp.reshape(xp.astype(codes, scales.dtype) * scales, (codes.shape[0], -1))


def linear(x: Array, weight: Array | Quantised) -> Array:
    return pa.linear(x, unpacked(weight))


def new_cache(model: Model, capacity: int) -> Cache:
    """An empty cache for so many tokens, on the model's device and in its precision."""
    width = model.head_width
    angles = np.outer(np.arange(capacity), model.theta ** (-np.arange(0, width, 2) / width))
    shapes = [(pa.leaves([x.key])[0].shape[0] // width, capacity, width) for x in model.layers]
    layers = [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for shape in shapes]
    turns = np.stack([np.cos(angles), np.sin(angles)])
    return pa.adapt(Cache(layers, turns, np.zeros((), np.int32)), like=model.norm)


def states(model: Model, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
    """The last layer's state at each token, and the cache with them added. It uses up `cache`."""
    xp = pa.namespace(model.norm)
    count, half = tokens.shape[0], model.head_width // 2
    places = cache.length + xp.cumulative_sum(xp.ones_like(tokens), dtype=tokens.dtype) - 1
    cos, sin = xp.unstack(xp.take(cache.turns, places, axis=1))

    def heads(x: Array, weight: Array) -> Array:
        return xp.moveaxis(xp.reshape(linear(x, weight), (count, -1, 2 * half)), 0, 1)

    def turned(x: Array) -> Array:
        a, b = x[..., :half], x[..., half:]
        return xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x, layers = unpacked(pa.fmap(lambda part: xp.take(part, tokens, axis=0), model.words)), []
    for layer, (keys, values) in zip(model.layers, cache.layers, strict=True):
        h = pa.rms_norm(x, layer.attention_norm, eps=model.eps)
        keys = pa.scatter(keys, places, turned(heads(h, layer.key)), axis=1, inplace=True)
        values = pa.scatter(values, places, heads(h, layer.value), axis=1, inplace=True)
        layers.append((keys, values))
        # The offset shows each query the earlier tokens, and hides the cache's empty end.
        queries = turned(heads(h, layer.query))
        mixed = pa.attention(queries, keys, values, causal=True, offset=cache.length)
        x = x + linear(xp.reshape(xp.moveaxis(mixed, 0, 1), (count, -1)), layer.merge)
        h = pa.rms_norm(x, layer.mlp_norm, eps=model.eps)
        h = pa.silu(linear(h, layer.gate)) * linear(h, layer.expand)
        x = x + linear(h, layer.contract)
    length = xp.asarray(cache.length + count)  # NumPy's sum is a scalar, and no array
    return pa.rms_norm(x, model.norm, eps=model.eps), replace(cache, layers=layers, length=length)


def forward(model: Model, cache: Cache, tokens: Array) -> tuple[Array, Cache]:
    """The logits of what follows `tokens`, and the cache of `states`."""
    x, cache = states(model, cache, tokens)
    return linear(x[-1:, :], model.words)[0, :], cache


def advance(
    model: Model, cache: Cache, tokens: Array, key: Array, temperature: float, top_k: int
) -> tuple[Array, Cache]:
    """`forward`, and then one of the `top_k` likeliest tokens, in an array of shape `(1,)`."""
    logits, cache = forward(model, cache, tokens)
    xp = pa.namespace(logits)
    best, ids = pa.top_k(xp.astype(logits, xp.float32), top_k)
    pick = pa.random.categorical(pa.random.fold_in(key, cache.length), best[None, :] / temperature)
    return xp.astype(xp.take(ids, pick), tokens.dtype), cache


decode = pa.compile(advance)
"""The decoding step. Every token of an answer has the same signature, so it is captured once."""


def generate(
    model: Model,
    prompt: Sequence[int],
    count: int,
    seed: int = 0,
    temperature: float = 0.6,
    top_k: int = 40,
) -> Iterator[int]:
    """The `count` tokens that follow `prompt`, each as soon as it is sampled."""
    device = pa.device_of(model)
    tokens, key = pa.to_device(np.array(prompt, np.int32), device), pa.random.key(seed, device)
    cache = new_cache(model, len(prompt) + count)
    for i in range(count):
        step = decode if i else advance  # the prompt's shape comes once, and repays no capture
        tokens, cache = step(model, cache, tokens, key, temperature, top_k)
        yield int(tokens[0])


def answer(args: argparse.Namespace) -> None:
    if not (args.temperature > 0 and args.top_k > 0 and args.tokens > 0):
        raise ValueError("--temperature, --top-k and --tokens must be above 0; --top-k 1 is greedy")
    device = pa.Device(args.device)
    model = load_model(args.model)
    model = pa.to_device(
        in_bits(model, args.bits) if args.bits else model, device, dtype=args.dtype
    )
    tokenizer = Tokenizer.from_str(file_of(args.model, "tokenizer.json").read_text("utf-8"))
    prompt = tokenizer.encode(PROMPT.format(args.question)).ids
    text = DecodeStream()  # which holds back a token that ends inside a character
    for token in generate(model, prompt, args.tokens, args.seed, args.temperature, args.top_k):
        if token == tokenizer.token_to_id(END):
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("question")
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--dtype", default="float32", help="or bfloat16, the file's own")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="keep the weights as integers")
    parser.add_argument("--model", default=MODEL, help="another SmolLM2, on the Hub or in a folder")
    parser.add_argument("--tokens", type=int, default=200, help="the most in the answer")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--top-k", type=int, default=40, help="how many tokens to sample among")
    try:
        answer(parser.parse_args(argv))
    except (pa.PortarrError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
