"""The array API standard on JAX: `jax.numpy`, with portarr's meaning where it differs."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from portarr.dispatch.namespace import amended
from portarr.plugin import Array
from portarr_ext.floors import older
from portarr_ext.standard import checking, taking_numpy_scalars


def _may_have_gradient(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.inexact)


@jax.custom_jvp
def _abs(x: Array) -> Array:
    return jnp.abs(x)


_abs.defjvps(lambda dx, y, x: jnp.real(dx * jnp.conj(jnp.sign(x))))


def abs(x: Any, /) -> Array:
    if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.signedinteger):
        return jnp.where(x < 0, -x, x)  # XLA forgets that the lowest integer stays negative
    return _abs(x) if _may_have_gradient(x) else jnp.abs(x)


def sort(x: Any, /, axis: Any = -1, *, descending: bool = False, **options: Any) -> Array:
    if not descending:
        return jnp.sort(x, axis, **options)
    # JAX's own would reverse equal elements, and their gradients with them.
    return jnp.flip(jnp.sort(jnp.flip(x, axis), axis, **options), axis)


@jax.jit
def divide(x1: Any, x2: Any, /) -> Array:
    """A true division, in which 41 / 41 is 1.

    XLA would multiply by the inverse of a divisor that is broadcast.
    On a CPU, a barrier hides that from the simplifier, and is gone before any work is fused.
    """
    if jax.default_backend() != "cpu":  # where a division is not exact in any case
        return jnp.divide(x1, x2)
    dtype, shape = (y := jax.eval_shape(jnp.divide, x1, x2)).dtype, y.shape
    divisor = x2 if y.weak_type else jnp.asarray(x2, dtype)
    return jnp.divide(x1, jax.lax.optimization_barrier(jnp.broadcast_to(divisor, shape)))


def materialise(x: Array) -> Array:
    """`x`, which XLA computes once. On a CPU it drops barriers too soon, but keeps a branch."""
    if jax.default_backend() != "cpu":
        return jax.lax.optimization_barrier(x)
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, x)


def _keeping_nan(extreme: Callable[..., Array]) -> Callable[..., Array]:
    """`max` or `min`, made to keep the NaN that XLA loses on a CPU in a few thousand elements."""

    def plain(x: Array, axis: Any, keepdims: bool) -> Array:
        # A sum finds a NaN far more quickly in XLA than `any` does.
        has_nan = jnp.isnan(jnp.sum(jnp.abs(x), axis, keepdims=keepdims))
        return jnp.where(has_nan, jnp.nan, extreme(x, axis, keepdims=keepdims))

    def tangents(axis: Any, keepdims: bool, xs: Any, dxs: Any) -> Any:
        # The winners are found by comparing, so both sides must have one rounding of `x`.
        x = materialise(xs[0])
        along = jax.jvp(lambda x: extreme(x, axis, keepdims=keepdims), (x,), dxs)[1]
        return ruled(x, axis, keepdims), along

    ruled = jax.custom_jvp(plain, nondiff_argnums=(1, 2))
    ruled.defjvp(tangents)
    jitted = jax.jit(lambda *args: ruled(*args), static_argnums=(1, 2))

    @functools.wraps(extreme)
    def function(x: Any, /, axis: Any = None, *args: Any, **options: Any) -> Array:
        floating = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        if args or options.keys() - {"keepdims"} or not floating:
            return extreme(x, axis, *args, **options)
        return jitted(
            x, tuple(axis) if type(axis) is list else axis, options.get("keepdims", False)
        )

    return function


def _or_nan(y: Array, axis: int) -> Array:
    """`y`, with NaN for all of a solution that is partly not finite, as for a singular matrix."""
    return jnp.where(jnp.all(jnp.isfinite(y), axis, keepdims=True), y, jnp.nan)


@jax.jit
def solve(x1: Any, x2: Any, /) -> Array:
    return _or_nan(jnp.linalg.solve(x1, x2), -min(jnp.ndim(x2), 2))


@jax.jit
def inv(x: Any, /) -> Array:
    return _or_nan(jnp.linalg.inv(x), -2)


@jax.custom_jvp
def _full_svd(x: Array) -> Any:
    return jnp.linalg.svd(x)


def _completed(u: Array) -> Array:
    """Orthonormal columns, and then the rest of a basis, which is arbitrary and so constant."""
    basis = jnp.linalg.qr(jax.lax.stop_gradient(u), mode="complete")[0]
    return jnp.concat([u, basis[..., u.shape[-1] :]], axis=-1)


def _by_the_reduced_svd(x: Array) -> Any:
    found = jnp.linalg.svd(x, full_matrices=False)
    return found._replace(U=_completed(found.U), Vh=_completed(found.Vh.mT).mT)


_full_svd.defjvp(lambda xs, dxs: jax.jvp(_by_the_reduced_svd, xs, dxs))


def svd(x: Any, /, full_matrices: bool = True, *args: Any, **options: Any) -> Any:
    if (
        _may_have_gradient(x)
        and full_matrices
        and not (args or options)
        and len({*x.shape[-2:]}) > 1
    ):
        return _full_svd(x)  # of which JAX has no derivative
    return jnp.linalg.svd(x, full_matrices, *args, **options)


def precision() -> str:
    """The user's setting, or else every bit: on GPUs and TPUs, JAX's default is below float32."""
    return jax.config.jax_default_matmul_precision or "highest"


def _unrounded(product: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(product)
    def function(*args: Any, **options: Any) -> Array:
        return product(*args, **{"precision": precision(), **options})

    return function


_PRODUCTS = {name: _unrounded(getattr(jnp, name)) for name in ("matmul", "tensordot", "vecdot")}
_PRODUCTS["tensordot"] = taking_numpy_scalars(_PRODUCTS["tensordot"])

xp = amended(
    jnp,
    {
        **_PRODUCTS,
        "abs": abs,
        "divide": divide,
        "max": _keeping_nan(jnp.max),
        "min": _keeping_nan(jnp.min),
        "linalg": amended(jnp.linalg, {**_PRODUCTS, "inv": inv, "solve": solve, "svd": svd}),
        "sort": sort,
        "take": checking(jnp.take, None),
        "take_along_axis": checking(jnp.take_along_axis, -1),
    },
)

_ELEMENTWISE = ("acosh", "atan2", "copysign", "hypot", "nextafter", "pow", "remainder", "sign")

_FACTORISATIONS = ("eig", "qr") if older(jax, "0.10") else ("eig",)

OVERRULED = (*_ELEMENTWISE, *_FACTORISATIONS)
"""The primitives whose gradient a supported JAX lacks, or has otherwise at 0 or if complex."""

COMPOSED = (
    *_ELEMENTWISE,
    *(f"linalg.{name}" for name in _FACTORISATIONS),
    "floor_divide",
    *("clip", "std", "linalg.vector_norm", "linalg.matrix_norm"),
    *("unique_all", "unique_counts", "unique_inverse", "unique_values"),
)
