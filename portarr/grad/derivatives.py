"""`vjp`, `jvp` and `jacobian`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.batching.batch import batched
from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.autodiff import or_zeros
from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device, whereabouts
from portarr.dispatch.dtypes import COMPLEX, INEXACT
from portarr.dispatch.interpreter import Traced, site_of, type_of
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError, GradientError, TreeError
from portarr.grad.gradients import autodiff_of, differentiable, without_escapes
from portarr.grad.tape import TAPED
from portarr.grad.trees import gradient_tree
from portarr.ops.operands import check_functions
from portarr.primitives import shapes
from portarr.standard.constants import real
from portarr.standard.creation import eye
from portarr.standard.elementwise import add
from portarr.standard.operands import cast, copy, filled
from portarr.tree.flat import Flat, pick, replaced_at
from portarr.tree.path import Path, quoted
from portarr.tree.walk import walk


class _OfTrees:
    """A function of a tree, as one from its arrays that train to its results' arrays."""

    def __init__(self, f: Callable[..., Any], x: Any) -> None:
        self.f, self.given = f, walk(x)
        self.chosen, self.backend = differentiable(self.given)
        self.arrays = pick(self.given.leaves, self.chosen)

    def __call__(self, arrays: list[Array]) -> list[Array]:
        return without_escapes(self.backend, lambda: self._results(arrays))

    def _results(self, arrays: list[Array]) -> list[Array]:
        leaves = replaced_at(self.given.leaves, self.chosen, arrays)
        self.made = walk(as_array(self.f(self.given.structure.fill(leaves))))
        for path, y in zip(self.made.paths, self.made.leaves, strict=True):
            if whereabouts(y)[0] is not self.backend:
                raise GradientError(
                    f"f returned an array on {array_device(y)} at {quoted(path)}, and no "
                    f"derivative crosses from {self.backend.name}; keep the whole of f on one"
                )
        return self.made.leaves

    def result(self, ys: list[Array]) -> Any:
        return self.made.structure.fill(ys)

    def gradient(self, grads: list[Array]) -> Any:
        nothing = [None] * len(self.given.leaf_slots)
        return gradient_tree(self.given, replaced_at(nothing, self.chosen, grads))


def _matched(name: str, tree: Any, flat: Flat, arrays: dict[int, Array]) -> dict[int, list[Array]]:
    """For each of some leaves of `flat`, the distinct arrays that `tree` has at its paths."""
    given = walk(tree)
    at = {path: given.objects[slot] for path, slot in given.ends(given.node_at)}
    found: dict[int, dict[int, Array]] = {i: {} for i in arrays}
    for path, i in flat.occurrences():
        above = [Path(path.keys[:n]) for n in range(len(path.keys))]
        if path not in at and i in arrays and not any(at.get(up, 0) is None for up in above):
            raise TreeError(f"{name} has no array at {quoted(path)}; give one there, or None")
        if (value := at.pop(path, None)) is not None and i in arrays:
            found[i][id(value)] = _like(f"{name} at {quoted(path)}", value, arrays[i])
    for path, value in at.items():
        if find_backend(value):
            raise TreeError(
                f"{name} has an array at {quoted(path)}, where there is none to match it"
            )
    return {i: [*distinct.values()] for i, distinct in found.items()}


def _like(what: str, value: Any, x: Array) -> Array:
    """A user's `dx` or `dy` for the array `x`, checked and in its dtype."""
    shape, dtype = type_of(x)
    if isinstance(value, int | float | complex | np.number) and not shape:
        if np.iscomplexobj(value) and dtype not in COMPLEX:
            raise ArgumentTypeError(f"{what} is complex but its array is not; pass its real part")
        return filled(x, (), dtype, value.item() if isinstance(value, np.number) else value)
    if not find_backend(value) or tuple(value.shape) != shape:
        found = f"shape {tuple(value.shape)}" if find_backend(value) else type(value).__name__
        raise ArgumentError(f"{what} must be an array of shape {shape}, not of {found}")
    if whereabouts(value)[0] is not whereabouts(x)[0]:
        raise DeviceError(
            f"{what} is on {array_device(value)}, and not on {array_device(x)}; move it with "
            "to_device"
        )
    return cast(value, dtype)


def _kept_apart(x: Array) -> Array:
    """`x`, copied if its owner could write to it before a pullback reads it."""
    return copy(x) if not isinstance(x, Traced) and backend_of(x).mutable else x


def vjp(f: Callable[[Any], Any], x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`f(x)`, and its pullback: the function from a gradient of that result to the one of `x`.

    All are trees. Gradients are laid out as `value_and_grad` lays them out, and None is zero.

    >>> y, pullback = vjp(lambda x: x * x, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    array([ 2., 40.])
    """
    check_functions("vjp", f=f)
    function = _OfTrees(f, x)
    function.arrays = [*map(_kept_apart, function.arrays)]
    ys, pull = autodiff_of(function.backend).vjp(function, function.arrays)
    made, taped = function.made, autodiff_of(function.backend) is TAPED
    inexact = {i: y for i, y in enumerate(ys) if dtype_of(y) in INEXACT}

    def pullback(dy: Any) -> Any:
        parts = _matched("dy", dy, made, inexact)
        dys = [functools.reduce(add, parts[i]) if parts.get(i) else None for i in range(len(ys))]
        if not inexact:
            return function.gradient(or_zeros([None] * len(function.arrays), function.arrays))
        # A stand-in can follow only the tape, and the library's autodiff may have made `pull`.
        if autodiff_of(function.backend) is TAPED and not taped:
            return function.gradient(TAPED.vjp(function, function.arrays)[1](dys))
        return function.gradient(pull(or_zeros(dys, ys)))

    return function.result([*map(_kept_apart, ys)]), pullback


def jvp(f: Callable[[Any], Any], x: Any, dx: Any) -> tuple[Any, Any]:
    """`f(x)`, and its derivative in the direction `dx`. All are trees, and None is zero.

    A tied array takes its direction from the first path that has one.

    >>> jvp(lambda x: x * x, np.array([1.0, 2.0]), np.array([1.0, 10.0]))
    (array([1., 4.]), array([ 2., 40.]))
    """
    check_functions("jvp", f=f)
    function = _OfTrees(f, x)
    trained = dict(zip(function.chosen, function.arrays, strict=True))
    parts = _matched("dx", dx, function.given, trained).values()
    dxs = or_zeros([found[0] if found else None for found in parts], function.arrays)
    ys, dys = autodiff_of(function.backend).jvp(function, function.arrays, dxs)
    return function.result(ys), gradient_tree(function.made, [*map(real, dys)])


def jacobian(f: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that returns the derivative of each of `f`'s results by its first argument.

    In place of each array of the result is a tree like that argument's gradient, whose arrays have
    the result's axes and then their own. Applied twice, it gives the Hessian.

    >>> jacobian(jacobian(lambda x: x[0] * x[0] * x[1]))(np.array([1.0, 2.0]))
    array([[4., 2.],
           [2., 0.]])
    """
    check_functions("jacobian", f=f)

    @functools.wraps(f, updated=())
    def derivative(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        function = _OfTrees(lambda x: f(x, *args, **kwargs), x)
        ys, pull = TAPED.vjp(function, function.arrays)

        def of_result(i: int, y: Array) -> Any:
            shape, dtype = type_of(y)
            if dtype in COMPLEX:
                raise GradientError(
                    f"jacobian takes real results, and that at {quoted(function.made.paths[i])} is "
                    f"{dtype}; return its real and imaginary parts"
                )
            size, site = math.prod(shape), site_of(y)
            basis = shapes.reshape(eye(site, size, dtype=dtype), (size, *shape))
            one = lambda dy: pull(replaced_at([None] * len(ys), [i], [dy]))  # noqa: E731
            rows = batched(one, site, size, [True], [basis])
            return function.gradient(
                [copy(shapes.reshape(g, (*shape, *g.shape[1:]))) for g in rows]
            )

        trees = [of_result(i, y) if dtype_of(y) in INEXACT else None for i, y in enumerate(ys)]
        return gradient_tree(function.made, trees)

    return derivative
