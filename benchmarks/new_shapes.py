"""What a new length costs a compiled function that has already run with others."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import portarr as pa
from benchmarks.harness import Row, show
from examples import chat, transformer
from portarr import optim

Step = Callable[[int], Any]
"""Some work on a batch of that length."""
RANK, LR = 8, 1e-4
ADAPTED = "query", "value"
TOKENS = np.random.default_rng(0).integers(100, 10_000, 256, np.int32)


def transformer_gradient(depth: int = 6) -> Step:
    params = transformer.new_params(depth=depth)

    @pa.compile
    @pa.value_and_grad
    def gradient(params: Any, tokens: Any) -> Any:
        positions = params["position"][: tokens.shape[1] - 1, :]
        return transformer.loss(params | {"position": positions}, tokens[:, :-1], tokens[:, 1:])

    text = TOKENS.reshape(2, -1) % transformer.VOCABULARY
    return lambda length: gradient(params, text[:, : length + 1].copy())[0]


def new_adapters(model: chat.Model) -> list[dict[str, tuple[Any, Any]]]:
    """For each adapted matrix, the two thin ones whose product is added to it."""
    rng = np.random.default_rng(0)

    def pair(rows: int, columns: int) -> tuple[Any, Any]:
        down = rng.normal(0, columns**-0.5, (RANK, columns)).astype(np.float32)
        return down, np.zeros((rows, RANK), np.float32)

    return [{name: pair(*getattr(x, name).shape) for name in ADAPTED} for x in model.layers]


def lora_loss(adapters: Any, model: chat.Model, turns: Any, tokens: Any) -> Any:
    xp = pa.namespace(model.words)
    count, half = tokens.shape[0] - 1, model.head_width // 2
    cos, sin = xp.unstack(turns[:, :count, :])

    def adapted(x: Any, weight: Any, down: Any, up: Any) -> Any:
        down, up = (xp.astype(thin, x.dtype, copy=False) for thin in (down, up))
        return pa.linear(x, weight) + pa.linear(pa.linear(x, down), up)

    def heads(x: Any) -> Any:
        return xp.moveaxis(xp.reshape(x, (count, -1, 2 * half)), 0, 1)

    def turned(x: Any) -> Any:
        a, b = x[..., :half], x[..., half:]
        return xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1)

    x = pa.embedding(model.words, tokens[:-1])
    for layer, adapter in zip(model.layers, adapters, strict=True):
        h = pa.rms_norm(x, layer.attention_norm, eps=model.eps)
        queries = turned(heads(adapted(h, layer.query, *adapter["query"])))
        keys = turned(heads(pa.linear(h, layer.key)))
        values = heads(adapted(h, layer.value, *adapter["value"]))
        mixed = pa.attention(queries, keys, values, causal=True)
        x = x + pa.linear(xp.reshape(xp.moveaxis(mixed, 0, 1), (count, -1)), layer.merge)
        h = pa.rms_norm(x, layer.mlp_norm, eps=model.eps)
        h = pa.silu(pa.linear(h, layer.gate)) * pa.linear(h, layer.expand)
        x = x + pa.linear(h, layer.contract)
    logits = pa.linear(pa.rms_norm(x, model.norm, eps=model.eps), model.words)
    return pa.cross_entropy(logits, tokens[1:])


def lora_step(model: chat.Model) -> Step:
    adapters, turns = new_adapters(model), chat.new_cache(model, len(TOKENS)).turns
    state = optim.setup(optim.AdamW(lr=LR, weight_decay=0.0), adapters)

    @pa.compile
    def descend(adapters: Any, state: Any, *others: Any) -> Any:
        value, grads = pa.value_and_grad(lora_loss)(adapters, *others)
        optim.update(state, adapters, grads, inplace=True)
        return value

    return lambda length: descend(adapters, state, model, turns, TOKENS[: length + 1])


def lora_step_in_torch(adapters: Any, dtype: str = "float32") -> Step:
    model = AutoModelForCausalLM.from_pretrained(chat.MODEL, dtype=getattr(torch, dtype))
    model.requires_grad_(False)
    adapters = pa.fmap(partial(torch.tensor, requires_grad=True), adapters)
    optimiser = torch.optim.AdamW(pa.leaves(adapters), LR, weight_decay=0.0, fused=True)

    def adapted(down: Any, up: Any, module: Any, inputs: Any, y: Any) -> Any:
        return y + inputs[0] @ down.T.to(y.dtype) @ up.T.to(y.dtype)

    for layer, adapter in zip(model.model.layers, adapters, strict=True):
        layer.self_attn.q_proj.register_forward_hook(partial(adapted, *adapter["query"]))
        layer.self_attn.v_proj.register_forward_hook(partial(adapted, *adapter["value"]))

    def descend(length: int) -> Any:
        tokens = torch.tensor(TOKENS[: length + 1]).long()
        logits = model(tokens[None, :-1], use_cache=False).logits[0]
        value = torch.nn.functional.cross_entropy(logits, tokens[1:])
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
        return value.detach()

    return descend


def cost_of_a_new_length(step: Step, lengths: Sequence[int]) -> float:
    """The median CPU time by which the first call with a length exceeds the second."""

    def seconds(length: int) -> float:
        start = time.thread_time()
        step(length)
        return time.thread_time() - start

    step(max(lengths) + 1)
    return statistics.median(seconds(length) - seconds(length) for length in lengths)


def epoch(model: chat.Model) -> Row:
    """One step for each length. The two take turns, and must agree on every loss."""
    steps = lora_step(model), lora_step_in_torch(new_adapters(model))
    first, *lengths = np.random.default_rng(0).choice(range(32, 160), 31, replace=False).tolist()
    totals = [0.0, 0.0]
    for step in steps:
        step(first)
    for length in lengths:
        losses = []
        for i, step in enumerate(steps):
            time.sleep(0.15)  # for the other's idle threads to stop spinning
            start = time.perf_counter()
            losses.append(float(step(length)))
            totals[i] += time.perf_counter() - start
        np.testing.assert_allclose(losses[0], losses[1], 1e-3)
    work = "LoRA on SmolLM2-135M, an epoch of 30 unseen lengths from 32 to 160, numpy"
    return Row(work, totals[0], "transformers", totals[1], 1.0)


def rows() -> Iterator[Row]:
    seconds = cost_of_a_new_length(transformer_gradient(), range(20, 60, 3))
    work = "a new length, gradient of a transformer of 6 × 128, numpy"
    yield Row(work, seconds, "its budget", 0.075, 1.0)
    model = pa.to_device(chat.load_model(), "numpy", dtype="float32")
    seconds = cost_of_a_new_length(lora_step(model), range(20, 60, 5))
    yield Row("a new length, LoRA step on SmolLM2-135M, numpy", seconds, "its budget", 0.225, 1.0)
    yield epoch(model)


if __name__ == "__main__":
    show(rows())
