"""The gamma distribution, and those that are made of it.

Gamma(a) is Gamma(a + 1) times `exp(-e / a)`, for an exponential `e`. A few such steps reach a shape
at which the quantile's series holds. So a draw is a smooth function of its parameter and of noise
that does not depend on it, and its plain derivatives of every order are unbiased.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from portarr.compiler.fuse import fuse
from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import working_dtype
from portarr.dispatch.routes import explainable
from portarr.errors import ArgumentError
from portarr.ops.fused_activations import sigmoid
from portarr.ops.normalise import softmax
from portarr.ops.operands import REAL, checked_dtype
from portarr.primitives.elementwise import stop_gradient
from portarr.random.arguments import (
    checked_shape,
    floating_dtype,
    is_array,
    parameter,
    real,
    require,
    words_of,
)
from portarr.random.draw import Recipe
from portarr.random.normals import quantile
from portarr.random.series import log_gamma_quantile
from portarr.random.threefry import Words, open_unit, unit
from portarr.standard.elementwise import where
from portarr.standard.operands import filled
from portarr.standard.rule_namespace import RuleNamespace


class _Precision(NamedTuple):
    words: int
    """How many words make one number."""
    steps: int
    """By how much the shape is raised."""
    order: int
    """That of the series. The distribution function is then within 1e-8, or 2e-12 in float64."""
    least: float
    """The least parameter, by which noise can be divided. Its reciprocal is the greatest."""
    flat: float
    """Below this a draw is all but surely 0, and the terms of its derivatives would overflow."""


_PRECISIONS = {
    "float32": _Precision(1, 5, 12, 1e-37, 1e-11),
    "float64": _Precision(2, 7, 20, 1e-306, 1e-90),
}


def _exponential(xp: RuleNamespace, words: Words, wide: str) -> Array:
    return -xp.log1p(-unit(xp, words, wide))


@explainable
def exponential(key: A, shape: Any, *, dtype: Any = "float32") -> A:
    """Numbers from the exponential distribution with mean 1.

    >>> import portarr as pa
    >>> exponential(pa.random.key(0), 3).round(4)
    array([2.9501, 3.8434, 0.4039], dtype=float32)
    """
    words, shape = words_of("exponential", key), checked_shape("exponential", shape)
    dtype = floating_dtype("exponential", dtype, words[0])
    recipe = Recipe("exponential", _exponential, dtype, (working_dtype(dtype),))
    return recipe.draw(shape, *words)[0]


def _noise_of(xp: RuleNamespace, words: Words, count: int, wide: str) -> tuple[Array, ...]:
    size, steps = _PRECISIONS[wide].words, _PRECISIONS[wide].steps
    shares = [open_unit(xp, words[size * i : size * (i + 1)]) for i in range(count)]
    return tuple(
        [
            -xp.log1p(-x) if i % (steps + 1) else quantile(xp, 2 * x - 1, 4 * x * (1 - x))
            for i, x in enumerate(shares)
        ]
    )


def _noise(
    name: str, words: Words, shape: tuple[int, ...], dtype: str, gammas: int, normal: bool = False
) -> tuple[Array, ...]:
    """For each of so many gamma draws a normal array and its exponentials; then a `normal` one."""
    wide = working_dtype(dtype)
    count = gammas * (_PRECISIONS[wide].steps + 1) + normal
    blocks = (count * _PRECISIONS[wide].words + 1) // 2
    return Recipe(name, _noise_of, wide, (count, wide), blocks=blocks).draw(shape, *words)


def _positive(name: str, what: str, x: Any, like: Array, shape: tuple[int, ...], dtype: str) -> Any:
    """A parameter as an array in the working dtype, with NaN where it is out of range."""
    wide = working_dtype(dtype)
    least = _PRECISIONS[wide].least
    demand = f"{name}: {what} must be positive, from {least:g} to {1 / least:g} for {dtype}"
    if not is_array(x):
        number = real(name, what, x)
        if not least <= number <= 1 / least:
            raise ArgumentError(f"{demand}, not {number}")
        return filled(like, (), wide, number)
    x = astype(parameter(name, what, x, REAL, like, shape), wide)
    valid = (x >= least) & (x <= 1 / least)
    require(valid, demand)
    return where(valid, x, math.nan)


def _parts(xp: Any, a: Array, noise: Sequence[Array]) -> tuple[Array, Array]:
    """A scale and an exponent, where `scale * exp(exponent)` is drawn from Gamma(a)."""
    precision, (z, *exponentials) = _PRECISIONS[dtype_of(a)], noise
    a = xp.where(a < precision.flat, stop_gradient(a), a)
    scale = a + precision.steps
    exponent = log_gamma_quantile(z, 1 / xp.sqrt(scale), precision.order)
    for k in reversed(range(precision.steps)):
        exponent = exponent - exponentials[k] * (1 / (a + k))
    return scale, exponent


def _kernel(f: Any) -> Any:
    f.__name__ = f.__name__.lstrip("_")  # for its route
    return fuse(f)


@_kernel
def _gamma(xp: Any, a: Array, *noise: Array) -> Array:
    scale, exponent = _parts(xp, a, noise)
    return scale * xp.exp(exponent)


@explainable
def gamma(key: A, shape: Any, *, a: Any, dtype: Any = "float32") -> A:
    """Numbers from the gamma distribution of shape `a`, which is also their mean and variance.

    >>> import portarr as pa
    >>> gamma(pa.random.key(0), 3, a=2).round(4)
    array([1.0896, 1.3445, 3.3464], dtype=float32)
    """
    words, shape = words_of("gamma", key), checked_shape("gamma", shape)
    dtype = floating_dtype("gamma", dtype, words[0])
    a = _positive("gamma", "a", a, words[0], shape, dtype)
    return astype(_gamma(a, *_noise("gamma", words, shape, dtype, 1)), dtype)


@_kernel
def _beta(xp: Any, a: Array, b: Array, *noise: Array) -> Array:
    half = len(noise) // 2
    a_scale, a_exponent = _parts(xp, a, noise[:half])
    b_scale, b_exponent = _parts(xp, b, noise[half:])
    return sigmoid(xp.log(a_scale / b_scale) + (a_exponent - b_exponent))


@explainable
def beta(key: A, shape: Any, *, a: Any, b: Any, dtype: Any = "float32") -> A:
    """Numbers from the beta distribution, whose mean is `a / (a + b)`.

    >>> import portarr as pa
    >>> beta(pa.random.key(0), 3, a=2, b=5).round(4)
    array([0.1229, 0.2402, 0.3481], dtype=float32)
    """
    words, shape = words_of("beta", key), checked_shape("beta", shape)
    dtype = floating_dtype("beta", dtype, words[0])
    a = _positive("beta", "a", a, words[0], shape, dtype)
    b = _positive("beta", "b", b, words[0], shape, dtype)
    return astype(_beta(a, b, *_noise("beta", words, shape, dtype, 2)), dtype)


@_kernel
def _student_t(xp: Any, df: Array, *noise: Array) -> Array:
    scale, exponent = _parts(xp, df / 2, noise[:-1])
    return noise[-1] * xp.sqrt(df / 2 / scale) * xp.exp(-exponent / 2)


@explainable
def student_t(key: A, shape: Any, *, df: Any, dtype: Any = "float32") -> A:
    """Numbers from Student's t distribution with `df` degrees of freedom.

    >>> import portarr as pa
    >>> student_t(pa.random.key(0), 3, df=4).round(4)
    array([ 0.7952, -0.1478,  0.6252], dtype=float32)
    """
    words, shape = words_of("student_t", key), checked_shape("student_t", shape)
    dtype = floating_dtype("student_t", dtype, words[0])
    df = _positive("student_t", "df", df, words[0], shape, dtype)
    return astype(_student_t(df, *_noise("student_t", words, shape, dtype, 1, normal=True)), dtype)


@_kernel
def _dirichlet(xp: Any, alpha: Array, largest: Array, *noise: Array) -> Array:
    """The logits of a draw. Beside the `largest` alpha they are small, and keep their digits."""
    scale, exponent = _parts(xp, alpha, noise)
    return xp.log(scale / (largest + 1)) + exponent


@explainable
def dirichlet(key: A, shape: Any, *, alpha: Any, dtype: Any = "float32") -> A:
    """Shares that add up to 1, of shape `(*shape, k)` for an `alpha` of shape `(..., k)`.

    >>> import numpy as np, portarr as pa
    >>> dirichlet(pa.random.key(0), (), alpha=np.array([1, 2, 5])).round(4)
    array([0.0411, 0.1339, 0.825 ], dtype=float32)
    """
    name = "dirichlet"
    words, shape = words_of(name, key), checked_shape(name, shape)
    dtype = floating_dtype(name, dtype, words[0])
    checked_dtype(name, "alpha", alpha, REAL)
    if not alpha.shape or not alpha.shape[-1]:
        raise ArgumentError(
            f"{name}: alpha must have a last axis of one share or more, and has shape "
            f"{tuple(alpha.shape)}"
        )
    shape = checked_shape(name, (*shape, alpha.shape[-1]))
    alpha = _positive(name, "alpha", alpha, words[0], shape, dtype)
    largest = namespace(alpha).max(stop_gradient(alpha), axis=-1, keepdims=True)
    logits = _dirichlet(alpha, largest, *_noise(name, words, shape, dtype, 1))
    return astype(softmax(logits), dtype)
