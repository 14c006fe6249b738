"""Stand-ins that no interpreter follows, such as a mask or `xp.zeros(3)` on the tape.

They exist so that all of a function's arrays have one namespace, and can be written to.
"""

from collections.abc import Sequence
from typing import Any

from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.interpreter import Interpreter, Traced, each_array, type_of
from portarr.dispatch.primitive import Primitive
from portarr.dispatch.registry import find_backend


class Constants(Interpreter):
    """Computes at once. It comes before every other interpreter, and never closes."""

    name = "portarr"

    def __init__(self, stand_ins: Wrapper) -> None:
        super().__init__(stand_ins, None)
        self.level, self.lenient = 0, True
        self.staging = self.floating = None

    def lift(self, x: Array) -> Any:
        """`x` as a stand-in."""
        return x if isinstance(x, Traced) else self.wrap(x, type_of(x))

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        for x in args:
            if not isinstance(x, Traced) and find_backend(x):
                self.check_constant(x, primitive)
        result = primitive.compute(*[x.held if isinstance(x, Traced) else x for x in args])
        return each_array(self.lift, result)

    def read(self, x: Traced, how: str) -> Array:
        return x.held


def is_constant(x: Any) -> bool:
    """Whether no interpreter follows `x`, or anything in it if it is a list or a tuple."""
    if isinstance(x, Traced):
        return type(x.interpreter) is Constants
    return not isinstance(x, list | tuple) or all(map(is_constant, x))


def real(x: Any) -> Any:
    """`x`, with the real array in place of each constant stand-in."""
    if isinstance(x, Traced):
        return x.held if type(x.interpreter) is Constants else x
    return type(x)(map(real, x)) if type(x) in (list, tuple) else x
