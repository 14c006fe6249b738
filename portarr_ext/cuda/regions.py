"""The kernel of a region. A row is one thread's, or a team's if it has much to reduce."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from portarr_ext.cuda.driver import THREADS
from portarr_ext.cuda.terms import (
    Kernel,
    accumulated,
    across_threads,
    begun,
    defined,
    index_types,
    stored,
)
from portarr_ext.lowering.checker import LoweringError
from portarr_ext.lowering.steps import Nest
from portarr_ext.lowering.terms import REDUCTIONS, depths, needed, varying

_BUSY = 1 << 17
"""The threads that fill a large GPU. The real number would make a sum's order depend on it."""
_LARGEST_BLOCK = 1024
_SHORT = 64
"""The most terms that are written out several times, for their loads to be under way together."""


class _Team(NamedTuple):
    size: int
    apart: int
    """How many threads lie from one of its threads to the next."""
    threads: int
    """How many threads a block has."""


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()


def _team(rows: int, length: int, across: bool) -> _Team:
    """Choose the threads that share a row, so that neighbouring ones read neighbouring elements.

    Those lie along one row if `across`, and else in several rows.
    """
    if length < 16:
        return _Team(1, 1, THREADS)
    most = min(_LARGEST_BLOCK, _power_of_two(length / 4))
    if across:
        size = min(most, _power_of_two(max(32, length / 32, _BUSY / rows)))
        return _Team(size, 1, max(size, THREADS // 2))
    abreast = min(_power_of_two(rows), 32 if rows >= 4096 else 8)
    size = min(most, _LARGEST_BLOCK // abreast, _power_of_two(_BUSY / rows))
    threads = max(size * abreast, THREADS // 2)
    return _Team(size, threads // size, threads)


class _Writer:
    def __init__(self, nest: Nest) -> None:
        if any(loop.role == "ordered" for loop in nest.loops):
            raise LoweringError("a CUDA kernel has no ordered loops; this is a bug in portarr")
        self.nest, self.depths = nest, depths(nest.terms)
        self.outer = [i for i, reduced in enumerate(nest.reduced) if not reduced]
        self.inner = [i for i, reduced in enumerate(nest.reduced) if reduced]
        self.rows = math.prod(nest.sizes[i] for i in self.outer)
        self.length = math.prod(nest.sizes[i] for i in self.inner)
        self.team = _team(self.rows, self.length, bool(self.inner) and nest.reduced[-1])
        self.unroll = 4 if len(nest.terms) <= _SHORT else 1
        self.moves = [any(x.strides[i] for i in self.inner) for x in nest.operands]
        self.inside = varying(nest.terms, self.moves)
        """For each term, whether it differs within a row."""

    def kernel(self) -> Kernel:
        size, apart, threads = self.team
        lines = [index_types(self.rows * self.length, self.nest.operands)]
        if size == 1:
            each = self.unroll if self.length == 1 and self.rows >= 4 * _BUSY else 1
            lines += [
                f"each_row<{each}, {threads}>(U({self.rows}), [&](U row) {{",
                "const U lane = 0; const bool live = true;",
                *self._row(),
                "});",
            ]
            return Kernel(self.nest.operands, lines, -(-self.rows // (each * threads)), threads)
        within = f"threadIdx.x / {size * apart} * {apart} + threadIdx.x % {apart}"
        lines += [
            f"const U lane = threadIdx.x / {apart} % {size};",
            f"const U own = U(blockIdx.x) * {threads // size} + {within};",
            # A team with no row of its own must still meet the barriers.
            f"const bool live = own < {self.rows}; const U row = live ? own : 0;",
            *self._row(),
        ]
        return Kernel(self.nest.operands, lines, -(-self.rows // (threads // size)), threads)

    def _counters(self, name: str, loops: Sequence[int]) -> Iterator[str]:
        after = 1
        for i in reversed(loops):
            wrapped = f" % {self.nest.sizes[i]}" * (i != loops[0])
            yield f"const I i{i} = {name} / {after}{wrapped};"
            after *= self.nest.sizes[i]

    def _row(self) -> Iterator[str]:
        nest, moves = self.nest, self.moves[len(self.nest.reads) :]
        yield from self._counters("row", self.outer)
        for depth in range(max(self.depths) + 1):
            sums = []
            for i, term in enumerate(nest.terms):
                if term.op in REDUCTIONS:
                    sums += [i] * (self.depths[i] == depth + 1)
                elif self.depths[i] == depth and not self.inside[i]:
                    yield defined(nest, i)
            due = [
                n for n, x in enumerate(nest.stores) if moves[n] and self.depths[x.term] == depth
            ]
            if sums or due:
                yield from self._pass(sums, due)
        # A result may have the place of an operand, so these come after every load.
        yield from (
            f"if (live && !lane) {stored(nest, n)}" for n, varies in enumerate(moves) if not varies
        )

    def _pass(self, sums: Sequence[int], due: Sequence[int]) -> Iterator[str]:
        """Go through the row once, for these reductions and these stores."""
        nest, terms = self.nest, self.nest.terms
        roots = [*(terms[i].args[0] for i in sums), *(nest.stores[n].term for n in due)]
        yield from (begun(nest, i) for i in sums)
        yield f"each_share<{self.team.size}, {self.unroll}, {self.length}>(lane, [&](U at) {{"
        yield from self._counters("at", self.inner)
        yield from (defined(nest, i) for i in needed(terms, roots, self.inside.__getitem__))
        yield from (accumulated(nest, i) for i in sums)
        yield from (f"if (live) {stored(nest, n)}" for n in due)
        yield "});"
        for i in sums if self.team.size > 1 else ():
            yield across_threads(nest, i, f"over_team<{', '.join(map(str, self.team))}>")


def kernel(nest: Nest) -> Kernel:
    return _Writer(nest).kernel()
