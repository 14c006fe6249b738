"""Factorisations and solves, a matrix at a time, in float64 and with rows as vectors.

Each kernel flags the matrices that it doubts: those for which rounding could decide whether there
is an answer, and those whose answer is not finite.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr_ext.host.llvm.code import Code, Lanes
from portarr_ext.host.llvm.exponentials import exp, log
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task

_DOUBTFUL = {"float32": 2.0**-17, "float64": 2.0**-36}
"""The share of its column's largest element below which a pivot might be 0 to a library."""
_SAFE = 1e150
"""A product of pivots is kept between this and its reciprocal."""


class Matrices(NamedTuple):
    """A batch. Each stride counts elements."""

    first: Any
    apart: Any
    down: Any
    across: Any

    def __call__(self, index: Lanes) -> "_Matrix":
        return _Matrix(self.first + index * self.apart, self.down, self.across)


@dataclass(frozen=True)
class Form:
    lanes: int
    """Of the vectors in which a matrix is factorised."""
    width: int = 1
    """How many right-hand sides are solved together."""
    height: int = 1
    """How many rows of those are."""
    unit: bool = False


class Frame(NamedTuple):
    form: Form
    operands: Sequence[Matrices]
    results: Sequence[Matrices]
    rows: Any
    columns: Any
    """Of the first operand."""
    flags: Any
    """For each matrix, one for each task that has some of its right-hand sides."""
    tasks_across: Any
    task_columns: Any


class _Matrix(NamedTuple):
    first: Pointer
    down: Any
    across: Any = 1

    def at(self, row: Any, column: Any) -> Pointer:
        return self.first + (row * self.down + column * self.across)

    def element(self, row: Any, column: Any) -> Lanes:
        return self.at(row, column).load().astype("float64")

    @property
    def transposed(self) -> "_Matrix":
        return _Matrix(self.first, self.across, self.down)

    def offsets(self, start: Lanes, width: int, stop: Lanes) -> list[Lanes]:
        """Of some columns. The last before `stop` stands for any beyond it."""
        return [(start + lane).at_most(stop - 1) * self.across for lane in range(width)]


def _size(x: Lanes) -> Lanes:
    return x.intrinsic("fabs")


class _Work:
    """One matrix of a task, with the flag that is stored when its work is done."""

    def __init__(self, task: Task, frame: Frame, index: Lanes) -> None:
        self.code: Code = task.code
        self.form, self.rows, self.columns = frame.form, frame.rows, frame.columns
        self.operands = [x(index) for x in frame.operands]
        self.results = [y(index) for y in frame.results]
        self.doubted = self.code.variable(self.code.number(False, "bool"))
        self.tolerance = _DOUBTFUL[frame.operands[0].first.dtype]
        self._free = task.scratch.of("float64")

    def trust(self, condition: Lanes) -> None:
        """Doubt the matrix unless the condition holds in every lane."""
        self.doubted.value |= (~condition).any()

    def scratch(self, count: Any) -> Pointer:
        taken, self._free = self._free, self._free + count
        return taken

    def copied(self, a: _Matrix) -> tuple[_Matrix, Pointer]:
        """`a` with rows of whole vectors, and the largest magnitude in each column."""
        code, lanes = self.code, self.form.lanes
        padded = (self.columns + lanes - 1) & -lanes
        copy, scales = _Matrix(self.scratch(self.rows * padded), padded), self.scratch(padded)
        for start in code.range(0, padded, lanes):
            offsets = a.offsets(start, lanes, self.columns)
            largest = code.variable(code.number(0, "float64", lanes))
            for i in code.range(0, self.rows):
                copy.at(i, start).store(x := a.at(i, 0).gather(offsets).astype("float64"))
                largest.value = _size(x).at_least(largest.value)
            (scales + start).store(largest.value)
        return copy, scales

    def subtract(self, a: _Matrix, row: Lanes, factor: Lanes, other: Lanes, start: Lanes) -> None:
        """Take a multiple of one row from another, from the vector that begins at `start`."""
        lanes, target, source = self.form.lanes, a.at(row, 0), a.at(other, 0)
        factors = (-factor).repeated(lanes)
        for j in self.code.range(start, a.down, lanes):
            old = (target + j).load(lanes)
            (target + j).store(factors.times_plus((source + j).load(lanes), old))


def _matrices(task: Task, frame: Frame) -> Iterator[_Work]:
    part = task.left // frame.task_columns
    for index in task.code.range(task.top, task.bottom):
        yield (work := _Work(task, frame, index))
        (frame.flags + (index * frame.tasks_across + part)).store(work.doubted.value)


def _eliminated(work: _Work, any_rank: bool = False) -> tuple[_Matrix, Pointer, Lanes]:
    """Both factors by partial pivoting, the source of each row, and whether that order is odd.

    With `any_rank` the factors are the result, so a near tie between two pivots is a doubt too.
    """
    code, lanes, rows = work.code, work.form.lanes, work.rows
    a, scales = work.copied(work.operands[0])
    order, odd = work.scratch(rows).of("int64"), code.variable(code.number(False, "bool"))
    for i in code.range(0, rows):
        order[i] = i
    for k in code.range(0, rows.at_most(work.columns)):
        best, largest = code.variable(k), code.variable(_size(a.element(k, k)))
        second = code.variable(code.number(0, "float64"))
        for i in code.range(k + 1, rows):
            size = _size(a.element(i, k))
            second.value = size.at_most(largest.value).at_least(second.value)
            best.value = (size > largest.value).select(i, best.value)
            largest.value = size.at_least(largest.value)
        lead = largest.value - (k > 0).select(second.value, 0) if any_rank else largest.value
        work.trust(lead > scales[k] * work.tolerance)
        chosen = best.value
        odd.value ^= chosen != k
        order[k], order[chosen] = order[chosen], order[k]
        for j in code.range(0, a.down, lanes):
            upper, lower = (a.at(i, j).load(lanes) for i in (k, chosen))
            a.at(k, j).store(lower)
            a.at(chosen, j).store(upper)
        # The vector that holds the pivot's column keeps the multipliers that lie up to there.
        start, pivot = k & -lanes, a.element(k, k)
        columns, above = code.numbers(range(lanes), "int64") + start, a.at(k, start).load(lanes)
        divisor = (pivot == 0).select(1, pivot) if any_rank else pivot
        before, here = columns < k, columns == k
        for i in code.range(k + 1, rows):
            factor, old = a.element(i, k) / divisor, a.at(i, start).load(lanes)
            new = (-factor).times_plus(above, old)
            a.at(i, start).store(before.select(old, here.select(factor, new)))
            work.subtract(a, i, factor, k, start + lanes)
    return a, order, odd.value


def _substitute(work: _Work, a: _Matrix, x: _Matrix, unit: bool) -> None:
    """Solve in place with the lower triangle of `a`, for the one vector in each row of `x`."""
    code, form, last = work.code, work.form, work.rows - 1
    for top in code.range(0, work.rows, form.height):
        rows = [(top + n).at_most(last) for n in range(form.height)]
        totals = [code.variable(x.at(i, 0).load(form.width)) for i in rows]
        lines = [a._replace(first=a.at(i, 0)) for i in rows]
        for j in code.range(0, top):
            known = -x.at(j, 0).load(form.width)
            for line, total in zip(lines, totals, strict=True):
                total.value = known.times_plus(line.element(0, j), total.value)
        found: list[Lanes] = []
        for i, line, total in zip(rows, lines, totals, strict=True):
            rest = total.value
            for j, known in zip(rows, found, strict=False):
                rest = (-known).times_plus(line.element(0, j), rest)
            found.append(rest if unit else rest / line.element(0, i))
        for i, known in reversed([*zip(rows, found, strict=True)]):  # the last row may be repeated
            x.at(i, 0).store(known)


def _right_hand_sides(task: Task, work: _Work, order: Pointer | None) -> Iterator[_Matrix]:
    """Each few columns of the second operand, which the caller turns into those of the result."""
    code, width, b, (y,) = work.code, work.form.width, work.operands[1], work.results
    x = _Matrix(work.scratch(work.rows * width), width)
    for start in code.range(task.left, task.right, width):
        offsets = b.offsets(start, width, task.right)
        for i in code.range(0, work.rows):
            line = b.at(i if order is None else order[i], 0)
            x.at(i, 0).store(line.gather(offsets).astype("float64"))
        yield x
        offsets, zeros = y.offsets(start, width, task.right), code.variable(x.first.load(width) * 0)
        for i in code.range(0, work.rows):
            y.at(i, 0).scatter(found := x.at(i, 0).load(width), offsets)
            zeros.value += found * 0
        work.trust(zeros.value == 0)


def solve(task: Task, frame: Frame) -> None:
    for work in _matrices(task, frame):
        (a, order, _), last = _eliminated(work), work.rows - 1
        for x in _right_hand_sides(task, work, order):
            _substitute(work, a, x, unit=True)
            backwards = _Matrix(a.at(last, last), -a.down, -1), _Matrix(x.at(last, 0), -x.down)
            _substitute(work, *backwards, unit=False)


def solve_lower(task: Task, frame: Frame) -> None:
    for work in _matrices(task, frame):
        for x in _right_hand_sides(task, work, None):
            _substitute(work, work.operands[0], x, frame.form.unit)


def determinant(task: Task, frame: Frame) -> None:
    """With two results, its sign and the logarithm of its magnitude."""
    for work in _matrices(task, frame):
        (a, _, odd), code = _eliminated(work), work.code
        one = code.number(1, "float64")
        sign, product, logarithm = map(code.variable, (odd.select(-one, one), one, one * 0))
        for k in code.range(0, work.rows):
            sign.value = ((pivot := a.element(k, k)) < 0).select(-sign.value, sign.value)
            before = product.value
            product.value = after = before * _size(pivot)
            with code.when((after > _SAFE) | (after < 1 / _SAFE)):
                logarithm.value += log(before) + log(_size(pivot))
                product.value = 1
        work.trust(logarithm.value * 0 == 0)
        if len(work.results) == 2:
            work.results[0].first.store(sign.value)
            work.results[1].first.store(logarithm.value + log(product.value))
        else:
            with code.when(logarithm.value != 0):
                product.value = exp(logarithm.value + log(product.value))
            work.results[0].first.store(sign.value * product.value)


def cholesky(task: Task, frame: Frame) -> None:
    """The rows that it eliminates are the columns of the lower triangle."""
    for work in _matrices(task, frame):
        code, size, (given,), (y,) = work.code, work.rows, work.operands, work.results
        a, _ = work.copied(given.transposed)
        for k in code.range(0, size):
            pivot = a.element(k, k)
            work.trust(pivot > _size(given.element(k, k)) * work.tolerance)
            inverse, root = 1 / pivot, pivot.intrinsic("sqrt")
            y.at(k, k).store(root)
            for i in code.range(k + 1, size):
                work.subtract(a, i, a.element(k, i) * inverse, k, i & -work.form.lanes)
                y.at(i, k).store(a.element(k, i) / root)
                y.at(k, i).store(root.lift(0))


def lu(task: Task, frame: Frame) -> None:
    """Both factors in one matrix, and a column that names the source of each row."""
    for work in _matrices(task, frame):
        (a, order, _), (packed, sources) = _eliminated(work, any_rank=True), work.results
        for i in work.code.range(0, work.rows):
            sources.at(i, 0).store(order[i])
            for j in work.code.range(0, work.columns):
                packed.at(i, j).store(x := a.element(i, j))
                work.trust(x * 0 == 0)


def _reflect(work: _Work, a: _Matrix, k: Lanes, normal: Pointer) -> None:
    """Reflect the rows from `k` on. `normal[k]` is the scale of a normal that has 1 there."""
    code, lanes = work.code, work.form.lanes
    for j in code.range(k & -lanes, a.down, lanes):
        total = code.variable(first := a.at(k, j).load(lanes))
        for i in code.range(k + 1, work.rows):
            total.value = normal[i].times_plus(a.at(i, j).load(lanes), total.value)
        change = total.value * -normal[k]
        a.at(k, j).store(first + change)
        for i in code.range(k + 1, work.rows):
            a.at(i, j).store(normal[i].times_plus(change, a.at(i, j).load(lanes)))


def _triangularised(work: _Work) -> tuple[_Matrix, _Matrix]:
    """The upper factor by Householder's reflections, with LAPACK's signs, and their normals."""
    code, rows, (a, scales) = work.code, work.rows, work.copied(work.operands[0])
    normals = _Matrix(work.scratch(rows * work.columns), rows)
    untouched = code.variable(code.number(True, "bool"))
    for k in code.range(0, rows.at_most(work.columns)):
        first, least, normal = a.element(k, k), scales[k] * work.tolerance, normals.at(k, 0)
        squares, largest = code.variable(first * first), code.variable(first.lift(0))
        for i in code.range(k + 1, rows):
            squares.value = (x := a.element(i, k)).times_plus(x, squares.value)
            largest.value = _size(x).at_least(largest.value)
        # Rounding must decide neither the sign of the first element, nor whether the rest are 0.
        done, length = largest.value == 0, squares.value.intrinsic("sqrt")
        untouched.value &= done
        work.trust((largest.value > least) | untouched.value | (k == rows - 1))
        work.trust((_size(first) > least) & (length > 1 / _SAFE) & (length < _SAFE))
        image = done.select(first, (first < 0).select(length, -length))
        normal[k], inverse = (image - first) / image, done.select(0, 1 / (first - image))
        for i in code.range(k + 1, rows):
            normal[i] = a.element(i, k) * inverse
        _reflect(work, a, k, normal)
    return a, normals


def qr(task: Task, frame: Frame) -> None:
    """Both factors, with as many columns in the first as the matrix has rows or columns."""
    for work in _matrices(task, frame):
        code, lanes, size = work.code, work.form.lanes, work.rows.at_most(work.columns)
        (a, normals), (q, r) = _triangularised(work), work.results
        for i in code.range(0, size):
            for j in code.range(0, work.columns):
                r.at(i, j).store(x := (j < i).select(0, a.element(i, j)))
                work.trust(x * 0 == 0)
        for i in code.range(0, work.rows):
            for j in code.range(0, a.down, lanes):
                a.at(i, j).store((code.numbers(range(lanes), "int64") + j == i).astype("float64"))
        for n in code.range(0, size):
            _reflect(work, a, size - 1 - n, normals.at(size - 1 - n, 0))
        for i in code.range(0, work.rows):
            for j in code.range(0, size):
                q.at(i, j).store(a.element(i, j))
