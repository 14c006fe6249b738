"""Gradients by `jax.value_and_grad`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from portarr import GradientError
from portarr.dispatch.autodiff import Differentiable, Differentiated, Rule
from portarr.grad import Autodiff, register_autodiff
from portarr.plugin import Array
from portarr_ext.jax import namespace
from portarr_ext.standard import FACTORISED_BY_RULE


class JaxAutodiff(Autodiff):
    overruled = (*namespace.OVERRULED, *FACTORISED_BY_RULE)
    sees_closures = True

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        followed = []

        def watched(inputs: list[Array]) -> tuple[Array, list[Array]]:
            loss, others = f(inputs)
            followed.append(isinstance(loss, jax.core.Tracer))
            return loss, others

        (loss, others), grads = jax.value_and_grad(watched, has_aux=True)(arrays)
        if not any(followed):
            return loss, others, [None] * len(arrays)
        return loss, others, _tidied(grads, arrays)

    def vjp(
        self, f: Callable[[list[Array]], list[Array]], arrays: list[Array]
    ) -> tuple[list[Array], Callable[[list[Array]], list[Array]]]:
        ys, pullback = jax.vjp(f, arrays)
        return ys, lambda dys: _tidied(pullback([*map(_tangent, ys, dys)])[0], arrays)

    def with_rule(self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]) -> Any:
        if not any(isinstance(x, jax.core.Tracer) for x in arrays):
            return None
        try:
            return _ruled(f, rule, arrays)(*arrays)
        except jax.errors.UnexpectedTracerError as error:
            raise GradientError(
                "an operation with a gradient rule used an array that is being differentiated and "
                "was not its argument; pass the array as an argument"
            ) from error

    def with_linear_rule(
        self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]
    ) -> Any:
        """Skip `with_rule`'s trial, which never ends if each derivative has such a rule in turn."""
        traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        return _both_ways(f, rule)(*arrays) if traced else None

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


def _inexact(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))


def _tangent(x: Array, g: Array) -> Array:
    """A gradient of `x` in JAX's convention, which is the conjugate of the direction of ascent."""
    return jnp.conj(g) if _inexact(x) else np.zeros(x.shape, jax.dtypes.float0)


def _pulled(rule: Rule, xs: Any, ys: list[Array], dys: Any, wanted: list[int]) -> list[Array]:
    pairs = zip(ys, dys, strict=True)
    uphill = [jnp.conj(dy) if _inexact(y) else jnp.zeros_like(y) for y, dy in pairs]
    return [*map(jnp.conj, rule(uphill, ys, list(xs), wanted))]


def _both_ways(f: Callable[..., list[Array]], rule: Rule) -> "jax.custom_jvp[Any]":
    """`f` with a gradient that is linear in `dy`, which forward mode follows too."""

    def push(xs: Any, dxs: Any) -> tuple[list[Array], list[Array]]:
        ys = ruled(*xs)
        smooth = [i for i, y in enumerate(ys) if _inexact(y)]
        wanted = [i for i, x in enumerate(xs) if _inexact(x) and type(dxs[i]) is not SymbolicZero]

        def of_smooth(*dys: Array) -> list[Array]:
            given = dict(zip(smooth, dys, strict=True))
            return _pulled(rule, xs, ys, [given.get(i, y) for i, y in enumerate(ys)], wanted)

        transposed = jax.linear_transpose(of_smooth, *(ys[i] for i in smooth))
        found = dict(zip(smooth, transposed([dxs[i] for i in wanted]), strict=True))
        return ys, [found[i] if i in found else _tangent(y, y) for i, y in enumerate(ys)]

    ruled = jax.custom_jvp(f)
    ruled.defjvp(push, symbolic_zeros=True)
    return ruled


def _ruled(f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]) -> Callable[..., Any]:
    """`f` with that gradient: both ways if a trial shows that it can be, and else backwards."""
    wanted = [i for i, x in enumerate(arrays) if _inexact(x)]

    def backward(saved: Any, dys: list[Array]) -> tuple[Array, ...]:
        xs, ys = saved
        found = dict(zip(wanted, _pulled(rule, xs, ys, dys, wanted), strict=True))
        return tuple(map(found.get, range(len(arrays))))

    both_ways, backwards = _both_ways(f, rule), jax.custom_vjp(f)
    backwards.defvjp(lambda *xs: (ys := backwards(*xs), (xs, ys)), backward)
    try:
        jax.eval_shape(both_ways.jvp, arrays, arrays)
    except Exception:  # as for a rule that clips; a fault of its own comes again when it runs
        return backwards
    return both_ways


def _tidied(grads: list[Array], arrays: list[Array]) -> list[Array]:
    """JAX's gradients as portarr gives them: uphill, distinct, and sharded as their arrays are."""
    seen: set[int] = set()
    return [_tidy(grad, x, seen) for grad, x in zip(grads, arrays, strict=True)]


def _tidy(grad: Array, x: Array, seen: set[int]) -> Array:
    if jnp.iscomplexobj(grad):
        grad = _tangent(x, grad)
    if id(grad) in seen:  # both sides of a sum get one array, which a tree would take for a tie
        grad = jnp.copy(grad)
    seen.add(id(grad))
    traced = isinstance(grad, jax.core.Tracer) or isinstance(x, jax.core.Tracer)
    # The zeros of an unused input land on the default device.
    return grad if traced or grad.sharding == x.sharding else jax.device_put(grad, x.sharding)


register_autodiff("jax", JaxAutodiff())
