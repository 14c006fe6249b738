"""Elementwise work that no region holds yet, so that a product can do it as it reads an operand."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from portarr_ext.lowering.axes import flat, reach_of_all, through
from portarr_ext.lowering.builder import Builder
from portarr_ext.lowering.views import Buffer, Number, View


class Expression(NamedTuple):
    """An elementwise function, or `astype`, of arguments that all have one shape."""

    op: str
    dtype: str
    args: tuple["Tree", ...]


Tree: TypeAlias = Expression | View
"""Each of its leaves is a view of a buffer or of a number."""


def leaves(tree: Tree) -> Iterator[View]:
    """The views of memory that it reads."""
    if isinstance(tree, Expression):
        for arg in tree.args:
            yield from leaves(arg)
    elif type(tree.source) is Buffer:
        yield tree


def largest(views: Sequence[View]) -> View:
    """The one with the most distinct elements, which are the weights themselves."""
    return max(views, key=lambda x: reach_of_all(x.axes))


def shape_of(tree: Tree) -> tuple[int, ...]:
    return shape_of(tree.args[0]) if isinstance(tree, Expression) else tree.shape


def viewed(tree: Tree, change: Callable[[View], View]) -> Tree:
    """The tree with each leaf changed, and without the side of a `where` that is never taken."""
    if not isinstance(tree, Expression):
        return _number_if_constant(change(tree))
    first, *rest = args = [viewed(arg, change) for arg in tree.args]
    if tree.op == "where" and isinstance(first, View) and type(first.source) is Number:
        return rest[not first.source.value]
    return tree._replace(args=tuple(args))


def _number_if_constant(x: View) -> View:
    fixed = type(x.source) is Buffer and x.source.constant is not None
    if not fixed or any(stride for _, stride in flat(x.axes)):
        return x
    return View.number(x.source.constant.flat[x.offset].item(), x.dtype, x.shape)


def concatenated(axis: int, pieces: Sequence[Tree]) -> Tree:
    """Trees of one shape along an axis, as a choice among them by the position."""
    shape, count = shape_of(pieces[0]), len(pieces)
    apart = (*shape[:axis], count, *shape[axis:])
    *earlier, tree = (
        viewed(x, lambda leaf: _with_axis(leaf, axis).broadcast(apart)) for x in pieces
    )
    for i, piece in enumerate(earlier):
        is_chosen = (np.arange(count) == i).reshape(count, *[1] * (len(shape) - axis))
        tree = Expression(
            "where", tree.dtype, (View.constant(is_chosen).broadcast(apart), piece, tree)
        )
    groups = [[i] for i in range(len(apart))]
    groups[axis : axis + 2] = [[axis, axis + 1]]
    return viewed(tree, lambda leaf: leaf.grouped(*groups))


def _with_axis(x: View, axis: int) -> View:
    return x._replace(axes=(*x.axes[:axis], (), *x.axes[axis:]))


def as_view(expression: Expression) -> View:
    """A view of the expression's elements, which can be transposed, broadcast and grouped."""
    return View.of(expression, expression.dtype, shape_of(expression))


def tree_of(x: View) -> Tree:
    """The inverse of `as_view`, with the shape that the view has now."""
    return viewed(
        x.source,
        lambda leaf: leaf._replace(axes=tuple([through(axis, flat(leaf.axes)) for axis in x.axes])),
    )


def computed(builder: Builder, tree: Tree) -> View:
    """The tree as a term of a region."""
    if not isinstance(tree, Expression):
        return tree
    return builder.apply(tree.op, tree.dtype, *(computed(builder, arg) for arg in tree.args))
