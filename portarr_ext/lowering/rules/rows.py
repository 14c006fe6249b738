"""A group of rows: its body is lowered once, and each kernel goes through a table of the rows."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

from portarr.plugin import Program, Rows, Site, Value
from portarr.tree.flat import pick, replaced_at
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Nest, Table, as_nest
from portarr_ext.lowering.table import SHARED
from portarr_ext.lowering.terms import Extent, Store, Term
from portarr_ext.lowering.views import Buffer, Counting, View

LENGTH = 65537
"""The size for which a body is lowered. As it is long and prime, its kernels serve any size."""

Column: TypeAlias = Sequence[View]


@SHARED.add("rows")
def _rows(lowering: Lowering, rows: Rows, site: Site, *arrays: View) -> Sequence[View]:
    # One row alone is best fitted to its shape, unless that takes a kernel for each shape.
    any_size = rows.is_step or (lowering.eager and lowering.target.compiles_for_shapes)
    if not any_size or (body := rows.elementwise_body) is None:
        results = [lowering.program(rows.bodies[0], row) for row in rows.table(arrays)]
        return _joined(lowering, rows, results)
    lowering.barrier()  # or the gradients' regions, and all that they read, would last until now
    table = rows.table([*map(lowering.stored, arrays)])
    if len(body.inputs) > len(table[0]):
        for row, shape in zip(table, rows.shapes, strict=True):
            row.insert(0, View.of(Counting, "int32", shape))
    shaped = [i for i, x in enumerate(body.inputs) if x.type.shape]
    alike = [_lie_alike(row, shaped, shape) for row, shape in zip(table, rows.shapes, strict=True)]
    tabled = _Tables(lowering, rows, body, [*itertools.compress(table, alike)], shaped[0]).results()
    apart = [
        _alone(lowering, rows, row) for row, fits in zip(table, alike, strict=True) if not fits
    ]
    if rows.total:
        return _joined(lowering, rows, [*tabled, *apart])
    sources = iter(apart), iter(tabled)
    return _joined(lowering, rows, [next(sources[fits]) for fits in alike])


def _joined(lowering: Lowering, rows: Rows, results: Sequence[Sequence[View]]) -> Sequence[View]:
    views = [y for row in results for y in row]
    return (
        (functools.reduce(functools.partial(lowering.each, "add"), views),)
        if rows.total
        else (*views,)
    )


def _alone(lowering: Lowering, rows: Rows, row: Sequence[View]) -> list[View]:
    """One row by kernels of its own, which read its arrays where they lie."""
    (body,) = rows.bodies
    row = row[len(row) - len(body.inputs) :]
    return lowering.program(body, lowering.together(row) if rows.is_step else row)


def _lie_alike(row: Sequence[View], shaped: Sequence[int], shape: tuple[int, ...]) -> bool:
    """Whether a row's arrays have their elements in one order, with no gaps or repeats."""
    lead = row[shaped[0]]
    if not (lead.source is Counting or lead.whole) or lead.shape != shape:
        return False
    plain = all(x.source is Counting or x.source.dtype == x.dtype for x in row)
    return plain and all(row[i].axes == lead.axes for i in shaped)


class _Tables:
    """The steps for rows whose arrays lie alike."""

    def __init__(
        self, lowering: Lowering, rows: Rows, body: Program, table: list[list[View]], lead: int
    ) -> None:
        self._lowering, self._rows, self._body = lowering, rows, body
        self._leads = [row[lead] for row in table]
        self._sizes = [x.size for x in self._leads]
        columns = zip(*table, strict=True)
        self._columns: dict[Value, Column] = dict(zip(body.inputs, columns, strict=False))

    def results(self) -> list[Sequence[View]]:
        """Each row's results, or for a total their one sum."""
        if not self._leads:
            return []
        for one in self._rows.passes():
            self._add_pass(one)
        columns = [self._columns[y] for y in self._body.outputs]
        if not self._rows.total:
            return [*zip(*columns, strict=True)]
        first = columns[0][0]
        vector = View.of(first.source, first.dtype, [len(self._leads)])
        return [[self._lowering.reduce("sum", vector, [0])]]

    def _add_pass(self, program: Program) -> None:
        inner, views, columns = Lowering(self._lowering.target), [], dict[object, Column]()
        for x in program.inputs:
            column, shape = self._columns[x], [LENGTH] * len(x.type.shape[:1])
            counts = column[0].source is Counting
            views.append(
                View.of(Counting, "int32", shape) if counts else View.new(x.type.dtype, shape)
            )
            columns[views[-1].source] = column
        loaded = [i for i, x in enumerate(views) if x.axes and x.source is not Counting]
        views = replaced_at(views, loaded, inner.together(pick(views, loaded)))
        targets = []
        for y, result in zip(program.outputs, inner.program(program, views), strict=True):
            inner.store(result, target := View.new(y.type.dtype, result.shape))
            is_result = y in self._body.outputs and not self._rows.total
            self._columns[y] = columns[target.source] = self._new_column(target.source, is_result)
            targets.append(target.source)
        for nest in map(as_nest, inner.finished(targets)):
            for source in (y.source for y in nest.writes if y.source not in columns):
                columns[source] = self._new_column(source, False)
            sizes = self._sizes if nest.loops else [1] * len(self._sizes)
            self._add(nest, [columns[x.source] for x in nest.operands], sizes)

    def _new_column(self, like: Buffer, is_result: bool) -> Column:
        """Memory for a buffer of the body in each row. Numbers that are no results share one."""
        if like.count == LENGTH:
            pairs = zip(self._leads, self._sizes, strict=True)
            return [View(Buffer(like.dtype, size), like.dtype, x.axes) for x, size in pairs]
        if is_result:
            return [View.new(like.dtype, ()) for _ in self._leads]
        return _in_one_vector(like.dtype, [1] * len(self._leads))

    def _add(self, nest: Nest, columns: list[Column], sizes: Sequence[int]) -> None:
        """Add a table. If it reduces rows of several pieces, more tables combine their results."""
        piece, first = self._lowering.target.piece, len(nest.reads)
        counts = [math.ceil(size / piece) for size in sizes]
        by_piece = [i for i, y in enumerate(nest.writes, first) if not any(y.strides)]
        whole = {i: columns[i] for i in by_piece if max(counts) > 1}
        for i, column in whole.items():
            columns[i] = _in_one_vector(column[0].dtype, counts)
        self._lowering.add(Table.of(nest, columns, sizes, piece))
        for i, column in whole.items():
            op, dtype = nest.terms[nest.stores[i - first].term][:2]
            self._add(_reducing(op, dtype), [columns[i], column], counts)


def _in_one_vector(dtype: str, counts: Sequence[int]) -> Column:
    vector = Buffer(dtype, sum(counts))
    return [View(vector, dtype, (), start) for start in itertools.accumulate([0, *counts[:-1]])]


def _reducing(op: str, dtype: str) -> Nest:
    x, y = View.new(dtype, [LENGTH]), View.new(dtype, ()).broadcast([LENGTH])
    terms = Term("load", dtype, (), 0), Term(op, dtype, (0,))
    return Nest([x], [y], [Extent(LENGTH, "reduced")], terms, [], (Store(1),))
