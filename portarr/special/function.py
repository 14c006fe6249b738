"""How a formula becomes a special function, with its arguments' checks and its gradient."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from portarr.compiler.fuse import fuse
from portarr.dispatch import autodiff
from portarr.dispatch.arrays import common_backend, dtype_of, holds_arrays, spread
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.batches import aligned
from portarr.dispatch.calls import with_rule
from portarr.dispatch.dtypes import working_dtype
from portarr.dispatch.interpreter import Traced, Type, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.namespace import SPECIAL
from portarr.dispatch.protocol import Namespace
from portarr.dispatch.registry import find_backend
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentTypeError
from portarr.ops.composite import Composite
from portarr.ops.operands import REAL, checked_dtype, reshaped
from portarr.primitives.elementwise import broadcast_shape
from portarr.standard.operands import (
    FLOAT_KIND,
    as_operand,
    cast,
    common_dtype,
    from_python,
    together,
)

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
Real = TypeVar("Real", bound=Any)
"""An array's type in a formula's public signature. Its bound lets the formula use operators."""
_TAKEN = REAL | {"bool"}


class Special(Composite):
    """The operation of an elementwise formula `f(xp, *arrays)`, used as a decorator.

    Its arrays broadcast, and are all float32 or all float64. With `slopes` it stays one node of a
    program, and no autodiff looks inside, so a branch that is not taken may overflow. Without them
    the formula is differentiated. Formulas and slopes may call other such operations.
    """

    elementwise = True

    def __init__(self, f: Callable[..., Array]) -> None:
        fused = _fused(f.__name__.lstrip("_"), f)

        @functools.wraps(fused)
        def generic(*arrays: Array) -> Array:
            backend = common_backend(self.name, arrays)
            if self.linearises and not isinstance(backend, Wrapper):
                backend.load_routes()
                if theirs := autodiff.registered.get(backend.name):
                    return with_rule(theirs, self, fused, arrays, {})
            return fused(*arrays)

        super().__init__(generic)
        self.infer, self.batch = self._infer, self._batch

    def _infer(self, *arrays: Array) -> Type:
        types = [*map(type_of, arrays)]
        return Type(broadcast_shape(self.name, [x.shape for x in types]), types[0].dtype)

    def _batch(self, size: int, mapped: Sequence[bool], *arrays: Array) -> Array:
        return self(*aligned(mapped, arrays))

    def slopes(self, *slopes: Callable[..., Array]) -> None:
        """Give the derivative in each argument, as a formula `slope(xp, result, *arrays)`."""
        pulls = [_times_gradient(f"{self.name}_grad", slope) for slope in slopes]
        self.gradient_rule = lambda *args: [functools.partial(pull, *args) for pull in pulls]
        self.linearises = True


def _times_gradient(name: str, slope: Callable[..., Array]) -> Callable[..., Array]:
    def pull(xp: Namespace[Array], dy: Array, y: Array, *arrays: Array) -> Array:
        return dy * slope(xp, y, *arrays)

    return _fused(name, pull)


def _fused(name: str, f: Callable[..., Array]) -> Callable[..., Array]:
    """`fuse(f)`, in which no value is one of the scalars that NumPy makes of 0-d arrays."""

    def on_arrays(xp: Namespace[Array], *arrays: Array) -> Array:
        if not any(isinstance(x, np.ndarray) and not x.ndim for x in arrays):
            return f(xp, *arrays)
        y = f(xp, *[x if x.ndim else reshaped(x, (1,)) for x in arrays])
        return y if any(x.ndim for x in arrays) else reshaped(y, ())

    on_arrays.__name__ = name
    return fuse(on_arrays)


def public(function: F) -> F:
    """Make a function of float32 or float64 arrays one of `xp.special`, `taking_any_reals`."""
    return listed(taking_any_reals(function.__name__, function))


def formula(f: Callable[Concatenate[Namespace[Array], P], Real]) -> Callable[P, Real]:
    """Make `f(xp, *arrays)` a `Special`, and that a `public` function of the arrays."""
    operation = Special(f)
    function: Any = functools.wraps(f)(lambda *arrays: operation(*arrays))
    signature = inspect.signature(f)
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    function._operation = operation
    return public(function)


def set_slopes(function: Any, *slopes: Callable[..., Array]) -> None:
    """`Special.slopes`, for a function that `formula` made."""
    function._operation.slopes(*slopes)


def listed(function: F) -> F:
    """Add a function to every namespace's `special`."""
    SPECIAL[function.__name__] = function
    return explainable(function)


def taking_any_reals(name: str, function: Callable[..., Array]) -> Any:
    """`function`, for numbers, lists, and arrays of any real dtype. Numbers alone give a number."""
    signature = inspect.signature(function)
    names = [*signature.parameters]

    def of_numbers(*numbers: float) -> float:
        arrays = [np.asarray(float(x)) for x in numbers]
        return float(contextvars.Context().run(function, *arrays))  # outside any capture

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(names):
            try:
                args = signature.bind(*args, **kwargs).args
            except TypeError as error:
                raise ArgumentTypeError(f"{name}({', '.join(names)}): {error}") from None
        dtypes = {_checked_dtype(name, *pair) for pair in zip(names, args, strict=True)}
        if len(dtypes) == 1 and not dtypes.isdisjoint(("float32", "float64")):
            broadcast_shape(name, [tuple(x.shape) for x in args])
            return function(*args)
        if all(_is_number(x) and not isinstance(x, np.generic) for x in args):
            return Late.apply(of_numbers, *args)
        arrays, dtype = _in_working_dtype(_with_an_array(args))
        broadcast_shape(name, [tuple(x.shape) for x in arrays])
        return cast(function(*arrays), dtype)

    return checked


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or type(x) is Late


def _is_array(x: Any) -> bool:
    return find_backend(x) is not None and not isinstance(x, np.generic)


def _checked_dtype(name: str, argument: str, x: Any) -> str | None:
    """The dtype of an array, or None for a number or a list. Anything else raises."""
    if type(x) in (list, tuple):
        for item in x:
            _checked_dtype(name, argument, item)
    elif isinstance(x, complex):
        raise ArgumentTypeError(f"{name}: {argument} is complex; only real numbers are taken")
    elif isinstance(x, np.generic):
        checked_dtype(name, argument, np.asarray(x), _TAKEN)
    elif not _is_number(x):
        return checked_dtype(name, argument, x, _TAKEN)
    return None


def _with_an_array(args: Sequence[Any]) -> Sequence[Any]:
    """The arguments, of which one at least is an array: NumPy's, if they held no other."""
    arrays = [x for x in spread(args) if _is_array(x)]
    if not arrays:
        return [x if type(x) in (bool, int, float, Late) else np.asarray(x) for x in args]
    return [as_operand(x, site_of(arrays[0])) if holds_arrays(x) else x for x in args]


def _in_working_dtype(args: Sequence[Any]) -> tuple[list[Array], str]:
    """The arguments as float32 or float64 arrays, and the dtype of the result.

    Numbers and lists have no say in that dtype, and are not rounded to a narrower one on the way.
    """
    arrays = [x for x in args if _is_array(x)]
    like = next((x for x in arrays if isinstance(x, Traced)), arrays[0])
    dtype = common_dtype([*map(dtype_of, arrays)], FLOAT_KIND, like)
    wide = working_dtype(dtype)

    def converted(x: Any) -> Any:
        if type(x) in (list, tuple):
            return from_python(site_of(like), x, wide)
        return cast(x, wide) if _is_array(x) else x

    return together([*map(converted, args)]), dtype
