"""`value_and_grad`, `stop_gradient` and `grads_of`."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array, dtype_of
from portarr.dispatch.autodiff import Autodiff, or_zeros, registered
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import array_device, whereabouts
from portarr.dispatch.dtypes import FLOATING, INEXACT
from portarr.dispatch.escapes import watched
from portarr.dispatch.interpreter import Traced, current
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.transformable import Transformable
from portarr.errors import (
    DeviceError,
    GradientError,
    PortarrError,
    PortarrWarning,
    warn,
)
from portarr.grad.tape import TAPED
from portarr.grad.trees import gradient_tree
from portarr.ops.operands import check_functions
from portarr.tree.flat import Flat, replaced_at
from portarr.tree.maps import fmap
from portarr.tree.path import quoted
from portarr.tree.walk import walk

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_stops = 0  # calls of stop_gradient so far: a loss cut off by one was cut off on purpose


def autodiff_of(backend: Backend) -> Autodiff:
    """The library's own autodiff, unless it has none or may meet a stand-in."""
    backend.load_routes()
    innermost = current.get()
    inside = innermost is not None and innermost.backend is backend
    return TAPED if inside else registered.get(backend.name, TAPED)


def without_escapes(backend: Backend, f: Callable[[], list[Array]]) -> list[Array]:
    """`f()`, for a function that is being differentiated. The tape needs no watching."""
    autodiff = autodiff_of(backend)
    return f() if autodiff is TAPED else watched(autodiff, backend, f)


def value_and_grad(
    f: Callable[Concatenate[T, P], R], *, has_aux: bool = False
) -> Callable[Concatenate[T, P], tuple[R, T]]:
    """Make a function that returns `f`'s scalar loss, and its gradient for the first argument.

    That argument is any tree. The gradient is a tree of the same types, with a tied array's total
    at its first path, and None at its other paths and for arrays that do not train. With
    `has_aux`, `f` returns `(loss, aux)` and the result is `((loss, aux), grads)`.

    >>> import numpy as np, portarr as pa
    >>> def loss(params, x):
    ...     return pa.namespace(x).sum(params["in"] * params["out"] * x)
    >>> w = np.array([1.0, 2.0])
    >>> value_and_grad(loss)({"in": w, "out": w}, np.ones(2))
    (array(5.), {'in': array([2., 4.]), 'out': None})
    """
    check_functions("value_and_grad", f=f)
    if isinstance(f, Transformable):
        return f.transformed(value_and_grad, ("has_aux", bool(has_aux)))

    @functools.wraps(f, updated=())
    def differentiated(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        flat = walk(params)
        leaves, (chosen, backend) = flat.leaves, differentiable(flat)
        finish: list[Callable[[list[Array]], Any]] = []
        running = [(flat.objects[slot], kind) for slot, kind in flat.defining("current").items()]
        structure = (walk((params, [node for node, _ in running])) if running else flat).structure

        def on_arrays(arrays: list[Array]) -> list[Array]:
            copy = structure.fill(replaced_at(leaves, chosen, arrays))
            copy, nodes = copy if running else (copy, ())
            result, aux = f(copy, *args, **kwargs), None
            if has_aux:
                if not (isinstance(result, tuple | list) and len(result) == 2):
                    raise GradientError(
                        f"with has_aux=True, f must return (loss, aux), not {_describe(result)}"
                    )
                result, aux = result
            if not (has_aux or running):
                return [_scalar(result, backend)]
            replaced = {
                i: value
                for i, (node, kind) in enumerate(running)
                if (value := kind.current(nodes[i])) is not kind.current(node)
            }
            traced, rebuild = _split_aux((aux, replaced), backend)
            finish.append(rebuild)
            return [_scalar(result, backend), *traced]

        def on_watched_arrays(arrays: list[Array]) -> tuple[Array, list[Array]]:
            loss, *others = without_escapes(backend, lambda: on_arrays(arrays))
            return loss, others

        stops = _stops
        arrays = [leaves[i] for i in chosen]
        loss, others, found = autodiff_of(backend).value_and_grad(on_watched_arrays, arrays)
        if routes.traps and (trap := routes.trap()) and autodiff_of(backend) is not TAPED:
            again = functools.partial(TAPED.value_and_grad, on_watched_arrays, arrays)
            trap.search((params, args, kwargs), (loss, found), again)
        if stops == _stops and all(grad is None for grad in found):
            message = (
                "the loss does not depend on f's first argument, so every gradient is zero; "
                "compute it from that argument and not from an outer variable"
            )
            warn(PortarrWarning(message))
        grads = or_zeros(found, arrays)
        tree = gradient_tree(flat, replaced_at([None] * len(leaves), chosen, grads))
        aux, replaced = finish[0](others) if finish else (None, {})
        for i, value in replaced.items():
            node, kind = running[i]
            kind.catch_up(node, value)
        return ((loss, aux) if has_aux else loss), tree

    return differentiated


def differentiable(flat: Flat) -> tuple[list[int], Backend]:
    """The indices of the leaves that train, and their one backend."""
    leaves, chosen = flat.leaves, [i for i, trains in enumerate(flat.trainable()) if trains]
    flat.report_untrained()
    if not chosen:
        raise GradientError(
            f"f's first argument, {_describe(flat.objects[0])}, has nothing to differentiate; it "
            "must hold a floating array that is not frozen"
        )
    backend = whereabouts(leaves[chosen[0]])[0]
    for i in chosen:
        if backend_of(leaves[i]) is not backend and whereabouts(leaves[i])[0] is not backend:
            where = (
                f"{quoted(flat.paths[j])} is on {array_device(leaves[j])}" for j in (chosen[0], i)
            )
            raise DeviceError(
                f"f's first argument is on several backends: {' and '.join(where)}; move it with "
                "to_device"
            )
    return chosen, backend


def _scalar(result: Any, backend: Backend) -> Array:
    loss = as_array(result)
    if not (find_backend(loss) and tuple(loss.shape) == () and dtype_of(loss) in FLOATING):
        pair = isinstance(loss, tuple | list)
        remedy = "pass has_aux=True" if pair else "reduce a floating array with sum or mean"
        raise GradientError(
            f"f must return a scalar loss, a real floating array of shape (), not "
            f"{_describe(loss)}; {remedy}"
        )
    if whereabouts(loss)[0] is not backend:
        raise GradientError(
            f"f returned a loss on {array_device(loss)} for parameters on {backend.name}, and no "
            "gradient crosses between backends; keep the whole of f on one"
        )
    return loss


def _describe(x: Any) -> str:
    if find_backend(x):
        return f"an array of {dtype_of(x)} and shape {tuple(x.shape)}"
    return f"a {type(x).__name__}" + (f" of {len(x)}" if isinstance(x, tuple | list) else "")


def _split_aux(aux: Any, backend: Backend) -> tuple[list[Array], Callable[[list[Array]], Any]]:
    """The arrays of `aux` that may be traced, and how to put their plain values back."""
    flat = walk(aux)
    leaves = flat.leaves
    traced = [i for i, x in enumerate(leaves) if whereabouts(x)[0] is backend]
    return [leaves[i] for i in traced], lambda arrays: flat.replace(
        replaced_at(leaves, traced, arrays)
    )


def stop_gradient(x: T) -> T:
    """An array, or a tree of them, with the same values and through which no gradient flows.

    >>> import numpy as np
    >>> value_and_grad(lambda x: x * stop_gradient(x))(np.array(3.0))
    (array(9.), array(3.))
    """
    global _stops
    _stops += 1

    def stop(array: Array) -> Array:
        autodiff = TAPED if isinstance(array, Traced) else autodiff_of(backend_of(array))
        return autodiff.stop_gradient(array)

    return stop(x) if find_backend(x) else fmap(stop, x)


def grads_of(tree: Any) -> Any:
    """The gradients that torch's `backward` left on `tree`, laid out as by `value_and_grad`.

    >>> import torch
    >>> w = torch.ones(2, requires_grad=True)
    >>> (3 * w).sum().backward()
    >>> grads_of({"in": w, "out": w})
    {'in': tensor([3., 3.]), 'out': None}
    """
    flat = walk(tree)
    flat.report_hidden(lambda x: dtype_of(x) in INEXACT)
    twins: dict[int, list[Array]] = {}  # other objects on the same memory, each with its own .grad
    for x, slot in flat.merged.values():
        twins.setdefault(slot, []).append(x)
    grads = []
    for slot, trains in zip(flat.leaf_slots, flat.trainable(), strict=True):
        x = flat.objects[slot]
        try:
            stored = autodiff_of(whereabouts(x)[0]).stored_grad if trains else lambda _: None
            parts = [g for g in map(stored, (x, *twins.get(slot, ()))) if g is not None]
        except PortarrError as error:
            raise type(error)(f"the array at {quoted(flat.path(slot))} {error}") from None
        grads.append(sum(parts[1:], parts[0]) if parts else None)
    return gradient_tree(flat, grads)
