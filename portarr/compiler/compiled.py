"""A recorded function, made ready to run: its executable, and its generated entry."""

import _thread
import array
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np

from portarr.compiler.recording import Recording
from portarr.compiler.signature import MADE, Call
from portarr.dispatch import routes
from portarr.dispatch.backend import Array, Backend, Host
from portarr.dispatch.cache import cached_property
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.interpreter import Traced, current, staging
from portarr.dispatch.interrupts import Uninterrupted
from portarr.dispatch.late import Count, check_counts_advance
from portarr.dispatch.lines import user_line
from portarr.dispatch.routes import Route
from portarr.dispatch.source import Source, listed
from portarr.flow.nodes import While
from portarr.flow.rows import prepared
from portarr.flow.subprogram import Subprogram
from portarr.program.program import Program
from portarr.program.runner import DEFAULT, Arrays, Executable, Runner
from portarr.program.stepper import computing, stepper_of
from portarr.tree.collector import uncollected
from portarr.tree.flat import pick, replaced_at
from portarr.tree.generated import can_match, variables, write_match, write_overwrite

Launch: TypeAlias = tuple[Callable[..., Arrays], list[Array], Sequence[Any], Any, list[Route]]
"""A call that is ready to run: the program's function, its inputs, the value of each late number,
the arguments by slot if some are to be overwritten, and the routes that it will take."""
Entry: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Launch | None]
"""From a function and its arguments to their launch, or to None if they are another program's."""


class Compiled(Recording):
    """A recording, and what runs it."""

    def __init__(self, name: str, call: Call, pinned: Collection[int], watched: bool) -> None:
        super().__init__(name, call, pinned, watched)
        self._watched = watched
        self.writes = bool(self.written or self.advanced)
        """Whether a call changes its arguments, and so must be `run_in_place`."""
        self.overwrites = any(x.donated for x in self.program.inputs)
        """Whether the program itself may write to its inputs."""
        self._executable: tuple[Executable, list[Route]] | None = None
        self._entries: dict[bool, Entry] = {}
        self.checked: Any = None
        """The `Captures` of the same call inside `trap_nans`, once there has been one."""
        source = Source("outputs", "values")
        leaves = [f"outputs[{n}]" for n in range(self.returned)]
        root = self.result.write_fill(source, [*leaves, *(f"values[{n}]" for n in self.late)])
        self.build: Callable[[Arrays, Sequence[Any]], Any] = source.function(root)
        """From the program's outputs and the late numbers' values to the function's result."""
        self._store = self._writer(call) if self.writes else None

    def _writer(self, call: Call) -> Callable[..., None]:
        """A function that gives the caller's trees their new arrays and step counts."""
        source, flat = Source("objects", "outputs", "values"), call.flat
        source.add(f"{variables(range(len(flat.objects)))} = objects")
        pairs = zip(pick(flat.leaf_slots, self.written), self.new, strict=True)
        new = {slot: f"outputs[{n}]" for slot, n in pairs}
        new |= {call.slots[at]: f"values[{n}]" for at, n in self.advanced}
        write_overwrite(source, flat, new, MADE)
        return source.function("None")

    # Getting ready

    def declined(self, arrays: Arrays) -> str | None:
        """Why a transformation or the library must see a call on these arrays, if one must."""
        outer = current.get()
        if (outer and not self.lasts) or any(isinstance(x, Traced) for x in arrays):
            return f"{outer.name if outer else 'a transformation'} follows its program"
        return self.runner.declines(self.program, arrays)

    def launch(self, arrays: Arrays, values: Sequence[Any], objects: Any) -> Launch:
        """A call that the program serves, made ready to run."""
        if self.has_counts:
            check_counts_advance(self.name, arrays)
        if reason := self.declined(arrays):
            inputs = self._inputs(arrays, values, DEFAULT)
            taken = self._routes(reason) if routes.watchers else []
            return self._replay, inputs, values, objects, taken
        inputs = self._inputs(arrays, values, self.runner)
        executable, taken = self._prepared(inputs)
        return executable.run, inputs, values, objects, taken

    def as_it_runs(self, call: Call, values: Sequence[Any]) -> Program:
        """The program with its kernels and routes, unless this call must replay it as captured."""
        if self.declined(call.arrays):
            return self.program
        return self._prepared(self._inputs(call.arrays, values, self.runner))[0].program

    @cached_property
    def _vectors(self) -> list[tuple[Callable[[list[Any]], Host], list[int]]]:
        """For each input of numbers, what makes its values and the positions of those numbers."""
        inputs = self.program.inputs[len(self.program.inputs) - len(self.fed) :]
        return [(_packer(x.type.dtype), at) for x, at in zip(inputs, self.fed, strict=True)]

    def _inputs(self, arrays: Arrays, values: Sequence[Any], runner: Runner) -> list[Array]:
        vectors = (pack(pick(values, positions)) for pack, positions in self._vectors)
        return [*arrays, *(runner.numbers(vector, arrays[0]) for vector in vectors)]

    @uncollected
    def _prepared(self, inputs: list[Array]) -> tuple[Executable, list[Route]]:
        if self._executable is None:
            executable, taken = prepared(self.runner, self.program, inputs)
            self._executable = executable, [*self._routes(executable.how), *taken]
        return self._executable

    def _routes(self, how: str) -> list[Route]:
        """The route of a user's function itself, and those that were taken in its capture."""
        whole = Route(self.name, self.site.backend.name, "native", how, *user_line())
        return [whole, *self.routes] if self._watched else []

    def entry(self, call: Call) -> Entry | None:
        """The function that accepts calls like this one, which has been made ready to run."""
        followed = self.site.place is None or bool(self.declined(call.arrays))
        if not (self.lasts and can_match(call.flat)) or (staging() if followed else current.get()):
            return None
        if followed not in self._entries:
            self._entries[followed] = self._generated_entry(call, followed)
        return self._entries[followed]

    def _generated_entry(self, call: Call, followed: bool) -> Entry:
        """The entry for calls that a transformation or a library `followed`, or for the others."""
        source, flat, backend = Source("v1", "v2", "v3"), call.flat, self.site.backend
        named = source.constant
        write_match(source, flat, {*call.slots}, MADE)
        alike = (DEFAULT if followed else self.runner).guard(self.program, call.arrays)
        source.require(f"{named(alike)}(leaves)")
        source.require(f"{named(routes)}.revision == {self.revision}")
        self.surroundings.write_guards(source)
        if self.numbers.values:
            kinds = {float: "", Count: "int"}
            given = (f"{kinds.get(type(flat.objects[n]), 'float')}(v{n})" for n in call.slots)
            source.add(f"values = {named(self.numbers.again)}({listed(given)})")
            source.require("values is not None")
        values = "values" if self.numbers.values else "()"
        objects = f"[None, *{variables(range(1, len(flat.objects)))}]" if self.writes else "None"
        if followed:
            source.add(f"launch = {named(self.launch)}(leaves, {values}, {objects})")
            if self.site.place is not None:  # a call that nothing follows has a quicker entry
                source.require(f"launch[0] == {named(self._replay)}")
            return source.function("launch", on_error=lambda error: None)
        if self.has_counts and type(backend).recorder is not Backend.recorder:
            source.require(f"not {named(backend.recorder)}(leaves)")
        for pack, positions in self._vectors:
            vector = f"{named(pack)}({listed(f'values[{n}]' for n in positions)})"
            source.add(f"leaves.append({named(self.runner.numbers)}({vector}, leaves[0]))")
        assert self._executable is not None
        executable, taken = self._executable
        launch = f"{named(executable.run)}, leaves, {values}, {objects}, {named(taken)}"
        return source.function(launch, on_error=lambda error: None)

    # Running

    @cached_property
    def subprogram(self) -> Subprogram:
        """The program as one primitive, for whatever follows a call."""
        return Subprogram(self.program)

    @cached_property
    def _has_while_loop(self) -> bool:
        return any(isinstance(primitive, While) for primitive in self.program.primitives())

    def runs_whole(self, launch: Launch) -> bool:
        """Whether the call is the runner's alone, changes no argument, and has no `while_loop`.

        The compiled gradient of such a loop needs room for `max_steps`, and a library's does not.
        """
        return not (launch[0] == self._replay or self.writes or self._has_while_loop)

    def _replay(self, *inputs: Array) -> Arrays:
        """The outputs, by way of whatever follows the call. If it can, that sees one primitive."""
        if self._watched and self.lasts and not (self.writes or self.overwrites):
            return self.subprogram.of(inputs)
        given = inputs[: len(inputs) - len(self.fed)]
        with self.site.backend.replaying([*given, *self.program.constants.values()]):
            return self.subprogram.bodies[0](*inputs)

    def run_in_place(self, launch: Launch) -> Any:
        """The function's result. The caller's trees get the new values too, and never half."""
        run, inputs, values, objects, _ = launch
        replays, store = run == self._replay, self._store
        if store is None or (replays and any(isinstance(x, Traced) for x in inputs)):
            return self.build(run(*inputs), values)
        outputs = None if self.overwrites else run(*inputs)
        with (hold := Uninterrupted()):
            outputs = run(*inputs) if outputs is None else outputs
            if not (replays or self.overwrites):
                outputs = self._written_back(inputs, outputs)
            elif self.written and inputs[self.written[0]] is not outputs[self.new[0]]:
                self._check_unwritten(inputs, outputs, objects)
            store(objects, outputs, values)
            result, hold.handles = self.build(outputs, values), False
        if hold.waiting:  # Python looks for signals after a call, which this unpacking is not.
            _ = [*map(_thread.interrupt_main, hold.waiting)]
        return result

    def _check_unwritten(self, inputs: Arrays, outputs: Arrays, objects: list[Any]) -> None:
        """Raise if the program overwrote nothing because two results would have one memory."""
        if self.site.backend.mutable and {*map(id, inputs)}.isdisjoint(map(id, outputs)):
            self._check_apart(Call(*objects[1:4]), both=True)

    def _written_back(self, inputs: Arrays, outputs: Arrays) -> list[Array]:
        """The outputs, with each that the program could not write in place copied there."""
        overwrite = stepper_of(self.site.backend).overwrite
        with computing(self.site.backend, inputs[0]):
            written = [*map(overwrite, pick(inputs, self.written), pick(outputs, self.new))]
        return replaced_at(outputs, self.new, written)


@functools.cache
def _packer(dtype: str) -> Callable[[list[Any]], Host]:
    """A function that makes a vector of numbers, and gives no warning if one overflows."""
    kind = host_dtype(dtype)
    if dtype in ("float32", "float64"):
        return lambda numbers: np.frombuffer(array.array(kind.char, numbers), kind)
    return np.errstate(over="ignore")(functools.partial(np.array, dtype=kind))
