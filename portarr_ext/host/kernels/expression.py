"""Computing a product's operand, a vector at a time, as it is packed into panels."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from portarr_ext.host.llvm.code import Code, Lanes, transposed
from portarr_ext.host.llvm.functions import compute
from portarr_ext.host.llvm.pointers import Pointer, rounded
from portarr_ext.lowering.expressions import Expression

Reading: TypeAlias = Literal["run", "same", "gather"]
"""Whether the lanes of a vector are consecutive elements, one element, or any elements."""


class Leaf(NamedTuple):
    """An array that an expression reads, with the offsets of `Operand`."""

    first: Any
    by_batch: Any
    by_lane: Any
    by_depth: Any
    reading: Reading


class Integer(NamedTuple):
    """A number that is part of the code, so that a shift or a mask by it is one instruction."""

    digits: str
    dtype: str


def _value(code: Code, tree: Any, load: Callable[[Leaf], Lanes]) -> Lanes:
    if type(tree) is Expression:
        args = [_value(code, arg, load) for arg in tree.args]
        return rounded(args[0] if tree.op == "astype" else compute(tree.op, *args), tree.dtype)
    if type(tree) is Integer:
        return code.number(int(tree.digits), tree.dtype)
    return load(tree) if type(tree) is Leaf else tree


def _read(x: Pointer, offsets: Pointer, reading: Reading, width: int) -> Lanes:
    if reading == "gather":
        return x.gather([offsets[i] for i in range(width)])
    return (x + offsets[0]).load(width if reading == "run" else 1)


def pack(
    expression: Expression,
    turns: bool,
    corner: tuple[Lanes, Lanes, Lanes],
    count: Lanes,
    panel: Pointer,
    vectors: int,
    width: int,
) -> None:
    """Fill a panel from a batch, depth and lane on. If it `turns`, vectors lie along the depth."""
    code, pitch, (batch, depth, lane) = panel.code, vectors * width, corner

    def along_depth(k: Lanes, j: Lanes) -> Lanes:
        def load(x: Leaf) -> Lanes:
            first = x.first + x.by_batch[batch] + x.by_lane[j]
            return _read(first, x.by_depth + k, x.reading, width)

        return _value(code, expression, load).repeated(width)

    def along_lanes(k: Lanes, j: Lanes) -> Lanes:
        def load(x: Leaf) -> Lanes:
            first = x.first + x.by_batch[batch] + x.by_depth[k]
            return _read(first, x.by_lane + j, "gather" if turns else x.reading, width)

        return _value(code, expression, load).repeated(width)

    squares = count & (-width if turns else 0)
    for at in code.range(0, pitch, width) if turns else ():
        for k in code.range(0, squares, width):
            rows = [along_depth(depth + k, lane + at + i) for i in range(width)]
            for i, column in enumerate(transposed(rows)):
                (panel + (k + i) * pitch + at).store(column)
    for k in code.range(squares, count):
        for at in code.range(0, pitch, width):
            (panel + k * pitch + at).store(along_lanes(depth + k, lane + at))
