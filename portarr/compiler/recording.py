"""One capture of a function: its program, the trees around it, and when it still holds."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from portarr.compiler.commit import committing_last
from portarr.compiler.signature import Call, described, differing_slots, name_in, number_slots
from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.device import default_place
from portarr.dispatch.dtypes import DTYPES, INEXACT, host_dtype
from portarr.dispatch.interpreter import Site, Traced, Type, opens_interpreter, site_of, type_of
from portarr.dispatch.late import Count, Late, Numbers
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import backend_of
from portarr.errors import ArgumentTypeError, TieError, TraceError
from portarr.guards.reads import UNKNOWN
from portarr.guards.watch import Surroundings
from portarr.primitives import shapes
from portarr.program.capture import Capture
from portarr.program.program import Program
from portarr.program.runner import runner_of, runners
from portarr.program.simplify import with_numbers_packed
from portarr.standard.operands import FLOAT_KIND, default_dtype
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat, pick, replaced_at
from portarr.tree.overlap import overlaps
from portarr.tree.walk import walk


class Recording:
    """What a function did for one call, and the conditions under which it would do so again."""

    @uncollected
    @opens_interpreter
    def __init__(self, name: str, call: Call, pinned: Collection[int], watched: bool) -> None:
        """The function sees the `pinned` floats as they are, and they join the signature.

        One that is not `watched` is portarr's own: it reads only its arguments, and changes none.
        """
        self.name, self.site = name, call.site()
        self.runner = runner_of(self.site.backend)
        self.surroundings = Surroundings(call.given() if watched else ())
        capture = Capture(self.site, self._guard_the_site(call.arrays))
        self.numbers = capture.numbers = Numbers(call.numbers, capture)
        self.pinned = {at: type(call.flat.objects[call.slots[at]]) for at in pinned}
        """The class of each of those floats, by its position among the numbers."""
        self.has_counts = watched and Count in map(type, pick(call.flat.objects, call.slots))
        self.advanced: list[tuple[int, int]] = []
        """The position of each step count that gets a new value, and that value's."""
        try:
            with routes.withheld() as self.routes, capture:
                self._capture(capture, call, watched)
        finally:
            self.numbers.close()
        self.revision = routes.revision  # only now, as capturing may load a backend's routes
        if watched:
            self._check_repeatable()
            self._check_apart(call)
        self.program: Program = committing_last(self.program)
        self.size = _bytes_held(self.program)

    def _guard_the_site(self, arrays: Sequence[Array]) -> str:
        """Guard what the program relies on of its device, and return its default floating dtype."""
        (backend, place), require = self.site, self.surroundings.require
        dtypes = functools.partial(backend.dtypes, place or default_place(backend))
        require(f"the dtypes of {self.site}", dtypes)
        require(f"the runner of {backend.name}", functools.partial(runners.get, backend.name))
        given = {type_of(x).dtype for x in arrays}
        if given & {"int64", "uint64"} and not given & INEXACT:  # float32 would round their values
            floating: Callable[[], str] = functools.partial(_librarys_float, self.site)
            require(f"the dtypes of {self.site}", floating)
            return floating()
        return "float64" if given & {"float64", "complex128"} else "float32"

    def _capture(self, capture: Capture, call: Call, watched: bool) -> None:
        pairs = zip(call.flat.leaf_slots, call.arrays, strict=True)
        inputs = [_input(capture, call, slot, x, watched) for slot, x in pairs]
        values, originals = [x.held for x in inputs], pick(call.flat.objects, call.slots)
        numbers = replaced_at(self.numbers.given, self.pinned, pick(originals, [*self.pinned]))
        for at in self.pinned:
            Late.read(self.numbers.given[at])
        tree = call.flat.without(call.slots).fill([*inputs, *numbers])
        result = self._watch(tree, originals) if watched else _called(tree)
        made = walk(result, brief=True)
        self.written = [i for i, x in enumerate(inputs) if x.held is not values[i]]
        """The arrays that the caller gave leave to overwrite, and that get a new value."""
        late = [slot for slot in number_slots(made) if type(made.objects[slot]) is Late]
        self.result, self.late = made.without(late), [x.position for x in pick(made.objects, late)]
        outputs = {id(y): y for y in (*made.leaves, *pick(inputs, self.written))}
        positions = {identity: n for n, identity in enumerate(outputs)}
        self.returned = len(made.leaf_slots)
        """How many of the program's outputs, from the first, are in the function's result."""
        self.new = [positions[id(inputs[i])] for i in self.written]
        """For each array that is `written`, the output that has its new value."""
        program = capture.program([*outputs.values()])
        self.program, vectors = with_numbers_packed(program, len(capture.late))
        self.fed = [[capture.late[n][0].position for n in vector] for vector in vectors]
        """For each of the program's last inputs, the positions of the late numbers in it."""

    def _watch(self, tree: Any, originals: list[Any]) -> Any:
        """The function's result. It raises if the function changes more than step counts."""
        before = walk(tree, brief=True)
        was = described(before, _identity)
        result = self.surroundings.watch(lambda: _called(tree))
        after = walk(tree, brief=True)
        for slot in differing_slots(was, described(after, _identity)):
            self.advanced.append(self._count_at(slot, before, after, originals))
        return result

    def _count_at(self, slot: int, before: Flat, after: Flat, given: list[Any]) -> tuple[int, int]:
        old, new = before.objects[slot], after.objects[slot]
        is_given = type(old) is Late is type(new) and old.position < len(given)
        if not (is_given and type(given[old.position]) is Count):
            raise TraceError(
                f"{user_line()}: {self.name} changed its argument {name_in(before, slot)}, "
                "which later calls of its program would not; return the new value instead"
            )
        return old.position, new.position

    def _check_repeatable(self) -> None:
        if generator := self.surroundings.drawn_from:
            raise TraceError(
                f"{user_line()}: {self.name} drew from {generator}, and its program would "
                "repeat those numbers at every call; use portarr.random with a key as an argument, "
                "or draw outside and pass the array"
            )

    def _check_apart(self, call: Call, both: bool = False) -> None:
        """Raise if arrays overlap, of which the program writes to one, or with `both` to each."""
        donated = [x.donated for x in self.program.inputs]
        for i, j in overlaps(call.arrays) if any(donated) else ():
            if (all if both else any)((donated[i], donated[j])):
                first, second = (call.name(call.flat.leaf_slots[n]) for n in (i, j))
                raise TieError(
                    f"{first} and {second} overlap in memory without being the same array, and "
                    f"{self.name} writes to one of them; copy one"
                )

    def numbers_for(self, call: Call) -> list[Any] | None:
        """The values of its late numbers, if the program is what the function would do now."""
        if self.revision != routes.revision:
            return None
        for at, cls in self.pinned.items():
            if type(call.flat.objects[call.slots[at]]) is not cls:
                return None
        values = self.numbers.again(call.numbers)
        return values if values is not None and self.surroundings.changed() is None else None

    @property
    def typed(self) -> set[int]:
        """The positions of the numbers whose `type` the function asked for, and was not told."""
        asked = self.surroundings.reads.typed
        if any(x is UNKNOWN for x in asked):
            return {*range(len(self.numbers.given))}
        return self.numbers.sources(x.position for x in asked if x.numbers is self.numbers)

    @cached_property
    def lasts(self) -> bool:
        """False if it holds an array that is valid only while something else is being traced."""
        constants, backend = self.program.constants.values(), self.site.backend
        if any(isinstance(x, Traced) or site_of(x).place is None for x in constants):
            return False
        if constants and backend.records_real_arrays and backend.recorder([*constants]):
            return False
        return not backend.mutable or all(map(backend.concrete, constants))


def _bytes_held(program: Program) -> int:
    """Roughly, once it is ready to run. A runner may keep a second copy of each constant."""
    literals = (node.results[0] for node in program.nodes if node.primitive is shapes.literal)
    types = [x.type for x in (*program.constants, *literals)]
    return 1000 * len(program.nodes) + 2 * sum(map(_bytes_of, types))


def _bytes_of(made: Type) -> int:
    return math.prod(made.shape) * (host_dtype(made.dtype).itemsize if made.dtype in DTYPES else 1)


def _called(tree: Any) -> Any:
    f, args, kwargs = tree
    return f(*args, **kwargs)


def _librarys_float(site: Site) -> str:
    return default_dtype(site, FLOAT_KIND, traced=False)


def _identity(x: Any) -> object:
    return repr(x) if type(x) is float else id(x)


def _input(capture: Capture, call: Call, slot: int, x: Array, watched: bool) -> Any:
    backend = backend_of(x)
    odd = "a np.matrix" if watched and type(x).__name__ == "matrix" else backend.special(x)
    if odd or not all(type(n) is int for n in x.shape):
        raise ArgumentTypeError(
            f"compile takes plain arrays, and {call.name(slot)} is {odd or 'of unknown shape'}"
        )
    stand_in = capture.input(type_of(x))
    stand_in.frozen = not backend.trains(x)
    return stand_in
