"""Write `portarr/random/series_tables.py`. Run it as `python tools/quantile_series.py`.

A variable that tends to the normal as ε goes to 0 has the quantile `z + Σ δₖ(z) εᵏ`, where `z` is
the normal's. This is Cornish and Fisher's expansion. The polynomials δₖ follow from the cumulants,
here in exact fractions.
"""

import collections
import functools
import math
import subprocess
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

Polynomial = dict[tuple[int, int, int], Fraction]
"""The coefficient of each product of powers of θ (the cumulants' variable), `z` and the skew."""

GAMMA_ORDER, COUNT_ORDER = 20, 8
ONE: Polynomial = {(0, 0, 0): Fraction(1)}


def total(terms: Iterable[Polynomial]) -> Polynomial:
    found: Polynomial = collections.defaultdict(Fraction)
    for term in terms:
        for powers, value in term.items():
            found[powers] += value
    return {powers: value for powers, value in found.items() if value}


def product(first: Polynomial, second: Polynomial, factor: Fraction | int = 1) -> Polynomial:
    return total(
        {(i + t, j + z, k + s): factor * a * b for (t, z, s), b in second.items()}
        for (i, j, k), a in first.items()
    )


@functools.cache
def bernoulli(n: int) -> Fraction:
    """Bernoulli's number, of which the one for 1 is +1/2."""
    return 1 - sum((math.comb(n, k) * bernoulli(k) / (n - k + 1) for k in range(n)), Fraction())


@functools.cache
def hermite(n: int) -> Polynomial:
    if n <= 0:
        return ONE
    raised = product({(0, 1, 0): Fraction(1)}, hermite(n - 1))
    return total([raised, product(ONE, hermite(n - 2), 1 - n)])


def expansion(cumulants: Callable[[int], Polynomial], order: int) -> list[Polynomial]:
    """δ₁ to δₙ, where `cumulants(k)` is the coefficient of εᵏ in the cumulant generating function.

    With θ for −d/dz, the distribution function at `z + δ` is `exp(cumulants − δθ)` applied to the
    normal's, which θʳ turns into `−Heᵣ₋₁(z)` times the density. Each order of that must vanish.
    """
    exponent, exponential, shifts = [ONE], [ONE], []
    for k in range(1, order + 1):
        earlier = (product(exponent[j], exponential[k - j], Fraction(j, k)) for j in range(1, k))
        known = total([cumulants(k), *earlier])
        shift = total(product({(0, z, s): c}, hermite(r - 1)) for (r, z, s), c in known.items())
        moved = product({(1, 0, 0): Fraction(-1)}, shift)
        exponent.append(total([cumulants(k), moved]))
        exponential.append(total([known, moved]))
        shifts.append(shift)
    return shifts


def of_log_gamma(k: int) -> Polynomial:
    """For `log(x / a) / ε` and `ε = 1 / √a`, by the asymptotic series of the polygammas."""
    found = {}
    for r in range(k + 2, 0, -2):
        m = (k + 2 - r) // 2
        size = Fraction(math.factorial(m + r - 2), math.factorial(m) * math.factorial(r))
        found[r, 0, 0] = (-1) ** r * bernoulli(m) * size
    return found


def of_count(k: int) -> Polynomial:
    """For a standardised binomial count, of deviation `1 / ε` and skew `1 - 2p`.

    Sheppard's corrections give the smooth distribution that rounds to the count.
    """
    cumulant = ONE  # over the variance
    spread = {(0, 0, 0): Fraction(1, 4), (0, 0, 2): Fraction(-1, 4)}
    for _ in range(k):  # the derivative in p
        cumulant = {(0, 0, s - 1): -2 * s * c for (*_, s), c in product(spread, cumulant).items()}
    found = product({(k + 2, 0, 0): Fraction(1, math.factorial(k + 2))}, cumulant)
    return total([found, {(k, 0, 0): -bernoulli(k) / k / math.factorial(k)} if k > 1 else {}])


def gamma_table() -> list[list[float]]:
    return [
        [float(shift.get((0, z, 0), 0)) for z in range(k + 1, -1, -2)]
        for k, shift in enumerate(expansion(of_log_gamma, GAMMA_ORDER), 1)
    ]


def count_table() -> list[list[list[float]]]:
    return [
        [[float(shift.get((0, z, s), 0)) for s in range(k, -1, -2)] for z in range(k + 1, -1, -2)]
        for k, shift in enumerate(expansion(of_count, COUNT_ORDER), 1)
    ]


SOURCE = '''"""The polynomials δₖ of two quantile series, by `tools/quantile_series.py`.

δₖ has the powers k + 1, k − 1, … of `z`, and its coefficients come in that order.
"""

GAMMA = {}
"""For the logarithm of a gamma variable."""

COUNT = {}
"""For a binomial count. Each coefficient is a polynomial in the powers k, k − 2, … of the skew."""
'''

if __name__ == "__main__":
    path = Path(__file__).parents[1] / "portarr/random/series_tables.py"
    path.write_text(SOURCE.format(gamma_table(), count_table()), encoding="utf-8")
    subprocess.run(["ruff", "format", path], check=True)
