"""The array API standard on CuPy: array-api-compat's, made to honour devices.

CuPy computes on the current device wherever its operands are: even `reshape` moves an array there
if it has to copy. And array-api-compat accepts `device=` and ignores it.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import array_api_compat.cupy as compat
import cupy
import cupyx
from cupy.cuda import Device

from portarr.dispatch.namespace import amended
from portarr.plugin import HALF, Array
from portarr_ext.standard import WITH_NUMPYS_HALVES, checking, knowing_bfloat16, with_positive_nans

from_dlpack = cupy.from_dlpack  # it finds the device itself, and refuses any other


def __getattr__(name: str) -> Any:
    if name.startswith("__") and not name.startswith("__array_"):
        raise AttributeError(name)
    found = getattr(compat, name)
    return globals().setdefault(name, _placed(found) if _is_function(found) else found)


def _is_function(found: Any) -> bool:
    return callable(found) and not isinstance(found, type)


def _first_device(args: Iterable[Any]) -> Any:
    """The device of the first array among `args`, or of one that heads a list, as for `concat`."""
    for arg in args:
        x = arg[0] if isinstance(arg, list | tuple) and arg else arg
        if isinstance(x, cupy.ndarray):
            return x.device
    return None


def _placed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the function run on the `device` that it is given, or else on that of its arrays."""

    @functools.wraps(function)
    def placed(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        device = _first_device(args) if device is None else device
        if device is None:
            return function(*args, **kwargs)
        with Device(device):
            return function(*args, **kwargs)

    return placed


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    with x.device:
        cast = x.astype(dtype, copy=copy)
    return cast if device is None else _placed(cupy.asarray)(cast, device=device)


def _extension(module: Any, **corrected: Callable[..., Any]) -> Any:
    found = {name: f for name, f in vars(module).items() if not name.startswith("_")} | corrected
    return amended(module, {name: _placed(f) for name, f in found.items() if _is_function(f)})


def _checked(name: str) -> Callable[..., Any]:
    """Make a factorisation raise if it fails. CuPy checks for that only if it is told to."""

    def checked(*args: Any, **options: Any) -> Any:
        with cupyx.errstate(linalg="raise"):
            return getattr(compat.linalg, name)(*args, **options)

    return checked


def _exact(name: str) -> Callable[..., Any]:
    """`floor_divide` or `remainder` with Python's answers. CuPy's own make `1 // 0.1` be 10."""

    theirs = _placed(getattr(cupy, name))

    def exact(x1: Any, x2: Any) -> Array:
        if cupy.result_type(x1, x2).kind != "f":
            return theirs(x1, x2)
        rest = cupy.fmod(x1, x2)
        wraps = (rest != 0) & ((rest < 0) != (x2 < 0))
        if name == "remainder":
            return cupy.copysign(cupy.where(wraps, rest + x2, rest), x2)
        whole, rounded = cupy.rint((x1 - rest) / x2 - wraps), cupy.divide(x1, x2)
        return cupy.where(cupy.isinf(rounded), rounded, cupy.copysign(whole, rounded))

    ours = _placed(exact)
    return lambda *args, **options: (theirs if args[2:] or options else ours)(*args, **options)


def _with_nan_last(sort: Callable[..., Array]) -> Callable[..., Array]:
    return _placed(lambda x, /, **options: sort(with_positive_nans(x), **options))


floor_divide, remainder = _exact("floor_divide"), _exact("remainder")
argsort, sort = _with_nan_last(compat.argsort), _with_nan_last(compat.sort)

LACKS_HALF = {
    **dict.fromkeys(("argmax", "argmin", "argsort", "max", "min", "round", "where"), ("bfloat16",)),
    **dict.fromkeys(("floor_divide", "remainder"), HALF),
}
COMPOSED_FOR_HALF = (*WITH_NUMPYS_HALVES, *LACKS_HALF, "sort", "tril", "triu")

linalg = _extension(compat.linalg, **{n: _checked(n) for n in ("cholesky", "inv", "solve")})
fft = _extension(compat.fft)

# CuPy wraps an index that is out of range.
take = checking(_placed(compat.take), None)
take_along_axis = checking(_placed(compat.take_along_axis), -1)
globals().update(knowing_bfloat16(compat))
