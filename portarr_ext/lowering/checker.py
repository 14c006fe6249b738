"""What a valid region is. Every region is held to this as it is made, before any code exists."""

from collections.abc import Iterator, Sequence

from portarr.plugin import wide_dtype
from portarr_ext.lowering.axes import length
from portarr_ext.lowering.terms import REDUCTIONS, Extent, Store, Term
from portarr_ext.lowering.views import Buffer, View


class LoweringError(AssertionError):
    """portarr made a region whose kernel would be wrong."""


def check(
    loops: Sequence[Extent],
    reads: Sequence[View],
    writes: Sequence[View],
    terms: Sequence[Term],
    stores: Sequence[Store],
) -> None:
    """Raise unless a region's operands, terms and stores agree with its loops."""
    fault = next(_operand_faults(loops, [*reads, *writes]), None)
    fault = fault or next(_term_faults(loops, terms), None)
    fault = fault or next(_store_faults(loops, reads, writes, terms, stores), None)
    if fault:
        raise LoweringError(
            f"portarr made a region in which {fault}, and has not run it; this is a bug in "
            f"portarr, so please report it with your function (loops {loops}, terms {terms})"
        )


def _operand_faults(loops: Sequence[Extent], operands: Sequence[View]) -> Iterator[str]:
    sizes = [loop.size for loop in loops]
    for i, x in enumerate(operands):
        if [*map(length, x.axes)] != sizes or not x.plain:
            yield f"operand {i} has the axes {x.axes}"
        spans = [(size - 1) * stride for size, stride in zip(sizes, x.strides, strict=True)]
        first = x.offset + sum(span for span in spans if span < 0)
        last = first + sum(map(abs, spans))
        # A buffer with a count of 0 is memory whose extent only its owner knows.
        if type(x.source) is Buffer and x.source.count and not 0 <= first <= last < x.source.count:
            yield f"operand {i} goes from {first} to {last} in a buffer of {x.source.count}"


def _term_faults(loops: Sequence[Extent], terms: Sequence[Term]) -> Iterator[str]:
    roles = {loop.role for loop in loops}
    if {"reduced", "ordered"} <= roles:
        yield "some loops are reduced and others ordered"
    if ("reduced" in roles) != any(term.op in REDUCTIONS for term in terms):
        yield "there are reduced loops or reductions, but not both"
    for i, (op, _, args, _) in enumerate(terms):
        if not all(0 <= arg < i for arg in args):
            yield f"term {i} reads one that is not yet known"
        elif len({wide_dtype(terms[arg].dtype) for arg in args[op == "where" :]}) > 1:
            yield f"the operands of term {i} differ in dtype"


def _moving(x: View) -> set[int]:
    return {i for i, stride in enumerate(x.strides) if stride}


def _store_faults(
    loops: Sequence[Extent],
    reads: Sequence[View],
    writes: Sequence[View],
    terms: Sequence[Term],
    stores: Sequence[Store],
) -> Iterator[str]:
    reduced, ordered = (
        {i for i, loop in enumerate(loops) if loop.role == role} for role in ("reduced", "ordered")
    )
    varies: list[set[int]] = []  # for each term, the loops along which it changes
    for op, _, args, leaf in terms:
        own = _moving(reads[leaf]) if op in ("load", "position") else set()
        own = own.union(*(varies[arg] for arg in args))
        varies.append(own - reduced if op in REDUCTIONS else own)
    for i, (y, store) in enumerate(zip(writes, stores, strict=True)):
        still = {*range(len(loops))} - _moving(y)
        if store.at is None and (store.combine or ordered or still & varies[store.term]):
            yield f"store {i} puts several values in one place, in no order"
        if store.at is not None and (still != ordered or varies[store.at] - ordered):
            yield f"the index of store {i} does not go with the ordered loops"
        if type(y.source) is not Buffer or y.source.constant is not None:
            yield f"store {i} has no memory that may be written"
