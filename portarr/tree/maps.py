"""Mapping over trees, and taking them apart."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.arrays import as_array
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentTypeError
from portarr.tree.align import align
from portarr.tree.flat import Flat
from portarr.tree.structure import Structure
from portarr.tree.walk import IsLeaf, walk

T = TypeVar("T")


def _columns(
    f: Any, tree: Any, rest: tuple[Any, ...], is_leaf: IsLeaf, ties: bool
) -> tuple[Flat, list[list[Any]]]:
    if not callable(f):
        raise ArgumentTypeError(f"f must be a function, not {type(f).__name__}; it comes first")
    flat = walk(tree, is_leaf, ties)
    others = [align(flat, other, f"tree {n}", is_leaf) for n, other in enumerate(rest, 2)]
    flat.report_hidden()
    return flat, [flat.leaves, *others]


def _mapped(flat: Flat, results: list[Any]) -> Any:
    # NumPy's arithmetic turns a 0-d array into a scalar, which would never be a leaf again.
    if any(issubclass(cls, np.generic) for cls in set(map(type, results))):
        for i, (x, y) in enumerate(zip(flat.leaves, results, strict=True)):
            if find_backend(x) and x.ndim == 0 and find_backend(array := as_array(y)):
                results[i] = array
    return flat.replace(results)


def fmap(
    f: Callable[..., Any], tree: T, *rest: Any, is_leaf: IsLeaf = None, ties: bool = True
) -> T:
    """Call `f` on each array of `tree`, with the values at its path in `rest`, and rebuild.

    An object at two paths is visited once and comes out as one object, unless `ties=False`.
    `is_leaf` picks other values for `f`. The input is never changed.

    >>> import numpy as np
    >>> w = np.ones(2)
    >>> out = fmap(lambda x: 2 * x, {"embed": w, "head": w, "name": "tiny"})
    >>> out["embed"], out["embed"] is out["head"], out["name"]
    (array([2., 2.]), True, 'tiny')
    """
    flat, columns = _columns(f, tree, rest, is_leaf, ties)
    return _mapped(flat, [*map(f, *columns)])


def fmap_with_path(
    f: Callable[..., Any], tree: T, *rest: Any, is_leaf: IsLeaf = None, ties: bool = True
) -> T:
    """`fmap`, calling `f(path, x, ...)`. A path is a string; `path.keys` has its parts.

    >>> import numpy as np
    >>> fmap_with_path(lambda path, x: path, {"layers": [{"weight": np.ones(2)}]})
    {'layers': [{'weight': 'layers.0.weight'}]}
    """
    flat, columns = _columns(f, tree, rest, is_leaf, ties)
    return _mapped(flat, [*map(f, flat.paths, *columns)])


def leaves(tree: Any, *, is_leaf: IsLeaf = None, ties: bool = True) -> list[Any]:
    """The arrays of `tree`, each once, in the order that `fmap` visits them.

    >>> import numpy as np
    >>> w = np.ones(2)
    >>> leaves([w, "text", {"again": w}])
    [array([1., 1.])]
    """
    return walk(tree, is_leaf, ties).leaves


def flatten(tree: Any, *, is_leaf: IsLeaf = None, ties: bool = True) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, and a hashable structure from which `unflatten` rebuilds it.

    >>> import numpy as np
    >>> flatten({"w": np.ones(2), "lr": 0.1})
    ([array([1., 1.])], <structure of 1 leaves in 1 containers>)
    """
    flat = walk(tree, is_leaf, ties)
    flat.report_hidden()
    return flat.leaves, flat.structure


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    """The tree that `flatten` took apart, with these leaves exactly as they are given.

    >>> import numpy as np
    >>> _, structure = flatten({"w": np.ones(2), "lr": 0.1})
    >>> unflatten(structure, [np.zeros(1)])
    {'w': array([0.]), 'lr': 0.1}
    """
    if not isinstance(structure, Structure):
        raise ArgumentTypeError(
            f"structure must come from flatten, not be a {type(structure).__name__}; "
            "the order is unflatten(structure, leaves)"
        )
    return structure.fill(list(leaves))
