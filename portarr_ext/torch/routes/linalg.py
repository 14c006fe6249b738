"""Triangular solves, Cholesky and LU on torch."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from portarr.plugin import PRIMITIVES, Array


def _anywhere(f: Callable[..., Any], *arrays: Array, **options: bool) -> Any:
    """A factorisation, which goes to the CPU if MPS lacks it."""
    if getattr(arrays[0], "is_mps", False) is not True:
        return f(*arrays, **options)
    with contextlib.suppress(NotImplementedError):
        return f(*arrays, **options)
    result, device = f(*(x.cpu() for x in arrays), **options), arrays[0].device
    return result.to(device) if torch.is_tensor(result) else [y.to(device) for y in result]


@PRIMITIVES["solve_triangular"].spelt("torch")
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    return _anywhere(torch.linalg.solve_triangular, a, b, upper=not lower, unitriangular=unit)


@PRIMITIVES["cholesky"].spelt("torch")
def cholesky(a: Array) -> Array:
    factor, failed_at = _anywhere(torch.linalg.cholesky_ex, a)
    return torch.where(failed_at[..., None, None] == 0, factor, torch.nan)


@PRIMITIVES["lu"].spelt("torch")
def lu(a: Array) -> tuple[Array, ...]:
    return tuple(_anywhere(torch.linalg.lu, a))
