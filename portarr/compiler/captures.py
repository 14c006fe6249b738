"""All of one function's programs, and finding the one for a call."""

from collections import Counter
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

from portarr.compiler.compiled import Compiled, Entry, Launch
from portarr.compiler.signature import Call, described, differing_slots, outer_shapes, type_or_float
from portarr.dispatch.cache import Plans
from portarr.dispatch.late import Count
from portarr.errors import PortarrWarning, warn

MANY = 10
"""How many captures of one function draw a warning. Those for new shapes alone do not count."""
LARGE = 1 << 22
"""How many elements outside the arguments, to be checked at every call, draw a warning."""
_MOST_ENTRIES = 8


class Captures:
    """A function's programs by signature, and why each was needed."""

    def __init__(self, name: str, watched: bool = True) -> None:
        """A function that is not `watched` is portarr's own, and serves many callers."""
        self.name, self._watched = name, watched
        self.count = self._counted = 0
        self._programs = Plans[Compiled](signatures=256, size=attrgetter("size"))
        self._but_for_shapes = Plans[bool](signatures=256)
        """The kinds of call that have been captured, for arrays of some shapes."""
        self._entries: dict[Hashable, list[tuple[Entry, Compiled]]] = {}
        """By `outer_shapes`, those of the programs that were used last, the newest first."""
        self._latest: tuple[Entry, Compiled] | None = None
        self.transformed: dict[Hashable, Captures] = {}
        """Those of each transformation of the function."""
        self._causes: Counter[str] = Counter()
        self._last_call: list[object] = []
        self._warned_of_size = False

    def __reduce__(self) -> Any:
        return Captures, (self.name, self._watched)

    def launch(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Compiled, Launch] | None:
        """The program for a call, and the call made ready to run. None if none can take it.

        The arguments are walked only if no generated entry accepts them.
        """
        if (latest := self._latest) and (launch := latest[0](f, args, kwargs)):
            return latest[1], launch
        listed = self._entries.get(shapes := outer_shapes([*args, *kwargs.values()]), ())
        for pair in listed:
            if pair is not latest and (launch := pair[0](f, args, kwargs)):
                self._latest = pair
                return pair[1], launch
        if not (call := Call(f, args, kwargs)).arrays:
            return None
        compiled, values = self.find(call)
        # A program takes two views of one memory as one input, which a library's autodiff does not.
        twins = [x for x, _ in call.flat.merged.values()] if self._watched else []
        if not compiled.writes and any(map(compiled.site.backend.may_have_gradient, twins)):
            return None
        launch = compiled.launch(call.arrays, values, call.flat.objects)
        if generated := compiled.entry(call):
            others = [pair for pair in self._entries.get(shapes, ()) if pair[0] is not generated]
            self._latest = pair = generated, compiled
            self._entries[shapes] = [pair, *others][:_MOST_ENTRIES]
        return compiled, launch

    def find(self, call: Call) -> tuple[Compiled, list[Any]]:
        """The program for a call, and the values of its late numbers."""
        known = self._programs.get(call.signature)
        for compiled in known:
            if (values := compiled.numbers_for(call)) is not None:
                return compiled, values
        counts = self._watched and bool(known or not self._but_for_shapes.get(call.but_for_shapes))
        causes = self._causes_of(call, known) if counts else []
        compiled = self._captured(call)
        # Another thread may have captured the same call meanwhile.
        newer = (other for other in self._programs.get(call.signature) if other not in known)
        if compiled.lasts and all(other.numbers_for(call) is None for other in newer):
            self._programs.add(call.signature, compiled)
            self._drop_entries()
            self.count += 1
            if counts:
                self._but_for_shapes.add(call.but_for_shapes, True)
                self._warn_of_many(causes)
            self._warn_of_size(compiled)
        return compiled, compiled.numbers.values

    def _drop_entries(self) -> None:
        """Drop those of the programs that are no longer kept."""
        kept, entries = {*self._programs.all()}, {}
        for shapes, listed in self._entries.copy().items():
            if pairs := [pair for pair in listed if pair[1] in kept]:
                entries[shapes] = pairs
        self._entries, self._latest = entries, None

    def _captured(self, call: Call) -> Compiled:
        """Capture with floats as inputs, but for those in whose place it needs true ones."""
        objects = call.flat.objects
        floats = {at for at, slot in enumerate(call.slots) if type(objects[slot]) is not Count}
        floats, pinned = floats if self._watched else set(), set[int]()
        while pinned != floats:
            try:
                compiled = Compiled(self.name, call, pinned, self._watched)
            except Exception:  # if a late float was not the cause, it comes again
                break
            if not (asked := compiled.typed & floats - pinned):
                return compiled
            pinned |= asked
        return Compiled(self.name, call, floats, self._watched)

    def _causes_of(self, call: Call, known: list[Compiled]) -> list[str]:
        """The names of what differs from the call that was captured last."""
        last, self._last_call = self._last_call, described(call.flat, type_or_float)
        if not known:
            return [*map(call.name, differing_slots(last, self._last_call))]
        if changed := known[0].surroundings.changed():
            return [changed]
        pairs = zip(call.slots, call.numbers, known[0].numbers.given, strict=True)
        read = known[0].numbers.read
        return [
            call.name(slot) for slot, now, was in pairs if now != was.value and was.position in read
        ]

    def _warn_of_many(self, causes: list[str]) -> None:
        self._counted += 1
        self._causes.update(causes)
        if self._counted == MANY:
            cause = self._causes.most_common(1)[0][0] if self._causes else "something that it uses"
            warn(
                PortarrWarning(
                    f"{self.name} has been captured {MANY} times, as {cause} keeps changing; pass "
                    "what changes as an argument that is an array, or a float whose value the "
                    "function does not read"
                )
            )

    def _warn_of_size(self, compiled: Compiled) -> None:
        for name, size in compiled.surroundings.reads.checksummed.items():
            if size >= LARGE and not self._warned_of_size:
                self._warned_of_size = True
                warn(
                    PortarrWarning(
                        f"{self.name} uses {name}, whose {size:,} elements are read at every call "
                        "to see if they changed; pass it as an argument"
                    )
                )
