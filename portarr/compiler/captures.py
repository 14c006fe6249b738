"""All of one function's programs, and finding the one for a call."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from portarr.compiler.compiled import Compiled, Entry, Launch
from portarr.compiler.signature import Call, described, differing_slots, type_or_float
from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import current
from portarr.dispatch.late import Count
from portarr.errors import PortarrWarning, warn

MANY = 10
"""How many captures of one function draw a warning."""
LARGE = 1 << 22
"""How many elements outside the arguments, to be checked at every call, draw a warning."""
_MOST_ENTRIES = 8


class Captures:
    """A function's programs by signature, and why each was needed."""

    def __init__(self, name: str, watched: bool = True) -> None:
        """A function that is not `watched` is portarr's own, and serves many callers."""
        self.name, self._watched = name, watched
        self.count = 0
        self._programs = Plans[Compiled](signatures=64 if watched else 256)
        self._entries: list[tuple[Entry, Compiled]] = []
        """Those of the programs that were used last, the newest first."""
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
        """The program for a call, and the call made ready to run. None if it has no array.

        The arguments are walked only if no generated entry accepts them.
        """
        for entry, compiled in self._entries:
            if launch := entry(f, args, kwargs):
                return compiled, launch
        if not (call := Call(f, args, kwargs)).arrays:
            return None
        compiled, values = self.find(call)
        launch = compiled.launch(call, values)
        if current.get() is None and compiled.lasts and (generated := compiled.entry(call)):
            others = [pair for pair in self._entries if pair[1] is not compiled]
            self._entries = [(generated, compiled), *others][:_MOST_ENTRIES]
        return compiled, launch

    def find(self, call: Call) -> tuple[Compiled, list[Any]]:
        """The program for a call, and the values of its late numbers."""
        known = self._programs.get(call.signature)
        for compiled in known:
            if (values := compiled.numbers_for(call)) is not None:
                return compiled, values
        causes = self._causes_of(call, known) if self._watched else []
        compiled = self._captured(call)
        # Another thread may have captured the same call meanwhile.
        newer = (other for other in self._programs.get(call.signature) if other not in known)
        if compiled.lasts and all(other.numbers_for(call) is None for other in newer):
            self._programs.add(call.signature, compiled)
            self._entries = [pair for pair in self._entries if pair[1] in self._programs]
            self._count(compiled, causes)
        return compiled, compiled.numbers.values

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

    def _count(self, compiled: Compiled, causes: list[str]) -> None:
        self.count += 1
        self._causes.update(causes)
        if self.count == MANY and self._watched:
            cause = self._causes.most_common(1)[0][0] if self._causes else "something that it uses"
            warn(
                PortarrWarning(
                    f"{self.name} has been captured {MANY} times, as {cause} keeps changing; pass "
                    "what changes as an argument that is an array of one shape, or a float whose "
                    "value the function does not read"
                )
            )
        for name, size in compiled.surroundings.reads.checksummed.items():
            if size >= LARGE and not self._warned_of_size:
                self._warned_of_size = True
                warn(
                    PortarrWarning(
                        f"{self.name} uses {name}, whose {size:,} elements are read at every call "
                        "to see if they changed; pass it as an argument"
                    )
                )
