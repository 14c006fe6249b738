"""Checking every parameter, and gathering those that one kernel can step.

A tree may have thousands of small arrays, so the checks go by whole columns, with `map`.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, eq, iadd
from typing import Any

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, FLOATING, INEXACT
from portarr.dispatch.late import Late
from portarr.dispatch.registry import backend_of, find_backend, type_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError
from portarr.fusion.compiler import Columns
from portarr.optim.gradient import as_gradient, elsewhere
from portarr.optim.match import Match
from portarr.optim.pairs import as_pairs, working_dtype
from portarr.optim.start import initial
from portarr.optim.state import Entry, Layout, State, nest
from portarr.optim.stepper import computing, stepper_of
from portarr.tree.flat import pick
from portarr.tree.path import quoted

_SHAPE, _DTYPE = attrgetter("shape"), attrgetter("dtype")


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
    notes: dict[Any, Any]
    """See `Launch.notes`."""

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
            indices, shapes = _pick(self.indices, chosen), _pick(self.shapes, chosen)
            columns: Columns = [_pick(column, chosen) for column in self.columns]
            yield replace(self, indices=indices, columns=columns, shapes=shapes, notes={})


def _pick(values: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return list(values) if len(indices) == len(values) else pick(values, indices)


def gather(state: State, steps: Any, match: Match) -> Iterator[Group]:
    """The groups of the parameters that take a step. Each is checked before it is yielded."""
    layout, xs, dxs = state._layout, match.xs, match.dxs
    skips = type(None) in set(map(type, dxs))
    for indices in layout.alike:
        if skips:
            indices = [i for i in indices if dxs[i] is not None]
        if not indices:
            continue
        columns: Columns = [_pick(xs, indices), _pick(dxs, indices)]
        rows = _pick(state._arrays, indices)
        columns += ([row[n] for row in rows] for n in range(len(rows[0])))
        shapes = _pick(layout.shapes, indices)
        traits, notes = _survey(match.plan.surveys, indices[0], columns, shapes)
        if traits is None:
            numbered = zip(indices, *columns, strict=True)
            columns[1] = [_check(layout.entries[i], *row) for i, *row in numbered]
            traits = [[*map(_trait, column, shapes)] for column in columns]
        # Traced counts cannot be compared.
        counts = _pick(steps, indices) if type(steps) is tuple else indices
        if type(counts[0]) is Late:  # which a hash would read
            counts = [*map(counts.index, counts)]
        traits = [*traits, counts]
        whole = Group(indices, layout, 0, backend_of(xs[indices[0]]), columns, shapes, notes)
        varying = [trait for trait in traits if trait.count(trait[0]) < len(trait)]
        for group in whole.split([*zip(*varying, strict=True)]) if varying else [whole]:
            first = group.indices[0]
            group.t = steps[first] + 1
            group.backend = backend_of(xs[first])
            _check(group.entry, *(column[0] for column in group.columns))
            if group.backend.trains(xs[first]):
                yield _as_real(group)


def _survey(
    surveys: dict[int, Any], key: int, columns: Columns, shapes: Sequence[Any]
) -> tuple[list[Sequence[Any]] | None, dict[Any, Any]]:
    """`_traits` and a launch's notes: those of the last step, if its arrays were like these."""
    arrays: list[Array] = functools.reduce(iadd, columns, [])
    if last := surveys.get(key):
        signature, guard, found = last
        if signature == (len(arrays), shapes) and guard(*arrays):
            return found
    traits = _traits(columns, shapes)
    found = traits, {}
    if traits is not None and (guard := stepper_of(backend_of(arrays[0])).guard(arrays)):
        surveys[key] = (len(arrays), shapes), guard, found
    return found


def _traits(columns: Columns, shapes: Sequence[Any]) -> list[Sequence[Any]] | None:
    """Lists of values, one for each row, such that rows that agree in all are checked as one.

    None unless all are arrays of one backend and the shapes are right.
    """
    samples: dict[type, Any] = {}
    for column in columns:
        plain = len(set(map(type, column))) == 1
        samples.update((type(x), x) for x in (column[:1] if plain else column))
    backend, *others = set(map(type_backend, samples.values()))
    if backend is None or others:
        return None
    asked: list[Any] = [(ask, column) for column in columns for ask in (_DTYPE, backend.place)]
    asked.append((backend.trains, columns[0]))
    answers = ([*map(ask, column)] for ask, column in asked)
    traits: list[Sequence[Any]] = [own for own in answers if own.count(own[0]) < len(own)]
    for n, column in enumerate(columns):
        if not all(map(eq, map(_SHAPE, column), shapes)):
            if n < 2:
                return None
            traits.append([*map(_fit, map(_SHAPE, column), shapes)])
    return traits


def _fit(own: Any, shape: Any) -> Any:
    return own == shape or tuple(own)


def _trait(x: Array, shape: Any) -> Any:
    backend = backend_of(x)
    return backend, backend.place(x), dtype_of(x), backend.trains(x), _fit(x.shape, shape)


def _check(entry: Entry, x: Array, dx: Any, *state: Any) -> Array:
    """Raise unless this parameter can take a step, and return its gradient as an array."""
    path = quoted(entry.path)
    if tuple(x.shape) != entry.shape:
        raise ArgumentError(
            f"the parameter at {path} has shape {tuple(x.shape)} but had {entry.shape} at setup; "
            "call setup again"
        )
    if dtype_of(x) not in INEXACT:
        raise ArgumentTypeError(f"the parameter at {path} is {dtype_of(x)} now, and cannot train")
    for array in state:
        if not find_backend(array):
            found = type(array).__name__
            raise ArgumentTypeError(f"optimiser state at {path} holds a {found}, not an array")
        if elsewhere(x, array):
            raise DeviceError(
                f"optimiser state at {path} is on {array_device(array)} but its parameter is on "
                f"{array_device(x)}; move both with to_device((state, params), ...)"
            )
    return as_gradient(entry.path, x, dx)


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
    xs, dxs = group.columns[:2]
    dtype = dtype_of(xs[0])
    if dtype in COMPLEX:
        with computing(group.backend, xs[0]):
            group.columns[:2] = [[as_pairs(z, dtype) for z in column] for column in (xs, dxs)]
        group.notes, group.shapes = {}, [tuple(x.shape) for x in group.columns[0]]
    elif dtype_of(dxs[0]) not in FLOATING:
        with computing(group.backend, xs[0]):
            group.columns[1] = [astype(dx, working_dtype(dtype)) for dx in dxs]
        group.notes = {}
    return group
