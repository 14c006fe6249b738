"""Matching parameters and gradients to a state's entries, by path."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError, TieError, TreeError
from portarr.optim.outline import Outline
from portarr.optim.pairs import working_dtype
from portarr.optim.state import Entry, Layout
from portarr.optim.stepper import computing, stepper_of
from portarr.optim.where import names
from portarr.tree.flat import Flat
from portarr.tree.path import Path, listed, quoted
from portarr.tree.walk import walk

_ABSENT = -1


@dataclass(slots=True)
class _Plan:
    """Where each entry's values are. It holds for as long as the trees keep their structure."""

    outlines: tuple[Outline, Outline]
    """Of the parameters and of the gradients."""
    apart: bool
    """Whether one array stands at the paths of several entries, and must be taken apart."""
    leaves: list[int]
    slots: list[int]
    tied: dict[int, tuple[list[int], list[int]]]
    """For an entry with several paths, the leaf and the gradient's slot at each."""
    dormant: list[int]
    """The leaves that have no state or no gradient, and say of themselves that they are frozen."""
    surveys: dict[int, Any] = field(default_factory=dict)
    """What the checks of the last step found."""

    def holds(self, flat: Flat, given: Flat) -> bool:
        if not (self.outlines[0].fits(flat) and self.outlines[1].fits(given)):
            return False
        dormant = (flat.objects[flat.leaf_slots[leaf]] for leaf in self.dormant)
        return not any(backend_of(x).trains(x) for x in dormant)


class Match:
    """Each entry's parameter and total gradient."""

    def __init__(self, layout: Layout, params: Any, grads: Any, tied_grads: str | None) -> None:
        plan = layout.plan
        self.flat = (plan and plan.outlines[0].refill(params, ties=True)) or walk(params)
        given = (plan and plan.outlines[1].refill(grads, ties=False)) or walk(grads, ties=False)
        if plan is None or not plan.holds(self.flat, given):
            plan = layout.plan = _plan(layout, self.flat, given)
        if plan.apart:
            self.flat = walk(params, ties=False)
        self.plan: _Plan = plan
        self.leaves, values = self.flat.leaves, [*given.objects, None]
        self.xs = [*map(self.leaves.__getitem__, plan.leaves)]
        self.dxs = [*map(values.__getitem__, plan.slots)]
        for i, (leaves, slots) in plan.tied.items():
            entry = layout.entries[i]
            _check_still_tied(entry, [self.leaves[leaf] for leaf in leaves])
            if not entry.frozen:
                self.dxs[i] = _total(entry, self.xs[i], [values[s] for s in slots], tied_grads)

    def rebuild(self, xs: list[Array]) -> Any:
        """The parameters' tree with these values for the entries."""
        leaves = self.leaves.copy()
        for leaf, x in zip(self.plan.leaves, xs, strict=True):
            leaves[leaf] = x
        for i, (tied, _) in self.plan.tied.items():
            for leaf in tied:
                leaves[leaf] = xs[i]
        return self.flat.replace(leaves)


def _leaves_by_path(flat: Flat) -> dict[str, int]:
    places = list(flat.occurrences())
    return dict(zip(names(path for path, _ in places), (i for _, i in places), strict=True))


def _slots_by_path(flat: Flat) -> dict[str, int]:
    """The slot of everything that is not a container."""
    paths, slots = [], []
    stack: list[tuple[int, tuple[Any, ...], tuple[int, ...]]] = [(0, (), ())]
    while stack:
        slot, keys, above = stack.pop()
        if slot not in flat.node_at:
            paths.append(Path(keys))
            slots.append(slot)
        elif slot not in above:
            _, _, _, own, refs = flat.node_at[slot]
            stack.extend(
                (ref, (*keys, k), (*above, slot)) for k, ref in zip(own, refs, strict=True)
            )
    return dict(zip(names(paths), slots, strict=True))


def _plan(layout: Layout, flat: Flat, given: Flat) -> _Plan:
    leaf_at, slot_at = _leaves_by_path(flat), _slots_by_path(given)
    trainable = flat.trainable()
    trains = {path: trainable[leaf] for path, leaf in leaf_at.items()}
    paths = [(entry.path, *entry.tied) for entry in layout.entries]
    known = set(itertools.chain(*paths))
    if missing := sorted(known - leaf_at.keys()):
        raise TreeError(
            f"the state has {listed([*map(quoted, missing)], most=4)} but params has no array "
            "there; call update(state, params, grads) with the tree that was given to setup"
        )
    for path, slot in slot_at.items():
        if path not in known and find_backend(given.objects[slot]):
            if path not in leaf_at:
                raise TreeError(f"grads has an array at {quoted(path)} but params has none there")
            if trains[path]:
                raise TreeError(
                    f"{quoted(path)} has a gradient but no optimiser state, as it was absent or "
                    "frozen at setup; call setup again, or use optim.freeze and optim.thaw"
                )

    def slot_of(path: str) -> int:
        if path in slot_at:
            return slot_at[path]
        while path:  # None stands for a whole subtree
            path = path.rpartition(".")[0]
            if path in slot_at and given.objects[slot_at[path]] is None:
                return slot_at[path]
        return _ABSENT

    slots = [[*map(slot_of, own)] for own in paths]
    idle = {leaf for path, leaf in leaf_at.items() if path not in known}
    for entry, own in zip(layout.entries, slots, strict=True):
        if max(own) == _ABSENT and not entry.frozen:
            if trains[entry.path]:
                raise TreeError(
                    f"grads has nothing at {quoted(entry.path)}; give it the structure of params, "
                    "with None for an array that should be skipped"
                )
            idle.add(leaf_at[entry.path])
    leaves = flat.leaves
    dormant = [leaf for leaf in idle if not backend_of(leaves[leaf]).trains(leaves[leaf])]
    if apart := _shared(layout, paths, leaf_at, flat):
        leaf_at = _leaves_by_path(walk(flat.objects[0], ties=False))
    tied = {i: ([leaf_at[p] for p in own], slots[i]) for i, own in enumerate(paths) if own[1:]}
    outlines = Outline(flat), Outline(given)
    return _Plan(
        outlines, apart, [leaf_at[own[0]] for own in paths], [s[0] for s in slots], tied, dormant
    )


def _shared(layout: Layout, paths: list[Any], leaf_at: dict[str, int], flat: Flat) -> bool:
    """Whether two entries have one array."""
    owner: dict[int, int] = {}
    for i, own in enumerate(paths):
        for path in own:
            if (first := owner.setdefault(leaf_at[path], i)) != i:
                # Equal immutable arrays may be one object by their library's choice alone.
                if layout.ties and backend_of(flat.leaves[leaf_at[path]]).mutable:
                    raise TieError(
                        f"{quoted(paths[first][0])} and {quoted(path)} are one array now but were "
                        "two at setup; tie them before setup"
                    )
                return True
    return False


def _equal(xp: Any, a: Array, b: Array) -> bool:
    """By functions, since CuPy's operators run on the current GPU and not on the arrays'."""
    both_nan = xp.logical_and(xp.not_equal(a, a), xp.not_equal(b, b))
    return bool(xp.all(xp.logical_or(xp.equal(a, b), both_nan)))


def _check_still_tied(entry: Entry, xs: list[Array]) -> None:
    """A jit returns a tied array as equal copies. Anything else would lose a value."""
    x, backend = xs[0], backend_of(xs[0])
    for path, other in zip(entry.tied, xs[1:], strict=True):
        if other is x:
            continue
        same = backend_of(other) is backend and other.shape == x.shape
        if same and backend.concrete(x) and backend.concrete(other):
            same = backend.place(x) == backend.place(other) and _equal(backend.xp, x, other)
        elif same:
            same = stepper_of(backend).same(x, other)
        if not same:
            raise TieError(
                f"{quoted(entry.path)} and {quoted(path)} were one array at setup and now differ; "
                "tie them again, or call setup on the tree as it is now"
            )


def as_gradient(path: str, x: Array, dx: Any) -> Array:
    """`dx` as an array that fits the parameter `x`."""
    backend = backend_of(x)
    # NumPy's arithmetic turns a 0-d array into a scalar.
    if isinstance(dx, np.number | float | complex) and x.ndim == 0:
        dtype = dtype_of(x) if dtype_of(x) in COMPLEX else working_dtype(dtype_of(x))
        if dtype in COMPLEX or not np.iscomplexobj(dx):
            return backend.full(x, (), dtype, np.asarray(dx).item())
    where = f"the gradient at {quoted(path)}"
    own = find_backend(dx)
    if own is None:
        raise ArgumentTypeError(f"{where} must be an array or None, not a {type(dx).__name__}")
    if special := own.special(dx):
        raise ArgumentTypeError(f"{where} is {special}")
    if tuple(dx.shape) != tuple(x.shape):
        raise ArgumentError(
            f"{where} has shape {tuple(dx.shape)} but its parameter has {tuple(x.shape)}; "
            "gradients are never broadcast"
        )
    if elsewhere(x, dx):
        raise DeviceError(
            f"{where} is on {array_device(dx)} but its parameter is on {array_device(x)}; "
            "move it with to_device"
        )
    if dtype_of(dx) in COMPLEX and dtype_of(x) not in COMPLEX:
        raise ArgumentTypeError(f"{where} is complex but its parameter is not; pass its real part")
    return dx


def elsewhere(x: Array, other: Array) -> bool:
    """Whether two arrays are on different devices. A traced one goes with any of its backend's."""
    backend = backend_of(x)
    if backend_of(other) is not backend:
        return True
    return len({backend.place(x), backend.place(other)} - {None}) > 1


def _one_value(a: Any, b: Any) -> bool:
    """Whether two gradients are one object, or the same view of one memory."""
    backend = find_backend(a)
    if a is b or backend is None or backend is not find_backend(b):
        return a is b
    return backend.memory(a) is not None and backend.memory(a) == backend.memory(b)


def _total(entry: Entry, x: Array, given: list[Any], tied_grads: str | None) -> Array | None:
    """The sum of a tied parameter's gradients."""
    parts: dict[str, Any] = {}
    for path, dx in zip((entry.path, *entry.tied), given, strict=True):
        if dx is None:
            continue
        twin = next((earlier for earlier, part in parts.items() if _one_value(part, dx)), None)
        if twin is not None and tied_grads is None:
            raise TieError(
                f"{quoted(twin)} and {quoted(path)} are one parameter, and have one gradient "
                "object. Pass tied_grads='once' if it is already the total, as torch's .grad is, "
                "or tied_grads='sum' if each path has its own part, as from jax.grad"
            )
        if twin is None or tied_grads == "sum":
            parts[path] = dx
    arrays = [as_gradient(path, x, dx) for path, dx in parts.items()]
    if len(arrays) < 2:
        return arrays[0] if arrays else None
    dtype = dtype_of(x) if dtype_of(x) in COMPLEX else working_dtype(dtype_of(x))
    with computing(backend_of(x), x):
        first, *rest = (astype(dx, dtype) for dx in arrays)
        return sum(rest, first)
