"""Checking every parameter, and gathering those that one kernel can step."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device, whereabouts
from portarr.dispatch.dtypes import COMPLEX, FLOATING, INEXACT, working_dtype
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError
from portarr.optim.gradient import as_gradient, elsewhere
from portarr.optim.pairs import as_pairs
from portarr.optim.start import initial
from portarr.optim.state import Entry, Layout, nest
from portarr.program.stepper import computing
from portarr.tree.flat import pick
from portarr.tree.path import quoted

Row: TypeAlias = Sequence[Array]
"""A parameter, its gradient, and each array of its state."""


class Group(NamedTuple):
    """Parameters with one rule, step count and device, and the same dtypes."""

    entry: Entry
    """That of the first parameter."""
    t: Any
    indices: list[int]
    """The position of each parameter among the state's entries."""
    rows: list[Row]
    """Complex arrays are pairs of reals in them, and integer gradients have been cast."""

    def by_shape(self) -> Iterator["Group"]:
        """A group for each shape of parameter."""
        found: dict[tuple[int, ...], list[int]] = {}
        for n, row in enumerate(self.rows):
            found.setdefault(row[0].shape, []).append(n)
        for chosen in found.values():
            yield self._replace(indices=pick(self.indices, chosen), rows=pick(self.rows, chosen))


def groups_of(layout: Layout, steps: Any, indices: Sequence[int], rows: list[Row]) -> list[Group]:
    """Check the parameters at these indices, and gather those that train."""
    groups: dict[Hashable, Group] = {}
    counts: list[Any] = []  # the distinct ones, which may be late, and so must not be hashed
    for i, row in zip(indices, rows, strict=True):
        entry = layout.numbered.entries[i]
        _check(entry, *row)
        if backend_of(row[0]).trains(row[0]):
            if type(steps) is tuple and steps[i] not in counts:
                counts.append(steps[i])
            count = counts.index(steps[i]) if counts else i  # traced ones cannot be compared
            traits = [(dtype_of(x), x.shape == entry.shape or tuple(x.shape)) for x in row]
            key = entry.rule, entry.form, count, 0 in entry.shape, whereabouts(row[0]), *traits
            if key not in groups:
                groups[key] = Group(layout.entries[i], steps[i] + 1, [], [])
            groups[key].indices.append(i)
            groups[key].rows.append(_as_real(*row))
    return [*groups.values()]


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


def check_state_shapes(entry: Entry, x: Array, state: Sequence[Array]) -> None:
    """Raise if some state array has another shape than its rule would give it."""
    form, fresh = initial(entry.rule, x)
    for have, need in _paired(nest(entry.form, iter(state)), nest(form, iter(fresh))):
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


def _as_real(x: Array, dx: Array, *state: Array) -> Row:
    dtype = dtype_of(x)
    if dtype in FLOATING and dtype_of(dx) in FLOATING:
        return x, dx, *state
    with computing(backend_of(x), x):
        if dtype in COMPLEX:
            return as_pairs(x, dtype), as_pairs(dx, dtype), *state
        return x, astype(dx, working_dtype(dtype)), *state
