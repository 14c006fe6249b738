"""What the incomplete gamma and beta functions share: series of fixed lengths, for each dtype.

Temme's uniform expansion (DLMF 8.12 and 8.18) writes a tail as an integral of
`exp(-size η² / 2) η / u(η)`, where `u` is the distance from the mean. Integrating the Taylor series
of `η / u` by parts gives a backward recurrence. The coefficients are worked out here, on first use.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.ops.activations import polynomial
from portarr.special.normal import _scaled_tail


class Lengths(NamedTuple):
    """Where each method takes over, and how many terms it needs at its worst point."""

    large: int
    """The parameter from which Stirling's series and Temme's expansion hold."""
    small: float
    """The power series is for a parameter and a scaled argument below this."""
    near: float
    """The reach of `deviance`'s series, in `u / (2 + u)`."""
    stirling: int
    deviance: int
    temme: int
    series: int
    fraction: int
    negligible: float
    """A term that is this small beside the sum is left out."""
    vanishing: float
    """An exponent below which a tail is 0, whatever multiplies it."""
    tiny: float
    """The least normal number."""
    split: float
    """The power of 2 that halves a mantissa."""


_LENGTHS = {
    "float32": Lengths(5, 1.0, 1 / 2, 3, 10, 9, 10, 16, 1e-8, -200.0, 2.0**-126, 2.0**12),
    "float64": Lengths(8, 2.0, 1 / 3, 8, 15, 23, 22, 32, 1e-14, -1200.0, 2.0**-1022, 2.0**27),
}
CENTRAL = 0.5
"""Temme's expansion is for arguments that differ from the mean by less than this share of it."""

_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510
_STIRLING = [number / (2 * k * (2 * k - 1)) for k, number in enumerate(_BERNOULLI, 1)]


def lengths_for(x: Array) -> Lengths:
    """The lengths for the dtype of `x`."""
    return _LENGTHS[dtype_of(x)]


def stirling_error(a: Array) -> Array:
    """`gammaln(a)` less Stirling's formula for it, for a large `a`."""
    inverse = 1 / a
    return inverse * polynomial(_STIRLING[: lengths_for(a).stirling][::-1], inverse * inverse)


def log_rising(xp: Any, start: Array, count: Array) -> tuple[Array, Array]:
    """`(rest, base)`, where `Γ(start + count) / Γ(start)` is `exp(rest) * base**count`.

    `count` is not large. However small it is, the error of `rest` is in proportion to it.
    """
    lengths = lengths_for(count)
    excess = count / start  # of the product that shifts `start` up, over 1
    for k in range(1, lengths.large):
        excess = excess + count / (start + k) * (1 + excess)
    shifted = start + lengths.large
    base = shifted + count
    # The difference of two Stirling errors, by Horner's rule for a divided difference.
    before, after = 1 / shifted, 1 / base
    first, second = before * before, after * after
    value: Any = _STIRLING[lengths.stirling - 1]
    slope: Any = 0.0
    for coefficient in _STIRLING[lengths.stirling - 2 :: -1]:
        slope = slope * second + value
        value = value * first + coefficient
    ratio = count / shifted
    errors = ratio * after * (value + after * (before + after) * slope)
    return (shifted - 0.5) * xp.log1p(ratio) - count - errors - xp.log1p(excess), base


def log_factorial(xp: Any, a: Array) -> Array:
    """`gammaln(1 + a)` for an `a` that is not large, with all its digits near 0."""
    rest, base = log_rising(xp, xp.ones(()), a)
    return rest + a * xp.log(base)


def deviance(xp: Any, u: Array, ratio: Array) -> tuple[Array, Array]:
    """`u - log1p(u)`, and where `u` is central, that over `u * u / 2`. `ratio` is `1 + u`."""
    lengths = lengths_for(u)
    inverse = 1 / (2 + u)
    s = u * inverse  # log1p(u) is 2 atanh(s)
    odd = polynomial([2 / (2 * k + 3) for k in reversed(range(lengths.deviance))], s * s)
    share = 1 - s * inverse * odd
    value = xp.where(xp.abs(s) < lengths.near, u * s * share, u - xp.log(ratio))
    return value, 2 * inverse * share


def _taylor_coefficients(skew: float, count: int) -> list[float]:
    """Those of `η / u(η)`, where `u u' = η (1 + skew u - (1 - skew²) u² / 4)`."""
    spread, u = (1 - skew * skew) / 4, [0.0, 1.0]
    for n in range(2, count + 2):
        square = sum(u[k] * u[n - 1 - k] for k in range(1, n - 1))
        known = sum(u[k] * u[n + 1 - k] for k in range(2, n))
        u.append((skew * u[n - 1] - spread * square) / (n + 1) - known / 2)
    inverse = [1.0]
    for n in range(1, count + 1):
        inverse.append(-sum(u[k + 1] * inverse[n - k] for k in range(1, n + 1)))
    return inverse[1:]


def gamma_coefficients(lengths: Lengths) -> list[float]:
    """The coefficients of `temme_tail` for the gamma distribution, which is a beta of skew 1."""
    return _taylor_coefficients(1.0, lengths.temme)


@functools.cache
def _polynomials_in_skew(lengths: Lengths) -> list[list[float]]:
    """Each Taylor coefficient as a polynomial in `skew²`, once an odd one is divided by `skew`."""
    squares = (1 + np.polynomial.chebyshev.chebpts1(lengths.temme)) / 2
    table = np.array([_taylor_coefficients(math.sqrt(x), lengths.temme) for x in squares])
    found = []
    for n, values in enumerate(table.T, 1):
        even = values / np.sqrt(squares) if n % 2 else values
        fitted = np.polynomial.Chebyshev.fit(squares, even, n // 2, domain=[0, 1])
        weight = max(CENTRAL, math.sqrt(n / lengths.large)) ** (n - 1)  # in the sum
        short = fitted.trim(lengths.negligible / weight)
        found.append(short.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
    return found


def beta_coefficients(skew: Array) -> list[Array | float]:
    """The coefficients of `temme_tail` for a beta distribution of skew `(b - a) / (b + a)`."""
    square = skew * skew
    even = [polynomial(terms, square) for terms in _polynomials_in_skew(lengths_for(skew))]
    return [value * skew if n % 2 else value for n, value in enumerate(even, 1)]


def temme_tail(
    xp: Any, coefficients: Sequence[Any], eta: Array, size: Array, scale: Array, above: Array
) -> Array:
    """The upper tail where `above`, and else the lower, over `exp(-size * eta * eta / 2)`.

    It is the normal distribution's at `eta * sqrt(size)`, and a series times `scale / size`.
    """
    terms, inverse = [*coefficients], 1 / size
    for n in reversed(range(len(terms) - 2)):
        terms[n] = terms[n] + (n + 2) * terms[n + 2] * inverse
    correction = scale * inverse * polynomial(terms[::-1], eta)
    normal = _scaled_tail(xp, xp.where(above, eta, -eta) * xp.sqrt(size / 2)) / 2
    return normal + xp.where(above, correction, -correction)
