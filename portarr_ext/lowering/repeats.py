"""Finding the runs of nodes that a program repeats, such as a network's layers."""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from portarr.plugin import Nested, Node, Program, Rows, Slot, Value
from portarr.primitives import shapes

PRODUCTS = frozenset({"matmul", "batched_matmul", "linear", "fed_product", "conv", "conv_grad"})
"""A repeat begins with one of these. Their operands must be in memory, so it splits few regions."""
FEWEST_REPEATS = 3
FEWEST_NODES = 32
"""Of all the repeats together."""
_CANDIDATES = 64
"""How many periods are tried from each product."""


class Block(Nested):
    """One primitive for all the runs of nodes that differ only in their operands."""

    def __init__(self, body: Program, in_c_order: Sequence[bool]) -> None:
        super().__init__("block")
        self.bodies, self.in_c_order = (body,), in_c_order
        """For each result, whether its reader will want it so."""
        self.lowered: dict[Hashable, Any] = {}
        """What a target has made of it, for each layout of its operands."""


class _Run(NamedTuple):
    span: range
    inputs: list[Value]
    outputs: list[Value]
    key: Hashable


def with_blocks(program: Program) -> Program:
    """The program with one node of a `Block` for each run of nodes that has a twin."""
    # Layers share an array of zeros, whose node would make the first of them unlike the others.
    nodes = sorted(program.nodes, key=lambda node: node.primitive is not shapes.full)
    starts = [i for i, node in enumerate(nodes) if node.primitive.name in PRODUCTS]
    if len(starts) < FEWEST_REPEATS or len(nodes) < FEWEST_NODES:
        return program
    numbers: dict[Hashable, int] = {}
    constants = {*program.constants}
    labels = [numbers.setdefault(_label(x, constants), len(numbers)) for x in nodes]
    last_read = {x: i for i, node in enumerate(nodes) for x in node.operands}
    last_read.update(dict.fromkeys(program.outputs, len(nodes)))
    in_c_order = {*program.outputs}
    in_c_order.update(*(node.operands for node in nodes if isinstance(node.primitive, Rows)))

    def run_at(span: range) -> _Run:
        inside = nodes[span.start : span.stop]
        read = [x for node in inside for x in node.operands]
        made = [y for node in inside for y in node.results]
        places = dict(zip(dict.fromkeys(made + read), itertools.count()))
        inputs = [x for x in [*places][len(made) :] if x not in constants]
        outputs = [y for y in made if last_read.get(y, 0) >= span.stop]
        results = [(places[y], y in in_c_order) for y in outputs]
        key = tuple(labels[span.start : span.stop]), (*map(places.get, read),), tuple(results)
        return _Run(span, inputs, outputs, key)

    runs = [*map(run_at, _repeats(nodes, labels, starts))]
    counts, blocks = Counter(run.key for run in runs), dict[Hashable, Block]()
    shorter, done = list[Node](), 0
    for span, inputs, outputs, key in runs:
        if counts[key] == 1:
            continue
        if key not in blocks:
            inside = nodes[span.start : span.stop]
            read = {x for node in inside for x in node.operands}
            kept = {x: array for x, array in program.constants.items() if x in read}
            body = Program(program.site, inputs, inside, outputs, kept)
            blocks[key] = Block(body, [y in in_c_order for y in outputs])
        form, line = (Slot,) * len(outputs), nodes[span.start].line
        shorter += *nodes[done : span.start], Node(blocks[key], (*inputs,), (*outputs,), form, line)
        done = span.stop
    return dataclasses.replace(program, nodes=[*shorter, *nodes[done:]])


def _label(node: Node, constants: set[Value]) -> Hashable:
    """Equal for nodes that differ only in operands that are not constants."""
    if constants.isdisjoint(node.operands) and not node.primitive.raises:
        return node.pattern
    operands = [x if x in constants else None for x in node.operands]
    return node.pattern, node.primitive.raises and node.line, *operands


def _repeats(nodes: Sequence[Node], labels: list[int], starts: Sequence[int]) -> Iterator[range]:
    """Spans that have the same labels as their neighbours.

    Each begins at one of `starts`, or at the views just before it.
    """
    alike: dict[int, list[int]] = {}
    for start in starts:
        alike.setdefault(labels[start], []).append(start)

    def candidates(start: int) -> Iterator[range]:
        """For each period, where each repeat begins, and where the last one ends."""
        at = bisect.bisect(others := alike[labels[start]], start)
        for second in others[at : at + _CANDIDATES]:
            first, period = start, second - start
            while (
                first > done
                and nodes[first - 1].is_view
                and labels[first - 1] == labels[second - 1]
            ):
                first, second = first - 1, second - 1
            end, pattern = second, labels[first:second]
            while labels[end : end + period] == pattern:
                end += period
            if end - first >= max(FEWEST_REPEATS * period, FEWEST_NODES):
                yield range(first, end + 1, period)

    done = 0
    for start in starts:
        if start >= done and (edges := max(candidates(start), key=_spared, default=None)):
            yield from itertools.starmap(range, itertools.pairwise(edges))
            done = edges[-1]


def _spared(edges: range) -> int:
    """How many nodes lie in the repeats after the first."""
    return edges[-1] - edges[1]
