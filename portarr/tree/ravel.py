"""A tree's arrays as one vector."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

from portarr.dispatch.arrays import astype, common_backend, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, INEXACT, promote
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError, TreeError
from portarr.tree.devices import tree_device
from portarr.tree.path import quoted
from portarr.tree.walk import walk

T = TypeVar("T")


def ravel(tree: T) -> tuple[Array, Callable[[Array], T]]:
    """All the arrays of `tree` in one vector, each once, and the function that puts one back.

    The vector's dtype holds every floating array; integers that it would round are refused.

    >>> import numpy as np
    >>> vector, unravel = ravel({"w": np.ones((1, 2)), "b": np.zeros(1)})
    >>> vector, unravel(vector + 1)
    (array([1., 1., 0.]), {'w': array([[2., 2.]]), 'b': array([1.])})
    """
    flat = walk(tree)
    tree_device(flat)
    flat.report_hidden()
    arrays, structure = flat.leaves, flat.structure
    backend = common_backend("ravel", arrays)
    layout = [(tuple(x.shape), dtype_of(x)) for x in arrays]
    common = promote(*(dtype for _, dtype in layout))
    pieces = []
    for i, (x, (_, dtype)) in enumerate(zip(arrays, layout, strict=True)):
        if special := backend_of(x).special(x):
            raise TreeError(f"{quoted(flat.paths[i])} cannot be part of a vector: it is {special}")
        piece = astype(x, common)
        checked = dtype not in INEXACT and dtype != common and backend_of(x).concrete(x)
        if checked and not backend.xp.all(backend.xp.equal(_restore(piece, dtype), x)):
            raise TreeError(
                f"the {dtype} values at {quoted(flat.paths[i])} do not fit the vector's {common}; "
                "leave them out of the tree"
            )
        pieces.append(backend.xp.reshape(piece, (-1,)))
    size = sum(math.prod(shape) for shape, _ in layout)

    def unravel(vector: Array) -> Any:
        xp = backend_of(vector, "vector").xp
        if tuple(vector.shape) != (size,):
            raise ArgumentError(f"vector must have shape ({size},), not {tuple(vector.shape)}")
        leaves, start = [], 0
        for shape, dtype in layout:
            stop = start + math.prod(shape)
            leaves.append(_restore(xp.reshape(vector[start:stop], shape), dtype))
            start = stop
        return structure.fill(leaves)

    return backend.xp.concat(pieces), unravel


def _restore(x: Array, dtype: str) -> Array:
    if dtype_of(x) in COMPLEX and dtype not in COMPLEX:
        x = backend_of(x).xp.real(x)
    return astype(x, dtype)
