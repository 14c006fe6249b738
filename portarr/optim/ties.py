"""A tied parameter at a step: whether it is still one, and its one gradient."""

from typing import Any

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import wide_dtype
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import TieError
from portarr.optim.checks import as_gradient
from portarr.optim.state import Entry
from portarr.program.stepper import computing, stepper_of
from portarr.tree.path import quoted


def _equal(xp: Any, a: Array, b: Array) -> bool:
    """Whether two arrays have the same values, NaN included."""
    # CuPy's operators would run on the current GPU, and not on that of the arrays.
    both_nan = xp.logical_and(xp.not_equal(a, a), xp.not_equal(b, b))
    return bool(xp.all(xp.logical_or(xp.equal(a, b), both_nan)))


def check_still_tied(entry: Entry, xs: list[Array]) -> None:
    """Raise unless the entry's paths have one array, or equal copies as a jit returns them."""
    x, backend = xs[0], backend_of(xs[0])
    for path, other in zip(entry.tied, xs[1:], strict=True):
        if other is x:
            continue
        same = backend_of(other) is backend and other.shape == x.shape
        if same and backend.concrete(x) and backend.concrete(other):
            same = backend.place(x) == backend.place(other) and _equal(backend.xp, x, other)
        elif same:
            same = stepper_of(backend).same(x, other)
        if not same:
            raise TieError(
                f"{quoted(entry.path)} and {quoted(path)} were one array at setup and now differ; "
                "tie them again, or call setup on the tree as it is now"
            )


def _one_value(a: Any, b: Any) -> bool:
    """Whether two gradients are one object, or the same view of one memory."""
    backend = find_backend(a)
    if a is b or backend is None or backend is not find_backend(b):
        return a is b
    return backend.memory(a) is not None and backend.memory(a) == backend.memory(b)


def total_gradient(
    entry: Entry, x: Array, given: list[Any], tied_grads: str | None
) -> Array | None:
    """The sum of a tied parameter's gradients."""
    parts: dict[str, Any] = {}
    for path, dx in zip((entry.path, *entry.tied), given, strict=True):
        if dx is None:
            continue
        twin = next((earlier for earlier, part in parts.items() if _one_value(part, dx)), None)
        if twin is not None and tied_grads is None:
            raise TieError(
                f"{quoted(twin)} and {quoted(path)} are one parameter, and have one gradient "
                "object. Pass tied_grads='once' if it is already the total, as torch's .grad is, "
                "or tied_grads='sum' if each path has its own part, as from jax.grad"
            )
        if twin is None or tied_grads == "sum":
            parts[path] = dx
    arrays = [as_gradient(path, x, dx) for path, dx in parts.items()]
    if len(arrays) < 2:
        return arrays[0] if arrays else None
    dtype = wide_dtype(dtype_of(x))
    with computing(backend_of(x), x):
        first, *rest = (astype(dx, dtype) for dx in arrays)
        return sum(rest, first)
