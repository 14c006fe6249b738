"""`update`: check everything, choose the routes, and then step."""

import _thread
import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import whereabouts
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.interpreter import staging
from portarr.dispatch.interrupts import Uninterrupted
from portarr.dispatch.late import check_counts_advance
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.fusion.compiler import Columns, Compiler
from portarr.optim.by_array import total_for
from portarr.optim.groups import Group, check_state_shapes
from portarr.optim.jobs import Job, KernelJob, jobs_of
from portarr.optim.pairs import from_pairs
from portarr.optim.plan import planned
from portarr.optim.staged import StagedJob, donated, lifted
from portarr.optim.state import State, check_state
from portarr.program.stepper import computing, stepper_of

T = TypeVar("T")
_NAME = "optim.update"


@routes.explainable
def update(
    state: State,
    params: T,
    grads: Any,
    *,
    inplace: bool = False,
    tied_grads: Literal["once", "sum"] | None = None,
) -> tuple[State, T]:
    """One step: the new state and the new parameters. A gradient of None skips its parameter.

    `inplace=True` lets it overwrite or donate `state` and `params`; use what it returns either way.
    `tied_grads` says what one gradient object at two paths of a tied parameter means: the total,
    to be counted "once", or a part, to "sum".

    >>> import numpy as np
    >>> from portarr import optim
    >>> params = {"w": np.ones(2)}
    >>> state = optim.setup(optim.SGD(lr=0.5), params)
    >>> state, params = update(state, params, {"w": np.array([1.0, 2.0])})
    >>> params
    {'w': array([0.5, 0. ])}
    """
    check_state(state, "update(state, params, grads)")
    if tied_grads not in (None, "once", "sum"):
        raise ArgumentError(f"tied_grads must be 'once', 'sum' or None, not {tied_grads!r}")
    if staging() is None:
        return advance(state, params, grads, bool(inplace), tied_grads)
    state, params, grads = lifted((state, params, grads), bool(inplace))
    new = advance(state, params, grads, False, tied_grads)
    return donated((state, params), new) if inplace else new


def advance(
    state: State,
    params: Any,
    grads: Any,
    inplace: bool = False,
    tied_grads: str | None = None,
    delta: bool = False,
) -> tuple[State, Any]:
    """`update`; with `delta`, the tree has what to add to each parameter that takes a step."""
    match, groups = planned(state, steps := state._counts(), params, grads, tied_grads)
    for group in () if state._layout.recorded else groups:
        check_counts_advance(_NAME, [*group.columns[0], *group.columns[1]])
    inplace = inplace and not match.matching.unties
    xs, arrays = match.xs.copy(), list(state._arrays)
    backends = {group.backend: group.columns[0][0] for group in groups}
    # A traced or lazy step writes nothing, and may be interrupted anywhere.
    writes = inplace and any(b.mutable or b.concrete(x) for b, x in backends.items())
    hold = Uninterrupted()
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.enter_context(stepper_of(backend).context())
        stepping = (group for group in groups if 0 not in group.entry.shape)
        jobs = [job for group in stepping for job in jobs_of(group, inplace, delta)]
        if routes.watchers:
            _announce(jobs, backend_of(xs[0]))
        totals = _totals(jobs, xs)
        if writes:
            stack.enter_context(hold)
        done = _run(jobs, totals)
        for backend in backends:
            _store(
                backend, [pair for pair in done if pair[0].backend is backend], xs, arrays, inplace
            )
        new = State(state._layout, _counted(steps, groups), arrays)
        tied = (match.leaves[i] is xs[n] for n, own in match.matching.tied.items() for i in own[0])
        same = inplace and all(map(operator.is_, xs, match.xs)) and all(tied)
        if same or writes:
            # The parameters have moved on, so a caller who goes on with the old state must too.
            state._steps, state._arrays = new._steps, arrays
        if not same:
            leaves = match.stepped(xs)
            params = match.flat.replace(leaves)
            hold.handles = not writes or match.flat.overwrite(leaves)
    # Where only the result has the new arrays, signals wait until the caller has it: Python looks
    # for them after a call, which this unpacking is not.
    _ = [*map(_thread.interrupt_main, hold.waiting)]
    return new, params


def _announce(jobs: Sequence[Job], backend: Backend) -> None:
    """Each distinct route once; the generic ones first, for `explain` to show."""
    taken = dict.fromkeys(
        (whereabouts(job.group.columns[0][0])[0].name, job.kind, job.reason)
        for job in jobs
        if not isinstance(job, StagedJob)  # whose route is chosen with the rest of its program's
    )
    for name, kind, reason in sorted(taken, key=lambda route: route[1] != "generic"):
        routes.announce(_NAME, name, kind, reason)
    if not jobs:
        routes.announce(_NAME, backend.name, "native", "there is nothing to step")


def _totals(jobs: Sequence[Job], xs: list[Array]) -> list[Array]:
    """The sums over the tree. All eager code, which may raise, runs here: before any write."""
    totals: list[Array] = []
    while shares := [share for job in jobs for share in _shares(job, totals, xs)]:
        like = next((share for share in shares if dtype_of(share) == "float64"), shares[0])
        with computing(backend_of(like), like):
            first, *rest = (total_for(share, like) for share in shares)
            total = sum(rest, first)
        totals.append(as_array(total))
    return totals


def _shares(job: Job, totals: list[Array], xs: list[Array]) -> list[Array]:
    try:
        return job.share(totals)
    except Exception:
        # Only `init` knows the shapes of a state, and it is too costly to ask at every step.
        check_state_shapes(job.group, xs)
        raise


def _run(jobs: Sequence[Job], totals: list[Array]) -> list[tuple[Group, Columns]]:
    """Each group with its new columns."""
    done = [(job.group, job.results()) for job in jobs if not isinstance(job, KernelJob)]
    kernels: dict[Compiler, list[KernelJob]] = {}
    for job in jobs:
        if isinstance(job, KernelJob):
            kernels.setdefault(job.compiler, []).append(job)
    for compiler, own in kernels.items():
        outputs = compiler.run([job.launch(totals) for job in own])
        done += [(job.group, job.results(new)) for job, new in zip(own, outputs, strict=True)]
    return done


def _store(
    backend: Backend,
    done: list[tuple[Group, Columns]],
    xs: list[Array],
    arrays: list[tuple[Array, ...]],
    inplace: bool,
) -> None:
    """Put one backend's results in `xs` and `arrays`."""
    stepper = stepper_of(backend)
    made: list[list[Sequence[Array]]] = []
    for group, (new, _, *state) in done:
        old = group.columns[0]
        if dtype_of(xs[group.indices[0]]) in COMPLEX:
            old = [xs[i] for i in group.indices]
            with computing(backend, old[0]):
                new = [*map(from_pairs, new, old)]
        if inplace and new is not old:
            with computing(backend, old[0]):
                new = [
                    x if y is x else stepper.overwrite(x, y) for x, y in zip(old, new, strict=True)
                ]
        pairs = zip([old, *group.columns[2:]], [new, *state], strict=True)
        made.append([b if b is a else stepper.fit_to_replace(a, b) for a, b in pairs])
    everything: list[Array] = functools.reduce(operator.iadd, itertools.chain(*made), [])
    final = stepper.settle(everything)
    source = iter(final)
    for (group, _), columns in zip(done, made, strict=True):
        if final is not everything:
            columns = [[*itertools.islice(source, len(column))] for column in columns]
        if not all(map(operator.is_, columns, [group.columns[0], *group.columns[2:]])):
            for i, row in zip(group.indices, zip(*columns, strict=True), strict=True):
                xs[i], arrays[i] = row[0], row[1:]


def _counted(steps: Any, groups: Sequence[Group]) -> Any:
    """`steps`, with one more for each parameter that took one."""
    if type(steps) is tuple and len(groups) == 1 and len(groups[0].indices) == len(steps):
        return (groups[0].t,) * len(steps)
    taken = [0] * len(steps)
    for group in groups:
        for i in group.indices:
            taken[i] = 1
    if type(steps) is tuple:
        return tuple(map(operator.add, steps, taken))
    return steps + backend_of(steps).xp.asarray(taken, dtype=steps.dtype)
