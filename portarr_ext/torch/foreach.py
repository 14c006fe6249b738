"""A step as `torch._foreach_*` calls, for CUDA tensors when nothing can compile CUDA."""

import itertools
from collections.abc import Sequence
from typing import Any

from portarr.plugin import FLOATING, Array, Arrays, Node, Program, Value
from portarr_ext.torch import private

# Not `sign`: torch's gives 0 for NaN.
_UNARY = {"negative": "neg"} | {
    name: name for name in ("abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh")
}
_TAKE_A_TENSOR = {"add": "add", "multiply": "mul", "divide": "div"}
"""The functions whose second operand may be one 0-d tensor for the whole list."""
_BINARY = _TAKE_A_TENSOR | {"subtract": "sub", "maximum": "maximum", "minimum": "minimum"}


def by_columns(body: Program, table: Sequence[Arrays], shared: int) -> list[Arrays]:
    """The results of a body for each row. A value is a list, or one tensor that all rows share."""
    width = len(body.inputs) - shared
    columns: list[Any] = [[row[i] for row in table] for i in range(width)] + [*table[0][width:]]
    known = dict(zip(body.inputs, columns, strict=True))
    for node, drops in zip(body.nodes, body.dropped, strict=True):
        args = [known[x] if type(x) is Value else x for x in node.args]
        if list not in map(type, args):
            known[node.results[0]] = node.primitive(*args)
        else:
            rows = (x if type(x) is list else itertools.repeat(x) for x in args)
            known[node.results[0]] = [*(_foreach(node, args) or map(node.primitive, *rows))]
        for x in drops:  # each may be the size of the whole model
            del known[x]
    outputs = [known[y] for y in body.outputs]
    return [[y[n] if type(y) is list else y.clone() for y in outputs] for n in range(len(table))]


def _foreach(node: Node, args: list[Any]) -> Sequence[Array] | None:
    """The node over whole lists, if torch has it for these operands."""
    name = node.primitive.name
    if name in ("add", "multiply") and type(args[0]) is not list:
        args = args[::-1]
    plain = type(args[-1]) in (list, float) or name in _TAKE_A_TENSOR
    if not (plain and type(args[0]) is list and node.results[0].type.dtype in FLOATING):
        return None
    function = private.foreach(_UNARY.get(name) or _BINARY.get(name) or "")
    return function(*args) if function else None
