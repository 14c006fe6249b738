"""Programs of elementwise work and whole reductions, which suit arrays of any shape and layout."""

import dataclasses
import math
from collections.abc import Iterator

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import HALF
from portarr.dispatch.interpreter import Type
from portarr.ops.operands import broadcast
from portarr.primitives import elementwise, reductions, shapes
from portarr.program.capture import Captured, captured_apart
from portarr.program.program import Node, Program, Value
from portarr.program.simplify import pruned
from portarr.standard.standin import UNKNOWN

_REDUCTIONS = {reductions.sum, reductions.max, reductions.min, reductions.any}
_DOINGS = {
    **dict.fromkeys(("part", "flip", "take", "in_range", "replace"), "indexes an array"),
    **dict.fromkeys(("sum", "max", "min", "any"), "reduces along an axis"),
    "matmul": "multiplies matrices",
    "permute_dims": "transposes an array",
    "reshape": "reshapes an array",
    "literal": "makes an array of other values than one",
}


def _reduces_whole(node: Node) -> bool:
    if node.primitive not in _REDUCTIONS:
        return False
    x, axes = node.args
    return axes is None or len(axes) == len(x.type.shape)


def _only_repeats(node: Node) -> bool:
    """Whether its result is its argument, broadcast."""
    if node.primitive is shapes.reshape:
        return math.prod(node.results[0].type.shape) == 1
    return node.primitive is shapes.broadcast_to


def why_not_elementwise(program: Program) -> str | None:
    """What the program does besides elementwise work and reductions of whole arrays, if any."""
    for node in program.everywhere():
        primitive = node.primitive
        plain = primitive.elementwise or primitive is shapes.full or type(primitive) is Captured
        if not (plain or _only_repeats(node) or _reduces_whole(node)):
            return f"it {_DOINGS.get(primitive.name, f'uses xp.{primitive.label}')}"
    return None


class _NeedsItsShapes(Exception):
    """A program's meaning depends on the shapes for which it was captured."""


def for_any_shape(program: Program) -> Program | None:
    """The same function of arrays that are 0-d or all have one shape, which is `UNKNOWN`.

    It has only elementwise nodes, 0-d constants and whole reductions. If it counts the elements,
    it takes their positions in C order as one input more, before the others. None if there is no
    such program.
    """
    shape: tuple[int, ...] | None = ()
    for x in (*program.inputs, *program.outputs):
        shape = shape if shape is None else broadcast(shape, x.type.shape)
    if not shape or any(y.type.shape not in (shape, ()) for y in program.outputs):
        return None
    types = [Type(x.type.shape and UNKNOWN, x.type.dtype) for x in program.inputs]
    try:
        found = captured_apart(
            lambda *inputs: _replayed(program, shape, *inputs),
            program.site,
            [Type(UNKNOWN, "int32"), *types],
        )[0]
    except _NeedsItsShapes:
        return None
    counts = found.inputs[0] in found.read
    return found if counts else dataclasses.replace(found, inputs=found.inputs[1:])


def _replayed(
    program: Program, shape: tuple[int, ...], positions: Array, *inputs: Array
) -> list[Array]:
    """The outputs. Each value is computed as one that broadcasts to it, and to `shape` alike."""
    known = dict(zip(program.inputs, inputs, strict=True))
    like = next((x for x in reversed(inputs) if x.type.shape), positions)
    counting = set()

    def value_of(x: Value) -> Array:
        if x not in known:
            raise _NeedsItsShapes
        return known[x]

    def exactly(x: Value) -> Array:
        """A value with one element for each of `shape`'s, or with only one."""
        y = value_of(x)
        if x.type.shape == shape and not y.type.shape:
            always = shapes.full(program.site, Type((), "bool"), True)
            return elementwise.where(always, y, elementwise.astype(like, y.type.dtype))
        if x.type.shape != shape and (y.type.shape or math.prod(x.type.shape) != 1):
            raise _NeedsItsShapes
        return y

    for node in program.nodes:
        primitive, first, y = node.primitive, node.args[0], node.results[0]
        if primitive.elementwise:
            known[y] = primitive(*[value_of(x) if type(x) is Value else x for x in node.args])
        elif primitive is shapes.full:
            known[y] = primitive(first, Type((), y.type.dtype), node.args[2])
        elif primitive is shapes.arange and y.type == Type((math.prod(shape),), "int32"):
            counting.add(y)
            known |= {y: positions} if y.type.shape == shape else {}
        elif primitive is shapes.reshape and first in counting and y.type.shape == shape:
            known[y] = positions
        elif _only_repeats(node):
            known[y] = value_of(first)
        elif _reduces_whole(node) and first.type.dtype not in HALF:
            x = exactly(first)
            known[y] = primitive(x, None) if x.type.shape else elementwise.astype(x, y.type.dtype)
        else:
            raise _NeedsItsShapes
    return [*map(exactly, program.outputs)]


def passes(program: Program) -> Iterator[Program]:
    """A program `for_any_shape` as passes over the elements, which need no temporary arrays.

    There is one for each depth of reductions, whose outputs are those reductions. Then one gives
    the outputs that have a shape, and one the 0-d ones. Each reads only inputs and earlier outputs.
    """
    depths = dict.fromkeys(program.inputs, 0)
    levels: dict[int, list[Value]] = {}
    for node in program.nodes:
        (y,), reduces = node.results, node.primitive in _REDUCTIONS
        depths[y] = max((depths[x] for x in node.operands), default=0) + reduces
        if reduces:
            levels.setdefault(depths[y], []).append(y)
    reduced = [y for level in levels.values() for y in level]
    last = [y for y in dict.fromkeys(program.outputs) if y not in reduced]
    shaped, single = ([y for y in last if bool(y.type.shape) == side] for side in (True, False))
    for outputs in filter(None, [*map(levels.get, sorted(levels)), shaped, single]):
        known = [y for y in reduced if y not in outputs]
        nodes = [node for node in program.nodes if node.results[0] not in known]
        one = pruned(Program(program.site, [], nodes, outputs))
        yield dataclasses.replace(
            one, inputs=[*filter(one.read.__contains__, (*program.inputs, *known))]
        )
