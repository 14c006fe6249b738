"""Triangular solves and LU, which NumPy lacks: by halves, down to what a host kernel takes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.plugin import PRIMITIVES, Array, Type
from portarr.primitives.elimination import Leaves, pivoted_lu, substituted
from portarr_ext.host.llvm import jit
from portarr_ext.host.rules import HOST, linalg
from portarr_ext.lowering.routine import Routine
from portarr_ext.numpy import backend
from portarr_ext.numpy.host import host

_LEAST = 1 << 10
"""The fewest elements of a call that are worth the compiling of a kernel."""
_PANEL, _TRIANGLE = 128, 512
"""The most columns that a kernel eliminates, and the most rows for which it solves many sides."""


@functools.lru_cache(256)
def _routine(
    lower: Callable[..., Any], shapes: tuple[tuple[int, ...], ...], dtype: np.dtype, *how: bool
) -> Routine:
    """A kernel's results, without its flags."""
    types = [Type(shape, dtype.name) for shape in shapes]
    return Routine(HOST, host.memory, lambda *args: lower(*args, *how)[:-1], types, eager=True)


class _Kernels(Leaves):
    def solution(self, xp: Any, a: Array, b: Array, lower: bool, unit: bool) -> Array | None:
        if a.shape[-1] > _TRIANGLE and not linalg.is_narrow(Type(b.shape, "float64")):
            return None
        return _routine(linalg.substitution, (a.shape, b.shape), a.dtype, lower, unit).run(a, b)[0]

    def factors(self, a: Array) -> tuple[Array, Array] | None:
        narrow = a.shape[-1] <= _PANEL
        return _routine(linalg.elimination, (a.shape,), a.dtype).run(a) if narrow else None


def _leaves(*arrays: Array) -> Leaves:
    worth = arrays[0].dtype.kind == "f" and max(x.size for x in arrays) >= _LEAST
    return _Kernels() if worth and not (host.declines(*arrays) or jit.missing()) else Leaves()


@PRIMITIVES["solve_triangular"].spelt("numpy")
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    return substituted(backend.xp, a, b, lower, unit, _leaves(a, b))


@PRIMITIVES["lu"].spelt("numpy")
def lu(a: Array) -> tuple[Array, ...]:
    return pivoted_lu(backend.xp, a, _leaves(a))
