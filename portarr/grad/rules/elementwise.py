"""Derivatives of the elementwise functions."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.registry import find_backend

Pullbacks: TypeAlias = tuple[Callable[[Array], Any] | None, ...]
Rule: TypeAlias = Callable[..., Pullbacks]


def _same(g: Array) -> Array:
    return g


def _of_input(derivative: Callable[[Any, Array], Array]) -> Rule:
    return lambda xp, y, x: (lambda g: g * derivative(xp, x),)


def _of_result(derivative: Callable[[Array], Array]) -> Rule:
    return lambda xp, y, x: (lambda g: g * derivative(y),)


def _flat(xp: Any, y: Array, *args: Any) -> Pullbacks:
    return (xp.zeros_like,) * len(args)


def _on_arrays(rule: Rule) -> Rule:
    """Hand `rule` its operands as arrays of the result's dtype, Python's scalars too."""

    def cast(xp: Any, y: Array, x: Any) -> Any:
        if find_backend(x):
            return astype(x, dtype_of(y))
        return x if x is None else xp.asarray(x, dtype=y.dtype, device=getattr(y, "device", None))

    return lambda xp, y, *args: rule(xp, y, *(cast(xp, y, x) for x in args))


def _pow(xp: Any, y: Array, a: Any, b: Any) -> Pullbacks:
    if not isinstance(b, int | float):
        return _array_pow(xp, y, a, b)
    if b == 0:
        return xp.zeros_like, None
    return (lambda g: g * (b * (a if b == 2 else a ** (b - 1)))), None


@_on_arrays
def _array_pow(xp: Any, y: Array, a: Array, b: Array) -> Pullbacks:
    # a**0 does not change with a, nor 0**b with b, though the formulas give NaN there.
    return (
        lambda g: g * b * a ** xp.where(b == 0, b, b - 1),
        lambda g: g * y * xp.log(xp.where((a == 0) & (b >= 0), xp.ones_like(y), a)),
    )


def _extreme(loses: Callable[[Array, Array], Array]) -> Rule:
    def rule(xp: Any, y: Array, a: Array, b: Array) -> Pullbacks:
        def share(g: Array, own: Array, other: Array) -> Array:
            return xp.where(loses(own, other), xp.zeros_like(g), xp.where(own == other, g / 2, g))

        return (lambda g: share(g, a, b)), (lambda g: share(g, b, a))

    return _on_arrays(rule)


@_on_arrays
def _clip(xp: Any, y: Array, x: Array, low: Any, high: Any) -> Pullbacks:
    def only(g: Array, *conditions: Array) -> Array:
        for condition in conditions:
            g = xp.where(condition, g, xp.zeros_like(g))
        return g

    if low is None or high is None:
        if low is not None:
            return (lambda g: only(g, x >= low)), (lambda g: only(g, x < low)), None
        if high is not None:
            return (lambda g: only(g, x <= high)), None, (lambda g: only(g, x > high))
        return _same, None, None
    return (
        lambda g: only(g, (x >= low) & (x <= high)),
        lambda g: only(g, (x < low) & (low <= high)),
        lambda g: only(g, (x > high) | (high < low)),
    )


def _where(xp: Any, y: Array, condition: Array, a: Any, b: Any) -> Pullbacks:
    return (
        None,
        lambda g: xp.where(condition, g, xp.zeros_like(g)),
        lambda g: xp.where(condition, xp.zeros_like(g), g),
    )


def nonzero_or_one(xp: Any, x: Array) -> Array:
    """A divisor for a numerator that is 0 wherever `x` is."""
    return xp.where(x == 0, xp.ones_like(x), x)


@_on_arrays
def _hypot(xp: Any, y: Array, a: Array, b: Array) -> Pullbacks:
    return (lambda g: g * (a / nonzero_or_one(xp, y))), (lambda g: g * (b / nonzero_or_one(xp, y)))


@_on_arrays
def _atan2(xp: Any, y: Array, a: Array, b: Array) -> Pullbacks:
    def scaled(x: Array) -> Array:
        radius = nonzero_or_one(xp, xp.hypot(a, b))
        return x / radius / radius

    return (lambda g: g * scaled(b)), (lambda g: -g * scaled(a))


@_on_arrays
def _logaddexp(xp: Any, y: Array, a: Array, b: Array) -> Pullbacks:
    def weight(own: Array, other: Array) -> Array:
        return xp.exp(-xp.logaddexp(xp.zeros_like(y), other - own))

    return (lambda g: g * weight(a, b)), (lambda g: g * weight(b, a))


RULES: dict[str, Rule] = {
    "abs": _of_input(lambda xp, x: xp.sign(x)),
    "acos": _of_input(lambda xp, x: -1 / xp.sqrt((1 - x) * (1 + x))),
    "acosh": _of_input(lambda xp, x: 1 / (xp.sqrt(x - 1) * xp.sqrt(x + 1))),
    "asin": _of_input(lambda xp, x: 1 / xp.sqrt((1 - x) * (1 + x))),
    "asinh": _of_input(lambda xp, x: 1 / xp.hypot(x, xp.ones_like(x))),
    "atan": _of_input(lambda xp, x: 1 / (1 + x * x)),
    "atanh": _of_input(lambda xp, x: 1 / ((1 - x) * (1 + x))),
    "cos": _of_input(lambda xp, x: -xp.sin(x)),
    "cosh": _of_input(lambda xp, x: xp.sinh(x)),
    "exp": _of_result(_same),
    "expm1": _of_input(lambda xp, x: xp.exp(x)),
    "log": lambda xp, y, x: (lambda g: g / x,),
    "log1p": lambda xp, y, x: (lambda g: g / (1 + x),),
    "log2": lambda xp, y, x: (lambda g: g / (x * math.log(2)),),
    "log10": lambda xp, y, x: (lambda g: g / (x * math.log(10)),),
    "negative": lambda xp, y, x: (lambda g: -g,),
    "reciprocal": _of_result(lambda y: -y * y),
    "sin": _of_input(lambda xp, x: xp.cos(x)),
    "sinh": _of_input(lambda xp, x: xp.cosh(x)),
    "sqrt": _of_result(lambda y: 0.5 / y),
    "square": _of_input(lambda xp, x: 2 * x),
    "tan": _of_result(lambda y: 1 + y * y),
    "tanh": _of_result(lambda y: 1 - y * y),
    **dict.fromkeys(("positive", "real", "conj"), lambda xp, y, x: (_same,)),
    **dict.fromkeys(("ceil", "floor", "round", "trunc", "sign", "floor_divide"), _flat),
    "add": lambda xp, y, a, b: (_same, _same),
    "subtract": lambda xp, y, a, b: (_same, lambda g: -g),
    "multiply": lambda xp, y, a, b: (lambda g: g * b, lambda g: g * a),
    "divide": lambda xp, y, a, b: (lambda g: g / b, lambda g: -g * (y / b)),
    "remainder": lambda xp, y, a, b: (_same, lambda g: -g * (a // b)),
    "copysign": lambda xp, y, a, b: (lambda g: g * xp.sign(a) * xp.sign(y), xp.zeros_like),
    "pow": _pow,
    "maximum": _extreme(lambda own, other: own < other),
    "minimum": _extreme(lambda own, other: own > other),
    "hypot": _hypot,
    "atan2": _atan2,
    "logaddexp": _logaddexp,
    "clip": _clip,
    "where": _where,
}
