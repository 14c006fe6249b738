"""`compile`."""

import functools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import staging
from portarr.dispatch.late import Count
from portarr.dispatch.registry import loaded
from portarr.errors import ArgumentError, ArgumentTypeError, PortarrWarning, warn
from portarr.program.compiled import Compiled
from portarr.program.program import Program
from portarr.program.signature import Call, described, type_or_float
from portarr.tree.classify import register_kind
from portarr.tree.kinds import Sealed

P = ParamSpec("P")
R = TypeVar("R")

MANY = 10
"""How many captures of one function draw a warning."""
LARGE = 1 << 22
"""How many elements outside the arguments, to be checked at every call, draw a warning."""


class _Captures:
    """All of a function's programs, and why each was needed."""

    def __init__(self, name: str) -> None:
        self.name, self.plans, self.count = name, Plans[Compiled](), 0
        self.causes: Counter[str] = Counter()
        self.last: dict[Any, Any] = {}
        self.warned_of_size = False

    def find(self, call: Call) -> tuple[Compiled, list[Any]]:
        """The program for a call, and the values of its late numbers."""
        known = self.plans.get(call.signature)
        for compiled in known:
            if (numbers := compiled.numbers_for(call)) is not None:
                return compiled, numbers
        causes = self._causes(call, known)
        compiled = self._captured(call)
        # Another thread may have captured the same call meanwhile.
        newer = (other for other in self.plans.get(call.signature) if other not in known)
        if compiled.lasts and all(other.numbers_for(call) is None for other in newer):
            self.plans.add(call.signature, compiled)
            self._count(compiled, causes)
        return compiled, compiled.numbers.values

    def _captured(self, call: Call) -> Compiled:
        """With its floats as inputs, but for those in whose place the function needs true ones."""
        floats = {
            at for at, slot in enumerate(call.slots) if type(call.flat.objects[slot]) is not Count
        }
        pinned: set[int] = set()
        while pinned != floats:
            try:
                compiled = Compiled(self.name, call, pinned)
            except Exception:  # if a late float was not the cause, it comes again
                break
            if not (asked := compiled.typed & floats - pinned):
                return compiled
            pinned |= asked
        return Compiled(self.name, call, floats)

    def _causes(self, call: Call, known: list[Compiled]) -> list[str]:
        last, self.last = self.last, described(call.flat, type_or_float)
        if not known:
            return [
                call.name(slot)
                for at, (slot, own) in self.last.items()
                if at in last and last[at][1] != own
            ]
        if changed := known[0].surroundings.changed():
            return [changed]
        pairs = zip(call.slots, call.numbers, known[0].numbers.given, strict=True)
        read = known[0].numbers.read
        return [
            call.name(slot) for slot, now, was in pairs if now != was.value and was.position in read
        ]

    def _count(self, compiled: Compiled, causes: list[str]) -> None:
        self.count += 1
        self.causes.update(causes)
        if self.count == MANY:
            cause = self.causes.most_common(1)[0][0] if self.causes else "something that it uses"
            warn(
                PortarrWarning(
                    f"{self.name} has been captured {MANY} times, as {cause} keeps changing; pass "
                    "what changes as an argument that is an array of one shape, or a float whose "
                    "value the function does not read"
                )
            )
        for name, size in compiled.surroundings.reads.checksummed.items():
            if size >= LARGE and not self.warned_of_size:
                self.warned_of_size = True
                warn(
                    PortarrWarning(
                        f"{self.name} uses {name}, whose {size:,} elements are read at every call "
                        "to see if they changed; pass it as an argument"
                    )
                )


class CompiledFunction(Generic[P, R]):
    """What `compile` returns."""

    explainable = True
    __wrapped__: Callable[P, R]

    def __init__(self, f: Callable[P, R], captures: _Captures | None = None) -> None:
        functools.update_wrapper(self, f, updated=())
        self._captures = captures or _Captures(getattr(f, "__name__", type(f).__name__))

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"

    def __reduce__(self) -> Any:
        name = getattr(self.__wrapped__, "__qualname__", "")
        decorates = getattr(self.__wrapped__, "__globals__", {}).get(name) is self
        return name if decorates else (compile, (self.__wrapped__,))

    def __get__(self, instance: Any, owner: type | None = None) -> "CompiledFunction[..., R]":
        if instance is None or not isinstance(self.__wrapped__, types.FunctionType):
            return self
        return CompiledFunction(types.MethodType(self.__wrapped__, instance), self._captures)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        for backend in list(loaded.values()):
            if backend.follows_python():  # it would give the function its own library's meaning
                return backend.unfollowed(self.__call__)(*args, **kwargs)
        f = self.__wrapped__
        if staging() is not None:  # which takes the function in with the rest
            return f(*args, **kwargs)
        call = Call(f, args, kwargs)
        if not call.arrays:
            return f(*args, **kwargs)
        compiled, numbers = self._captures.find(call)
        return compiled(call, numbers)

    def program(self, *args: P.args, **kwargs: P.kwargs) -> Program:
        """The program for these arguments, which prints as its plan. It is not run."""
        call = Call(self.__wrapped__, args, kwargs)
        if not call.arrays:
            raise ArgumentError("a program needs an array among its arguments, to know its device")
        compiled, numbers = self._captures.find(call)
        return compiled.as_it_runs(call, numbers)


register_kind(CompiledFunction, lambda cls: Sealed(lambda f: [f.__wrapped__]))


def compile(f: Callable[P, R]) -> CompiledFunction[P, R]:
    """Make `f` one program, with one meaning on every backend. It takes and returns any trees.

    `f` is captured once for each signature, and again if anything else that it read changes.

    >>> import numpy as np
    >>> @compile
    ... def axpy(a, x, y):
    ...     return a * x + y
    >>> axpy(2.0, np.ones(2), np.ones(2))
    array([3., 3.])
    """
    if not callable(f):
        raise ArgumentTypeError(f"compile takes a function, not {type(f).__name__}")
    return f if isinstance(f, CompiledFunction) else CompiledFunction(f)


class Preparer(Generic[P, R]):
    """`compile`, for a caller in portarr that looks at the program before it decides to run it."""

    def __init__(self, f: Callable[P, R]) -> None:
        self._f, self._captures = f, _Captures(f.__name__)
        self._captures.count = MANY  # past the warning, about which the user could do nothing

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> tuple[Program, Callable[[], R]]:
        """The program for these arguments, and a function that runs it on them."""
        call = Call(self._f, args, kwargs)
        compiled, numbers = self._captures.find(call)
        return compiled.as_it_runs(call, numbers), functools.partial(compiled, call, numbers)
