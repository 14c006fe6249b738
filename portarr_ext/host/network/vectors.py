"""What the network kernels share: functions on rows, written so that LLVM vectorises them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from portarr.plugin import Host, dtype_of
from portarr_ext.host import jit, threads
from portarr_ext.host.views import packed

# F is the float type and I the integer of its width. Each constant is cast, or float32 would widen.
# Of fastmath's flags, only those that keep NaN and infinities are set.
_SHARED = """
ZERO, ONE, INF = F(0), F(1), F(np.inf)
BITS = 8 * F(0).itemsize
FRACTION = np.finfo(F).nmant
ROUNDER = F(1.5 * 2**FRACTION + np.finfo(F).maxexp - 1)
LOWEST = F(ROUNDER + np.finfo(F).minexp + 1)
MAGNITUDE = I(np.iinfo(I).max)
RUN = 2048  # how many terms are summed in F before they join a total in float64
U = np.uint64  # an index that cannot be negative is not tested for it

def In(ndim, of=F):
    return numba.types.Array(numba.from_dtype(np.dtype(of)), ndim, "C", readonly=True)
def Out(ndim, of=F):
    return numba.types.Array(numba.from_dtype(np.dtype(of)), ndim, "C")
Float, Int, Bool = numba.from_dtype(np.dtype(F)), numba.int64, numba.boolean

def part(*flags):
    options = dict(error_model="numpy", forceinline=True, no_cpython_wrapper=True, **LEAN)
    return numba.njit(fastmath={"contract", *flags}, **options)
def entry(*types):
    return lambda f: kernel(f, types, fastmath={"contract"}, **LEAN)

@numba.extending.intrinsic
def widest(typing):
    # For kernels with long loops. LLVM keeps to half of AVX-512's width unless it is asked, by an
    # attribute that llvmlite does not list.
    def ask(context, builder, signature, args):
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')
    return numba.void(), ask

@part()
def exp_times(x, factor):
    # exp(x * factor), where that is at most 1: the C library's does not vectorise. Adding ROUNDER
    # leaves the nearest whole power of two, with the exponent's bias, in the low bits.
    bits = F(factor / math.log(2))
    rounded = F(x * bits + ROUNDER)
    r = x * bits - (rounded - ROUNDER)
    y = POWER * I(rounded.view(I) << FRACTION).view(F)
    return ZERO if rounded < LOWEST else y

@part()
def exp(x):
    return exp_times(x, 1.0)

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
    whole = 0.0
    for first in range(0, len(x), RUN):
        s = ZERO
        for j in range(U(first), U(min(first + RUN, len(x)))):
            s += x[j]
        whole += s
    return whole

@part("reassoc")
def dot(x, y):
    whole = 0.0
    for first in range(0, len(x), RUN):
        s = ZERO
        for j in range(U(first), U(min(first + RUN, len(x)))):
            s += x[j] * y[j]
        whole += s
    return whole

@part()
def exponentiate(rows):
    # Packed rows, in place and in one loop, which vectorises however short a row is.
    x = rows.flat
    for j in range(rows.size):
        x[j] = exp(x[j])
"""


def horner(coefficients: Sequence[float], x: str) -> str:
    """The source of a polynomial in `x`, highest coefficient first."""
    first, *rest = (f"F({c!r})" for c in coefficients)
    return functools.reduce(lambda p, c: f"({p} * {x} + {c})", rest, first)


def _power_of_two(degree: int) -> list[float]:
    """A polynomial for `2**r` where `abs(r) <= 0.5`, exact at 0: a long series, economised."""
    series = Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, 20)])
    short = series.convert(kind=Chebyshev, domain=(-0.5, 0.5)).truncate(degree)
    return [*short.convert(kind=Polynomial).coef[::-1].tolist(), 1.0]


@functools.cache
def shared(dtype: np.dtype[Any]) -> str:
    """The name of the module that holds the functions above."""
    head = f"import math\nF, I = np.{dtype.name}, np.int{8 * dtype.itemsize}\n"
    power = horner(_power_of_two(5 if dtype.itemsize == 4 else 12), "r")
    return jit.load(head + _SHARED.replace("POWER", power)).__name__


@functools.cache
def compiled(source: str, dtype: np.dtype[Any]) -> Any:
    """The function `run` that `source` defines with the names above, for float32 or float64."""
    return jit.load(f"from {shared(dtype)} import *\n{source}").run


def wide(x: Host) -> Host:
    """`x` packed, in the dtype in which kernels compute: numba has no half precision."""
    return packed(x, np.float64 if x.itemsize == 8 else np.float32)


def narrow(y: Host, like: Host) -> Host:
    """A kernel's result in the dtype of its input."""
    return y if y.itemsize == like.itemsize else y.astype(dtype_of(like))


def as_rows(x: Host) -> Host:
    """`wide(x)` as a matrix that keeps its last axis."""
    return wide(x).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def grain(width: float) -> int:
    """How many rows are worth waking a thread for, if each costs `width` exponentials."""
    return max(1, int(2**16 / width)) if width else 1


def over_rows(
    run: Callable[..., None], arrays: tuple[Host, ...], *rest: Any, cost: float = 1
) -> None:
    """`run(*arrays, *rest)`, with the arrays' first axis shared out among threads.

    `cost` is the work on an element, in exponentials.
    """
    rows, size = len(arrays[0]), arrays[0].size
    if size:
        least = grain(cost * size / rows)
        threads.split(lambda i, j: run(*[x[i:j] for x in arrays], *rest), rows, least)
