"""Tracing a function once for each signature, and then only doing its Python arithmetic again."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import staging
from portarr.dispatch.late import Late, Numbers
from portarr.fusion.trace import Untraceable
from portarr.guards.watch import Surroundings
from portarr.standard.standin import NeedsShape
from portarr.tree.classify import register_leaf

T = TypeVar("T")

_MOST = 4
"""Code that needs more traces than this for one signature reads a number that keeps changing."""
LATE = frozenset({int, float})
"""The numbers whose values are no part of a signature."""


class _Owner:
    """Gives each late number to the tracer that is open."""

    def array_of(self, late: Late, dtype: str) -> Any:
        tracer: Any = staging()
        return tracer.array_of(late, dtype)

    def lift(self, x: Any) -> Any:
        raise Untraceable("it uses an array that is not one of its arguments")


class _Kept(NamedTuple):
    """A trace, and the conditions under which tracing would give it again."""

    numbers: Numbers
    surroundings: Surroundings | None
    revision: int
    made: Any = None
    """What was recorded, or why nothing can be. None if the code must be traced at each call."""
    scalars: Sequence[Any] = ()


class Traces(Generic[T]):
    """One function's traces. Its numbers are `Late`, so that new ones need no new trace."""

    def __init__(self) -> None:
        self._plans = Plans[_Kept](signatures=1024, each=_MOST)

    def __reduce__(self) -> Any:
        return Traces, ()

    def get(
        self,
        signature: tuple[Any, ...] | None,
        numbers: Sequence[Any],
        record: Callable[[Sequence[Any]], tuple[T, Sequence[Any]]],
        code: Callable[[], list[Any]],
    ) -> tuple[T, Sequence[float]]:
        """What `record(numbers)` gives: something traced, and its tracer's scalars.

        `signature` is all else that it takes, or None if that may change unseen. `code()` lists
        the user's functions that it calls, whose globals and closures may change.
        """
        if signature is None or not LATE.issuperset(kinds := (*map(type, numbers),)):
            return record(numbers)
        known = self._plans.get((signature, kinds))
        for kept in known:
            values = kept.numbers.again(numbers)
            changed = kept.surroundings and kept.surroundings.changed()
            if values is not None and not changed and kept.revision == routes.revision:
                break
        else:
            if len(known) == _MOST:
                return record(numbers)
            kept = self._plans.add((signature, kinds), _kept(numbers, record, code()))
            values = kept.numbers.values
        if kept.surroundings:
            kept.surroundings.join_outer()
        if kept.made is None:
            return record(numbers)
        if isinstance(kept.made, Exception):
            raise type(kept.made)(*kept.made.args)
        return kept.made, [
            float(values[x.position]) if type(x) is Late else x for x in kept.scalars
        ]


register_leaf(Traces)  # a fused function holds one, which is none of its surroundings


def _kept(numbers: Sequence[Any], record: Callable[..., Any], code: list[Any]) -> _Kept:
    around = Surroundings((own, "") for own in code) if code else None
    never = _Kept(Numbers(numbers, None), None, routes.revision)
    late = Numbers(numbers, _Owner())
    try:
        made, scalars = around.watch(lambda: record(late.given)) if around else record(late.given)
    except Exception:
        try:
            record(numbers)
            return never  # it needs true numbers
        except (Untraceable, NeedsShape) as error:
            made, scalars = type(error)(*error.args), ()
        except Exception:
            return never
    finally:
        late.close()
    # To check an array may cost more than a trace.
    if around and (around.drawn_from or around.reads.typed or around.reads.checksummed):
        return never
    return _Kept(late, around, routes.revision, made, scalars)
