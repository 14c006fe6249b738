"""Dividing a step into jobs: a program for each device, and eager code for what none can take."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from portarr.compiler.captures import Captures
from portarr.compiler.formula import Overwritten, why_untraceable
from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.device import whereabouts
from portarr.dispatch.interpreter import Traced, staging, type_of
from portarr.dispatch.late import Count
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import Kind, Route
from portarr.optim.groups import groups_of
from portarr.optim.match import Match
from portarr.optim.state import NAME, Blueprint, State
from portarr.optim.stepping import Refused, Stepped, Stepping, beside
from portarr.tree.classify import register_leaf
from portarr.tree.flat import pick

_programs = Captures(NAME, watched=False)


class Job(NamedTuple):
    """Some parameters' step, or their share of a sum over the tree. Nothing has been computed."""

    run: Callable[[], list[Stepped] | Array]
    routes: Sequence[Route]
    writes: bool = False
    """Whether it may overwrite arrays, in which case it gives the step and raises nothing."""


class _Task(NamedTuple):
    """All that a step's program depends on, but for its arrays and numbers."""

    blueprint: Blueprint
    inplace: bool
    delta: bool
    whole: bool


register_leaf(_Task)


def _step(task: _Task, *given: list[Any]) -> list[Stepped] | Array | tuple[Any, ...]:
    """What `update` compiles. A refusal is a result, so that it is kept as a program is."""
    numbers, (t,), xs, dxs, states, totals = given
    source, layout = iter(states), task.blueprint.filled(numbers)
    pairs = enumerate(zip(xs, dxs, task.blueprint.sizes, strict=True))
    rows: dict[int, Any] = {i: (x, dx, *itertools.islice(source, n)) for i, (x, dx, n) in pairs}
    try:
        outcome = Stepping(task.delta, refuses=True).run(
            layout, (t,) * len(xs), rows, totals, task.whole
        )
    except Refused as refusal:
        return refusal.args
    uses = collections.Counter(map(id, [*xs, *dxs, *states]))
    for indices, columns in outcome if task.inplace and type(outcome) is list else ():
        for at, column in zip([0, *range(2, 1 + len(columns))], columns, strict=True):
            for old, new in zip((rows[i][at] for i in indices), column or (), strict=False):
                old.held.donated = uses[id(old)] == 1 and type_of(old) == type_of(new)
    return outcome


class Jobs:
    """The jobs of one call of `update`."""

    def __init__(self, state: State, steps: Any, match: Match, inplace: bool, delta: bool) -> None:
        self._state, self._steps, self._match = state, steps, match
        self._inplace, self._delta = inplace, delta

    def of(self, indices: list[int], totals: Sequence[Array], whole: bool) -> Iterator[Job]:
        """The jobs for parameters with one device and step count, which may be the `whole` tree."""
        x = self._match.xs[indices[0]]
        if type(self._steps) is not tuple or backend_of(x).follows_python():
            yield self._eager(indices, totals, whole, "native", "the enclosing jit fuses the rule")
        elif isinstance(x, Traced) or staging() is not None:
            kind: Kind | None = None if staging() else "generic"  # a program has its own routes
            yield self._eager(indices, totals, whole, kind, "the step is itself being followed")
        else:
            yield from self._compiled(indices, totals, whole)

    def _compiled(self, indices: list[int], totals: Sequence[Array], whole: bool) -> Iterator[Job]:
        try:
            compiled, (run, inputs, values, _, taken) = self._launch(indices, totals, whole)
        except Overwritten:
            raise
        except Exception as error:  # one that is the caller's fault comes again from the checks
            yield self._eager(indices, totals, whole, "generic", why_untraceable(NAME, error))
            return
        if compiled.program.outputs or type(refusal := compiled.build([], values)) is list:

            def stepped() -> list[Stepped] | Array:
                outcome = compiled.build(run(*inputs), values)
                if type(outcome) is not list:
                    return outcome
                return [Stepped(pick(indices, at), columns) for at, columns in outcome]

            yield Job(stepped, taken, compiled.overwrites)
            return
        reason, example = refusal[0], indices[refusal[1]]
        entries = self._state._layout.numbered.entries
        others = [i for i in indices if entries[i].rule != entries[example].rule]
        refused = [i for i in indices if entries[i].rule == entries[example].rule]
        yield self._eager(refused, totals, whole and not others, "generic", reason)
        yield from self._compiled(others, totals, False) if others else ()

    def _launch(self, indices: list[int], totals: Sequence[Array], whole: bool) -> Any:
        blueprint, numbers = self._state._layout.blueprint_and_numbers
        task = _Task(blueprint.part((*indices,)), self._inplace, self._delta, whole)
        xs, dxs = pick(self._match.xs, indices), pick(self._match.dxs, indices)
        states = [*itertools.chain.from_iterable(pick(self._state._arrays, indices))]
        sums = [beside(total, xs[0]) for total in totals]
        given = task, [*numbers], [Count(self._steps[indices[0]])], xs, dxs, states, sums
        programs = self._state._layout.history.programs if blueprint.holds_objects else _programs
        return programs.launch(_step, given, {})

    def _eager(
        self, indices: list[int], totals: Any, whole: bool, kind: Kind | None, reason: str
    ) -> Job:
        match, layout = self._match, self._state._layout
        rows: Any = {i: (match.xs[i], match.dxs[i], *self._state._arrays[i]) for i in indices}
        run = functools.partial(Stepping(self._delta).run, layout, self._steps, rows, totals, whole)
        if not (kind and routes.watchers):
            return Job(run, [])
        groups_of(layout, self._steps, indices, [*rows.values()])  # its checks come before a route
        backend = whereabouts(match.xs[indices[0]])[0]
        return Job(run, [Route(NAME, backend.name, kind, reason)])
