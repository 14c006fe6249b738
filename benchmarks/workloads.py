"""Whole programs under `compile`. Each function builds one for a device, with its peers."""

import functools
import itertools
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from entropic_transport import distances, sweep
from examples import digits, sinkhorn, transformer
from portarr import optim


class Workload(NamedTuple):
    name: str
    ours: Work
    peers: dict[str, Callable[[], Work]]
    """What makes each peer's work, which returns what ours does. A jit may take a minute."""
    target: float | None = None
    beside: tuple[str, ...] = ()
    """The peers that the target does not count, each of which gets a row of its own."""
    tolerance: float = 1e-3


def by_hand(library: str) -> ModuleType:
    """Imported late, so that a process that only runs portarr has no other library's threads."""
    return import_module(f"benchmarks.by_hand.in_{library}")


def place_of(device: str) -> str:
    """Where torch runs as a peer of this device."""
    return "cuda:0" if "cuda" in device or "cupy" in device else "cpu"


def rivals(device: str, **peers: Callable[[], Work]) -> dict[str, Callable[[], Work]]:
    """JAX and MLX meet their own jit. Any other device meets torch and JAX."""
    names = {"torch": "torch", "inductor": "torch.compile", "jax": "jax.jit", "mlx": "mx.compile"}
    names["graphs"] = "torch.compile with CUDA graphs"
    if (backend := device.partition(":")[0]) in ("jax", "mlx"):
        chosen = [backend]
    else:
        chosen = ["torch", "inductor", "jax", *["graphs"] * (place_of(device) != "cpu")]
    return {names[key]: peers[key] for key in chosen if key in peers}


def aim(device: str, on_host: float) -> float:
    return 1.15 if device.startswith(("jax", "mlx")) else on_host


def finished(work: Work, device: str) -> Work:
    """`work`, which waits for a library that runs ahead as that library's own user would."""
    if device.startswith("jax"):
        wait = import_module("jax").block_until_ready
        return lambda: wait(work())
    if device.startswith("mlx"):
        wait = import_module("mlx.core").synchronize  # a compiled call has started its own work
        return lambda: (work(), wait())[0]
    return work


def called(f: Callable[..., Any], device: str, *args: Any) -> Work:
    return finished(partial(pa.compile(f), *pa.to_device(args, device)), device)


def normal(*shapes: tuple[int, ...], scale: float = 1.0, seed: int = 0) -> list[Any]:
    rng = np.random.default_rng(seed)
    return [rng.normal(0, scale, shape).astype(np.float32) for shape in shapes]


def _steps(device: str, loss: str, lr: float, decay: float, params: Any, batch: Any) -> Any:
    """The peers of a training step by AdamW, of the loss that has this name in each library."""

    def in_torch(jit: str | None) -> Work:
        own, rule = by_hand("torch"), import_module("torch.optim").AdamW
        made = partial(rule, lr=lr, weight_decay=decay, fused=True)
        return own.step(getattr(own, loss), made, params, batch, place_of(device), jit)

    def in_jax() -> Work:
        own, optax = by_hand("jax"), import_module("optax")
        rule = optax.adamw(lr, weight_decay=decay) if decay else optax.adam(lr)
        return own.step(getattr(own, loss), rule, untied, batch)

    def in_mlx() -> Work:
        own, rules = by_hand("mlx"), import_module("mlx.optimizers")
        rule = partial(rules.AdamW, weight_decay=decay) if decay else rules.Adam
        given = own.channels_last(untied, batch) if "conv1" in params else (untied, batch)
        return own.step(getattr(own, loss), rule(lr, bias_correction=True), *given)

    untied = {key: x for key, x in params.items() if key != "head"}
    modes = {"torch": None, "inductor": "default", "graphs": "reduce-overhead"}
    peers = {name: partial(in_torch, mode) for name, mode in modes.items()}
    return rivals(device, **peers, jax=in_jax, mlx=in_mlx)


def digits_batch() -> list[Any]:
    return [x[: digits.BATCH] for x in digits.dataset()[0]]


def digits_step(device: str) -> Workload:
    params, batch = digits.new_run("numpy").params, digits_batch()
    ours = partial(digits.step, digits.new_run(device), *pa.to_device(batch, device))
    peers = _steps(device, "digits_loss", digits.LR, 0, params, batch)
    return Workload("training step, digits net", finished(ours, device), peers, aim(device, 0.8))


def transformer_step(device: str, width: int = 128, depth: int = 2) -> Workload:
    params = transformer.new_params(width, depth)
    run = transformer.new_run(params, device, lr=1e-4)
    batch = transformer.batch(transformer.MANUAL, run.rng)
    return Workload(
        f"training step, transformer of {depth} × {width}",
        finished(partial(transformer.step, run, *pa.to_device(batch, device)), device),
        _steps(device, "transformer_loss", 1e-4, 0.01, params, batch),
        aim(device, 0.8),
    )


def calls(device: str, f: str, *args: Any, libraries: str = "torch jax mlx") -> Any:
    """The peers that call the function that has this name in each library."""

    def of(library: str, *first: Any) -> Work:
        return by_hand(library).call(getattr(by_hand(library), f), *first, *args)

    makers = {name: partial(of, name) for name in libraries.split()}
    if "torch" in makers:
        makers["torch"] = partial(of, "torch", place_of(device))
    return rivals(device, **makers)


def ode_gradient(device: str, steps: int = 200, shape: Any = (16, 4), hidden: int = 32) -> Workload:
    def loss(params: Any, x: Any) -> Any:
        (w1, b1, w2), xp = params, pa.namespace(x)
        x, _ = pa.scan(lambda x, _: (x + xp.tanh(x @ w1 + b1) @ w2 / steps, None), x, length=steps)
        return xp.sum(x * x)

    *params, x = normal((shape[1], hidden), (hidden,), (hidden, shape[1]), shape, scale=0.5)
    return Workload(
        f"gradient of a {steps}-step ODE",
        called(lambda *args: pa.value_and_grad(loss)(*args)[1], device, params, x),
        calls(device, "ode_gradient", params, x, steps),
        aim(device, 1.0),
    )


def sinkhorn_sweeps(device: str, steps: int = 50, size: int = 512) -> Workload:
    def sweeps(scores: Any) -> Any:
        xp = pa.namespace(scores)
        start = xp.zeros_like(scores[:, :1]), xp.zeros_like(scores[:1, :])
        return pa.scan(lambda c, _: (sweep(scores, c[1]), None), start, length=steps)[0]

    scores = (-distances(*sinkhorn.clouds(size, size)) / 0.05).astype(np.float32)
    return Workload(
        f"{steps} Sinkhorn iterations on {size} × {size}",
        called(sweeps, device, scores),
        calls(device, "sinkhorn", scores, steps, libraries="torch jax"),
        aim(device, 0.8),
    )


def tiny_step(device: str, widths: tuple[int, ...] = (8, 10, 10), batch: int = 16) -> Workload:
    """So small a network that a call's own cost is nearly all."""

    def loss(params: Any, x: Any, y: Any) -> Any:
        (w1, b1), (w2, b2), xp = params["hidden"], params["out"], pa.namespace(x)
        return xp.mean((xp.tanh(x @ w1 + b1) @ w2 + b2 - y) ** 2)

    @pa.compile
    def descend(params: Any, state: Any, x: Any, y: Any) -> Any:
        value, grads = pa.value_and_grad(loss)(params, x, y)
        state, params = optim.update(state, params, grads, inplace=True)
        return params, state, value

    layers = (tuple(normal((m, n), (n,), scale=0.3)) for m, n in itertools.pairwise(widths))
    start = dict(zip(("hidden", "out"), layers, strict=True))
    data = normal((batch, widths[0]), (batch, widths[-1]))
    params, x, y = pa.to_device((start, *data), device, copy=True)
    state = optim.setup(optim.Adam(1e-3), params)

    def ours() -> Any:
        nonlocal params, state
        params, state, value = descend(params, state, x, y)
        return value

    def in_jax() -> Work:
        jax, rule = by_hand("jax"), import_module("optax").adam(1e-3)
        return jax.step(jax.tiny_loss, rule, start, data)

    name = f"training step with Adam, two layers of {widths[1]} units"
    target = 1.2 if device.startswith("jax") else 0.8
    return Workload(name, finished(ours, device), {"jax.jit": in_jax}, target)


def one_sum(device: str, size: int = 24) -> Workload:
    (x,) = normal((size,))
    return Workload(
        f"x + 1 of {size} elements",
        called(lambda x: x + 1, device, x),
        {"jax.jit": lambda: by_hand("jax").call(lambda x: x + 1, x)},
        1.2 if device.startswith("jax") else 1.5,
    )


def small_arrays(device: str, count: int = 100) -> Workload:
    tree = {f"layer{i:04}": x for i, x in enumerate(normal(*[(8,)] * count))}
    return Workload(
        f"a call on a tree of {count} small arrays",
        called(lambda tree: pa.fmap(lambda x: x * 0.5 + 1, tree), device, tree),
        {"jax.jit": lambda: by_hand("jax").call(by_hand("jax").halved, tree)},
        1.2 if device.startswith("jax") else 1.0,
    )


def per_example_gradients(device: str) -> Workload:
    params, (images, labels) = digits.new_run("numpy").params, digits_batch()
    images, labels = images[:, None], labels[:, None]
    each = pa.vmap(pa.value_and_grad(digits.loss), (None, 0, 0))
    peers = {
        "torch.func": calls(device, "per_example", params, images, labels.astype(int)).get("torch"),
        "jax.jit": calls(device, "per_example", params, images, labels).get("jax.jit"),
    }
    return Workload(
        f"{len(labels)} per-example gradients, digits net",
        called(lambda *args: each(*args)[1], device, params, images, labels),
        {name: make for name, make in peers.items() if make},
        1.0,
        ("jax.jit",),
    )


def _mlp_loss(params: Any, x: Any, labels: Any) -> Any:
    for layer in params[:-1]:
        x = pa.namespace(x).tanh(pa.linear(x, *layer))
    return pa.cross_entropy(pa.linear(x, *params[-1]), labels)


def _mlp_gradient(params: Any, *batch: Any) -> Any:
    return pa.value_and_grad(_mlp_loss)(params, *batch)[1]


@functools.cache
def _mlp(widths: tuple[int, ...]) -> tuple[Any, ...]:
    """Parameters, a direction among them, and a batch of digits."""
    params, v = (
        [
            tuple(normal((m, n), (m,), scale=n**-0.5, seed=seed))
            for n, m in itertools.pairwise(widths)
        ]
        for seed in (0, 1)
    )
    images, labels = digits_batch()
    return params, v, images.reshape(len(images), -1), labels


def hessian_product(device: str, hidden: tuple[int, ...] = (128, 128)) -> Workload:
    def product(params: Any, v: Any, *batch: Any) -> Any:
        return pa.jvp(lambda p: _mlp_gradient(p, *batch), params, v)[1]

    *args, labels = _mlp((64, *hidden, 10))
    peers = {
        "torch.func.jvp": calls(device, "hessian_forward", *args, labels.astype(int)).get("torch"),
        "torch.func.vjp": calls(device, "hessian_reverse", *args, labels.astype(int)).get("torch"),
        "jax.jit": calls(device, "hessian_product", *args, labels).get("jax.jit"),
    }
    return Workload(
        f"Hessian-vector product, MLP of {len(hidden)} × {hidden[0]}",
        called(product, device, *args, labels),
        {name: make for name, make in peers.items() if make},
        1.0,
        ("jax.jit",),
    )


def mlp_gradient(device: str, hidden: tuple[int, ...] = (128, 128)) -> Work:
    """One gradient of the loss whose Hessian `hessian_product` applies."""
    params, _, *batch = _mlp((64, *hidden, 10))
    return called(_mlp_gradient, device, params, *batch)
