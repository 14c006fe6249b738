"""Triangular solves, Cholesky and LU on Dask: by NumPy, and a chunk at a time if they can be."""

from typing import Any

import dask.array as da
import numpy as np

from portarr.plugin import PRIMITIVES, Array, Host


def _on_the_host(*arrays: Host, primitive: str, options: tuple[bool, ...]) -> Any:
    return PRIMITIVES[primitive].compute(*arrays, *options)


def _of_whole(name: str, signature: str, arrays: list[Array], *options: bool) -> Any:
    a, results = arrays[0], signature.partition("->")[2].count("(")
    return da.apply_gufunc(
        _on_the_host,
        signature,
        *(x.rechunk({-2: -1, -1: -1}) for x in arrays),
        output_dtypes=[a.dtype] * results if results > 1 else a.dtype,
        output_sizes={"k": min(a.shape[-2:])},
        allow_rechunk=True,
        primitive=name,
        options=options,
    )


def _halves(a: Array) -> tuple[slice, slice]:
    """The rows before and after the middle edge between chunks."""
    middle = sum(a.chunks[-2][: len(a.chunks[-2]) // 2])
    return slice(0, middle), slice(middle, a.shape[-2])


def _is_one_chunk(a: Array) -> bool:
    return not 0 < _halves(a)[0].stop < a.shape[-2]


@PRIMITIVES["solve_triangular"].spelt("dask")
def solve_triangular(a: Array, b: Array, lower: bool, unit: bool) -> Array:
    if _is_one_chunk(a):
        return _of_whole("solve_triangular", "(n,n),(n,j)->(n,j)", [a, b], lower, unit)
    first, second = _halves(a) if lower else _halves(a)[::-1]
    known = solve_triangular(a[..., first, first], b[..., first, :], lower, unit)
    rest = b[..., second, :] - a[..., second, first] @ known
    other = solve_triangular(a[..., second, second], rest, lower, unit)
    return da.concatenate([known, other] if lower else [other, known], -2)


@PRIMITIVES["cholesky"].spelt("dask")
def cholesky(a: Array) -> Array:
    if _is_one_chunk(a):
        return _of_whole("cholesky", "(n,n)->(n,n)", [a])
    first, second = _halves(a)
    corner = cholesky(a[..., first, first])
    above = solve_triangular(corner, _adjoint(a[..., second, first]), True, False)
    rest = cholesky(a[..., second, second] - _adjoint(above) @ above)
    return da.block([[corner, da.zeros_like(above)], [_adjoint(above), rest]])


def _adjoint(a: Array) -> Array:
    return np.conj(da.swapaxes(a, -2, -1))


@PRIMITIVES["lu"].spelt("dask")
def lu(a: Array) -> tuple[Array, ...]:
    return tuple(_of_whole("lu", "(m,n)->(m,m),(m,k),(k,n)", [a]))
