"""Small solves, determinants and factorisations as kernels.

A matrix that a kernel doubts goes to the backend's own call, so errors and NaNs are that call's.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portarr import namespace
from portarr.dispatch.arrays import from_host
from portarr.dispatch.interpreter import site_of
from portarr.plugin import PRIMITIVES, Array, Host, Type
from portarr.primitives.elimination import unpacked
from portarr_ext.host.kernels import matrices
from portarr_ext.host.llvm.jit import cpu
from portarr_ext.host.rules.library import as_array, pause_if_any
from portarr_ext.host.runtime import threads
from portarr_ext.host.runtime.frames import Call, Kernel, Task
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.views import View

_MOST_ROWS = 64
"""Of a matrix that is factorised. LAPACK's blocks are quicker beyond it."""
_FEW_ROWS, _MOST_PRODUCTS = 16, 1 << 21
"""With more than so many rows, a solve of so many products is quicker in the library's tiles."""


def _is_small(a: Type) -> bool:
    return a.dtype in ("float32", "float64") and max(a.shape[-2:]) <= _MOST_ROWS


def _is_wide(a: Type) -> bool:
    return a.shape[-2] <= a.shape[-1]


def is_narrow(b: Type) -> bool:
    """Whether a kernel is the quickest way to solve for these right-hand sides."""
    rows, columns = b.shape[-2:]
    few = rows <= _FEW_ROWS or columns == 1 or rows * rows * columns <= _MOST_PRODUCTS
    return few and b.dtype in ("float32", "float64")


def _stack(x: View, rank: int) -> View:
    """With one axis for its `rank` leading ones, and two for each matrix or number."""
    return x.grouped(range(rank), *(range(len(x.axes))[i : i + 1] for i in (rank, rank + 1)))


def _described(x: View, rank: int) -> matrices.Matrices:
    stack = _stack(x, rank)
    return matrices.Matrices(stack, *stack.strides)


def _operand(lowering: Lowering, x: View) -> View:
    x = as_array(lowering, x)
    return x if _stack(x, len(x.axes) - 2).plain else lowering.tidy(x)


def _add_kernel(
    lowering: Lowering,
    write: Callable[[Task, matrices.Frame], None],
    operands: Sequence[View],
    results: Sequence[View],
    unit: bool = False,
) -> View:
    """Add the step that fills the results, and return its flags."""
    *batch, rows, columns = operands[0].shape
    count, lanes = math.prod(batch), cpu().lanes("float64")
    sides = operands[1].shape[-1] if operands[1:] else 0
    width = min(2 * lanes, 1 << max(sides - 1, 0).bit_length())
    copies = 2 if write is matrices.qr else 0 if write is matrices.solve_lower else 1
    form = matrices.Form(min(lanes, 4), width, min(rows, 4) if sides else 1, unit)
    factorising = copies * rows * columns * (8 + min(rows, columns) / 6)
    cycles = count * (50 + factorising + sides * rows * (4 + rows / min(width, lanes)))
    parts = 4 * threads.worth(cycles)
    across = max(1, min(parts // count, sides // (2 * max(width, rows * copies))))
    task = -(-count // parts) if parts > 4 else count, -(-max(sides, 1) // (across * width)) * width
    across = -(-max(sides, 1) // task[1])
    flags = View.new("bool", (*batch, across))
    reads, writes = ([_described(x, len(batch)) for x in views] for views in (operands, results))
    frame = matrices.Frame(form, reads, writes, rows, columns, flags, across, task[1])
    scratch = 8 * (copies * (rows + 1) * (columns + form.lanes) + rows * (1 + width))
    call = Call(write, frame, (count, max(sides, 1)), task, cycles, scratch)
    lowering.add(Kernel(operands, [*results, flags], call))
    return flags


def _redo(name: str, options: Sequence[object], count: int, like: Array, *arrays: Host) -> None:
    """Compute the flagged matrices again. The arrays are flags, `count` operands, and results."""
    (backend, place), operands, results = site_of(like), arrays[1 : 1 + count], arrays[1 + count :]

    def compute(chosen: Any) -> None:
        given = (from_host(x[chosen], backend, place) for x in operands)
        with np.errstate(all="ignore"):
            found = PRIMITIVES[name].compute(*given, *options)
        for target, y in zip(results, found if results[1:] else [found], strict=True):
            target[chosen] = backend.to_host(y)

    with contextlib.suppress(Exception):  # whose message would count only the flagged matrices
        return compute(arrays[0].any(-1))
    return compute(...)


def _redo_if_flagged(
    lowering: Lowering,
    flags: View,
    name: str,
    operands: Sequence[View],
    results: Sequence[View],
    *options: object,
) -> None:
    redo = functools.partial(_redo, name, options, len(operands))
    pause_if_any(lowering, flags, name, redo, [flags, *operands], results)


def _by_kernel(
    lowering: Lowering,
    name: str,
    write: Callable[[Task, matrices.Frame], None],
    given: Sequence[View],
    *shapes: Sequence[int],
    options: Sequence[object] = (),
) -> Sequence[View]:
    """The results of a primitive, which have these shapes."""
    operands = [_operand(lowering, x) for x in given]
    results = [View.new(given[0].dtype, shape) for shape in shapes]
    flags = _add_kernel(lowering, write, operands, results)
    _redo_if_flagged(lowering, flags, name, operands, results, *options)
    return tuple(results)


@HOST.rules.add("solve", lambda a, b: _is_small(a) and is_narrow(b))
def _solve(lowering: Lowering, a: View, b: View) -> View:
    return _by_kernel(lowering, "solve", matrices.solve, [a, b], b.shape)[0]


@HOST.rules.add("cholesky", _is_small)
def _cholesky(lowering: Lowering, a: View) -> View:
    return _by_kernel(lowering, "cholesky", matrices.cholesky, [a], a.shape)[0]


@HOST.rules.add("det", _is_small)
def _det(lowering: Lowering, a: View) -> View:
    return _by_kernel(lowering, "det", matrices.determinant, [a], a.shape[:-2])[0]


@HOST.rules.add("slogdet", _is_small)
def _slogdet(lowering: Lowering, a: View) -> Sequence[View]:
    return _by_kernel(lowering, "slogdet", matrices.determinant, [a], a.shape[:-2], a.shape[:-2])


@HOST.rules.add("qr", lambda a, mode: _is_small(a) and (mode == "reduced" or _is_wide(a)))
def _qr(lowering: Lowering, a: View, mode: str) -> Sequence[View]:
    *batch, rows, columns = a.shape
    shapes = (*batch, rows, min(rows, columns)), (*batch, min(rows, columns), columns)
    return _by_kernel(lowering, "qr", matrices.qr, [a], *shapes, options=[mode])


def substitution(
    lowering: Lowering, a: View, b: View, lower: bool, unit: bool
) -> tuple[View, View]:
    """The kernel's solution for a triangle, and its flags."""
    x, down = View.new(b.dtype, b.shape), len(b.axes) - 2
    a, b, target = _operand(lowering, a), _operand(lowering, b), x
    if not lower:
        a, b, target = a.flipped([down, down + 1]), b.flipped([down]), x.flipped([down])
    return x, _add_kernel(lowering, matrices.solve_lower, [a, b], [target], unit)


@HOST.rules.add("solve_triangular", lambda a, b, *how: is_narrow(b))
def _solve_triangular(lowering: Lowering, a: View, b: View, lower: bool, unit: bool) -> View:
    a, b = _operand(lowering, a), _operand(lowering, b)
    x, flags = substitution(lowering, a, b, lower, unit)
    _redo_if_flagged(lowering, flags, "solve_triangular", [a, b], [x], lower, unit)
    return x


def elimination(lowering: Lowering, a: View) -> tuple[View, View, View]:
    """The kernel's factors in one matrix, the column of their rows' sources, and its flags."""
    results = View.new(a.dtype, a.shape), View.new("int64", (*a.shape[:-1], 1))
    return *results, _add_kernel(lowering, matrices.lu, [_operand(lowering, a)], results)


@HOST.rules.add("lu", _is_small)
def _lu(lowering: Lowering, a: View) -> Sequence[View]:
    *packed, flags = elimination(lowering, a := _operand(lowering, a))
    results = [lowering.tidy(y) for y in lowering.traced(_unpacked, *packed, loose=False)]
    _redo_if_flagged(lowering, flags, "lu", [a], results)
    return tuple(results)


def _unpacked(packed: Array, order: Array) -> Sequence[Array]:
    return unpacked(namespace(packed), packed, order)
