"""Checking every parameter, and gathering those that one kernel can step.

A tree may have thousands of small arrays, so what is done at each step goes by whole columns.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, eq, iadd
from typing import Any, NamedTuple

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, FLOATING, INEXACT, working_dtype
from portarr.dispatch.late import Late
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError
from portarr.fusion.compiler import Columns, Findings
from portarr.fusion.traces import Traces
from portarr.optim.gradient import as_gradient, elsewhere
from portarr.optim.match import Match
from portarr.optim.pairs import as_pairs
from portarr.optim.start import initial
from portarr.optim.state import Entry, Layout, State, nest
from portarr.program.stepper import computing, stepper_of
from portarr.tree.flat import pick
from portarr.tree.path import quoted


@dataclass(slots=True)
class Group:
    """Parameters with one rule, step count and device, and the same dtypes."""

    indices: Sequence[int]
    layout: Layout
    t: Any
    backend: Backend
    columns: Columns
    """The parameters, their gradients, and each array of their states. All are real."""
    shapes: Sequence[tuple[int, ...]]
    traces: Traces[Any]
    findings: Findings

    @property
    def entry(self) -> Entry:
        """The entry of the group's first parameter."""
        return self.layout.entries[self.indices[0]]

    def split(self, keys: Sequence[Any]) -> Iterator["Group"]:
        """A group for each distinct key."""
        rows: dict[Any, list[int]] = {}
        for row, key in enumerate(keys):
            rows.setdefault(key, []).append(row)
        for chosen in rows.values():
            indices, shapes = pick(self.indices, chosen), pick(self.shapes, chosen)
            columns: Columns = [pick(column, chosen) for column in self.columns]
            yield replace(
                self, indices=indices, columns=columns, shapes=shapes, findings=Findings()
            )


class Cohort(NamedTuple):
    """Parameters that were checked and found alike. They are a group while their counts agree."""

    indices: list[int]
    shapes: list[tuple[int, ...]]
    guard: Callable[..., bool]
    """Whether other arrays would pass the same checks and be as alike."""
    findings: Findings | None
    """Kept between steps only if the guard sees all that a compiler might, such as strides."""
    traces: Traces[Any]

    def columns(self, match: Match, state: State) -> Columns:
        return _columns(self.indices, match, state)

    def fits(self, columns: Columns) -> bool:
        return self.guard(*functools.reduce(iadd, columns, []))

    def groups(self, layout: Layout, columns: Columns, steps: Any) -> Iterator[Group]:
        """The cohort as a group for each step count; none if its parameters are frozen."""
        backend, findings = backend_of(columns[0][0]), self.findings or Findings()
        if not backend.trains(columns[0][0]):
            return
        whole = Group(self.indices, layout, 0, backend, columns, self.shapes, self.traces, findings)
        # Traced counts cannot be compared.
        counts = _pick(steps, self.indices) if type(steps) is tuple else self.indices
        if type(counts[0]) is Late:  # which a hash would read
            counts = [*map(counts.index, counts)]
        for group in [whole] if counts.count(counts[0]) == len(counts) else whole.split(counts):
            group.t = steps[group.indices[0]] + 1
            yield _as_real(group)


def _pick(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    """`pick`, for rising indices, which is a plain copy if they are all there."""
    return list(values) if len(indices) == len(values) else pick(values, indices)


def _columns(indices: list[int], match: Match, state: State) -> Columns:
    rows = _pick(state._arrays, indices)
    columns: Columns = [_pick(match.xs, indices), _pick(match.dxs, indices)]
    return columns + [[row[n] for row in rows] for n in range(len(rows[0]))]


def cohorts_of(match: Match, state: State) -> list[Cohort]:
    """Check each parameter that has a gradient, and gather those that may share a kernel."""
    entries, cohorts = state._layout.numbered.entries, []
    found: dict[Any, list[int]] = {}
    for i, (entry, x, dx) in enumerate(zip(entries, match.xs, match.dxs, strict=True)):
        if dx is not None:
            _check(entry, *(row := (x, dx, *state._arrays[i])))
            traits = (_trait(array, entry.shape) for array in row)
            found.setdefault((entry.rule, entry.form, 0 in entry.shape, *traits), []).append(i)
    for indices in found.values():
        arrays: list[Array] = functools.reduce(iadd, _columns(indices, match, state), [])
        own = stepper_of(backend_of(arrays[0])).guard(arrays)
        guard, findings = (own, Findings()) if own else (_guard(arrays, len(indices)), None)
        shapes = [entries[i].shape for i in indices]
        cohorts.append(Cohort(indices, shapes, guard, findings, Traces()))
    return cohorts


def _trait(x: Array, shape: tuple[int, ...]) -> Any:
    backend, own = backend_of(x), tuple(x.shape)
    return backend, backend.place(x), backend.dtype_name(x), backend.trains(x), own == shape or own


def _guard(arrays: list[Array], parameters: int) -> Callable[..., bool]:
    """A test that other arrays have the traits of these, of which the first are parameters."""
    backend = backend_of(arrays[0])

    def traits(arrays: Sequence[Array]) -> Iterator[list[Any]]:
        for ask in (type, attrgetter("dtype"), attrgetter("shape"), backend.place):
            yield [*map(ask, arrays)]
        yield [*map(backend.trains, arrays[:parameters])]

    known = [*traits(arrays)]
    return lambda *others: all(map(eq, traits(others), known))


def _check(entry: Entry, x: Array, dx: Any, *state: Any) -> None:
    """Raise unless this parameter can take a step."""
    path = quoted(entry.path)
    if tuple(x.shape) != entry.shape:
        raise ArgumentError(
            f"the parameter at {path} has shape {tuple(x.shape)} but had {entry.shape} at setup; "
            "call setup again"
        )
    if dtype_of(x) not in INEXACT:
        raise ArgumentTypeError(
            f"the parameter at {path} is {dtype_of(x)} now, and cannot train; cast it back to a "
            "floating dtype"
        )
    for array in state:
        if not find_backend(array):
            found = type(array).__name__
            raise ArgumentTypeError(f"optimiser state at {path} holds a {found}, not an array")
        if elsewhere(x, array):
            raise DeviceError(
                f"optimiser state at {path} is on {array_device(array)} but its parameter is on "
                f"{array_device(x)}; move both with to_device((state, params), ...)"
            )
    as_gradient(entry.path, x, dx)


def check_state_shapes(group: Group, xs: Sequence[Array]) -> None:
    """Raise if some state array has another shape than its rule would give it."""
    for i, *own in zip(group.indices, *group.columns[2:], strict=True):
        entry = group.layout.entries[i]
        form, fresh = initial(entry.rule, xs[i])
        for have, need in _paired(nest(entry.form, iter(own)), nest(form, iter(fresh))):
            if tuple(have.shape) != tuple(need.shape):
                raise ArgumentError(
                    f"optimiser state at {quoted(entry.path)} has shape {tuple(have.shape)} where "
                    f"{type(entry.rule).__name__} keeps {tuple(need.shape)} for this parameter; "
                    "use the state that was set up for these parameters, or call setup again"
                ) from None


def _paired(have: Any, need: Any) -> Iterator[tuple[Array, Array]]:
    """The arrays at the same places of two states. After `adjust`, one may have more."""
    if isinstance(have, tuple) and isinstance(need, tuple):
        for pair in zip(have, need, strict=False):
            yield from _paired(*pair)
    elif find_backend(have) and find_backend(need):
        yield have, need


def _as_real(group: Group) -> Group:
    """The group with complex arrays as pairs, and with integer gradients cast to floats."""
    xs, dxs = group.columns[:2]
    dtype = dtype_of(xs[0])
    if dtype in COMPLEX:
        with computing(group.backend, xs[0]):
            group.columns[:2] = [[as_pairs(z, dtype) for z in column] for column in (xs, dxs)]
        group.findings, group.shapes = Findings(), [tuple(x.shape) for x in group.columns[0]]
    elif dtype_of(dxs[0]) not in FLOATING:
        with computing(group.backend, xs[0]):
            group.columns[1] = [astype(dx, working_dtype(dtype)) for dx in dxs]
        group.findings = Findings()
    return group
