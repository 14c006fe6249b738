"""Operations on the tape: each is one node, whose rule its author gave."""

import inspect
from collections.abc import Iterator
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array
from portarr.dispatch.op import Op
from portarr.dispatch.registry import find_backend
from portarr.errors import GradientError
from portarr.grad.graph import Node
from portarr.grad.recorder import Recorder, primal, recording_of, stand_ins
from portarr.grad.recording import Recording
from portarr.grad.standin import ON_PURPOSE, StandIn
from portarr.tree.kinds import ATOMS


def saved(x: Any, current: Recording) -> Any:
    """An argument as a rule will see it in the backward pass."""
    if isinstance(x, StandIn):
        return x.primal
    if type(x) in ATOMS:
        return x
    if type(x) in (list, tuple):
        return type(x)([saved(item, current) for item in x])
    return current.keep(x)


def call_operation(
    tape: Recorder, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run `op` by its usual route, and record it."""
    rule = op.gradient_rule
    if rule is None:
        reason = "it has no gradient rule, so the tape follows its generic body"
        routes.announce(op.name, tape.inner.name, "generic", reason)
        return op.generic(*args, **kwargs)
    if kwargs:
        bound = inspect.signature(op.generic).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
        for key, value in kwargs.items():
            if stand_ins([value]):
                raise _no_gradient(op, f"keyword-only argument {key!r}")

    parents = stand_ins(args)
    current = recording_of(parents)
    y = op(*map(primal, args), **kwargs)
    values = [saved(x, current) for x in args]
    options = {key: saved(value, current) for key, value in kwargs.items()}
    # The node keeps shapes and not stand-ins, which would hold on to the graph behind them.
    wanted = [(i, shapes) for i, shapes in enumerate(map(_shapes, args)) if shapes is not None]

    def pull(dy: Any) -> Iterator[Array]:
        entries = rule(dy, y, *values, **options)
        if not isinstance(entries, tuple | list):
            raise GradientError(
                f"the gradient rule of {op.name} returned a {type(entries).__name__}; it must "
                "return a tuple with an entry for each argument"
            )
        for i, shapes in wanted:
            yield from _gradients(op, i, entries[i] if i < len(entries) else None, shapes)

    nodes = tuple([x.tape_node for x in parents])
    if not isinstance(y, tuple | list):
        y = as_array(y)
        return tape.record(op.name, y, nodes, pull, current)

    def pull_all(parts: dict[int, Array]) -> Iterator[Array]:
        return pull(tuple(parts[i] if i in parts else _zeros(as_array(x)) for i, x in enumerate(y)))

    joint = (Node(nodes, pull_all, (), ""),)
    results = [
        tape.record(op.name, as_array(x), joint, _labelling(i), current) for i, x in enumerate(y)
    ]
    return getattr(y, "_make", type(y))(results)


def _labelling(i: int) -> Any:
    return lambda grad: [{i: grad}]


def _zeros(x: Any) -> Any:
    backend = find_backend(x)
    return None if backend is None else backend.xp.zeros_like(x)


def _shapes(x: Any) -> Any:
    """The shape of a stand-in, a list of such for a sequence, and None for a constant."""
    if isinstance(x, StandIn):
        return x.tape_node.shape
    return [*map(_shapes, x)] if type(x) in (list, tuple) and stand_ins(x) else None


def _gradients(op: Op[..., Any], position: int, entry: Any, shape: Any) -> Iterator[Array]:
    """The arrays of one entry of a rule's result, checked against the shapes of its argument."""
    entry = as_array(entry() if callable(entry) else entry)
    if entry is None:
        raise _no_gradient(op, _argument(op, position))
    if type(shape) is list:
        if isinstance(entry, tuple | list) and len(entry) == len(shape):
            for item, own in zip(entry, shape, strict=True):
                if own is not None:
                    yield from _gradients(op, position, item, own)
            return
    elif find_backend(entry) and (entry.shape == shape or _broadcasts(shape, entry.shape)):
        yield entry
        return
    found = f"shape {tuple(entry.shape)}" if find_backend(entry) else f"a {type(entry).__name__}"
    raise GradientError(
        f"the gradient rule of {op.name} gave {found} for its {_argument(op, position)}, which "
        f"needs an array of shape {shape}"
    )


def _broadcasts(shape: tuple[int, ...], wider: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(wider), strict=False)
    return len(wider) >= len(shape) and all(n in (1, m) for n, m in pairs)


def _argument(op: Op[..., Any], position: int) -> str:
    parameters = inspect.signature(op.generic).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return f"argument {names[position]!r}" if position < len(names) else f"argument {position}"


def _no_gradient(op: Op[..., Any], what: str) -> GradientError:
    return GradientError(
        f"the gradient rule of {op.name} gives no gradient for its {what}; extend the rule, or "
        f"{ON_PURPOSE}"
    )
