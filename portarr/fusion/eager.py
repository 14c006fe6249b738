"""The `xp` that a rule or a fused function gets when it runs on real arrays.

It is the backend's namespace, and like the tracer's it also takes Python numbers anywhere.
"""

import functools
import math
from typing import Any

import array_api_compat.numpy as host
import numpy as np

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.dtypes import INEXACT, spell
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentTypeError
from portarr.fusion.graph import BINARY, COMPARISONS, LOGICAL, UNARY

_OPERANDS = {
    **dict.fromkeys(BINARY | COMPARISONS | LOGICAL, 2),
    **dict.fromkeys(UNARY | {"logical_not", "square", "reciprocal", "positive", "real", "conj"}, 1),
    **dict.fromkeys(("isnan", "isinf", "isfinite"), 1),
    "where": 3,
}
"""The elementwise functions, and how many arguments each takes."""
NUMBERS = (bool, int, float, np.generic)
_QUICK = {name: getattr(math, name) for name in ("exp", "expm1", "cos")}


def on_numbers(name: str, *args: Any) -> Any:
    """An elementwise function of numbers alone, in double precision and with no warnings."""
    if name in _QUICK and type(args[0]) is float and abs(args[0]) < 700:
        return _QUICK[name](args[0])
    with np.errstate(all="ignore"):
        result = getattr(host, name)(*(float(a) if type(a) is int else a for a in args))
    # A NumPy scalar may be a 0-d array's value, and must go on dividing by zero as arrays do.
    return result[()] if any(isinstance(a, np.generic) for a in args) else result.item()


def copy_of(x: Array) -> Array:
    """A copy that the backend's autodiff follows."""
    return backend_of(x).xp.astype(x, x.dtype, copy=True)


class Namespace:
    """What the eager and the tracing namespaces share."""

    def __getattr__(self, name: str) -> Any:
        if name in _OPERANDS:
            return functools.partial(self._elementwise, name)
        return self._other(name)

    def _elementwise(self, name: str, *args: Any, **options: Any) -> Any:
        if len(args) != _OPERANDS[name] or options:
            raise ArgumentTypeError(
                f"xp.{name} takes exactly {_OPERANDS[name]} positional argument(s) and no "
                "keywords, as in the array API"
            )
        if all(isinstance(arg, NUMBERS) for arg in args):
            return on_numbers(name, *args)
        return self._on_arrays(name, *args)

    def _on_arrays(self, name: str, *args: Any) -> Any:
        raise NotImplementedError

    def _other(self, name: str) -> Any:
        raise NotImplementedError

    def clip(self, x: Any, /, min: Any = None, max: Any = None) -> Any:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)


class Eager(Namespace):
    """New arrays are made beside `like`, and in `dtype` unless another is named."""

    def __init__(self, backend: Backend, like: Array, dtype: str) -> None:
        self._backend, self._like, self._dtype = backend, like, dtype

    def _other(self, name: str) -> Any:
        return getattr(self._backend.xp, name)

    def _on_arrays(self, name: str, *args: Any) -> Any:
        def array(value: Any, dtype: str) -> Array:
            if not isinstance(value, NUMBERS):
                return value
            number = value.item() if isinstance(value, np.generic) else value
            return self._backend.full(self._like, (), dtype, number)

        if name == "pow":  # backends have quicker and more exact ways with a plain exponent
            return args[0] ** args[1]
        conditions = [array(args[0], "bool")] if name == "where" else []
        operands = args[len(conditions) :]
        other = next((x for x in operands if not isinstance(x, NUMBERS)), None)
        if other is not None:
            dtype = backend_of(other).dtype_name(other)
        else:
            dtype = "bool" if all(type(x) is bool for x in operands) else self._dtype
        if dtype not in INEXACT and any(isinstance(x, float) for x in operands):
            dtype = self._dtype
        return self._other(name)(*conditions, *(array(x, dtype) for x in operands))

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
        sizes = tuple(shape) if np.iterable(shape) else (shape,)
        name = self._dtype if dtype is None else spell(dtype)
        return self._backend.full(self._like, sizes, name, fill_value)

    def zeros(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 0, dtype=dtype)

    def ones(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 1, dtype=dtype)
