"""`fmap` against the C++ tree maps, which keep no identity cache."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import optree
import torch

import portarr as pa
from benchmarks.harness import Row, compare, show


def model(leaves: int, make: Callable[[int], Any]) -> Any:
    """Blocks of five layers, each with a weight and a bias."""
    names = "query", "key", "value", "up", "down"
    return [
        {name: {"weight": make(2), "bias": make(2)} for name in names} for _ in range(leaves // 10)
    ]


def rows() -> Iterator[Row]:
    def same(x: Any) -> Any:
        return x

    for work, tree in [
        ("10,000 NumPy arrays in nested dicts", model(10_000, np.ones)),
        ("10,000 torch tensors in nested dicts", model(10_000, torch.ones)),
        ("10,000 NumPy arrays in one dict", {f"p{i}": np.ones(2) for i in range(10_000)}),
    ]:
        peers = {"optree": optree.tree_map, "jax.tree.map": jax.tree.map}
        timed = {name: partial(peer, same, tree) for name, peer in peers.items()}
        yield compare(f"fmap, {work}", partial(pa.fmap, same, tree), timed, 2.5)

    large, small = model(100_000, np.ones), [model(10_000, np.ones) for _ in range(10)]
    tenths = {"itself, on ten trees of 10,000": lambda: [pa.fmap(same, tree) for tree in small]}
    yield compare("fmap, 100,000 arrays", partial(pa.fmap, same, large), tenths)


if __name__ == "__main__":
    show(rows())
