"""The standard's Fourier transforms, each made of complex ones along one axis."""

import math
import operator
from typing import Any

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, complex_of
from portarr.dispatch.interpreter import site_of, type_of
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.primitives import elementwise as each
from portarr.primitives import linalg, shapes
from portarr.standard.manipulation import moveaxis, roll, span
from portarr.standard.operands import (
    as_tuple,
    axes_of,
    axis_of,
    cast,
    filled,
    held,
    inexact,
    standard,
)

_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def _length(x: Array, n: int | None, axis: int) -> int:
    n = x.shape[axis_of(axis, x.ndim)] if n is None else operator.index(n)
    if n < 1:
        raise ArgumentError(f"a Fourier transform needs at least one point, not {n}")
    return n


def _opposite(norm: str) -> str:
    if norm not in _OPPOSITE:
        raise ArgumentError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    return _OPPOSITE[norm]


def _resized(x: Array, n: int, axis: int) -> Array:
    """`x` as a complex array with `n` elements along the axis: cut short, or padded with zeros."""
    x, axis = inexact(x), axis_of(axis, x.ndim)
    z = cast(x, held(site_of(x), complex_of(type_of(x).dtype)))
    if (missing := n - x.shape[axis]) <= 0:
        return span(z, axis, n) if missing else z
    shape = shapes.with_length(x.shape, axis, missing)
    return shapes.concat(axis, z, filled(z, shape, type_of(z).dtype, 0))


def _transform(x: Array, n: int | None, axis: int, norm: str, backwards: bool) -> Array:
    n = _length(x, n, axis)
    unscaled = _opposite(norm) == ("backward" if backwards else "forward")
    y = moveaxis(linalg.fft(moveaxis(_resized(x, n, axis), axis, -1), backwards), -1, axis)
    return (
        y if unscaled else each.multiply(y, complex(1 / (math.sqrt(n) if norm == "ortho" else n)))
    )


@standard
def fft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return _transform(x, n, axis, norm, backwards=False)


@standard
def ifft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return _transform(x, n, axis, norm, backwards=True)


@standard
def rfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    if type_of(x).dtype in COMPLEX:
        raise ArgumentTypeError(f"rfft is not supported for {type_of(x).dtype}; use fft")
    return span(fft(x, n, axis, norm), axis_of(axis, x.ndim), _length(x, n, axis) // 2 + 1)


def _with_real_ends(half: Array, n: int, axis: int) -> Array:
    """Drop the imaginary parts that no real signal has, which would spoil the result if large."""
    k = shapes.arange(site_of(half), half.shape[axis], "int32")
    k = shapes.reshape(k, shapes.with_length((1,) * half.ndim, axis, half.shape[axis]))
    is_end = each.logical_or(each.equal(k, 0), each.equal(k, 0 if n % 2 else n // 2))
    return each.where(is_end, cast(each.real(half), type_of(half).dtype), half)


@standard
def irfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    axis = axis_of(axis, x.ndim)
    n = _length(x, 2 * (x.shape[axis] - 1) if n is None else n, axis)
    half = _resized(x, n // 2 + 1, axis)
    mirrored = each.conj(shapes.flip(span(half, axis, 1, (n + 1) // 2), (axis,)))
    half = _with_real_ends(half, n, axis)
    whole = shapes.concat(axis, half, mirrored) if n > 2 else half  # no kernel takes an empty array
    return each.real(ifft(whole, n, axis, norm))


@standard
def hfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return irfft(each.conjugate(x), n, axis, _opposite(norm))


@standard
def ihfft(x: Array, /, n: int | None = None, axis: int = -1, norm: str = "backward") -> Array:
    return each.conj(rfft(x, n, axis, _opposite(norm)))


def _lines(x: Array, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    """The length and axis of each transform."""
    sizes = None if s is None else as_tuple(s)
    axes = axes_of(range(-len(sizes), 0) if sizes is not None and axes is None else axes, x.ndim)
    if sizes is not None and len(sizes) != len(axes):
        raise ArgumentError(f"s={s} must have a length for each of the axes {axes}")
    lengths = [x.shape[i] if n == -1 else n for n, i in zip(sizes or (), axes, strict=False)]
    return list(zip(lengths or [None] * len(axes), axes, strict=True))


@standard
def fftn(x: Array, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Array:
    for line in _lines(x, s, axes):
        x = fft(x, *line, norm)
    return x


@standard
def ifftn(x: Array, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Array:
    for line in _lines(x, s, axes):
        x = ifft(x, *line, norm)
    return x


@standard
def rfftn(x: Array, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Array:
    *lines, last = _lines(x, s, axes)
    x = rfft(x, *last, norm)
    for line in lines:
        x = fft(x, *line, norm)
    return x


@standard
def irfftn(x: Array, /, s: Any = None, axes: Any = None, norm: str = "backward") -> Array:
    *lines, last = _lines(x, s, axes)
    for line in lines:
        x = ifft(x, *line, norm)
    return irfft(x, *last, norm)


@standard
def fftshift(x: Array, /, axes: Any = None) -> Array:
    axes = axes_of(axes, x.ndim)
    return roll(x, [x.shape[i] // 2 for i in axes], axes)


@standard
def ifftshift(x: Array, /, axes: Any = None) -> Array:
    axes = axes_of(axes, x.ndim)
    return roll(x, [-(x.shape[i] // 2) for i in axes], axes)
