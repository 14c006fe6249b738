"""The tape: reverse-mode differentiation of whatever is made of primitives."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.arrays import scope_of
from portarr.dispatch.autodiff import ON_PURPOSE, Autodiff, Differentiable, Differentiated, or_zeros
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.dtypes import COMPLEX, INEXACT
from portarr.dispatch.interpreter import (
    Interpreter,
    Traced,
    arrays_in,
    opens_interpreter,
    refilled,
    site_of,
    type_of,
)
from portarr.dispatch.lines import user_line
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive, Pull, bind
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.watching import run_for, run_watched, tracing
from portarr.errors import GradientError, PortarrError
from portarr.grad.backward import Backward, Node
from portarr.primitives import elementwise, shapes
from portarr.standard.backend import stand_ins_of
from portarr.standard.constants import real
from portarr.standard.operands import copy
from portarr.tree.kinds import ATOMS

SMALL = 2**16
"""The most elements of a constant that is copied."""
_CHANGED = (
    "changing an array after the tape has used it is an in-place write, which the tape cannot "
    "follow; write to a copy"
)
_RETURN = "return it (to value_and_grad, with has_aux=True)"


@dataclass
class Partly:
    """The `Pull` of a primitive, some of whose results depend on none of the wanted arguments."""

    pull: Pull
    constants: Collection[int]

    def __call__(self, gradients: Sequence[Array | None]) -> Iterable[Array]:
        return self.pull(gradients)


class Tape(Interpreter):
    """Computes each primitive at once, and notes how its gradient passes back."""

    lenient = differentiates = True

    def __init__(self, like: Array, name: str) -> None:
        backend, place = site_of(like)
        self.name, self.stand_ins = name, stand_ins_of(backend)
        super().__init__(self.stand_ins, place)
        self.error = GradientError if self.lenient else self.outer.error
        self.locked: list[Host] = []
        self._uncopied: dict[int, tuple[Array, Hashable]] = {}
        """By `id`, each large array that is read where it lies, and its revision then."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        for host in self.locked:
            host.flags.writeable = True
        super().__exit__(kind, error, traceback)
        if self.locked and type(error) is ValueError and "read-only" in str(error):
            raise GradientError(_CHANGED) from error

    def input(self, x: Array) -> Any:
        """The stand-in for an array that is differentiated."""
        x = real(x)
        if not isinstance(x, Traced):
            self.check_constant(x, self)
        elif not x.interpreter.open:
            raise x.interpreter.escaped()
        made = type_of(x)
        return self.wrap(self.keep(x), made, Node((), None, made)).borrowed()

    def apply(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if tracing.function is None:
            return self._applied(primitive, args)
        return run_for(primitive, self._applied, args)

    def _applied(self, primitive: Primitive, args: Sequence[Any]) -> Any:
        if primitive.pullbacks is None and not primitive.linearises:
            if isinstance(primitive, Op):
                return self._without_a_rule(primitive, args)
            values = [self.lowered(x, primitive) for x in args]
            if primitive.gradient_check:
                for node in filter(None, map(self.node_of, args)):
                    if node.line is user_line():  # or else the call only passed it on
                        node.check = functools.partial(primitive.gradient_check, values)
            return self._results(primitive, bind(primitive, values), (), None)
        values, wanted, parents = list(args), [], []
        for i, x in enumerate(args):
            if type(x) is self.cls and x.interpreter is self:
                values[i] = x.held
                wanted.append(i)
                parents.append(x.node)
            elif type(x) not in ATOMS:
                values[i] = self.keep(self.lowered(x, primitive))
        y, pull = primitive.linearise(values, wanted)
        if pull and primitive.has_users_code:
            pull = _watched(pull)
        return self._results(primitive, y, tuple(parents), pull)

    def _without_a_rule(self, op: Op[..., Any], args: Sequence[Any]) -> Any:
        reason = "it has no gradient rule, so the tape follows its generic body"
        routes.announce(op.name, self.backend.name, "generic", reason)
        return op.generic(*(self.stand_ins.lift(x) if find_backend(x) else x for x in args))

    def _results(self, primitive: Primitive, y: Any, parents: tuple[Node, ...], pull: Any) -> Any:
        if type(y) is np.ndarray or isinstance(y, Traced) or find_backend(y):
            return self._result(primitive, y, parents, pull)
        if not isinstance(y, tuple | list | int | str | None):
            raise GradientError(
                f"{primitive.name} returned a {type(y).__name__}, which the tape cannot follow; "
                "return an array or a tuple of them"
            )
        arrays, skeleton = arrays_in(y)
        count = len(arrays)
        joint = Node(parents, lambda found: pull([*map(found.get, range(count))]), None)
        constants = pull.constants if type(pull) is Partly else ()
        results = (
            self._result(primitive, x, (joint,), None if i in constants else pull and _labelling(i))
            for i, x in enumerate(arrays)
        )
        return refilled(skeleton, results)

    def _result(self, primitive: Primitive, y: Array, parents: Any, pull: Pull | None) -> Any:
        if isinstance(y, Traced) and y.interpreter.level >= self.level:
            raise GradientError(
                f"{primitive.name} used an array on the tape that was not its argument"
            )
        made = type_of(y)
        if pull is None or made.dtype not in INEXACT:
            return _unshared(y) if isinstance(y, Traced) else self.stand_ins.lift(y)
        if primitive.holomorphic and made.dtype in COMPLEX:
            pull = _conjugated(pull)
        return self.wrap(y, made, Node(parents, pull, made))

    def keep(self, x: Any) -> Any:
        """A value that the function can reach too, made safe to read in the backward pass.

        It is copied, unless it is large and in host memory. Then a write to it raises: at once if
        NumPy can make it read-only, and otherwise when the backward pass finds it changed.
        """
        if type(x) is list:
            return x.copy()
        if isinstance(x, Traced):
            return x.twin()
        backend = find_backend(x)
        if backend is None or not backend.mutable:
            return x
        if math.prod(x.shape) <= SMALL or not backend.shares_host(backend.place(x) or ""):
            return x.copy("K") if isinstance(x, np.ndarray) else copy(x)
        if id(x) not in self._uncopied:
            self._uncopied[id(x)] = x, backend.revision(x)
        for host in (x.base, x) if isinstance(x, np.ndarray) else ():
            # NumPy makes an array writable again only if it can tell that its memory is.
            if isinstance(host, np.ndarray) and host.flags.writeable and _owned(host):
                host.flags.writeable = False
                self.locked.append(host)
        return x

    def value(self, y: Any) -> Any:
        """A result of the function, as its caller gets it."""
        if isinstance(y, Traced) and not (y.interpreter is self or y.interpreter.open):
            raise y.interpreter.escaped()
        return _unshared(y.held) if isinstance(y, Traced) and y.interpreter is self else real(y)

    def gradients(
        self, inputs: Sequence[Node], seeds: Sequence[tuple[Node, Array]], again: bool = False
    ) -> list[Array | None]:
        """The gradient of each input, as an array of its own; None if it has no part."""
        if not seeds:
            return [None] * len(inputs)
        if any(backend_of(x).revision(x) != was for x, was in self._uncopied.values()):
            raise GradientError(_CHANGED)
        with scope_of(seeds[0][1]):
            done = run_watched(False, Backward, seeds, again)
        seen: set[int] = set()
        return [_unaliased(done.grads.get(node), node in done.owned, seen) for node in inputs]

    def node_of(self, y: Any) -> Node | None:
        """How a result of the function was made, if it depends on the inputs."""
        return y.node if isinstance(y, Traced) and y.interpreter is self else None

    def read(self, x: Traced, how: str) -> Array:
        if isinstance(x.held, Traced) and not x.held.interpreter.lenient:
            return x.held.interpreter.read(x.held, how)
        raise GradientError(
            f"{how} would take an array off the tape and lose its gradient; compute with "
            f"portarr.namespace(x), {_RETURN}, or {ON_PURPOSE}"
        )

    def refusal(self, what: str) -> PortarrError:
        return GradientError(what) if self.lenient else self.outer.refusal(what)

    def foreign(self, what: str) -> PortarrError:
        if not self.lenient:
            return self.outer.foreign(what)
        return GradientError(
            f"{what} has no gradient rule on the tape; wrap it in a @portarr.op that has one, or "
            f"{ON_PURPOSE}"
        )

    def overwritten(self, what: str) -> PortarrError:
        return GradientError(what) if self.lenient else self.outer.overwritten(what)

    def escaped(self) -> PortarrError:
        return GradientError(
            f"an array from another call of {self.name} has escaped its tape; {_RETURN}, or keep "
            "portarr.stop_gradient(x) instead"
        )

    def stranded(self, device: str) -> str:
        return f"is on the tape, and would lose its gradient on {device}; {ON_PURPOSE}"


def _unshared(x: Any) -> Any:
    """`x`, as an object that no write of the function's can reach."""
    return x.twin() if isinstance(x, Traced) else x


def _watched(pull: Pull) -> Pull:
    """`pull`, which runs under the watch of a capture, though the backward pass does not."""
    if type(pull) is Partly:
        return Partly(_watched(pull.pull), pull.constants)

    def watched(gradient: Any) -> Iterable[Any]:
        if tracing.function is None:
            return pull(gradient)
        return run_watched(True, lambda: [*pull(gradient)])

    return watched


def _labelling(i: int) -> Pull:
    return lambda grad: [{i: grad}]


def _conjugated(pull: Pull) -> Pull:
    def conjugate(g: Array) -> Iterator[Array]:
        return map(elementwise.conjugate, pull(elementwise.conjugate(g)))

    return conjugate


def _owned(host: Any) -> bool:
    root = host if host.base is None else host.base
    return isinstance(root, np.ndarray) and root.flags.owndata


def _unaliased(grad: Array | None, owned: bool, seen: set[int]) -> Array | None:
    """A gradient, copied if it may be a view of, or the same as, another array."""
    if isinstance(grad, np.ndarray):
        root = grad if grad.base is None else grad.base
        whole = isinstance(root, np.ndarray) and root.size == grad.size
        if not (whole and grad.flags.carray and id(root) not in seen):
            return grad.copy()
        seen.add(id(root))
        return grad
    if isinstance(grad, Traced):
        return copy(grad) if grad.interpreter.lenient else grad.twin()
    if grad is None or owned:
        return grad
    backend = backend_of(grad)
    return backend.move(grad, backend.place(grad) or "", backend.dtype_name(grad))


class Taped(Autodiff):
    """The tape as an autodiff: for backends that have none, and for every stand-in."""

    @opens_interpreter
    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        with Tape(arrays[0], "value_and_grad") as tape:
            inputs = [*map(tape.input, arrays)]
            nodes = [x.node for x in inputs]
            loss, others = f(inputs)
            root, value, others = tape.node_of(loss), tape.value(loss), [*map(tape.value, others)]
        del inputs, loss
        seeds = [] if root is None else [(root, shapes.full_on_device_of(value, type_of(value), 1))]
        return value, others, tape.gradients(nodes, seeds)

    @opens_interpreter
    def vjp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        with Tape(arrays[0], "vjp or jacobian") as tape:
            inputs = [*map(tape.input, arrays)]
            nodes, results = [x.node for x in inputs], f(inputs)
            roots, values = [*map(tape.node_of, results)], [*map(tape.value, results)]

        def pull(dys: list[Array]) -> list[Array]:
            pairs = zip(roots, map(real, dys), strict=True)
            seeds = [(root, _unshared(dy)) for root, dy in pairs if root and dy is not None]
            return or_zeros(tape.gradients(nodes, seeds, again=True), arrays)

        return values, pull

    def stop_gradient(self, x: Array) -> Array:
        tape = x.interpreter if isinstance(x, Traced) else None
        if isinstance(tape, Tape) and not isinstance(x.held, Traced):
            # The real array, so that any code can read it.
            return elementwise.stop_gradient(tape.keep(x.held) if tape.open else x.held)
        return real(elementwise.stop_gradient(x))


TAPED = Taped()
