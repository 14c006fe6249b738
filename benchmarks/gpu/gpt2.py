"""A training step of GPT-2 small: products in bfloat16, and all else in float32, as by autocast."""

from functools import partial
from typing import Any

import portarr as pa
from benchmarks.gpu.weights import Weights
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, place_of
from portarr import optim

HEAD, LR, DECAY = 64, 6e-4, 0.1


def new_params(weights: Weights, vocabulary: int, context: int, width: int, depth: int) -> Any:
    def dense(rows: int, columns: int) -> Any:
        return weights.normal(rows, columns, scale=0.02), weights.full(rows, 0)

    def norm() -> Any:
        return weights.full(width, 1), weights.full(width, 0)

    def block() -> Any:
        attention = {"norm1": norm(), "qkv": dense(3 * width, width), "mix": dense(width, width)}
        mlp = {"norm2": norm(), "up": dense(4 * width, width), "down": dense(width, 4 * width)}
        return attention | mlp

    return {
        "words": weights.normal(vocabulary, width, scale=0.02),
        "positions": weights.normal(context, width, scale=0.01),
        "blocks": [block() for _ in range(depth)],
        "norm": norm(),
    }


def loss(params: Any, inputs: Any, targets: Any) -> Any:
    x = pa.embedding(params["words"], inputs) + params["positions"]
    xp = pa.namespace(x)

    def linear(*arrays: Any) -> Any:
        return pa.linear(*pa.to_device(arrays, pa.device_of(x), dtype="bfloat16"))

    for block in params["blocks"]:
        qkv = linear(pa.layer_norm(x, *block["norm1"]), *block["qkv"])
        heads = xp.permute_dims(xp.reshape(qkv, (*x.shape[:2], 3, -1, HEAD)), (2, 0, 3, 1, 4))
        mixed = xp.permute_dims(pa.attention(*xp.unstack(heads), causal=True), (0, 2, 1, 3))
        x = x + linear(xp.reshape(mixed, x.shape), *block["mix"])
        hidden = linear(pa.layer_norm(x, *block["norm2"]), *block["up"])
        x = x + linear(pa.gelu(hidden, approximate=True), *block["down"])
    logits = linear(pa.layer_norm(x, *params["norm"]), params["words"])
    return pa.cross_entropy(xp.astype(logits, xp.float32), targets)


def in_portarr(device: str, params: Any, batch: Any) -> Work:
    @pa.compile
    def descend(state: Any, params: Any, batch: Any) -> Any:
        value, grads = pa.value_and_grad(loss)(params, *batch)
        return *optim.update(state, params, grads, inplace=True), value

    params, batch = pa.to_device((params, batch), device, copy=True)
    state = optim.setup(optim.AdamW(lr=LR, weight_decay=DECAY), params)

    def work() -> Any:
        nonlocal state, params
        state, params, value = descend(state, params, batch)
        return value

    return work


def in_torch(place: str, mode: str, params: Any, batch: Any) -> Work:
    import torch
    import torch.nn.functional as F

    def loss(params: Any, inputs: Any, targets: Any) -> Any:
        with torch.autocast(inputs.device.type, torch.bfloat16):
            x = F.embedding(inputs, params["words"]) + params["positions"]
            width = x.shape[-1:]
            for block in params["blocks"]:
                qkv = F.linear(F.layer_norm(x, width, *block["norm1"]), *block["qkv"])
                heads = qkv.reshape(*x.shape[:2], 3, -1, HEAD).permute(2, 0, 3, 1, 4)
                mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
                x = x + F.linear(mixed.transpose(1, 2).reshape(x.shape), *block["mix"])
                hidden = F.linear(F.layer_norm(x, width, *block["norm2"]), *block["up"])
                x = x + F.linear(F.gelu(hidden, approximate="tanh"), *block["down"])
            logits = F.linear(F.layer_norm(x, width, *params["norm"]), params["words"])
            return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    rule = partial(torch.optim.AdamW, lr=LR, weight_decay=DECAY, fused=True)
    return by_hand("torch").step(loss, rule, params, batch, place, mode)


def in_jax(place: str, params: Any, batch: Any) -> Work:
    import jax
    import optax

    common, fused = by_hand("jax"), None if place == "cpu" else "cudnn"
    attention = partial(jax.nn.dot_product_attention, is_causal=True, implementation=fused)

    def linear(*arrays: Any) -> Any:
        return common.linear(*(x.astype("bfloat16") for x in arrays))

    @jax.default_matmul_precision("default")
    def loss(params: Any, inputs: Any, targets: Any) -> Any:
        x = params["words"][inputs] + params["positions"]
        for block in params["blocks"]:
            qkv = linear(common.norm(x, *block["norm1"]), *block["qkv"])
            mixed = attention(*jax.numpy.unstack(qkv.reshape(*x.shape[:2], 3, -1, HEAD), axis=2))
            x = x + linear(mixed.reshape(x.shape), *block["mix"])
            hidden = linear(common.norm(x, *block["norm2"]), *block["up"])
            x = x + linear(jax.nn.gelu(hidden), *block["down"])
        logits = linear(common.norm(x, *params["norm"]), params["words"])
        return common.cross_entropy(logits.astype("float32"), targets)

    return common.step(loss, optax.adamw(LR, weight_decay=DECAY), params, batch)


def workload(device: str, toy: bool) -> Workload:
    # GPT-2's 50,257 tokens are padded to a multiple of 64, as is usual.
    count, vocabulary, context, *body = (2, 32, 8, 64, 1) if toy else (8, 50304, 1024, 768, 12)
    weights, place = Weights(), place_of(device)
    params = new_params(weights, vocabulary, context, *body)
    tokens = weights.ids(vocabulary, count, context + 1)
    args = params, (tokens[:, :-1].copy(), tokens[:, 1:].copy())
    peers = {
        "torch.compile": partial(in_torch, place, "default", *args),
        "torch.compile with CUDA graphs": partial(in_torch, place, "reduce-overhead", *args),
        "jax.jit": partial(in_jax, place, *args),
    }
    name = f"training step, GPT-2 of {body[1]} × {body[0]}, {count} × {context:,} tokens, bfloat16"
    return Workload(name, in_portarr(device, *args), dict(peers), 1.0, tolerance=3e-3)
