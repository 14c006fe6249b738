"""`update`: check everything, choose the routes, and then step."""

import _thread
import contextlib
import functools
import itertools
import operator
from typing import Any, Literal, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.interpreter import Traced, staging
from portarr.dispatch.interrupts import Uninterrupted
from portarr.dispatch.late import check_counts_advance
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.registry import backend_of
from portarr.dispatch.watching import run_watched
from portarr.errors import ArgumentError, TraceError
from portarr.flow.rows import announce
from portarr.optim.groups import Row
from portarr.optim.jobs import Job, Jobs
from portarr.optim.match import Match
from portarr.optim.state import NAME, State, check_state
from portarr.optim.stepping import Stepped, added
from portarr.program.capture import whole_capture
from portarr.program.stepper import computing, stepper_of
from portarr.tree.collector import uncollected
from portarr.tree.flat import pick
from portarr.tree.walk import walk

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
    state, params, grads = _lifted((state, params, grads), bool(inplace))
    new = advance(state, params, grads, False, tied_grads)
    return _donated((state, params), new) if inplace else new


def _lifted(trees: tuple[State, Any, Any], inplace: bool) -> Any:
    """A step's state, parameters and gradients, all of stand-ins if any array is one."""
    flat = walk(trees, brief=True)
    stand_ins = next((backend_of(x) for x in flat.leaves if isinstance(x, Traced)), None)
    if not isinstance(stand_ins, Wrapper) or all(isinstance(x, Traced) for x in flat.leaves):
        return trees
    if inplace and not all(isinstance(x, Traced) for x in walk(trees[:2], brief=True).leaves):
        raise TraceError(
            f"{user_line()}: update(inplace=True) inside compile would leave a state or parameters "
            "from outside as they are; pass them as arguments of the compiled function"
        )
    inner = stand_ins.inner
    return flat.replace([stand_ins.lift(x) if backend_of(x) is inner else x for x in flat.leaves])


def _donated(old: tuple[State, Any], new: tuple[State, Any]) -> tuple[State, Any]:
    """`new`, which the program may write over `old`. That then has the new values too."""
    capture, before, after = whole_capture(), walk(old, brief=True), walk(new, brief=True)
    if capture is None or before.leaf_slots != after.leaf_slots:
        return new
    leaves: list[Array] = run_watched(False, list, map(capture.donate, before.leaves, after.leaves))
    if type(old[0]._steps) is tuple:
        old[0]._steps = new[0]._steps
    return after.replace(leaves)


def advance(
    state: State,
    params: Any,
    grads: Any,
    inplace: bool = False,
    tied_grads: str | None = None,
    delta: bool = False,
) -> tuple[State, Any]:
    """`update`; with `delta`, the tree has what to add to each parameter that takes a step."""
    if routes.traps and (trap := routes.trap()):
        tried = trap.call("update", advance, state, params, grads, False, tied_grads, delta)
        with blaming(user_line()):  # only a step that has passed may write
            return advance(state, params, grads, True, tied_grads, delta) if inplace else tried
    steps, match = state._counts(), Match(state._layout, params, grads, tied_grads)
    parts = match.parts(steps if type(steps) is tuple and staging() is None else None)
    xs, arrays = match.xs.copy(), list(state._arrays)
    rows: list[Row] = [*map(operator.add, zip(xs, match.dxs, strict=True), arrays)]
    inplace = donates = inplace and not match.matching.unties
    if inplace and parts and len(parts[0]) < len(xs):  # a program sees only its own part's arrays
        donates = match.are_apart([x for row in rows for x in row if x is not None])
    for part in () if state._layout.recorded else parts:
        check_counts_advance(NAME, [*pick(xs, part), *pick(match.dxs, part)])
    backends = {backend_of(xs[part[0]]): xs[part[0]] for part in parts}
    # A traced or lazy step writes nothing, and may be interrupted anywhere.
    writes = inplace and any(b.mutable or b.concrete(x) for b, x in backends.items())
    hold = Uninterrupted()
    with contextlib.ExitStack() as stack:
        for backend in backends:
            stack.enter_context(stepper_of(backend).context())
        done, writing = _until_writing(Jobs(state, steps, rows, donates, delta), parts)
        if routes.watchers and not (writing or any(new[0] is not None for new in done.values())):
            routes.announce(NAME, backend_of(xs[0]).name, "native", "there is nothing to step")
        if writes:
            stack.enter_context(hold)
        for job in writing:
            done |= job.run()
        for backend in backends:
            local = (i for i in done if backend_of(xs[i]) is backend)
            results = {i: done[i] for i in local} if len(backends) > 1 else done
            _store(backend, results, xs, arrays, inplace)
        new = State(state._layout, state._numbers, _counted(steps, done), arrays)
        same = inplace and all(map(operator.is_, xs, match.xs)) and not match.has_copies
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


@uncollected
def _until_writing(jobs: Jobs, parts: list[list[int]]) -> tuple[Stepped, list[Job]]:
    """Do all that may raise. Return its results, and the jobs that are left, which write."""
    totals: list[Array] = []
    while True:
        listed = [job for part in parts for job in jobs.of(part, totals, whole=len(parts) == 1)]
        if routes.watchers:
            announce(NAME, [route for job in listed for route in job.routes])
        outcomes = [job.run() for job in listed if not job.writes]
        if not (shares := [outcome for outcome in outcomes if type(outcome) is not dict]):
            return functools.reduce(operator.ior, outcomes, {}), [x for x in listed if x.writes]
        totals = [*totals, added(shares)]


@uncollected
def _store(
    backend: Backend, done: Stepped, xs: list[Array], arrays: list[Any], inplace: bool
) -> None:
    """Put one backend's results in `xs` and `arrays`."""
    stepper, at, joined = stepper_of(backend), [*done], itertools.chain.from_iterable
    old = [*joined(map(operator.add, zip(pick(xs, at)), pick(arrays, at)))]
    if all(map(operator.is_, old, joined(done.values()))):
        return
    new = [x if y is None else y for x, y in zip(old, joined(done.values()), strict=True)]
    edges = [0, *itertools.accumulate(map(len, done.values()))]
    for n in edges[:-1] if inplace and backend.mutable else ():
        if new[n] is not old[n]:
            with computing(backend, old[n]):
                new[n] = stepper.overwrite(old[n], new[n])
    final = tuple(stepper.settle([*stepper.fit_to_replace(old, new)]))
    for i, (start, stop) in zip(at, itertools.pairwise(edges), strict=True):
        xs[i], arrays[i] = final[start], final[start + 1 : stop]


def _counted(steps: Any, done: Stepped) -> Any:
    """`steps`, with one more for each parameter that took one."""
    taken = [*map(done.__contains__, range(len(steps)))]
    if type(steps) is tuple:
        return tuple(map(operator.add, steps, taken))
    return steps + backend_of(steps).xp.asarray(taken, dtype=steps.dtype)
