"""`update`: check everything, choose the routes, and then step."""

import _thread
import contextlib
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.interpreter import staging
from portarr.dispatch.interrupts import Uninterrupted
from portarr.dispatch.late import check_counts_advance
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentError
from portarr.flow.rows import announce
from portarr.optim.in_programs import donated, lifted
from portarr.optim.jobs import Job, Jobs
from portarr.optim.match import matched
from portarr.optim.state import NAME, State, check_state
from portarr.optim.stepping import Stepped, added
from portarr.program.stepper import computing, stepper_of
from portarr.tree.collector import uncollected
from portarr.tree.flat import pick

T = TypeVar("T")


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
    steps, match = state._counts(), matched(state._layout, params, grads, tied_grads)
    parts = match.parts(steps if type(steps) is tuple and staging() is None else None)
    xs, arrays = match.xs.copy(), list(state._arrays)
    inplace = donates = inplace and not match.matching.unties
    if inplace and parts and len(parts[0]) < len(xs):  # a program sees only its own part's arrays
        dxs = [dx for dx in match.dxs if dx is not None]
        donates = match.are_apart([*xs, *dxs, *itertools.chain(*arrays)])
    for part in () if state._layout.history.recorded else parts:
        check_counts_advance(NAME, [*pick(xs, part), *pick(match.dxs, part)])
    backends = {backend_of(xs[part[0]]): xs[part[0]] for part in parts}
    # A traced or lazy step writes nothing, and may be interrupted anywhere.
    writes = inplace and any(b.mutable or b.concrete(x) for b, x in backends.items())
    hold = Uninterrupted()
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.enter_context(stepper_of(backend).context())
        done, writing = _until_writing(Jobs(state, steps, match, donates, delta), parts)
        if routes.watchers and not (writing or any(any(columns) for _, columns in done)):
            routes.announce(NAME, backend_of(xs[0]).name, "native", "there is nothing to step")
        if writes:
            stack.enter_context(hold)
        done += [stepped for job in writing for stepped in job.run()]
        for backend in backends:
            of_backend = [group for group in done if backend_of(xs[group.indices[0]]) is backend]
            _store(backend, of_backend, xs, arrays, inplace)
        new = State(state._layout, _counted(steps, done), arrays)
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


def _until_writing(jobs: Jobs, parts: list[list[int]]) -> tuple[list[Stepped], list[Job]]:
    """Do all that may raise. Return its results, and the jobs that are left, which write."""
    totals: list[Array] = []
    while True:
        listed = [job for part in parts for job in jobs.of(part, totals, whole=len(parts) == 1)]
        if routes.watchers:
            announce(NAME, [route for job in listed for route in job.routes])
        outcomes = [job.run() for job in listed if not job.writes]
        if not (shares := [outcome for outcome in outcomes if type(outcome) is not list]):
            return [*itertools.chain(*outcomes)], [job for job in listed if job.writes]
        totals = [*totals, added(shares)]


@uncollected
def _store(
    backend: Backend,
    done: list[Stepped],
    xs: list[Array],
    arrays: list[tuple[Array, ...]],
    inplace: bool,
) -> None:
    """Put one backend's results in `xs` and `arrays`. It goes by columns, as they may be long."""
    stepper, made = stepper_of(backend), list[list[Sequence[Array]]]()
    before = [[pick(xs, at), *zip(*pick(arrays, at), strict=True)] for at, _ in done]
    for (_, columns), olds in zip(done, before, strict=True):
        made.append([])
        for old, new in zip(olds, columns, strict=True):
            if new is None or all(map(operator.is_, old, new)):
                made[-1].append(old)
                continue
            if inplace and old is olds[0]:
                with computing(backend, old[0]):
                    pairs = zip(old, new, strict=True)
                    new = [x if y is x else stepper.overwrite(x, y) for x, y in pairs]
            made[-1].append(stepper.fit_to_replace(old, new))
    everything: list[Array] = functools.reduce(operator.iadd, itertools.chain(*made), [])
    final = stepper.settle(everything) if everything else everything
    source = iter(final)
    for (indices, _), olds, news in zip(done, before, made, strict=True):
        if final is not everything:
            news = [[*itertools.islice(source, len(column))] for column in news]
        if not all(map(operator.is_, olds, news)):
            for i, row in zip(indices, zip(*news, strict=True), strict=True):
                xs[i], arrays[i] = row[0], row[1:]


def _counted(steps: Any, done: Sequence[Stepped]) -> Any:
    """`steps`, with one more for each parameter that took one."""
    if type(steps) is tuple and len(done) == 1 and len(done[0].indices) == len(steps):
        return (steps[0] + 1,) * len(steps)
    taken = [0] * len(steps)
    for i in itertools.chain.from_iterable(indices for indices, _ in done):
        taken[i] = 1
    if type(steps) is tuple:
        return tuple(map(operator.add, steps, taken))
    return steps + backend_of(steps).xp.asarray(taken, dtype=steps.dtype)
