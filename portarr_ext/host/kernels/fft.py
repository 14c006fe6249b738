"""The Fourier transform of lines whose real and imaginary parts are separate arrays.

Cooley and Tukey's passes, decimating in frequency, work in place on a column of vectors in scratch
memory, and leave its rows in a known disorder. Each lane is a transform of its own. It may be a
whole line. Or a contiguous line is folded into a matrix with a column for each lane, whose rows are
transformed last, as in Bailey's four-step method.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portarr_ext.host.kernels.lines import Lines
from portarr_ext.host.llvm.code import Lanes, transposed
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task

PRIMES = 2, 3, 5, 7, 11, 13
"""The factors that a length may have. The code of a pass grows as the square of its factor."""


def radices(length: int) -> tuple[int, ...] | None:
    """The factor of each pass, unless the length has one that is not among `PRIMES`."""
    found = []
    for radix in (8, 4, *PRIMES):
        while not length % radix:
            found.append(radix)
            length //= radix
    if 8 in found and 2 in found:
        found = [4, 4, *(radix for radix in found[1:] if radix != 2)]
    return tuple(found) if length == 1 else None


def roots(powers: Any, length: int) -> Any:
    """`exp(-2πi powers / length)`, from angles within an eighth of a turn so that none is lost."""
    quarters = (8 * powers + length) // (2 * length)
    rest = (4 * powers - quarters * length) / length
    return np.exp(-0.5j * np.pi * rest) * np.array([1, -1j, -1, 1j])[quarters % 4]


@dataclass(frozen=True)
class _Complex:
    re: Lanes
    im: Lanes

    def __add__(self, z: "_Complex") -> "_Complex":
        return _Complex(self.re + z.re, self.im + z.im)

    def __sub__(self, z: "_Complex") -> "_Complex":
        return _Complex(self.re - z.re, self.im - z.im)

    def times(self, re: Any, im: Any) -> "_Complex":
        return _Complex(
            self.re.times_plus(re, -(self.im * im)), self.im.times_plus(re, self.re * im)
        )

    def scaled(self, factor: float, plus: "_Complex | None" = None) -> "_Complex":
        if plus is None:
            return _Complex(self.re * factor, self.im * factor)
        return _Complex(self.re.times_plus(factor, plus.re), self.im.times_plus(factor, plus.im))

    def turned(self, power: int, length: int) -> "_Complex":
        """Times one of `roots`. Quarter turns take no product."""
        if power and 4 * power >= length:
            return _Complex(self.im, -self.re).turned(power - length // 4, length)
        root = complex(roots(power, length))
        return self.times(root.real, root.imag) if power else self


def _butterfly(xs: Sequence[_Complex]) -> Sequence[_Complex]:
    """The transform of a few points, written out. Their count is a power of 2, or odd."""
    count, half = len(xs), len(xs) // 2
    if count == 1:
        return xs
    if not count % 2:
        evens, odds = _butterfly(xs[::2]), _butterfly(xs[1::2])
        pairs = [(evens[k], odds[k].turned(k, count)) for k in range(half)]
        return [*(a + b for a, b in pairs), *(a - b for a, b in pairs)]
    sums = {j: xs[j] + xs[-j] for j in range(1, half + 1)}
    gaps = {j: xs[j] - xs[-j] for j in sums}
    ys = [sum(sums.values(), xs[0])] * count
    for k in sums:
        cosines, sines = xs[0], None
        for j in sums:
            root = complex(roots(j * k, count))
            cosines, sines = sums[j].scaled(root.real, cosines), gaps[j].scaled(root.imag, sines)
        assert sines is not None
        turned = _Complex(-sines.im, sines.re)
        ys[k], ys[-k] = cosines + turned, cosines - turned
    return ys


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    radices: tuple[int, ...]
    width: int
    lanes: Literal["folded", "adjacent", "apart"]
    """Whether the lanes are one folded line, or lines that lie side by side, or end to end."""
    ragged: bool
    """Whether the last vector of lines, or of a folded line's rows, has lanes to spare."""


class Tables(NamedTuple):
    twiddles: Any
    """For each pass and each butterfly of a block, the roots of the results after the first."""
    places: Any
    """The row of the column in which each result is left."""
    between: Any
    """For a folded line, the roots by which each row is multiplied before its own transform."""


@functools.lru_cache(32)
def tables(form: Form, dtype: str) -> Tables:
    rows = span = math.prod(form.radices)
    twiddles, places = [np.ones(1, complex)], np.zeros(1, np.int64)
    for radix in form.radices:
        powers = np.outer(np.arange(span // radix), np.arange(1, radix))
        twiddles.insert(-1, roots(powers, span).ravel())
        span //= radix
        places = (np.arange(radix)[:, None] * span + places).ravel()
    # A ragged last square repeats a row, whose results are not stored.
    listed = np.minimum(np.arange(-(-rows // form.width) * form.width), rows - 1)
    columns = np.arange(form.width if form.lanes == "folded" else 0)
    between = roots(np.outer(listed, columns), rows * form.width)
    return Tables(
        _parts(np.concatenate(twiddles)[:, None], dtype), places[listed], _parts(between, dtype)
    )


def _parts(z: Any, dtype: str) -> NDArray[Any]:
    return np.stack([z.real, z.imag], axis=1).astype(dtype)


class Frame(NamedTuple):
    form: Form
    given: Sequence[Any]
    """The real and the imaginary parts. One that is all zeros is None."""
    made: Sequence[Any]
    lines: Lines
    tables: Tables


class _Column(NamedTuple):
    """Rows of a vector of real parts and then one of imaginary parts."""

    start: Pointer
    width: int

    def load(self, row: Any) -> _Complex:
        place = self.start + row * (2 * self.width)
        return _Complex(place.load(self.width), (place + self.width).load(self.width))

    def store(self, row: Any, z: _Complex) -> None:
        place = self.start + row * (2 * self.width)
        place.store(z.re)
        (place + self.width).store(z.im)


Load = Callable[[Lanes], _Complex]


def _passes(column: _Column, load: Load, factors: Sequence[int], twiddles: Pointer) -> Load:
    """Transform the rows that `load` gives. The function that is returned reads the results."""
    code, rows = column.start.code, math.prod(factors)
    span = rows
    for radix in factors:
        apart = span // radix
        for block in code.range(0, rows, span):
            for i in code.range(0, apart):
                ys = _butterfly([load(block + i + j * apart) for j in range(radix)])
                turns = twiddles + i * (2 * radix - 2)
                for k, y in enumerate(ys):
                    z = y.times(turns[2 * k - 2], turns[2 * k - 1]) if k and apart > 1 else y
                    column.store(block + i + k * apart, z)
        load, span, twiddles = column.load, apart, twiddles + apart * (2 * radix - 2)
    return load


class _Array(NamedTuple):
    """The parts of the lines that one vector holds. A part that is all zeros is None."""

    parts: Sequence[Any]
    form: Form
    used: Lanes | None
    """How many lanes have a line, if not all."""
    length: Lanes

    def _lanes(self) -> list[Lanes]:
        lanes = map(self.length.code.number, range(self.form.width))
        return [(i if self.used is None else i.at_most(self.used - 1)) * self.length for i in lanes]

    def load(self, at: Lanes, dtype: str) -> _Complex:
        def loaded(x: Pointer | None) -> Lanes:
            if x is None:
                return at.code.number(0, dtype, self.form.width)
            if self.form.lanes == "apart":
                return (x + at).gather(self._lanes())
            return (x + at).load(self.form.width, self.used)

        return _Complex(*map(loaded, self.parts))

    def store(self, at: Lanes, z: _Complex) -> None:
        for y, part in zip(self.parts, (z.re, z.im), strict=True):
            if self.form.lanes == "apart":
                (y + at).scatter(part, self._lanes())
            else:
                (y + at).store(part, self.used)


def fft(task: Task, frame: Frame) -> None:
    form, lines, tables = frame.form, frame.lines, frame.tables
    for start, used in lines.starts(task, form.width, form.ragged and form.lanes != "folded"):
        x, y = (_Array(parts, form, used, lines.length) for parts in (frame.given, frame.made))
        column = _Column(task.scratch.of(tables.twiddles.dtype), form.width)
        if form.lanes == "apart":
            _transform(x, y, start * lines.length, 1, column, tables)
        else:
            stride = form.width if form.lanes == "folded" else lines.inner
            _transform(x, y, start, stride, column, tables)


def _transform(
    x: _Array, y: _Array, start: Lanes, stride: Any, column: _Column, tables: Tables
) -> None:
    code, form, (twiddles, places, between) = start.code, x.form, tables
    rows, width = math.prod(form.radices), form.width
    load = _passes(
        column, lambda row: x.load(start + row * stride, twiddles.dtype), form.radices, twiddles
    )
    if form.lanes != "folded":
        for k in code.range(0, rows):
            y.store(start + k * stride, load(places[k]))
        return
    for first in code.range(0, rows, width):
        square = []
        for k in (first + i for i in range(width)):
            root = _Column(between, width).load(k)
            square.append(load(places[k]).times(root.re, root.im))
        parts = transposed([z.re for z in square]), transposed([z.im for z in square])
        y = y._replace(used=(rows - first).at_most(width) if form.ragged else None)
        for i, z in enumerate(_butterfly([*map(_Complex, *parts)])):
            y.store(start + first + i * rows, z)
