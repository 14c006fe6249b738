"""Dividing a step into jobs: a program for each device, and eager code for what none can take."""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr.compiler.captures import Captures
from portarr.compiler.formula import Overwritten, why_untraceable
from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.device import whereabouts
from portarr.dispatch.interpreter import Traced, staging, type_of
from portarr.dispatch.late import Count, as_inputs
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import Kind, Route
from portarr.optim.groups import Row, grouped, groups_of
from portarr.optim.state import NAME, Layout, State
from portarr.optim.stepping import Refused, Stepped, Stepping, beside
from portarr.tree.flat import pick

_programs = Captures(NAME, watched=False)


class Job(NamedTuple):
    """Some parameters' step, or their share of a sum over the tree. Nothing has been computed."""

    run: Callable[[], Stepped | Array]
    routes: Sequence[Route]
    writes: bool = False
    """Whether it may overwrite arrays, in which case it gives the step and raises nothing."""


def _step(
    layout: Layout, numbers: list[Any], t: int, rows: list[Row], totals: list[Array], *how: bool
) -> Stepped | Array | str:
    """What `update` compiles. A refusal's reason is a result, so it is kept as a program is."""
    (inplace, delta, whole), given = how, (layout, numbers, (t,) * len(rows), dict(enumerate(rows)))
    try:
        while type(outcome := Stepping(totals, delta, refuses=True).run(*given)) is not dict:
            if not whole:
                return outcome
            totals = [*totals, outcome]
    except Refused as refusal:
        return str(refusal)
    uses = collections.Counter(map(id, itertools.chain(*rows)))
    for i, results in outcome.items() if inplace else ():
        for old, new in zip((rows[i][0], *rows[i][2:]), results, strict=True):
            if new is not None:
                old.held.donated = uses[id(old)] == 1 and type_of(old) == type_of(new)
    return outcome


@dataclass
class Jobs:
    """The jobs of one call of `update`."""

    state: State
    steps: Any
    rows: list[Row]
    inplace: bool
    delta: bool

    def of(self, indices: list[int], totals: Row, whole: bool = False) -> list[Job]:
        """The jobs for parameters with one device and step count, which may be the `whole` tree."""
        x = self.rows[indices[0]][0]
        if type(self.steps) is not tuple or backend_of(x).follows_python():
            return [self._eager(indices, totals, "native", "the enclosing jit fuses the rule")]
        if isinstance(x, Traced) or staging() is not None:
            kind: Kind | None = None if staging() else "generic"  # a program has its own routes
            return [self._eager(indices, totals, kind, "the step is itself being followed")]
        try:
            compiled, (run, inputs, values, _, taken) = self._launch(indices, totals, whole)
        except Overwritten:
            raise
        except Exception as error:  # one that is the caller's fault comes again from the checks
            return [self._eager(indices, totals, "generic", why_untraceable(NAME, error))]
        if not compiled.program.outputs and type(reason := compiled.build([], values)) is str:
            parts = grouped(indices, [self.state._layout.entries[i].rule for i in indices])
            if len(parts) == 1:
                return [self._eager(indices, totals, "generic", reason)]
            return [job for part in parts for job in self.of(part, totals)]

        def stepped() -> Stepped | Array:
            outcome = compiled.build(run(*inputs), values)
            if type(outcome) is not dict or len(indices) == len(self.rows):
                return outcome
            return dict(zip(pick(indices, [*outcome]), outcome.values(), strict=True))

        return [Job(stepped, taken, compiled.overwrites)]

    def _launch(self, indices: list[int], totals: Row, whole: bool) -> Any:
        layout, rows = self.state._layout, pick(self.rows, indices)
        numbers, t = as_inputs(self.state._numbers), Count(self.steps[indices[0]])
        sums = [beside(total, rows[0][0]) for total in totals]
        given = layout.part((*indices,)), numbers, t, rows, sums, self.inplace, self.delta, whole
        programs = layout.programs if layout.holds_objects else _programs
        return programs.launch(_step, given, {})

    def _eager(self, indices: list[int], totals: Row, kind: Kind | None, reason: str) -> Job:
        rows = {i: self.rows[i] for i in indices}
        given = self.state._layout, self.state._numbers, self.steps, rows
        run = functools.partial(Stepping(totals, self.delta).run, *given)
        if not (kind and routes.watchers):
            return Job(run, [])
        groups_of(*given)  # its checks come before a route
        return Job(run, [Route(NAME, whereabouts(rows[indices[0]][0])[0].name, kind, reason)])
