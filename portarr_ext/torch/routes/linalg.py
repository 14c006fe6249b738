"""Triangular solves, Cholesky and LU on torch."""

import torch

from portarr.plugin import PRIMITIVES, Array
from portarr_ext.torch.namespace import or_on_the_cpu


@PRIMITIVES["solve_triangular"].spelt("torch")
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    return or_on_the_cpu(torch.linalg.solve_triangular, a, b, upper=not lower, unitriangular=unit)


@PRIMITIVES["cholesky"].spelt("torch")
def cholesky(a: Array) -> Array:
    factor, failed_at = or_on_the_cpu(torch.linalg.cholesky_ex, a)
    return torch.where(failed_at[..., None, None] == 0, factor, torch.nan)


@PRIMITIVES["lu"].spelt("torch")
def lu(a: Array) -> tuple[Array, ...]:
    return tuple(or_on_the_cpu(torch.linalg.lu, a))
