"""Fourier transforms, running sums and sorts, each of which works along one axis."""

import functools
import math
from collections.abc import Sequence

from portarr.plugin import Type, wide_dtype
from portarr_ext.host.kernels import fft, running, sort
from portarr_ext.host.kernels.lines import Lines
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.runtime.frames import Kernel
from portarr_ext.host.target import HOST
from portarr_ext.lowering.builder import paired
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.views import Number, View

_LONGEST = 1 << 16
"""The most elements to transform, sort or multiply. The memory for more would leave the cache."""
_SHORT_SUM = 256
"""The most terms of a running sum in float32."""


def _lanes(dtype: str, count: int) -> int:
    return min(cpu().lanes(dtype), 1 << (count - 1).bit_length())


def _has_small_factors(z: Type, backwards: bool) -> bool:
    return z.shape[-1] <= _LONGEST and fft.radices(z.shape[-1]) is not None


def _arranged(shape: tuple[int, ...], like: list[int], dtype: str) -> tuple[fft.Form, Lines]:
    """The way to fill the lanes with the lines of the last axis."""
    length, lines = shape[-1], Lines.of(shape, like, -1)
    fold = math.gcd(length, _lanes(dtype, math.isqrt(length)))
    if lines.inner == 1 and 2 * fold >= _lanes(dtype, lines.outer):
        rows = length // fold
        return fft.Form(fft.radices(rows) or (), fold, "folded", rows % fold != 0), lines
    adjacent = lines.inner > 1
    lines = lines if adjacent else Lines(1, length, lines.outer)
    width, factors = _lanes(dtype, lines.inner), fft.radices(length) or ()
    ragged = lines.inner % width != 0
    return fft.Form(factors, width, "adjacent" if adjacent else "apart", ragged), lines


@HOST.rules.add("fft", _has_small_factors)
def _fft(lowering: Lowering, z: View, backwards: bool) -> View:
    # With the parts exchanged before and after, a transform goes the other way.
    parts, like = lowering.parts(z)[:: -1 if backwards else 1], lowering.order(z)
    dtype = parts[0].dtype
    like = like if 2 * Lines.of(z.shape, like, -1).inner > cpu().lanes(dtype) else []
    form, lines = _arranged(z.shape, like, dtype)
    zero = [type(x.source) is Number and x.source.value == 0 for x in parts]
    parts = parts if any(zero) or parts[0].whole else lowering.alongside(parts)
    given = [
        None if skip else lowering.packed(x, like) for x, skip in zip(parts, zero, strict=True)
    ]
    made = [View.new(dtype, z.shape, like) for _ in parts]
    frame = fft.Frame(form, given, made, lines, fft.tables(form, dtype))
    cycles = 2 * z.size * math.log2(2 * lines.length) / form.width
    scratch = 2 * math.prod(form.radices) * form.width * made[0].source.itemsize
    call = lines.call(fft.fft, frame, cycles, scratch)
    lowering.add(Kernel([x for x in given if x], made, call))
    return paired(*made[:: -1 if backwards else 1])


def _running(name: str, lowering: Lowering, x: View, axis: int) -> View:
    like, total = lowering.order(x), wide_dtype(x.dtype)
    lines = Lines.of(x.shape, like, axis)
    if name == "sum" and total == "float32" and lines.length > _SHORT_SUM:
        total = "float64"
    width = min(16, 1 << (lines.inner - 1).bit_length())  # a line of the cache, or more
    form = running.Form(name, total, width, lines.inner % width != 0)
    x, y = lowering.packed(x, like), View.new(x.dtype, x.shape, like)
    call = lines.call(running.running, running.Frame(form, x, y, lines), 2 * x.size / min(width, 4))
    lowering.add(Kernel([x], [y], call))
    return y


for _name in running.COMBINE:
    HOST.rules.add(f"cumulative_{_name}", lambda x, axis: x.dtype != "bool")(
        functools.partial(_running, _name)
    )


@HOST.rules.add("prod", lambda x, axes: x.dtype != "bool" and math.prod(x.shape) <= _LONGEST)
def _prod(lowering: Lowering, x: View, axes: Sequence[int] | None) -> View:
    """The last of the running products."""
    reduced = range(len(x.axes)) if axes is None else axes
    rows = lowering.stored(x).grouped(
        *([i] for i in range(len(x.axes)) if i not in reduced), reduced
    )
    y, length = _running("prod", lowering, rows, -1), rows.shape[-1]
    return y._replace(axes=y.axes[:-1], offset=(length - 1) * y.strides[-1])


@HOST.rules.add("argsort", lambda x, axis, dtype: x.shape[axis] <= _LONGEST)
def _argsort(lowering: Lowering, x: View, axis: int, dtype: str) -> View:
    x = lowering.packed(x.moved(axis, len(x.axes) - 1))
    y, lines = View.new(dtype, x.shape), Lines.of(x.shape, [], -1)
    frame, cycles = sort.Frame(x, y, lines.length), 4 * x.size * math.log2(2 * lines.length)
    lowering.add(
        Kernel([x], [y], lines.call(sort.argsort, frame, cycles, sort.scratch(lines.length)))
    )
    return y.moved(-1, axis)
