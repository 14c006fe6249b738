"""Gradients by `jax.value_and_grad`."""

import jax
import jax.numpy as jnp

from portarr.grad import Autodiff, register_autodiff
from portarr.grad.autodiff import Differentiable, Differentiated
from portarr.plugin import Array


class JaxAutodiff(Autodiff):
    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        followed = []

        def watched(inputs: list[Array]) -> tuple[Array, list[Array]]:
            loss, others = f(inputs)
            followed.append(isinstance(loss, jax.core.Tracer))
            return loss, others

        (loss, others), grads = jax.value_and_grad(watched, has_aux=True)(arrays)
        if not any(followed):
            return loss, others, [None] * len(arrays)
        seen: set[int] = set()
        return loss, others, [_own(g, x, seen) for g, x in zip(grads, arrays, strict=True)]

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


def _own(grad: Array, x: Array, seen: set[int]) -> Array:
    if jnp.iscomplexobj(grad):
        grad = jnp.conj(grad)  # JAX's convention is the conjugate of the direction of ascent
    if id(grad) in seen:  # both sides of a sum get one array, which a tree would take for a tie
        grad = jnp.copy(grad)
    seen.add(id(grad))
    traced = isinstance(grad, jax.core.Tracer) or isinstance(x, jax.core.Tracer)
    # The zeros of an unused input land on the default device.
    return grad if traced or grad.sharding == x.sharding else jax.device_put(grad, x.sharding)


register_autodiff("jax", JaxAutodiff())
