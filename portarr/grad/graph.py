"""The recorded graph, and the backward pass over it."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

from portarr.dispatch.arrays import as_array, astype
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import HALF

Pull: TypeAlias = Callable[[Any], Iterable[Any]]
"""From the gradient of a result to a gradient for each of its parents."""

_clock = itertools.count()


class Node:
    """How one array was made. It holds what its rule needs, and not the array."""

    __slots__ = ("dtype", "grad", "owned", "parents", "pull", "shape", "time")

    def __init__(
        self, parents: tuple["Node", ...], pull: Pull | None, shape: tuple[int, ...], dtype: str
    ) -> None:
        self.parents, self.pull, self.shape, self.dtype = parents, pull, shape, dtype
        self.time = next(_clock)
        self.grad: Any = None
        self.owned = False
        """Whether nothing else can see the memory of `grad`, which may then be added to."""


@dataclass(frozen=True, slots=True)
class Patch:
    """A gradient that is zero outside one slice per axis, so that a slice costs only its size."""

    slices: tuple[slice, ...]
    values: Array


def backward(backend: Backend, root: Node, seed: Array) -> None:
    """Leave the gradient in `grad` of each input that `root` depends on, and undo the graph."""
    root.grad = seed
    # Latest first: a node is then reached only after everything that was made from it.
    waiting = [(-root.time, root)]
    while waiting:
        node = heapq.heappop(waiting)[1]
        if node.pull is not None:
            for parent in {*node.parents}:
                if parent.grad is None:
                    heapq.heappush(waiting, (-parent.time, parent))
            _pass_back(backend, node, node.pull)


def _pass_back(backend: Backend, node: Node, pull: Pull) -> None:
    parents, grad = node.parents, node.grad
    node.parents, node.pull, node.grad = (), None, None
    for parent, part in zip(parents, pull(grad), strict=True):
        if type(part) is Patch:
            _add_patch(backend, parent, part)
        elif type(part) is dict:  # the gradients of some of a call's several results
            parent.grad = (parent.grad or {}) | part
        else:
            _add(backend, parent, _fit(backend, as_array(part), parent))


def _add(backend: Backend, node: Node, part: Array) -> None:
    if node.grad is None:
        node.grad = part
    elif node.owned:
        node.grad += part
    else:
        node.grad, node.owned = as_array(node.grad + part), backend.mutable


def _add_patch(backend: Backend, node: Node, patch: Patch) -> None:
    if node.grad is None:
        node.grad = backend.full(patch.values, node.shape, node.dtype, 0)
        node.grad[patch.slices] = patch.values
    else:
        if not node.owned:
            node.grad = backend.xp.asarray(node.grad, copy=True)
        node.grad[patch.slices] += patch.values
    node.owned = True


def _fit(backend: Backend, part: Array, node: Node) -> Array:
    """`part` summed over the axes along which the node's array was broadcast, in its dtype."""
    if part.shape != node.shape:
        extra = part.ndim - len(node.shape)
        stretched = (extra + i for i, n in enumerate(node.shape) if n != part.shape[extra + i])
        if backend.dtype_name(part) in HALF:
            part = astype(part, "float32")
        total = backend.xp.sum(part, axis=(*range(extra), *stretched), keepdims=True)
        part = backend.xp.reshape(total, node.shape)
    return part if backend.dtype_name(part) == node.dtype else astype(part, node.dtype)
