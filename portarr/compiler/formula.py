"""A rule or a fused function, captured as the body of a `Rows` node.

Its floats are inputs of that body. So even a function that must be captured again at every call,
because it reads a number that keeps changing, gives the same body and compiles nothing again.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import (
    Site,
    Slot,
    Traced,
    Type,
    arrays_in,
    current,
    opens_interpreter,
)
from portarr.dispatch.late import Late, Numbers
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive
from portarr.errors import ArgumentError, PortarrError
from portarr.guards.watch import Surroundings
from portarr.primitives import elementwise, shapes
from portarr.program.capture import Capture
from portarr.program.elementwise import for_any_shape, why_not_elementwise
from portarr.program.program import Program, Value
from portarr.standard.standin import UNKNOWN, NeedsShape
from portarr.tree.structure import token

_MOST_KEPT = 4


class Untraceable(PortarrError):
    """The code does something that a kernel cannot hold. The message says what."""


class Overwritten(ArgumentError):
    """The code relies on an in-place write, which only some backends would carry out."""


def why_untraceable(name: str, error: Exception) -> str:
    """Why code that raised `error` while it was captured runs eagerly.

    Any error counts: one that is the code's own fault comes again from the eager run.
    """
    return f"{name} cannot be traced: {_cause(error)}"


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Untraceable) else f"{type(error).__name__}: {error}"


class BodyCapture(Capture):
    """A capture that follows operations into their generic bodies."""

    name = "a fused kernel"

    def __init__(self, site: Site, floating: str, floats_as_inputs: bool = False) -> None:
        super().__init__(site, floating)
        self._floats_as_inputs = floats_as_inputs
        self.floats: list[tuple[float, Value]] = []
        """The inputs that stand for plain floats."""

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if isinstance(primitive, Op) and primitive.infer is None:
            if primitive.ours or not primitive.gradient_rule:
                return primitive.generic(*args)
        elif self._floats_as_inputs and primitive is shapes.full and type(args[2]) is float:
            return shapes.broadcast_to(self._float(args[2], args[1].dtype), args[1].shape)
        elif self._floats_as_inputs and primitive.elementwise and not _is_listed(primitive, args):
            dtype = [x.type.dtype for x in args if isinstance(x, Traced)][-1]
            args = [self._float(x, dtype) if type(x) is float else x for x in args]
        return super().apply(primitive, args)

    def _float(self, number: float, dtype: str) -> Array:
        self.floats.append((number, value := Value(Type((), dtype))))
        return self.wrap(value, value.type)

    def read(self, x: Traced, how: str) -> Array:
        if how.startswith("bool"):
            raise Untraceable("it branches on an array's value, where xp.where would do")
        raise Untraceable("it reads an array's value")

    def refusal(self, what: str) -> PortarrError:
        return Untraceable(what)

    def foreign(self, what: str) -> PortarrError:
        return Untraceable(f"it uses {what}")

    def overwritten(self, what: str) -> PortarrError:
        return Overwritten(f"in a rule or fused function, {what}")


def _is_listed(primitive: Primitive, args: Sequence[Any]) -> bool:
    """Whether it is a power that kernels spell out."""
    return primitive is elementwise.pow and type(args[1]) is float and args[1] in elementwise.POWERS


@dataclasses.dataclass(frozen=True)
class Body:
    """What a capture gave. Bodies are equal if they compute the same."""

    key: Hashable
    program: Any = dataclasses.field(default=None, compare=False)
    """It takes the function's arrays, and then a 0-d array for each number."""
    form: Any = dataclasses.field(default=None, compare=False)
    """What the function returned, with `Slot` in place of each array."""
    error: type[Exception] | None = None
    """What kept it from having a program. Its `key` then says why."""


class _Known(NamedTuple):
    """A body, and the conditions under which a capture would give it again."""

    body: Body
    numbers: Numbers
    surroundings: Surroundings
    revision: int
    fed: Sequence[int] = ()
    """The positions of the late numbers that are inputs. The `floats` follow them."""
    floats: Sequence[float] = ()


@dataclasses.dataclass(eq=False)
class Formula:
    """`f(arrays, numbers)`, for arrays of these types. It returns an array, or a tuple or list."""

    f: Callable[[list[Array], Sequence[Any]], Any]
    site: Site
    types: Sequence[Type]
    floating: str
    """The dtype of a floating array that is given no other."""
    users: Sequence[object]
    """The user's functions and objects that `f` runs or reads, which may change between calls."""
    elementwise_only: bool
    _known: list[_Known] = dataclasses.field(default_factory=list)

    def staged(self, capture: Capture, numbers: Sequence[Any]) -> tuple[Body, list[Array]]:
        """The body and its 0-d arrays, in a capture whose program holds only while the body does.

        It raises `NeedsShape` or `Untraceable` if `f` cannot be captured.
        """
        assert capture.numbers is not None
        found = capture.numbers.computed(self._at, numbers)
        body: Body = Late.read(Late.apply(operator.getitem, found, 0))
        if body.error is not None:
            raise NeedsShape if body.error is NeedsShape else Untraceable(body.key)
        inputs = enumerate(body.program.inputs[len(self.types) :], 1)
        late = [(Late.apply(operator.getitem, found, n), x.type.dtype) for n, x in inputs]
        return body, [capture.array_of(*pair) for pair in late]

    def _at(self, *numbers: Any) -> tuple[Any, ...]:
        """The body for these numbers, and then the value of each of its 0-d inputs."""
        for known in self._known:
            values: Any = known.numbers.again(numbers)
            valid = values is not None and known.revision == routes.revision
            if valid and known.surroundings.changed() is None:
                break
        else:
            known = self._captured(numbers, late=True)
            failed = known.body.error not in (None, Untraceable, NeedsShape)
            if failed or known.surroundings.reads.typed:  # it may need true numbers
                plain = self._captured(numbers, late=False)
                known = known if failed and plain.body.error else plain
            values = known.numbers.values
            if not known.surroundings.drawn_from and known.numbers.again(numbers) is not None:
                self._known = [known, *self._known][:_MOST_KEPT]
        return known.body, *map(values.__getitem__, known.fed), *known.floats

    @opens_interpreter
    def _captured(self, given: Sequence[Any], late: bool) -> _Known:
        current.set(None)
        capture = BodyCapture(self.site, self.floating, floats_as_inputs=bool(self.users))
        numbers, around = Numbers(given, capture), Surroundings((x, "") for x in self.users)
        seen = numbers.given if late else [*map(Late.read, numbers.given)]
        try:
            with routes.withheld(), capture:
                inputs = [capture.input(made).borrowed(False) for made in self.types]
                watch = around.watch if self.users else operator.call
                results, form = arrays_in(watch(lambda: self.f(inputs, seen)))
                program = self._checked(capture.program(results), capture.floats, form)
        except Overwritten:
            raise
        except Exception as error:
            return _Known(Body(_cause(error), error=type(error)), numbers, around, routes.revision)
        finally:
            numbers.close()
        body = Body((program.key, token(form)), program, form)
        fed, floats = [x.position for x, _ in capture.late], [x for x, _ in capture.floats]
        return _Known(body, numbers, around, routes.revision, fed, floats)

    def _checked(self, program: Program, floats: list[tuple[float, Value]], form: Any) -> Program:
        if program.constants:
            raise Untraceable("it uses an array that is not one of its arguments")
        if not _only_slots(form):
            raise Untraceable("it returns something other than arrays")
        if reason := self.elementwise_only and why_not_elementwise(program):
            raise Untraceable(reason)
        program = dataclasses.replace(program, inputs=[*program.inputs, *(x for _, x in floats)])
        if all(made.shape != UNKNOWN for made in self.types):
            return program
        if (found := for_any_shape(program)) is None:
            raise NeedsShape
        return found


def _only_slots(form: Any) -> bool:
    parts = form if isinstance(form, tuple | list) else [form]
    return bool(parts) and all(part is Slot for part in parts)
