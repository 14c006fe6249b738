"""A region's terms as statements of CUDA C++. Loop `n` has the counter `i{n}`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.ops.scatter import COMBINE
from portarr.plugin import HALF, host_dtype, wide_dtype
from portarr_ext.cuda.functions import held, spelt
from portarr_ext.cuda.source import C_TYPES
from portarr_ext.lowering.steps import Nest
from portarr_ext.lowering.terms import Term
from portarr_ext.lowering.views import View

NARROW = 2**30
"""Below this, indices are 32-bit, which a GPU divides several times faster. It leaves room for
the sum of two of them, and for the threads of a last block."""


class Kernel(NamedTuple):
    operands: Sequence[View]
    """Operand `n` has the pointer `p{n}`, unless it is `Counting`."""
    lines: Sequence[str]
    blocks: int
    threads: int


def index_types(count: int, views: Iterable[View]) -> str:
    """Declares `U`, for counters that go up to `count`, and `I`, for offsets in these views."""
    reaches = (sum(size * abs(step) for axis in x.axes for size, step in axis) for x in views)
    if max(count, *reaches) < NARROW:
        return "typedef unsigned U; typedef int I;"
    return "typedef u64 U; typedef i64 I;"


def literal(value: Any, dtype: str) -> str:
    if dtype == "float64":
        return f"__longlong_as_double({value.view(np.uint64)}ull)"
    if dtype == "float32":
        return f"__int_as_float({value.view(np.uint32)}u)"
    return f"({held(dtype)}){int(value) % 2**64}ull"


def _offset(x: View) -> str:
    return " + ".join(f"i{i} * {step}" for i, step in enumerate(x.strides) if step) or "0"


def defined(nest: Nest, i: int, loaded: str | None = None) -> str:
    """The variable `v{i}` of a term that is no reduction. A load may be `loaded` already."""
    op, dtype, args, leaf = nest.terms[i]
    operands = [f"v{arg}" for arg in args]
    if op == "load":
        value = loaded or f"widen(p{leaf}[{' + '.join([_offset(nest.reads[leaf]), *operands])}])"
    elif op == "position":
        value = f"{nest.reads[leaf].offset} + {_offset(nest.reads[leaf])}"
    elif op == "number":
        value = literal(
            np.frombuffer(nest.numbers[leaf], host_dtype(wide_dtype(dtype)))[0], wide_dtype(dtype)
        )
    elif op == "integer":
        value = str(leaf)
    else:
        given = nest.terms[args[-1]].dtype
        value = operands[0] if op == "astype" else spelt(op, given, operands)
        value = f"widen(({C_TYPES[dtype]})float({value}))" if dtype in HALF else value
    return f"const {held(dtype)} v{i} = ({held(dtype)})({value});"


def stored(nest: Nest, n: int) -> str:
    """The statement of one of its stores. One at an index must be the only one there."""
    y, store = nest.writes[n], nest.stores[n]
    value = f"v{store.term}"
    place = f"p{len(nest.reads) + n}[{_offset(y)}{'' if store.at is None else f' + v{store.at}'}]"
    if store.combine:
        value = spelt(store.combine, y.source.dtype, [f"widen({place})", value])
    return f"{place} = ({C_TYPES[y.source.dtype]})({value});"


def _neutral(op: str, dtype: str) -> str:
    if op == "sum":
        return "0"
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return literal(np.array(limits.min if op == "max" else limits.max, dtype)[()], dtype)
    return ("false", "true")[op == "min"] if dtype == "bool" else ("-INF", "INF")[op == "min"]


def _combined(term: Term, a: str, b: str) -> str:
    return spelt(COMBINE[term.op], term.dtype, [a, b])


def begun(nest: Nest, i: int) -> str:
    """The statement that declares the running total `v{i}` of a reduction."""
    op, dtype, _, _ = nest.terms[i]
    return f"{held(dtype)} v{i} = {_neutral(op, dtype)};"


def accumulated(nest: Nest, i: int) -> str:
    """The statement that takes one more element into a reduction's total."""
    term = nest.terms[i]
    return f"v{i} = {_combined(term, f'v{i}', f'v{term.args[0]}')};"


def across_threads(nest: Nest, i: int, function: str) -> str:
    """The statement that combines the threads' totals, by `over_block` or `over_team`."""
    term = nest.terms[i]  # a shuffle takes nothing narrower than an int
    kind = held(term.dtype) if term.dtype.endswith(("32", "64")) else "int"
    both = f"[]({kind} a, {kind} b) {{ return ({kind})({_combined(term, 'a', 'b')}); }}"
    return f"v{i} = {function}(({kind})v{i}, {both});"
