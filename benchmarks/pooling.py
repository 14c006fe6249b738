"""Host pooling beside torch and jitted JAX, and its working memory."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import lax
from torch.nn import functional as F

import portarr as pa
from benchmarks.harness import Row, compare, memory, show

# The shape with channels first, the window, its stride and the padding.
CASES = [
    ((16, 64, 112, 112), 3, 2, 1),
    ((32, 64, 56, 56), 2, 2, 0),
    ((32, 256, 14, 14), 3, 1, 1),
    ((1, 3, 1024, 1024), 2, 2, 0),
    ((16, 64, 4096), 4, 4, 0),
    ((2, 32, 32, 48, 48), 2, 2, 0),
]
POOLS: dict[str, tuple[Any, Any]] = {
    "max": (pa.max_pool, pa.max_pool_grad),
    "avg": (pa.avg_pool, pa.avg_pool_grad),
}


def _jax_pool(kind: str, x: Any, window: int, stride: int, padding: int) -> Callable[[], Any]:
    rank = x.ndim - 2
    shapes = (1, 1, *[window] * rank), (1, 1, *[stride] * rank)
    pads = [(0, 0)] * 2 + [(padding, padding)] * rank

    @jax.jit
    def pool(x: Any) -> Any:
        if kind == "max":
            return lax.reduce_window(x, -math.inf, lax.max, *shapes, pads)
        return lax.reduce_window(x, 0.0, lax.add, *shapes, pads) / window**rank

    array = jax.numpy.asarray(x)
    return lambda: pool(array).block_until_ready()


def _case(kind: str, x: Any, window: int, stride: int, padding: int, last: bool) -> Iterator[Row]:
    layout = "last" if last else "first"
    name = f"{window} stride {stride} on {x.shape}, channels {layout}"
    options = {"window": window, "stride": stride, "padding": padding, "channels_last": last}
    forward, backward = (partial(f, **options) for f in POOLS[kind])
    pool = partial(
        getattr(F, f"{kind}_pool{x.ndim - 2}d"), kernel_size=window, stride=stride, padding=padding
    )
    ours = np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x
    dy = forward(ours)
    theirs, their_dy = (torch.from_numpy(a).movedim(-1 if last else 1, 1) for a in (ours, dy))
    peers: dict[str, Callable[[], Any]] = {"torch": lambda: pool(theirs)}
    if not last:
        peers["JAX"] = _jax_pool(kind, x, window, stride, padding)
    yield compare(f"{kind}_pool {name}", lambda: forward(ours), peers, 1 if last else 0.5, 3)

    # The peer is torch's backward pass alone, which has the maxima's indices already.
    leaf = theirs.detach().requires_grad_()
    y = pool(leaf)
    peers = {"torch": lambda: torch.autograd.grad(y, leaf, their_dy, retain_graph=True)}
    yield compare(f"{kind}_pool_grad {name}", lambda: backward(dy, ours), peers, 1, 3)


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for shape, window, stride, padding in CASES:
        x = rng.standard_normal(shape, np.float32)
        for kind in POOLS:
            yield from _case(kind, x, window, stride, padding, False)
            yield from _case(kind, x, window, stride, padding, True)

    tensor = torch.from_numpy(rng.standard_normal(CASES[0][0], np.float32))
    yield compare(
        f"max_pool 3 stride 2 on a torch tensor {CASES[0][0]}",
        lambda: pa.max_pool(tensor, 3, stride=2, padding=1),
        {"torch": lambda: F.max_pool2d(tensor, 3, 2, 1)},
        0.5,
    )

    x = np.ones((160, 64, 112, 112), np.float32)
    for kind, functions in POOLS.items():
        forward, backward = (partial(f, window=3, stride=2, padding=1) for f in functions)
        yield memory(f"{kind}_pool 3 stride 2 on {x.shape}", forward, x)
        yield memory(f"{kind}_pool_grad 3 stride 2 on {x.shape}", backward, forward(x), x)


if __name__ == "__main__":
    show(rows())
