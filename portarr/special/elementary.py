"""Roots, powers, angles in degrees and robust losses, in forms that keep their digits."""

import math

from portarr.dispatch.backend import Array
from portarr.dispatch.protocol import Namespace
from portarr.ops.activations import polynomial
from portarr.special.betas import _parity
from portarr.special.function import Real, formula, set_slopes

# Taylor series, highest power first, for arguments of up to a half.
EXPREL_SERIES = [1 / math.factorial(k + 1) for k in range(17, -1, -1)]
_SINC_SERIES = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(12, -1, -1)]
_DEGREE = math.pi / 180


@formula
def cbrt(xp: Namespace[Array], x: Real) -> Real:
    """The real cube root.

    >>> cbrt(-27.0)
    -3.0
    """
    size = xp.abs(x)
    root = xp.pow(size, 1 / 3)
    root = root - (root - size / (root * root)) / 3  # Newton's step, as a third is not exact
    return xp.where((size > 0) & (size < math.inf), xp.where(x < 0, -root, root), x)


@formula
def exp2(xp: Namespace[Array], x: Real) -> Real:
    """`2 ** x`.

    >>> exp2(-3)
    0.125
    """
    return xp.pow(2.0, x)


@formula
def exp10(xp: Namespace[Array], x: Real) -> Real:
    """`10 ** x`.

    >>> round(exp10(0.5), 4)
    3.1623
    """
    return xp.pow(10.0, x)


set_slopes(cbrt, lambda xp, y, x: 1 / (3 * y * y))
set_slopes(exp2, lambda xp, y, x: y * math.log(2))
set_slopes(exp10, lambda xp, y, x: y * math.log(10))


@formula
def exprel(xp: Namespace[Array], x: Real) -> Real:
    """`(exp(x) - 1) / x`, which is 1 at 0.

    >>> exprel([0, 1]).round(4)
    array([1.    , 1.7183])
    """
    near = xp.abs(x) < 0.5
    series = polynomial(EXPREL_SERIES, xp.where(near, x, 0.0))
    far = xp.where(near, 1.0, x)
    # Far to the left, a library's expm1 has the gradient expm1(x) + 1, which has lost its digits.
    # Far to the right, exp(x) overflows before the quotient does.
    large = far > 64
    power = xp.exp(xp.where(large, 0.5 * far, far))
    quotient = (power - 1) / far * xp.where(large, power, 1.0)
    return xp.where(near, series, xp.where(x == math.inf, x, quotient))


@formula
def cosm1(xp: Namespace[Array], x: Real) -> Real:
    """`cos(x) - 1`, which keeps its digits near 0.

    >>> print(f"{cosm1(1e-10):.3g}")
    -5e-21
    """
    sine = xp.sin(x / 2)
    return -2 * sine * sine


@formula
def sinc(xp: Namespace[Array], x: Real) -> Real:
    """`sin(pi x) / (pi x)`, which is 1 at 0.

    >>> sinc([0, 0.5, 2]).round(4)
    array([1.    , 0.6366, 0.    ])
    """
    whole = xp.round(x)
    rest = x - whole
    series = polynomial(_SINC_SERIES, rest * rest)
    share = _parity(xp, whole) * rest / xp.where(whole == 0, 1.0, x)
    return xp.where(whole == 0, series, series * share)


def _half_turns(xp: Namespace[Array], x: Array) -> tuple[Array, Array]:
    """The nearest whole number of half turns, but for whole turns, and the degrees beyond it."""
    # The product by 180 is exact only for a moderate angle, and a remainder only for a large one.
    x = xp.where(xp.abs(x) > 1e6, xp.remainder(x, 360.0), x)
    count = xp.round(x / 180)
    return count, x - 180 * count


@formula
def sindg(xp: Namespace[Array], x: Real) -> Real:
    """The sine of an angle in degrees.

    >>> sindg([90, 180])
    array([1., 0.])
    """
    half_turns, rest = _half_turns(xp, x)
    return _parity(xp, half_turns) * xp.sin(rest * _DEGREE) + 0.0


@formula
def cosdg(xp: Namespace[Array], x: Real) -> Real:
    """The cosine of an angle in degrees.

    >>> cosdg([90, 180])
    array([ 0., -1.])
    """
    half_turns, rest = _half_turns(xp, x)
    return _parity(xp, half_turns) * xp.sin((90 - xp.abs(rest)) * _DEGREE) + 0.0


def _ratio(xp: Namespace[Array], above: Array, below: Array) -> Array:
    """A tangent or cotangent, which is `+inf` at a pole, as SciPy's is."""
    return xp.where(below == 0, math.inf, above / below)


@formula
def tandg(xp: Namespace[Array], x: Real) -> Real:
    """The tangent of an angle in degrees.

    >>> tandg(45)
    1.0
    """
    return _ratio(xp, sindg(x), cosdg(x))


@formula
def cotdg(xp: Namespace[Array], x: Real) -> Real:
    """The cotangent of an angle in degrees.

    >>> cotdg(90)
    0.0
    """
    return _ratio(xp, cosdg(x), sindg(x))


set_slopes(sindg, lambda xp, y, x: _DEGREE * cosdg(x))
set_slopes(cosdg, lambda xp, y, x: -_DEGREE * sindg(x))
set_slopes(tandg, lambda xp, y, x: _DEGREE * (1 + y * y))
set_slopes(cotdg, lambda xp, y, x: -_DEGREE * (1 + y * y))


@formula
def radian(xp: Namespace[Array], d: Real | float, m: Real | float, s: Real | float) -> Real:
    """An angle of so many degrees, minutes and seconds, in radians.

    >>> round(radian(179, 59, 60), 4)
    3.1416
    """
    seconds: Array = (d * 60 + m) * 60 + s
    return seconds * (_DEGREE / 3600)


@formula
def huber(xp: Namespace[Array], delta: Real | float, r: Real | float) -> Real:
    """Huber's loss: `r**2 / 2` within `delta` of 0, and straight beyond.

    >>> huber(1.0, [0.5, 3.0])
    array([0.125, 2.5  ])
    """
    inside = xp.abs(r) <= delta
    bound, small = xp.where(inside, 0.0, delta), xp.where(inside, r, 0.0)
    y = xp.where(inside, 0.5 * small * small, bound * (xp.abs(r) - 0.5 * bound))
    return xp.where(delta < 0, math.inf, y)


@formula
def pseudo_huber(xp: Namespace[Array], delta: Real | float, r: Real | float) -> Real:
    """A smooth loss like Huber's: `delta**2 * (sqrt(1 + (r / delta)**2) - 1)`.

    >>> pseudo_huber(3.0, 4.0)
    6.0
    """
    scale = xp.where((delta <= 0) & (r == 0), 1.0, xp.abs(delta))
    y = delta * (r * (0.5 * r / (xp.hypot(0.5 * scale, 0.5 * r) + 0.5 * scale)))
    y = xp.where((xp.abs(r) == math.inf) & (delta > 0), math.inf, y)
    return xp.where(delta < 0, math.inf, y)
