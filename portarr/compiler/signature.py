"""One call's function and arguments, as a signature and as the inputs of a program."""

import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter, ne
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device, whereabouts
from portarr.dispatch.interpreter import Site
from portarr.dispatch.late import Count, Late
from portarr.dispatch.registry import by_type, type_backend
from portarr.errors import DeviceError
from portarr.tree.flat import Flat, outline, pick
from portarr.tree.kinds import ATOMS
from portarr.tree.structure import token
from portarr.tree.walk import walk

MADE = 2, 3
"""The slots of a call's list of arguments and dict of keywords, which are not the user's."""
_LATE = frozenset({float, Count, Late, np.float64, np.float32, np.float16})


def number_slots(flat: Flat) -> list[int]:
    """The slots of the numbers that are inputs or outputs of a program."""
    return [slot for slot, x in enumerate(flat.objects) if type(x) in _LATE]


def _of_arrays(arrays: list[Array]) -> Iterator[tuple[Any, ...]]:
    """For each run of arrays of one class: it, and a column for each property but the shape."""
    for cls, run in itertools.groupby(arrays, type):
        alike = [*run]
        backend: Any = by_type.get(cls) or type_backend(alike[0])
        properties = backend.dtype_name, backend.place, backend.trains
        yield cls, *[tuple(map(of, alike)) for of in properties]


def outer_shapes(values: Iterable[Any], inside: bool = False) -> Hashable:
    """The shapes of the arrays among some arguments, and in their short lists, tuples and dicts.

    It is quick, and most often tells apart the calls whose batches differ in size.
    """
    found: list[Hashable] = []
    for x in values:
        if by_type.get(cls := type(x)):
            found.append(x.shape)
        elif not inside and cls in (list, tuple, dict) and len(x) <= 8:
            found.append(outer_shapes(x.values() if cls is dict else x, inside=True))
    return tuple(found)


class Call:
    """A call of `f`. A bound method's object, or a partial's arguments, count as arguments."""

    def __init__(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.flat = flat = walk([f, [*args], kwargs], brief=True)
        self.arrays, self.slots = flat.leaves, number_slots(flat)
        self.numbers = [
            int(x) if type(x) is Count else float(x) for x in pick(flat.objects, self.slots)
        ]
        kinds = (*map(type, self.numbers),)
        self.but_for_shapes = outline(flat, self.slots), kinds, *_of_arrays(self.arrays)
        self.signature = self.but_for_shapes, (*map(attrgetter("shape"), self.arrays),)

    def site(self) -> Site:
        """Where all of the arrays are."""
        first = self.arrays[0]
        site = Site(*whereabouts(first))
        for slot, x in zip(self.flat.leaf_slots, self.arrays, strict=True):
            backend, place = whereabouts(x)
            if backend is not site.backend or len({place, site.place} - {None}) > 1:
                raise DeviceError(
                    f"a compiled function's arrays must be on one device, but "
                    f"{self.name(self.flat.leaf_slots[0])} is on {array_device(first)} and "
                    f"{self.name(slot)} is on {array_device(x)}; bring them together with to_device"
                )
            site = site if place is not None else Site(backend, None)
        return site

    def given(self) -> Iterator[tuple[Any, str]]:
        """The objects that a capture hands to the function as they are, each with its name."""
        for slot, x in given_in(self.flat, self.slots):
            yield x, x[0].__name__ if slot in self.flat.node_at else self.name(slot).strip("'")

    def name(self, slot: int) -> str:
        """What the user calls the value in a slot."""
        return name_in(self.flat, slot)


def given_in(flat: Flat, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """By slot, what a rebuilt tree shares with `flat`. A container gives its class and `aux`."""
    rebuilt = {*flat.leaf_slots, *numbers, *flat.node_at}
    for slot, x in enumerate(flat.objects):
        if slot not in rebuilt and type(x) not in ATOMS:
            yield slot, x
    for slot, kind, aux, _, _ in flat.nodes:
        yield slot, (kind.cls, aux)


def name_in(flat: Flat, slot: int) -> str:
    """What the user calls the value in a slot of a walked `[f, args, kwargs]`."""
    keys = flat.path(slot).keys
    if not keys[1:]:
        return "the function" if keys == (0,) else "the list of arguments"
    if keys[0] == 1:
        try:
            parameters = [*inspect.signature(flat.objects[1]).parameters.values()]
        except ValueError:  # a callable that has no signature
            parameters = []
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        keys = 1, names[keys[1]] if keys[1] < len(names) else f"args[{keys[1]}]", *keys[2:]
    elif keys[0] == 0:
        keys = (0, "self", *keys[2:]) if keys[1] == "__self__" else (0, "f", *keys[1:])
    return repr(".".join(map(str, keys[1:])))


def described(flat: Flat, of_variable: Callable[[Any], object]) -> list[object]:
    """For each slot of a walked call, what tells its value from others."""
    variable = {*flat.leaf_slots, *number_slots(flat)}
    found: list[object] = []
    for slot, x in enumerate(flat.objects):
        if node := flat.node_at.get(slot):
            _, kind, aux, keys, refs = node
            found.append((kind.cls, token(aux), keys, type(refs) is range or refs))
        else:
            found.append(of_variable(x) if slot in variable else token(x))
    return found


def differing_slots(first: list[object], second: list[object]) -> list[int]:
    """Where two `described` calls differ; only the first place, if that shifts the later slots."""
    slots = [slot for slot, pair in enumerate(zip(first, second, strict=False)) if ne(*pair)]
    return slots if len(first) == len(second) else slots[:1]


def type_or_float(x: Any) -> Any:
    """What a signature holds of an array or a number, but for a shape."""
    return float if type(x) in _LATE else (*_of_arrays([x]),)
