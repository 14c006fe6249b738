"""The tape: reverse-mode differentiation for backends that have none of their own."""

import operator
from typing import Any

import numpy as np

from portarr.dispatch.arrays import scope_of
from portarr.dispatch.backend import Array, Backend
from portarr.grad.autodiff import Autodiff, Differentiable, Differentiated
from portarr.grad.graph import Node, backward
from portarr.grad.namespace import Namespace, apply, from_numpy
from portarr.grad.operations import call_operation
from portarr.grad.recorder import Recorder, primal, recording_of
from portarr.grad.recording import recording
from portarr.grad.rules.indexing import getitem
from portarr.grad.standin import StandIn


class Tape(Recorder, Autodiff):
    """The autodiff of one backend, and the backend of its stand-ins."""

    def __init__(self, inner: Backend) -> None:
        super().__init__(inner)
        self.xp = Namespace(self, inner.xp)

    def call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return call_operation(self, op, args, kwargs)

    def index(self, x: StandIn, key: Any) -> Any:
        return apply(self, "indexing", operator.getitem, getitem, (x, key), {})

    def from_numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return from_numpy(self.xp, function, args, kwargs)

    def stop_gradient(self, x: Array) -> Array:
        if not isinstance(x, StandIn):
            return x
        return x.tape_run.keep(x.primal) if x.tape_run.open else x.primal

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        inner = self.inner
        with recording() as current:
            inputs = [self._input(x) for x in arrays]
            pairs = zip(arrays, inputs, strict=True)
            loss, others = f([self.wrap(x, node, current) for x, node in pairs])
            followed = isinstance(loss, StandIn)
            if followed and loss.tape_run is not current:
                recording_of([loss])
        value, others = primal(loss), primal(others)
        if followed:
            with scope_of(value):
                backward(inner, loss.tape_node, inner.full(value, (), loss.tape_node.dtype, 1))
        seen: set[int] = set()
        return value, others, [self._own(node, seen) for node in inputs]

    def _input(self, x: Array) -> Node:
        if isinstance(x, StandIn):
            recording_of([x])
        return Node((), None, x.shape, self.followed_dtype(x, "f's first argument"))

    def _own(self, node: Node, seen: set[int]) -> Array | None:
        """The node's gradient, copied if it may be a view of, or the same as, another array."""
        grad, node.grad = node.grad, None
        if grad is None:
            return None
        if isinstance(grad, np.ndarray):
            root = grad if grad.base is None else grad.base
            whole = isinstance(root, np.ndarray) and root.size == grad.size
            if not (whole and grad.flags.carray and id(root) not in seen):
                return grad.copy()
            seen.add(id(root))
            return grad
        if node.owned:
            return grad
        return self.inner.move(grad, self.inner.place(grad) or "", node.dtype)
