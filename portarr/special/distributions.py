"""The incomplete gamma and beta functions, and the distribution functions that they give."""

import math
from functools import partial
from typing import Any

from portarr.dispatch.backend import A, Array
from portarr.primitives.elementwise import multiply, stop_gradient
from portarr.special.function import Special, public
from portarr.special.incomplete_beta import betainc_density, betainc_value
from portarr.special.incomplete_gamma import gamma_density, gamma_tail
from portarr.special.incomplete_ratios import f_density, f_tail, t_density, t_value
from portarr.special.incomplete_slopes import Formula, distribution_function


def _negated(density: Formula) -> Formula:
    def negated(xp: Any, *args: Array) -> Array:
        return -density(xp, *args)

    return negated


_gammainc = distribution_function("gammainc", partial(gamma_tail, upper=False), gamma_density, 2)
_gammaincc = distribution_function(
    "gammaincc", partial(gamma_tail, upper=True), _negated(gamma_density), 2
)
_betainc = distribution_function("betainc", betainc_value, betainc_density, 3)
_betaincc = distribution_function(
    "betaincc", partial(betainc_value, upper=True), _negated(betainc_density), 3
)
_stdtr = distribution_function("stdtr", t_value, t_density, 2)
_fdtr = distribution_function("fdtr", partial(f_tail, upper=False), f_density, 3)
_fdtrc = distribution_function("fdtrc", partial(f_tail, upper=True), _negated(f_density), 3)


@public
def gammainc(a: A | float, x: A | float) -> A:
    """The regularised lower incomplete gamma function: the chance that a gamma draw is below `x`.

    >>> import numpy as np
    >>> gammainc(2.0, np.array([0.0, 1.0, np.inf])).round(4)
    array([0.    , 0.2642, 1.    ])
    """
    return _gammainc(a, x)


@public
def gammaincc(a: A | float, x: A | float) -> A:
    """`1 - gammainc(a, x)`, which keeps its digits where it is small.

    >>> print(f"{gammaincc(2.0, 100.0):.4g}")
    3.757e-42
    """
    return _gammaincc(a, x)


@public
def betainc(a: A | float, b: A | float, x: A | float) -> A:
    """The regularised incomplete beta function: the chance that a beta draw is below `x`.

    >>> import numpy as np
    >>> betainc(2.0, 2.0, np.array([0.0, 0.3, 1.0])).round(4)
    array([0.   , 0.216, 1.   ])
    """
    return _betainc(a, b, x)


@public
def betaincc(a: A | float, b: A | float, x: A | float) -> A:
    """`1 - betainc(a, b, x)`, which keeps its digits where it is small.

    >>> print(f"{betaincc(1.0, 100.0, 0.5):.4g}")
    7.889e-31
    """
    return _betaincc(a, b, x)


@public
def gdtr(a: A | float, b: A | float, x: A | float) -> A:
    """The gamma distribution function, with the rate `a` and the shape `b`.

    >>> round(gdtr(2.0, 1.0, 0.5), 4)
    0.6321
    """
    return _gammainc(b, _scaled(a, x))


@public
def gdtrc(a: A | float, b: A | float, x: A | float) -> A:
    """`1 - gdtr(a, b, x)`, which keeps its digits where it is small.

    >>> round(gdtrc(2.0, 1.0, 0.5), 4)
    0.3679
    """
    return _gammaincc(b, _scaled(a, x))


@Special
def _scaled(xp: Any, rate: Array, x: Array) -> Array:
    # At either end the rate changes nothing, and its derivative would be 0 times infinity.
    rate = xp.where((x == 0) | (x == math.inf), stop_gradient(rate), rate)
    return xp.where(x < 0, math.nan, rate * x)


@public
def chdtr(v: A | float, x: A | float) -> A:
    """The chi-square distribution function, with `v` degrees of freedom.

    >>> round(chdtr(2.0, 1.0), 4)
    0.3935
    """
    return _gammainc(_half(v), _half(x))


@public
def chdtrc(v: A | float, x: A | float) -> A:
    """`1 - chdtr(v, x)`: the p-value of a chi-square test.

    >>> round(chdtrc(1.0, 3.841), 4)
    0.05
    """
    return _gammaincc(_half(v), _half(x))


def _half(x: Array) -> Array:
    return multiply(x, 0.5)


@public
def stdtr(df: A | float, t: A | float) -> A:
    """Student's t distribution function, with `df` degrees of freedom.

    >>> import numpy as np
    >>> stdtr(1.0, np.array([-1.0, 0.0, 1.0])).round(4)
    array([0.25, 0.5 , 0.75])
    """
    return _stdtr(df, t)


@public
def fdtr(dfn: A | float, dfd: A | float, x: A | float) -> A:
    """The F distribution function, with those degrees of freedom above and below.

    >>> round(fdtr(2.0, 2.0, 3.0), 4)
    0.75
    """
    return _fdtr(dfn, dfd, x)


@public
def fdtrc(dfn: A | float, dfd: A | float, x: A | float) -> A:
    """`1 - fdtr(dfn, dfd, x)`: the p-value of an F test.

    >>> round(fdtrc(2.0, 2.0, 3.0), 4)
    0.25
    """
    return _fdtrc(dfn, dfd, x)
