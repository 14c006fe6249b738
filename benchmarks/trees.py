"""`fmap` against the C++ tree maps, which keep no identity cache."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optree
import torch

import portarr as pa
from benchmarks.harness import Row, quickest, show


class Named(NamedTuple):
    weight: Any
    bias: Any


@dataclasses.dataclass
class Layer:
    weight: Any
    bias: Any


PAIRS: dict[str, Callable[[Any, Any], Any]] = {
    "dicts": lambda weight, bias: {"weight": weight, "bias": bias},
    "lists": lambda weight, bias: [weight, bias],
    "tuples": lambda weight, bias: (weight, bias),
    "named tuples": Named,
    "dataclasses": Layer,
}


def same(x: Any) -> Any:
    return x


def model(leaves: int, make: Callable[[int], Any]) -> Any:
    """Blocks of five layers, each with a weight and a bias."""
    names = "query", "key", "value", "up", "down"
    return [
        {name: {"weight": make(2), "bias": make(2)} for name in names} for _ in range(leaves // 10)
    ]


def containers() -> Iterator[Row]:
    # By hand, which is quicker than optree's own support for dataclasses.
    optree.register_pytree_node(
        Layer, lambda x: ((x.weight, x.bias), None), lambda _, xs: Layer(*xs), namespace="layers"
    )
    for name, pair in PAIRS.items():
        small, large = ([pair(np.ones(2), np.ones(2)) for _ in range(n)] for n in (5000, 50_000))
        ours = partial(pa.fmap, same, small)
        peer = {"optree": partial(optree.tree_map, same, small, namespace="layers")}
        yield quickest(f"fmap, 5,000 {name} of two arrays", ours, peer, 4)
        tenth = {"itself, on 5,000": ours}
        yield quickest(f"fmap, 50,000 {name}", partial(pa.fmap, same, large), tenth, 15, rounds=15)


def rows() -> Iterator[Row]:
    yield from containers()
    for work, tree in [
        ("10,000 NumPy arrays in nested dicts", model(10_000, np.ones)),
        ("10,000 torch tensors in nested dicts", model(10_000, torch.ones)),
        ("10,000 NumPy arrays in one dict", {f"p{i}": np.ones(2) for i in range(10_000)}),
    ]:
        peers = {"optree": optree.tree_map, "jax.tree.map": jax.tree.map}
        timed = {name: partial(peer, same, tree) for name, peer in peers.items()}
        yield quickest(f"fmap, {work}", partial(pa.fmap, same, tree), timed, 2.5)


if __name__ == "__main__":
    show(rows())
