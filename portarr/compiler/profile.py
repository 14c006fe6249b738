"""`profile`: the time of a program, shared among the lines that it came from."""

import dataclasses
import itertools
import linecache
import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array, from_host
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.interpreter import Type, current, site_of
from portarr.dispatch.lines import GradientLine, Line, user_line
from portarr.errors import TraceError
from portarr.flow.nodes import Cond, Flow, Scan, While
from portarr.flow.rows import Rows, prepared
from portarr.primitives import shapes
from portarr.program.program import Node, Program, Value
from portarr.program.runner import Arrays, runner_of
from portarr.program.simplify import pruned, silenced
from portarr.program.stepper import computing
from portarr.standard.operands import copy
from portarr.tree.flat import pick

_RUNS = 5
"""How many runs are timed, after one that compiles. The quickest counts."""


class LineCost(NamedTuple):
    """What one source line costs in a call, or what its gradient does."""

    file: str
    line: int
    gradient: bool
    seconds: float
    bytes: int
    """The total size of the arrays that it computes, though a fused kernel may never store them."""


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The time of one run of a program, and `rows` that add up to it, the slowest first."""

    seconds: float
    rows: list[LineCost]

    def __repr__(self) -> str:
        table = [f"{'ms':>10} {'share':>6} {'bytes':>15}  line"]
        for file, line, gradient, seconds, size in self.rows:
            where = f"{os.path.basename(file)}:{line}{' (gradient)' * gradient}"
            source = linecache.getline(file, line).strip()
            figures = f"{1e3 * seconds:10.3f} {seconds / self.seconds:6.1%} {size:15,}"
            table.append(f"{figures}  {where}  {source}".rstrip())
        total = sum(row.bytes for row in self.rows)
        return "\n".join([*table, f"{1e3 * self.seconds:10.3f} {'':6} {total:15,}  in all"])


class _Part(NamedTuple):
    """Some nodes of one line, as they ran alone."""

    line: Line
    seconds: float
    bytes: int


def profiled(program: Program, inputs: Arrays) -> Profile:
    """Time the whole program, and share that time by what each line takes when it runs alone."""
    program, backend, timer = silenced(program), program.site.backend, _Timer()
    if current.get() or program.site.place is None or not runner_of(backend).can_branch(inputs):
        raise TraceError(
            f"{user_line()}: profile needs real arrays; call it outside any transformation"
        )
    with routes.withheld(), computing(backend, inputs[0]):
        whole = timer.time(program, inputs)[0]
        parts = _scaled([*timer.parts(program, inputs)], whole, 1)
    by_line = defaultdict[tuple[str, int, bool], list[_Part]](list)
    for part in parts:
        by_line[(*part.line, isinstance(part.line, GradientLine))].append(part)
    rows = (
        LineCost(*where, sum(part.seconds for part in found), sum(part.bytes for part in found))
        for where, found in by_line.items()
    )
    return Profile(whole, sorted(rows, key=lambda row: -row.seconds))


def _scaled(parts: list[_Part], seconds: float, repeats: int) -> list[_Part]:
    """The parts, done so many times and in so many seconds in all."""
    total = sum(part.seconds for part in parts)
    return [_Part(line, seconds * alone / total, repeats * size) for line, alone, size in parts]


class _Timer:
    """Runs programs with their backend's runner, which compiles like ones only once."""

    def __init__(self) -> None:
        self._runs: dict[Hashable, Callable[..., Arrays]] = {}

    def time(self, program: Program, inputs: Arrays) -> tuple[float, Arrays]:
        """The time of a run, and its outputs. What it would overwrite is copied beforehand."""
        if not inputs:  # from which a runner learns the device
            unread = Value(Type((), "bool"))
            program = dataclasses.replace(program, inputs=[unread])
            inputs = [shapes.full.compute(program.site, unread.type, False)]
        program, runner, times = _donating_no_more(program), runner_of(program.site.backend), []
        donated = [x.donated for x in program.inputs]
        if (key := program if program.constants else (program.key, *donated)) not in self._runs:
            declined = runner.declines(program, inputs)
            self._runs[key] = program if declined else prepared(runner, program, inputs)[0].run
        for _ in range(1 + _RUNS):
            given = _computed([copy(x) if d else x for d, x in zip(donated, inputs, strict=True)])
            start = time.perf_counter()
            outputs = _computed(self._runs[key](*given))
            times.append(time.perf_counter() - start)
        return min(times[1:]), outputs

    def parts(self, program: Program, inputs: Arrays) -> Iterator[_Part]:
        """The costs of the program's lines. Those of a loop or a branch go to the lines in it."""
        known = program.constants | dict(zip(program.inputs, inputs, strict=True))
        for piece, needed in _pieces(program):
            given, last = [known[x] for x in piece.inputs], piece.nodes[-1]
            seconds, outputs = self.time(piece, given)
            inside: list[_Part] = []
            if _is_flow(last):
                views = dataclasses.replace(piece, nodes=piece.nodes[:-1], outputs=[*last.operands])
                for body, arrays in _first_runs(last.primitive, views(*given)):
                    inside += self.parts(body, arrays)
            if inside:
                yield from _scaled(inside, seconds, getattr(last.primitive, "length", 1))
            else:
                made = (y.type for node in piece.nodes if not _is_free(node) for y in node.results)
                size = sum(math.prod(shape) * host_dtype(dtype).itemsize for shape, dtype in made)
                yield _Part(last.line, seconds, size)
            known.update(zip(piece.outputs, outputs, strict=True))
            known = {x: array for x, array in known.items() if x in needed}


def _donating_no_more(program: Program) -> Program:
    """The program in which only the inputs that it overwrites are donated."""
    spent = pick(program.inputs, [*program.donations().values()])
    kept = {x: Value(x.type) for x in program.inputs if x.donated and x not in spent}

    def renamed(values: Sequence[Any]) -> list[Any]:
        return [kept.get(x, x) if type(x) is Value else x for x in values]

    nodes = [node._replace(args=(*renamed(node.args),)) for node in program.nodes]
    inputs, outputs = renamed(program.inputs), renamed(program.outputs)
    return dataclasses.replace(program, inputs=inputs, nodes=nodes, outputs=outputs)


def _computed(arrays: Arrays) -> Arrays:
    """The arrays, with no work left that is pending or lazy."""
    done = []
    for x in arrays:
        backend, place = site_of(x)
        backend.synchronize([x])
        if not backend.concrete(x):
            x = backend.arrange(from_host(backend.to_host(x), backend, place), x)
        done.append(x)
    return done


def _is_free(node: Node) -> bool:
    fills = node.primitive in (shapes.full, shapes.arange, shapes.literal)
    return fills or (node.is_view and not node.primitive.effect)


def _is_flow(node: Node) -> bool:
    return isinstance(node.primitive, Flow) and not isinstance(node.primitive, Rows)


def _pieces(program: Program) -> list[tuple[Program, set[Value]]]:
    """A program for each run of one line's nodes, with the values that are needed after it.

    Each makes its own views and fills, which cost nothing in a kernel.
    """
    free, work = [*filter(_is_free, program.nodes)], itertools.filterfalse(_is_free, program.nodes)
    runs = itertools.groupby(work, lambda node: id(node) if _is_flow(node) else str(node.line))
    order = {id(node): n for n, node in enumerate(program.nodes)}
    needed, pieces = pruned(dataclasses.replace(program, nodes=free)).read, []
    for run in reversed([[*run] for _, run in runs]):
        results = [y for node in run for y in node.results]
        nodes = sorted([*free, *run], key=lambda node: order[id(node)])
        nodes = pruned(Program(program.site, [], nodes, results)).nodes
        made = {y for node in nodes for y in node.results}
        inputs = [*dict.fromkeys(x for node in nodes for x in node.operands if x not in made)]
        outputs = [y for y in results if y in needed]
        pieces.append((Program(program.site, inputs, nodes, outputs), needed))
        needed = needed | {*inputs}
    return pieces[::-1]


def _first_runs(flow: Any, arrays: Arrays) -> Iterator[tuple[Program, Arrays]]:
    """The bodies that a loop's first step or a branch runs, each with its arguments."""
    if isinstance(flow, Scan):
        carry, xs, closed = flow.parted(arrays)
        for i in flow.rows(carry)[:1]:
            yield flow.bodies[0], [*carry, *(as_array(x[i, ...]) for x in xs), *closed]
    elif isinstance(flow, While):
        carry, in_test, in_body = flow.parted(arrays)
        yield flow.bodies[0], [*carry, *in_test]
        if flow.bound != 0 and flow.bodies[0](*carry, *in_test)[0]:
            yield flow.bodies[1], [*carry, *in_body]
    elif isinstance(flow, Cond):
        side = 0 if arrays[0] else 1
        yield flow.bodies[side], flow.parted(arrays[1:])[side]
    else:
        yield flow.bodies[0], arrays
