"""CUDA source for a region. A row is one thread's, or one block's if it has much to reduce."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.ops.scatter import COMBINE
from portarr.plugin import HALF, host_dtype
from portarr_ext.cuda.driver import THREADS
from portarr_ext.cuda.functions import held, spelt
from portarr_ext.cuda.source import C_TYPES
from portarr_ext.lowering.steps import REDUCTIONS, Nest, depths, wide
from portarr_ext.lowering.views import Counting

_MANY_ROWS = 1 << 13
"""Enough threads for a GPU, so that each may go through a row by itself."""


class Kernel(NamedTuple):
    text: str
    """From its parameters on: the address of each operand that is in memory."""
    blocks: int
    threads: int


def _literal(value: Any, dtype: str) -> str:
    if dtype == "float64":
        return f"__longlong_as_double({value.view(np.uint64)}ull)"
    if dtype == "float32":
        return f"__int_as_float({value.view(np.uint32)}u)"
    return f"({held(dtype)}){int(value) % 2**64}ull"


def _neutral(op: str, dtype: str) -> str:
    if op == "sum":
        return "0"
    if "int" in dtype:
        limits = np.iinfo(dtype)
        return _literal(np.array(limits.min if op == "max" else limits.max, dtype)[()], dtype)
    return ("false", "true")[op == "min"] if dtype == "bool" else ("-INF", "INF")[op == "min"]


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.operands, self.depths = nest, nest.operands, depths(nest.terms)
        loops = range(len(nest.sizes))
        self.outer, self.inner = ([i for i in loops if nest.reduced[i] == x] for x in (False, True))
        self.rows, self.length = (
            math.prod(nest.sizes[i] for i in x) for x in (self.outer, self.inner)
        )
        across = bool(self.inner) and nest.reduced[-1]
        self.by_block = self.length >= 32 and (across or self.rows < _MANY_ROWS)
        self.moves = [any(x.strides[i] for i in self.inner) for x in self.operands]
        self.inside: list[bool] = []
        """For each term, whether it differs within a row."""
        for op, _, args, leaf in nest.terms:
            own = op in ("load", "position") and self.moves[leaf]
            self.inside.append(op not in REDUCTIONS and (own or any(self.inside[i] for i in args)))

    def _counters(self, name: str, loops: Sequence[int]) -> Iterator[str]:
        after = 1
        for i in reversed(loops):
            yield f"const i64 i{i} = {name} / {after} % {self.nest.sizes[i]};"
            after *= self.nest.sizes[i]

    def _offset(self, operand: int) -> str:
        moving = [f"i{i} * {step}" for i, step in enumerate(self.operands[operand].strides) if step]
        return " + ".join(moving) or "0"

    def _define(self, i: int) -> str:
        op, dtype, args, leaf = self.nest.terms[i]
        operands = [f"v{arg}" for arg in args]
        if op == "load":
            value = f"widen(p{leaf}[{' + '.join([self._offset(leaf), *operands])}])"
        elif op == "position":
            value = f"{self.operands[leaf].offset} + {self._offset(leaf)}"
        elif op == "number":
            number = np.frombuffer(self.nest.numbers[leaf], host_dtype(wide(dtype)))[0]
            value = _literal(number, wide(dtype))
        elif op == "integer":
            value = str(leaf)
        else:
            given = self.nest.terms[args[-1]].dtype
            value = operands[0] if op == "astype" else spelt(op, given, operands)
            value = f"widen(({C_TYPES[dtype]})float({value}))" if dtype in HALF else value
        return f"const {held(dtype)} v{i} = ({held(dtype)})({value});"

    def _store(self, operand: int, term: int) -> str:
        kind = C_TYPES[self.operands[operand].source.dtype]
        return f"p{operand}[{self._offset(operand)}] = ({kind})v{term};"

    def _needed(self, roots: Sequence[int]) -> list[int]:
        found = set(roots)
        for i in reversed(range(len(self.inside))):
            if i in found and self.inside[i]:
                found.update(self.nest.terms[i].args)
        return sorted(i for i in found if self.inside[i])

    def lines(self) -> Iterator[str]:
        terms = self.nest.terms
        stores = [(i, own.term) for i, own in enumerate(self.nest.stores, len(self.nest.reads))]
        first, step = ("threadIdx.x", "blockDim.x") if self.by_block else (0, 1)
        row = "blockIdx.x" if self.by_block else "i64(blockIdx.x) * blockDim.x + threadIdx.x"
        yield f"const i64 row = {row};"
        yield f"if (row >= {self.rows}) return;"
        yield from self._counters("row", self.outer)
        for depth in range(max(self.depths) + 1):
            for i, term in enumerate(terms):
                if self.depths[i] == depth and not (self.inside[i] or term.op in REDUCTIONS):
                    yield self._define(i)
            sums = [
                i for i, x in enumerate(terms) if x.op in REDUCTIONS and self.depths[i] == depth + 1
            ]
            due = [(i, term) for i, term in stores if self.moves[i] and self.depths[term] == depth]
            if not (sums or due):
                continue
            yield from (f"{held(terms[i].dtype)} v{i} = {_neutral(*terms[i][:2])};" for i in sums)
            yield f"each_turn({first}, {self.length}, {step}, [&](i64 at) {{"
            roots = [*(terms[i].args[0] for i in sums), *(term for _, term in due)]
            body = [*self._counters("at", self.inner), *map(self._define, self._needed(roots))]
            body += [f"v{i} = {self._combined(i, f'v{i}', f'v{terms[i].args[0]}')};" for i in sums]
            yield from (f"  {line}" for line in (*body, *(self._store(*pair) for pair in due)))
            yield "});"
            for i in sums if self.by_block else ():
                kind = (
                    "int" if terms[i].dtype[-1] in "l86" else held(terms[i].dtype)
                )  # for a shuffle
                both = (
                    f"[]({kind} a, {kind} b) {{ return ({kind})({self._combined(i, 'a', 'b')}); }}"
                )
                yield f"v{i} = over_block(({kind})v{i}, {both});"
        # A result may have the place of an operand, so these come after every load.
        guard = "if (threadIdx.x == 0) " * self.by_block
        yield from (guard + self._store(i, term) for i, term in stores if not self.moves[i])

    def _combined(self, i: int, a: str, b: str) -> str:
        return spelt(COMBINE[self.nest.terms[i].op], self.nest.terms[i].dtype, [a, b])


def kernel(nest: Nest) -> Kernel:
    writer = _Writer(nest)
    given = [
        f"{'const ' * (i < len(nest.reads))}{C_TYPES[x.source.dtype]}* p{i}"
        for i, x in enumerate(nest.operands)
        if x.source is not Counting
    ]
    text = "\n  ".join([f"({', '.join(given)}) {{", *writer.lines()]) + "\n}"
    if writer.by_block:
        return Kernel(text, writer.rows, min(THREADS, -(-writer.length // 32) * 32))
    return Kernel(text, -(-writer.rows // THREADS), THREADS)
