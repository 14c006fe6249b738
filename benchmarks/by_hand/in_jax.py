"""The programs in JAX, each under `jax.jit`. Each maker takes NumPy's arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from benchmarks.harness import Work
from examples.transformer import HEAD


def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return x @ weight.T if bias is None else x @ weight.T + bias


def conv(x: Any, weight: Any, bias: Any) -> Any:
    return lax.conv(x, weight, (1, 1), "SAME") + bias[:, None, None]


def norm(x: Any, weight: Any, bias: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(
        x.var(-1, keepdims=True) + 1e-5
    ) * weight + bias


def cross_entropy(logits: Any, labels: Any) -> Any:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def digits_loss(params: Any, images: Any, labels: Any) -> Any:
    x = conv(jax.nn.relu(conv(images, *params["conv1"])), *params["conv2"])
    x = jax.nn.relu(lax.reduce_window(x, -math.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"))
    return cross_entropy(linear(x.reshape(len(x), -1), *params["dense"]), labels)


def transformer_loss(params: Any, inputs: Any, targets: Any) -> Any:
    x = params["embed"][inputs] + params["position"]
    for block in params["blocks"]:
        qkv = linear(norm(x, *block["norm1"]), *block["qkv"]).reshape(*x.shape[:2], 3, -1, HEAD)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x = x + linear(mixed.reshape(x.shape), *block["mix"])
        hidden = jax.nn.gelu(linear(norm(x, *block["norm2"]), *block["up"]), approximate=False)
        x = x + linear(hidden, *block["down"])
    return cross_entropy(linear(norm(x, *params["norm"]), params["embed"]), targets)


def moved(tree: Any) -> Any:
    return jax.tree.map(lambda x: jnp.array(x) if isinstance(x, np.ndarray) else x, tree)


def ready(tree: Any) -> Any:
    """On a GPU every contender runs ahead, and the benchmark waits for the device."""
    return jax.block_until_ready(tree) if jax.default_backend() == "cpu" else tree


def step(loss: Callable[..., Any], rule: Any, params: Any, batch: Any) -> Work:
    """A training step that donates its parameters and its state."""
    params, batch = moved((params, batch))
    state = rule.init(params)

    @partial(jax.jit, donate_argnums=(0, 1))
    def descend(params: Any, state: Any, batch: Any) -> Any:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = rule.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def work() -> Any:
        nonlocal params, state
        params, state, value = descend(params, state, batch)
        return ready(value)

    return work


def call(f: Callable[..., Any], *args: Any) -> Work:
    """`f` under a jit, for which ints are static."""
    jitted = jax.jit(f, static_argnums=[i for i, x in enumerate(args) if isinstance(x, int)])
    args = moved(args)
    return lambda: ready(jitted(*args))


@jax.grad
def ode_gradient(params: Any, x: Any, steps: int) -> Any:
    w1, b1, w2 = params
    x, _ = lax.scan(lambda x, _: (x + jnp.tanh(x @ w1 + b1) @ w2 / steps, None), x, length=steps)
    return jnp.sum(x * x)


def sinkhorn(scores: Any, steps: int) -> Any:
    n, m = scores.shape

    def sweep(_: Any, scales: Any) -> Any:
        rows = -math.log(n) - jax.nn.logsumexp(scores + scales[1], 1, keepdims=True)
        return rows, -math.log(m) - jax.nn.logsumexp(scores + rows, 0, keepdims=True)

    return lax.fori_loop(0, steps, sweep, (jnp.zeros((n, 1)), jnp.zeros((1, m))))


def tiny_loss(params: Any, x: Any, y: Any) -> Any:
    (w1, b1), (w2, b2) = params["hidden"], params["out"]
    return jnp.mean((jnp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)


def halved(tree: Any) -> Any:
    return jax.tree.map(lambda x: x * 0.5 + 1, tree)


per_example = jax.vmap(jax.grad(digits_loss), (None, 0, 0))


def mlp_loss(params: Any, x: Any, labels: Any) -> Any:
    for layer in params[:-1]:
        x = jnp.tanh(linear(x, *layer))
    return cross_entropy(linear(x, *params[-1]), labels)


def hessian_product(params: Any, v: Any, *batch: Any) -> Any:
    return jax.jvp(lambda p: jax.grad(mlp_loss)(p, *batch), (params,), (v,))[1]
