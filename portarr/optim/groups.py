"""Gathering the parameters that one kernel can step."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.device import whereabouts
from portarr.dispatch.dtypes import COMPLEX, FLOATING, working_dtype
from portarr.dispatch.registry import backend_of
from portarr.dispatch.watching import run_watched
from portarr.optim.checks import check_row
from portarr.optim.pairs import as_pairs
from portarr.optim.rule import Rule
from portarr.optim.state import Entry, Layout
from portarr.program.stepper import computing

Row: TypeAlias = Sequence[Array]
"""A parameter, its gradient, and each array of its state."""


class Group(NamedTuple):
    """Parameters with one rule, step count and device, and the same dtypes."""

    entry: Entry
    """The first parameter's entry."""
    rule: Rule
    t: Any
    rows: dict[int, Row]
    """Each entry's row. Complex arrays have become pairs of reals, and integer gradients floats."""


def groups_of(
    layout: Layout, numbers: Sequence[Any], steps: Any, rows: Mapping[int, Row]
) -> list[Group]:
    """Check these entries' rows, and gather those that train."""
    return run_watched(False, _groups, layout, layout.rules_with(numbers), steps, rows)


def _groups(
    layout: Layout, rules: Sequence[Rule], steps: Any, rows: Mapping[int, Row]
) -> list[Group]:
    groups: dict[Hashable, Group] = {}
    counts: list[Any] = []  # the distinct ones, which may be late, and so must not be hashed
    for i, row in rows.items():
        check_row(entry := layout.entries[i], *row)
        if backend_of(row[0]).trains(row[0]):
            if type(steps) is tuple and steps[i] not in counts:
                counts.append(steps[i])
            count = counts.index(steps[i]) if counts else i  # traced ones cannot be compared
            traits = [(dtype_of(x), x.shape == entry.shape or tuple(x.shape)) for x in row]
            key = entry.rule, entry.form, count, 0 in entry.shape, whereabouts(row[0]), *traits
            if key not in groups:
                groups[key] = Group(entry, rules[entry.rule], steps[i] + 1, {})
            groups[key].rows[i] = _as_real(*row)
    return [*groups.values()]


def grouped(indices: Iterable[int], keys: Iterable[Hashable]) -> list[list[int]]:
    """The indices whose keys are equal, together."""
    found: dict[Hashable, list[int]] = {}
    for i, key in zip(indices, keys, strict=True):
        found.setdefault(key, []).append(i)
    return [*found.values()]


def _as_real(x: Array, dx: Array, *state: Array) -> Row:
    dtype = dtype_of(x)
    if dtype in FLOATING and dtype_of(dx) in FLOATING:
        return x, dx, *state
    with computing(backend_of(x), x):
        if dtype in COMPLEX:
            return as_pairs(x, dtype), as_pairs(dx, dtype), *state
        return x, astype(dx, working_dtype(dtype)), *state
