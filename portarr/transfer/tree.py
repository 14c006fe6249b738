"""Moving whole trees."""

from typing import Any, TypeVar

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Backend
from portarr.dispatch.device import array_device, device_at, resolve
from portarr.dispatch.dtypes import COMPLEX, FLOATING, HALF, INEXACT, parse_dtype, real_part
from portarr.dispatch.registry import backend_of
from portarr.errors import (
    ArgumentError,
    ArgumentTypeError,
    DeviceError,
    OverlapWarning,
    PrecisionWarning,
    warn,
)
from portarr.transfer.array import at_precision, held_as, is_floating, move
from portarr.tree.devices import tree_device
from portarr.tree.flat import Flat
from portarr.tree.overlap import overlaps
from portarr.tree.path import quoted
from portarr.tree.walk import walk

T = TypeVar("T")


def to_device(tree: T, device: Any, *, dtype: Any = None, copy: bool | None = None) -> T:
    """`tree` with every array on `device`, and its ties kept.

    `dtype` casts the floating arrays; complex ones follow its precision. An array that is already
    right is returned as it is, and any other shares no memory with its source. `copy=True` always
    copies; `copy=False` shares memory or raises.

    >>> import numpy as np
    >>> to_device({"w": np.ones(2), "ids": np.arange(2)}, "torch:cpu", dtype="float16")
    {'w': tensor([1., 1.], dtype=torch.float16), 'ids': tensor([0, 1])}
    """
    target, place = resolve(device)
    precision = None if dtype is None else parse_dtype(dtype)
    if precision is not None and precision not in FLOATING:
        raise ArgumentTypeError(
            f"dtype={dtype!r} is not one of {', '.join(sorted(FLOATING))}; to_device casts "
            "floating arrays only, so use fmap for any other cast"
        )
    if copy not in (None, True, False):
        raise ArgumentTypeError(f"copy must be None, True or False, not {copy!r}")
    copy = copy if copy is None else bool(copy)

    flat = walk(tree)
    arrays = flat.leaves
    check_pins(flat, target)
    hosts = host_places(flat, target)
    places = [hosts.get(i, place) for i in range(len(arrays))]
    dtypes, narrowed = _plan_dtypes(flat, target, places, precision)

    def would_change(x: Any) -> bool:
        cast = at_precision(dtype_of(x), precision) != dtype_of(x)
        return bool(copy) or cast or array_device(x) != device_at(target, place)

    flat.report_hidden(would_change)
    moved = []
    for i, x in enumerate(arrays):
        try:
            moved.append(move(x, target, places[i], dtypes[i], copy))
        except DeviceError as error:
            raise DeviceError(f"the array at {quoted(flat.paths[i])} {error}") from None
    for i in _half_moved(flat, moved):
        moved[i] = move(arrays[i], target, places[i], dtypes[i], True)
    if narrowed:
        warn(narrowing_warning([flat.paths[i] for i in narrowed], device_at(target, place)))
    if copy is not False and any(new is not old for new, old in zip(moved, arrays, strict=True)):
        _warn_if_separated(flat, moved)
    return flat.replace(moved)


def check_pins(flat: Flat, target: Backend) -> None:
    """Refuse to put another backend's arrays in a node that can hold only its own."""
    for slot, kind, *_ in reversed(flat.nodes):
        if kind.pinned and kind.pinned[0] != target.name and slot in flat.holders:
            raise DeviceError(
                f"the {kind.cls.__name__} at {quoted(flat.path(slot))} works only with "
                f"{kind.pinned[0]} arrays and cannot move to {target.name}; {kind.pinned[1]}"
            )


def host_places(flat: Flat, target: Backend) -> dict[int, str]:
    """The place of each leaf that `target` keeps on the host, wherever the others go."""
    for kind in flat.kinds:
        backend, _, place = (kind.host or "").partition(":")
        if backend == target.name:
            return dict.fromkeys(flat.marked("host"), place)
    return {}


def _half_moved(flat: Flat, moved: list[Any]) -> set[int]:
    """The unchanged arrays of modules and optimisers that did change, such as their counters.

    Both the old and the new one would write to them, so the new one gets copies.
    """
    groups: list[set[int]] = []
    covered: set[int] = set()
    for slot, kind, *_ in reversed(flat.nodes):
        if kind.pinned and slot not in covered:
            groups.append(flat.below([slot]))
            covered |= groups[-1]
    kept = {s: i for i, s in enumerate(flat.leaf_slots) if moved[i] is flat.objects[s]}
    changed = set(flat.leaf_slots) - kept.keys()
    while touched := [group for group in groups if not changed.isdisjoint(group)]:
        groups = [group for group in groups if changed.isdisjoint(group)]
        changed.update(slot for group in touched for slot in group if slot in kept)
    return {i for slot, i in kept.items() if slot in changed}


def narrowing_warning(paths: list[Any], device: str) -> PrecisionWarning:
    """The one warning of a call that narrowed the arrays at `paths`."""
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return PrecisionWarning(
        f"{device} lacks float64 or complex128, so the array at {quoted(paths[0])}{more} went to "
        "float32 precision; pass dtype='float32' to to_device if that is intended"
    )


def _plan_dtypes(
    flat: Flat, target: Backend, places: list[str], precision: str | None
) -> tuple[list[str], list[int]]:
    """Each leaf's dtype on the new device, and which leaves lose precision unasked."""
    held = {place: target.dtypes(place) for place in set(places)}
    counters = flat.marked("counter") if precision else ()
    states = flat.marked("state") if precision in HALF else ()
    dtypes, narrowed = [], []
    for i, (x, place) in enumerate(zip(flat.leaves, places, strict=True)):
        have = dtype_of(x)
        wanted = at_precision(
            have, None if i in counters else "float32" if i in states else precision
        )
        dtype = held_as(wanted, held[place])
        if dtype is None:
            source = backend_of(x)
            if wanted != have or not (source is target or source.special(x)):
                casts = is_floating(wanted) or wanted in COMPLEX
                remedy = "pass dtype='float32'" if casts else "cast it first"
                raise DeviceError(
                    f"the array at {quoted(flat.paths[i])} needs {wanted}, which "
                    f"{device_at(target, place)} does not have; {remedy}"
                )
            dtype = have  # a dtype that only its own backend knows, such as a random key's
        elif dtype != wanted and dtype in INEXACT:
            narrowed.append(i)
        dtypes.append(dtype)
    return dtypes, narrowed


def _warn_if_separated(flat: Flat, moved: list[Any]) -> None:
    arrays = flat.leaves
    for i, j in overlaps(arrays):
        if moved[i] is not arrays[i] or moved[j] is not arrays[j]:
            message = (
                f"{quoted(flat.paths[i])} and {quoted(flat.paths[j])} shared memory and no longer "
                "do; to keep them tied, hold one array and take the view where it is used"
            )
            return warn(OverlapWarning(message))


def adapt(tree: T, like: Any) -> T:
    """`tree` on the device, and in the floating precision, of `like`: an array or a tree.

    >>> import numpy as np, torch
    >>> adapt({"images": np.zeros(2), "labels": np.arange(2)}, like=torch.ones(1))
    {'images': tensor([0., 0.]), 'labels': tensor([0, 1])}
    """
    flat = walk(like)
    device = tree_device(flat, "like")
    precisions = {
        i: real_part(dtype)
        for i, dtype in enumerate(map(dtype_of, flat.leaves))
        if dtype in INEXACT
    }
    # Optimiser state and buffers are often wider than the model, so they count only when alone.
    aside = flat.marked("state") | flat.marked("counter") | flat.marked("frozen")
    aside -= flat.marked("parameter")
    first: dict[str, int] = {}
    for i in sorted(precisions.keys() - aside or precisions):
        first.setdefault(precisions[i], i)
    if len(first) > 1:
        where = " and ".join(f"{quoted(flat.paths[i])} is {name}" for name, i in first.items())
        raise ArgumentError(f"like has no one precision: {where}; pass one of its arrays as like")
    return to_device(tree, device, dtype=next(iter(first), None))
