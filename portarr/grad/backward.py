"""The graph that the tape records, and the backward pass over it."""

import heapq
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array
from portarr.dispatch.calls import fitted
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.interpreter import Traced, Type
from portarr.dispatch.lines import GradientLine, blamed, user_line
from portarr.dispatch.primitive import Pull
from portarr.dispatch.registry import backend_of
from portarr.primitives import elementwise, shapes
from portarr.primitives.shapes import Patch
from portarr.standard.constants import real

_clock = itertools.count()


class Node:
    """How one array was made. It holds what its rule needs, and not the array.

    A call with several results has a node with no type, whose gradient is a dict by position.
    """

    __slots__ = ("check", "line", "parents", "pull", "time", "type")

    def __init__(self, parents: tuple["Node", ...], pull: Pull | None, type: Type | None) -> None:
        self.parents, self.pull, self.type, self.time = parents, pull, type, next(_clock)
        self.line = user_line() if routes.watchers else None
        """The user's line, in a capture or a trap. In a trap, one call's nodes share the object."""
        self.check: Callable[[list[Array], list[Array]], None] | None = None
        """A trap's check of the gradients that the way back through that call takes and makes."""


def _fits(part: Any, wanted: Type) -> bool:
    """A quick test for the commonest gradients, which need no sum and no cast."""
    if type(part) is not np.ndarray:
        return isinstance(part, Traced) and part.type == wanted and part.interpreter.level > 0
    return part.shape == wanted.shape and part.dtype is host_dtype(wanted.dtype)


def _meet(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


class Backward:
    """One pass, from some nodes' gradients to those of the inputs that they depend on."""

    def __init__(self, seeds: Iterable[tuple[Node, Array]], again: bool) -> None:
        """Unless the graph is needed `again`, each value is freed once it has been used."""
        self.grads: dict[Node, Any] = {}
        self.owned: set[Node] = set()
        """The nodes whose gradient nothing else can see, so that it may be added to."""
        self._hulls: dict[Node, shapes.Spans] = {}
        """For a gradient that is made of patches alone, spans outside which it is still zero."""
        # Latest first: a node is then reached only after everything that was made from it.
        self._waiting: list[tuple[int, Node]] = []
        for node, seed in seeds:
            self._add(node, seed)
        while self._waiting:
            if (latest := self._waiting[0][1]).line is None:
                self._pass_back(heapq.heappop(self._waiting)[1], again)
                continue
            token = blamed.set(GradientLine(*latest.line))
            try:
                self._pass_call_back(latest, again)
            finally:
                blamed.reset(token)

    def _pass_call_back(self, latest: Node, again: bool) -> None:
        """Pass back through all the nodes of the call that made the `latest`."""
        before = dict(self.grads) if latest.check else {}
        self.owned.difference_update(before)  # so that a gradient that changes is a new array
        while self._waiting and self._waiting[0][1].line is latest.line:
            self._pass_back(heapq.heappop(self._waiting)[1], again)
        if latest.check:
            given = [g for node, g in before.items() if self.grads.get(node) is not g]
            latest.check(given, [g for node, g in self.grads.items() if before.get(node) is not g])

    def _pass_back(self, node: Node, again: bool) -> None:
        parents, pull = node.parents, node.pull
        if pull is None:
            return
        self.owned.discard(node)
        if not again:
            node.parents, node.pull = (), None
        for parent, part in zip(parents, pull(self.grads.pop(node)), strict=True):
            self._add(parent, part)

    def _add(self, node: Node, part: Any) -> None:
        total = self.grads.get(node)
        if total is None:
            heapq.heappush(self._waiting, (-node.time, node))
        if node.type is None:
            self.grads[node] = (total or {}) | part
        elif type(part) is Patch:
            self._add_patch(node, node.type, part.spans, real(part.values))
        else:
            self._hulls.pop(node, None)
            if not _fits(part, node.type):
                part = real(fitted(part, node.type))
            if total is None:
                self.grads[node] = part
            elif node in self.owned and not isinstance(part, Traced):
                total += part
            else:
                self._keep(node, elementwise.add(total, part))

    def _keep(self, node: Node, total: Array) -> None:
        """Make a new array the node's gradient."""
        self.grads[node] = total = as_array(total)
        mutable = not isinstance(total, Traced) and backend_of(total).mutable
        (self.owned.add if mutable else self.owned.discard)(node)

    def _add_patch(self, node: Node, whole: Type, spans: shapes.Spans, values: Array) -> None:
        total, hull = self.grads.get(node), self._hulls.get(node)
        if total is None:
            self._keep(node, total := shapes.full_on_device_of(values, whole, 0))
            self._hulls[node] = spans
        elif hull is None or all(map(_meet, hull, spans)):
            values = elementwise.add(shapes.part(total, spans), values)
        if hull is not None:
            pairs = zip(hull, spans, strict=True)
            self._hulls[node] = (
                *(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs),
            )
        if node in self.owned and not isinstance(values, Traced):
            total[shapes.key_of(spans)] = values
        else:
            self._keep(node, shapes.replace(total, values, spans))
