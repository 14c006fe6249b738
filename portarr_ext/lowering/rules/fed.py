"""A product that computes an operand as it reads it, such as weights that are kept in few bits."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.plugin import Node, Value, wide_dtype
from portarr_ext.lowering import expressions
from portarr_ext.lowering.axes import Misfit, cuts, finest, parted
from portarr_ext.lowering.expressions import Expression, Tree
from portarr_ext.lowering.fed import FEW_ROWS, VIEWS, FedProduct
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.views import Number, View

_MOST_UNROLLED = 8
_SHORTEST_RUN = 8
"""The elements that are worth a vector."""


@SHARED.add("fed_product")
def _fed_product(lowering: Lowering, fed: FedProduct, *operands: View) -> View:
    (body,) = fed.bodies
    *feed, product = body.nodes
    given = dict(zip(body.inputs, operands, strict=True))
    read = [x for x in body.inputs if any(x in node.operands for node in feed)]
    trees: dict[Value, Tree] = {
        x: given[x] if type(given[x].source) is Number else lowering.stored(given[x]) for x in read
    }
    try:
        for node in feed:
            trees[node.results[0]] = _tree(lowering, node, trees)
    except Misfit:
        return lowering.program(body, operands)[0]
    tree = trees[operand := product.args[fed.position]]
    given[operand] = expressions.as_view(tree) if isinstance(tree, Expression) else tree
    args = [given[x] if type(x) is Value else x for x in product.args]
    return lowering.call(product.primitive, *args)


def _tree(lowering: Lowering, node: Node, trees: dict[Value, Tree]) -> Tree:
    primitive, (shape, dtype) = node.primitive, node.results[0].type
    name, (first, *rest) = primitive.name, node.args
    if name == "concat":
        return expressions.concatenated(first, [trees[x] for x in rest])
    if name == "reshape":
        return expressions.viewed(trees[first], lambda leaf: leaf.reshaped(shape))
    if name in VIEWS:
        return expressions.viewed(trees[first], lambda leaf: lowering.call(primitive, leaf, *rest))
    if name == "astype":
        return Expression(name, dtype, (trees[first],))

    def argument(x: Any) -> Tree:
        tree = trees[x] if type(x) is Value else View.number(x, node.operands[-1].type.dtype)
        return expressions.viewed(tree, lambda leaf: leaf.broadcast(shape))

    return Expression(name, dtype, tuple(map(argument, node.args)))


def contract(lowering: Lowering, a: View, b: View) -> View:
    """`Lowering.contract`, where the source of `a` or of `b` is an `Expression`."""
    if type(a.source) is Expression:
        return contract(lowering, b.mT, a.mT).mT
    a, tree = lowering.astype(a, wide_dtype(a.dtype)), expressions.tree_of(b)
    few_rows, leaves = a.shape[1] <= FEW_ROWS, [*expressions.leaves(tree)]
    try:
        sizes = finest(set().union(*(cuts(x.axes[1]) for x in leaves)))
    except Misfit:
        leaves = []
    by_tiles = lowering.target.rules.lowers.get("tiles_of_expression")
    if not leaves or not (few_rows or by_tiles):
        return lowering.contract(a, expressions.computed(lowering, tree))
    # From here both are (batch, rows or columns, *factors of the depth).
    order = _order([_factored(x.mT, sizes) for x in leaves])
    a = lowering.stored(lowering.reshaped(a, (*a.shape[:2], *sizes))).permuted(order)
    tree = expressions.viewed(tree, lambda x: _factored(x.mT, sizes).permuted(order))
    if few_rows or not by_tiles:
        return _dots(lowering, a, tree)
    groups = [0], [1], range(2, len(order))
    tree = expressions.viewed(tree, lambda x: x.grouped(*groups).mT)
    assert isinstance(tree, Expression)
    return by_tiles(lowering, a.grouped(*groups), expressions.as_view(tree))


def _factored(x: View, sizes: Sequence[int]) -> View:
    if type(x.source) is Number:
        return View.number(x.source.value, x.dtype, (*x.shape[:2], *sizes))
    return x._replace(axes=(*x.axes[:2], *parted(x.axes[2], sizes)))


def _order(leaves: Sequence[View]) -> list[int]:
    """The axes with that factor last along which vectors are best read. Any order gives the sum."""
    shape, largest = leaves[0].shape, expressions.largest(leaves)

    def merit(i: int) -> tuple[bool, int, bool, int]:
        has_runs = all(x.strides[i] in (0, 1) for x in leaves)
        return has_runs, min(shape[i], _SHORTEST_RUN), largest.strides[i] == 1, i

    factors = range(2, len(shape))
    last = max(factors, key=merit, default=None)
    return [0, 1, *sorted(factors, key=lambda i: i == last)]


def _unrolled(leaves: Sequence[View]) -> list[int]:
    """The short factors to write out, so that all the weights in a byte share one load of it."""
    shape, largest = leaves[0].shape, expressions.largest(leaves)
    along_columns = largest.strides[1] == 1
    found: list[int] = []
    for i in sorted(range(2, len(shape) - (not along_columns)), key=lambda i: largest.strides[i]):
        fits = math.prod(shape[n] for n in (*found, i)) <= _MOST_UNROLLED
        found += [i] if fits and abs(largest.strides[i]) <= 1 else []
    return found


def _dots(lowering: Lowering, a: View, tree: Tree) -> View:
    """One region, with a sum for each row of `a`."""
    (batch, rows, *_), shape = a.shape, expressions.shape_of(tree)
    unrolled = _unrolled([*expressions.leaves(tree)])
    places = [
        dict(zip(unrolled, at, strict=True)) for at in np.ndindex(*(shape[i] for i in unrolled))
    ]
    a = a if a.plain and a.strides[-1] == 1 else lowering.tidy(a)
    weights = [
        expressions.computed(lowering, expressions.viewed(tree, functools.partial(_at, place)))
        for place in places
    ]

    added = functools.partial(functools.reduce, functools.partial(lowering.apply, "add", a.dtype))
    chains = min(len(places), 2 if rows == 1 else 1)  # whose additions overlap

    def total(row: int) -> View:
        terms = [
            lowering.apply("multiply", a.dtype, w, _at({1: row} | place, a), loose=True)
            for w, place in zip(weights, places, strict=True)
        ]
        parts = [added(terms[i::chains]) for i in range(chains)]
        y = added([lowering.reduce("sum", part, range(2, len(shape))) for part in parts])
        return y._replace(axes=(y.axes[0], (), y.axes[1]))

    totals = [*map(total, range(rows))]
    # Later work that joined this region would be done one number at a time.
    y = View.new(a.dtype, (batch, rows, shape[1]))
    for row, x in enumerate(totals):
        lowering.store(x, _at({1: row}, y))
    return y


def _at(place: dict[int, int], x: View) -> View:
    """One element along each of some axes, which stay."""
    for axis, i in place.items():
        x = x.along(axis, range(i, i + 1))
    return x
