"""The array API standard on JAX: `jax.numpy`, with portarr's meaning where it differs."""

from typing import Any

import jax
import jax.numpy as jnp

from portarr.dispatch.namespace import amended
from portarr.plugin import Array
from portarr_ext.standard import checking


@jax.custom_jvp
def _abs(x: Array) -> Array:
    return jnp.abs(x)


_abs.defjvps(lambda dx, y, x: jnp.real(dx * jnp.conj(jnp.sign(x))))


def abs(x: Any, /) -> Array:
    traced = isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)
    return _abs(x) if traced else jnp.abs(x)


def sort(x: Any, /, axis: Any = -1, *, descending: bool = False, **options: Any) -> Array:
    if not descending:
        return jnp.sort(x, axis, **options)
    # JAX's own would reverse equal elements, and their gradients with them.
    return jnp.flip(jnp.sort(jnp.flip(x, axis), axis, **options), axis)


xp = amended(
    jnp,
    {
        "abs": abs,
        "sort": sort,
        "take": checking(jnp.take, None),
        "take_along_axis": checking(jnp.take_along_axis, -1),
    },
)

OVERRULED = ("atan2", "copysign", "hypot", "pow")
"""The functions whose gradient at 0 differs from portarr's."""

COMPOSED = (*OVERRULED, "clip", "std", "linalg.vector_norm", "linalg.matrix_norm")
