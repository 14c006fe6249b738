"""Dtypes by name, the one spelling that all backends share."""

import functools
import numbers
from typing import Any

import ml_dtypes
import numpy as np

from portarr.dispatch.constant_result import constant_result
from portarr.errors import ArgumentError, ArgumentTypeError

HALF = frozenset({"float16", "bfloat16"})
FLOATING = HALF | {"float32", "float64"}
COMPLEX = frozenset({"complex64", "complex128"})
INEXACT = FLOATING | COMPLEX
INTEGER = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = INEXACT | INTEGER | {"bool"}
# These are stored and cast, and never computed with.
FLOAT8 = frozenset(f"float8_{s}" for s in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))
NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}
"""What takes a dtype's place on a device that lacks it."""


def spell(dtype: Any) -> str:
    """The name of any backend's dtype, whether or not portarr computes with it."""
    if isinstance(dtype, np.dtype | type):
        return str(np.dtype(dtype).name)
    return str(dtype).rpartition(".")[2]  # "torch.float32", "mlx.core.float32"


def parse_dtype(dtype: Any) -> str:
    """The name of a user's `dtype=` argument."""
    name = spell(dtype).strip().lower()
    if name not in DTYPES:
        known = ", ".join(sorted(DTYPES))
        raise ArgumentTypeError(f"dtype={dtype!r} is not a dtype; use one of {known}")
    return name


def number_for(what: str, value: Any, dtype: str) -> Any:
    """A user's number as a Python one of the dtype's kind. An integer dtype must hold it."""
    if dtype in COMPLEX and isinstance(value, numbers.Complex):
        return complex(value)
    if not isinstance(value, (float, int, np.bool_, numbers.Real)):
        raise ArgumentTypeError(f"{what} must be a real number, not {type(value).__name__}")
    if dtype not in INTEGER and dtype != "bool":
        return float(value)
    bits = 1 if dtype == "bool" else int(dtype.rpartition("t")[2])
    low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    number: Any = bool(value) if isinstance(value, np.bool_) else value
    if not (low <= number < low + 2**bits and number == int(number)):
        raise ArgumentError(f"{what}={value} is no {dtype}; use a dtype that holds it")
    return bool(value) if dtype == "bool" else int(number)


@functools.cache
def host_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype of that name, bfloat16 and the 8-bit floats included."""
    return np.dtype(getattr(ml_dtypes, name, name))


@constant_result
def promote(*names: str) -> str:
    """The dtype in which arrays of these dtypes meet. Integers never widen a floating array."""
    return _promoted(names)


@functools.cache
def _promoted(names: tuple[str, ...]) -> str:
    kept = INEXACT.intersection(names) or set(names)
    if len(kept) > 1:  # float16 and bfloat16 meet only in float32
        kept = set(map(wide_dtype, kept))
    return str(np.result_type(*map(host_dtype, kept)).name)


def wide_dtype(dtype: str) -> str:
    """float32 in place of half precision; any other dtype as it is."""
    return "float32" if dtype in HALF else dtype


def working_dtype(dtype: str) -> str:
    """The real floating dtype that work on this one is done in: float32, unless it has doubles."""
    return "float64" if dtype in ("float64", "complex128") else "float32"


def real_part(dtype: str) -> str:
    """The dtype of the parts of a complex dtype; any other is its own."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def complex_of(dtype: str) -> str:
    """The complex dtype that holds this floating one."""
    return "complex128" if dtype in ("float64", "complex128") else "complex64"
