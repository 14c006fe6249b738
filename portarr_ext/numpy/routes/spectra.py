"""Small eigenvalue and singular value problems in a loop, by NumPy's C functions and no Python."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.plugin import FLOATING, PRIMITIVES, Node
from portarr_ext.host.rules.library import DIRECT
from portarr_ext.host.runtime.frames import Call, Kernel, Task
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.views import View
from portarr_ext.numpy import private

_FUNCTIONS = {
    ("eigh",): ("eigh_lo", "(m,m)->(m),(m,m)"),
    ("eigvalsh",): ("eigvalsh_lo", "(m,m)->(m)"),
    ("svdvals",): ("svd", "(m,n)->(p)"),
    ("svd", False): ("svd_s", "(m,n)->(m,p),(p),(p,n)"),
    ("svd", True): ("svd_f", "(m,n)->(m,m),(p),(n,n)"),
}
"""For a primitive and its options, the function that `np.linalg` calls, and its signature."""
_MOST_ROWS = 64
"""Python's share of a larger call is nothing."""


class _Frame(NamedTuple):
    function: Any
    arrays: Sequence[Any]
    sizes: Any
    strides: Any


def _call(task: Task, frame: _Frame) -> None:
    addresses = task.scratch.of("int64")
    for i, x in enumerate(frame.arrays):
        addresses[i] = x.address
    task.code.call_at(frame.function, addresses, frame.sizes, frame.strides, task.code.number(0))


def _direct(lowering: Lowering, node: Node, *operands: View) -> tuple[list[View], View] | None:
    """A node's results, and whether it failed. NumPy computes these in float64 too."""
    name = node.primitive.name
    if not any(name == key[0] for key in _FUNCTIONS) or node.primitive is not PRIMITIVES[name]:
        return None
    (a,), (*batch, rows, columns) = operands, operands[0].shape
    function = private.linalg_function(*_FUNCTIONS[name, *node.args[1:]])
    if not function or a.dtype not in FLOATING or max(rows, columns) > _MOST_ROWS:
        return None
    wide = lowering.packed(lowering.astype(a, "float64"))
    results = [View.new("float64", y.type.shape) for y in node.results]
    arrays, count = [wide, *results], math.prod(batch)
    inner = (stride for x in arrays for stride in x.strides[len(batch) :])
    strides = 8 * np.array([*(x.size // count for x in arrays), *inner], np.int64)
    sizes = np.array([count, rows, columns, min(rows, columns)], np.int64)
    cycles = count * (5000 + 10 * rows * columns * min(rows, columns))
    frame = _Frame(function, arrays, sizes, strides)
    lowering.add(
        Kernel([wide], results, Call(_call, frame, cycles=cycles, scratch=8 * len(arrays)))
    )
    values = min(results, key=lambda y: len(y.axes))  # which a failure fills with NaN
    wrong = lowering.each("not_equal", values, values, gives="bool")
    failed = lowering.reduce("max", wrong, range(len(wrong.axes)))
    return [lowering.tidy(lowering.astype(y, a.dtype)) for y in results], failed


DIRECT["numpy"] = _direct
