"""The one cache from a call's signature to what was worked out for it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

P = TypeVar("P")


class Plans(Generic[P]):
    """Plans by signature. It keeps those that were used last, and serves any thread.

    One signature may have a few plans, each with conditions of its own for the caller to check.
    """

    def __init__(self, signatures: int = 64, each: int = 8) -> None:
        self._signatures, self._each = signatures, each
        self._plans: OrderedDict[Hashable, list[P]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, signature: Hashable) -> list[P]:
        """The plans for this signature, the newest first."""
        with self._lock:
            found = self._plans.pop(signature, None)
            if found is not None:
                self._plans[signature] = found
        return found or []

    def add(self, signature: Hashable, plan: P) -> P:
        """Keep `plan` as the newest for this signature, and return it."""
        with self._lock:
            self._plans[signature] = [plan, *self._plans.pop(signature, [])][: self._each]
            if len(self._plans) > self._signatures:
                self._plans.popitem(last=False)
        return plan

    def __len__(self) -> int:
        return sum(map(len, [*self._plans.values()]))
