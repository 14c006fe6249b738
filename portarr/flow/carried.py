"""The trees that go into and come out of a loop's body or a branch, as lists of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import Site, Type, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import find_backend
from portarr.errors import TraceError
from portarr.primitives import shapes
from portarr.standard.operands import as_operand, cast, from_python, kind_of
from portarr.tree.flat import Flat, pick
from portarr.tree.path import quoted
from portarr.tree.structure import token
from portarr.tree.walk import walk


def is_number(x: Any) -> bool:
    return isinstance(x, bool | int | float | complex | np.number | np.bool_)


def loose_numbers(flat: Flat) -> list[int]:
    """The slots of the numbers that are in no object, but only in tuples, lists and dicts."""
    objects = [
        slot for slot, kind, *_ in flat.nodes if not issubclass(kind.cls, tuple | list | dict)
    ]
    inside = flat.below(objects)
    return [slot for slot, x in enumerate(flat.objects) if slot not in inside and is_number(x)]


def with_arrays(flat: Flat, arrays: Mapping[int, Array]) -> Any:
    """The tree with these arrays in their slots, which are all of its leaves and some numbers."""
    numbers = sorted(set(arrays).difference(flat.leaf_slots))
    return flat.without(numbers).fill([arrays[slot] for slot in (*flat.leaf_slots, *numbers)])


def as_typed(site: Site, x: Any, made: Type | None = None) -> Array:
    """An array as it is; a number as an array, of that type if one is given."""
    if not is_number(x):
        return x
    if isinstance(x, np.generic) and made is None:
        return from_python(site, as_array(x))
    array = from_python(site, as_operand(x), made and made.dtype)
    return shapes.broadcast_to(cast(array, made.dtype), made.shape) if made else array


def _identical(a: Any, b: Any) -> bool:
    return a is b or (Late not in (type(a), type(b)) and token(a) == token(b))


def differing(what: str, a: Flat, b: Flat) -> list[int]:
    """The slots at which two trees have arrays, or different numbers. All else must agree."""

    def refuse(slot: int, first: Any, second: Any) -> TraceError:
        return TraceError(
            f"{user_line()}: {what} must have one structure, but at {quoted(a.path(slot))} there "
            f"is {first} and then {second}; only the values of arrays and numbers may differ"
        )

    def described(flat: Flat, slot: int) -> str:
        x, node = flat.objects[slot], flat.node_at.get(slot)
        if node is not None:
            _, kind, _, keys, _ = node
            return f"a {kind.cls.__name__} with the keys {list(keys)}"
        return "an array" if find_backend(x) else repr(x)

    found = []
    for slot, (x, y) in enumerate(zip(a.objects, b.objects, strict=False)):
        if slot in a.node_at or slot in b.node_at:
            if described(a, slot) != described(b, slot):
                raise refuse(slot, described(a, slot), described(b, slot))
        elif all(find_backend(z) or is_number(z) for z in (x, y)):
            if not (is_number(x) and _identical(x, y)):
                found.append(slot)
        elif not _identical(x, y):
            raise refuse(slot, described(a, slot), described(b, slot))
    return found


def common_type(what: str, path: str, site: Site, x: Any, y: Any) -> Type:
    """The one type of two values at a path. A number takes that of the other."""
    first, second = (type_of(as_typed(site, z)) for z in (x, y))
    if first == second or (is_number(y) and kind_of(second.dtype) <= kind_of(first.dtype)):
        return first
    if is_number(x) and kind_of(first.dtype) <= kind_of(second.dtype):
        return second
    raise TraceError(
        f"{user_line()}: {what} must keep each array's shape and dtype, but at {quoted(path)} "
        f"there is {first} and then {second}; cast or broadcast one of them"
    )


class Carry:
    """A loop's carry. Its numbers become arrays, and it keeps the ties that the body keeps."""

    def __init__(self, name: str, site: Site, tree: Any) -> None:
        self.what, self.site, self.flat = f"the carry of {name}", site, walk(tree, ties=False)
        slots = sorted([*self.flat.leaf_slots, *loose_numbers(self.flat)])
        self.types = {slot: type_of(as_typed(site, self.flat.objects[slot])) for slot in slots}
        first: dict[int, int] = {}
        self.tied = {s: first.setdefault(id(self.flat.objects[s]), s) for s in self.flat.leaf_slots}
        """For each leaf, the first slot that has the same array."""

    @property
    def _slots(self) -> list[int]:
        return [slot for slot in self.types if self.tied.get(slot, slot) == slot]

    def start(self) -> list[Array]:
        return [as_typed(self.site, self.flat.objects[s], self.types[s]) for s in self._slots]

    def tree(self, arrays: Sequence[Array]) -> Any:
        given = dict(zip(self._slots, arrays, strict=True))
        return with_arrays(self.flat, {s: given[self.tied.get(s, s)] for s in self.types})

    def arrays(self, tree: Any) -> list[Array]:
        """The arrays of the carry that the body returned. `Unsettled` if it needs other ones."""
        new, before = walk(tree, ties=False), (dict(self.types), dict(self.tied))
        for slot in differing(self.what, self.flat, new):
            x, y, path = self.flat.objects[slot], new.objects[slot], self.flat.path(slot)
            self.types[slot] = common_type(self.what, path, self.site, x, y)
            if y is not new.objects[self.tied.get(slot, slot)]:
                self.tied[slot] = slot
        if (self.types, self.tied) != before:
            raise Unsettled
        pairs = zip(self._slots, pick(new.objects, self._slots), strict=True)
        return [as_typed(self.site, y, self.types[slot]) for slot, y in pairs]

    def settled(self, loop: Callable[[], Any]) -> Any:
        """What `loop` returns, once the carry's types and ties are those that the body gives."""
        for _ in range(len(self.flat.objects) + 3):
            try:
                return loop()
            except Unsettled:
                continue
        raise TraceError(f"{user_line()}: {self.what} changes its type at every step; cast it")


class Unsettled(BaseException):
    """The body must be captured again, for another carry."""
