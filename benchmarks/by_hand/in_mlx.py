"""The programs in MLX, each under `mx.compile`. Each maker takes NumPy's arrays."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map

from benchmarks.harness import Work
from examples.transformer import HEAD


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def conv(x: Any, weight: Any, bias: Any) -> Any:
    return mx.conv2d(x, weight, padding=1) + bias


def channels_last(params: Any, batch: Any) -> tuple[Any, Any]:
    """The digits net and its images, laid out as MLX's convolution takes them."""
    weight, bias = params["dense"]
    weight = np.moveaxis(weight.reshape(10, -1, 4, 4), 1, -1).reshape(10, -1)
    convs = {k: (np.moveaxis(params[k][0], 1, -1), params[k][1]) for k in ("conv1", "conv2")}
    return {**convs, "dense": (weight, bias)}, (np.moveaxis(batch[0], 1, -1), batch[1])


def digits_loss(params: Any, images: Any, labels: Any) -> Any:
    x = conv(nn.relu(conv(images, *params["conv1"])), *params["conv2"])
    logits = linear(nn.relu(nn.MaxPool2d(2)(x)).flatten(1), *params["dense"])
    return nn.losses.cross_entropy(logits, labels, reduction="mean")


def transformer_loss(params: Any, inputs: Any, targets: Any) -> Any:
    x, norm = params["embed"][inputs] + params["position"], partial(mx.fast.layer_norm, eps=1e-5)
    for block in params["blocks"]:
        qkv = linear(norm(x, *block["norm1"]), *block["qkv"])
        q, k, v = qkv.reshape(*x.shape[:2], 3, -1, HEAD).transpose(2, 0, 3, 1, 4)
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=HEAD**-0.5, mask="causal")
        x = x + linear(mixed.swapaxes(1, 2).reshape(x.shape), *block["mix"])
        x = x + linear(nn.gelu(linear(norm(x, *block["norm2"]), *block["up"])), *block["down"])
    logits = linear(norm(x, *params["norm"]), params["embed"])
    return nn.losses.cross_entropy(logits, targets, reduction="mean")


def moved(tree: Any) -> Any:
    return tree_map(lambda x: mx.array(x.copy()) if isinstance(x, np.ndarray) else x, tree)


def step(loss: Callable[..., Any], optimiser: Any, params: Any, batch: Any) -> Work:
    # MLX's optimisers take lists, and no None.
    params, batch = moved((_as_lists(params), batch))
    optimiser.init(params)

    @partial(mx.compile, inputs=optimiser.state, outputs=optimiser.state)
    def descend(params: Any, batch: Any) -> Any:
        value, grads = mx.value_and_grad(loss)(params, *batch)
        return optimiser.apply_gradients(grads, params), value

    def work() -> Any:
        nonlocal params
        params, value = descend(params, batch)
        mx.eval(params, optimiser.state, value)
        return value

    return work


def _as_lists(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _as_lists(x) for key, x in tree.items()}
    return [_as_lists(x) for x in tree if x is not None] if isinstance(tree, tuple | list) else tree


def call(f: Callable[..., Any], *args: Any) -> Work:
    compiled, args = mx.compile(f), moved(args)

    def work() -> Any:
        mx.eval(result := compiled(*args))
        return result

    return work


@mx.grad
def ode_gradient(params: Any, x: Any, steps: int) -> Any:
    w1, b1, w2 = params
    for _ in range(steps):
        x = x + mx.tanh(x @ w1 + b1) @ w2 / steps
    return mx.sum(x * x)
