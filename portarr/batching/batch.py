"""The interpreter whose stand-ins are one example of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.backend import Array
from portarr.dispatch.calls import fitted, ruled
from portarr.dispatch.interpreter import (
    Interpreter,
    Site,
    Traced,
    Type,
    each_array,
    opens_interpreter,
    type_of,
)
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive, bind
from portarr.dispatch.registry import find_backend
from portarr.primitives import shapes
from portarr.standard.backend import stand_ins_of
from portarr.standard.constants import real


class Batch(Interpreter):
    """Runs primitives on `size` examples at once. A stand-in holds them along a first axis."""

    name = "vmap"

    def __init__(self, site: Site, size: int) -> None:
        self.stand_ins, self.size = stand_ins_of(site.backend), size
        super().__init__(self.stand_ins, site.place)

    def example(self, x: Array) -> Any:
        """The stand-in for each example of `x`."""
        shape, dtype = type_of(x)
        return self.wrap(x.twin() if isinstance(x, Traced) else x, Type(shape[1:], dtype))

    def constant(self, x: Array) -> Any:
        """The stand-in for an array that all examples share."""
        return x if isinstance(x, Traced) else self.stand_ins.lift(x).borrowed()

    def owns(self, x: Any) -> bool:
        return isinstance(x, Traced) and x.interpreter is self

    def whole(self, y: Array) -> Array:
        """The batch of which `y` is an example, though it may be the same for all."""
        if self.owns(y):
            return real(y.held)
        return real(shapes.broadcast_to(self.lowered(y, self), (self.size, *y.shape)))

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        mapped = [*map(self.owns, args)]
        values = [self.lowered(x, primitive) for x in args]
        if primitive.batch is not None:
            return each_array(self.example, primitive.batch(self.size, mapped, *values))
        if not isinstance(primitive, Op):  # its shape depends on values, and it says so
            return primitive.infer and primitive.infer(*args)
        if primitive.announced:
            reason = "it has no batching rule, so vmap follows its generic body"
            routes.announce(primitive.name, self.backend.name, "generic", reason)
        if primitive.gradient_rule is None or primitive.ours:
            return primitive.generic(*(self.constant(x) if find_backend(x) else x for x in args))
        y = bind(_Mapped(primitive, self.site, self.size, mapped), values)
        return each_array(self.example, y)


@opens_interpreter
def batched(
    f: Callable[..., Any], site: Site, size: int, mapped: Sequence[bool], args: Sequence[Any]
) -> Any:
    """The arrays that `f(*args)` returns, for each example of the arguments that are mapped."""
    with Batch(site, size) as batch:
        pairs = zip(mapped, args, strict=True)
        result = f(
            *(
                each_array(batch.example if is_mapped else batch.constant, x)
                for is_mapped, x in pairs
            )
        )
        return each_array(batch.whole, result)


class _Mapped(Op[..., Any]):
    """A batch of a user's operation, whose gradient is a batch of that operation's rule."""

    linearises = True

    def __init__(self, one: Op[..., Any], site: Site, size: int, mapped: list[bool]) -> None:
        Primitive.__init__(self, one.name, holomorphic=one.holomorphic)
        self.one, self.site, self.size, self.mapped = one, site, size, mapped
        self.generic = lambda *args: batched(one.generic, site, size, mapped, args)
        self.candidates, self.gradient_rule, self.ours = {}, self._rule, False

    def _rule(self, dy: Any, y: Any, *args: Any) -> list[Callable[[], Array]]:
        one, layout = self.one.ruling(len(args))

        def of_example(i: int, dy: Any, y: Any, *args: Any) -> Array:
            return fitted(next(ruled(one, layout, dy, y, args, [i])), type_of(args[i]))

        def of_batch(i: int) -> Array:
            f, mapped = functools.partial(of_example, i), [True, True, *self.mapped]
            return batched(f, self.site, self.size, mapped, [dy, y, *args])

        return [functools.partial(of_batch, i) for i in range(len(args))]
