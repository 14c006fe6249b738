"""The incomplete gamma and beta functions in mpmath's numbers, by fractions run to convergence.

mpmath's own series give up when the parameters are large.
"""

import itertools
from collections.abc import Callable
from typing import Any

import mpmath as mp


def _fraction(first: Any, term: Callable[[int], tuple[Any, Any]]) -> Any:
    """`first + a₁ / (b₁ + a₂ / (b₂ + ...))`, where `term(n)` is `(aₙ, bₙ)`, by Lentz's method."""
    value = upper = mp.mpf(first)
    lower = 0
    for n in itertools.count(1):
        a, b = term(n)
        lower, upper = 1 / (b + a * lower), b + a / upper
        value *= upper * lower
        if abs(upper * lower - 1) < 1e-32:
            return value


def gammainc(a: Any, x: Any) -> Any:
    if x > a + 8:
        return 1 - gammaincc(a, x)
    front = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    return front / _fraction(a, lambda n: (-(a + n // 2) * x if n % 2 else n // 2 * x, a + n))


def gammaincc(a: Any, x: Any) -> Any:
    if x <= a + 8:
        return 1 - gammainc(a, x)
    front = mp.exp(a * mp.log(x) - x - mp.loggamma(a))
    return front / _fraction(x + 1 - a, lambda n: (n * (a - n), x + 1 - a + 2 * n))


def _of_odds(a: Any, b: Any, odds: Any) -> Any:
    """`betainc` at `odds / (1 + odds)`."""
    if odds > (a + 1) / (b + 1):
        return 1 - _of_odds(b, a, 1 / odds)

    def term(n: int) -> tuple[Any, Any]:
        m = n // 2
        top = -(a + m) * (a + b + m) if n % 2 else m * (b - m)
        return top * odds / ((1 + odds) * (a + n - 1) * (a + n)), 1

    front = mp.exp(a * mp.log(odds) - (a + b) * mp.log1p(odds)) / (a * mp.beta(a, b))
    return front / _fraction(1, term)


def betainc(a: Any, b: Any, x: Any) -> Any:
    return _of_odds(a, b, x / (1 - x))


def stdtr(df: Any, t: Any) -> Any:
    beyond = _of_odds(df / 2, mp.mpf(0.5), df / (t * t)) / 2
    return beyond if t < 0 else 1 - beyond


def fdtr(dfn: Any, dfd: Any, x: Any) -> Any:
    return _of_odds(dfn / 2, dfd / 2, dfn * x / dfd)


def fdtrc(dfn: Any, dfd: Any, x: Any) -> Any:
    return fdtr(dfd, dfn, 1 / x)
