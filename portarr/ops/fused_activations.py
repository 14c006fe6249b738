"""Activations that are one formula each, which `fuse` makes a kernel of.

A library's autodiff follows the formulas, so neither side of a `where` may overflow. The tape takes
a slope instead, where that is shorter.
"""

from collections.abc import Callable
from typing import Any

from portarr.compiler.fuse import fuse
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.op import checks_for
from portarr.dispatch.protocol import Namespace
from portarr.ops.composite import Composite
from portarr.ops.operands import checked_dtype, real_number


def formula(f: Callable[..., Array]) -> Composite:
    """The operation of an elementwise function `f(xp, *args)`."""
    f.__name__ = f.__name__.lstrip("_")
    return Composite(fuse(f))


def slope_of(operation: Composite) -> Callable[[Callable[..., Array]], None]:
    """Give a `formula` of one array its derivative, as a function `slope(xp, x)`."""

    def add(slope: Callable[..., Array]) -> None:
        def pull(xp: Namespace[Array], dy: Array, x: Array) -> Array:
            return dy * slope(xp, x)

        pull.__name__ = f"{operation.name}_grad"
        fused = fuse(pull)
        operation.gradient(lambda dy, y, x: (fused(dy, x),))

    return add


def _applied(operation: Composite, x: Array, **numbers: Any) -> Array:
    checked_dtype(operation.name, "x", x, FLOATING)
    return operation(x, *[real_number(operation.name, *item) for item in numbers.items()])


def decay(xp: Namespace[Array], x: Array) -> Array:
    """`exp(-abs(x))`, but with the slope that the side `x >= 0` has at 0."""
    return xp.exp(xp.where(x < 0, x, -x))


def _logistic(xp: Namespace[Array], x: Array) -> Array:
    small = decay(xp, x)
    return xp.where(x < 0, small, 1.0) / (1 + small)


@formula
def _sigmoid(xp: Namespace[Array], x: Array) -> Array:
    return _logistic(xp, x)


def _logistic_slope(xp: Namespace[Array], x: Array) -> Array:
    small = decay(xp, x)
    return small / ((1 + small) * (1 + small))


slope_of(_sigmoid)(_logistic_slope)


@checks_for(_sigmoid)
def sigmoid(x: A) -> A:
    """`1 / (1 + exp(-x))`.

    >>> import numpy as np
    >>> sigmoid(np.array([-1000.0, 0.0]))
    array([0. , 0.5])
    """
    return _applied(_sigmoid, x)


@formula
def _log_sigmoid(xp: Namespace[Array], x: Array) -> Array:
    return xp.where(x < 0, x, 0.0) - xp.log1p(decay(xp, x))


@slope_of(_log_sigmoid)
def _log_sigmoid_slope(xp: Namespace[Array], x: Array) -> Array:
    small = decay(xp, x)
    return xp.where(x < 0, 1.0, small) / (1 + small)


@checks_for(_log_sigmoid)
def log_sigmoid(x: A) -> A:
    """The logarithm of `sigmoid`, accurate where that underflows.

    >>> import numpy as np
    >>> log_sigmoid(np.array([-1000.0]))
    array([-1000.])
    """
    return _applied(_log_sigmoid, x)


@formula
def _silu(xp: Namespace[Array], x: Array) -> Array:
    return x * _logistic(xp, x)


@slope_of(_silu)
def _silu_slope(xp: Namespace[Array], x: Array) -> Array:
    return _logistic(xp, x) + x * _logistic_slope(xp, x)


@checks_for(_silu)
def silu(x: A) -> A:
    """`x * sigmoid(x)`.

    >>> import numpy as np
    >>> silu(np.array([0.0, 1.0])).round(4)
    array([0.    , 0.7311])
    """
    return _applied(_silu, x)


@formula
def _softplus(xp: Namespace[Array], x: Array) -> Array:
    return xp.where(x < 0, 0.0, x) + xp.log1p(decay(xp, x))


slope_of(_softplus)(_logistic)


@checks_for(_softplus)
def softplus(x: A) -> A:
    """`log(1 + exp(x))`, without overflow.

    >>> import numpy as np
    >>> softplus(np.array([-1000.0, 1000.0]))
    array([   0., 1000.])
    """
    return _applied(_softplus, x)


def _mish_gate(xp: Namespace[Array], x: Array) -> tuple[Array, Array]:
    """`tanh(softplus(x))`, and 1 less that."""
    # tanh(log(1 + e)) = n / (n + 2) for n = e (e + 2). Above 0, both are divided by e squared.
    small = decay(xp, x)
    top = xp.where(x < 0, small * (small + 2), 1 + 2 * small)
    rest = xp.where(x < 0, 2.0, 2 * small * small)
    return top / (top + rest), rest / (top + rest)


@formula
def _mish(xp: Namespace[Array], x: Array) -> Array:
    return x * _mish_gate(xp, x)[0]


@slope_of(_mish)
def _mish_slope(xp: Namespace[Array], x: Array) -> Array:
    gate, rest = _mish_gate(xp, x)
    return gate + x * (rest * (1 + gate) * _logistic(xp, x))


@checks_for(_mish)
def mish(x: A) -> A:
    """`x * tanh(softplus(x))`.

    >>> import numpy as np
    >>> mish(np.array([0.0, 1.0])).round(4)
    array([0.    , 0.8651])
    """
    return _applied(_mish, x)


@formula
def _hardswish(xp: Namespace[Array], x: Array) -> Array:
    return x * xp.where(x <= -3, 0.0, xp.where(x >= 3, 1.0, (x + 3) * (1 / 6)))


@checks_for(_hardswish)
def hardswish(x: A) -> A:
    """`x * clip(x + 3, 0, 6) / 6`.

    >>> import numpy as np
    >>> hardswish(np.array([0.0, 1.5, 4.0]))
    array([0.   , 1.125, 4.   ])
    """
    return _applied(_hardswish, x)


@formula
def _leaky_relu(xp: Namespace[Array], x: Array, slope: float) -> Array:
    return xp.where(x > 0, x, x * slope)


@checks_for(_leaky_relu)
def leaky_relu(x: A, slope: float = 0.01) -> A:
    """`x` where it is positive, and `slope * x` elsewhere.

    >>> import numpy as np
    >>> leaky_relu(np.array([-2.0, 2.0]), 0.25)
    array([-0.5,  2. ])
    """
    return _applied(_leaky_relu, x, slope=slope)


@formula
def _elu(xp: Namespace[Array], x: Array, alpha: float) -> Array:
    positive = x > 0
    return xp.where(positive, x, alpha * xp.expm1(xp.where(positive, 0.0, x)))


@checks_for(_elu)
def elu(x: A, alpha: float = 1) -> A:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    >>> import numpy as np
    >>> elu(np.array([-1000.0, 2.0]))
    array([-1.,  2.])
    """
    return _applied(_elu, x, alpha=alpha)
