"""Triangular solves, Cholesky and LU on MLX: by NumPy, unless the values cannot be had."""

import functools
from collections.abc import Callable
from typing import Any

import portarr as pa
from portarr.plugin import PRIMITIVES, Array
from portarr.primitives.elimination import Leaves, pivoted_lu, substituted
from portarr_ext.mlx import backend
from portarr_ext.mlx.linalg import by_numpy, linalg


def _spell(name: str, traced: Callable[..., Any]) -> None:
    PRIMITIVES[name].spelt("mlx")(functools.partial(by_numpy, PRIMITIVES[name].compute, traced))


def _solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    # MLX's own inverts the matrix, which is slower and loses digits.
    return substituted(backend.xp, a, b, lower, unit, Leaves(block=1))


_spell("solve_triangular", _solve_triangular)
_spell("cholesky", linalg.cholesky)
_spell("lu", lambda a: pivoted_lu(pa.namespace(a), a, Leaves(block=1)))
