"""What gives a primitive its meaning when it meets a stand-in: the tape, a capture or `vmap`.

Interpreters nest. Each stand-in knows its own, and the one that was opened last goes first. It
takes its own stand-ins apart, and hands the primitive on to the others with what they held.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.backend import Array, Backend, Wrapper
from portarr.dispatch.device import array_device, default_place, device_at, resolve
from portarr.dispatch.lines import blaming, user_line
from portarr.dispatch.registry import backend_of, find_backend, type_backend
from portarr.errors import DeviceError, PortarrError, TraceError


class Type(NamedTuple):
    """An array's shape and dtype, which are known even while its values are not."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Site(NamedTuple):
    """Where new arrays are made. The place is None inside the library's own jit."""

    backend: Backend
    place: str | None

    def __repr__(self) -> str:
        return str(device_at(*self))

    def __reduce__(self) -> Any:
        return _site_named, (self.backend.name, self.place)

    @property
    def dtypes(self) -> frozenset[str]:
        return self.backend.dtypes(self.place or default_place(self.backend))

    @property
    def integer(self) -> str:
        """The dtype of indices, and of integers that are given no other."""
        return self.backend.integer if self.backend.integer in self.dtypes else "int32"


def _site_named(backend: str, place: str | None) -> Site:
    return Site(resolve(backend)[0], place)


class Traced:
    """The part of a stand-in that interpreters use. `StandIn` adds what makes it an array."""

    interpreter: "Interpreter"
    held: Any
    """What its interpreter has in its place: an array, another's stand-in, or a node."""
    type: Type
    node: Any = None
    memory: Any = None
    """The `Memory` that it shares with its views. None unless it has some, or is the caller's."""

    def twin(self) -> Any:
        """The same value as another array, which a write to this one leaves alone."""
        return self.interpreter.wrap(self.held, self.type, self.node)

    def viewed_by(self, view: "Traced") -> None:
        """Note that `view` would be on this array's memory."""
        raise NotImplementedError


current: ContextVar["Interpreter | None"] = ContextVar("portarr_interpreter", default=None)
"""The interpreter that was opened last in this thread, and is still open."""

P = ParamSpec("P")
R = TypeVar("R")
_levels = itertools.count(1)


def opens_interpreter(f: Callable[P, R]) -> Callable[P, R]:
    """Make `f` restore the current interpreter, even if Ctrl-C comes before an `__exit__` runs."""

    @functools.wraps(f)
    def closing(*args: P.args, **kwargs: P.kwargs) -> R:
        before = current.get()
        try:
            return f(*args, **kwargs)
        finally:
            current.set(before)

    return closing


class Interpreter:
    """A context in which its stand-ins may be used."""

    name: str
    """The public function that opens the interpreter, for messages."""
    error: type[PortarrError] = TraceError
    """What is raised for code that it cannot follow."""
    stages = False
    """Whether it computes nothing. It then also takes new arrays and older stand-ins' work."""
    differentiates = False
    lenient = False
    """Whether the library's own functions may be used on its stand-ins, as far as they can."""

    def __init__(self, stand_ins: Wrapper, place: str | None, floating: str | None = None) -> None:
        self.cls: Any = stand_ins.array_types[0]
        self.backend = stand_ins.inner
        self.site = Site(self.backend, place)
        self.level = next(_levels)
        self.open = True
        self.outer: Any = current.get()
        outer = self.outer
        self.floating: str | None = floating or (outer.floating if outer else None)
        """The dtype of a floating array that is given no other; None for the library's own."""
        self.staging: Interpreter | None = self if self.stages else outer and outer.staging
        self.lenient = self.lenient and (outer is None or outer.lenient)
        self.last_checks: list[Callable[[], None]] = outer.last_checks if outer else []
        """What the outermost interpreter calls as it closes, unless there was an error."""

    def __enter__(self) -> Self:
        self._giving_way = self.backend.giving_way(self.cls)
        self._giving_way.__enter__()
        self._token = current.set(self)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.open = False
        current.reset(self._token)
        self._giving_way.__exit__(None, None, None)
        while error is None and self.outer is None and self.last_checks:
            self.last_checks.pop()()
        if error is None or isinstance(error, PortarrError):
            return
        if isinstance(error.__cause__, self.error):  # NumPy rewords it, in `array[0] = x`
            raise self.overwritten("array[...] = x is an in-place write to a real array") from error
        if isinstance(error, TypeError | ValueError) and self.cls.__name__ in str(error):
            with blaming(traceback):
                raise self.foreign("the function that was called here") from error

    def wrap(self, held: Any, type: Type, node: Any = None) -> Any:
        """A new stand-in of this interpreter."""
        new: Any = object.__new__(self.cls)
        new.interpreter, new.held, new.type, new.node = self, held, type, node
        return new

    def apply(self, primitive: Any, args: Sequence[Any]) -> Any:
        """The result of the primitive. Among `args` is no stand-in of a later interpreter."""
        raise NotImplementedError

    def place(self, x: Traced) -> str | None:
        """Where the array that `x` stands for is."""
        return self.site.place if self.stages else site_of(x.held).place

    def read(self, x: Traced, how: str) -> Array:
        """The real array behind `x`, for code that needs its values in the way that `how` says."""
        raise self.refusal(
            f"{how} needs an array's values, which are not known inside {self.name}; to choose by "
            "them use xp.where, portarr.cond or portarr.while_loop, and to compute with them use "
            "the functions of portarr.namespace(x)"
        )

    def lowered(self, x: Any, primitive: Any) -> Any:
        """Unwrap an argument, so that the interpreters that were opened earlier can take it."""
        if isinstance(x, Traced):
            owner = x.interpreter
            if owner.backend is not self.backend:
                self.check_constant(x, primitive)
            if not owner.open:
                raise owner.escaped()
            return x.held if owner is self or not owner.level else x
        if find_backend(x):
            self.check_constant(x, primitive)
        return x

    def refusal(self, what: str) -> PortarrError:
        """The error for something that this interpreter cannot follow."""
        return self.error(f"{user_line()}: {what}")

    def overwritten(self, what: str) -> PortarrError:
        """The error for a write whose effect would differ from NumPy's."""
        return self.refusal(what)

    def foreign(self, what: str) -> PortarrError:
        """The error for a function that is not the standard's."""
        return self.refusal(
            f"{what} is a library's own, which {self.name} cannot follow; use the functions of "
            "portarr.namespace(x), with x being an argument or computed from one"
        )

    def stranded(self, device: str) -> str:
        """Why a stand-in cannot move to another backend, worded to follow its path."""
        return f"is inside {self.name}, and cannot move to {device}; move it outside"

    def escaped(self) -> PortarrError:
        """The error for a stand-in that is used after its interpreter has closed."""
        return self.error(
            f"an array from inside a finished call of {self.name} has escaped; return it from the "
            "function in place of keeping it"
        )

    def check_constant(self, x: Array, primitive: Any) -> None:
        """Raise unless this real array can meet the interpreter's stand-ins."""
        backend = site_of(x).backend
        if backend is not self.backend:
            raise DeviceError(
                f"{primitive.name} mixed arrays on {self.backend.name} and on {array_device(x)}; "
                "bring them together with to_device"
            )
        if odd := "a np.matrix" if type(x).__name__ == "matrix" else backend.special(x):
            raise self.refusal(f"{primitive.name} got {odd}, and {self.name} takes plain arrays")


def staging() -> Interpreter | None:
    """The open interpreter that computes nothing, if any."""
    innermost = current.get()
    return innermost and innermost.staging


def type_of(x: Array) -> Type:
    """The shape and dtype of an array or of a stand-in."""
    if isinstance(x, Traced):
        return x.type
    backend = type_backend(x)
    dtype = backend.dtype_name(x) if backend else dtype_of(as_array(x))
    return Type(tuple(x.shape), dtype)


def site_of(x: Array) -> Site:
    """Where new arrays go, to be beside `x`."""
    if isinstance(x, Traced):
        return Site(x.interpreter.backend, x.interpreter.place(x))
    backend = backend_of(x)
    return Site(backend, backend.place(x))


class Slot:
    """Marks where an array stood in a primitive's result."""


def arrays_in(result: Any) -> tuple[list[Array], Any]:
    """The arrays of a primitive's result, and the result with `Slot` in their places."""
    arrays: list[Array] = []

    def take(y: Array) -> Any:
        arrays.append(y)
        return Slot

    return arrays, each_array(take, result)


def refilled(skeleton: Any, arrays: Iterator[Any]) -> Any:
    """The inverse of `arrays_in`."""
    if isinstance(skeleton, tuple | list):
        items = [next(arrays) if item is Slot else refilled(item, arrays) for item in skeleton]
        return getattr(type(skeleton), "_make", type(skeleton))(items)
    return next(arrays) if skeleton is Slot else skeleton


def each_array(f: Callable[[Array], Any], result: Any) -> Any:
    """A primitive's result with `f` applied to it, or to each array in it."""
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", type(result))([each_array(f, y) for y in result])
    return f(result) if isinstance(result, Traced) or find_backend(result) else result
