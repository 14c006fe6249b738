"""What the network kernels share: functions on rows, written so that LLVM vectorises them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.plugin import Host, dtype_of
from portarr_ext.host import jit, threads
from portarr_ext.host.views import packed

# F is the float type and I the integer of its width. Each constant is cast, or float32 would widen.
# Of fastmath's flags, only those that keep NaN and infinities are set.
_SHARED = """
ZERO, ONE, INF = F(0), F(1), F(np.inf)
BITS = 8 * F(0).itemsize
FRACTION, LOWEST = np.finfo(F).nmant, F(math.ceil(math.log(np.finfo(F).tiny)))
ROUNDER = F(1.5 * 2**FRACTION + np.finfo(F).maxexp - 1)
MAGNITUDE = I(np.iinfo(I).max)

def In(ndim, of=F):
    return numba.types.Array(numba.from_dtype(np.dtype(of)), ndim, "C", readonly=True)
def Out(ndim, of=F):
    return numba.types.Array(numba.from_dtype(np.dtype(of)), ndim, "C")
Float, Int, Bool = numba.from_dtype(np.dtype(F)), numba.int64, numba.boolean

_OPTIONS = dict(error_model="numpy", no_cfunc_wrapper=True, _nrt=False)
def part(*flags):
    flags = {"contract", *flags}
    return numba.njit(fastmath=flags, forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
def entry(*types):
    # Called to compile once its module is imported, which numba's cache needs.
    decorate = numba.njit(types, nogil=True, cache=True, fastmath={"contract"}, **_OPTIONS)
    return lambda f: lambda: decorate(f)

@part()
def exp(x):
    # For x <= 0. The C library's does not vectorise. Adding ROUNDER leaves round(x / log(2)), with
    # the exponent's bias, in the low bits; log(2) comes in two parts so that r is exact.
    rounded = F(x * F(1 / math.log(2)) + ROUNDER)
    n = rounded - ROUNDER
    r = x - n * LOG2_HIGH - n * LOG2_LOW
    y = EXP(r) * I(rounded.view(I) << FRACTION).view(F)
    return ZERO if x < LOWEST else y

@part()
def largest(x):
    # Floats order as these integers do, whose maximum vectorises. A NaN shows in x - largest(x).
    top = I(-MAGNITUDE)
    for j in range(len(x)):
        bits = F(x[j]).view(I)
        top = max(top, I(bits ^ ((bits >> (BITS - 1)) & MAGNITUDE)))
    return I(top ^ ((top >> (BITS - 1)) & MAGNITUDE)).view(F)

@part("reassoc")
def total(x):
    s = 0.0
    for j in range(len(x)):
        s += x[j]
    return s

@part("reassoc")
def dot(x, y):
    s = 0.0
    for j in range(len(x)):
        s += x[j] * y[j]
    return s

@part()
def exponentiate(rows):
    # Packed rows, in place and in one loop, which vectorises however short a row is.
    x = rows.flat
    for j in range(rows.size):
        x[j] = exp(x[j])
"""


def horner(coefficients: tuple[float, ...], x: str) -> str:
    """The source of a polynomial in `x`, highest coefficient first."""
    first, *rest = (f"F({c!r})" for c in coefficients)
    return functools.reduce(lambda p, c: f"({p} * {x} + {c})", rest, first)


@functools.cache
def compiled(source: str, dtype: np.dtype[Any]) -> Any:
    """The function `run` that `source` defines with the names above, for float32 or float64."""
    single = dtype.itemsize == 4
    series = tuple(1 / math.factorial(n) for n in range(7 if single else 13, -1, -1))
    # Cody and Waite's split, with the values of fdlibm for doubles.
    high, low = (
        (0.693359375, -2.12194440e-4) if single else (0.6931471803691238, 1.9082149292705877e-10)
    )
    head = (
        f"import math\nF, I = np.{dtype.name}, np.int{8 * dtype.itemsize}\n"
        f"LOG2_HIGH, LOG2_LOW = F({high!r}), F({low!r})\n"
    )
    shared = jit.load(head + _SHARED.replace("EXP(r)", horner(series, "r")))
    return jit.load(f"from {shared.__name__} import *\n{source}").run()


def wide(x: Host) -> Host:
    """`x` packed, in the dtype in which kernels compute: numba has no half precision."""
    return packed(x, np.float64 if x.itemsize == 8 else np.float32)


def narrow(y: Host, like: Host) -> Host:
    """A kernel's result in the dtype of its input."""
    return y if y.itemsize == like.itemsize else y.astype(dtype_of(like))


def as_rows(x: Host) -> Host:
    """`wide(x)` as a matrix that keeps its last axis."""
    return wide(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def over_rows(
    run: Callable[..., None], arrays: tuple[Host, ...], *rest: Any, cost: int = 1
) -> None:
    """`run(*arrays, *rest)`, with the arrays' first axis shared out among threads.

    `cost` is the work on one element, where 1 is about an `exp`; less work wakes no thread.
    """
    size = len(arrays[0])
    if arrays[0].size:
        grain = max(1, 2**16 * size // (cost * arrays[0].size))
        threads.split(lambda i, j: run(*[x[i:j] for x in arrays], *rest), size, grain)
