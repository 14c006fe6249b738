"""A function that has been captured for one signature, and how a call is run by it."""

import _thread
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import (
    Interpreter,
    Site,
    Traced,
    current,
    opens_interpreter,
    site_of,
    type_of,
)
from portarr.dispatch.interrupts import Uninterrupted
from portarr.dispatch.late import Count, Late, Numbers, check_counts_advance
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import Route
from portarr.errors import ArgumentTypeError, TieError, TraceError
from portarr.guards.reads import UNKNOWN
from portarr.guards.watch import Surroundings
from portarr.program.capture import Capture
from portarr.program.commit import committing_last
from portarr.program.program import Program
from portarr.program.runner import Executable, Runner, runner_of
from portarr.program.signature import Call, described, name_in, number_slots
from portarr.program.simplify import with_new_outputs
from portarr.program.stepper import computing, stepper_of
from portarr.program.winners import with_compared_values_materialised
from portarr.standard.operands import FLOAT_KIND, default_dtype
from portarr.tree.flat import Flat, pick, replaced_at
from portarr.tree.overlap import overlaps
from portarr.tree.walk import walk


class Compiled:
    """A program, the conditions under which it is the function, and the trees around it."""

    @opens_interpreter
    def __init__(self, name: str, call: Call, pinned: Collection[int]) -> None:
        """The function sees the `pinned` floats as they are, and they join the signature."""
        self.name, self.site = name, call.site()
        self.runner = runner_of(self.site.backend)
        self.surroundings = around = Surroundings(call.given())
        floating = _default_float(self.site, call.arrays)
        site = self.site
        around.require(f"the dtypes of {site}", lambda: (site.dtypes, floating()))
        capture = Capture(self.site, floating())
        self.numbers = Numbers(call.numbers, capture)
        self.pinned = {at: type(call.flat.objects[call.slots[at]]) for at in pinned}
        """The class of each of those floats, by its position among the numbers."""
        try:
            with routes.withheld() as self.routes, capture:
                self._capture(capture, call)
        finally:
            self.numbers.close()
        if around.drawn_from:
            raise TraceError(
                f"{user_line()}: {name} drew from {around.drawn_from}, and its program would "
                "repeat those numbers at every call; use portarr.random with a key as an argument, "
                "or draw outside and pass the array"
            )
        self.revision = routes.revision  # only now, as capturing may load a backend's routes
        self._check_apart(call)
        self.program: Program = committing_last(self.program)
        self._overwrites = any(x.donated for x in self.program.inputs)
        self._executable: tuple[Executable, list[Route]] | None = None

    def _capture(self, capture: Capture, call: Call) -> None:
        inputs = [*map(functools.partial(_input, capture, call), call.flat.leaf_slots, call.arrays)]
        values, originals = [x.held for x in inputs], pick(call.flat.objects, call.slots)
        numbers = replaced_at(self.numbers.given, self.pinned, pick(originals, [*self.pinned]))
        for at in self.pinned:
            Late.read(self.numbers.given[at])
        tree = call.flat.without(call.slots).fill([*inputs, *numbers])
        self.has_counts = Count in map(type, originals)
        before = walk(tree, brief=True)
        was = described(before, _identity)
        made = walk(self.surroundings.watch(lambda: tree[0](*tree[1], **tree[2])), brief=True)
        self.advanced = self._advanced(was, before, walk(tree, brief=True), originals)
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
        self.program = capture.program([*outputs.values()])
        self.fed = [(x.position, value) for x, value in capture.late]
        """The position of each late number that is an input, and that input."""

    def _advanced(
        self, was: dict[Any, Any], before: Flat, after: Flat, originals: list[Any]
    ) -> list[tuple[int, int]]:
        """Each step count that has a new value, and that one's position. Other changes raise."""
        now, found = described(after, _identity), []
        for path, (slot, own) in was.items():
            if now.get(path, (slot, None))[1] == own:
                continue
            old = before.objects[slot]
            new: Any = after.objects[now[path][0]] if path in now else None
            given = type(old) is Late is type(new) and old.position < len(originals)
            if not (given and type(originals[old.position]) is Count):
                raise TraceError(
                    f"{user_line()}: {self.name} changed its argument {name_in(before, slot)}, "
                    "which later calls of its program would not; return the new value instead"
                )
            found.append((old.position, new.position))
        return found

    def _check_apart(self, call: Call) -> None:
        donated = [x.donated for x in self.program.inputs]
        for i, j in overlaps(call.arrays) if any(donated) else ():
            if donated[i] or donated[j]:
                first, second = (call.name(call.flat.leaf_slots[n]) for n in (i, j))
                raise TieError(
                    f"{first} and {second} overlap in memory without being the same array, and "
                    f"{self.name} writes to one of them; copy one"
                )

    def numbers_for(self, call: Call) -> list[Any] | None:
        """The values of its late numbers, if the program is what the function would do now."""
        numbers = self.numbers.again(call.numbers)
        if numbers is None or self.revision != routes.revision:
            return None
        for at, cls in self.pinned.items():
            if type(call.flat.objects[call.slots[at]]) is not cls:
                return None
        return numbers if self.surroundings.changed() is None else None

    @property
    def typed(self) -> set[int]:
        """The positions of the numbers whose `type` the function asked for, and was not told."""
        asked = self.surroundings.reads.typed
        if any(x is UNKNOWN for x in asked):
            return {*range(len(self.numbers.given))}
        return self.numbers.sources(x.position for x in asked if x.numbers is self.numbers)

    @property
    def lasts(self) -> bool:
        """False if it holds an array that is valid only while something else is being traced."""
        constants = self.program.constants.values()
        return not any(isinstance(x, Traced) or site_of(x).place is None for x in constants)

    def _inputs(self, call: Call, numbers: Sequence[Any], runner: Runner) -> list[Any]:
        return [*call.arrays, *[runner.number(self.site, x, numbers[at]) for at, x in self.fed]]

    def _prepare(self, inputs: list[Any]) -> tuple[Executable, list[Route]]:
        """The program made ready to run, and all of its routes."""
        with routes.withheld() as taken:
            ready = self.runner.prepare(with_compared_values_materialised(self.program), inputs)
        self._executable = ready, [self._route(ready.how), *self.routes, *taken]
        return self._executable

    def as_it_runs(self, call: Call, numbers: Sequence[Any]) -> Program:
        """The program with its kernels and routes, unless this call must replay it as captured."""
        if self.declined(call):
            return self.program
        ready, _ = self._executable or self._prepare(self._inputs(call, numbers, self.runner))
        return ready.program

    def _route(self, reason: str) -> Route:
        return Route(self.name, self.site.backend.name, "native", reason, *user_line())

    @cached_property
    def _replayed(self) -> Any:
        return with_new_outputs(self.program)

    def _replay(self, *inputs: Any) -> Sequence[Array]:
        given = inputs[: len(inputs) - len(self.fed)]
        with self.site.backend.replaying([*given, *self.program.constants.values()]):
            return self._replayed(*inputs)

    def declined(self, call: Call) -> str | None:
        """Why each primitive must be called as eager code would call it, if it must."""
        outer: Interpreter | None = current.get()
        if outer is not None and (
            not self.lasts or any(isinstance(x, Traced) for x in call.arrays)
        ):
            return f"{outer.name} follows its program"
        return self.runner.declines([*call.arrays, *self.program.constants.values()])

    def __call__(self, call: Call, numbers: Sequence[Any]) -> Any:
        if self.has_counts:
            check_counts_advance(self.name, call.arrays)
        if reason := self.declined(call):
            inputs = self._inputs(call, numbers, Runner())
            run: Callable[..., Sequence[Array]] = self._replay
            taken = [self._route(reason), *self.routes] if routes.watchers else []
        else:
            inputs = self._inputs(call, numbers, self.runner)
            (_, run, _), taken = self._executable or self._prepare(inputs)
        if routes.watchers:
            routes.tell(taken)
        if not (self.written or self.advanced) or any(isinstance(x, Traced) for x in call.arrays):
            return self._returned(run(*inputs), numbers)
        # The caller's trees get the new values too, and never half of them.
        outputs = None if self._overwrites else run(*inputs)
        with (hold := Uninterrupted()):
            outputs = run(*inputs) if outputs is None else outputs
            if not (reason or self._overwrites):
                outputs = self._written_back(call.arrays, outputs)
            leaves = replaced_at(call.arrays, self.written, pick(outputs, self.new))
            counts = [(call.slots[at], numbers[new]) for at, new in self.advanced]
            call.flat.overwrite(leaves, counts)
            result, hold.handles = self._returned(outputs, numbers), False
        # Python looks for signals after a call, which this unpacking is not.
        _ = [*map(_thread.interrupt_main, hold.waiting)]
        return result

    def _written_back(self, arrays: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
        """The outputs, with each that the program could not write in place copied there."""
        overwrite, pairs = (
            stepper_of(self.site.backend).overwrite,
            zip(self.written, self.new, strict=True),
        )
        with computing(self.site.backend, arrays[0]):
            written = [overwrite(arrays[i], outputs[n]) for i, n in pairs]
        return replaced_at(outputs, self.new, written)

    def _returned(self, outputs: Sequence[Array], numbers: Sequence[Any]) -> Any:
        return self.result.fill([*outputs[: self.returned], *pick(numbers, self.late)])


def _default_float(site: Site, arrays: Sequence[Array]) -> Callable[[], str]:
    """A function for the dtype of a floating array that is given no other."""
    dtypes = {type_of(x).dtype for x in arrays}
    if dtypes & {"int64", "uint64"} and not dtypes & INEXACT:  # float32 would round their values
        return lambda: default_dtype(site, FLOAT_KIND, traced=False)
    return lambda: "float64" if dtypes & {"float64", "complex128"} else "float32"


def _identity(x: Any) -> Any:
    return repr(x) if type(x) is float else id(x)


def _input(capture: Capture, call: Call, slot: int, x: Array) -> Any:
    backend = backend_of(x)
    odd = "a np.matrix" if type(x).__name__ == "matrix" else backend.special(x)
    if odd or not all(type(n) is int for n in x.shape):
        raise ArgumentTypeError(
            f"compile takes plain arrays, and {call.name(slot)} is {odd or 'of unknown shape'}"
        )
    stand_in = capture.input(type_of(x))
    stand_in.frozen = not backend.trains(x)
    return stand_in
