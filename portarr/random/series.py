"""Quantiles of nearly normal distributions, as series in the normal's own quantile `z`.

They are the expansions of Cornish and Fisher, "Moments and cumulants in the specification of
distributions", 1938. A draw by one takes the same steps for every element, and rejects nothing.
"""

from collections.abc import Sequence

from portarr.dispatch.backend import Array
from portarr.ops.activations import polynomial
from portarr.random.series_tables import COUNT, GAMMA


def _alternate(coefficients: Sequence[Array], x: Array, square: Array, degree: int) -> Array:
    """The polynomial with the powers `degree`, `degree - 2` and so on of `x`."""
    even = polynomial(coefficients, square)
    return even * x if degree % 2 else even


def log_gamma_quantile(z: Array, step: Array, order: int) -> Array:
    """`log(x / a)`, for the quantile `x` of a gamma distribution. `step` is `1 / √a`."""
    square = z * z
    shifts = [_alternate(GAMMA[k - 1], z, square, k + 1) for k in range(order, 0, -1)]
    return step * polynomial([*shifts, z], step)


def count_quantile(z: Array, deviation: Array, skew: Array) -> Array:
    """The distance from the mean to the point that rounds to a binomial's quantile.

    `skew` is `1 - 2p`, and so is 1 for a Poisson distribution.
    """
    square, skew_square, shifts = z * z, skew * skew, []
    for k in range(len(COUNT), 0, -1):
        coefficients = [_alternate(row, skew, skew_square, k) for row in COUNT[k - 1]]
        shifts.append(_alternate(coefficients, z, square, k + 1))
    return deviation * z + polynomial(shifts, 1 / deviation)
