"""One more token of a model shaped like Llama 3.2 1B, in bfloat16, over a nearly full cache.

Each call writes the same place of the cache, so all calls are alike.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.gpu.weights import Weights
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, place_of

HEAD, SHARING, EPS, THETA = 64, 4, 1e-5, 500_000.0
"""`SHARING` query heads have one head of keys and values."""


def new_model(weights: Weights, vocabulary: int, capacity: int, width: int, depth: int) -> Any:
    matrix = partial(weights.normal, scale=0.02)
    angles = np.outer(np.arange(capacity), THETA ** (-np.arange(0, HEAD, 2) / HEAD))

    def layer() -> Any:
        return {
            "norm1": weights.full(width, 1),
            "qkv": matrix(width + 2 * width // SHARING, width),
            "mix": matrix(width, width),
            "norm2": weights.full(width, 1),
            "up": matrix(8 * width, width),
            "down": matrix(width, 4 * width),
        }

    return {
        "words": matrix(vocabulary, width),
        "turns": np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32),
        "layers": [layer() for _ in range(depth)],
        "norm": weights.full(width, 1),
    }


def decode(model: Any, cache: Any, tokens: Any, position: Any) -> Any:
    x, written = pa.embedding(model["words"], tokens), []
    xp, half, heads = pa.namespace(x), HEAD // 2, x.shape[1] // HEAD
    cos, sin = xp.unstack(xp.take(model["turns"], position, axis=0)[0, ...])
    for layer, (keys, values) in zip(model["layers"], cache, strict=True):
        qkv = pa.linear(pa.rms_norm(x, layer["norm1"], eps=EPS), layer["qkv"])
        qkv, end = xp.reshape(qkv, (x.shape[0], -1, 1, HEAD)), heads + heads // SHARING
        a, b = qkv[:, :end, :, :half], qkv[:, :end, :, half:]
        qk = xp.astype(xp.concat([a * cos - b * sin, b * cos + a * sin], axis=-1), x.dtype)
        keys = pa.scatter(keys, position, qk[:, heads:, ...], axis=2, inplace=True)
        values = pa.scatter(values, position, qkv[:, end:, ...], axis=2, inplace=True)
        written.append((keys, values))
        mixed = pa.attention(qk[:, :heads, ...], keys, values, causal=True, offset=position[0])
        x = x + pa.linear(xp.reshape(mixed, x.shape), layer["mix"])
        both = pa.linear(pa.rms_norm(x, layer["norm2"], eps=EPS), layer["up"])
        gate, up = xp.unstack(xp.reshape(both, (x.shape[0], 2, -1)), axis=1)
        x = x + pa.linear(pa.silu(gate) * up, layer["down"])
    return pa.linear(pa.rms_norm(x, model["norm"], eps=EPS), model["words"]), written


def threading_cache(f: Callable[..., Any], model: Any, cache: Any, *given: Any) -> Work:
    """Calls of `f`, each of which uses up the cache that the last one returned."""

    def work() -> Any:
        nonlocal cache
        logits, cache = f(model, cache, *given)
        return logits

    return work


def in_torch(place: str, compiled: bool, *args: Any) -> Work:
    import torch
    import torch.nn.functional as F

    def decode(model: Any, cache: Any, tokens: Any, position: Any) -> Any:
        x = F.embedding(tokens, model["words"])
        (count, width), (cos, sin) = x.shape, model["turns"][position][0]
        heads, capacity = width // HEAD, len(model["turns"])
        seen = (torch.arange(capacity, device=x.device) <= position).view(1, 1, 1, -1)
        for layer, (keys, values) in zip(model["layers"], cache, strict=True):
            qkv = F.linear(F.rms_norm(x, [width], layer["norm1"], EPS), layer["qkv"])
            qk, v = qkv.view(count, -1, 1, HEAD).tensor_split([heads + heads // SHARING], 1)
            a, b = qk.chunk(2, -1)
            qk = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)
            keys[:, :, position], values[:, :, position] = qk[:, heads:], v
            # The heads that share keys become one head's queries, which a fused kernel can mask.
            q = qk[:, :heads].reshape(count, -1, SHARING, HEAD)
            mixed = F.scaled_dot_product_attention(q, keys, values, seen)
            x = x + F.linear(mixed.reshape(x.shape), layer["mix"])
            both = F.linear(F.rms_norm(x, [width], layer["norm2"], EPS), layer["up"])
            gate, up = both.chunk(2, -1)
            x = x + F.linear(F.silu(gate) * up, layer["down"])
        return F.linear(F.rms_norm(x, [width], model["norm"], EPS), model["words"])

    *arrays, position = pa.to_device(args, f"torch:{place}", copy=True)
    # The tuning makes a product with one row a generated kernel, as is usual for decoding.
    tuning = {"coordinate_descent_tuning": place != "cpu"}
    f = torch.compile(decode, dynamic=False, options=tuning) if compiled else decode
    work = partial(torch.no_grad()(f), *arrays, position.long())

    @functools.cache
    def captured() -> Any:
        with torch.cuda.stream(torch.cuda.Stream()):
            work()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, work()

    def replay() -> Any:
        graph, logits = captured()
        graph.replay()
        return logits

    return work if place == "cpu" else replay


def in_jax(*args: Any) -> Work:
    import jax
    import jax.numpy as jnp

    def norm(x: Any, weight: Any) -> Any:
        wide = x.astype("float32")
        scale = jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + EPS)
        return (wide * scale * weight).astype(x.dtype)

    @jax.default_matmul_precision("default")
    def decode(model: Any, cache: Any, tokens: Any, position: Any) -> Any:
        x, written, (cos, sin) = model["words"][tokens], [], model["turns"][position[0]]
        heads, seen = x.shape[1] // HEAD, jnp.arange(len(model["turns"])) <= position
        put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=position[0], axis=2)
        for layer, (keys, values) in zip(model["layers"], cache, strict=True):
            qkv = (norm(x, layer["norm1"]) @ layer["qkv"].T).reshape(len(x), -1, 1, HEAD)
            qk, v = jnp.split(qkv, [heads + heads // SHARING], 1)
            a, b = jnp.split(qk, 2, -1)
            qk = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
            keys, values = put(keys, qk[:, heads:]), put(values, v)
            written.append((keys, values))
            q = qk[:, :heads].reshape(len(x), -1, SHARING, HEAD)
            scores = jnp.matmul(q, keys.mT, preferred_element_type="float32") * HEAD**-0.5
            mixed = jax.nn.softmax(scores, where=seen).astype(x.dtype) @ values
            x = x + mixed.reshape(x.shape) @ layer["mix"].T
            gate, up = jnp.split(norm(x, layer["norm2"]) @ layer["up"].T, 2, -1)
            x = x + (jax.nn.silu(gate) * up) @ layer["down"].T
        return norm(x, model["norm"]) @ model["words"].T, written

    return threading_cache(jax.jit(decode, donate_argnums=1), *by_hand("jax").moved(args))


def workload(device: str, toy: bool, batch: int) -> Workload:
    vocabulary, capacity, width, depth = (32, 16, 256, 1) if toy else (128256, 1024, 2048, 16)
    weights, place = Weights("bfloat16"), place_of(device)
    model = new_model(weights, vocabulary, capacity, width, depth)
    earlier = partial(weights.normal, batch, width // HEAD // SHARING, capacity, HEAD)
    cache, position = [(earlier(), earlier()) for _ in range(depth)], capacity - 8
    args = model, cache, weights.ids(vocabulary, batch), np.array([position], np.int32)
    peers = {
        "torch under CUDA graphs": partial(in_torch, place, False, *args),
        "torch.compile": partial(in_torch, place, True, *args),
        "jax.jit": partial(in_jax, *args),
    }
    ours = threading_cache(pa.compile(decode), *pa.to_device(args, device, copy=True))
    name = f"a token after {position:,}, Llama of {depth} × {width:,}, batch of {batch}, bfloat16"
    return Workload(name, ours, dict(peers), 1.0, tolerance=0.05)
