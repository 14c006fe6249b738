"""Draws and dropout on NumPy, beside torch's and NumPy's own generators."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F

import portarr as pa
from benchmarks.harness import Row, compare, memory, show

SHAPES = [(32, 128, 768), (64, 512)]
RATE = 0.1


def _case(shape: tuple[int, ...]) -> Iterator[Row]:
    key, rng = pa.random.key(0), np.random.default_rng(0)
    x = rng.standard_normal(shape, np.float32)
    tensor, leaf = torch.from_numpy(x), torch.from_numpy(x).requires_grad_()
    yield compare(
        f"dropout {shape}",
        lambda: pa.dropout(x, RATE, key),
        {"torch": lambda: F.dropout(tensor, RATE)},
        0.4,
    )
    yield compare(
        f"dropout and its gradient {shape}",
        lambda: pa.vjp(lambda x: pa.dropout(x, RATE, key), x)[1](x),
        {"torch": lambda: torch.autograd.grad(F.dropout(leaf, RATE), leaf, tensor)},
        1.25,
    )
    yield compare(
        f"normal {shape}",
        lambda: pa.random.normal(key, shape),
        {"torch": lambda: torch.randn(shape), "NumPy": lambda: rng.standard_normal(shape, "f4")},
        1,
    )
    yield compare(
        f"uniform {shape}",
        lambda: pa.random.uniform(key, shape),
        {"torch": lambda: torch.rand(shape), "NumPy": lambda: rng.random(shape, "f4")},
    )


def _distributions(count: int) -> Iterator[Row]:
    key, rng, random = pa.random.key(0), np.random.default_rng(0), pa.random
    each, weights = rng.uniform(0.1, 50, count).astype("f4"), rng.dirichlet(np.ones(1000))
    pairs = {
        "gamma, a = 2.5": (
            lambda: random.gamma(key, count, a=2.5),
            lambda: rng.standard_gamma(2.5, count, "f4"),
        ),
        "beta, a = 2, b = 5": (
            lambda: random.beta(key, count, a=2, b=5),
            lambda: rng.beta(2, 5, count),
        ),
        "poisson, a rate for each": (
            lambda: random.poisson(key, count, rate=each),
            lambda: rng.poisson(each),
        ),
        "binomial, n = 100, p = 0.3": (
            lambda: random.binomial(key, count, n=100, p=0.3),
            lambda: rng.binomial(100, 0.3, count),
        ),
        "choice by 1000 weights": (
            lambda: random.choice(key, 1000, count, p=weights),
            lambda: rng.choice(1000, count, p=weights),
        ),
    }
    for name, (ours, theirs) in pairs.items():
        yield compare(f"{name} ({count},)", ours, {"NumPy": theirs})


def rows() -> Iterator[Row]:
    for shape in SHAPES:
        yield from _case(shape)
    yield from _distributions(1_000_000)
    key, shape = pa.random.key(0), (10 * SHAPES[0][0], *SHAPES[0][1:])
    yield memory(f"dropout {shape}", lambda x: pa.dropout(x, RATE, key), np.ones(shape, np.float32))
    yield memory(f"normal {shape}", lambda: pa.random.normal(key, shape))


if __name__ == "__main__":
    show(rows())
