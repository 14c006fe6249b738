"""The one cache from a call's signature to what was worked out for it, and cached attributes."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from portarr.dispatch.forks import ShortLock

P = TypeVar("P")
_PLANS_PER_SIGNATURE = 8
FEWEST_SIGNATURES, MOST_BYTES = 8, 1 << 30
"""A cache drops plans to stay within `MOST_BYTES`, but keeps `FEWEST_SIGNATURES` of any size."""
_shared = ShortLock()


class cached_property(Generic[P]):
    """`functools.cached_property`, without the lock of Python 3.11's, which a fork may inherit."""

    def __init__(self, compute: Callable[[Any], P]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> P:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


class Plans(Generic[P]):
    """Plans by signature. It keeps those that were used last, and serves any thread.

    One signature may have a few plans, each with conditions of its own for the caller to check.
    """

    def __init__(self, signatures: int, size: Callable[[P], int] | None = None) -> None:
        """Given `size`, which tells a plan's bytes, the cache also limits its plans' memory."""
        self._signatures, self._size = signatures, size
        self._plans: dict[Hashable, list[P]] = {}
        """The signatures that were used longest ago come first."""

    def get(self, signature: Hashable) -> list[P]:
        """The plans for this signature, the newest first."""
        with _shared.lock:
            found = self._plans.pop(signature, None)
            if found is not None:
                self._plans[signature] = found
        return found or []

    def add(self, signature: Hashable, plan: P) -> P:
        """Keep `plan` as the newest for this signature, and return it."""
        with _shared.lock:
            self._plans[signature] = [plan, *self._plans.pop(signature, [])][:_PLANS_PER_SIGNATURE]
            while len(self._plans) > self._signatures or self._holds_too_much():
                del self._plans[next(iter(self._plans))]
        return plan

    def _holds_too_much(self) -> bool:
        if self._size is None or len(self._plans) <= FEWEST_SIGNATURES:
            return False
        return sum(map(self._size, self.all())) > MOST_BYTES

    def all(self) -> list[P]:
        """Every plan that is kept."""
        return [plan for plans in [*self._plans.values()] for plan in plans]
